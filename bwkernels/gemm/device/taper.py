"""Tapering: a launch's later tiles are narrower than its first ones, so that all waves are full.

One width for all tiles rarely does that. 132 SMs would share 16,384 columns best in tiles of 248.2,
which 248 columns just fail to cover. Two tiles of 256 and 64 of 248 cover them exactly.

A narrow tile is loaded like a wide one. Its MMAs and its stores leave the last columns out.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32

from bwkernels.dsl import divide, select
from bwkernels.gemm.spec.kernel import KernelSpec


@dataclass(frozen=True)
class Taper:
    """It counts columns of the MMA's product or, if it is built from those sizes, of the result."""

    lacking: Int32  # The columns that a narrow tile lacks. It is 0 if all tiles are alike.
    wide_tiles: Int32  # Along N. They fill whole clusters.
    start: Int32  # The column at which they end.

    @classmethod
    def build(cls, spec: KernelSpec, sizes: Any) -> "Taper | None":
        if not spec.tapers:
            return None
        wide_tiles = Int32(sizes.wide_tiles)
        return cls(Int32(sizes.taper), wide_tiles, wide_tiles * Int32(sizes.width))

    def at(self, column: Int32) -> Int32:
        """The columns that the tile which starts here lacks."""
        return select(column < self.start, 0, self.lacking)

    def before(self, tile: Int32) -> Int32:
        """The columns that all the tiles before this one along N lack."""
        return cutlass.max(tile - self.wide_tiles, 0) * self.lacking


def narrowed(width: Int32, taper: Taper | None, column: Int32) -> Int32:
    """The width of the tile that starts at `column`, in a launch whose first tiles have `width`."""
    return width if taper is None else width - taper.at(column)


def last_row_of_b(spec: KernelSpec, sizes: Any) -> Any:
    """The place of B's last row among those that its CTA multiplies, if the kernel tapers."""
    if not spec.tapers:
        return None
    rows = divide(sizes.width - sizes.taper, spec.group)[0]
    return divide(sizes.n - 1 - sizes.wide_tiles * sizes.width, rows)[1]
