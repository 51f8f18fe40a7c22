"""The common activations, as the shortest formulas that we know for them. Plain Python.

They use the GPU's exp2 and reciprocal, so about six digits are right.
"""

import math
from collections.abc import Callable
from functools import partial

from bwkernels.gemm.spec.elementary import LOG2_E
from bwkernels.gemm.spec.steps import Step, fma, maximum, polynomial, quick_exp2, quick_reciprocal

__all__ = ["FMA", "FORMULAS", "PRODUCT", "SUM", "Step", "sigmoid"]

# For a >= 0, the normal distribution's tail beyond a is 2 to the power of this polynomial in a,
# within 4e-8. It is a minimax fit on [0, 7], weighted by the tail, and it goes on falling after 7.
_LOG2_TAIL = (
    *(-1.0, -1.15110588, -0.459200144, -0.052528657, 0.00712274062),
    *(-1.92433334e-4, -1.58768235e-4, 3.26182926e-5, -2.18309242e-6),
)

FMA, PRODUCT, SUM = (partial(Step, f"{name}.rn") for name in ("fma", "mul", "add"))


def sigmoid(x: Step) -> Step:
    return _logistic(x * -LOG2_E)


def _gelu_tanh(x: Step) -> Step:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, and tanh.approx has only three digits.
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x * _logistic(x * fma(x * x, 0.044715 * scale, scale))


def _gelu(x: Step) -> Step:
    # One exp2 and no reciprocal: those two run at an eighth of the rate of an fma.
    is_positive = Step("mul.rn.sat", x, math.inf)  # 1 or 0.
    return x * abs(is_positive - quick_exp2(polynomial(abs(x), _LOG2_TAIL)))


def _logistic(exponent: Step) -> Step:
    return quick_reciprocal(quick_exp2(exponent) + 1)


FORMULAS: dict[str, Callable[[Step], Step]] = {
    "relu": lambda x: maximum(x, 0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
}
