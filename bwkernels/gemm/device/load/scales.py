"""Block scales, from global into shared memory. They travel in the same slot as their operand."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32, Int64, Uint8
from cutlass.memory import SmemAllocator

from bwkernels.dsl import TensorMap, divide, select
from bwkernels.gemm.device.arguments import Tensor
from bwkernels.gemm.device.load.operand import Box, Buffers, Destination, load_slices
from bwkernels.gemm.device.memory import cache_policy
from bwkernels.gemm.device.work import Work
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
        first = divide(row, SCALE_TILE_ROWS)[0]
        batch = work.inner_batch * self.inner_step, work.outer_batch * self.outer_step
        corners = [[0, line, first + i, *batch] for i in range(layout.row_tiles)]
        boxes = [Box(self.map.address(), corner) for corner in corners]
        slice_bytes = layout.panel_bytes // layout.loaders
        load_slices(layout, boxes, slice_bytes, to, barrier, cache_policy(evict_first=False))


@dataclass(frozen=True)
class ScaleStages(Buffers[ScaleLayout]):
    """The stages of an operand's block scales, in shared memory."""

    @classmethod
    def allocate(cls, smem: SmemAllocator, layout: ScaleLayout, stages: int) -> "ScaleStages":
        base = smem.allocate(stages * layout.bytes, SCALE_LINE_BYTES).toint()
        return cls(layout, Int32(base), Int32(layout.bytes), Int32(layout.panel_bytes))
