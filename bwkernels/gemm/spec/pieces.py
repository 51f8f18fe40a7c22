"""How the epilogue cuts a tile into the pieces that it handles one at a time. Plain Python."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch

from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.layout import (
    PIECE_ROWS,
    TMA_CHUNK,
    Piece,
    ceil_div,
    cut_into_pieces,
)
from bwkernels.gemm.spec.tiling import Tiling

_MAX_WIDE_STREAMS = 8  # In a CTA. More of them have room only for narrow pieces.


class Pieces(Tiling):
    """The pieces of the accumulator that one warp reads, and those of the result that they give."""

    @property
    @abstractmethod
    def epilogue_warps(self) -> int: ...

    @property
    @abstractmethod
    def slab_rows(self) -> tuple[int, ...]:
        """Where each 16-row slab of a warp's accumulator starts, relative to its first."""

    @property
    def warp_columns(self) -> int:
        return self.tile[1]

    @property
    def inputs_to_stream(self) -> tuple[Input, ...]:
        """The matrices for which the pieces are cut, although the stages may leave them no room.

        A stream needs a warp that takes every piece of each tile, in order.
        """
        is_in_order = self.split_k == 1 and not self.stream_k
        return tuple(each for each in self.signature.inputs if each.is_tiled and is_in_order)

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        # A piece's rows are best stored 128 bytes at a time. Narrower pieces need less staging,
        # so they win where its columns are stored instead, and they spread split-K more evenly.
        inputs = self.inputs_to_stream
        has_many_streams = len(inputs) * self.epilogue_warps > _MAX_WIDE_STREAMS
        narrow = self.split_k > 1 or not self.signature.out_n_major or has_many_streams
        narrow |= self.signature.sums_rows  # Its many inputs and outputs need the registers.
        # One-byte results count as two, since wider pieces would take too many registers.
        size = max(2, self.signature.out_dtype.itemsize, *(x.dtype.itemsize for x in inputs))
        is_crowded = inputs and self.epilogue_warps > 4  # Eight warps' buffers must be smaller.
        widest = 32 if narrow or is_crowded else 128 // size
        if self.signature.gated == "n" and self.split_k == 1:
            widest = min(2 * widest, self.widest_gated_piece)
        if self.signature.quantizes:
            widest = self.signature.group_width
        # A warp's 16 rows of the gate and of the up projection count as two groups in a row.
        rows = (0, PIECE_ROWS) if self.signature.paneled == "m" else self.slab_rows
        return cut_into_pieces(rows, self.warp_columns, widest)

    @property
    @abstractmethod
    def mma_rows(self) -> int:
        """This CTA's rows of one MMA."""

    @property
    def gate_run(self) -> int:
        """In a paneled weight, how many rows of the gate come before as many of the up projection.

        One lane must hold both sums. They are the two halves of its warp's columns, or they are in
        the same rows of two MMAs.
        """
        return self.mma_rows if self.signature.paneled == "m" else self.warp_columns // 2

    @property
    def widest_gated_piece(self) -> int:
        """The most columns of the accumulator that a warp has the registers to read at once."""
        return 128

    def halved_place(self, row: Any, column: Any) -> tuple[Any, Any]:
        """Turn a place in the MMA's product, or an extent, into one in the result."""
        gated = self.signature.gated
        return row >> 1 if gated == "m" else row, column >> 1 if gated == "n" else column

    def in_result(self, piece: Piece) -> Piece:
        """The piece of the result that a piece of the accumulator gives."""
        height, width = self.halved_place(piece.height, piece.width)
        return Piece(piece.slab, *self.halved_place(piece.row, piece.column), width, height)

    @cached_property
    def result_pieces(self) -> tuple[Piece, ...]:
        return tuple(map(self.in_result, self.pieces))

    @property
    def result_slab_rows(self) -> tuple[int, ...]:
        """Where each slab of a warp's part of the result starts, relative to its first."""
        return tuple(piece.row for piece in self.result_pieces if piece.column == 0)

    def words_of(self, piece: Piece) -> int:
        """The registers that hold all outputs of a piece of the accumulator, once rounded."""
        types = self.signature
        size = self.in_result(piece).registers * types.out_dtype.itemsize
        return types.outputs * ceil_div(size, 4)

    @property
    def stores_whole_chunks(self) -> bool:
        """Whether each line of each piece of the result has the 16 bytes that TMA needs."""
        types = self.signature
        line = self.piece_widths[0] if types.out_n_major else self.piece_height
        return line * types.out_dtype.itemsize >= TMA_CHUNK

    def may_trim(self, piece: Piece) -> bool:
        return piece.column + piece.width > self.widths[-1]

    @property
    def piece_widths(self) -> tuple[int, ...]:
        """Those of the result's pieces."""
        return tuple(sorted({piece.width for piece in self.result_pieces}))

    @property
    def piece_height(self) -> int:
        """That of the result's pieces."""
        return self.result_pieces[0].height

    def piece_bytes(self, dtype: torch.dtype) -> int:
        """The size of a buffer that holds any piece of the result, in elements of this type."""
        return self.piece_height * self.result_pieces[0].width * dtype.itemsize
