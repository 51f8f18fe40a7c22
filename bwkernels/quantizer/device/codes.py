"""Bring a chunk's elements into range, round them to their codes, and store those packed."""

from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint32, const_expr

from bwkernels.dsl import jit, ptx, select
from bwkernels.gemm.device.types import registers
from bwkernels.quantizer.device import load
from bwkernels.quantizer.device.arithmetic import INFINITY, bits_of, f32, narrow_code, quotient
from bwkernels.quantizer.device.job import APART, CHUNKS, Job, Place, wide
from bwkernels.quantizer.device.load import Chunk
from bwkernels.quantizer.device.scales import Scale, put
from bwkernels.quantizer.spec import CHUNK, QuantizeSpec

# Added to a small float32, this number leaves the nearest integer in the low bits of its own.
_TO_INTEGER, _ZERO_BITS = 1.5 * 2**23, 0x4B400000
_TINY, _BOOST = 2.0**-60, 2.0**64
_TWO_BFLOAT16 = 0x00010001  # Times the bits of one, it gives a pair.
_E2M1_LINES, _NIBBLES = ((2.0, 0), (1.0, 2), (0.5, 4)), 0x11111111
_FP8_NAN, _E5M2_INFINITY = 0x7F, 0x7C


def store(job: Job, place: Place, chunk: int, words: Chunk, scale: Scale) -> None:
    spec = job.spec
    values = _scaled(spec, words, scale)
    if spec.recipe.format == "int4":
        packed = _int4(values, scale.zero, place.column(chunk), job.elements(place, chunk))
    else:
        packed = [select(scale.is_usable, word, 0) for word in _encoded(spec, values)]
    address, when = _address(job, place, chunk), place.is_real & (place.column(chunk) < job.depth)
    if len(packed) == 3:  # Twelve bytes are aligned only to four.
        for i, word in enumerate(packed):
            put(4, address + 4 * i, word, when)
    else:
        text = f"st.global.v{len(packed)}.b32 [$0], {registers(1, len(packed))};"
        ptx(text, address, *packed, when=when)


def _address(job: Job, place: Place, chunk: int) -> Int64:
    bits = job.spec.recipe.element.bits
    eighths = job.line(place) * wide(job.depth >> 3) + wide(place.first >> 3)
    return job.data + eighths * bits + chunk * APART * bits // 8


def _scaled(spec: QuantizeSpec, words: Chunk, scale: Scale) -> list[Float32]:
    dtype, divisor = spec.held_dtype, scale.divisor
    if divisor is None:
        return [f32("mul.rn", value, scale.factor) for value in load.widened(dtype, words)]
    if dtype != torch.float16:  # Whose values are never that small.
        # Under a tiny divisor the remainders in `quotient` would underflow. So both sides grow by
        # a power of two, which changes no quotient.
        boost = select(divisor < _TINY, _BOOST, 1.0, Float32)
        divisor, kind, factor = f32("mul.rn", divisor, boost), "f32", bits_of(boost)
        if dtype == torch.bfloat16:
            kind, factor = "bf16x2", (factor >> 16) * _TWO_BFLOAT16
        text = f"mul.rn.{kind} $0, $1, $2;"
        words = [ptx(text, word, factor, returns=[Int32], pure=True)[0] for word in words]
    reciprocal = f32("rcp.rn", divisor)
    return [quotient(value, divisor, reciprocal) for value in load.widened(dtype, words)]


