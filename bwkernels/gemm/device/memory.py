"""Loads and stores of bfloat16, float16 or float32 values, which are float32 in registers."""

from typing import Any

import torch
from cutlass import Float32, Int16, Int32, Int64

from bwkernels.dsl import ptx, select
from bwkernels.gemm.device.types import PTX_TYPES, registers

VECTOR_BYTES = 16
# L2 cache policies, as `createpolicy.fractional` encodes them.
EVICT_NORMAL, _EVICT_FIRST, _EVICT_LAST = 0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000


def cache_policy(*, evict_first: Any, evict_last: Any = None) -> Int64:
    """The operand of a load's cache hint. What will not be read again should leave L2 first."""
    policy = select(evict_first, _EVICT_FIRST, EVICT_NORMAL, Int64)
    return policy if evict_last is None else select(evict_last, _EVICT_LAST, policy, Int64)


def load_floats(address: Int32 | Int64, count: int, space: str = "global") -> list[Float32]:
    """One, two or four float32 values."""
    if count == 1:
        return ptx(f"ld.{space}.f32 $0, [$1];", address, returns=[Float32])
    text = f"ld.{space}.v{count}.f32 {registers(0, count)}, [${count}];"
    return ptx(text, address, returns=[Float32] * count)


def load_words(space: str, address: Int32 | Int64, size: int) -> list[Int32]:
    """Load 1, 2, 4, 8 or 16 bytes. Fewer than four become the low ones of a word."""
    count = max(1, size // 4)
    if count == 1:
        return ptx(f"ld.{space}.u{8 * size} $0, [$1];", address, returns=[Int32])
    text = f"ld.{space}.v{count}.b32 {registers(0, count)}, [${count}];"
    return ptx(text, address, returns=[Int32] * count)


def load_vector(address: Int64, when: Any = True, policy: Int64 | None = None) -> list[Int32]:
    """Start to load 16 bytes. Nothing waits for them until `widened` is called."""
    text, hint = f"ld.global.v4.b32 {registers(0, 4)}, [$4];", []
    if policy is not None:
        text, hint = f"ld.global.L2::cache_hint.v4.b32 {registers(0, 4)}, [$4], $5;", [policy]
    return ptx(text, address, *hint, updates=[Int32(0)] * 4, when=when)


def widened(dtype: torch.dtype, words: list[Int32]) -> list[Float32]:
    text, count = "mov.b32 $0, $1;", 4 // dtype.itemsize
    if dtype == torch.bfloat16:  # `cvt` takes two instructions for the upper half.
        text = "{ .reg .b32 a; and.b32 a, $2, 0xffff0000; shl.b32 $0, $2, 16; mov.b32 $1, a; }"
    elif count == 2:
        cvt = f"cvt.f32.{PTX_TYPES[dtype]}"
        text = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {cvt} $0, a; {cvt} $1, b; }}"
    return [x for word in words for x in ptx(text, word, returns=[Float32] * count, pure=True)]


def packed(dtype: torch.dtype, values: list[Any]) -> list[Any]:
    """The words that hold the values, rounded to `dtype`."""
    if dtype.itemsize == 4:
        return values
    pack = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    pairs = zip(values[::2], values[1::2], strict=True)
    return [ptx(pack, *pair, returns=[Int32], pure=True)[0] for pair in pairs]


def store_vector(dtype: torch.dtype, address: Int64, values: list[Any], when: Any = True) -> None:
    ptx(f"st.global.v4.b32 [$0], {registers(1, 4)};", address, *packed(dtype, values), when=when)


def store_one(dtype: torch.dtype, address: Int64, value: Float32, when: Any) -> Float32:
    """Store a value, and return it as it was rounded."""
    if dtype.itemsize == 4:
        ptx("st.global.f32 [$0], $1;", address, value, when=when)
        return value
    (bits,) = ptx(f"cvt.rn.{PTX_TYPES[dtype]}.f32 $0, $1;", value, returns=[Int16], pure=True)
    ptx("st.global.b16 [$0], $1;", address, bits, when=when)
    return ptx(f"cvt.f32.{PTX_TYPES[dtype]} $0, $1;", bits, returns=[Float32], pure=True)[0]
