"""How Hopper multiplies `fp8_group` and `fp8_block`: it scales each run of sums as it adds it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from bwkernels.dsl import Registers
from bwkernels.gemm.device.sum_scales import ScaleReader
from bwkernels.gemm.sm90.accumulator import Accumulator, Promoting
from bwkernels.gemm.sm90.scaled_spec import FIRST_SCALED, ScaledSpec


@dataclass(frozen=True)
class Scaling(Promoting):
    """A run's scales are loaded while its MMAs run, so adding it takes no longer than unscaled."""

    reader: ScaleReader

    def _scales_of(self, slab: int, column: int) -> list[Any]:
        if slab == column == 0:
            self.reader.wait()
        return self.reader.read(self.spec.run_piece(slab, column))

    def _started(self, slab: int, column: int) -> list[Any]:
        if (slab, column) == self.spec.runs[-1][1:]:
            self.reader.release()
        return []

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

    def _started(self, slab: int, column: int) -> list[Any]:
        """Do nothing, since the scales' slot has been released already."""
        return []


@dataclass(frozen=True)
class ScalingStreamed(Scaling):
    """Where each column has a scale, a wide run leaves registers for only the first few of those.

    The others are loaded while the sums are added, into the registers that this frees.
    """

    def _scales_of(self, slab: int, column: int) -> list[Any]:
        return []

    def _started(self, slab: int, column: int) -> list[Any]:
        self.reader.wait()
        return self.reader.read(FIRST_SCALED)

    def _added(
        self, slab: int, column: int, sums: list[Any], partial: list[Any], scales: list[Any]
    ) -> list[Any]:
        run = self.spec.run_piece(slab, column)
        rest = run._replace(column=FIRST_SCALED.width, width=run.width - FIRST_SCALED.width)
        sums = self.reader.add(run, sums, partial, scales + self.reader.read_columns(rest))
        self.reader.release()
        return sums


def scaled(accumulator: Accumulator, reader: ScaleReader | None) -> Accumulator:
    """Make a promoting accumulator apply the scales, if the operands have any."""
    if reader is None:
        return accumulator
    assert isinstance(accumulator, Promoting) and isinstance(accumulator.spec, ScaledSpec)
    if accumulator.spec.streams_scales:
        return ScalingStreamed(**vars(accumulator), reader=reader)
    if not accumulator.spec.reads_scales_ahead:
        return Scaling(**vars(accumulator), reader=reader)
    count = reader.slots.tables.registers(*accumulator.spec.step_pieces)
    upcoming = Registers.holding(*[0] * count, kind=Float32)
    return ScalingAhead(**vars(accumulator), reader=reader, upcoming=upcoming)