def _encoded(spec: QuantizeSpec, values: list[Float32]) -> list[Int32]:
    number = spec.recipe.element
    if number.name == "int8":
        return [_int8(values[i : i + 4]) for i in range(0, CHUNK, 4)]
    if number.bits == 8 or (number.bits == 4 and spec.converts_to_fp4):
        count = 32 // number.bits
        return [_converted(number, values[i : i + count]) for i in range(0, CHUNK, count)]
    if number.bits == 4:
        return [_e2m1(values[i : i + 8]) for i in range(0, CHUNK, 8)]
    words = [Int32(0)] * (CHUNK * number.bits // 32)
    for i, value in enumerate(values):
        code, (word, bit) = narrow_code(value, number), divmod(i * number.bits, 32)
        words[word] += code << bit
        if bit + number.bits > 32:
            words[word + 1] += code >> (32 - bit)
    return words


def _converted(number: Any, values: list[Float32]) -> Int32:
    """One word of codes, by the instruction that rounds two values."""
    pairs = [f"pair{i}" for i in range(len(values) // 2)]
    convert = f"cvt.rn.satfinite.{number.name}x2.f32"
    steps = [f"{convert} {pair}, ${2 * i + 2}, ${2 * i + 1};" for i, pair in enumerate(pairs)]
    names = ", ".join(pairs)
    text = f"{{ .reg .b{2 * number.bits} {names}; {' '.join(steps)} mov.b32 $0, {{{names}}}; }}"
    return ptx(text, *values, returns=[Int32], pure=True)[0]


def _e2m1(values: list[Float32]) -> Int32:
    """One word of codes, without the instruction for them.

    Up to 2 the code is twice the magnitude, up to 4 it is that plus 2, and then half of it plus 4,
    until it ends at 7. The least of these lines is always the right one, and an FMA rounds each.
    """
    codes, signs = Int32(0), Int32(0)
    for value in reversed(values):
        size = f32("abs", value)
        lines = [f32("fma.rn", size, slope, _TO_INTEGER + at) for slope, at in _E2M1_LINES]
        code = cutlass.min(_ZERO_BITS + 7, *map(bits_of, lines))  # They order as their bits do.
        text = "shf.l.wrap.b32 $0, $1, $2, 4;"  # The value's top four bits come in at the bottom.
        (signs,) = ptx(text, bits_of(value), signs, returns=[Int32], pure=True)
        (codes,) = ptx("mad.lo.s32 $0, $1, 16, $2;", codes, code, returns=[Int32], pure=True)
    # Each code came with the bits of `_TO_INTEGER`, which are all taken off at once.
    return (codes - _ZERO_BITS * _NIBBLES % 2**32) | (signs & ~(7 * _NIBBLES))


def _int8(values: list[Float32]) -> Int32:
    """Four codes. The scale keeps them within 127, so none needs a clamp."""
    sums = [bits_of(f32("add.rn", value, _TO_INTEGER)) for value in values]
    text = (
        "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x40; prmt.b32 high, $3, $4, 0x40; "
        "prmt.b32 $0, low, high, 0x5410; }"
    )
    return ptx(text, *sums, returns=[Int32], pure=True)[0]


@jit
def _int4(values: list[Float32], zero: Float32, column: Int32, count: Int32) -> list[Int32]:
    """The chunk's 8 bytes. Its codes are interleaved with those of the neighbouring thread's."""
    least, most = -zero, 15.0 - zero
    offset = Int32(zero) - _ZERO_BITS
    clamped = [f32("min", f32("max", value, least), most) for value in values]
    codes = [bits_of(f32("add.rn", value, _TO_INTEGER)) + offset for value in clamped]
    if count < CHUNK:  # Padding has the code 0, and not that of the value 0.
        codes = [select(count > i, codes[i], 0) for i in range(CHUNK)]
    return _interleaved(codes, (column & CHUNK) != 0)


def _interleaved(codes: list[Int32], is_second: Any) -> list[Int32]:
    """Code `8j + 2c + e` of 32 is nibble `j + 4e` of word `c`. Each thread keeps two words."""
    words = [
        sum(codes[8 * j + 2 * c + e] << 4 * (j + 4 * e) for j in range(2) for e in range(2))
        for c in range(4)
    ]
    result = []
    for first, second in zip(words[:2], words[2:], strict=True):
        other = from_lane(select(is_second, first, second), 1)
        result.append(select(is_second, other | second << 8, first | other << 8))
    return result


def from_lane(value: Int32, flips: Any) -> Int32:
    """The value of the lane whose number differs from this one's in the bits of `flips`."""
    return ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", value, flips, returns=[Int32])[0]


@jit
def mend_specials(job: Job, place: Place) -> None:
    """Write the fp8 codes of the infinities and NaNs, which `store` has just written as zeros."""
    spec = job.spec
    for step in cutlass.range(CHUNKS * CHUNK, unroll=1):
        offset = select(step < CHUNK, step, step + (APART - CHUNK))
        address = job.address(place, place.first + offset)
        word = load.load_one(spec.dtype, address, offset < job.elements(place, 0))
        bits, code = bits_of(load.widened(spec.held_dtype, [word])[0]), Int32(_FP8_NAN)
        size = bits & 0x7FFFFFFF
        if const_expr(spec.recipe.element.name == "e5m2"):
            code = select(size == INFINITY, Int32(Uint32(bits) >> 31) << 7 | _E5M2_INFINITY, code)
        put(1, _address(job, place, 0) + wide(offset), code, size >= INFINITY)
