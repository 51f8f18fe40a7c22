"""Block scales, from global into shared memory. They travel in the same slot as their operand."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Constexpr, Int32, Int64, Uint8
from cutlass.memory import SmemAllocator

from bwkernels.dsl import TensorMap, divide, select
from bwkernels.gemm.device.arguments import Arguments, Tensor
from bwkernels.gemm.device.load.operand import Box, Buffers, Destination, load_slices
from bwkernels.gemm.device.memory import cache_policy
from bwkernels.gemm.device.stack import Parts, for_each_part
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import (
    SCALE_LINE_BYTES,
    SCALE_TILE_BYTES,
    SCALE_TILE_COLUMNS,
    SCALE_TILE_ROWS,
    ScaleLayout,
)


@dataclass(frozen=True)
class Scales:
    """An operand's scales, as a tensor of (byte in a line, line, tile of rows, batch, batch).

    The tiles of 128 rows by 4 scales are already laid out as the MMA wants them. Their lines mean
    nothing, but let the CTAs that share a tile each load a slice.
    """

    layout: Constexpr[ScaleLayout]
    map: TensorMap
    inner_step: Int32  # 0 where the scales are broadcast along that batch dimension, else 1
    outer_step: Int32

    @classmethod
    def build(cls, layout: ScaleLayout, tensor: Tensor, rows: Int64, sizes: Any) -> "Scales":
        address, batch_strides = tensor.address, (tensor.strides.inner, tensor.strides.outer)
        depth = SCALE_TILE_COLUMNS * layout.block
        lines = divide(sizes.k + depth - 1, depth)[0] * (SCALE_TILE_BYTES // SCALE_LINE_BYTES)
        inner, outer = (stride != 0 for stride in batch_strides)
        extents = (
            SCALE_LINE_BYTES,
            lines,
            divide(rows + SCALE_TILE_ROWS - 1, SCALE_TILE_ROWS)[0],
            select(inner, sizes.inner_batches, 1),
            select(outer, sizes.outer_batches, 1),
        )
        strides = Int64(SCALE_LINE_BYTES), Int64(lines) * SCALE_LINE_BYTES, *batch_strides
        box = SCALE_LINE_BYTES, layout.lines // layout.loaders
        tensor_map = TensorMap.tiled(address, Uint8, extents, strides, box, swizzle_chunk=None)
        return cls(layout, tensor_map, Int32(inner), Int32(outer))

    def load(self, work: Work, row: Int32, k_block: Int32, to: Destination, barrier: Int32) -> None:
        """One thread loads this CTA's slice. Past an edge TMA gives zeros."""
        layout = self.layout
        line = k_block * layout.lines + to.slice * (layout.lines // layout.loaders)
        address, row = self._find(row)
        first = divide(row, SCALE_TILE_ROWS)[0]
        batch = work.inner_batch * self.inner_step, work.outer_batch * self.outer_step
        corners = [[0, line, first + i, *batch] for i in range(layout.row_tiles)]
        boxes = [Box(address, corner) for corner in corners]
        slice_bytes = layout.panel_bytes // layout.loaders
        load_slices(layout, boxes, slice_bytes, to, barrier, cache_policy(evict_first=False))

    def _find(self, row: Int32) -> tuple[Int64, Int32]:
        """Give the address of the map that holds a row's scales, and the row's place in it."""
        return self.map.address(), row


@dataclass(frozen=True)
class _OfStack(Scales):
    parts: Parts

    def _find(self, row: Int32) -> tuple[Int64, Int32]:
        return Parts(tuple(x.map.address() for x in self.parts.values), self.parts.starts).at(row)


def scales_of(spec: KernelSpec, arguments: Arguments) -> tuple[Scales, ...]:
    """Give the block scales of A and of B, or nothing."""

    def build(side: int, given: Arguments) -> Scales:
        tensor = given.tensors[f"{spec.operand_names[side]}.scales"]
        return Scales.build(spec.scales[side], tensor, given.sizes[side], given.sizes)

    if not spec.scales:
        return ()
    return for_each_part(_OfStack, partial(build, 0), arguments), build(1, arguments)


@dataclass(frozen=True)
class ScaleStages(Buffers[ScaleLayout]):
    """The stages of an operand's block scales, in shared memory."""

    @classmethod
    def allocate(cls, smem: SmemAllocator, layout: ScaleLayout, stages: int) -> "ScaleStages":
        base = smem.allocate(stages * layout.bytes, SCALE_LINE_BYTES).toint()
        return cls(layout, Int32(base), Int32(layout.bytes), Int32(layout.panel_bytes))
