"""A feed brings one stage's operands to the MMA: as loaded, with block scales, or converted."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from cutlass import Boolean, Int32

from bwkernels import sync
from bwkernels.gemm.device.plan import Shared
from bwkernels.gemm.device.work import Grid, Place, Work
from bwkernels.gemm.sm100 import block_scales
from bwkernels.gemm.sm100.accumulator import signal_when_done
from bwkernels.gemm.sm100.converter import Converted
from bwkernels.gemm.sm100.umma import describe, multiply

Mmas = tuple[int, ...]  # Of a CTA's one or two blocks of 128 rows, those to multiply now.


class Feed(Protocol):
    def ready(self) -> AbstractContextManager[None]:
        """Wait, in the whole MMA warp, for whatever a stage needs beyond its loads."""

    def multiply(
        self, work: Work, stage: Int32, accumulator: Int32, accumulate: Boolean, mmas: Mmas
    ) -> None:
        """Issue the stage's MMAs for these rows, from one thread."""


def choose_feed(
    place: Place, shared: Shared, grid: Grid, converted: sync.Ring | None, tmem: Int32
) -> Feed:
    spec = place.spec
    if converted is not None:
        return ConvertedFeed(place, shared, grid, converted.consumer(), tmem + spec.operand_column)
    if spec.scales:
        return ScaledFeed(place, shared, tmem + spec.operand_column)
    return PlainFeed(place, shared, grid)


@dataclass(frozen=True)
class PlainFeed:
    """The MMA reads A and B from shared memory."""

    place: Place
    shared: Shared
    grid: Grid

    def ready(self) -> AbstractContextManager[None]:
        return nullcontext()

    def multiply(
        self, work: Work, stage: Int32, accumulator: Int32, accumulate: Boolean, mmas: Mmas
    ) -> None:
        spec = self.place.spec
        a, b = describe(self.shared.a, stage), describe(self.shared.b, stage)
        multiply(spec, accumulator, a, b, self.grid.mma_width(spec, work), accumulate, mmas=mmas)


@dataclass(frozen=True)
class ScaledFeed:
    """The stage's block scales are first copied into tensor memory. Its tiles are never trimmed."""

    place: Place
    shared: Shared
    tmem: Int32

    def ready(self) -> AbstractContextManager[None]:
        return nullcontext()

    def multiply(
        self, work: Work, stage: Int32, accumulator: Int32, accumulate: Boolean, mmas: Mmas
    ) -> None:
        spec = self.place.spec
        if 0 in mmas:
            scales = block_scales.copy(spec, self.shared.scales, stage, self.tmem, work)
        else:
            scales = block_scales.for_mma(spec, self.tmem, work)
        a, b = describe(self.shared.a, stage), describe(self.shared.b, stage)
        multiply(spec, accumulator, a, b, spec.tile[1], accumulate, scales, mmas)


@dataclass(frozen=True)
class ConvertedFeed:
    """The MMA reads A from the buffer in tensor memory that the converter warps have filled."""

    place: Place
    shared: Shared
    grid: Grid
    buffers: sync.Cursor
    tmem: Int32

    @contextmanager
    def ready(self) -> Iterator[None]:
        # In a pair this stands for the peer's B as well: its converters saw their whole slot land.
        with self.buffers.next():
            yield

    def multiply(
        self, work: Work, stage: Int32, accumulator: Int32, accumulate: Boolean, mmas: Mmas
    ) -> None:
        spec, buffer = self.place.spec, self.buffers.current()
        a, b = Converted.of_stage(spec, self.tmem, buffer.stage), describe(self.shared.b, stage)
        multiply(spec, accumulator, a, b, self.grid.mma_width(spec, work), accumulate, mmas=mmas)
        if mmas == spec.last_mmas:
            signal_when_done(self.place, buffer.empty, self.place.group())
