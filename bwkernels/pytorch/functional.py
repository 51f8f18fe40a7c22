"""`gemm`, `linear` and `explain`."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bwkernels.gemm import api
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.describe.operands import Operand
from bwkernels.gemm.spec.program import Program
from bwkernels.pytorch import autocast, layer, quantized, routing, shortcut
from bwkernels.pytorch.epilogue import calls, quantizing
from bwkernels.pytorch.epilogue.gated import Activation
from bwkernels.pytorch.epilogue.product import (
    Bias,
    Product,
    Weight,
    check_weight,
    is_custom,
    transposed,
)
from bwkernels.pytorch.options import Addends, Maybe, Options, addends_of
from bwkernels.pytorch.watchers import has_only_a_default_device, is_unwatched, needs_grad
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.torch_private import (
    is_any_autocast_enabled,
    is_function_mode_enabled,
    without_function_modes,
)

_ONE = 1.0  # By its identity, a default is told apart with no look at its type or value.
_NO_EXTRAS = ()
_IN_LINEAR = "(in linear, a is x and b is weight.t())"


@overload
def gemm(
    a: Operand,
    b: Weight,
    *,
    use_2cta: bool | None = ...,
    bias: Bias = ...,
    c: Tensor | None = ...,
    alpha: float = ...,
    beta: float = ...,
    activation: Activation = ...,
    extras: Sequence[Tensor | float] = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    batch_invariant: bool = ...,
    max_sms: int | None = ...,
    config: GemmConfig | None = ...,
    out_format: None = ...,
) -> Tensor: ...
@overload
def gemm(a: Operand, b: Weight, *, out_format: str, **others: Any) -> QuantizedTensor: ...
def gemm(  # type: ignore[misc]
    a: Operand,
    b: Weight,
    *,
    use_2cta: bool | None = None,
    bias: Bias = None,
    c: Tensor | None = None,
    alpha: float = _ONE,
    beta: float = _ONE,
    activation: Activation = None,
    extras: Sequence[Tensor | float] = _NO_EXTRAS,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    config: GemmConfig | None = None,
    out_format: str | None = None,
) -> Operand:
    """`activation(alpha * (a @ b) + beta * c + bias, *extras)`, in float32 and rounded once.

    It works with autograd, autocast, `torch.compile`, `torch.export` and CUDA graphs. The same
    call on the same device always gives the same bits.

    Args:
        a: `(..., M, K)`, with any strides: bfloat16, float16, fp8, int8, uint8, float32 where
            PyTorch allows TF32, or a `QuantizedTensor`. Vectors and batch dimensions are treated
            as by `torch.matmul`.
        b: `(..., K, N)`, of a type that goes with `a`'s. Pass `w.t()` for an `(N, K)` weight.
            With a gated activation it is `(..., K, 2N)`, or a pair: the gate's, then the up part's.
        use_2cta: Whether a pair of CTAs works on each tile: by 2-SM MMA on Blackwell, and by TMA
            multicast on Hopper. By default the library chooses.
        bias: `(N,)`. With a gated activation it is `(2N,)`, or a pair.
        c: Broadcasts to the result. With `beta == 0` it is not read, so its NaNs do not spread.
        alpha: Scales the product.
        beta: Scales `c`.
        activation: "relu", "relu2" (its square), "gelu", "gelu_tanh", "silu", or a function made
            of pointwise torch operators. "swiglu", "geglu", "geglu_tanh", "reglu" and a `Gated`
            halve the result's width. docs/epilogues.md has the rules.
        extras: The function's further arguments: numbers, or tensors that broadcast to the result.
        out: Receives the result. It may be `c` itself, and must overlap no other input. As in
            PyTorch, a call with `out` is neither differentiated nor autocast.
        out_dtype: bfloat16, float16, float32, float8_e4m3fn, float8_e5m2 or, for plain integers,
            int32. By default that of `out`, or else int32 if possible, that of an operand of 16
            bits or more, or bfloat16. An fp8 result saturates, and has no gradient.
        batch_invariant: Give each row the same bits whatever M is and the other rows hold.
        max_sms: Leave the other SMs free.
        config: Choices to make in place of the library. `explain` shows what it would choose.
        out_format: "fp8_group" gives `quantize(result, "fp8_group")`, a `QuantizedTensor`, without
            storing the result first. No gradient flows through it.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device, value or configuration is wrong, or the function uses an
            operator that cannot run in the epilogue.
        RuntimeError: The GPU is not supported, a kernel can be neither found nor compiled, or
            `out` is given where a gradient is wanted.
    """
    is_own = (activation is not None or extras is not _NO_EXTRAS) and is_custom(activation, extras)
    if is_own or out_format is not None:
        options = Options(alpha, beta, None, out_dtype, use_2cta, batch_invariant, max_sms, config)
        return _fused(Product.of(a, b, (bias, c), activation, extras, options), out_format, out)
    if TYPE_CHECKING:  # The checks refuse a pair here.
        assert isinstance(activation, str | None) and not isinstance(b, Sequence)
        assert not isinstance(bias, Sequence)
    way: Hashable = None
    if not is_dynamo_compiling():
        way = "gemm"
        is_plain = use_2cta is activation is out_dtype is max_sms is config is None  # type: ignore[comparison-overlap]
        if not (is_plain and batch_invariant is False):
            limits = use_2cta, batch_invariant, max_sms, config
            way = shortcut.way_of("gemm", activation, out_dtype, *limits)
        if not (c is None and alpha is beta is _ONE):
            way = shortcut.way_of_scaled(way, c, out, alpha, beta)
        if (result := shortcut.repeat(a, b, out, bias, way, c, (alpha, beta))) is not None:
            return result
    addends, limits = (bias, c), (use_2cta, batch_invariant, max_sms, config)
    options = Options(alpha, beta, activation, out_dtype, *limits)
    if has_only_a_default_device(a, b, *addends, out):
        with without_function_modes():
            return _multiply(a, b, addends, out, options)
    return _multiply(a, b, addends, out, options, way)


def _fused(product: Product, out_format: str | None, out: Maybe = None) -> Operand:
    if out_format is None:
        return calls.multiply(product, out)
    return quantizing.multiply(product, out_format, out)


def _multiply(
    a: Operand, b: Operand, addends: Addends, out: Maybe, options: Options, way: Hashable = None
) -> Tensor:
    """The usual way. If the call goes straight to the kernel, it is remembered under `way`."""
    if isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        return quantized.multiply(a, b, addends, out, options)
    if out is not None:
        result = routing.multiply_into(out, a, b, addends, options)
    elif is_any_autocast_enabled():
        return routing.multiply(*autocast.cast(a, b, addends, options.out_dtype), options)
    else:
        result = routing.multiply(a, b, addends, options)
    if way is not None and is_unwatched(a, b, *addends, out) and not needs_grad(a, b, *addends):
        shortcut.remember(options.request(a, b, addends, out), way)
    return result


@overload
def linear(
    x: Operand,
    weight: Weight,
    bias: Bias = ...,
    *,
    activation: Activation = ...,
    extras: Sequence[Tensor | float] = ...,
    out_dtype: torch.dtype | None = ...,
    use_2cta: bool | None = ...,
    batch_invariant: bool = ...,
    max_sms: int | None = ...,
    out_format: None = ...,
) -> Tensor: ...
@overload
def linear(
    x: Operand, weight: Weight, bias: Bias = ..., *, out_format: str, **others: Any
) -> QuantizedTensor: ...
def linear(  # type: ignore[misc]
    x: Operand,
    weight: Weight,
    bias: Bias = None,
    *,
    activation: Activation = None,
    extras: Sequence[Tensor | float] = _NO_EXTRAS,
    out_dtype: torch.dtype | None = None,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    out_format: str | None = None,
) -> Operand:
    """`F.linear` with a fused activation, for `x` of `(..., K)` and a `weight` of `(N, K)`.

    It is `gemm(x, weight.t(), bias=bias, ...)`, which describes the other arguments. With a gated
    activation, `weight` is `(2N, K)` with the gate's rows first, or a pair of `(N, K)` tensors.
    """
    is_own = (activation is not None or extras is not _NO_EXTRAS) and is_custom(activation, extras)
    if is_own or out_format is not None:
        options = Options(1, 1, None, out_dtype, use_2cta, batch_invariant, max_sms)
        return _custom_linear(x, weight, bias, activation, extras, options, out_format)
    if TYPE_CHECKING:  # The checks refuse a pair here.
        assert isinstance(activation, str | None) and not isinstance(weight, Sequence)
        assert not isinstance(bias, Sequence)
    way: Hashable = "linear"
    if not is_dynamo_compiling():
        is_plain = activation is out_dtype is use_2cta is max_sms is None  # type: ignore[comparison-overlap]
        if not (is_plain and batch_invariant is False):
            way = shortcut.way_of(
                "linear", activation, out_dtype, use_2cta, batch_invariant, max_sms
            )
        # The weight is cast before it is transposed, since autocast keeps the casts of leaves only.
        if is_any_autocast_enabled():
            x, weight, bias = autocast.cast_layer(x, weight, bias, out_dtype)
        if is_function_mode_enabled() and has_only_a_default_device(x, weight, bias):
            with without_function_modes():
                result = shortcut.repeat(x, weight, None, bias, way)
        else:
            result = shortcut.repeat(x, weight, None, bias, way)
        if result is not None:
            return result
    # Integers are the schema's own defaults, which a compiled graph then need not pass.
    options = Options(1, 1, activation, out_dtype, use_2cta, batch_invariant, max_sms)
    if has_only_a_default_device(x, weight, bias):
        with without_function_modes():
            return _linear(x, weight, bias, options, way)
    return _linear(x, weight, bias, options, way)


def _linear(x: Operand, weight: Operand, bias: Maybe, options: Options, way: Hashable) -> Tensor:
    check_weight("weight", weight)
    try:
        is_plain = isinstance(weight, Tensor) and not is_dynamo_compiling()
        if is_plain and (result := layer.first_call(x, weight, bias, options, way)) is not None:
            return result
        return _multiply(x, weight.t(), addends_of(bias=bias), None, options)
    except (TypeError, ValueError) as error:
        error.args = (f"{error} {_IN_LINEAR}",)
        raise


def _custom_linear(
    x: Operand,
    weight: Weight,
    bias: Any,
    activation: Activation,
    extras: Any,
    options: Options,
    out_format: str | None,
) -> Operand:
    b = transposed("weight", weight, x)
    product = Product.of(x, b, addends_of(bias=bias), activation, extras, options)
    try:
        return _fused(product, out_format)
    except (TypeError, ValueError) as error:
        error.args = (f"{error} {_IN_LINEAR}",)
        raise


def explain(
    a: Operand, b: Any, arch: str | None = None, *, sm_count: int | None = None, **arguments: Any
) -> api.Plan:
    """What `gemm(a, b, **arguments)` would do, without doing it. Meta tensors will do.

    The device is the one that the call would run on. If there is none, or `arch` or `sm_count`
    differ from its own, it is the flagship of `arch` (by default "sm_100a") with `sm_count` SMs.
    """
    activation, extras = arguments.get("activation"), arguments.get("extras", ())
    if not isinstance(activation, Program) and is_custom(activation, extras):
        addends = addends_of(bias=arguments.get("bias"))
        request = Product.of(a, b, addends, activation, extras, Options()).request()
        b, names = request.b, ("activation", "extras", "interleaved", "b_up", "bias", "bias_up")
        arguments |= {name: getattr(request, name) for name in names}
    return api.explain(a, b, arch, sm_count=sm_count, **arguments)
