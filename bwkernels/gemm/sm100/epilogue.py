"""The epilogue warps, which empty each finished accumulator into the result."""

from cutlass import Int32, const_expr

from bwkernels import sync
from bwkernels.dsl import jit, ptx
from bwkernels.gemm.device.epilogue.fusion import Fetched
from bwkernels.gemm.device.epilogue.warp import Epilogue
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.sm100.accumulator import Accumulator, Emptying, part_of_warp
from bwkernels.schedulers import Tiles


@jit
def epilogue_warps(
    plan: Plan, shared: Shared, accumulators: sync.Ring, tmem: Int32, warp: Int32
) -> None:
    """Store this warp's rows of each tile, while the MMAs go on with the next."""
    place = Place.here(plan.spec)
    _, row, column = part_of_warp(plan.spec, warp)
    epilogue = Epilogue.of_warp(plan, shared, warp, row, column)
    tiles = shared.scheduler.tiles()
    results = Emptying.of(place, accumulators, tmem, warp, plan.grid.width)
    if const_expr(not plan.spec.has_two_epilogues):
        _empty_tiles(plan, tiles, epilogue, results)
    elif plan.result.by_tma != 0:
        _empty_tiles(plan, tiles, epilogue.knowing(by_tma=True), results)
    else:
        _empty_tiles(plan, tiles, epilogue.knowing(by_tma=False), results)
    results.finish()
    epilogue.finish()


@jit
def _empty_tiles(plan: Plan, tiles: Tiles, epilogue: Epilogue, results: Emptying) -> None:
    while tiles.valid():
        work = plan.grid.work(tiles.current(), results.place)
        sync.wait_for_previous_kernel()  # Only now, so that the above is done while it runs.
        if plan.grid.has_sums(work):
            fetched = epilogue.fetch(work)  # The inputs arrive while the MMAs still run.
            with results.next() as accumulator:
                if const_expr(plan.spec.tapers):
                    accumulator.clear_from(plan.grid.width_of(work))
                _empty(epilogue, results, accumulator, work, fetched)
        else:
            epilogue.write_zeros(work)
        tiles.advance()


def _empty(
    epilogue: Epilogue,
    results: Emptying,
    accumulator: Accumulator,
    work: Work,
    fetched: Fetched | None,
) -> None:
    """Store one tile, and release its accumulator at the earliest moment."""
    spec = accumulator.spec
    if spec.overlap:
        accumulator = accumulator.with_overlap_saved()
        results.release()
        epilogue.write_tile(accumulator, work, fetched)
    elif spec.held_pieces:
        for piece in spec.pieces[: -len(spec.held_pieces)]:
            epilogue.write_piece(piece, accumulator, work, fetched)
        held = []
        for number, piece in enumerate(spec.held_pieces):
            held.append(epilogue.compute(piece, accumulator.read(piece), fetched, work))
            _end_block(accumulator.width, number)
        results.release()
        for piece, words in zip(spec.held_pieces, held, strict=True):
            epilogue.write(piece, words, work)
    else:
        epilogue.write_tile(accumulator, work, fetched)
        results.release()


def _end_block(width: Int32, number: int) -> None:
    """Emit a branch that is never taken, and that the assembler will not move reads across.

    Left alone, it starts many reads of tensor memory before it rounds any, and then spills.
    """
    ptx("trap;", when=width == -number)
