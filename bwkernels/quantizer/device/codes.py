"""Bring a chunk's elements into range, round them to their codes, and store those packed."""

from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint32, const_expr

from bwkernels.dsl import jit, ptx, select
from bwkernels.gemm.device.types import registers
from bwkernels.quant.formats import INT4_MIDDLE
from bwkernels.quantizer.device import load
from bwkernels.quantizer.device.arithmetic import INFINITY, bits_of, f32, narrow_code, quotient
from bwkernels.quantizer.device.job import APART, CHUNKS, Job, Place, wide
from bwkernels.quantizer.device.load import Chunk
from bwkernels.quantizer.device.scales import Scale, put
from bwkernels.quantizer.spec import CHUNK, QuantizeSpec

# Added to a small float32, this number leaves the nearest integer in the low bits of its own.
_TO_INTEGER = 1.5 * 2**23
_UNIT = 2.0**-149  # The least float32. The bits of a small multiple of it are that integer.
_SNAP = 192  # Added to a float32 within 64 of zero, it rounds that to a multiple of 2^-16.
_TINY, _BOOST = 2.0**-60, 2.0**64
_TWO_BFLOAT16 = 0x00010001  # Times the bits of one, it gives a pair.
_E2M1_LINES, _SIGNS = ((4, 0), (2, 2), (1, 4)), ~0x77777777
_FP8_NAN, _E5M2_INFINITY = 0x7F, 0x7C


def store(job: Job, place: Place, chunk: int, words: Chunk, scale: Scale) -> None:
    spec = job.spec
    if spec.recipe.format == "int4":
        codes = _int4(spec, words, scale)
        packed = _interleaved(codes, place.column(chunk), job.elements(place, chunk))
    else:
        encoded = _encoded(spec, _scaled(spec, words, scale))
        packed = [select(scale.is_usable, word, 0) for word in encoded]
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
    """The elements in their codes' range. `_e2m1` takes them halved, so its slopes are whole."""
    dtype, divisor = spec.held_dtype, scale.divisor
    share = 0.5 if spec.recipe.element.name == "e2m1" and not spec.converts_to_fp4 else 1.0
    if divisor is None:
        factor = scale.factor * share
        return [f32("mul.rn", value, factor) for value in load.widened(dtype, words)]
    if dtype == torch.float16:  # Whose values are neither tiny nor huge.
        divisor *= 1 / share
    else:
        # Under a tiny divisor the remainders in `quotient` would underflow. So both sides grow by
        # a power of two, which changes no quotient.
        boost = select(divisor < _TINY, _BOOST, 1.0, Float32)
        divisor, kind, factor = f32("mul.rn", divisor, boost), "f32", bits_of(boost * share)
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
    """One word of codes for twice these values, without the instruction for them.

    Up to 2 the code is twice the magnitude, up to 4 it is that plus 2, and then half of it plus 4,
    until it ends at 7. The least of these lines is always the right one, and an FMA rounds each.
    """
    codes = []
    for value in values:
        size = f32("abs", value)
        codes.append(cutlass.min(*(_counted(size, slope, at) for slope, at in _E2M1_LINES)))
    # Taken for an integer, a negative value saturates to the sign bit, and no other one sets that.
    return _nibbles("s4", codes) | _nibbles("s4", list(map(bits_of, values))) & _SIGNS


def _counted(value: Float32, slope: int, at: int) -> Int32:
    """Round `value * slope + at` to an integer, if that is not negative. `at` must be even."""
    return bits_of(f32("fma.rn", value, slope * _UNIT, at * _UNIT))


def _nibbles(kind: str, integers: list[Int32]) -> Int32:
    """Saturate eight integers to "s4" or "u4", and pack them, the first one lowest."""
    word, text = Int32(0), f"cvt.pack.sat.{kind}.s32.b32 $0, $1, $2, $3;"
    for i in reversed(range(0, 8, 2)):
        (word,) = ptx(text, integers[i + 1], integers[i], word, returns=[Int32], pure=True)
    return word


def _int8(values: list[Float32]) -> Int32:
    """Four codes. The scale keeps them within 127, so none needs a clamp."""
    sums = [bits_of(f32("add.rn", value, _TO_INTEGER)) for value in values]
    text = (
        "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x40; prmt.b32 high, $3, $4, 0x40; "
        "prmt.b32 $0, low, high, 0x5410; }"
    )
    return ptx(text, *sums, returns=[Int32], pure=True)[0]


def _int4(spec: QuantizeSpec, words: Chunk, scale: Scale) -> list[Int32]:
    """The chunk's codes, which are yet to be saturated.

    A quotient of two 16-bit numbers is a tie or else at least 2^-13 from one. The product with a
    rough reciprocal is then as good, once `_SNAP` has rounded its error away.
    """
    if spec.dtype.itemsize == spec.recipe.scale_dtype.itemsize == 2:
        reciprocal, bias = f32("rcp.approx.ftz", scale.divisor), _SNAP
        values = [
            f32("fma.rn", x, reciprocal, float(bias)) for x in load.widened(spec.dtype, words)
        ]
    else:
        values, bias = _scaled(spec, words, scale), 0
    if not spec.recipe.zero_point:
        return [_counted(value, 1, INT4_MIDDLE - bias) for value in values]
    offset = f32("mul.rn", scale.zero - bias, _UNIT)  # It may be odd, so it is added last.
    return [bits_of(f32("add.rn", f32("mul.rn", value, _UNIT), offset)) for value in values]


@jit
def _interleaved(codes: list[Int32], column: Int32, count: Int32) -> list[Int32]:
    """The chunk's 8 bytes of int4, which it trades with the neighbouring thread's.

    Code `8j + 2c + e` of 32 is nibble `j + 4e` of word `c`. So a byte has two codes that are eight
    apart, and a word's bytes come from the two threads in turn. Each thread keeps two words.
    """
    if count < CHUNK:  # Padding has the code 0, and not that of the value 0.
        codes = [select(count > i, codes[i], 0) for i in range(CHUNK)]
    in_bytes = [codes[i + 8 * j] for i in range(8) for j in range(2)]
    low, high = _nibbles("u4", in_bytes[:8]), _nibbles("u4", in_bytes[8:])
    is_second = (column & CHUNK) != 0
    own, other = select(is_second, high, low), from_lane(select(is_second, low, high), 1)
    picks = select(is_second, 0x1504, 0x5140), select(is_second, 0x3726, 0x7362)
    text = "prmt.b32 $0, $1, $2, $3;"
    return [ptx(text, own, other, pick, returns=[Int32], pure=True)[0] for pick in picks]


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
