"""The epilogue warps."""

from cutlass import Int32

from bwkernels import sync
from bwkernels.dsl import divide, jit
from bwkernels.gemm.parts.epilogue import Epilogue
from bwkernels.gemm.parts.plan import Plan, Shared
from bwkernels.gemm.parts.work import Place
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.gemm.sm100.umma import LANE, Accumulator


@jit
def epilogue_warps(
    plan: Plan, shared: Shared, accumulators: sync.Ring, tmem: Int32, warp: Int32
) -> None:
    """Empty each finished accumulator into the result, while the MMAs fill the other."""
    spec, place = plan.spec, Place.here(plan.spec)
    offset, row, column = _part_of_warp(spec, warp)
    epilogue = Epilogue.of_warp(plan, shared, warp, row, column)
    tiles, results = shared.scheduler.tiles(), accumulators.consumer()
    leader = place.rank() - place.half()
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        with results.next() as result:
            sync.tcgen05_fence_after_thread_sync()  # The reads come after the MMAs.
            address = tmem + offset + result.stage * spec.accumulator_columns
            epilogue.write_tile(Accumulator(spec, address), work)
            # The reads are complete, and ordered before the signal that lets MMAs overwrite them.
            sync.tmem_wait_load()
            sync.tcgen05_fence_before_thread_sync()
            sync.mbarrier_arrive(result.empty, order="relaxed", rank=leader, when=sync.elect_one())
        tiles.advance()
    epilogue.finish()


def _part_of_warp(spec: Sm100Spec, warp: Int32) -> tuple[Int32, Int32, Int32]:
    """Where a warp's part starts: in an accumulator, and as a row and column of the tile."""
    mma, quarter = divide(warp, 4)
    column_group, row_group = divide(quarter, 4 // spec.column_groups)
    offset = 32 * quarter * LANE + mma * spec.warp_columns
    row = mma * spec.mma_rows + row_group * spec.warp_rows
    return offset, row, column_group * spec.warp_columns
