"""The primitives that the GEMMs do not use, in a kernel as a user would write it."""

import pytest
import torch

import bwkernels

cutlass = pytest.importorskip("cutlass")

from cutlass import Int64, cute  # noqa: E402
from cutlass.memory import SmemAllocator  # noqa: E402

from bwkernels import sync  # noqa: E402


@cute.kernel
def broadcast(out: cute.Tensor):
    """CTA 0 tells CTAs 1 and 3 that its value is there, and they answer by rank."""
    ready = SmemAllocator().allocate_array(Int64, 2, byte_alignment=8)
    answered, rank = ready + 1, sync.block_rank_in_cluster()
    if sync.elect_one():
        sync.mbarrier_init(ready, 1)
        sync.mbarrier_init(answered, 2)
        sync.fence_sc_cluster()
    sync.cluster_arrive_relaxed()
    sync.cluster_wait()
    if rank == 0:
        if sync.elect_one():
            out[0] = 7
        sync.sync_warp()
        sync.mbarrier_expect_tx(answered, 0, when=sync.elect_one())
        sync.mbarrier_arrive_mask(ready, 0b1010, order="release")
        sync.mbarrier_wait(answered, 0, order="acquire", scope="cluster")
        if sync.elect_one():
            out[2] = out[1] + out[3]
    elif rank != 2:
        sync.mbarrier_wait(ready, 0, order="acquire", scope="cluster")
        if sync.elect_one():
            out[rank] = out[0] * rank
            sync.mbarrier_arrive(answered, rank=0)
    sync.cluster_sync()


@cute.jit
def launch(out: cute.Tensor):
    broadcast(out).launch(grid=(4, 1, 1), block=(32, 1, 1), cluster=(4, 1, 1))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_107a"])
def test_arrives_by_mask_and_by_rank_order_memory(arch):
    out = torch.zeros(4, dtype=torch.int32)
    kernel = bwkernels.emulator.compile(launch, cute.runtime.from_dlpack(out), arch=arch)
    for seed in range(4):
        with bwkernels.emulate(arch, seed=seed, strict=True) as run:
            kernel(out.zero_())
        assert out.tolist() == [7, 7, 28, 21]
    multicasts = [n for name, n in run.launches[0].opcodes.items() if "multicast" in name]
    assert multicasts == ([1] if arch == "sm_107a" else [])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: sync.mbarrier_wait(None, 0, order="release"), "order must be"),
        (lambda: sync.mbarrier_wait(None, 0, scope="gpu"), "scope must be"),
        (lambda: sync.mbarrier_arrive(None, order="acquire"), "order must be"),
        (lambda: sync.mbarrier_arrive(None, rank=1, scope="cta"), "another CTA"),
        (lambda: sync.tmem_alloc(None, 96), "power of two"),
        (lambda: sync.Ring.allocate(None, 0), "at least 1"),
    ],
)
def test_an_operation_that_does_not_exist_is_refused_while_tracing(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()
