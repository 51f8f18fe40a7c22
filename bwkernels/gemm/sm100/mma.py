"""The MMA warp, which multiplies the loaded stages into an accumulator."""

import cutlass
from cutlass import Int32, const_expr

from bwkernels import sync
from bwkernels.dsl import jit
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.sm100.accumulator import Filling, signal_when_done
from bwkernels.gemm.sm100.feeds import Feed, choose_feed
from bwkernels.gemm.sm100.triples import multiply_triples


@jit
def mma_warp(
    plan: Plan, shared: Shared, accumulators: sync.Ring, converted: sync.Ring | None, tmem: Int32
) -> None:
    """Multiply each tile into a free accumulator. In a pair, the leader does this for both."""
    spec, place = plan.spec, Place.here(plan.spec)
    tiles, operands = shared.scheduler.tiles(), shared.operands.consumer()
    results = Filling.of(place, accumulators, tmem)
    feed = choose_feed(place, shared, plan.grid, converted, tmem)
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        if plan.grid.has_sums(work):
            accumulator, first, blocks = results.begin(), Int32(0), plan.grid.blocks_of(work)
            if const_expr(spec.triple_instruction is not None):
                first = multiply_triples(place, shared, operands, work, accumulator, tmem, blocks)
            for k_block in cutlass.range(first, blocks, unroll=1):
                with operands.next() as slot, feed.ready():
                    _multiply_block(feed, results, work, slot, accumulator, k_block, blocks)
            results.end()
        tiles.advance()
    results.drain()


@jit
def _multiply_block(
    feed: Feed,
    results: Filling,
    work: Work,
    slot: sync.Slot,
    accumulator: Int32,
    k_block: Int32,
    k_blocks: Int32,
) -> None:
    """Issue the MMAs of one slot, and have the slot freed when they are complete."""
    place = results.place
    # The MMAs come after the loads, and after the epilogue's reads of the accumulator.
    sync.fence_acquire_shared()
    sync.tcgen05_fence_after_thread_sync()
    if const_expr(place.spec.halved):
        if sync.elect_one():
            feed.multiply(work, slot.stage, accumulator, k_block > 0, (0,))
        results.between_halves(k_block == 0, k_block == k_blocks - 1)
    if sync.elect_one():
        feed.multiply(work, slot.stage, accumulator, k_block > 0, place.spec.last_mmas)
        signal_when_done(place, slot.empty, place.suppliers())
