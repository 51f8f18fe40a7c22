"""Finish each row's softmax from its record, and turn its stored logits into their gradient.

A warp takes one row. It merges the spans' entries in a fixed order, which gives the row's loss.
`bwkernels.gemm.spec.softmax` describes the records, and the two forms of stored logits:

- Exponentials stay as they are. Only the target's changes, and those of any span with a lower
  reference than the row's. The row's weight is replaced by the factor that they still lack.
- Differences are all rewritten as the gradient, times the row's weight.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels import sync
from bwkernels.dsl import ceil_div, divide, jit, kernel, ptx, select
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.epilogue.softmax import (
    LOWEST,
    across_lanes,
    add,
    exp,
    instruction,
    maximum,
)
from bwkernels.gemm.spec.softmax import HEADER_WORDS, SPAN_BYTES, Softmax
from bwkernels.loss.spec import RowsSpec

_WARPS = 4
_IN_FLIGHT = 4  # The loads that a lane starts before it uses any.
_VECTORS_IN_SPAN = SPAN_BYTES // memory.VECTOR_BYTES


@dataclass(frozen=True)
class Row:
    softmax: Constexpr[Softmax]
    logits: Int64
    record: Int64
    spans: Int32
    lane: Int32

    def entry(self, span: Int32) -> list[Float32]:
        """A span's entry. Past the last span, it is that of the last."""
        words = self.softmax.entry_words
        index = HEADER_WORDS + words * cutlass.min(span, self.spans - 1)
        return memory.load_floats(self.record + Int64(4 * index), words)

    def own_places(self, first: Int32) -> list[Int32]:
        """The spans or vectors that this lane takes in one step of a loop."""
        return [first + self.lane + 32 * i for i in range(_IN_FLIGHT)]

    def element(self, column: Int32) -> Int64:
        return self.logits + Int64(column) * self.softmax.dtype.itemsize


class Merged(NamedTuple):
    """What the entries of some spans come to."""

    top: Float32  # Their highest reference,
    bottom: Float32  # and their lowest.
    total: Float32  # The sum of `exp(logit - top)`.
    plain: Float32  # The sum of the logits, if the entries have it.


@jit
def _merged(row: Row) -> Merged:
    """It reads each entry once, since a chunk's records can be larger than L2."""
    top, bottom, total, plain = Float32(LOWEST), Float32(-LOWEST), Float32(0), Float32(0)
    for first in cutlass.range(0, row.spans, 32 * _IN_FLIGHT):
        top, bottom, total, plain = _with_spans(row, Merged(top, bottom, total, plain), first)
    highest = across_lanes(maximum, top, 32)
    total = across_lanes(add, total * exp(top - highest), 32)
    return Merged(highest, across_lanes(_minimum, bottom, 32), total, across_lanes(add, plain, 32))


def _with_spans(row: Row, earlier: Merged, first: Int32) -> Merged:
    spans = row.own_places(first)
    entries = [row.entry(span) for span in spans]
    references = [entry[0] for entry in entries]
    top = reduce(maximum, references, earlier.top)
    total, plain = earlier.total * exp(earlier.top - top), earlier.plain
    for span, entry in zip(spans, entries, strict=True):
        total += select(span < row.spans, entry[1] * exp(entry[0] - top), 0.0, Float32)
        plain += select(span < row.spans, entry[-1], 0.0, Float32)
    return Merged(top, reduce(_minimum, references, earlier.bottom), total, plain)


def _minimum(first: Float32, second: Float32) -> Float32:
    return instruction("min", first, second)


@jit
def _align_exponentials(row: Row, merged: Merged) -> None:
    """Bring the spans that have a lower reference to the row's. Most rows have none."""
    top = merged.top
    for first in cutlass.range(0, select(merged.bottom == top, 0, row.spans), 32 * _IN_FLIGHT):
        spans = row.own_places(first)
        references = [row.entry(span)[0] for span in spans]
        for i in cutlass.range_constexpr(_IN_FLIGHT):
            if (spans[i] < row.spans) & (references[i] != top):
                _scale_span(row, spans[i], exp(references[i] - top))


def _scale_span(row: Row, span: Int32, factor: Float32) -> None:
    start, dtype = row.logits + Int64(span) * SPAN_BYTES, row.softmax.dtype
    addresses = [start + offset for offset in range(0, SPAN_BYTES, memory.VECTOR_BYTES)]
    for address, words in [(address, memory.load_vector(address)) for address in addresses]:
        memory.store_vector(dtype, address, [x * factor for x in memory.widened(dtype, words)])


def _finish_exponentials(row: Row, merged: Merged, target: Int32, own: Float32) -> Float32:
    """Return the factor that makes the row `softmax - one_hot`. `own` is the target's term."""
    _align_exponentials(row, merged)
    sync.sync_warp()  # Another lane may just have written the target's element.
    exact, writes = own - merged.total, (row.lane == 0) & (target >= 0)
    rounded = memory.store_one(row.softmax.dtype, row.element(target), exact, writes)
    # The target's is the largest element, so the factor makes up for its rounding.
    return select(rounded == 0.0, 1.0, exact / rounded, Float32) / merged.total


