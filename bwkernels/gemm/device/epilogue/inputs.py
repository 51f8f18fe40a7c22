"""How the epilogue's inputs get from global memory into the registers of a piece.

There is a reader for each extent that an input can have, and in streamed.py one more for the
matrices that TMA can load. A reader's `fetch` starts to load what a warp needs for a whole tile,
and waits for nothing. `values` then gives the float32 that goes with each register of one piece.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from cutlass import Boolean, Constexpr, Float32, Int16, Int32, Int64, cute

from bwkernels.dsl import ptx
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.epilogue.row_sums import RowSums
from bwkernels.gemm.device.epilogue.store import Strided
from bwkernels.gemm.device.epilogue.streamed import Stream, Where
from bwkernels.gemm.device.stack import Parts, for_each_part
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.row_sums import ROW_SUMS

# For each type that an input can have: its name in a load, the register that takes it, and its
# name in the conversion from there.
_LOADS: dict[torch.dtype, tuple[str, Any, str]] = {
    torch.float32: ("b32", Float32, "f32"),
    torch.bfloat16: ("b16", Int16, "bf16"),
    torch.float16: ("b16", Int16, "f16"),
    torch.bool: ("u8", Int32, "s32"),
    torch.uint8: ("u8", Int32, "s32"),
    torch.int8: ("s8", Int32, "s32"),
    torch.int16: ("s16", Int32, "s32"),
    torch.int32: ("b32", Int32, "s32"),
    torch.int64: ("b64", Int64, "s64"),
}


@dataclass(frozen=True)
class Scalar:
    """One value for the whole result."""

    dtype: Constexpr[torch.dtype]
    address: Int64

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> list[Any]:
        return [_load(self.dtype, self.address, Boolean(True))]

    def values(self, fetched: list[Float32], where: Where) -> list[Float32]:
        return fetched * where.piece.registers


@dataclass(frozen=True)
class Vector:
    """One value for each row of the MMA's result, or for each column."""

    dtype: Constexpr[torch.dtype]
    per_row: Constexpr[bool]
    base: Int64
    strides: tuple[Int64, Int64, Int64]  # Along the vector, and along the two batch dimensions.
    length: Int32

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> list[Any]:
        lane = Int32(cute.arch.lane_idx())
        if self.per_row:
            slabs, halves = spec.result_slab_rows, range(0, spec.piece_height, 8)
            indices = [row + slab + (lane >> 2) + half for slab in slabs for half in halves]
        else:  # Each lane holds one of every 32 columns, and hands it round when it is needed.
            _, columns = spec.halved_place(0, spec.warp_columns)
            indices = [column + first + lane for first in range(0, columns, 32)]
        return [_load(self.dtype, self._address(work, i), i < self.length) for i in indices]

    def values(self, fetched: list[Float32], where: Where) -> list[Float32]:
        piece, halves = where.piece, where.piece.height // 8
        if self.per_row:
            return [fetched[halves * piece.slab + i // 2 % halves] for i in range(piece.registers)]
        quad, values = 2 * (Int32(cute.arch.lane_idx()) & 3), []
        for column in range(piece.column, piece.column + piece.width, 8):
            held, first = fetched[column // 32], column % 32
            pair = [Float32(cute.arch.shuffle_sync(held, first + quad + i)) for i in (0, 1)]
            values += halves * pair
        return values

    def _address(self, work: Work, index: Int32) -> Int64:
        along, inner, outer = self.strides
        offset = along * index + inner * work.inner_batch + outer * work.outer_batch
        return self.base + offset * self.dtype.itemsize


@dataclass(frozen=True)
class _OfStack(Vector):
    """The scales of a stack's rows."""

    parts: Parts

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> list[Any]:
        part, row = self.parts.at(row)
        return part.fetch(spec, work, row, column)


@dataclass(frozen=True)
class Matrix:
    """One value for each element, with any strides, which the lanes load one by one.

    A tile's values would not fit in registers, so none is fetched ahead.
    """

    dtype: Constexpr[torch.dtype]
    tensor: Strided
    rows: Int32

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> list[Any]:
        return []

    def values(self, fetched: list[Float32], where: Where) -> list[Float32]:
        lane, tensor = Int32(cute.arch.lane_idx()), self.tensor
        row, column = where.row + (lane >> 2), where.column + 2 * (lane & 3)
        first = tensor.address(where.work, row, column)
        starts = first, first + tensor.m_stride * 8
        rows_inside, columns_left = (row < self.rows, row + 8 < self.rows), where.end - column
        values = []
        for i in range(where.piece.registers):
            down, along = where.piece.place(i)
            inside = rows_inside[down // 8] & (along < columns_left)
            bits = _load(self.dtype, starts[down // 8] + tensor.n_stride * along, inside)
            values.append(to_float(self.dtype, bits))
        return values


Reader = Scalar | Vector | Matrix | Stream


def reader_of(input: Input, arguments: Arguments) -> Reader | RowSums:
    if input.name.startswith("b."):
        return for_each_part(_OfStack, partial(_reader_of, input), arguments)
    return _reader_of(input, arguments)


def _reader_of(input: Input, arguments: Arguments) -> Reader | RowSums:
    tensor, sizes = arguments.tensors[input.name], arguments.result_sizes
    if input.name == ROW_SUMS:
        return RowSums(tensor.address, tensor.strides.m, Int32(sizes.m))
    if not input.along:
        return Scalar(input.dtype, tensor.address)
    if input.along == "mn":
        return Matrix(input.dtype, Strided.build(tensor, input.dtype.itemsize), Int32(sizes.m))
    strides = getattr(tensor.strides, input.along), tensor.strides.inner, tensor.strides.outer
    length = Int32(getattr(sizes, input.along))
    return Vector(input.dtype, input.along == "m", tensor.address, strides, length)


def to_float(dtype: torch.dtype, bits: Any) -> Float32:
    """Widen a loaded value. This is its first use, and so the point that waits for memory."""
    if dtype == torch.float32:
        return bits
    opcode = f"cvt{'' if dtype.is_floating_point else '.rn'}.f32.{_LOADS[dtype][2]}"
    return ptx(f"{opcode} $0, $1;", bits, returns=[Float32], pure=True)[0]


def _load(dtype: torch.dtype, address: Int64, inside: Boolean) -> Any:
    name, kind, _ = _LOADS[dtype]
    return ptx(f"ld.global.{name} $0, [$1];", address, updates=[kind(0)], when=inside)[0]
