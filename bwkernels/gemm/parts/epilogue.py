"""What a warp does with its part of a finished accumulator, on either architecture."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32

from bwkernels.dsl import jit
from bwkernels.gemm.layout import Piece
from bwkernels.gemm.parts.fusion import Addends, Fetched
from bwkernels.gemm.parts.plan import Plan, Shared
from bwkernels.gemm.parts.split_k import Accumulator, Exchange
from bwkernels.gemm.parts.store import Store
from bwkernels.gemm.parts.work import Work


@dataclass(frozen=True)
class Epilogue:
    store: Store
    addends: Addends | None
    exchange: Exchange | None
    row: Int32  # Where this warp's part of a tile starts.
    column: Int32

    @classmethod
    def of_warp(
        cls, plan: Plan, shared: Shared, warp: Int32, row: Int32, column: Int32
    ) -> "Epilogue":
        store = Store.of_warp(plan.spec, plan.result, shared.staging, warp)
        exchange = None if shared.inbox is None else shared.inbox.exchange(warp)
        return cls(store, plan.addends, exchange, row, column)

    def write_tile(
        self, accumulator: Accumulator, work: Work, fetched: Fetched | None = None
    ) -> None:
        fetched = fetched or self.fetch(work)
        if self.exchange is not None:
            self._reduce_and_write(self.exchange, accumulator, fetched, work)
            return
        for piece in self.store.spec.pieces:
            self.write(piece, self.compute(piece, accumulator.read(piece), fetched, work), work)

    def fetch(self, work: Work) -> Fetched | None:
        """Start to load what `compute` needs once for the whole tile. It waits for nothing."""
        if self.addends is None:
            return None
        return self.addends.fetch(
            self.store.spec, work, work.row + self.row, work.column + self.column
        )

    def compute(
        self, piece: Piece, sums: list[Any], fetched: Fetched | None, work: Work
    ) -> list[Any]:
        if self.store.spec.signature.out_dtype.is_floating_point:
            sums = [Float32(value) for value in sums]
        if self.addends is not None and fetched is not None:
            sums = self.addends.apply(sums, fetched, piece, work, self._corner(piece, work))
        return self.store.rounded(sums)

    def write(self, piece: Piece, words: list[Any], work: Work) -> None:
        self.store.write(piece.width, words, work, *self._corner(piece, work))

    def finish(self) -> None:
        self.store.finish()
        if self.exchange is not None:
            self.exchange.finish()

    @jit
    def _reduce_and_write(
        self, exchange: Exchange, accumulator: Accumulator, fetched: Fetched | None, work: Work
    ) -> None:
        pieces = self.store.spec.pieces
        exchange.send(accumulator)
        for number in cutlass.range_constexpr(len(pieces)):
            if exchange.owns(number):
                piece = pieces[number]
                total = exchange.total(number, accumulator.read(piece))
                self.write(piece, self.compute(piece, total, fetched, work), work)
        exchange.release()

    def _corner(self, piece: Piece, work: Work) -> tuple[Int32, Int32]:
        return work.row + self.row + piece.row, work.column + self.column + piece.column
