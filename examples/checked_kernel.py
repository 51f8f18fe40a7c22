"""Check a kernel of your own without a GPU: python examples/checked_kernel.py

The kernel reverses each row of a matrix. One warp copies a row into a ring of buffers, a second
writes it out backwards, and a third steals rows by cluster launch control.
"""

import cutlass
import torch
from cutlass import Float32, cute
from cutlass.cute.runtime import make_fake_compact_tensor
from cutlass.memory import SmemAllocator

import bwkernels
from bwkernels import emulator, sync
from bwkernels.schedulers import ClcScheduler

WIDTH, STAGES = 32, 2
LOADER, WRITER, SCHEDULER = range(3)


@cute.kernel
def reverse_rows(source: cute.Tensor, result: cute.Tensor, acquire: cutlass.Constexpr[bool]):
    smem = SmemAllocator()
    buffers = smem.allocate_tensor(Float32, cute.make_layout((WIDTH, STAGES)))
    ring, scheduler = sync.Ring.allocate(smem, STAGES), ClcScheduler.allocate(smem)
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    if cute.arch.thread_idx()[0] == 0:
        ring.init(producers=32, consumers=32)
        scheduler.init(reader_warps=2)
    sync.sync_threads()

    if warp == LOADER:
        rows, producer = scheduler.tiles(), ring.producer()
        while rows.valid():
            with producer.next() as slot:
                sync.fence_acquire_shared()
                buffers[lane, slot.stage] = source[rows.current(), lane]
                sync.mbarrier_arrive(slot.full)
            rows.advance()
    elif warp == WRITER:
        rows, consumer = scheduler.tiles(), ring.consumer()
        while rows.valid():
            with consumer.next() as slot:
                if cutlass.const_expr(acquire):
                    sync.fence_acquire_shared()  # The ring's waits are relaxed.
                result[rows.current(), lane] = buffers[WIDTH - 1 - lane, slot.stage]
                sync.mbarrier_arrive(slot.empty)
            rows.advance()
    else:
        scheduler.serve()


@cute.jit
def launch(source: cute.Tensor, result: cute.Tensor, acquire: cutlass.Constexpr[bool]):
    kernel = reverse_rows(source, result, acquire)
    kernel.launch(grid=(source.shape[0], 1, 1), block=(96, 1, 1), cluster=(1, 1, 1))


def main() -> None:
    matrix = make_fake_compact_tensor(Float32, (cute.sym_int(), WIDTH), stride_order=(1, 0))
    source = torch.randn(50, WIDTH)

    kernel = emulator.compile(launch, matrix, matrix, True, arch="sm_100a")
    for seed in range(3):
        result = torch.full_like(source, torch.nan)
        with bwkernels.emulate("sm_100a", seed=seed, strict=True) as run:
            kernel(source, result)
        assert torch.equal(result, source.flip(1))
        print(f"Seed {seed}: right, no findings, {run.launches[0].stolen} of 50 rows stolen.")

    print("\nWithout the writer's fence:")
    broken = emulator.compile(launch, matrix, matrix, False, arch="sm_100a")
    try:
        with bwkernels.emulate("sm_100a"):
            broken(source, result)
    except emulator.KernelFault as fault:
        print(fault)


if __name__ == "__main__":
    main()