@jit
def _rewrite_differences(row: Row, top: Float32, scale: Float32, uniform: Float32) -> None:
    """Make each element `scale * exp(logit - top) - uniform`, times the cap's slope."""
    vectors = row.spans * _VECTORS_IN_SPAN
    for first in cutlass.range(0, vectors, 32 * _IN_FLIGHT):
        _rewrite_vectors(row, row.own_places(first), top, scale, uniform)


def _rewrite_vectors(
    row: Row, vectors: list[Int32], top: Float32, scale: Float32, uniform: Float32
) -> None:
    dtype, loaded = row.softmax.dtype, []
    for vector in vectors:
        address = row.logits + Int64(vector) * memory.VECTOR_BYTES
        span = divide(vector, _VECTORS_IN_SPAN)[0]
        exists = span < row.spans
        loaded.append((address, exists, memory.load_vector(address, exists), row.entry(span)[0]))
    for address, exists, words, reference in loaded:
        gradients = [
            _through_cap(row.softmax, scale * exp(x + (reference - top)) - uniform, x + reference)
            for x in memory.widened(dtype, words)
        ]
        memory.store_vector(dtype, address, gradients, exists)


def _through_cap(softmax: Softmax, gradient: Float32, capped: Float32) -> Float32:
    if softmax.cap is None:
        return gradient
    tanh = capped * (1 / softmax.cap)
    return gradient * maximum(1.0 - tanh * tanh, 0.0)


def _loss(total: Float32, own: Float32, own_difference: Float32) -> Float32:
    """The ratio is exact where the target is all but certain. It may overflow where it is not."""
    is_likely = own > total * 2.0**-20
    ratio = select(is_likely, total / own, total, Float32)
    logarithm = instruction("lg2.approx.ftz", ratio) * math.log(2)
    return select(is_likely, logarithm, logarithm - own_difference, Float32)


@jit
def _finish_row(
    row: Row, loss_address: Int64, weight_address: Int64, columns: Int32, smoothing: Float32
) -> None:
    """Without a `weight_address`, it makes only the loss."""
    (target,) = ptx("ld.global.s32 $0, [$1];", row.record, returns=[Int32])
    picked = select(target >= 0, memory.load_floats(row.record + 4, 1)[0], -math.inf, Float32)
    merged = _merged(row)
    top, _, total, plain = merged
    own = exp(picked - top)
    loss, share = _loss(total, own, picked - top), smoothing / Float32(columns)
    if cutlass.const_expr(row.softmax.smooths):
        mean_loss = _loss(total, Float32(0), plain / Float32(columns) - top)
        loss = (1.0 - smoothing) * loss + smoothing * mean_loss
    loss = select(target >= 0, loss, math.nan, Float32)
    memory.store_one(torch.float32, loss_address, loss, row.lane == 0)
    if weight_address != 0:
        (weight,) = memory.load_floats(weight_address, 1)
        if cutlass.const_expr(row.softmax.stores_exponentials):
            factor = weight * _finish_exponentials(row, merged, target, own)
            memory.store_one(torch.float32, weight_address, factor, row.lane == 0)
        else:
            _rewrite_differences(row, top, weight / total, weight * share)
            sync.sync_warp()  # Another lane has just written the target's element.
            gradient = weight * ((own - total) / total + (smoothing - share))
            gradient = _through_cap(row.softmax, gradient, picked)
            writes = (row.lane == 0) & (target >= 0)
            memory.store_one(row.softmax.dtype, row.element(target), gradient, writes)


@kernel
def bwkernels_loss_rows(
    softmax: Constexpr[Softmax],
    logits: Int64,
    records: Int64,
    record_words: Int32,
    losses: Int64,
    weights: Int64,
    rows: Int32,
    columns: Int32,
    smoothing: Float32,
) -> None:
    warp, lane = divide(cute.arch.thread_idx()[0], 32)
    index = Int64(cute.arch.block_idx()[0] * _WARPS + warp)
    spans = ceil_div(columns, softmax.span)
    if index < rows:
        start, record = logits + index * spans * SPAN_BYTES, records + index * record_words * 4
        weight = select(weights == 0, 0, weights + 4 * index, Int64)
        row = Row(softmax, start, record, spans, lane)
        _finish_row(row, losses + 4 * index, weight, columns, smoothing)


@jit
def launch(
    softmax: Constexpr[Softmax],
    stream: CUstream,
    may_overlap: Int32,
    logits: Int64,
    records: Int64,
    record_words: Int32,
    losses: Int64,
    weights: Int64,
    rows: Int32,
    columns: Int32,
    smoothing: Float32,
) -> None:
    """Each row of `logits` is padded to whole spans."""
    blocks = ceil_div(rows, _WARPS)
    bwkernels_loss_rows(
        softmax, logits, records, record_words, losses, weights, rows, columns, smoothing
    ).launch(grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)


def compile_arguments(spec: RowsSpec) -> tuple[Any, ...]:
    kinds = Int32, Int64, Int64, Int32, Int64, Int64, Int32, Int32, Float32
    return launch, spec.softmax, make_fake_stream(), *(kind(0) for kind in kinds)
