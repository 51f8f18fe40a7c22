"""Loads a gated product's weight so that each lane of the epilogue can have both of its sums.

A weight that is contiguous along K is loaded in groups: 8 rows of the gate, and the same 8 of the
up projection. TMA does the interleaving. To it the weight is a tensor of (k, row in the group, gate
or up, group, batch). Halves, alternating rows and two separate tensors then differ only in their
strides, and share one kernel.

In a weight that is contiguous along N, 8 rows are only 16 bytes of a line, and boxes that narrow
are slow. So alternating rows are loaded as they lie, and halves in whole panels of each.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64

from bwkernels.dsl import TensorMap, divide, jit, ptx, select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.load.operand import (
    Box,
    Destination,
    Edge,
    Operand,
    Side,
    load_slices,
    operand_map,
)
from bwkernels.gemm.device.load.ragged import RaggedOperand, masked_k, operand_of
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.elements import bits
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import GATE_ROWS, GROUP_ROWS, TileLayout


def up_comes_first(arguments: Arguments) -> Boolean:
    """TMA's strides cannot be negative, so a group begins with whichever lies first in memory."""
    return arguments.tensors["b_up"].address < arguments.tensors["b"].address


@dataclass(frozen=True)
class GatedWeight:
    """Takes the place of an `Operand`. Its rows are counted as they lie in shared memory.

    TMA cuts a box short only at the end of a dimension, so it would read all of a last group that
    the weight fills in part. The edge's map therefore has the rows as one dimension, and a slice
    that reaches beyond the whole groups is loaded through it, a group at a time.
    """

    layout: Constexpr[TileLayout]
    k_step: Constexpr[int]  # The spec's `masked_step`.
    map: TensorMap
    edge: Edge
    whole_rows: Int32  # Those in whole groups.
    tile_rows: Int32
    slice_lines: Int32
    inner_step: Int32  # 0 where the weight is broadcast along the launch's inner batches, else 1.
    policy: Int64

    @classmethod
    def build(
        cls,
        spec: KernelSpec,
        layout: TileLayout,
        arguments: Arguments,
        side: Side,
        tile_rows: Int32,
    ) -> "GatedWeight":
        sizes, gate, up = arguments.sizes, arguments.tensors["b"], arguments.tensors["b_up"]
        is_up = up_comes_first(arguments)
        first = select(is_up, up.address, gate.address, Int64)
        second = select(is_up, gate.address, up.address, Int64)
        apart = (second - first) * 8 // bits(layout.element)

        def tensor_map(extents: tuple[Any, ...], strides: tuple[Any, ...]) -> TensorMap:
            batches = select(gate.strides.inner != 0, sizes.inner_batches, 1)
            extents, strides = (sizes.k, *extents, batches), (*strides, gate.strides.inner)
            box = layout.panel_width, GATE_ROWS
            return operand_map(layout, first, extents, strides, box).with_gaps()

        rows, row_stride = getattr(arguments.result_sizes, spec.signature.gated), side.row_stride
        groups, lines = divide(rows, GATE_ROWS)[0], divide(tile_rows, layout.loaders)[0]
        grouped = tensor_map(
            (GATE_ROWS, 2, cutlass.max(groups, 1)), (row_stride, apart, row_stride * GATE_ROWS)
        )
        singly = tensor_map((rows, 2), (row_stride, apart)).with_planes(2, 1)
        last = side.last_lines(lines)
        return cls(
            layout,
            spec.masked_step,
            grouped.with_planes(2, divide(lines, GROUP_ROWS)[0]),
            Edge(singly, Int32(side.rows) - last, last),
            groups * GROUP_ROWS,
            tile_rows,
            lines,
            Int32(gate.strides.inner != 0),
            side.policy(),
        )

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return self.map, self.edge.map

    def bytes(self, row: Int32, ctas: int, filled: bool) -> Int32:
        """What the loads of one stage bring to `ctas` CTAs, whose rows run on from `row`."""
        layout = self.layout
        if not filled:
            return ctas * self.tile_rows * layout.row_bytes
        return self.edge.loaded(row, ctas * layout.loaders, self.slice_lines) * layout.row_bytes

    @jit
    def load(
        self,
        work: Work,
        row: Int32,
        k_block: Int32,
        to: Destination,
        barrier: Int32,
        filled: Constexpr[bool],
    ) -> None:
        """One thread loads this CTA's slice of a stage, into every CTA that shares the tile."""
        line, slice_bytes = self._line(row, to.slice), self.slice_lines * self.layout.swizzle
        if line + self.slice_lines <= self.whole_rows:
            boxes = self._boxes(self.map, work, k_block, 0, 0, divide(line, GROUP_ROWS)[0])
            load_slices(self.layout, boxes, slice_bytes, to, barrier, self.policy)
        else:
            # The slice before the last may reach beyond the weight too, if its tile is tapered.
            lines = select((line == self.edge.first) & filled, self.edge.lines, self.slice_lines)
            for done in cutlass.range(0, lines, GROUP_ROWS, unroll=1):
                group = self._boxes(self.edge.map, work, k_block, (line + done) >> 1, 0)
                further = replace(to, stage=to.stage + done * self.layout.swizzle)
                load_slices(self.layout, group, slice_bytes, further, barrier, self.policy)

    def prefetch(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> None:
        """One thread brings into L2 what `load` would fetch, unless that is the edge."""
        text = f"cp.async.bulk.prefetch.tensor.5d.L2.global.tile [$0, {registers(1, 5)}];"
        line = self._line(row, slice)
        for box in self._boxes(self.map, work, k_block, 0, 0, divide(line, GROUP_ROWS)[0]):
            ptx(text, box.map, *box.corner, when=line + self.slice_lines <= self.whole_rows)

    def _line(self, row: Int32, slice: Int32) -> Int32:
        """A slice that lies wholly beyond the weight takes the last one's rows, as in `Operand`."""
        return cutlass.min(row + slice * self.slice_lines, self.edge.first)

    def _boxes(self, map: TensorMap, work: Work, k_block: Int32, *rows: Any) -> list[Box]:
        layout, batch = self.layout, work.inner_batch * self.inner_step
        address, k = map.address(), masked_k(work, k_block, layout.depth, self.k_step)
        panels = range(0, layout.depth, layout.panel_width)
        return [Box(address, [k + panel, *rows, batch]) for panel in panels]


@dataclass(frozen=True)
class PaneledWeight:
    """Takes the place of an `Operand`, for a gate and an up projection that are contiguous along N.

    Its rows are counted as they lie in shared memory: a `run` of the gate's, the same of the up
    projection's, and so on. A run may be all that one CTA of a pair loads.
    """

    run: Constexpr[int]
    gate: Operand | RaggedOperand
    up: TensorMap  # It differs from the gate's only in its address.
    columns: Int32  # Of each.

    @property
    def tile_rows(self) -> Int32 | int:
        return self.gate.tile_rows

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return self.gate.map, self.up

    def bytes(self, row: Int32, ctas: int, filled: bool) -> Int32:
        return Int32(ctas * self.gate.layout.bytes)

    def load(
        self,
        work: Work,
        row: Int32,
        k_block: Int32,
        to: Destination,
        barrier: Int32,
        filled: bool,
    ) -> None:
        """One thread loads this CTA's slice of a stage, into every CTA that shares the tile."""
        layout, boxes = self.gate.layout, self._boxes(work, row, k_block, to.slice)
        slice_bytes = layout.panel_bytes // layout.loaders
        load_slices(layout, boxes, slice_bytes, to, barrier, self.gate.policy)

    def prefetch(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> None:
        """One thread brings into L2 what `load` would fetch."""
        text = f"cp.async.bulk.prefetch.tensor.4d.L2.global.tile [$0, {registers(1, 4)}];"
        for box in self._boxes(work, row, k_block, slice):
            ptx(text, box.map, *box.corner)

    def _boxes(self, work: Work, row: Int32, k_block: Int32, slice: Int32) -> list[Box]:
        """One for each panel. One that lies wholly beyond the weight takes its first rows."""
        gate, layout, period = self.gate, self.gate.layout, 2 * self.run
        line = gate.first_line(work, k_block, slice)
        # Only the second CTA of a pair can start halfway through a period.
        within = divide(row, period)[1] if layout.rows % period else 0
        first = (row - within) >> 1
        boxes = []
        for panel in range(0, layout.rows, layout.panel_width):
            is_up = within + panel % period >= self.run
            address = select(is_up, self.up.address(), gate.map.address(), Int64)
            column = first + panel // period * self.run + panel % self.run
            boxes.append(Box(address, [select(column < self.columns, column, 0), *line]))
        return boxes


Prefetchable = Operand | GatedWeight | PaneledWeight  # The sources of a product without groups.


def gated_weight(
    spec: KernelSpec, layout: TileLayout, arguments: Arguments, side: Side, tile_rows: Int32
) -> Prefetchable | RaggedOperand:
    """Describe the weight of a gated product, in the way that its `GateOrder` needs."""
    if layout.gated:
        return GatedWeight.build(spec, layout, arguments, side, tile_rows)
    columns = getattr(arguments.result_sizes, spec.signature.gated)

    def operand(name: str, rows: Int64) -> Operand | RaggedOperand:
        tensor, own = arguments.tensors[name], side._replace(rows=rows)
        return operand_of(spec, layout, tensor, own, tile_rows, arguments.sizes)

    if spec.signature.paneled:
        gate, up = operand("b", columns), operand("b_up", columns)
        return PaneledWeight(spec.gate_run, gate, up.map, Int32(columns))
    return operand("b", 2 * columns)  # The product's own size is rounded up to whole groups.
