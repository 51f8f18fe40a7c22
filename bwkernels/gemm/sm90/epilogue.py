"""When a consumer warp stores its part of a tile.

Hopper's accumulators are registers, so storing them at once leaves the tensor cores idle, unless
another warpgroup has work for them (ping-pong). But rounded to 16 bits a tile takes half the
registers, and can wait beside the next one's sums, to leave one piece for each K block.
"""

from dataclasses import dataclass, field, replace

import cutlass
from cutlass import Boolean, Int32

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, ptx
from bwkernels.gemm.device.epilogue.fusion import Fetched
from bwkernels.gemm.device.epilogue.warp import Epilogue
from bwkernels.gemm.device.load.operand import Stages
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.sm90.accumulator import Accumulator
from bwkernels.gemm.sm90.release import release_after_own_accesses
from bwkernels.schedulers.static import StaticTiles

_FIRST_GROUP_BARRIER = 4  # The lower numbers are the whole CTA's and those of `Stagger`.
_NONE = -1


@dataclass(frozen=True)
class AtOnce:
    """Stores each tile as soon as it is finished. It has the methods of `Deferred`."""

    epilogue: Epilogue

    def take(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        self.epilogue.write_tile(accumulator, work, fetched)

    def clear(self) -> None:
        """Do nothing, since no tile is ever held."""

    def step(self) -> None:
        """Do nothing, since no piece is ever left to store."""

    def flush_unless(self, more_steps: Boolean) -> None:
        """Do nothing, for the same reason."""


@dataclass(frozen=True)
class ThroughLastSlot(AtOnce):
    """Stages a tile's pieces in its last slot of the operand ring, and only then frees that slot.

    The largest tiles need all of shared memory for four stages. Each warpgroup overwrites only its
    own rows of A, so the other one may still be multiplying.
    """

    a: Stages
    operands: sync.Cursor
    place: Place
    warp: Int32
    kept: Registers = field(default_factory=lambda: Registers.holding(_NONE))  # The staged slot.

    def take(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        spec, slot = self.place.spec, self.operands.previous()
        # This warp's buffers hold rows of the group's other warps, whose MMAs must have ended too.
        ptx("bar.sync $0, 128;", _FIRST_GROUP_BARRIER + divide(self.warp, 4)[0])
        base = self.a.address(slot.stage) + self.warp * spec.lendable_bytes
        store = self.epilogue.store.staging_at(base)
        replace(self.epilogue, store=store).write_tile(accumulator, work, fetched)
        self.kept.set(slot.stage)

    @jit
    def step(self) -> None:
        """Free the slot only now, when the next MMAs hide the wait for its stores."""
        if self.kept.get()[0] != _NONE:
            self._free()

    @jit
    def flush_unless(self, more_steps: Boolean) -> None:
        # Only a trimmed kernel takes a step after its first block. The second may need the slot.
        if ~(more_steps & (self.place.spec.max_trim > 0)):
            self._free()

    def _free(self) -> None:
        self.epilogue.store.finish()  # The stores' reads must come before TMA refills the slot.
        release_after_own_accesses(self.operands.ring.slot(self.kept.get()[0]), self.place)
        self.kept.set(_NONE)


@dataclass(frozen=True)
class Deferred:
    """Holds a finished tile in registers, rounded, and stores it piece by piece during the next."""

    epilogue: Epilogue
    words: tuple[Registers, ...]  # Of each piece.
    origin: Registers  # The waiting tile's row, column, two batch indices and group's bounds.
    written: Registers

    @classmethod
    def empty(cls, epilogue: Epilogue) -> "Deferred":
        spec = epilogue.store.spec
        words = tuple(Registers.holding(*[0] * spec.words_of(piece)) for piece in spec.pieces)
        written = len(spec.pieces)
        origin = Registers.holding(*[0] * (6 if spec.signature.cuts_result else 4))
        return cls(epilogue, words, origin, Registers.holding(written))

    def take(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        fetched = fetched or self.epilogue.fetch(work)
        for piece, words in zip(self.epilogue.store.spec.pieces, self.words, strict=True):
            words.set(*self.epilogue.compute(piece, accumulator.read(piece), fetched, work))
        bounds = (work.begin, work.end) if self.epilogue.store.spec.signature.cuts_result else ()
        self.origin.set(work.row, work.column, work.inner_batch, work.outer_batch, *bounds)
        self.written.set(0)

    def clear(self) -> None:
        """Zero the held words, which shows the compiler that their registers are free until now."""
        for piece, words in zip(self.epilogue.store.spec.pieces, self.words, strict=True):
            words.set(*[0] * self.epilogue.store.spec.words_of(piece))

    @jit
    def step(self) -> None:
        """Store the next piece, if one is waiting."""
        pieces, written = self.epilogue.store.spec.pieces, self.written.get()[0]
        if written < len(pieces):
            for number in cutlass.range_constexpr(len(pieces)):
                if written == number:
                    self.epilogue.write(pieces[number], self.words[number].get(), self._work())
            self.written.set(written + 1)

    @jit
    def flush_unless(self, more_steps: Boolean) -> None:
        """Store the tile that was just taken, unless a step for each piece is sure to come."""
        pieces = self.epilogue.store.spec.pieces
        if ~more_steps & (self.written.get()[0] == 0):
            for number in cutlass.range_constexpr(len(pieces)):
                self.epilogue.write(pieces[number], self.words[number].get(), self._work())
            self.written.set(len(pieces))

    def _work(self) -> Work:
        row, column, inner_batch, outer_batch, *bounds = self.origin.get()
        return Work(row, column, inner_batch, outer_batch, Int32(0), Int32(0), *bounds)


@dataclass(frozen=True)
class DeferredButLast(Deferred):
    """Stores a tile at once if no long one follows, so that its rounding overlaps its stores."""

    tiles: StaticTiles
    are_long: Boolean  # Whether a tile has a K block for each piece.

    @jit
    def take(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        if self.are_long & self.tiles.has_next():
            Deferred.take(self, accumulator, work, fetched)
        else:
            self.epilogue.write_tile(accumulator, work, fetched)
            self.clear()

    def flush_unless(self, more_steps: Boolean) -> None:
        """Do nothing, since `take` has looked ahead."""
