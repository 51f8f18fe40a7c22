"""The Hopper GEMM: load warp -> [operands] -> consumer warpgroups, which also store."""

from functools import partial
from typing import Any

from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import kernel
from bwkernels.gemm.device.load.side_warps import side_warps
from bwkernels.gemm.device.load.sum_scales import scale_warp
from bwkernels.gemm.device.load.warp import load_warp
from bwkernels.gemm.device.plan import Plan, Shared, launch, launch_arguments, set_registers
from bwkernels.gemm.device.start import start
from bwkernels.gemm.device.work import Place
from bwkernels.gemm.sm90.mma import consumer_warps
from bwkernels.gemm.sm90.spec import Sm90Spec
from bwkernels.schedulers import AtomicScheduler, Scheduler, StaticScheduler


@kernel
def bwkernels_sm90(plan: Plan) -> None:
    spec, plan = plan.spec, plan.on_device()
    warp = Int32(cute.arch.warp_idx())
    load, scheduler = spec.epilogue_warps, spec.epilogue_warps + 1
    shared, turns = _allocate(plan)
    work = start(plan, warp, load, partial(_init_barriers, spec, shared, turns))
    if const_expr(spec.cluster_size == 1):
        sync.sync_threads()

    # No sync ends the kernel: each ring's producer drains it, so no signal finds its CTA gone.
    if warp < load:
        set_registers(spec, for_epilogue=True)
        consumer_warps(plan, shared, turns, warp)
    else:
        set_registers(spec, for_epilogue=False)
        if warp == load:
            load_warp(plan, shared, work)
        elif warp == scheduler and sync.block_rank_in_cluster() == 0:
            sync.wait_for_previous_kernel()  # It may be drawing from the same counter.
            shared.scheduler.serve()
        if const_expr(spec.side_warps > 0):  # noqa: SIM102
            if warp > scheduler:
                side_warps(plan, shared, warp - scheduler - 1)
        if const_expr(spec.scale_warps > 0):  # noqa: SIM102
            if warp == scheduler + spec.dynamic:  # A static schedule leaves that warp idle.
                scale_warp(plan, shared)


def _allocate(plan: Plan) -> tuple[Shared, cute.Pointer | None]:
    spec, smem = plan.spec, SmemAllocator()

    def scheduler() -> Scheduler:
        if not spec.dynamic:
            return StaticScheduler(plan.grid.units, spec.cluster_size)
        return AtomicScheduler.allocate(
            smem,
            plan.counters,
            plan.grid.units,
            spec.cluster_size,
            on_demand=True,
            depth=spec.tile_slots,
        )

    shared = Shared.allocate(smem, plan, scheduler)
    return shared, smem.allocate_array(Int64, 2, byte_alignment=8) if spec.pingpong else None


def _init_barriers(spec: Sm90Spec, shared: Shared, turns: cute.Pointer | None) -> None:
    # A slot is released by each warp that multiplied from it, in each CTA that its loads reach.
    releases = 4 * spec.groups_per_tile * Place.here(spec).readers()
    in_each = spec.epilogue_warps + 1 + spec.side_warps + spec.scale_warps
    shared.init(spec, releases, tile_readers=spec.cluster_size * in_each)
    if turns is not None:
        sync.mbarrier_init(turns, 4)
        sync.mbarrier_init(turns + 1, 4)
    if spec.cluster_size > 1:
        sync.fence_mbarrier_init()


def compile_arguments(spec: Sm90Spec) -> tuple[Any, ...]:
    return launch, bwkernels_sm90, spec, *launch_arguments()
