"""What a CTA does before its warps take their roles.

For a small product this is a good part of the time, and all of it is latency. So three warps do
their parts side by side, while the cluster's barrier is under way.
"""

from collections.abc import Callable

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr

from bwkernels import sync
from bwkernels.dsl import divide, jit
from bwkernels.gemm.device.load.gated import Prefetchable
from bwkernels.gemm.device.load.warp import b_row, b_slice, find_weight_scales, first_work, prepare
from bwkernels.gemm.device.plan import Plan
from bwkernels.gemm.device.work import Place, Work


@jit
def start(
    plan: Plan, warp: Int32, load: Constexpr[int], init_barriers: Constexpr[Callable[[], None]]
) -> Work:
    """Set up the barriers, and give the warp number `load` its first work.

    The warp after it is the scheduler's on both architectures, and is free to do the setting up.
    In a cluster, all barriers are then ready. A lone CTA has yet to call `sync_threads`.
    """
    if warp == load + 1 and sync.elect_one():
        init_barriers()
    if const_expr(plan.spec.cluster_size > 1):
        sync.cluster_arrive_relaxed()  # Only the barriers are published, by a fence of their own.
    work = Work.none()
    if warp == load:
        work = prepare(plan)
    elif const_expr(not plan.spec.signature.ragged):  # noqa: SIM102
        if warp == 0:  # It has nothing else to do until the first loads have landed.
            _warm_up(plan, first_work(plan))
    if const_expr(plan.spec.cluster_size > 1):
        sync.cluster_wait()
    return work


@jit
def _warm_up(plan: Plan, work: Work) -> None:
    """Pull the first tile's first blocks into L2, before the load warp may ask for them.

    The previous kernel may still be writing an operand. No harm comes of it: a prefetch reads no
    value, and those writes go to the same L2.
    """
    place = Place.here(plan.spec)
    end = cutlass.min(work.k_begin + plan.prefetch, work.k_end)
    scales = find_weight_scales(plan, work)
    for k_block in cutlass.range(work.k_begin, end, unroll=1):
        if sync.elect_one():
            _prefetch(plan, place, work, k_block)
        _prefetch_weight_scales(plan, scales, k_block)


@jit
def _prefetch(plan: Plan, place: Place, work: Work, k_block: Int32) -> None:
    """The tiles of a row need the same A, and those of a column the same B, so they take turns."""
    assert isinstance(plan.a, Prefetchable) and isinstance(plan.b, Prefetchable)
    height = plan.spec.cta_rows * plan.spec.cluster[0]
    if (k_block - plan.grid.cluster_width.divmod(work.column)[0]) & (plan.a.turns - 1) == 0:
        plan.a.prefetch(work, work.row, k_block, place.n)
    if (k_block - divide(work.row, height)[0]) & (plan.b.turns - 1) == 0:
        plan.b.prefetch(work, b_row(plan, place, work), k_block, b_slice(place))


def _prefetch_weight_scales(plan: Plan, of_lane: tuple[Int64, ...], k_block: Int32) -> None:
    if plan.weight_scales is not None:
        plan.weight_scales.prefetch(of_lane, k_block)
