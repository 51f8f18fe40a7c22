"""The consumer warpgroups: they multiply a tile, and then store it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, cute

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, select
from bwkernels.gemm.device.epilogue.fusion import Fetched
from bwkernels.gemm.device.epilogue.warp import Epilogue
from bwkernels.gemm.device.load.operand import Descriptor
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.stream_k import Partials
from bwkernels.gemm.device.sum_scales import ScaleReader
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.sm90.accumulator import Accumulator, Chained, Promoting, Release, accumulator_of
from bwkernels.gemm.sm90.epilogue import AtOnce, Deferred, DeferredButLast, ThroughLastSlot
from bwkernels.gemm.sm90.fragments import TileScales
from bwkernels.gemm.sm90.lookahead import Lookahead
from bwkernels.gemm.sm90.release import release_after_own_accesses
from bwkernels.gemm.sm90.scaled import scaled
from bwkernels.gemm.sm90.stagger import Stagger
from bwkernels.gemm.sm90.wgmma import Trim
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.schedulers import Tiles
from bwkernels.schedulers.static import StaticTiles


@dataclass(frozen=True)
class Turns:
    """Ping-pong: two warpgroups take the tensor cores in turn, and store while the other has them.

    Without `barriers` the warpgroups share each tile, and it is always their turn.
    """

    barriers: cute.Pointer | None  # Warpgroup g waits on the g-th.
    group: Int32
    parity: Registers

    @classmethod
    def of_group(cls, barriers: cute.Pointer | None, group: Int32) -> "Turns":
        return cls(barriers, group, Registers.holding(1 - group))  # The first turn is free.

    def take(self) -> None:
        if self.barriers is not None:
            (parity,) = self.parity.get()
            sync.mbarrier_wait(
                self.barriers + self.group, parity, order="relaxed", name="turns", index=self.group
            )
            self.parity.set(parity ^ 1)

    def pass_on(self) -> None:
        if self.barriers is not None:
            other = self.barriers + (1 - self.group)
            sync.mbarrier_arrive(other, order="relaxed", when=sync.elect_one())


@jit
def consumer_warps(plan: Plan, shared: Shared, barriers: cute.Pointer | None, warp: Int32) -> None:
    spec, place = plan.spec, Place.here(plan.spec)
    group, warp_in_group = divide(warp, 4)
    part = divide(group, spec.groups_per_tile)[1]
    warp_rows = 32 if cutlass.const_expr(spec.signature.paneled == "m") else 16
    row = part * spec.group_rows + warp_rows * warp_in_group
    epilogue = Epilogue.of_warp(plan, shared, warp, row, Int32(0))
    tiles, operands = shared.scheduler.tiles(), shared.operands.consumer()
    stores = _stores(plan, shared, epilogue, tiles, operands, warp)
    trim = Trim.of(spec, shared.b, plan.grid.width)
    turns = Turns.of_group(barriers, group)
    scales = _scale_reader(shared, row)
    if cutlass.const_expr(spec.pingpong):  # noqa: SIM102
        if group == 1:
            _skip_tile(plan, tiles, operands, scales)
    ahead = Lookahead.of(tiles, plan.grid, place, looks_ahead=spec.looks_ahead)
    multiply_tile: Any = partial(_multiply_tile, ahead)
    if cutlass.const_expr(spec.promotes):
        multiply_tile = _promote_tile
    while tiles.valid():
        work = ahead.work()
        has_sums = work.k_begin < work.k_end  # Stream-K has empty units, and groups have a tail.
        if cutlass.const_expr(spec.rests):
            has_sums &= work.row + part * spec.group_rows < work.end
        if cutlass.const_expr(spec.signature.ragged):  # Only now is this tile's length known.
            stores.flush_unless(has_sums & (plan.grid.blocks_of(work) > len(spec.pieces)))
        if has_sums:
            decoded = TileScales.of_warp(spec, shared.weight_scales, row, work.k_begin)
            accumulator = accumulator_of(spec, part, row, plan.grid.width_of(work), decoded, trim)
            accumulator = scaled(accumulator, scales)
            sync.wait_for_previous_kernel()  # Only now, so that the above is done while it runs.
            fetched = _fetch_early(epilogue, work)
            stagger = Stagger.of_tile(spec, group, work, plan.lead, shared.operands.length)
            multiply_tile(shared, place, work, accumulator, operands, turns, stagger, stores)
            if _has_whole_sum(plan, place, warp, tiles.current(), accumulator):
                stores.take(accumulator, work, fetched)
            else:
                stores.clear()
        elif cutlass.const_expr(spec.signature.cuts_result):
            turns.take()
            if cutlass.const_expr(spec.rests):
                _rest(place, work, operands, scales)
            turns.pass_on()
            epilogue.write_zeros(work)
        ahead.after_stores()
        stores.flush_unless(_is_long_tile(plan, tiles))
        if cutlass.const_expr(spec.pingpong):
            _skip_tile(plan, tiles, operands, scales)
    epilogue.finish()


@jit
def _multiply_tile(
    ahead: Lookahead,
    shared: Shared,
    place: Place,
    work: Work,
    accumulator: Chained,
    operands: sync.Cursor,
    turns: Turns,
    stagger: Stagger,
    stores: AtOnce | Deferred,
) -> None:
    """MMAs run on from one stage into the next, so a slot is released one step late."""
    turns.take()
    # The first stage overwrites the sums. But if the MMAs are reached by a jump, a second copy of
    # them makes the assembler wait after each: then all stages are alike, and add to zeros.
    first = work.k_begin
    if cutlass.const_expr(place.spec.max_trim == 0):
        _multiply_slot(shared, accumulator, operands, None)
        first += 1
    for k_block in cutlass.range(first, work.k_end, unroll=1):
        stagger.hold(k_block)
        has_last = place.spec.max_trim == 0 or k_block > first
        _multiply_slot(shared, accumulator, operands, _release_of_last(operands, place, has_last))
        stores.step()
    turns.pass_on()
    stagger.let_next_go()
    ahead.during_last_mmas()
    accumulator.finish()
    if cutlass.const_expr(not place.spec.borrows_staging):
        _release_of_last(operands, place)()


@jit
def _promote_tile(
    shared: Shared,
    place: Place,
    work: Work,
    accumulator: Promoting,
    operands: sync.Cursor,
    turns: Turns,
    stagger: Stagger,
    stores: AtOnce | Deferred,
) -> None:
    """This loop has no time for a check in each turn, so a stagger cuts it in two instead."""
    promote = partial(_promote_blocks, shared, place, work, accumulator, operands, turns, stores)
    first = accumulator.describe(shared.a, shared.b, operands.current().stage)
    turns.take()
    _await_slot(place.spec, operands)
    accumulator.prepare_stage()
    if cutlass.const_expr(place.spec.staggers):
        begin = work.k_begin
        while begin < work.k_end:
            stagger.hold(begin)
            end = select(begin < stagger.held_block, stagger.held_block, work.k_end)
            promote(accumulator.describe(shared.a, shared.b, operands.current().stage), begin, end)
            begin = end
        stagger.let_next_go()
    else:
        promote(first, work.k_begin, work.k_end)


@jit
def _promote_blocks(
    shared: Shared,
    place: Place,
    work: Work,
    accumulator: Promoting,
    operands: sync.Cursor,
    turns: Turns,
    stores: AtOnce | Deferred,
    following: tuple[Descriptor, Descriptor],
    begin: Int32,
    end: Int32,
) -> None:
    """A stage is awaited and described during the one before, so its MMAs start without delay."""
    for k_block in cutlass.range(begin, end, unroll=1):
        operands.advance()
        tiles, following = (
            following,
            accumulator.describe(shared.a, shared.b, operands.current().stage),
        )
        has_next = k_block + 1 < work.k_end
        meanwhile = partial(_look_ahead, accumulator, operands, turns, stores, has_next)
        release = _release_of_last(operands, place)
        accumulator.multiply_and_add(*tiles, meanwhile, release)


@jit
def _look_ahead(
    accumulator: Promoting,
    operands: sync.Cursor,
    turns: Turns,
    stores: AtOnce | Deferred,
    has_next: cutlass.Boolean,
) -> None:
    stores.step()
    if has_next:
        _await_slot(accumulator.spec, operands)
        accumulator.prepare_stage()
    else:
        turns.pass_on()


@jit
def _rest(place: Place, work: Work, operands: sync.Cursor, scales: ScaleReader | None) -> None:
    """Free a tile's slots unread, since all of this warpgroup's rows lie beyond their group.

    That leaves the tensor cores, and the chip's power, to those that have rows.
    """
    for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
        with operands.next() as slot:
            sync.mbarrier_arrive_mask(slot.empty, place.suppliers())
        if cutlass.const_expr(scales is not None):
            assert scales is not None
            sync.fence_acquire_shared()  # The release then orders the next copies after these.
            for _ in cutlass.range_constexpr(place.spec.stage_steps):
                scales.wait()
                scales.release()


def _multiply_slot(
    shared: Shared, accumulator: Chained, operands: sync.Cursor, release: Release | None
) -> None:
    _await_slot(accumulator.spec, operands)
    accumulator.multiply(shared.a, shared.b, operands.current().stage, release)
    operands.advance()


def _await_slot(spec: KernelSpec, operands: sync.Cursor) -> None:
    operands.wait()
    sync.fence_acquire_shared()  # The wait is relaxed, and other CTAs' loads land here too.
    if spec.gather_warps:
        sync.fence_proxy_async()  # The MMAs are about to read what the gathering lanes wrote.


def _release_of_last(
    operands: sync.Cursor, place: Place, exists: cutlass.Boolean | bool = True
) -> Release:
    """Give what frees the slot before the current one. Only a trimmed tile's may not exist."""
    finished = operands.previous()
    if place.spec.signature.converts:
        return partial(release_after_own_accesses, finished, place)

    def release() -> None:
        # Only the MMAs have read it, and completed MMAs need no fence.
        sync.mbarrier_arrive_mask(finished.empty, place.suppliers(), when=exists)

    return release


