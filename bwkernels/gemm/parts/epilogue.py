"""What a warp does with its part of a finished accumulator, on either architecture."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32

from bwkernels.dsl import jit
from bwkernels.gemm.layout import Piece
from bwkernels.gemm.parts.fusion import Addends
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

    def write_tile(self, accumulator: Accumulator, work: Work) -> None:
        spec, fetched = self.store.spec, []
        if self.addends is not None:
            fetched = self.addends.fetch(spec, work.row + self.row, work.column + self.column)
        if self.exchange is not None:
            self._reduce_and_write(self.exchange, accumulator, fetched, work)
            return
        for piece in spec.pieces:
            self._write_piece(piece, accumulator.read(piece), fetched, work)

    def finish(self) -> None:
        self.store.finish()
        if self.exchange is not None:
            self.exchange.finish()

    @jit
    def _reduce_and_write(
        self, exchange: Exchange, accumulator: Accumulator, fetched: list[Float32], work: Work
    ) -> None:
        pieces = self.store.spec.pieces
        exchange.send(accumulator)
        for number in cutlass.range_constexpr(len(pieces)):
            if exchange.owns(number):
                total = exchange.total(number, accumulator.read(pieces[number]))
                self._write_piece(pieces[number], total, fetched, work)
        exchange.release()

    def _write_piece(
        self, piece: Piece, values: list[Float32], fetched: list[Float32], work: Work
    ) -> None:
        corner = work.row + self.row + piece.row, work.column + self.column + piece.column
        if self.addends is not None:
            values = self.addends.apply(values, fetched, piece, work, corner)
        self.store.write(values, work, *corner)
