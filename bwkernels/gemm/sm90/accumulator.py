"""A warpgroup's sums, which are registers, and the three ways of adding a stage to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, Int32

from bwkernels.dsl import Registers
from bwkernels.gemm.device.epilogue.gating import read_in_groups
from bwkernels.gemm.device.load.operand import Descriptor, Stages
from bwkernels.gemm.sm90 import wgmma
from bwkernels.gemm.sm90.fragments import Fragments, TileScales, first_offset
from bwkernels.gemm.sm90.spec import PROMOTION_K, Sm90Spec
from bwkernels.gemm.spec.layout import Piece

Release = Callable[[], None]


@dataclass(frozen=True)
class Accumulator:
    """A warpgroup's sums for its rows of a tile. They come in slabs of 64 rows, one an MMA."""

    spec: Constexpr[Sm90Spec]
    registers: Registers
    a_offset: Int32  # Of what this thread takes from a stage of A.

    def read(self, piece: Piece) -> list[Any]:
        return read_in_groups(self.spec, piece, self._read)

    def _read(self, piece: Piece) -> list[Any]:
        return self.registers.get(self._span(piece.slab, piece.column, piece.width))

    def _span(self, slab: int, column: int, width: int) -> slice:
        return Piece(slab, 0, column, width).span(self.spec.tile[1])


@dataclass(frozen=True)
class Chained(Accumulator, ABC):
    """The tensor core keeps the sums, and one stage's MMAs queue behind the last's."""

    @abstractmethod
    def multiply(self, a: Stages, b: Stages, stage: Int32, release: Release | None) -> None:
        """Start a stage's MMAs, and leave the last of them running.

        `release` is called as soon as the stage before has been read. A tile's first has none.
        """

    def finish(self) -> None:
        self.registers.set(*wgmma.wait(self.registers.get()))


def accumulator_of(
    spec: Sm90Spec,
    part: Int32,
    warp_row: Int32,
    width: Int32,
    scales: TileScales | None = None,
    trim: wgmma.Trim | None = None,
) -> Accumulator:
    """Make zeroed sums for the warp at `warp_row`, whose warpgroup has this `part` of the tile."""
    zeros = Registers.holding(*[0] * spec.accumulators, kind=wgmma.sum_type(spec))
    if spec.signature.converts:
        return Widening(spec, zeros, first_offset(spec, warp_row), scales)
    offset = part * spec.a.offset(spec.group_rows, 0)
    if spec.promotes:
        partial = Registers.holding(*[0] * (spec.run_columns // 2), kind=Float32)
        return Promoting(spec, zeros, offset, partial)
    return Direct(spec, zeros, offset, width, trim and trim.of_tile(spec, width))


@dataclass(frozen=True)
class Direct(Chained):
    """The MMA reads both operands from shared memory."""

    width: Int32
    trim: wgmma.Trim | None = None

    def multiply(self, a: Stages, b: Stages, stage: Int32, release: Release | None) -> None:
        b_tile = wgmma.descriptor(b, stage) if self.trim is None else self.trim.describe(stage)
        tiles = wgmma.descriptor(a, stage, self.a_offset), b_tile
        sums, adds = self.registers.get(), release is not None
        case = self.trim and self.trim.case
        sums = wgmma.start_stage(self.spec, *tiles, sums, self.width, accumulate=adds, case=case)
        self.registers.set(*sums)
        if release is not None:
            wgmma.wait_for_all_but_last()
            release()


@dataclass(frozen=True)
class Promoting(Accumulator):
    """The tensor core sums fp8 products in about 13 bits, so it gets only short runs of K.

    Each run goes to `partial`, which is then added in float32 while the other warpgroup has the
    tensor cores. That happens within the same stage, since only then does the assembler let the
    other warpgroup's MMAs issue between these additions.
    """

    partial: Registers

    def describe(self, a: Stages, b: Stages, stage: Int32) -> tuple[Descriptor, Descriptor]:
        return wgmma.descriptor(a, stage, self.a_offset), wgmma.descriptor(b, stage)

    def prepare_stage(self) -> None:
        """Do whatever can be done for a stage that has been awaited, while the last one ends."""

    def multiply_and_add(
        self,
        a_tile: Descriptor,
        b_tile: Descriptor,
        meanwhile: Callable[[], None],
        release: Release,
    ) -> None:
        """Add a whole stage. `meanwhile` is called while its last MMAs run, and `release` after."""
        spec, runs = self.spec, self.spec.runs
        for run in runs:
            first_k, slab, column = run
            scales = self._scales_of(slab, column)
            # Naming the sums keeps the last run's additions above this run, which can then take
            # the same registers.
            self.registers.set(*wgmma.fence(self.registers.get()))
            partial = self.partial.get()
            for k in range(first_k, min(first_k + PROMOTION_K, spec.tile[2]), spec.mma_k):
                operands = a_tile.at(spec.slab_rows[slab], k), b_tile.at(column, k)
                partial = wgmma.start(spec, *operands, partial, accumulate=k > first_k)
            wgmma.commit()
            self.partial.set(*partial)
            scales += self._started(slab, column)
            if run == runs[-1]:
                meanwhile()
            partial = wgmma.wait(self.partial.get())
            if run == runs[-1]:
                release()
            sums, mine = self.registers.get(), self._span(slab, column, spec.run_columns)
            sums[mine] = self._added(slab, column, sums[mine], partial, scales)
            self.registers.set(*sums)

    def _scales_of(self, slab: int, column: int) -> list[Any]:
        """Start to load whatever a run's sums are to be multiplied by."""
        return []

    def _started(self, slab: int, column: int) -> list[Any]:
        """Do whatever can be done while this run's MMAs are under way. Give any scales loaded."""
        return []

    def _added(
        self, slab: int, column: int, sums: list[Any], partial: list[Any], scales: list[Any]
    ) -> list[Any]:
        return [x + y for x, y in zip(sums, partial, strict=True)]


@dataclass(frozen=True)
class Widening(Chained):
    """A has 4 or 8 bits, and reaches the MMA through registers, widened to B's type.

    A stage is cut into batches: while one is multiplied, the next is widened, and the one after
    that is loaded.
    """

    scales: TileScales | None = None

    def multiply(self, a: Stages, b: Stages, stage: Int32, release: Release | None) -> None:
        spec = self.spec
        address, b_tile = a.address(stage) + self.a_offset, wgmma.descriptor(b, stage)
        fragments, batches = Fragments(spec, address, self.scales, stage), spec.batches
        loaded = fragments.load(batches[0])
        for number, batch in enumerate(batches):
            pairs = loaded
            if number + 1 < len(batches):
                loaded = fragments.load(batches[number + 1])
            words = wgmma.fence(fragments.decode(pairs))
            sums = self.registers.get()
            for i, (k, slab) in enumerate(batch):
                mine, adds = self._span(slab, 0, spec.tile[1]), release is not None or k > 0
                operands = words[4 * i : 4 * i + 4], b_tile.at(0, k)
                sums[mine] = wgmma.start(spec, *operands, sums[mine], accumulate=adds)
            wgmma.commit()
            self.registers.set(*sums)
            wgmma.wait_for_all_but_last()  # The batch before has left its registers.
            if number == 0 and release is not None:
                release()
