"""An operand's way from global memory, through TMA, to the MMA's matrix descriptor."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int16, Int32, Int64, TFloat32

from bwkernels.dsl import TensorMap, divide, ptx, select
from bwkernels.gemm.device.arguments import Tensor
from bwkernels.gemm.device.memory import EVICT_NORMAL as EVICT_NORMAL  # It was released here.
from bwkernels.gemm.device.memory import cache_policy
from bwkernels.gemm.device.types import DSL_TYPES, registers
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.layout import ScaleLayout, TileLayout

_Layout = TypeVar("_Layout", TileLayout, ScaleLayout)


class Side(NamedTuple):
    """What tells A from B: one has the result's M as its rows, and the other its N."""

    rows: Int64
    row_stride: Int64
    streams: Int64  # Whether L2 should let it go first,
    stays: Int64 | int = 0  # or last.
    last_row: Int64 | None = None  # Its place in the last tile, if tiles differ in width.

    def last_lines(self, slice_lines: Int32) -> Int32:
        """How many rows the last slice has."""
        last_row = self.rows - 1 if self.last_row is None else self.last_row
        return divide(last_row, slice_lines)[1] + 1

    def policy(self) -> Int64:
        return cache_policy(evict_first=self.streams != 0, evict_last=Int64(self.stays) != 0)


class Box(NamedTuple):
    """The part of a tensor that one TMA instruction moves."""

    map: Int64
    corner: list[Any]
    needed: Boolean | bool = True  # Not if it is trimmed off.


@dataclass(frozen=True)
class Edge:
    """The last slice of a K-major operand, which has a box that ends where the tensor does.

    TMA takes several times longer to fill a row beyond the tensor with zeros than to load a real
    one. What the MMA makes of such rows is never stored, so once a stage has been `filled`, and
    holds no undefined bytes, they can stay as they are.
    """

    map: TensorMap
    first: Int32
    lines: Int32

    def loaded(self, row: Int32, slices: int, slice_lines: Int32) -> Int32:
        """Count the lines that reach a filled stage, of some slices that run on from `row`."""
        starts = [row + i * slice_lines for i in range(slices)]
        return sum([select(at < self.first, slice_lines, self.lines) for at in starts])


def operand_map(
    layout: TileLayout, address: Int64, extents: Any, strides: Any, box: tuple[int, int]
) -> TensorMap:
    """Describe a tensor whose boxes land in shared memory as `layout` says."""
    # TMA rounds float32 to TF32 on the way; the MMA would just drop the low bits.
    element = DSL_TYPES[layout.element]
    element = TFloat32 if element is Float32 else element
    chunk = layout.swizzle_chunk
    return TensorMap.tiled(
        address, element, extents, strides, box, swizzle_chunk=chunk, padded=layout.padded
    )


