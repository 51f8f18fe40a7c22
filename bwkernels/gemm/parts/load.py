"""The load warp."""

import cutlass
from cutlass import Int32

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx
from bwkernels.gemm.parts.operand import Destination
from bwkernels.gemm.parts.plan import Plan, Shared
from bwkernels.gemm.parts.work import Place, Work
from bwkernels.schedulers.protocol import cluster_index


@jit
def load_warp(plan: Plan, shared: Shared) -> None:
    """Keep the operand ring full, running ahead of the MMAs and on into the next tile."""
    place = Place.here(plan.spec)
    tiles, operands = shared.scheduler.tiles(), shared.operands.producer()
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        # One ring ahead of the end: early enough to hide the scheduler's answer.
        ask_at = cutlass.max(work.k_end - plan.spec.stages, work.k_begin)
        for k_block in cutlass.range(work.k_begin, work.k_end, unroll=1):
            if k_block == ask_at:
                tiles.ask_for_next()
            with operands.next() as slot:
                _follow_readers(plan)
                if sync.elect_one():
                    _load_slot(plan, shared, place, work, k_block, slot)
        tiles.advance()
    # Not earlier: the next kernel's prefetches are to fill the lull in memory traffic from here on.
    sync.launch_dependents()
    operands.drain()


def _follow_readers(plan: Plan) -> None:
    """A slot that only completed MMAs have read needs no fence. One that threads have read does."""
    if plan.spec.signature.converts:
        sync.fence_acquire_shared()
        sync.fence_proxy_async_acquire()


def _load_slot(
    plan: Plan, shared: Shared, place: Place, work: Work, k_block: Int32, slot: sync.Slot
) -> None:
    spec, pair = plan.spec, plan.spec.leader_awaits_loads
    # Where a pair's loads all count towards the leader's barrier, the leader alone arms it.
    arms = place.half() == 0 if pair else None
    sync.mbarrier_arrive(slot.full, order="relaxed", expect_tx=spec.bytes_per_slot, when=arms)
    barrier = Int32(slot.full.toint())
    if pair:
        barrier = sync.map_to_rank(barrier, place.leader())
    a = Destination(shared.a.address(slot.stage), place.n, place.a_sharers(), pair)
    b = Destination(shared.b.address(slot.stage), _b_slice(place), place.b_sharers(), pair)
    plan.a.load(work, work.row, k_block, a, barrier)
    plan.b.load(work, _b_row(place, work), k_block, b, barrier)
    if plan.scales:
        a = Destination(shared.scales[0].address(slot.stage), place.n, place.a_sharers(), pair)
        b = Destination(shared.scales[1].address(slot.stage), place.m, place.column(), pair)
        plan.scales[0].load(work, work.row, k_block, a, barrier)
        plan.scales[1].load(work, work.column, k_block, b, barrier)


@jit
def warm_up(plan: Plan) -> None:
    """While the previous kernel finishes, pull the first tile's first blocks into L2.

    That kernel may still be writing an operand. No harm comes of it: a prefetch reads no value,
    and those writes go to the same L2.
    """
    spec, place = plan.spec, Place.here(plan.spec)
    work = plan.grid.work(cluster_index(spec.cluster_size), place)
    end = cutlass.min(work.k_begin + plan.prefetch, work.k_end)
    for k_block in cutlass.range(work.k_begin, end, unroll=1):
        if sync.elect_one():
            _prefetch(plan, place, work, k_block)


@jit
def _prefetch(plan: Plan, place: Place, work: Work, k_block: Int32) -> None:
    """The tiles of a row need the same A, and those of a column the same B, so they take turns."""
    height, width = plan.spec.cluster_tile
    if (k_block - divide(work.column, width)[0]) & (plan.a.turns - 1) == 0:
        plan.a.prefetch(work, work.row, k_block, place.n)
    if (k_block - divide(work.row, height)[0]) & (plan.b.turns - 1) == 0:
        plan.b.prefetch(work, _b_row(place, work), k_block, _b_slice(place))


@jit
def prefetch_maps(plan: Plan) -> None:
    if sync.elect_one():
        _prefetch_operand_maps(plan)
        plan.result.prefetch_maps()


def _prefetch_operand_maps(plan: Plan) -> None:
    for tensor_map in (plan.a.map, plan.b.map, *(scales.map for scales in plan.scales)):
        ptx("prefetch.tensormap [$0];", tensor_map.address())


def _b_row(place: Place, work: Work) -> Int32:
    return work.column + place.half() * place.spec.b.rows


def _b_slice(place: Place) -> Int32:
    return divide(place.m, place.spec.group)[0]
