"""How Hopper multiplies `fp8_group` and `fp8_block`: it scales each run of sums as it adds it."""

from dataclasses import dataclass
from typing import Any

from bwkernels.gemm.device.sum_scales import ScaleReader
from bwkernels.gemm.sm90.accumulator import Accumulator, Promoting


@dataclass(frozen=True)
class Scaling(Promoting):
    """A run's scales are loaded while its MMAs run, so adding it takes no longer than unscaled."""

    reader: ScaleReader

    def _scales_of(self, slab: int, column: int) -> list[Any]:
        if slab == column == 0:
            self.reader.wait()
        return self.reader.read(self.spec.run_piece(slab, column))

    def _started(self, slab: int, column: int) -> None:
        if (slab, column) == self.spec.runs[-1][1:]:
            self.reader.release()

    def _added(
        self, slab: int, column: int, sums: list[Any], partial: list[Any], scales: list[Any]
    ) -> list[Any]:
        return self.reader.add(self.spec.run_piece(slab, column), sums, partial, scales)


def scaled(accumulator: Accumulator, reader: ScaleReader | None) -> Accumulator:
    """Make a promoting accumulator apply the scales, if the operands have any."""
    if reader is None:
        return accumulator
    assert isinstance(accumulator, Promoting)
    return Scaling(**vars(accumulator), reader=reader)