@jit
def _skip_tile(plan: Plan, tiles: Tiles, operands: sync.Cursor, scales: ScaleReader | None) -> None:
    """Pass over the other warpgroup's tile."""
    if tiles.valid():
        blocks = plan.grid.blocks_at(tiles.current(), Place.here(plan.spec))
        operands.skip(blocks)
        if cutlass.const_expr(scales is not None):
            assert scales is not None
            scales.cursor.skip(blocks * plan.spec.stage_steps)
        tiles.advance()


def _scale_reader(shared: Shared, row: Int32) -> ScaleReader | None:
    return None if shared.sum_scales is None else shared.sum_scales.reader(row, Int32(0))


def _stores(
    plan: Plan, shared: Shared, epilogue: Epilogue, tiles: Tiles, operands: sync.Cursor, warp: Int32
) -> AtOnce | Deferred:
    if plan.spec.borrows_staging:
        return ThroughLastSlot(epilogue, shared.a, operands, Place.here(plan.spec), warp)
    if not plan.spec.defers_stores:
        return AtOnce(epilogue)
    deferred = Deferred.empty(epilogue)
    if not plan.spec.stores_last_at_once:
        return deferred
    assert isinstance(tiles, StaticTiles)
    return DeferredButLast(**vars(deferred), tiles=tiles, are_long=_has_long_tiles(plan))


def _fetch_early(epilogue: Epilogue, work: Work) -> Fetched | None:
    return epilogue.fetch(work) if epilogue.store.spec.fetches_early else None


def _is_long_tile(plan: Plan, tiles: Tiles) -> cutlass.Boolean:
    """Whether the loop over the current tile's K blocks will take a step for each piece."""
    if plan.spec.signature.ragged:  # It may; the next tile will see for itself.
        return tiles.valid()
    long = tiles.valid() & _has_long_tiles(plan)
    stream_k = plan.grid.stream_k
    return long if stream_k is None else long & (tiles.current() < stream_k.whole_tiles)


def _has_long_tiles(plan: Plan) -> cutlass.Boolean:
    return plan.grid.k_blocks > len(plan.spec.pieces)


def _has_whole_sum(
    plan: Plan, place: Place, warp: Int32, unit: Int32, accumulator: Accumulator
) -> cutlass.Boolean:
    if plan.grid.stream_k is None:
        return cutlass.Boolean(True)
    warps = plan.spec.epilogue_warps
    partials = Partials(
        plan.grid.stream_k,
        plan.counters,
        plan.partials,
        place.rank() * warps + warp,
        plan.spec.cluster_size * warps,
    )
    return partials.combine(unit, accumulator.registers)
