"""Activations on one float32, from the GPU's exp2 and reciprocal: about six digits are right."""

import math
import struct
from collections.abc import Callable

from cutlass import Float32

from bwkernels.dsl import ptx

_LOG2_E = math.log2(math.e)
# erfc(z) = t (a1 + t (a2 + ...)) exp(-z²) within 1.5e-7, where t = 1 / (1 + p z).
# Abramowitz and Stegun, Handbook of Mathematical Functions, 7.1.26.
_ERFC_P = 0.3275911
_ERFC_A = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _literal(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex().upper()


def _float(instruction: str) -> Callable[..., Float32]:
    def emit(*operands: Float32 | float) -> Float32:
        # Constants go into the text: as operands they make a wide tile slow to trace.
        variables = [operand for operand in operands if not isinstance(operand, float)]
        names = (f"${i + 1}" for i in range(len(variables)))
        sources = [_literal(x) if isinstance(x, float) else next(names) for x in operands]
        text = f"{instruction}.f32 $0, {', '.join(sources)};"
        return ptx(text, *variables, returns=[Float32], pure=True)[0]

    return emit


# An explicit rounding mode keeps the assembler from fusing differently in different kernels.
fma, multiply = _float("fma.rn"), _float("mul.rn")
_add, _abs, _max = _float("add.rn"), _float("abs"), _float("max.NaN")
_exp2, _reciprocal = _float("ex2.approx.ftz"), _float("rcp.approx.ftz")
_pick_by_sign = _float("slct.f32")


def relu(x: Float32) -> Float32:
    return _max(x, 0.0)


def silu(x: Float32) -> Float32:
    return _gated(x, multiply(x, -_LOG2_E))


def gelu_tanh(x: Float32) -> Float32:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, and tanh.approx has only three digits.
    scale = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _gated(x, multiply(x, fma(multiply(x, x), 0.044715 * scale, scale)))


def gelu(x: Float32) -> Float32:
    t = _reciprocal(fma(_abs(x), _ERFC_P / math.sqrt(2), 1.0))
    series: Float32 | float = _ERFC_A[-1] / 2
    for coefficient in reversed(_ERFC_A[:-1]):
        series = fma(series, t, coefficient / 2)
    tail = multiply(multiply(series, t), _exp2(multiply(multiply(x, -_LOG2_E / 2), x)))
    return multiply(x, _pick_by_sign(fma(tail, -1.0, 1.0), tail, x))


def _gated(x: Float32, exponent: Float32) -> Float32:
    return multiply(x, _reciprocal(_add(_exp2(exponent), 1.0)))


ACTIVATIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}
