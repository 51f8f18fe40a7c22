"""The consumer warpgroups: they multiply a tile, and then store it."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit
from bwkernels.gemm.parts.epilogue import Epilogue
from bwkernels.gemm.parts.plan import Plan, Shared
from bwkernels.gemm.parts.stream_k import Partials
from bwkernels.gemm.parts.work import Place, Work
from bwkernels.gemm.sm90.epilogue import AtOnce, Deferred
from bwkernels.gemm.sm90.wgmma import Accumulator
from bwkernels.schedulers import Tiles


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
            sync.mbarrier_wait(self.barriers + self.group, parity, order="relaxed")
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
    row = part * spec.group_rows + 16 * warp_in_group
    epilogue = Epilogue.of_warp(plan, shared, warp, row, Int32(0))
    stores = _stores(epilogue)
    tiles, operands = shared.scheduler.tiles(), shared.operands.consumer()
    turns = Turns.of_group(barriers, group)
    if cutlass.const_expr(spec.pingpong):  # noqa: SIM102
        if group == 1:
            _skip_tile(plan, tiles, operands)
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        if work.k_begin < work.k_end:  # Stream-K has empty units.
            accumulator = Accumulator.of_group(spec, part)
            _multiply_tile(shared, place, work, accumulator, operands, turns, stores)
            if _has_whole_sum(plan, place, warp, tiles.current(), accumulator):
                stores.take(accumulator, work)
            else:
                stores.clear()
        tiles.advance()
        stores.flush_unless(_is_long_tile(plan, tiles))
        if cutlass.const_expr(spec.pingpong):
            _skip_tile(plan, tiles, operands)
    epilogue.finish()


@jit
def _multiply_tile(
    shared: Shared,
    place: Place,
    work: Work,
    accumulator: Accumulator,
    operands: sync.Cursor,
    turns: Turns,
    stores: AtOnce | Deferred,
) -> None:
    """Keep one stage's MMAs queued behind the last's, so a slot is released one step late.

    Only completed MMAs have read it, so the release needs no fence.
    """
    turns.take()
    _multiply_slot(shared, accumulator, operands, False)
    for _ in cutlass.range(work.k_begin + 1, work.k_end, unroll=1):
        finished = operands.previous()
        _multiply_slot(shared, accumulator, operands, True)
        accumulator.wait_for_all_but_last()
        sync.mbarrier_arrive_mask(finished.empty, place.suppliers())
        stores.step()
    turns.pass_on()
    accumulator.wait()
    sync.mbarrier_arrive_mask(operands.previous().empty, place.suppliers())


def _multiply_slot(
    shared: Shared, accumulator: Accumulator, operands: sync.Cursor, accumulate: Constexpr[bool]
) -> None:
    with operands.next() as slot:
        sync.fence_acquire_shared()  # The wait is relaxed, and other CTAs' loads land here too.
        accumulator.multiply(shared.a, shared.b, slot.stage, accumulate=accumulate)


@jit
def _skip_tile(plan: Plan, tiles: Tiles, operands: sync.Cursor) -> None:
    """Pass over the other warpgroup's tile."""
    if tiles.valid():
        operands.skip(plan.grid.k_blocks)
        tiles.advance()


def _stores(epilogue: Epilogue) -> AtOnce | Deferred:
    return Deferred.empty(epilogue) if epilogue.store.spec.defers_stores else AtOnce(epilogue)


def _is_long_tile(plan: Plan, tiles: Tiles) -> cutlass.Boolean:
    """Whether the loop over the current tile's K blocks will take a step for each piece."""
    long = tiles.valid() & (plan.grid.k_blocks > len(plan.spec.pieces))
    stream_k = plan.grid.stream_k
    return long if stream_k is None else long & (tiles.current() < stream_k.whole_tiles)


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
