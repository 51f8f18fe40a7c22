"""Load a thread's chunks, and find their extents.

An *extent* is all that a scale is chosen from, as a list of numbers that are not negative. It
starts with the bits of the finite peak or, for zero points, with those of how far the values reach
above and below zero. If the elements cannot hold NaN, a last entry is 1 where one was not finite.
Two extents are merged by taking the greater of each entry.
"""

from typing import Any, NamedTuple

import torch
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr

from bwkernels.dsl import jit, ptx, select
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.types import PTX_TYPES
from bwkernels.quantizer.device.arithmetic import INFINITY, bits_of, f32, float_of
from bwkernels.quantizer.device.job import APART, CHUNKS, Job, Place, wide
from bwkernels.quantizer.spec import CHUNK, VECTOR_BYTES, QuantizeSpec

Chunk = list[Int32]  # The registers that hold 16 elements.
Extent = list[Int32]

_INFINITIES = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


class Loaded(NamedTuple):
    """A thread's chunks, with zeros in place of what is not finite or lies outside the tensor."""

    chunks: list[Chunk]
    extents: list[Extent]
    had_specials: Boolean  # Whether any element was an infinity or NaN.


def no_extent(spec: QuantizeSpec) -> Extent:
    return [Int32(0)] * (1 + spec.recipe.zero_point + (not spec.recipe.element.has_nan))


def nothing(spec: QuantizeSpec) -> Loaded:
    chunks = [[Int32(0)] * spec.chunk_words for _ in range(CHUNKS)]
    return Loaded(chunks, [no_extent(spec) for _ in chunks], Boolean(False))


def of_finite(spec: QuantizeSpec, chunks: list[Chunk]) -> Loaded:
    """Chunks that are taken to hold no infinity or NaN."""
    return Loaded(chunks, [_extent(spec, chunk, Int32(0)) for chunk in chunks], Boolean(False))


def merged(first: Extent, *others: Extent) -> Extent:
    for other in others:
        pairs = zip(first, other, strict=True)
        first = [ptx("max.u32 $0, $1, $2;", *pair, returns=[Int32], pure=True)[0] for pair in pairs]
    return first


def _is_whole(job: Job, place: Place, chunk: int) -> Any:
    """Whether vector loads can bring the chunk."""
    if job.spec.dtype != job.spec.held_dtype:
        return Boolean(False)
    return (job.is_aligned != 0) & (job.elements(place, chunk) >= CHUNK)


def start_loading(job: Job, place: Place, policy: Int64 | None = None) -> list[Chunk]:
    """Issue the vector loads. Nothing waits for them before `finish_loading`."""
    start, size = job.row_address(place), job.spec.held_dtype.itemsize
    chunks = []
    for chunk in range(CHUNKS):
        first = start + wide(place.first) * size + chunk * APART * size
        offsets, when = range(0, CHUNK * size, VECTOR_BYTES), _is_whole(job, place, chunk)
        chunks.append([x for at in offsets for x in memory.load_vector(first + at, when, policy)])
    return chunks


@jit
def finish_loading(job: Job, place: Place, chunks: list[Chunk]) -> Loaded:
    spec = job.spec
    chunks = [_completed(job, place, chunk, chunks[chunk]) for chunk in range(CHUNKS)]
    extents = of_finite(spec, chunks).extents
    has_specials = _has_specials(spec, merged(*extents))
    # It runs at most once. The assembler would predicate an `if`, and every span would pay for it.
    while _has_specials(spec, merged(*extents)):
        flags = [Int32(_has_specials(spec, extent)) for extent in extents]
        chunks = [[_finite(spec.held_dtype, word) for word in chunk] for chunk in chunks]
        extents = [_extent(spec, chunks[chunk], flags[chunk]) for chunk in range(CHUNKS)]
    return Loaded(chunks, extents, has_specials)


def load(job: Job, place: Place) -> Loaded:
    return finish_loading(job, place, start_loading(job, place))


@jit
def _completed(job: Job, place: Place, chunk: Constexpr[int], words: Chunk) -> Chunk:
    """A chunk that ends the row, or lies at an odd address or stride, comes element by element."""
    count = job.elements(place, chunk)
    if (count > 0) & ~_is_whole(job, place, chunk):
        start, parts = job.address(place, place.column(chunk)), []
        for i in range_constexpr(CHUNK):
            parts.append(load_one(job.spec.dtype, start + job.k_stride * i, count > i))
        if const_expr(len(words) < CHUNK):
            parts = [parts[i] | parts[i + 1] << 16 for i in range(0, CHUNK, 2)]
        words = parts
    return words


def load_one(dtype: torch.dtype, address: Int64, when: Any) -> Int32:
    """The bits of one element in the type in which it is held, or else 0."""
    if dtype != torch.float64:
        text = f"ld.global.u{8 * dtype.itemsize} $0, [$1];"
        return ptx(text, address, updates=[Int32(0)], when=when)[0]
    (wide,) = ptx("ld.global.b64 $0, [$1];", address, updates=[Int64(0)], when=when)
    return ptx("cvt.rn.f32.f64 $0, $1;", wide, returns=[Int32], pure=True)[0]


def widened(dtype: torch.dtype, words: Chunk) -> list[Float32]:
    if dtype != torch.bfloat16:
        return memory.widened(dtype, words)
    # A conversion would take the upper half in two instructions.
    return [float_of(half) for word in words for half in (word << 16, word & -0x10000)]


def _extent(spec: QuantizeSpec, words: Chunk, flag: Int32) -> Extent:
    """An infinity or NaN among the elements shows as one in the extent."""
    signs = ("mov", "neg") if spec.recipe.zero_point else ("abs",)
    extent = [_greatest(spec.held_dtype, words, sign) for sign in signs]
    return extent if spec.recipe.element.has_nan else [*extent, flag]


def _greatest(dtype: torch.dtype, words: Chunk, sign: str) -> Int32:
    """The bits of the greatest of 0 and the elements, after the instruction `sign` on each."""
    kind = PTX_TYPES[dtype] + "x2" * (dtype.itemsize == 2)
    first = "mov.b32" if sign == "mov" else f"{sign}.{kind}"
    steps = [f"{first} x, ${i + 1}; max.NaN.{kind} top, top, x;" for i in range(len(words))]
    text = f"{{ .reg .b32 x, top; mov.b32 top, 0; {' '.join(steps)} mov.b32 $0, top; }}"
    top = ptx(text, *words, returns=[Int32], pure=True)
    return top[0] if dtype.itemsize == 4 else bits_of(f32("max.NaN", *widened(dtype, top)))


def _has_specials(spec: QuantizeSpec, extent: Extent) -> Boolean:
    reach = merged(extent[:1], extent[1:2])[0] if spec.recipe.zero_point else extent[0]
    return reach >= INFINITY


def _finite(dtype: torch.dtype, word: Int32) -> Int32:
    """The word, with zeros for its infinities and NaNs."""
    if dtype.itemsize == 4:
        return select(word & INFINITY == INFINITY, 0, word)
    halves = [word >> shift & 0xFFFF for shift in (0, 16)]
    low, high = (select(x & _INFINITIES[dtype] == _INFINITIES[dtype], 0, x) for x in halves)
    return low | high << 16
