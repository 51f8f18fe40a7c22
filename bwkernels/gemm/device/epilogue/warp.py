"""What a warp does with its part of a finished accumulator, on either architecture.

It goes piece by piece: it reads the sums, computes the fused formula, rounds, and stores.

Pieces, tiles and places are given here as the MMA sees them. The inputs and the stores see the
result, which gating makes half as large, and `_where` translates for them.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32

from bwkernels.dsl import jit
from bwkernels.gemm.device.epilogue.fusion import Addends, Fetched
from bwkernels.gemm.device.epilogue.split_k import Accumulator, Exchange
from bwkernels.gemm.device.epilogue.store import Store
from bwkernels.gemm.device.epilogue.streamed import Where
from bwkernels.gemm.device.epilogue.tail import zero_tail
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.taper import Taper, narrowed
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.layout import Piece


@dataclass(frozen=True)
class Epilogue:
    """One warp's epilogue. It works in pieces, which are 16 rows of the tile by some columns."""

    store: Store
    addends: Addends | None
    exchange: Exchange | None
    row: Int32  # Where this warp's part of a tile starts.
    column: Int32
    width: Int32  # Of a tile,
    taper: Taper | None = None  # unless this narrows it.

    @classmethod
    def of_warp(
        cls, plan: Plan, shared: Shared, warp: Int32, row: Int32, column: Int32
    ) -> "Epilogue":
        results = plan.results
        if plan.spec.streamed_inputs:
            results = tuple(replace(x, maps=x.maps.pinned(plan.grid.width)) for x in results)
        store = Store.of_warp(plan.spec, results, shared.staging, warp)
        exchange = None if shared.inbox is None else shared.inbox.exchange(warp, plan.grid.width)
        addends = plan.addends and plan.addends.of_warp(shared.inputs, warp, plan.grid.width)
        return cls(store, addends, exchange, row, column, plan.grid.width, plan.grid.taper)

    def knowing(self, *, by_tma: bool) -> "Epilogue":
        """Give the epilogue for a branch in which it is known whether TMA stores the result."""
        return replace(self, store=replace(self.store, by_tma=by_tma))

    def write_tile(
        self, accumulator: Accumulator, work: Work, fetched: Fetched | None = None
    ) -> None:
        fetched = fetched or self.fetch(work)
        if self.exchange is not None:
            self.exchange.send(accumulator)
        if self.store.by_tma is None and self.store.spec.has_cheap_epilogue:
            self._write_either_way(accumulator, work, fetched)
        elif self.store.spec.has_usual_gate:
            self._write_gate(accumulator, work, fetched)
        else:
            self._write_pieces(accumulator, work, fetched)
        if self.exchange is not None:
            self.exchange.release()

    @jit
    def write_piece(
        self, piece: Constexpr[Piece], accumulator: Accumulator, work: Work, fetched: Fetched | None
    ) -> None:
        """Read, compute and store one piece, unless it is trimmed off or beyond its group."""
        spec = self.store.spec
        if cutlass.const_expr(spec.streamed_inputs):  # A stream skips no piece.
            self.write(piece, self.compute(piece, accumulator.read(piece), fetched, work), work)
        elif self._is_kept(piece, work):
            self._store(piece, self.compute(piece, accumulator.read(piece), fetched, work), work)

    def fetch(self, work: Work) -> Fetched | None:
        """Start to load what `compute` needs once for the whole tile. It waits for nothing."""
        if self.addends is None:
            return None
        spec = self.store.spec
        corner = spec.halved_place(work.row + self.row, work.column + self.column)
        return self.addends.fetch(spec, self._in_result(work), *corner)

    def compute(
        self, piece: Piece, sums: list[Any], fetched: Fetched | None, work: Work
    ) -> list[Any]:
        """Turn a piece's sums into the words that `write` stores: one output's after another's."""
        if self.store.spec.signature.out_dtype.is_floating_point:
            sums = [Float32(value) for value in sums]
        outputs = [sums]
        if self.addends is not None and fetched is not None:
            outputs = self.addends.apply(sums, fetched, self._where(piece, work))
        return [word for values in outputs for word in self.store.rounded(values)]

    @jit
    def write(self, piece: Constexpr[Piece], words: list[Any], work: Work) -> None:
        if self._is_kept(piece, work):
            self._store(piece, words, work)

    def write_zeros(self, work: Work) -> None:
        """Deal with a tile that has no sums. In a grouped result, that is one of the tail."""
        spec = self.store.spec
        if spec.signature.cuts_result:
            corner = spec.halved_place(work.row + self.row, work.column + self.column)
            for result in self.store.results:
                zero_tail(spec, result, work, *corner)

    def finish(self) -> None:
        self.store.finish()
        if self.exchange is not None:
            self.exchange.finish()

    @jit
    def _write_either_way(
        self, accumulator: Accumulator, work: Work, fetched: Fetched | None
    ) -> None:
        """Branch once for the tile, and not for each piece.

        A small product runs this code only once. Each jump over the lanes' way of storing would
        then wait for instructions that are not in the cache.
        """
        if self.store.result.by_tma != 0:
            self.knowing(by_tma=True)._write_pieces(accumulator, work, fetched)
        else:
            self.knowing(by_tma=False)._write_pieces(accumulator, work, fetched)

    @jit
    def _write_gate(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        """Branch once for the tile to a copy for the usual call, with either weight first.

        That copy neither scales the sums nor sorts them, which is nearly half of its instructions.
        """
        assert self.addends is not None
        if (self.store.result.by_tma == 0) | ~self.addends.is_unscaled():
            self._write_pieces(accumulator, work, fetched)
        elif self.addends.up_first != 0:
            self._as_usual(up_first=True)._write_pieces(accumulator, work, fetched)
        else:
            self._as_usual(up_first=False)._write_pieces(accumulator, work, fetched)

    def _as_usual(self, *, up_first: bool) -> "Epilogue":
        assert self.addends is not None
        return replace(self.knowing(by_tma=True), addends=self.addends.knowing(up_first=up_first))

    def _write_pieces(self, accumulator: Accumulator, work: Work, fetched: Fetched | None) -> None:
        if self.exchange is not None:
            self._write_owned_pieces(self.exchange, accumulator, work, fetched)
            return
        for piece in self.store.spec.pieces:
            self.write_piece(piece, accumulator, work, fetched)

    @jit
    def _write_owned_pieces(
        self, exchange: Exchange, accumulator: Accumulator, work: Work, fetched: Fetched | None
    ) -> None:
        pieces = self.store.spec.pieces
        for number in cutlass.range_constexpr(len(pieces)):
            if exchange.owns(number):
                piece = pieces[number]
                total = exchange.total(number, accumulator.read(piece))
                self.write(piece, self.compute(piece, total, fetched, work), work)

    def _where(self, piece: Piece, work: Work) -> Where:
        spec = self.store.spec
        (row, column), end = spec.halved_place(*self._corner(piece, work)), self._end(piece, work)
        return Where(spec.in_result(piece), self._in_result(work), row, column, end)

    def _in_result(self, work: Work) -> Work:
        row, column = self.store.spec.halved_place(work.row, work.column)
        return replace(work, row=row, column=column)

    def _store(self, piece: Piece, words: list[Any], work: Work) -> None:
        count = len(words) // len(self.store.results)
        outputs = [words[first : first + count] for first in range(0, len(words), count)]
        self.store.write(outputs, self._where(piece, work))

    def _corner(self, piece: Piece, work: Work) -> tuple[Int32, Int32]:
        return work.row + self.row + piece.row, work.column + self.column + piece.column

    def _is_kept(self, piece: Piece, work: Work) -> Boolean | bool:
        spec = self.store.spec
        if spec.signature.cuts_result:
            return spec.along_ragged(*self._corner(piece, work)) < work.end
        return piece.column < spec.widths[-1] or piece.column < self._width_of(work)

    def _end(self, piece: Piece, work: Work) -> Int32:
        """The first column that is not this piece's to touch: it may be the next tile's."""
        spec, n = self.store.spec, self.store.result.n
        if not spec.may_trim(piece):
            return n
        return cutlass.min(spec.halved_place(0, work.column + self._width_of(work))[1], n)

    def _width_of(self, work: Work) -> Int32:
        return narrowed(self.width, self.taper, work.column)
