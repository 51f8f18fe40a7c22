"""Add up each expert's rows in float32, which gives the gradient of a bias.

A CTA makes one strip of one expert's sum. Its warps take the expert's rows in turns, and their sums
meet in shared memory. So the order is fixed, and an expert without rows gets zeros.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import Registers, ceil_div, jit, kernel, ptx, select
from bwkernels.experts.device import common
from bwkernels.experts.spec import ExpertSumsSpec, Strip
from bwkernels.schedulers.divisor import Divisor

_WARPS = 16
_IN_FLIGHT = 8  # The rows that a lane starts to load before it uses any.


@dataclass(frozen=True)
class Terms:
    """What is added up."""

    strip: Constexpr[Strip]
    source: Int64
    row_bytes: Int32
    columns: Int32
    ends: Int64
    # Unless these are 0, a row is its token's line of the source, times its weight.
    tokens: Int64
    weights: Int64

    def term(self, row: Int32, end: Int32) -> common.Term:
        is_read = (row < end) & (self.tokens != 0)
        line = common.load_word(self.tokens, row, select(row < end, row, -1), is_read)
        return common.Term(line, common.load_word(self.weights, row, Float32(1), is_read))


@jit
def _warps_share(terms: Terms, expert: Int32, first_column: Int32, shared: Int32) -> None:
    """Leave this warp's sums in its line of `shared`."""
    strip, (warp, lane) = terms.strip, common.warp_and_lane()
    first = common.load_word(terms.ends, expert - 1, Int32(0), expert > 0)
    end = common.load_word(terms.ends, expert, Int32(0), True)
    column = first_column + lane * strip.per_lane
    start = select(column < terms.columns, terms.source + column * strip.dtype.itemsize, 0, Int64)
    totals = Registers.holding(*[0.0] * strip.per_lane, kind=Float32)
    for row in cutlass.range(first + warp * _IN_FLIGHT, end, _WARPS * _IN_FLIGHT, unroll=1):
        term = terms.term(row + lane, end)
        common.add_lines(strip, totals, start, terms.row_bytes, term, _IN_FLIGHT)
    own = shared + 4 * (warp * strip.width + lane * strip.per_lane)
    for i in cutlass.range_constexpr(strip.per_lane):
        ptx("st.shared.f32 [$0], $1;", own + 4 * i, totals.get()[i])


def _total(strip: Strip, shared: Int32, column: Int32) -> Float32:
    addresses = [shared + 4 * (warp * strip.width + column) for warp in range(_WARPS)]
    return sum(ptx("ld.shared.f32 $0, [$1];", x, returns=[Float32])[0] for x in addresses)


@kernel
def bwkernels_experts_sums(terms: Terms, out: Int64, strips: Int32, per_expert: Divisor) -> None:
    strip, thread = terms.strip, Int32(cute.arch.thread_idx()[0])
    shared = Int32(SmemAllocator().allocate_array(Float32, _WARPS * strip.width).toint())
    common.follow_previous_kernel()
    for number in cutlass.range(
        cute.arch.block_idx()[0], strips, cute.arch.grid_dim()[0], unroll=1
    ):
        expert, place = per_expert.divmod(number)
        _warps_share(terms, expert, place * strip.width, shared)
        sync.sync_threads()
        column = place * strip.width + thread
        if (thread < strip.width) & (column < terms.columns):
            index = Int64(expert) * terms.columns + column
            common.store_word(out, index, _total(strip, shared, thread), True)
        sync.sync_threads()  # The next strip's sums go to the same place.


@jit
def launch(
    strip: Constexpr[Strip],
    stream: CUstream,
    may_overlap: Int32,
    source: Int64,
    row_bytes: Int32,
    ends: Int64,
    tokens: Int64,
    weights: Int64,
    out: Int64,
    experts: Int32,
    columns: Int32,
    max_sms: Int32,
) -> None:
    per_expert = ceil_div(columns, strip.width)
    terms = Terms(strip, source, row_bytes, columns, ends, tokens, weights)
    bwkernels_experts_sums(terms, out, experts * per_expert, Divisor.of(per_expert)).launch(
        grid=(common.at_most(experts * per_expert, max_sms), 1, 1),
        block=(32 * _WARPS, 1, 1),
        min_blocks_per_mp=1,  # Left to itself, the assembler would keep fewer loads in flight.
        use_pdl=may_overlap != 0,
        stream=stream,
    )


def compile_arguments(spec: ExpertSumsSpec) -> tuple[Any, ...]:
    kinds = Int32, Int64, Int32, *[Int64] * 4, *[Int32] * 3
    return launch, spec.strip, make_fake_stream(), *(kind(0) for kind in kinds)
