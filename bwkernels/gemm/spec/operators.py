"""The operators that a `Program` is made of, each with its formula. Plain Python.

Each means what the PyTorch operator of its name means on float32. All values are floats: a
comparison gives 1 or 0, and a condition holds unless it is 0.
"""

import operator
from collections.abc import Callable
from functools import partial

from bwkernels.gemm.spec import activations, elementary, steps, trigonometry
from bwkernels.gemm.spec.steps import Step, compare, select, with_sign_of


def _as_number(predicate: Step) -> Step:
    return select(predicate, 1, 0)


def _holds(x: Step) -> Step:
    """`x` as a predicate. A comparison gives its own back, so that its number is never made."""
    if x.opcode == "selp":
        chosen, otherwise, predicate = (each for each in x.operands if isinstance(each, Step))
        if (chosen.value, otherwise.value) == (1, 0):
            return predicate
    return compare("neu", x, 0)


def _comparison(relation: str, a: Step, b: Step) -> Step:
    return _as_number(compare(relation, a, b))


def _logical(opcode: str, *operands: Step) -> Step:
    return _as_number(Step(f"{opcode}.pred", *map(_holds, operands)))


def _nearest(type_name: str, x: Step) -> Step:
    return Step(f"cvt.f32.{type_name}", Step(f"cvt.rn.{type_name}.f32", x))


_ELEMENTARY = """reciprocal sqrt rsqrt exp exp2 expm1 log log1p hypot fmod
    sinh cosh tanh asinh acosh atanh erf erfc"""
_TRIGONOMETRIC = "sin cos tan asin acos atan atan2"
_ROUNDINGS = {"round": "rn", "trunc": "rz", "floor": "rm", "ceil": "rp"}

OPERATORS: dict[str, Callable[..., Step]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "fma": steps.fma,  # Not PyTorch's: a * b + c, rounded once.
    "div": elementary.divide,
    "pow": elementary.power,
    "maximum": steps.maximum,
    "minimum": steps.minimum,
    "fmax": partial(Step, "max"),
    "fmin": partial(Step, "min"),
    "copysign": lambda magnitude, sign: with_sign_of(sign, magnitude),
    **{name: partial(elementary.to_integer, mode) for name, mode in _ROUNDINGS.items()},
    # Not PyTorch's: the nearest value of a narrower type.
    "nearest_bfloat16": partial(_nearest, "bf16"),
    "nearest_float16": partial(_nearest, "f16"),
    **{name: partial(_comparison, name) for name in ("lt", "le", "gt", "ge", "eq")},
    "ne": partial(_comparison, "neu"),
    **{f"logical_{name}": partial(_logical, name) for name in ("and", "or", "xor", "not")},
    "where": lambda condition, a, b: select(_holds(condition), a, b),
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
    "log2": partial(elementary.log, base=2),
    "log10": partial(elementary.log, base=10),
    **{name: getattr(trigonometry, name) for name in _TRIGONOMETRIC.split()},
    "sigmoid": activations.sigmoid,
    # Not PyTorch's: the parts of a GELU, which its gradient shares with it.
    **{name: getattr(activations, name) for name in ("normal_cdf", "normal_pdf", "tanh_cdf")},
    **activations.FORMULAS,
}
