"""Give each pair the sum of its row's float32 values, or 0 if it has no row.

A product's epilogue leaves those values, which are parts of the routing weights' gradient. A few
lanes share a row, so that they read whole sectors of it.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels.dsl import ceil_div, divide, jit, kernel
from bwkernels.experts.device import common
from bwkernels.experts.spec import PairSumsSpec
from bwkernels.gemm.device.epilogue.softmax import across_lanes, add

_LANES = 8
_PAIRS = 32 // _LANES  # Of one warp.
_IN_FLIGHT = 4  # The values that a thread starts to load before it uses any.


@kernel
def bwkernels_experts_pair_sums(
    source: Int64, rows: Int64, out: Int64, pairs: Int32, columns: Int32
) -> None:
    (first, warps), (own, place) = common.warp_in_grid(), divide(cute.arch.lane_idx(), _LANES)
    common.follow_previous_kernel()
    for number in cutlass.range(first, ceil_div(pairs, _PAIRS), warps, unroll=1):
        pair = _PAIRS * number + own
        row = common.load_word(rows, pair, Int32(-1), pair < pairs)
        start, total = source + Int64(row) * columns * 4, Float32(0)
        for done in cutlass.range(0, columns, _LANES * _IN_FLIGHT, unroll=1):
            places = [done + _LANES * i + place for i in range(_IN_FLIGHT)]
            total += sum(
                [common.load_word(start, x, Float32(0), (row >= 0) & (x < columns)) for x in places]
            )
        common.store_word(
            out, pair, across_lanes(add, total, _LANES), (pair < pairs) & (place == 0)
        )


@jit
def launch(
    stream: CUstream,
    may_overlap: Int32,
    source: Int64,
    rows: Int64,
    out: Int64,
    pairs: Int32,
    columns: Int32,
    max_sms: Int32,
) -> None:
    bwkernels_experts_pair_sums(source, rows, out, pairs, columns).launch(
        **common.spread(ceil_div(pairs, _PAIRS), max_sms, may_overlap), stream=stream
    )


def compile_arguments(spec: PairSumsSpec) -> tuple[Any, ...]:
    kinds = Int32, *[Int64] * 3, *[Int32] * 3
    return launch, make_fake_stream(), *(kind(0) for kind in kinds)
