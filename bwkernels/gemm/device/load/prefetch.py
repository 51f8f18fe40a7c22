"""Who pulls which of the first K blocks into L2, long before the load warp can ask for them.

Working out a cluster's own tile takes a sixth of a microsecond, and L2 serves all SMs alike. So the
clusters share the job by their bare indices: the i-th takes the i-th row of tiles of A, and the
i-th column of tiles of B. That also fetches each block once, however many tiles need it.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32

from bwkernels.dsl import select
from bwkernels.gemm.device.work import Grid, Place, Work, tile_counts
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.schedulers.divisor import Divisor

_LATE_BLOCKS = 2  # Without an early start, so many cover the time until the first loads.


@dataclass(frozen=True)
class Lines:
    """Some rows of tiles, or columns: the first `count`, going on from one batch into the next."""

    count: Int32
    per_batch: Divisor

    def work(self, line: Int32, grid: Grid, place: Place) -> Work:
        """That of the tile on the diagonal, which serves for a row and for a column alike."""
        batch, line = self.per_batch.divmod(line)
        k_begin, corner = place.split * grid.k_blocks, grid.corner(line, line, place)
        return Work(*corner, batch, Int32(0), k_begin, k_begin + grid.k_blocks)


@dataclass(frozen=True)
class Prefetch:
    """The part of the operands that the first wave of tiles starts on."""

    blocks: Int32
    rows: Lines
    columns: Lines

    @classmethod
    def build(cls, spec: KernelSpec, sizes: Any, starts_early: Boolean) -> "Prefetch":
        blocks = select(starts_early, sizes.prefetch, cutlass.min(_LATE_BLOCKS, sizes.k_blocks))
        rows, columns = map(Divisor.of, tile_counts(spec, sizes))
        lines = Lines(Int32(sizes.first_rows), rows), Lines(Int32(sizes.first_columns), columns)
        return cls(blocks, *lines)
