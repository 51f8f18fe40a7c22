"""The float32 scales of `fp8_group` and `fp8_block`, as a kernel holds them. Plain Python.

A step is 128 of K. The tensor core sums one step at a time, and a thread then multiplies each of
these partial sums by its row's scale and its column's, and adds it to a total in registers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bwkernels.gemm.spec.layout import GATE_ROWS, PIECE_ROWS, Piece, ceil_div, round_up

STEP_K = 128
SCALE_BYTES = 4
_SORTED_ROWS = 16  # Of so many columns of a tile, a lane has four.

# Where a gated product's weight has its up rows, or "" for any other operand.
Parts = Literal["", "halves", "interleaved", "pair"]


@dataclass(frozen=True)
class SumScale:
    """One operand has a scale for each step and each `rows` of its rows."""

    rows: int
    parts: Parts = ""
    # Whether a tile may start anywhere in a block of rows, and not only at a multiple of its size.
    is_shifted: bool = False


class Table(NamedTuple):
    """One operand's scales for one tile and one step, as a list of entries in shared memory.

    Rows that are sure to lie in one block share an entry, and a span is a run of such rows. A
    gated weight has two entries for a span, since its gate and up rows alternate.
    """

    scale: SumScale
    rows: int  # Of the tile.
    span: int
    # Whether each 16 entries are sorted by the lane that needs them, so that one load brings four.
    is_by_lane: bool = False

    @property
    def parts(self) -> int:
        return 2 if self.scale.parts and self.span > 1 else 1

    @property
    def entries(self) -> int:
        return ceil_div(self.rows, self.span) * self.parts

    @property
    def bytes(self) -> int:
        return round_up(self.entries * SCALE_BYTES, 16)

    def entry(self, row: int) -> int:
        if self.is_by_lane:
            return row & ~0b1110 | (row & 0b0110) << 1 | (row & 0b1000) >> 2
        return row // self.span * self.parts + row // GATE_ROWS % self.parts

    def first_row(self, entry: Any) -> Any:
        """The first row of the tile that has this entry."""
        if self.is_by_lane:
            return entry & ~0b1110 | (entry & 0b1100) >> 1 | (entry & 0b0010) << 2
        shift = self.parts - 1
        return (entry >> shift) * self.span + (entry & shift) * GATE_ROWS


class Tables(NamedTuple):
    """All the scales of one tile and one step: those of its rows, and then of its columns."""

    a: Table
    b: Table

    @classmethod
    def of(
        cls, scales: tuple[SumScale, SumScale], rows: int, columns: int, warp_columns: int
    ) -> "Tables":
        """Spans divide each warp's part of the tile, so all warps find their entries alike."""

        def table(scale: SumScale, size: int, in_a_warp: int) -> Table:
            return Table(scale, size, 1 if scale.is_shifted else math.gcd(scale.rows, in_a_warp))

        a, b = table(scales[0], rows, PIECE_ROWS), table(scales[1], columns, warp_columns)
        return cls(a, b._replace(is_by_lane=b.span == 1 and warp_columns % _SORTED_ROWS == 0))

    @property
    def bytes(self) -> int:
        return self.a.bytes + self.b.bytes

    def entries(self, piece: Piece, register: int) -> tuple[int, int]:
        """Give the two entries for one of a lane's sums, counted from that lane's first ones."""
        down, along = piece.place(register)
        return self.a.entry(piece.row + down), self.b.entry(piece.column + along)

    def needed(self, *pieces: Piece) -> tuple[list[int], list[int]]:
        """List the entries of each table that a lane needs for these pieces."""
        pairs = [self.entries(x, register) for x in pieces for register in range(x.registers)]
        return sorted({a for a, _ in pairs}), sorted({b for _, b in pairs})

    def column_loads(self, *pieces: Piece) -> list[tuple[int, int]]:
        """Cut the columns' `needed` entries into vectors: each one's first entry and length."""
        columns = self.needed(*pieces)[1]
        length = 2 if self.b.span == 1 else self.b.parts
        if self.b.is_by_lane and all(entry ^ 2 in columns for entry in columns):
            length = 4
        return [(entry, length) for entry in columns[::length]]

    def registers(self, *pieces: Piece) -> int:
        return sum(map(len, self.needed(*pieces)))

    def places(self, piece: Piece, among: Sequence[Piece]) -> list[int]:
        """Find the entries that are `needed` for a piece in the list of those for several."""
        (rows, columns), (all_rows, all_columns) = self.needed(piece), self.needed(*among)
        return [
            *map(all_rows.index, rows),
            *(len(all_rows) + all_columns.index(x) for x in columns),
        ]

    def extra_columns(self, piece: Piece) -> int:
        """What multiplying a piece's scales costs, in columns whose sums take as long to add."""
        return 2 * math.prod(map(len, self.needed(piece)))
