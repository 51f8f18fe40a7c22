"""The load warp, which has TMA bring each K block of A and B into the operand ring."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx, select
from bwkernels.gemm.device.load.operand import Buffers, Destination
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.work import Place, Work
from bwkernels.schedulers import Tiles
from bwkernels.schedulers.protocol import cluster_index


@jit
def load_warp(plan: Plan, shared: Shared, work: Work) -> None:
    """Keep the operand ring full, running ahead of the MMAs and on into the next tile.

    `work` is what `prepare` gave: every cycle before the first load adds to the kernel's time.
    """
    place = Place.here(plan.spec)
    tiles, operands = shared.scheduler.tiles(), shared.loads.producer()
    if cutlass.const_expr(plan.spec.signature.ragged):
        # The first tile may be none, which no group has.
        work = plan.grid.work(cutlass.max(tiles.current(), 0), place)
    elif cutlass.const_expr(not shared.scheduler.knows_first_tile):  # Then `work` was only a guess.
        work = plan.grid.work(tiles.current(), place)
    unfilled = Int32(shared.operands.length)  # The stages that nothing has been loaded into yet.
    while tiles.valid():
        first_lap = cutlass.min(unfilled, cutlass.max(work.k_end - work.k_begin, 0))
        middle, unfilled = work.k_begin + first_lap, unfilled - first_lap
        _load_blocks(plan, shared, tiles, operands, work, work.k_begin, middle, filled=False)
        _load_blocks(plan, shared, tiles, operands, work, middle, work.k_end, filled=True)
        if cutlass.const_expr(plan.spec.signature.cuts_result):  # noqa: SIM102
            if not plan.grid.has_sums(work):
                tiles.ask_for_next()
        tiles.advance()
        if tiles.valid():
            work = plan.grid.work(tiles.current(), place)
    # Not earlier: the next kernel's prefetches are to fill the lull in memory traffic from here on.
    sync.launch_dependents()
    operands.drain()


@jit
def _load_blocks(
    plan: Plan,
    shared: Shared,
    tiles: Tiles,
    operands: sync.Cursor,
    work: Work,
    begin: Int32,
    end: Int32,
    filled: Constexpr[bool],
) -> None:
    """`filled` says that each slot has been loaded before. Apart, the two loops decide less."""
    place = Place.here(plan.spec)
    # One ring ahead of the tile's end: early enough to hide the scheduler's answer.
    ask_at = cutlass.max(work.k_end - shared.operands.length, work.k_begin)
    scales = find_weight_scales(plan, work)
    load = partial(_load_block, plan, shared, place, tiles, operands, work, scales, filled)
    if cutlass.const_expr(plan.spec.can_reverse_k):
        # The block is the loop's only counter, so that its direction costs no instruction.
        is_reversed = plan.grid.reverses_k(tiles.current(), place)
        last, step = work.k_end - 1, select(is_reversed, -1, 1)
        k_block, stop, ask_at = [select(is_reversed, last - x, x) for x in (begin, end, ask_at)]
        while k_block != stop:
            load(k_block, ask_at)
            k_block += step
    else:
        for k_block in cutlass.range(begin, end, unroll=1):
            load(k_block, ask_at)


@jit
def _load_block(
    plan: Plan,
    shared: Shared,
    place: Place,
    tiles: Tiles,
    operands: sync.Cursor,
    work: Work,
    scales: tuple[Int64, ...],
    filled: Constexpr[bool],
    k_block: Int32,
    ask_at: Int32,
) -> None:
    if k_block == ask_at:
        tiles.ask_for_next()
    with operands.next() as slot:
        if cutlass.const_expr(filled):
            _follow_readers(plan)
        else:
            sync.wait_for_previous_kernel()  # As late as can be, with the addresses worked out.
        _load_weight_scales(plan, shared, scales, k_block, slot)
        if sync.elect_one():
            _load_slot(plan, shared, place, work, k_block, slot, filled)


def _follow_readers(plan: Plan) -> None:
    """Order the next loads after the threads that read this slot. Completed MMAs need no fence."""
    if not (plan.spec.signature.converts or plan.spec.mask_warps or plan.spec.borrows_staging):
        return
    sync.fence_acquire_shared()
    if plan.spec.load_warp_fences_reads:  # The readers have only released, and are in this CTA.
        sync.fence_proxy_async()
    else:
        sync.fence_proxy_async_acquire()


def find_weight_scales(plan: Plan, work: Work) -> tuple[Int64, ...]:
    return () if plan.weight_scales is None else plan.weight_scales.of_lane(work)


def _load_weight_scales(
    plan: Plan, shared: Shared, of_lane: tuple[Int64, ...], k_block: Int32, slot: sync.Slot
) -> None:
    if plan.weight_scales is not None and shared.weight_scales is not None:
        stage = shared.weight_scales.address(slot.stage)
        plan.weight_scales.load(of_lane, k_block, stage, slot.full)


def _load_slot(
    plan: Plan,
    shared: Shared,
    place: Place,
    work: Work,
    k_block: Int32,
    slot: sync.Slot,
    filled: bool,
) -> None:
    pair = plan.spec.leader_awaits_loads
    # Where a pair's loads all count towards the leader's barrier, the leader alone arms it.
    arms = place.half() == 0 if pair else None
    expected = _slot_bytes(plan, place, work, filled)
    sync.mbarrier_arrive(slot.full, order="relaxed", expect_tx=expected, when=arms)
    barrier = full_barrier(place, slot)

    def to(buffers: Buffers[Any], slice: Int32, sharers: Int32, when: Any = True) -> Destination:
        address = buffers.address(slot.stage)
        return Destination(address, buffers.panel_bytes, slice, sharers, pair, when)

    for slice, when in place.a_slices():
        a = to(shared.a, slice, place.a_sharers(), when)
        plan.a.load(work, work.row, k_block, a, barrier, _may_keep_a(plan, filled))
        if plan.scales:
            a = to(shared.scales[0], slice, place.a_sharers(), when)
            plan.scales[0].load(work, work.row, k_block, a, barrier)
    b = to(shared.b, b_slice(place), place.b_sharers())
    plan.b.load(work, b_row(plan, place, work), k_block, b, barrier, filled)
    if plan.scales:
        b = to(shared.scales[1], place.m, place.column())
        plan.scales[1].load(work, work.column, k_block, b, barrier)


def _may_keep_a(plan: Plan, filled: bool) -> bool:
    """Whether A's rows beyond the edge may stay as they are. A staged result must be replaced."""
    return filled and not plan.spec.borrows_staging


