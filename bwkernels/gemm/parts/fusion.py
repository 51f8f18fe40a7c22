"""activation(alpha * accumulator + beta * c + bias), on one piece in a warp's registers."""

from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Boolean, Constexpr, Float32, Int16, Int32, Int64, cute

from bwkernels.dsl import ptx
from bwkernels.gemm.layout import Piece
from bwkernels.gemm.parts.activations import ACTIVATIONS, fma, multiply
from bwkernels.gemm.parts.store import Strided
from bwkernels.gemm.parts.types import PTX_TYPES
from bwkernels.gemm.parts.work import Work
from bwkernels.gemm.spec import Fusion, KernelSpec


@dataclass(frozen=True)
class Vector:
    """One value for each row of the MMA's result, or for each column."""

    dtype: Constexpr[torch.dtype]
    per_row: Constexpr[bool]
    base: Int64
    stride: Int64
    length: Int32

    def fetch(self, spec: KernelSpec, row: Int32, column: Int32) -> list[Float32]:
        """Load a warp's values for a whole tile at once, so as to wait for memory only once."""
        lane = Int32(cute.arch.lane_idx())
        if self.per_row:
            indices = [
                row + slab + (lane >> 2) + half for slab in spec.slab_rows for half in (0, 8)
            ]
        else:
            indices = [column + first + lane for first in range(0, spec.warp_columns, 32)]
        step = self.stride * self.dtype.itemsize
        return [_load(self.dtype, self.base + step * i, i < self.length) for i in indices]

    def spread(self, fetched: list[Float32], piece: Piece) -> list[Float32]:
        """The value that goes with each of a piece's registers."""
        if self.per_row:
            return [fetched[2 * piece.slab + i // 2 % 2] for i in range(piece.registers)]
        quad, values = 2 * (Int32(cute.arch.lane_idx()) & 3), []
        for column in range(piece.column, piece.column + piece.width, 8):
            held, first = fetched[column // 32], column % 32
            values += 2 * [Float32(cute.arch.shuffle_sync(held, first + quad + i)) for i in (0, 1)]
        return values


@dataclass(frozen=True)
class Addends:
    fusion: Constexpr[Fusion]
    alpha: Float32
    beta: Float32
    c: Strided | None
    bias: Vector | None
    m: Int32
    n: Int32

    @classmethod
    def build(
        cls, spec: KernelSpec, alpha: Float32, beta: Float32, c: Int64, bias: Int64, sizes: Any
    ) -> "Addends | None":
        fusion = spec.signature.fusion
        if fusion is None:
            return None
        m, n, matrix, vector = Int32(sizes.m), Int32(sizes.n), None, None
        if fusion.c_dtype is not None:
            strides = sizes.c_m_stride, sizes.c_n_stride, sizes.c_inner_stride, sizes.c_outer_stride
            matrix = Strided.build(c, fusion.c_dtype.itemsize, *strides)
        if fusion.bias_dtype is not None:
            length = m if spec.swap_ab else n
            vector = Vector(fusion.bias_dtype, spec.swap_ab, bias, sizes.bias_stride, length)
        return cls(fusion, alpha, beta, matrix, vector, m, n)

    def fetch(self, spec: KernelSpec, row: Int32, column: Int32) -> list[Float32]:
        return [] if self.bias is None else self.bias.fetch(spec, row, column)

    def apply(
        self,
        values: list[Float32],
        fetched: list[Float32],
        piece: Piece,
        work: Work,
        corner: tuple[Int32, Int32],
    ) -> list[Float32]:
        if self.bias is None:
            values = [multiply(value, self.alpha) for value in values]
        else:
            biases = self.bias.spread(fetched, piece)
            values = [fma(x, self.alpha, bias) for x, bias in zip(values, biases, strict=True)]
        if self.c is not None:
            addends = self._load_c(self.c, piece, work, *corner)
            values = [fma(c, self.beta, x) for x, c in zip(values, addends, strict=True)]
        if self.fusion.activation is not None:
            values = [ACTIVATIONS[self.fusion.activation](value) for value in values]
        return values

    def _load_c(
        self, c: Strided, piece: Piece, work: Work, row: Int32, column: Int32
    ) -> list[Float32]:
        lane = Int32(cute.arch.lane_idx())
        row, column = row + (lane >> 2), column + 2 * (lane & 3)
        first = c.address(work, row, column)
        starts = first, first + c.m_stride * 8
        rows_inside, columns_left = (row < self.m, row + 8 < self.m), self.n - column
        values = []
        for i in range(piece.registers):
            half, along = i // 2 % 2, 8 * (i // 4) + i % 2
            inside = rows_inside[half] & (along < columns_left)
            values.append(_load(self.fusion.c_dtype, starts[half] + c.n_stride * along, inside))
        return values


def _load(dtype: torch.dtype, address: Int64, inside: Boolean) -> Float32:
    if dtype == torch.float32:
        return ptx("ld.global.f32 $0, [$1];", address, updates=[Float32(0)], when=inside)[0]
    (bits,) = ptx("ld.global.b16 $0, [$1];", address, updates=[Int16(0)], when=inside)
    return ptx(f"cvt.f32.{PTX_TYPES[dtype]} $0, $1;", bits, returns=[Float32], pure=True)[0]
