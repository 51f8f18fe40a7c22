"""The MMA warp."""

import cutlass
from cutlass import Int32

from bwkernels import sync
from bwkernels.dsl import jit
from bwkernels.gemm.parts.plan import Plan, Shared
from bwkernels.gemm.parts.work import Place
from bwkernels.gemm.sm100.umma import multiply


@jit
def mma_warp(plan: Plan, shared: Shared, accumulators: sync.Ring, tmem: Int32) -> None:
    """Multiply each tile into a free accumulator. In a pair, the leader does this for both."""
    spec, place = plan.spec, Place.here(plan.spec)
    tiles, operands = shared.scheduler.tiles(), shared.operands.consumer()
    results = accumulators.producer()
    while tiles.valid():
        with results.next() as result:
            accumulator = tmem + result.stage * spec.accumulator_columns
            for k_block in cutlass.range(plan.grid.k_blocks, unroll=1):
                with operands.next() as slot:
                    # The MMAs come after the loads, and after the epilogue's reads of the
                    # accumulator, which the outer wait stands for.
                    sync.fence_acquire_shared()
                    sync.tcgen05_fence_after_thread_sync()
                    if sync.elect_one():
                        multiply(spec, accumulator, shared.a, shared.b, slot.stage, k_block > 0)
                        _signal_when_done(place, slot.empty, place.suppliers())
            if sync.elect_one():
                _signal_when_done(place, result.full, Int32(2**spec.group - 1) << place.rank())
        tiles.advance()
    results.drain()


def _signal_when_done(place: Place, barrier: cutlass.cute.Pointer, ctas: Int32) -> None:
    sync.umma_arrive(barrier, ctas if place.spec.cluster_size > 1 else None, pair=place.spec.pair)