def full_barrier(place: Place, slot: sync.Slot) -> Int32:
    """The barrier on which TMA counts this CTA's loads."""
    barrier = Int32(slot.full.toint())
    return sync.map_to_rank(barrier, place.leader()) if place.spec.leader_awaits_loads else barrier


def _slot_bytes(plan: Plan, place: Place, work: Work, filled: bool) -> Int32:
    """What this CTA's full barrier expects."""
    ctas = 2 if plan.spec.leader_awaits_loads else 1
    a = plan.a.bytes(work.row, ctas, _may_keep_a(plan, filled))
    if ctas == 2 and plan.spec.tapers:  # The peer's rows may begin before the leader's end.
        rows = work.column, work.column + (plan.grid.width_of(work) >> 1)
        b = sum(plan.b.bytes(row, 1, filled) for row in rows)
    else:
        b = plan.b.bytes(b_row(plan, place, work), ctas, filled)
    return a + b + ctas * plan.spec.scale_bytes


@jit
def prepare(plan: Plan) -> Work:
    """What the load warp can do while another warp sets up the barriers. Gives its first work."""
    if sync.elect_one():
        _prefetch_operand_maps(plan)
        for result in plan.results:
            result.prefetch_maps()
    work = Work.none()
    if cutlass.const_expr(not plan.spec.signature.ragged):  # The offsets may not be written yet.
        work = first_work(plan)
    return work


def first_work(plan: Plan) -> Work:
    return plan.grid.work(cluster_index(plan.spec.dealt_size), Place.here(plan.spec))


def _prefetch_operand_maps(plan: Plan) -> None:
    for tensor_map in (*plan.a.maps, *plan.b.maps, *(scales.map for scales in plan.scales)):
        ptx("prefetch.tensormap [$0];", tensor_map.address())


def b_row(plan: Plan, place: Place, work: Work) -> Int32:
    """The first of B's rows that this CTA holds."""
    if plan.spec.pair and (plan.spec.narrowing_step or plan.spec.tapers):
        return work.column + place.half() * (plan.grid.mma_width(plan.spec, work) >> 1)
    return work.column + place.half() * plan.b.tile_rows


def b_slice(place: Place) -> Int32:
    """This CTA's number among the sharers of B."""
    return divide(place.m, place.spec.group)[0]
