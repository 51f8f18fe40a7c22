"""The tensor maps with which TMA stores pieces of the result, or loads those of an input."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int32, Int64

from bwkernels.dsl import TensorMap, divide, select
from bwkernels.gemm.device.arguments import Tensor
from bwkernels.gemm.device.epilogue.buffers import memory_order
from bwkernels.gemm.device.taper import Taper
from bwkernels.gemm.device.types import DSL_TYPES
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import TMA_CHUNK, Piece

_MOST_PINNED = 3  # Tensors. The addresses of more would take too many registers.


@dataclass(frozen=True)
class Windows:
    """Makes TMA stop at the edge of a trimmed tile, which may cut through a piece.

    TMA cuts a box short only where a dimension of its tensor ends. So the tensor is described as
    overlapping windows, each as wide as a tile, with one more dimension that says where a window
    starts. A tile takes the window that starts with it, and the last tile the one that ends with
    the tensor. A tapered tile takes the window that ends with it.
    """

    step: Constexpr[int]  # The columns from one window's start to the next's.
    last: Int32  # Where the last one starts.
    taper: Taper | None = None

    def place(self, work: Work, column: Int32) -> tuple[Int32, Int32]:
        """Give a column's position within this tile's window, and the number of that window."""
        start = work.column if self.taper is None else work.column - self.taper.at(work.column)
        start = cutlass.min(start, self.last)
        return column - start, divide(start, self.step)[0]


@dataclass(frozen=True)
class PieceMaps:
    """A tensor that has the result's shape, unbroadcast, and the same contiguous dimension."""

    spec: Constexpr[KernelSpec]
    maps: tuple[TensorMap, ...]  # One for each width of piece.
    windows: Windows | None
    addresses: tuple[Int64, ...] = ()  # Of the maps, once they are `pinned`.

    @classmethod
    def build(cls, spec: KernelSpec, tensor: Tensor, dtype: torch.dtype, sizes: Any) -> "PieceMaps":
        strides, columns, windows = tensor.strides, sizes.n, None
        line_stride = memory_order(spec, strides.m, strides.n)[1]
        outer = [(sizes.inner_batches, strides.inner), (sizes.outer_batches, strides.outer)]
        if spec.max_trim:
            columns = cutlass.min(sizes.width, sizes.n)
            # A stride is a multiple of 16 bytes, and so are the widths of tile and tensor.
            step = 16 // dtype.itemsize if spec.signature.out_n_major else 1
            windows = Windows(step, Int32(sizes.n - columns), Taper.build(spec, sizes))
            stride = Int64(step) if spec.signature.out_n_major else line_stride
            outer.insert(0, (divide(windows.last, step)[0] + 1, stride))
        length, lines = memory_order(spec, sizes.m, columns)
        if spec.signature.cuts_result:  # All groups share the one matrix.
            window = cutlass.min(lines, _window_lines(spec)) if spec.cuts_between_lines else lines
            outer, lines = [(lines - window + 1, line_stride), (1, Int64(0))], window
        extents = length, lines, *(extent for extent, _ in outer)
        apart = line_stride, *(stride for _, stride in outer)
        boxes = [memory_order(spec, spec.piece_height, width) for width in spec.piece_widths]
        # The lanes store pieces with shorter lines than TMA takes, but the map must be well formed.
        boxes = [(max(length, TMA_CHUNK // dtype.itemsize), lines) for length, lines in boxes]
        maps = [TensorMap.tiled(tensor.address, DSL_TYPES[dtype], extents, apart, x) for x in boxes]
        return cls(spec, tuple(maps), windows)

    def pinned(self, width: Int32) -> "PieceMaps":
        """On the device, work out the maps' addresses once.

        The assembler would add up each anew for every piece, unless it depends on a run-time
        value. The tile's `width`, which is never 0, serves as one.
        """
        if len(self.spec.streamed_inputs) + self.spec.signature.outputs > _MOST_PINNED:
            return self
        addresses = tuple(select(width != 0, each.address(), 0, Int64) for each in self.maps)
        return replace(self, addresses=addresses)

    @property
    def rank(self) -> int:
        return 4 if self.windows is None else 5

    def box(self, piece: Piece, work: Work, row: Int32, column: Int32) -> list[Any]:
        """Give the map's address and the coordinates of the piece that starts at (row, column)."""
        window: list[Int32] = []
        if self.windows is not None:
            column, *window = self.windows.place(work, column)
        number = self.spec.piece_widths.index(piece.width)
        address = self.addresses[number] if self.addresses else self.maps[number].address()
        along, line = memory_order(self.spec, row, column)
        if not self.spec.signature.cuts_result:
            return [address, along, line, *window, work.inner_batch, work.outer_batch]
        start = Int32(0)
        if self.spec.cuts_between_lines:
            start = cutlass.max(cutlass.min(line, work.end - _window_lines(self.spec)), 0)
        return [address, along, line - start, start, Int32(0)]

    def stays_in_group(self, piece: Piece, work: Work, row: Int32, column: Int32) -> Boolean:
        """Whether TMA would store none of this piece into another group of a grouped result."""
        spec, start = self.spec, self.spec.along_ragged(row, column)
        last = start + spec.along_ragged(piece.height, piece.width)
        stays = work.end >= (_window_lines(spec) if spec.cuts_between_lines else last)
        return stays & (start >= work.begin) if spec.ragged_step > 1 else stays


def _window_lines(spec: KernelSpec) -> int:
    """The height of the windows that make TMA stop at the end of a group.

    They work as a trimmed tile's do, but one starts at every line. A piece takes the window that
    starts with it or, if that would reach beyond its group, the one that ends with the group.
    """
    return spec.along_ragged(spec.piece_height, spec.piece_widths[-1])
