"""Add up each token's rows, times their weights, in float32 and in the order of its choices.

A warp makes one strip of one token's result, so nothing is added in memory.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels.dsl import Registers, ceil_div, jit, kernel, select
from bwkernels.experts.device import common
from bwkernels.experts.spec import CombineSpec
from bwkernels.schedulers.divisor import Divisor


@dataclass(frozen=True)
class Terms:
    """What is added up."""

    source: Int64  # Dense, with a row for each pair.
    rows: Int64
    weights: Int64  # One for each row, or 0 if all are 1.
    top_k: Int32
    row_bytes: Int32

    def term(self, token: Int32, slot: Int32) -> common.Term:
        """The weight of a pair that has no row is not read, since it may be NaN."""
        row = common.load_word(self.rows, token * self.top_k + slot, Int32(-1), slot < self.top_k)
        has_weight = (row >= 0) & (self.weights != 0)
        return common.Term(row, common.load_word(self.weights, row, Float32(1), has_weight))


@kernel
def bwkernels_experts_combine(
    spec: Constexpr[CombineSpec], terms: Terms, out: Int64, strips: Int32, per_token: Divisor
) -> None:
    strip, lane, (first, warps) = spec.strip, Int32(cute.arch.lane_idx()), common.warp_in_grid()
    common.follow_previous_kernel()
    for number in cutlass.range(first, strips, warps, unroll=1):
        token, place = per_token.divmod(number)
        offset = (32 * place + lane) * strip.lane_bytes
        start = select(offset < terms.row_bytes, terms.source + offset, 0, Int64)
        totals = Registers.holding(*[0.0] * strip.per_lane, kind=Float32)
        for slot in cutlass.range(0, terms.top_k, spec.rows_at_once, unroll=1):
            own = terms.term(token, slot + lane)
            common.add_lines(strip, totals, start, terms.row_bytes, own, spec.rows_at_once)
        address = out + Int64(token) * terms.row_bytes + offset
        common.store_part(strip, address, totals.get(), offset < terms.row_bytes)


@jit
def launch(
    spec: Constexpr[CombineSpec],
    stream: CUstream,
    may_overlap: Int32,
    source: Int64,
    rows: Int64,
    weights: Int64,
    out: Int64,
    tokens: Int32,
    top_k: Int32,
    columns: Int32,
    max_sms: Int32,
) -> None:
    per_token = ceil_div(columns, spec.strip.width)
    terms = Terms(source, rows, weights, top_k, columns * spec.strip.dtype.itemsize)
    strips = tokens * per_token
    bwkernels_experts_combine(spec, terms, out, strips, Divisor.of(per_token)).launch(
        **common.spread(strips, max_sms, may_overlap), stream=stream
    )


def compile_arguments(spec: CombineSpec) -> tuple[Any, ...]:
    kinds = Int32, *[Int64] * 4, *[Int32] * 4
    return launch, spec, make_fake_stream(), *(kind(0) for kind in kinds)
