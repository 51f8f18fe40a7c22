"""The derivatives of `activation(alpha * (a @ b) + beta * c + bias)`.

Every product in them goes through `multiply`, which is differentiable in its turn.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.pytorch.options import Maybe, Options

Multiply = Callable[[Tensor, Tensor, Maybe, Maybe, Options], Tensor]
Inputs = tuple[Tensor, Tensor, Maybe, Maybe]  # a, b, bias, c


class _Form(NamedTuple):
    """What a gradient must look like. It is known even of a tensor that is not saved."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def describe(ctx: Any, inputs: Inputs, options: Options) -> None:
    ctx.options = options
    ctx.forms = [None if t is None else _Form(t.shape, t.stride(), t.dtype) for t in inputs]


def save(ctx: Any, inputs: Inputs, options: Options, result: Tensor) -> None:
    """Keep no more than the wanted gradients need: a frozen weight lets its input go."""
    a, b, bias, c = inputs
    describe(ctx, inputs, options)
    if options.activation in (None, "relu"):
        wants_a, wants_b = ctx.needs_input_grad[:2]
        signs = result if options.activation else None
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, None, None, signs)
    else:
        ctx.save_for_backward(a, b, bias, c, None)


def backward(multiply: Multiply, ctx: Any, grad: Tensor) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    a, b, bias, c, result = ctx.saved_tensors
    a_form, b_form, bias_form, c_form = ctx.forms
    wants_a, wants_b, wants_bias, wants_c = (*ctx.needs_input_grad, False, False)[:4]
    refuse_bytes((wants_a, wants_b), a_form.dtype, b_form.dtype)
    options = ctx.options
    grad = _through_activation(multiply, grad, (a, b, bias, c), options, result)
    grad_a = grad_b = grad_bias = grad_c = None
    if wants_c:
        grad_c = _summed(grad, c_form, options.beta)
    if len(b_form.shape) == 1:
        grad, b = grad.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
    if len(a_form.shape) == 1:
        grad, a = grad.unsqueeze(-2), None if a is None else a.unsqueeze(-2)
    if wants_bias:
        grad_bias = _summed(grad, bias_form)
    if grad.dtype != a_form.dtype and (wants_a or wants_b):
        grad = grad.to(a_form.dtype)
    batch, options = grad.shape[:-2], _inherited(options)
    if wants_a:
        grad_a = _summed_product(multiply, grad, b.mT, batch, a_form, options)
    if wants_b:
        grad_b = _summed_product(multiply, a.mT, grad, batch, b_form, options)
    return grad_a, grad_b, grad_bias, grad_c


def refuse_bytes(wanted: Sequence[bool], *dtypes: torch.dtype) -> None:
    """Without a scale of its own, a gradient in fp8 would be mostly zeros."""
    for name, is_wanted, dtype in zip("ab", wanted, dtypes, strict=False):
        if is_wanted and dtype.itemsize == 1:
            raise RuntimeError(
                f"gemm has no gradient for {name}, which is {dtype}: detach it, and compute its "
                "gradient from operands that are scaled for that product"
            )


def tangent(
    multiply: Multiply, inputs: Inputs, tangents: Sequence[Maybe], options: Options, result: Tensor
) -> Tensor:
    """Forward mode."""
    (a, b, _, _), (da, db, dbias, dc) = inputs, tangents
    wide = dataclasses.replace(options, activation=None, out_dtype=torch.float32)
    total = torch.zeros_like(result, dtype=torch.float32)
    for left, right in ((da, b), (a, db)):
        if left is not None and right is not None:
            total = total + multiply(left, right, None, None, wide)
    if dbias is not None:
        total = total + (dbias if b.dim() > 1 else dbias[0])
    if dc is not None and options.beta != 0:
        total = total + options.beta * dc.float()
    return _through_activation(multiply, total.to(result.dtype), inputs, options, result)


def _inherited(options: Options) -> Options:
    """A `config` is for one shape and layout, so the gradients' products do not inherit it."""
    limits = options.use_2cta, options.batch_invariant, options.max_sms
    return Options(options.alpha, 1.0, None, None, *limits)


def _through_activation(
    multiply: Multiply, grad: Tensor, inputs: Inputs, options: Options, result: Maybe
) -> Tensor:
    activation, aten = options.activation, torch.ops.aten
    if activation is None:
        return grad
    if activation == "relu":
        return aten.threshold_backward(grad, result, 0)
    # The fused kernel never stores the activation's input, so that is computed again.
    x = multiply(*inputs, dataclasses.replace(options, activation=None, out_dtype=grad.dtype))
    if activation != "silu":
        return aten.gelu_backward(grad, x, approximate="none" if activation == "gelu" else "tanh")
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)
    gate = torch.sigmoid(x.float())  # silu_backward has no derivative of its own.
    return (grad * gate * (1 + x * (1 - gate))).to(grad.dtype)


def _broadcast_dimensions(full: Sequence[int], shape: Sequence[int]) -> list[int]:
    missing = len(full) - len(shape)
    ones = [i for i, size in enumerate(shape, missing) if size != full[i]]
    return [*range(missing), *ones]


def _summed(grad: Tensor, form: _Form, scale: float = 1) -> Tensor:
    """The gradient of an addend."""
    if dimensions := _broadcast_dimensions(grad.shape, form.shape):
        dtype = form.dtype if scale == 1 and form.dtype == grad.dtype else torch.float32
        grad = grad.sum(dimensions, dtype=dtype).reshape(form.shape)
    if scale != 1:
        grad = grad.to(torch.promote_types(grad.dtype, form.dtype)) * scale
    return grad.to(form.dtype)


def _summed_product(
    multiply: Multiply,
    left: Tensor,
    right: Tensor,
    batch: Sequence[int],
    form: _Form,
    options: Options,
) -> Tensor:
    """The gradient of an operand, laid out like the operand so that autograd need not copy it."""
    if batch and (summed := _broadcast_dimensions(batch, form.shape[:-2])):
        # The sum over the batches that share the operand becomes part of the product's own sum:
        # one GEMM and one rounding, with no temporary for each batch.
        left = _merged_into(left, summed, len(batch) + 2, -1)
        right = _merged_into(right, summed, len(batch) + 2, -2)
    if len(form.shape) > 1 and form.strides[-2] == 1 and form.strides[-1] != 1:
        grad = multiply(right.mT, left.mT, None, None, options).mT
    else:
        grad = multiply(left, right, None, None, options)
    return grad if grad.dim() == len(form.shape) else grad.reshape(form.shape)


def _merged_into(factor: Tensor, summed: list[int], rank: int, k: int) -> Tensor:
    """Make some batch dimensions, in which `factor` is not broadcast, part of its dimension `k`."""
    if factor.dim() < rank:
        factor = factor[(None,) * (rank - factor.dim())]
    places = list(range(rank + k - len(summed), rank + k))
    if summed != places:
        factor = factor.movedim(summed, places)
    shape, end = factor.shape, rank + k + 1  # `flatten` cannot take `is_grads_batched`'s tensors.
    merged = math.prod(shape[places[0] : end])
    return factor.reshape(*shape[: places[0]], merged, *shape[end:])