@dataclass(frozen=True)
class Operand:
    """A or B in global memory, as a tensor of (position in a line, line, batch, batch)."""

    layout: Constexpr[TileLayout]
    map: TensorMap
    edge: Edge | None
    rows: Int32  # Of the tensor,
    tile_rows: Int32  # and of a stage.
    slice_lines: Int32
    inner_step: Int32  # 0 where the operand is broadcast along that batch dimension, else 1
    outer_step: Int32
    policy: Int64

    @classmethod
    def build(
        cls, layout: TileLayout, tensor: Tensor, side: Side, tile_rows: Int32, sizes: Any
    ) -> "Operand":
        rows, line_stride = side.rows, side.row_stride if layout.k_major else tensor.strides.k
        strides = line_stride, tensor.strides.inner, tensor.strides.outer
        inner, outer = strides[1] != 0, strides[2] != 0
        extents = (
            *((sizes.k, rows) if layout.k_major else (rows, sizes.k)),
            select(inner, sizes.inner_batches, 1),
            select(outer, sizes.outer_batches, 1),
        )
        box = layout.panel_width, layout.lines // layout.loaders
        tensor_map = operand_map(layout, tensor.address, extents, strides, box)
        lines, edge = Int32(box[1]), None
        if layout.k_major:
            lines = divide(tile_rows, layout.loaders)[0]
            last = side.last_lines(lines)
            edge = Edge(tensor_map.with_lines(last), Int32(rows) - last, last)
            tensor_map = tensor_map.with_lines(lines)
        steps = Int32(inner), Int32(outer)
        return cls(layout, tensor_map, edge, Int32(rows), tile_rows, lines, *steps, side.policy())

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return (self.map,) if self.edge is None else (self.map, self.edge.map)

    def bytes(self, row: Int32, ctas: int, filled: bool) -> Int32:
        """What the loads of one stage bring to `ctas` CTAs, whose rows run on from `row`."""
        layout = self.layout
        if self.edge is None:
            panels = divide(self.tile_rows + layout.panel_width - 1, layout.panel_width)[0]
            return ctas * panels * layout.panel_width * layout.row_bytes
        if not filled:
            return ctas * self.tile_rows * layout.row_bytes
        return self.edge.loaded(row, ctas * layout.loaders, self.slice_lines) * layout.row_bytes

    def load(
        self,
        work: Work,
        row: Int32,
        k_block: Int32,
        to: "Destination",
        barrier: Int32,
        filled: bool,
    ) -> None:
        """One thread loads this CTA's slice of a stage, into every CTA that shares the tile."""
        boxes = self._boxes(work, row, k_block, to.slice, filled)
        slice_bytes = self.slice_lines * self.layout.swizzle
        load_slices(self.layout, boxes, slice_bytes, to, barrier, self.policy)

    def prefetch(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> None:
        """One thread brings into L2 what `load` would fetch."""
        text = "cp.async.bulk.prefetch.tensor.4d.L2.global.tile [$0, {$1, $2, $3, $4}];"
        for box in self._boxes(work, row, k_block, slice, filled=True):
            ptx(text, box.map, *box.corner, when=box.needed)

    def first_line(self, work: Work, k_block: Int32, slice: Int32) -> list[Int32]:
        """Give the coordinates of a slice's first line, in an operand whose lines run across K."""
        line = k_block * self.layout.depth + slice * (self.layout.depth // self.layout.loaders)
        return [line, *self._batch(work)]

    def _batch(self, work: Work) -> tuple[Int32, Int32]:
        return work.inner_batch * self.inner_step, work.outer_batch * self.outer_step

    def _boxes(
        self, work: Work, row: Int32, k_block: Int32, slice: Int32, filled: bool
    ) -> list[Box]:
        """One for each panel. One that would lie wholly beyond the last row takes real rows.

        It cannot be skipped: its bytes are all that keeps the other sharers in step with this CTA.
        """
        layout, k, line = self.layout, k_block * self.layout.depth, slice * self.slice_lines
        batch, address, width = self._batch(work), self.map.address(), layout.panel_width
        panels = range(0, layout.panels * width, width)
        if self.edge is not None:
            line = cutlass.min(row + line, self.edge.first)
            if filled:
                address = select(line == self.edge.first, self.edge.map.address(), address, Int64)
            return [Box(address, [k + panel, line, *batch]) for panel in panels]
        return [
            Box(
                address,
                [select(row + panel < self.rows, row + panel, 0), k + line, *batch],
                panel < layout.rows - max(layout.trims) or panel < self.tile_rows,
            )
            for panel in panels
        ]


@dataclass(frozen=True)
class Destination:
    """Where one CTA's slice of a stage goes."""

    stage: Int32  # Its address, the same in each CTA.
    panel_bytes: Int32
    slice: Int32  # This CTA's number among the sharers,
    mask: Int32  # and their ranks.
    pair: Constexpr[bool]  # Whether the barrier may be in the receiver's peer.
    wanted: Any = True  # Whether this CTA loads the slice at all.


def load_slices(
    layout: TileLayout | ScaleLayout,
    boxes: list[Box],
    slice_bytes: Int32 | int,
    to: Destination,
    barrier: Int32,
    policy: Int64,
) -> None:
    """Load a slice of each panel."""
    rank = len(boxes[0].corner)
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    last = [policy]
    if layout.sharers > 1:
        text, last = text + ".multicast::cluster", [Int16(to.mask), policy]
    if to.pair:
        text += ".cta_group::2"
    text += f".L2::cache_hint [$0], [$2, {registers(3, rank)}], [$1]"
    text += "".join(f", ${3 + rank + i}" for i in range(len(last)))
    start = to.stage + to.slice * slice_bytes
    has_slice = layout.loaders == layout.sharers or to.slice < layout.loaders
    for panel, box in enumerate(boxes):
        target, when = start + panel * to.panel_bytes, has_slice & box.needed & to.wanted
        ptx(f"{text};", target, barrier, box.map, *box.corner, *last, when=when)


@dataclass(frozen=True)
class Buffers(Generic[_Layout]):
    """The stages of an operand, or of its block scales, in shared memory."""

    layout: Constexpr[_Layout]
    base: Int32
    stage_bytes: Int32  # These two are less than the layout's in a trimmed tile.
    panel_bytes: Int32

    def address(self, stage: Int32) -> Int32:
        return self.base + stage * self.stage_bytes


@dataclass(frozen=True)
class Stages(Buffers[TileLayout]):
    """An operand's stages, which the MMA reads through descriptors."""

    def descriptor(self, stage: Int32, mode_bits: int, offset: Int32 | int = 0) -> "Descriptor":
        """Describe a stage to the MMA. Hopper and Blackwell differ only in `mode_bits`."""
        low = self.low_word(offset) + stage * (self.stage_bytes >> 4)
        return self.descriptor_from(low, mode_bits)

    def low_word(self, offset: Int32 | int = 0) -> Int32:
        """The half of the first stage's descriptor that holds its address, in units of 16 bytes."""
        return _low_word(self.base + offset, self.layout.descriptor_strides()[0])

    def descriptor_from(self, low_word: Int32, mode_bits: int) -> "Descriptor":
        start = _joined(low_word, self.layout.descriptor_strides()[1], mode_bits)
        return Descriptor(self.layout, start, self.panel_bytes)


def encode_descriptor(
    base: Int32, steps: Int32, leading: int, stride: int, mode_bits: int
) -> Int64:
    """Make the descriptor of a matrix that starts `steps` times 16 bytes after `base`."""
    return _joined(_low_word(base, leading) + steps, stride, mode_bits)


def _low_word(address: Int32, leading: int) -> Int32:
    # Fields count 16 bytes. The address field leaves out the CTA's rank, in the top byte.
    return ((address & 0x3FFFF) >> 4) + (leading >> 4 << 16)


def _joined(low: Int32, stride: int, mode_bits: int) -> Int64:
    high = (mode_bits >> 32) | (stride >> 4)
    return ptx(f"mov.b64 $0, {{$1, {high:#x}}};", low, returns=[Int64], pure=True)[0]


@dataclass(frozen=True)
class Descriptor:
    """Tells an MMA where and how an operand lies in shared memory."""

    layout: Constexpr[TileLayout]
    start: Int64
    panel_bytes: Int32

    def at(self, row: int, k: int) -> Int64:
        return self.start + Int64(self.layout.offset(row, k, self.panel_bytes) >> 4)
