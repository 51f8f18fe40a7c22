"""A launch's sizes and addresses, and a thread's place among them."""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from bwkernels.dsl import divide, select
from bwkernels.dsl import wide as wide  # It was released here.
from bwkernels.quantizer.spec import CHUNK, SPAN, SPAN_THREADS, QuantizeSpec, Words
from bwkernels.schedulers.divisor import Divisor

CHUNKS = SPAN // CHUNK // SPAN_THREADS  # That one thread holds.
APART = SPAN_THREADS * CHUNK  # The columns from one of those to the next.


def thread() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def own_span() -> Int32:
    """Which of its CTA's spans this thread shares."""
    return divide(thread(), SPAN_THREADS)[0]


def cta() -> Int32:
    return Int32(cute.arch.block_idx()[0])


@dataclass(frozen=True)
class Job:
    """The kernel's argument. `Words` describes the fields."""

    spec: Constexpr[QuantizeSpec]
    source: Int64
    data: Int64
    scales: Int64
    tensor_scale: Int64
    counters: Int64
    outer_stride: Int64
    inner_stride: Int64
    row_stride: Int64
    k_stride: Int64
    k: Int32
    depth: Int32
    batches: Int32
    is_aligned: Int32
    band_shift: Int32
    steps: Int32
    shelved: Int32
    rows: Divisor
    covered_rows: Divisor
    inner_batches: Divisor
    row_threads: Divisor
    parts: Divisor
    spans: Divisor  # In a row.

    @classmethod
    def of(cls, spec: QuantizeSpec, words: Words) -> "Job":
        """On the host."""
        strides = words.outer_stride, words.inner_stride, words.row_stride, words.k_stride
        sizes = words.k, words.depth, words.batches, words.is_aligned
        counts = words.band_shift, words.steps, words.shelved
        spans = (words.k + (SPAN - 1)) >> (SPAN.bit_length() - 1)
        divisors = words.rows, words.covered_rows, words.inner_batches, words.row_threads
        fields: list[Any] = [*words[:5], *strides, *map(Int32, (*sizes, *counts))]
        return cls(spec, *fields, *(Divisor.of(Int32(x)) for x in (*divisors, words.parts, spans)))

    def place(self, line: Int32, span: Int32, rows: Divisor) -> "Place":
        """This thread's place in a span. `line` counts over all matrices, each of `rows` rows."""
        batch, row = rows.divmod(line)
        is_covered = (batch < self.batches) & (span < self.spans.value)
        first = span * SPAN + (thread() & (SPAN_THREADS - 1)) * CHUNK
        return Place(batch, row, span, first, is_covered, is_covered & (row < self.rows.value))

    def nth_place(self, number: Int32, rows: Divisor) -> "Place":
        """The same for spans that are numbered down each band of rows, and then along it."""
        band, span = self.spans.divmod(number >> self.band_shift)
        line = (band << self.band_shift) + (number & ((1 << self.band_shift) - 1))
        return self.place(line, span, rows)

    def line(self, place: "Place") -> Int64:
        """The row's number among the real ones of all matrices."""
        return wide(place.batch * self.rows.value + place.row)

    def row_address(self, place: "Place") -> Int64:
        """Where the row starts in the input."""
        outer, inner = self.inner_batches.divmod(place.batch)
        start = self.source + self.outer_stride * wide(outer) + self.inner_stride * wide(inner)
        return start + self.row_stride * wide(place.row)

    def address(self, place: "Place", column: Int32) -> Int64:
        return self.row_address(place) + self.k_stride * wide(column)

    def elements(self, place: "Place", chunk: int) -> Int32:
        """How many elements the row has from the chunk's start on. It may be negative."""
        return select(place.is_real, self.k - place.column(chunk), 0)


@dataclass(frozen=True)
class Place:
    """The two chunks that a thread holds."""

    batch: Int32
    row: Int32
    span: Int32
    first: Int32  # The first chunk's column.
    is_covered: Boolean  # Whether the result has scales for it, if only as padding.
    is_real: Boolean  # Whether the input has its row and span.

    def column(self, chunk: int) -> Int32:
        return self.first + chunk * APART
