"""The kernel of `quantize`. It has four walks, of which a recipe takes one.

They differ in how many threads must agree on an extent before any can round its elements: those
of a span, of a row, of a tile of 128 rows, or of the whole launch.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, const_expr, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels import sync
from bwkernels.dsl import divide, jit, kernel
from bwkernels.quantizer.device import load, scales
from bwkernels.quantizer.device.agreement import Agreement, across_lanes, in_any_lane
from bwkernels.quantizer.device.job import CHUNKS, Job, cta, own_span, thread
from bwkernels.quantizer.device.rounding import round_span, store_codes, store_padding
from bwkernels.quantizer.device.whole import walk_tensor
from bwkernels.quantizer.spec import (
    AGREEMENT_BYTES,
    SPAN_THREADS,
    THREADS,
    TILE_ROWS,
    QuantizeSpec,
    Words,
)


@jit
def _walk_spans(job: Job) -> None:
    number = cta() * (THREADS["span"] // SPAN_THREADS) + own_span()
    place = job.nth_place(number, job.covered_rows)
    if const_expr(not job.spec.is_swizzled):  # noqa: SIM114
        round_span(job, place, load.load(job, place))
    elif in_any_lane(place.is_real):
        round_span(job, place, load.load(job, place))
    else:  # With few rows, most warps have only the scales' padding to write.
        store_padding(job, place)


def _walk_tiles(job: Job) -> None:
    """A CTA has one span of each of 128 rows."""
    down, span = job.spans.divmod(cta())
    place = job.place(down * TILE_ROWS + own_span(), span, job.covered_rows)
    loaded = load.load(job, place)
    scale = scales.choose(job.spec, Agreement.allocate().in_cta(load.merged(*loaded.extents)))
    store_codes(job, place, loaded, [scale] * CHUNKS)
    scales.store(job, place, place.first, scale, thread() == 0)


@jit
def _walk_rows(job: Job) -> None:
    """Some lanes of a warp, or a whole CTA, have a row. One that they can hold is read once.

    A longer one is read from its end for the extent, which leaves its start in the registers.
    """
    spec, agreement, team = job.spec, Agreement.allocate(), job.row_threads
    own_row, member = team.divmod(thread())
    line = cta() * team.divmod(Int32(cute.arch.block_dim()[0]))[0] + own_row
    own, width = divide(member, SPAN_THREADS)[0], divide(team.value, SPAN_THREADS)[0]
    loaded, extent = load.nothing(spec), load.no_extent(spec)
    start = team.divmod(job.spans.value * SPAN_THREADS - 1)[0] * width
    while start >= 0:
        loaded = load.load(job, job.place(line, start + own, job.rows))
        extent = load.merged(extent, *loaded.extents)
        start -= width
    if team.value > 32:  # noqa: SIM108
        extent = agreement.in_cta(extent)
    else:
        extent = across_lanes(extent, team.value)
    scale, start = scales.choose(spec, extent), Int32(0)
    scales.store(job, job.place(line, own, job.rows), Int32(0), scale, member == 0)
    while start < job.spans.value:
        store_codes(job, job.place(line, start + own, job.rows), loaded, [scale] * CHUNKS)
        start += width
        if start < job.spans.value:
            loaded = load.load(job, job.place(line, start + own, job.rows))


_WALKS = {"span": _walk_spans, "row": _walk_rows, "tile": _walk_tiles, "tensor": walk_tensor}


@kernel
def bwkernels_quantize(job: Job) -> None:
    sync.wait_for_previous_kernel()
    sync.launch_dependents()  # A product can set itself up meanwhile. It waits before it reads.
    _WALKS[job.spec.walk](job)


@jit
def launch(
    spec: Constexpr[QuantizeSpec], stream: CUstream, may_overlap: Int32, address: Int64
) -> None:
    """`address` is that of the `Words`. One bare address costs a call the least."""
    memory = cute.make_tensor(cute.make_ptr(Int64, address), len(Words._fields))
    words = Words(*[memory[i] for i in range(len(Words._fields))])
    bwkernels_quantize(Job.of(spec, words)).launch(
        grid=(Int32(words.ctas), 1, 1),
        block=(Int32(words.threads), 1, 1),
        max_number_threads=(spec.sm_threads, 1, 1),
        smem=AGREEMENT_BYTES + Int32(words.shelved) * spec.step_bytes,
        use_pdl=may_overlap != 0,
        stream=stream,
    )


def compile_arguments(spec: QuantizeSpec) -> tuple[Any, ...]:
    return launch, spec, make_fake_stream(), Int32(0), Int64(0)
