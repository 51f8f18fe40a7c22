"""How Hopper multiplies `fp8_group` and `fp8_block`: it scales each run of sums as it adds it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from bwkernels.dsl import Registers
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


@dataclass(frozen=True)
class ScalingAhead(Scaling):
    """Where a stage has only a few scales, they are loaded as soon as it has been awaited.

    The assembler multiplies the two scales between a run's first MMAs, whatever the source says.
    Scales that were loaded only just before would keep the other MMAs waiting.
    """

    upcoming: Registers

    def prepare_stage(self) -> None:
        self.reader.wait()
        self.upcoming.set(*self.reader.read(*self.spec.step_pieces))
        self.reader.release()

    def _scales_of(self, slab: int, column: int) -> list[Any]:
        piece, scales = self.spec.run_piece(slab, column), self.upcoming.get()
        return [scales[i] for i in self.reader.slots.tables.places(piece, self.spec.step_pieces)]

    def _started(self, slab: int, column: int) -> None:
        """Do nothing, since the scales' slot has been released already."""


def scaled(accumulator: Accumulator, reader: ScaleReader | None) -> Accumulator:
    """Make a promoting accumulator apply the scales, if the operands have any."""
    if reader is None:
        return accumulator
    assert isinstance(accumulator, Promoting)
    if not accumulator.spec.reads_scales_ahead:
        return Scaling(**vars(accumulator), reader=reader)
    count = reader.slots.tables.registers(*accumulator.spec.step_pieces)
    upcoming = Registers.holding(*[0] * count, kind=Float32)
    return ScalingAhead(**vars(accumulator), reader=reader, upcoming=upcoming)
