"""When a consumer warpgroup learns where its next tile lies.

From the scheduler's message to a tile's corner is a chain of some 60 instructions, each of which
waits for the one before. Between two tiles, the tensor cores would idle through it. So in the
largest tiles, a warpgroup does that work while its last MMAs are still running.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32

from bwkernels.dsl import Registers, pinned
from bwkernels.gemm.device.work import Grid, Place, Work
from bwkernels.schedulers import Tiles


@dataclass(frozen=True)
class Lookahead:
    """A warp's tiles. For each one, call `work`, `during_last_mmas` and `after_stores` in turn."""

    tiles: Tiles
    grid: Grid
    place: Place
    origin: Registers | None  # The next tile's row, column and batch indices, if it looks ahead.

    @classmethod
    def of(cls, tiles: Tiles, grid: Grid, place: Place, *, looks_ahead: bool) -> "Lookahead":
        origin = Registers.holding(*_origin(tiles, grid, place)) if looks_ahead else None
        return cls(tiles, grid, place, origin)

    def work(self) -> Work:
        if self.origin is None:
            return self.grid.work(self.tiles.current(), self.place)
        row, column, inner_batch, outer_batch = self.origin.get()
        return Work(row, column, inner_batch, outer_batch, Int32(0), self.grid.k_blocks)

    def during_last_mmas(self) -> None:
        """The load warp has asked for the next tile by now, so the answer needs no store to end."""
        if self.origin is not None:
            self.tiles.advance()
            # Unless they are pinned, the compiler moves the work back to where it is used.
            self.origin.set(*map(pinned, _origin(self.tiles, self.grid, self.place)))

    def after_stores(self) -> None:
        if self.origin is None:
            self.tiles.advance()


def _origin(tiles: Tiles, grid: Grid, place: Place) -> tuple[Int32, ...]:
    work = grid.work(cutlass.max(tiles.current(), 0), place)  # There may be no tile left.
    return work.row, work.column, work.inner_batch, work.outer_batch
