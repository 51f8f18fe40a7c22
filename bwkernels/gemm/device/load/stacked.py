"""Loads a weight that is a stack: several tensors, whose lines follow each other as in one matrix.

A line is contiguous in memory. So parts that are contiguous along K add columns to the product,
and parts that are contiguous along N add terms to its sums. Each part has a tensor map of its own.
No box reaches from one part into the next, so a load only has to pick the right map.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from bwkernels.dsl import TensorMap
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.load.operand import Box, Edge, Operand, Side
from bwkernels.gemm.device.stack import Parts
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.layout import TileLayout
from bwkernels.gemm.spec.stack import part_name


@dataclass(frozen=True)
class StackedWeight(Operand):
    """An `Operand` of the whole stack's size, whose own map is that of the first part."""

    parts: Parts  # Their maps.

    @classmethod
    def of(
        cls, layout: TileLayout, arguments: Arguments, side: Side, tile_rows: Int32
    ) -> "StackedWeight":
        sizes, counts = arguments.sizes, arguments.stack_lines

        def part(number: int, lines: Int64) -> Operand:
            rows, k = (lines, sizes.k) if layout.k_major else (side.rows, lines)
            tensor, own = arguments.tensors[part_name(number)], side._replace(rows=rows)
            return Operand.build(layout, tensor, own, tile_rows, sizes._replace(k=k))

        first, *later = (part(*each) for each in enumerate(counts))
        # The parts consist of whole slices, so the edge is an ordinary slice of the last one.
        edge = first.edge and Edge(first.map, Int32(side.rows) - first.edge.lines, first.edge.lines)
        whole: dict[str, Any] = vars(first) | {"edge": edge, "rows": Int32(side.rows)}
        return cls(**whole, parts=Parts.of(arguments, tuple(x.map for x in (first, *later))))

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return self.parts.values

    def _boxes(
        self, work: Work, row: Int32, k_block: Int32, slice: Int32, filled: bool
    ) -> list[Box]:
        boxes = super()._boxes(work, row, k_block, slice, filled=False)
        addresses = Parts(tuple(each.address() for each in self.maps), self.parts.starts)
        address, line = addresses.at(boxes[0].corner[1])
        return [
            Box(address, [along, line, *batch], needed) for _, (along, _, *batch), needed in boxes
        ]
