"""What a CTA does before its warps take their roles.

For a small product this is a good part of the time, and all of it is latency. So three warps do
their parts side by side.
"""

from collections.abc import Callable

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr

from bwkernels import sync
from bwkernels.dsl import jit
from bwkernels.gemm.device.load.gated import Prefetchable
from bwkernels.gemm.device.load.warp import b_row, b_slice, find_weight_scales, prepare
from bwkernels.gemm.device.plan import Plan
from bwkernels.gemm.device.work import Place, Work
from bwkernels.schedulers.protocol import cluster_index


@jit
def start(
    plan: Plan, warp: Int32, load: Constexpr[int], init_barriers: Constexpr[Callable[[], None]]
) -> Work:
    """Set up the barriers, and give the warp number `load` its first work.

    The warp after it is the scheduler's on both architectures, and is free to do the setting up.
    In a cluster, all barriers are then ready. A lone CTA has yet to call `sync_threads`.
    """
    if const_expr(not plan.spec.signature.ragged):  # noqa: SIM102
        if warp == 0:  # It has nothing else to do until the first loads have landed.
            _prefetch(plan)
    if warp == load + 1 and sync.elect_one():
        init_barriers()
    if const_expr(plan.spec.cluster_size > 1):
        sync.cluster_arrive_relaxed()  # Only the barriers are published, by a fence of their own.
    work = Work.none()
    if warp == load:
        work = prepare(plan)
    if const_expr(plan.spec.cluster_size > 1):
        sync.cluster_wait()
    return work


@jit
def _prefetch(plan: Plan) -> None:
    """Pull this cluster's share of the first blocks into L2.

    The previous kernel may still be writing an operand. No harm comes of it: a prefetch reads no
    value, and those writes go to the same L2.
    """
    assert isinstance(plan.a, Prefetchable) and isinstance(plan.b, Prefetchable)
    rows, columns = plan.prefetch.rows, plan.prefetch.columns
    line, place = plan.grid.dealt(cluster_index(plan.spec.dealt_size), Place.here(plan.spec))
    of_a, of_b = rows.work(line, plan.grid, place), columns.work(line, plan.grid, place)
    scales = find_weight_scales(plan, of_a)
    for k_block in cutlass.range(of_a.k_begin, of_a.k_begin + plan.prefetch.blocks, unroll=1):
        if sync.elect_one():
            if line < rows.count:
                plan.a.prefetch(of_a, of_a.row, k_block, place.n)
            if line < columns.count:
                plan.b.prefetch(of_b, b_row(plan, place, of_b), k_block, b_slice(place))
        if line < rows.count:
            _prefetch_weight_scales(plan, scales, k_block)


def _prefetch_weight_scales(plan: Plan, of_lane: tuple[Int64, ...], k_block: Int32) -> None:
    if plan.weight_scales is not None:
        plan.weight_scales.prefetch(of_lane, k_block)
