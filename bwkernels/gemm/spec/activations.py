"""The common activations, as the shortest formulas that we know for them. Plain Python.

They use the GPU's exp2 and reciprocal, so about six digits are right.
"""

import math
from collections.abc import Callable
from functools import partial

from bwkernels.gemm.spec.elementary import LOG2_E
from bwkernels.gemm.spec.steps import Step, fma, maximum, polynomial, quick_exp2, quick_reciprocal

__all__ = [
    "FMA",
    "FORMULAS",
    "PRODUCT",
    "SUM",
    "TANH_CUBIC",
    "TANH_LINEAR",
    "Step",
    "normal_cdf",
    "normal_pdf",
    "sigmoid",
    "tanh_cdf",
]

# GELU's tanh form has the factor (1 + tanh(u)) / 2. That is the sigmoid of 2u, which we use since
# tanh.approx has only three digits. These are the coefficients of x and x³ in 2u.
TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715 * TANH_LINEAR

# For a >= 0, the normal distribution's tail beyond a is 2 to the power of this polynomial in a,
# within 4e-8. It is a minimax fit on [0, 7], weighted by the tail, and it goes on falling after 7.
_LOG2_TAIL = (
    *(-1.0, -1.15110588, -0.459200144, -0.052528657, 0.00712274062),
    *(-1.92433334e-4, -1.58768235e-4, 3.26182926e-5, -2.18309242e-6),
)

FMA, PRODUCT, SUM = (partial(Step, f"{name}.rn") for name in ("fma", "mul", "add"))


def sigmoid(x: Step) -> Step:
    return _logistic(x * -LOG2_E)


def normal_cdf(x: Step) -> Step:
    """The factor by which GELU multiplies x. Only its absolute error is small."""
    # One exp2 and no reciprocal: those two run at an eighth of the rate of an fma.
    is_positive = Step("mul.rn.sat", x, math.inf)  # 1 or 0.
    return abs(is_positive - quick_exp2(polynomial(abs(x), _LOG2_TAIL)))


def normal_pdf(x: Step) -> Step:
    return quick_exp2(fma(x * x, -LOG2_E / 2, -math.log2(2 * math.pi) / 2))


def tanh_cdf(x: Step) -> Step:
    """The same factor in GELU's tanh form."""
    return _logistic(x * fma(x * x, -LOG2_E * TANH_CUBIC, -LOG2_E * TANH_LINEAR))


def _logistic(exponent: Step) -> Step:
    return quick_reciprocal(quick_exp2(exponent) + 1)


FORMULAS: dict[str, Callable[[Step], Step]] = {
    "relu": lambda x: maximum(x, 0),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * tanh_cdf(x),
    "silu": lambda x: x * sigmoid(x),
}
