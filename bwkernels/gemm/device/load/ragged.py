"""Loads an operand that has the ragged dimension of a grouped product.

Along a ragged M or N, a tile simply runs on into the next group's rows. They affect only sums that
are never stored.

Along a ragged K that would not do, since a NaN of another group's must not reach the MMA. TMA
fills in zeros only outside a tensor. So to TMA the operand is a row of overlapping windows, one
that starts at each k. A block that has too few lines left is loaded from before its window's start,
which puts the zeros first and the lines after them. That needs lines that run across K. Where an
operand's run along K, both are loaded with other groups' elements, which the mask warps clear.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64

from bwkernels.dsl import TensorMap
from bwkernels.gemm.device.arguments import Tensor
from bwkernels.gemm.device.load.operand import (
    Box,
    Destination,
    Operand,
    Side,
    load_slices,
    operand_map,
)
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import TileLayout


def k_window(work: Work, k_block: Int32, depth: int) -> tuple[Int32, Int32]:
    """Give the first k of a block of a ragged K, and minus the lines of zeros that precede it."""
    start = work.begin + k_block * depth
    return start, cutlass.min(cutlass.max(work.end - start, 0), depth) - depth


def masked_k(work: Work, k_block: Int32, depth: int, k_step: int) -> Int32:
    """Give a block's first k. With a `k_step`, a group's first block starts on a multiple of it."""
    return k_block * depth + (work.begin & -k_step) if k_step else k_block * depth


@dataclass(frozen=True)
class RaggedOperand:
    """Takes the place of an `Operand`. All groups share its one matrix."""

    layout: Constexpr[TileLayout]
    k_step: Constexpr[int]  # The spec's `masked_step`.
    map: TensorMap
    policy: Int64

    @classmethod
    def build(
        cls, spec: KernelSpec, layout: TileLayout, tensor: Tensor, side: Side, sizes: Any
    ) -> "RaggedOperand":
        k_step = spec.masked_step
        address, box = tensor.address, (layout.panel_width, layout.lines // layout.loaders)
        if layout.ragged == "depth" and not k_step:
            extents = side.rows, cutlass.min(sizes.k, layout.depth), sizes.k
            windows = operand_map(layout, address, extents, (tensor.strides.k,) * 2, box)
            # The last windows reach past the tensor's end, although no box does.
            return cls(layout, k_step, windows.with_gaps(), side.policy())
        matrix = (sizes.k, side.rows) if layout.k_major else (side.rows, sizes.k)
        stride = side.row_stride if layout.k_major else tensor.strides.k
        tensor_map = operand_map(layout, address, matrix, (stride,), box)
        return cls(layout, k_step, tensor_map, side.policy())

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return (self.map,)

    @property
    def tile_rows(self) -> int:
        return self.layout.rows

    def bytes(self, row: Int32, ctas: int, filled: bool) -> int:
        """What the loads of one stage bring to `ctas` CTAs."""
        return ctas * self.layout.rows * self.layout.row_bytes

    def load(
        self, work: Work, row: Int32, k_block: Int32, to: Destination, barrier: Int32, filled: bool
    ) -> None:
        """One thread loads this CTA's slice of a stage, into every CTA that shares the tile."""
        layout, lines = self.layout, self.layout.lines // self.layout.loaders
        if layout.k_major:
            k = masked_k(work, k_block, layout.depth, self.k_step)
            along, outer = k, [row + to.slice * lines]
        else:
            along, outer = row, self.first_line(work, k_block, to.slice)
        address, width = self.map.address(), layout.panel_width
        boxes = [Box(address, [along + i * width, *outer]) for i in range(layout.panels)]
        load_slices(layout, boxes, lines * layout.swizzle, to, barrier, self.policy)

    def first_line(self, work: Work, k_block: Int32, slice: Int32) -> list[Int32]:
        """Give the coordinates of a slice's first line, in an operand whose lines run across K."""
        layout = self.layout
        line = slice * (layout.depth // layout.loaders)
        if layout.ragged == "depth" and not self.k_step:
            window, first = k_window(work, k_block, layout.depth)
            return [first + line, window]
        return [masked_k(work, k_block, layout.depth, self.k_step) + line]


def operand_of(
    spec: KernelSpec, layout: TileLayout, tensor: Tensor, side: Side, tile_rows: Int32, sizes: Any
) -> Operand | RaggedOperand:
    """Describe a tensor whose tiles TMA loads as they lie."""
    if layout.ragged:
        return RaggedOperand.build(spec, layout, tensor, side, sizes)
    return Operand.build(layout, tensor, side, tile_rows, sizes)
