"""An operand's way from global memory, through TMA, to the MMA's matrix descriptor."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, Int16, Int32, Int64, TFloat32, cute
from cutlass.memory import SmemAllocator

from bwkernels.dsl import TensorMap, ptx, select
from bwkernels.gemm.layout import SWIZZLE_PERIOD, ScaleLayout, TileLayout
from bwkernels.gemm.parts.types import DSL_TYPES, registers
from bwkernels.gemm.parts.work import Work

# L2 cache policies, as `createpolicy.fractional` encodes them.
EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


@dataclass(frozen=True)
class Operand:
    """A or B in global memory, as a tensor of (position in a line, line, batch, batch)."""

    layout: Constexpr[TileLayout]
    map: TensorMap
    inner_step: Int32  # 0 where the operand is broadcast along that batch dimension, else 1
    outer_step: Int32
    policy: Int64
    turns: Int32  # The clusters that take turns to prefetch a block: a power of two.

    @classmethod
    def build(
        cls,
        layout: TileLayout,
        address: Int64,
        rows: Int64,
        strides: tuple[Int64, Int64, Int64],
        sizes: Any,
        readers: Int64,
        streams: Int64,
    ) -> "Operand":
        inner, outer = strides[1] != 0, strides[2] != 0
        extents = (
            *((sizes.k, rows) if layout.k_major else (rows, sizes.k)),
            select(inner, sizes.inner_batches, 1),
            select(outer, sizes.outer_batches, 1),
        )
        box = layout.panel_width, layout.lines // layout.loaders
        # TMA rounds float32 to TF32 on the way; the MMA would just drop the low bits.
        element = DSL_TYPES[layout.element]
        element = TFloat32 if element is Float32 else element
        tensor_map = TensorMap.tiled(
            address,
            element,
            extents,
            strides,
            box,
            swizzle_chunk=layout.swizzle_chunk,
            padded=layout.padded,
        )
        policy = select(streams != 0, _EVICT_FIRST, EVICT_NORMAL, Int64)
        turns = select(readers >= 4, select(readers >= 8, 8, 4), select(readers >= 2, 2, 1))
        return cls(layout, tensor_map, Int32(inner), Int32(outer), policy, turns)

    def load(
        self, work: Work, row: Int32, k_block: Int32, to: "Destination", barrier: Int32
    ) -> None:
        """One thread loads this CTA's slice of a stage, into every CTA that shares the tile."""
        boxes = self._boxes(work, row, k_block, to.slice)
        load_slices(self.layout, boxes, to, barrier, self.policy)

    def prefetch(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> None:
        """One thread brings into L2 what `load` would fetch."""
        for box in self._boxes(work, row, k_block, slice):
            ptx("cp.async.bulk.prefetch.tensor.4d.L2.global.tile [$0, {$1, $2, $3, $4}];", *box)

    def _boxes(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> list[list[Any]]:
        layout = self.layout
        k = k_block * layout.depth
        along, line = (k, row) if layout.k_major else (row, k)
        line += slice * (layout.lines // layout.loaders)
        batch = work.inner_batch * self.inner_step, work.outer_batch * self.outer_step
        return [
            [self.map.address(), along + panel * layout.panel_width, line, *batch]
            for panel in range(layout.panels)
        ]


@dataclass(frozen=True)
class Destination:
    stage: Int32  # Its address, the same in each CTA.
    slice: Int32  # This CTA's number among the sharers,
    mask: Int32  # and their ranks.
    pair: Constexpr[bool]  # Whether the barrier may be in the receiver's peer.


def load_slices(
    layout: TileLayout | ScaleLayout,
    boxes: list[list[Any]],
    to: Destination,
    barrier: Int32,
    policy: Int64,
) -> None:
    """Load a slice of each panel. A box is a tensor map's address and the coordinates."""
    rank = len(boxes[0]) - 1
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    last = [policy]
    if layout.sharers > 1:
        text, last = text + ".multicast::cluster", [Int16(to.mask), policy]
    if to.pair:
        text += ".cta_group::2"
    text += f".L2::cache_hint [$0], [$2, {registers(3, rank)}], [$1]"
    text += "".join(f", ${3 + rank + i}" for i in range(len(last)))
    start = to.stage + to.slice * (layout.panel_bytes // layout.loaders)
    has_slice = to.slice < layout.loaders if layout.loaders < layout.sharers else None
    for panel, box in enumerate(boxes):
        ptx(f"{text};", start + panel * layout.panel_bytes, barrier, *box, *last, when=has_slice)


@dataclass(frozen=True)
class Stages:
    """An operand's buffers in shared memory."""

    layout: Constexpr[TileLayout]
    base: Int32

    @classmethod
    def allocate(cls, smem: SmemAllocator, layout: TileLayout, stages: int) -> "Stages":
        buffers: cute.Pointer = smem.allocate(stages * layout.stage_bytes, SWIZZLE_PERIOD)
        return cls(layout, Int32(buffers.toint()))

    def address(self, stage: Int32) -> Int32:
        return self.base + stage * self.layout.stage_bytes

    def descriptor(self, stage: Int32, mode_bits: int, offset: Int32 | int = 0) -> "Descriptor":
        """Hopper and Blackwell differ only in `mode_bits`, the descriptor's upper 18."""
        leading, stride = self.layout.descriptor_strides()
        steps = stage * (self.layout.stage_bytes >> 4)
        start = encode_descriptor(self.base + offset, steps, leading, stride, mode_bits)
        return Descriptor(self.layout, start)


def encode_descriptor(
    base: Int32, steps: Int32, leading: int, stride: int, mode_bits: int
) -> Int64:
    """Of a matrix that starts `steps` times 16 bytes after `base`."""
    # Fields count 16 bytes. The address field leaves out the CTA's rank, in the top byte.
    low = ((base & 0x3FFFF) >> 4) + (leading >> 4 << 16) + steps
    high = (mode_bits >> 32) | (stride >> 4)
    return ptx(f"mov.b64 $0, {{$1, {high:#x}}};", low, returns=[Int64], pure=True)[0]


@dataclass(frozen=True)
class Descriptor:
    """Tells an MMA where and how an operand lies in shared memory."""

    layout: Constexpr[TileLayout]
    start: Int64

    def at(self, row: int, k: int) -> Int64:
        return self.start + (self.layout.offset(row, k) >> 4)
