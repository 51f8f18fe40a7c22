"""Threadblock swizzle: an order of tiles in which those that run together share operands in L2."""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from bwkernels.dsl import divide, select
from bwkernels.schedulers.divisor import Divisor


@dataclass(frozen=True)
class Swizzle:
    """A bijection from tile indices to (m, n, batch), counted in whole clusters.

    The grid is cut into bands `width` clusters wide, the last of which may be narrower. The order
    crosses a band, steps along it, and comes back along the next one, where the operand that was
    loaded last is still in L2. A 3 × 5 grid with `along_m` and width 2:

        0  1 10 11 12
        2  3  8  9 13
        4  5  6  7 14
    """

    along_m: Int32
    length: Int32
    full_bands: Int32
    per_batch: Divisor
    per_band: Divisor
    width: Divisor
    last_width: Divisor

    @classmethod
    def build(
        cls, clusters_m: Int32, clusters_n: Int32, width: Int32 | int, along_m: Boolean | bool
    ) -> "Swizzle":
        """Call this on the host, and pass the result to the kernel."""
        length = select(along_m, clusters_m, clusters_n)
        breadth = select(along_m, clusters_n, clusters_m)
        width = select(width < breadth, width, breadth)
        full_bands, rest = divide(breadth, width)
        divisors = length * breadth, length * width, width, select(rest == 0, width, rest)
        return cls(Int32(along_m), length, full_bands, *map(Divisor.of, divisors))

    def place(self, index: Int32) -> tuple[Int32, Int32, Int32]:
        batch, index = self.per_batch.divmod(index)
        band, index = self.per_band.divmod(index)
        in_full, in_last = self.width.divmod(index), self.last_width.divmod(index)
        along = select(band < self.full_bands, in_full[0], in_last[0])
        across = select(band < self.full_bands, in_full[1], in_last[1]) + band * self.width.value
        along = select((band & 1) == 0, along, self.length - 1 - along)
        along_m = self.along_m != 0
        return select(along_m, along, across), select(along_m, across, along), batch
