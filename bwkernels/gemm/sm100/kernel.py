"""The Blackwell GEMM kernel: it sets up memory and barriers, and gives each warp its role.

The roles are joined by rings of buffers, shown in brackets. docs/kernel.md explains them.

    load -> [operands] -> MMA -> [accumulators] -> epilogue

A 4-bit or 8-bit A with a 16-bit B takes one more step:

    load -> [operands] -> converters -> [converted] -> MMA -> [accumulators] -> epilogue
"""

from functools import partial
from typing import Any

from cutlass import Int32, const_expr, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import kernel, ptx
from bwkernels.gemm.device.load.side_warps import side_warps
from bwkernels.gemm.device.load.sum_scales import scale_warp
from bwkernels.gemm.device.load.warp import load_warp
from bwkernels.gemm.device.plan import (
    Plan,
    Shared,
    launch,
    launch_arguments,
    meet_cluster,
    set_registers,
)
from bwkernels.gemm.device.start import start
from bwkernels.gemm.device.work import Place
from bwkernels.gemm.sm100.converter import converter_warps
from bwkernels.gemm.sm100.epilogue import epilogue_warps
from bwkernels.gemm.sm100.mma import mma_warp
from bwkernels.gemm.sm100.promoting import promoting_warps, stepping_warp
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.schedulers import ClcScheduler, Scheduler, StaticScheduler


@kernel
def bwkernels_sm100(plan: Plan) -> None:
    spec, plan = plan.spec, plan.on_device()
    warp = Int32(cute.arch.warp_idx())
    mma = spec.epilogue_warps + spec.converter_warps + spec.scale_warps
    load, scheduler = mma + 1, mma + 2
    shared, accumulators, converted, tmem_slot = _allocate(plan)
    work = start(plan, warp, load, partial(_init_barriers, spec, shared, accumulators, converted))
    if warp == mma:  # The cluster has met, so the peer is there to allocate with.
        sync.tmem_alloc(tmem_slot, spec.tmem_columns, pair=spec.pair)
        sync.tmem_relinquish(pair=spec.pair)
    # Publishes the barriers and the address. It also keeps the load warp from letting the next
    # kernel in before the allocation: that one could take the tensor memory and wait for this one.
    sync.sync_threads()
    (tmem,) = ptx("ld.shared.b32 $0, [$1];", tmem_slot, returns=[Int32])

    # The kernel calls each role itself, since the watchdog's reports name the function it called.
    # Registers are set inside these branches, or DSL 4.8 would give every role the smaller count.
    if warp < spec.epilogue_warps:
        set_registers(spec, for_epilogue=True)
        empty = promoting_warps if const_expr(spec.scale_warps > 0) else epilogue_warps
        empty(plan, shared, accumulators, tmem, warp)
    else:
        set_registers(spec, for_epilogue=False)
        if warp < mma:
            if const_expr(spec.converter_warps > 0):
                assert converted is not None
                converter_warps(plan, shared, converted, tmem, warp - spec.epilogue_warps)
            elif const_expr(spec.scale_warps > 0):
                scale_warp(plan, shared)
        elif warp == load:
            load_warp(plan, shared, work)
        elif warp == mma and Place.here(spec).half() == 0:
            if const_expr(spec.scale_warps > 0):
                stepping_warp(plan, shared, accumulators, tmem)
            else:
                mma_warp(plan, shared, accumulators, converted, tmem)
        elif warp == scheduler and sync.block_rank_in_cluster() == 0:
            # As in CUTLASS, no cluster is cancelled while the previous kernel may hold some SMs.
            sync.wait_for_previous_kernel()
            shared.scheduler.serve()
        # As an `if` of its own, this would keep its registers alive through every other role.
        elif const_expr(spec.side_warps > 0):  # noqa: SIM102
            if (warp > scheduler) & (warp < spec.working_warps):
                side_warps(plan, shared, warp - scheduler - 1)

    # A lone CTA needs no sync, since the MMA warp has waited for each accumulator to be released.
    # But accumulators that overlap are still read after that.
    if const_expr(spec.cluster_size > 1 or spec.overlap > 0):
        meet_cluster(spec)  # Every CTA is done with the tensor memory and the others' barriers.
    if warp == mma:
        if const_expr(spec.overlap > 0):
            sync.tcgen05_fence_after_thread_sync()
        sync.tmem_dealloc(tmem, spec.tmem_columns, pair=spec.pair)


def _allocate(plan: Plan) -> tuple[Shared, sync.Ring, sync.Ring | None, cute.Pointer]:
    spec, smem = plan.spec, SmemAllocator()

    def scheduler() -> Scheduler:
        if spec.dynamic:
            return ClcScheduler.allocate(
                smem,
                spec.dealt_size,
                on_demand=True,
                mixed=spec.mixed_clusters,
                depth=spec.tile_slots,
            )
        return StaticScheduler(plan.grid.units, spec.cluster_size)

    shared = Shared.allocate(smem, plan, scheduler)
    accumulators = sync.Ring.allocate(smem, spec.accumulator_slots, name="accumulators")
    converted = None
    if spec.converter_warps:
        converted = sync.Ring.allocate(smem, spec.converted_stages, name="converted")
    return shared, accumulators, converted, smem.allocate_array(Int32, 1, byte_alignment=4)


def _init_barriers(
    spec: Sm100Spec, shared: Shared, accumulators: sync.Ring, converted: sync.Ring | None
) -> None:
    # Tiles are read by each leader's MMA warp, and by each CTA's warps of the other roles.
    in_each = 1 + spec.side_warps + spec.scale_warps + spec.converter_warps + spec.epilogue_warps
    place = Place.here(spec)
    readers = place.groups() * (spec.group * in_each + 1)
    # A slot is released by each MMA warp that its loads reach, and each converter that its A does.
    releases = place.readers() + spec.converter_warps * place.a_readers()
    shared.init(spec, slot_releases=releases, tile_readers=readers)
    accumulators.init(producers=1, consumers=spec.group * spec.accumulator_readers)
    if converted is not None:
        converted.init(producers=spec.group * spec.converter_warps, consumers=1)
    if spec.cluster_size > 1:
        sync.fence_mbarrier_init()


def compile_arguments(spec: Sm100Spec) -> tuple[Any, ...]:
    return launch, bwkernels_sm100, spec, *launch_arguments()
