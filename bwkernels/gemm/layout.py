"""How operand tiles and pieces of the result lie in shared memory. Plain Python."""

import math
from dataclasses import dataclass
from typing import NamedTuple

SWIZZLE_PERIOD = 1024  # The widest swizzle repeats every 8 lines of 128 bytes.
PIECE_ROWS = 16  # What one warp holds of an MMA's result, per wgmma or per tcgen05.ld.


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


@dataclass(frozen=True)
class TileLayout:
    """One stage of an operand in one CTA: `rows` along M or N, and `depth` along K.

    A line is a run of elements that is contiguous in global memory: a row of a K-major operand,
    one k of an MN-major one. TMA cuts the lines into panels of one swizzle's width, and stores
    panel after panel.
    """

    rows: int
    depth: int
    itemsize: int
    k_major: bool
    sharers: int  # The CTAs of the cluster that need this very tile.

    @property
    def lines(self) -> int:
        return self.rows if self.k_major else self.depth

    @property
    def line_bytes(self) -> int:
        return (self.depth if self.k_major else self.rows) * self.itemsize

    @property
    def swizzle(self) -> int:
        """The width of a panel in bytes; 16 is no swizzle."""
        return math.gcd(self.line_bytes, 128)

    @property
    def panels(self) -> int:
        return self.line_bytes // self.swizzle

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.swizzle

    @property
    def loaders(self) -> int:
        """How many sharers each load and multicast a slice: whole groups of 8 lines."""
        return math.gcd(self.sharers, self.lines // 8)

    @property
    def bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def stage_bytes(self) -> int:
        return round_up(self.bytes, SWIZZLE_PERIOD)

    def offset(self, row: int, k: int) -> int:
        """Where an MMA's operand starts. The hardware swizzles the address afterwards."""
        line, along = (row, k) if self.k_major else (k, row)
        panel, within = divmod(along * self.itemsize, self.swizzle)
        return panel * self.panel_bytes + line * self.swizzle + within

    def descriptor_strides(self) -> tuple[int, int]:
        """The "leading" and the "stride" byte offset of the MMA's matrix descriptor."""
        eight_lines = 8 * self.swizzle
        if self.k_major:
            return 16, eight_lines  # One MMA's K lies within a panel, so the first is unused.
        if self.swizzle == 16:
            return eight_lines, self.panel_bytes
        return self.panel_bytes, eight_lines


class Piece(NamedTuple):
    """16 rows by `width` columns of a warp's accumulator: what the epilogue handles at a time."""

    slab: int
    row: int
    column: int
    width: int

    @property
    def registers(self) -> int:
        return PIECE_ROWS * self.width // 32


def cut_into_pieces(slab_rows: tuple[int, ...], columns: int, widest: int) -> tuple[Piece, ...]:
    """Widths are powers of two, so that a piece's rows are exactly one swizzle wide."""
    pieces = []
    for slab, row in enumerate(slab_rows):
        column, width = 0, widest
        while column < columns:
            while column + width > columns:
                width //= 2
            pieces.append(Piece(slab, row, column, width))
            column += width
    return tuple(pieces)
