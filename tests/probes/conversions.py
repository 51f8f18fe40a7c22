"""Rounding at ties, at the ends of each range, and of NaNs, infinities and subnormals."""

import numpy as np

from tests.probes.probe import Code, Probe, noise
from tests.probes.snippets import lines, report

_THREADS = 256
_SPECIAL = [0, 1, 0x7FFFFF, 0x800000, 0x8000, 0x18000, 0x7F7FFFFF, 0x7F7F8000, 0x7F7FF000]
_SPECIAL += [0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF]
# Halfway cases of bf16, f16 and tf32, e4m3, e5m2 and integers; then each format's limits.
_TIES = [1 + odd * 2.0**-bits for bits in (8, 11, 4, 3) for odd in (1, 3)] + [0.5, 1.5, 2.5]
_TIES += [65504, 65520, 448, 464, 57344, 61440, 127.5, 2.0**31]
_TIES += [odd * 2.0**exponent for exponent in (-25, -17, -10) for odd in (1, 3)]


def _floats():
    ties = np.array(_TIES, np.float32).view(np.uint32)
    positive = np.concatenate([np.array(_SPECIAL, np.uint32), ties - 1, ties, ties + 1])
    chosen = np.concatenate([positive, positive | 0x80000000])
    moderate = noise("floats", _THREADS - len(chosen), np.uint32) & 0x83FFFFFF | 0x3C000000
    return np.concatenate([chosen, moderate])


def _probe(name, instructions, words):
    """Thread t has word t in r0, and the word at the other end in r1. `#` names a result."""
    load = f"""
    mad.wide.u32 d0, tid, 4, src; ld.global.b32 r0, [d0];
    sub.u32 r1, {_THREADS - 1}, tid; mad.wide.u32 d0, r1, 4, src; ld.global.b32 r1, [d0];
    mov.b32 {{h1, h2}}, r0;
    """
    work = lines(text.replace("#", f"v{i}") + ";" for i, text in enumerate(instructions))
    code = Code(load + work + report(len(instructions), _THREADS), threads=_THREADS)
    return Probe(name, code, words.astype(np.uint32).tobytes(), 4 * _THREADS * len(instructions))


def _narrow(instruction):
    return f"{instruction}; cvt.u32.u16 #, h0"


def probes():
    floats, codes = _floats(), np.arange(_THREADS) * 0x101 ^ 0x5500
    for half in ("bf16", "f16"):
        forms = ("rn", "rz", "rn.relu", "rn.satfinite")
        pairs = [f"cvt.{form}.{half}x2.f32 #, r0, r1" for form in forms]
        yield _probe(f"cvt_to_{half}", [*pairs, _narrow(f"cvt.rn.{half}.f32 h0, r0")], floats)
    forms = [f"{relu}.{fp8}x2" for fp8 in ("e4m3", "e5m2") for relu in ("", ".relu")]
    yield _probe(
        "cvt_to_fp8", [_narrow(f"cvt.rn.satfinite{form}.f32 h0, r0, r1") for form in forms], floats
    )
    yield _probe("cvt_from_fp8", [f"cvt.rn.f16x2.{fp8}x2 #, h1" for fp8 in ("e4m3", "e5m2")], codes)
    yield _probe("cvt_from_16_bits", ["cvt.f32.f16 #, h2", "cvt.f32.bf16 #, h2"], floats)
    yield _probe("cvt_to_tf32", [f"cvt.{mode}.tf32.f32 #, r0" for mode in ("rna", "rn")], floats)
    integers = ["cvt.rni.s32.f32 #, r0", "cvt.rzi.u32.f32 #, r0", "cvt.rni.sat.s8.f32 #, r0"]
    yield _probe("cvt_integers", [*integers, "cvt.rn.f32.s32 #, r0"], floats)
    arithmetic = [f"{name}.f32 #, r0, r1" for name in ("add.rn", "mul.rn", "max", "max.NaN")]
    relu = ["max.f32 #, r0, 0f00000000", "max.NaN.f32 #, r0, 0f00000000"]
    yield _probe("float_arithmetic", [*arithmetic, *relu, "fma.rn.f32 #, r0, r1, r0"], floats)
