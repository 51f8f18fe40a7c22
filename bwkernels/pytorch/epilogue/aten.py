"""The ATen operators that an epilogue can run, and how each is written in a `Program`'s own.

Autograd supplies the derivatives. The backward operators that it uses are among those that PyTorch
itself defines in simpler terms, but for those of SiLU, GELU and the two shrinks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bwkernels.gemm.spec.activations import TANH_CUBIC, TANH_LINEAR
from bwkernels.gemm.spec.program import Term, call

Value = Term | float

# These read no element of their argument, so what they make is a constant.
CONSTANTS = frozenset(
    """scalar_tensor lift_fresh zeros ones full empty zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty fill zero _efficientzerotensor""".split()  # noqa: SIM905
)
DECOMPOSED = frozenset(
    """celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish
    softplus softshrink threshold frac sinc logit xlogy special_xlog1py special_entr logaddexp
    logaddexp2 heaviside deg2rad rad2deg nan_to_num addcmul addcdiv lerp
    elu_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward logit_backward mish_backward
    sigmoid_backward softplus_backward tanh_backward
    threshold_backward""".split()  # noqa: SIM905
)
_SAME_NAME = """neg abs pow maximum minimum fmax fmin copysign trunc floor ceil fmod hypot
    lt le gt ge eq ne logical_and logical_or logical_xor logical_not where sqrt rsqrt exp exp2 expm1
    log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc
    sigmoid relu silu"""


def _times(a: Value, b: Value) -> Value:
    return a if b == 1 else b if a == 1 else call("mul", a, b)


def _subtract(a: Value, b: Value, alpha: float = 1) -> Term:
    return call("sub", a, _times(b, alpha))


def _operand_of(operator: str, x: Any) -> Any:
    return x.operands[0] if isinstance(x, Term) and x.operator == operator else None


def _reciprocal(x: Value) -> Term:
    """PyTorch's definitions spell the sigmoid out. As one operator, a SiLU shares it."""
    negated = _operand_of("neg", _operand_of("exp", _operand_of("add", x)))
    if negated is not None and isinstance(x, Term) and x.operands[1] == 1:
        return call("sigmoid", negated)
    return call("reciprocal", x)


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


def _needs_a_borrow(rest: Term, divisor: Value) -> Term:
    """Whether a remainder with the dividend's sign has to be given the divisor's."""
    signs_differ = call("logical_xor", call("lt", rest, 0), call("lt", divisor, 0))
    return call("logical_and", call("ne", rest, 0), signs_differ)


def _remainder(a: Value, b: Value) -> Term:
    rest = call("fmod", a, b)
    return call("where", _needs_a_borrow(rest, b), rest + b, rest)


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Term:
    quotient = call("div", a, b)
    if rounding_mode != "floor":
        return quotient if rounding_mode is None else call("trunc", quotient)
    rest = call("fmod", a, b)  # As in Python, 1 // 0.1 is 9.
    whole = call("round", call("div", call("sub", a, rest), b)) - _needs_a_borrow(rest, b)
    return call("where", call("eq", b, 0), quotient, whole)


def _round(x: Value, decimals: int = 0) -> Term:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return call("round", call("div", x, scale)) * scale
    return call("div", call("round", _times(x, scale)), scale) if decimals else call("round", x)


def _gelu(x: Value, approximate: str = "none") -> Term:
    return call("gelu" if approximate == "none" else "gelu_tanh", x)


def _silu_backward(grad: Value, x: Value) -> Value:
    """In terms of the SiLU itself, which a gated layer's backward pass has in any case."""
    sigmoid = call("sigmoid", x)
    return _times(grad, call("fma", call("silu", x), call("sub", 1, sigmoid), sigmoid))


def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    """In terms of the GELU's own parts. PyTorch's definition takes three times the instructions."""
    if approximate == "none":
        return _times(grad, call("fma", x, call("normal_pdf", x), call("normal_cdf", x)))
    cdf = call("tanh_cdf", x)
    inner_slope = call("fma", call("mul", x, x), 3 * TANH_CUBIC, TANH_LINEAR)
    outer = call("gelu_tanh", x) * call("sub", 1, cdf)
    return _times(grad, call("fma", outer, inner_slope, cdf))


def _zero_within(value: Value, x: Value, bound: float) -> Term:
    return call("where", call("le", call("abs", x), bound), 0, value)


def _sign(x: Value) -> Term:
    return call("gt", x, 0) - call("lt", x, 0)


LOWERINGS: dict[str, Callable[..., Value]] = {
    **{name: partial(call, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), lambda x, **_: x),
    **{f"bitwise_{name}": partial(call, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "add": lambda a, b, alpha=1: call("add", a, _times(b, alpha)),
    "sub": _subtract,
    "rsub": lambda a, b, alpha=1: _subtract(b, a, alpha),
    "mul": _times,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "reciprocal": _reciprocal,
    "ldexp": lambda x, exponent: _times(x, call("exp2", exponent)),
    "round": _round,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "masked_fill": lambda x, mask, value: call("where", mask, value, x),
    "sign": _sign,
    "sgn": _sign,
    "signbit": lambda x: call("lt", call("copysign", 1, x), 0),
    "isnan": lambda x: call("ne", x, x),
    "isinf": lambda x: call("eq", call("abs", x), math.inf),
    "isposinf": lambda x: call("eq", x, math.inf),
    "isneginf": lambda x: call("eq", x, -math.inf),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "hardshrink_backward": _zero_within,
    "softshrink_backward": _zero_within,
}


def is_known(name: str) -> bool:
    return name in LOWERINGS or name in DECOMPOSED or name in CONSTANTS


def check(name: str) -> None:
    """Raise, with the reason, unless an epilogue can run the ATen operator of this name."""
    if is_known(name):
        return
    packets = [getattr(torch.ops.aten, each, None) for each in (name, f"{name}_")]
    tags = {tag for p in packets if p for each in p.overloads() for tag in getattr(p, each).tags}
    if torch.Tag.nondeterministic_seeded in tags:
        raise ValueError(f"{name} is random. Pass the random numbers or the mask in extras")
    if torch.Tag.data_dependent_output in tags:
        raise ValueError("it reads a value on the host, which only the kernel will have")
    if torch.Tag.pointwise in tags and name not in ("max", "min"):  # Those of two are taken apart.
        raise ValueError(f"the kernel has no formula for {name}")
    raise ValueError(f"{name} is not pointwise, and the epilogue sees one element at a time")
