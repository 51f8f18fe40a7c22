"""An MLP's gradients, from its input and from what its activation received.

The product that gives the hidden values' gradient has the activation's derivative as its epilogue.
That launch also computes the hidden values again, for the gradient of `down`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bwkernels.gemm.describe import stacking
from bwkernels.pytorch.epilogue import trace
from bwkernels.pytorch.epilogue.product import trace_of
from bwkernels.pytorch.mlp.forward import Settings, Tensors
from bwkernels.pytorch.mlp.products import Products, products_for, replayed
from bwkernels.pytorch.options import Maybe


@functools.cache
def _epilogue(activation: str, with_hidden: bool) -> str:
    """The trace from the hidden values' gradient and the sums to the sums' gradients."""
    function = trace_of(activation)
    count = trace.parse(function)[0]
    derivative = trace.derivative(function, (True,) * count)

    def outputs(grad: Tensor, *sums: Tensor) -> list[Tensor]:
        return trace.run(derivative, *sums, grad) + trace.run(function, *sums) * with_hidden

    return trace.record(outputs, 1 + count)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def backward(
    tensors: Tensors, sums: Sequence[Tensor], settings: Settings, grad: Tensor, wanted: Tensors
) -> Tensors:
    """The gradient of each tensor for which `wanted` holds."""
    x, up, _, second_up, _, down, down_bias = tensors
    # A replay could not repeat a copy, so any that `_rows` has to make is made here.
    grad, x = grad.contiguous(), x if x.is_contiguous() else _rows(x)
    inputs = (grad, x, down, up, *sums) + (() if second_up is None else (second_up,))
    results = replayed(settings, wanted, inputs)
    if results is None:
        products = products_for(settings, wanted, inputs)
        results = _by_products(products, tensors._replace(x=x), sums, grad, wanted)
        products.finish(results)
    of_x, up, second_up, down, whole = results
    up_bias, second_bias = _of_biases(whole, tensors, settings, wanted)
    down_bias = _rows(grad).sum(0, dtype=down_bias.dtype) if wanted.down_bias else None
    return Tensors(of_x, up, up_bias, second_up, second_bias, down, down_bias)


def _by_products(
    products: Products, tensors: Tensors, sums: Sequence[Tensor], grad: Tensor, wanted: Tensors
) -> list[Any]:
    """The gradients of x and of the three weights, and that of the sums if a bias needs it."""
    shape, grad, x = (*grad.shape[:-1], tensors.x.shape[-1]), _rows(grad), _rows(tensors.x)
    count, epilogue = len(sums), _epilogue(products.settings.activation, wanted.down)
    stack = products.fused(grad, tensors.down, epilogue, [*map(_rows, sums)], count + wanted.down)
    parts = stack.unbind(1)
    # Gate and up are halves here, whatever they are in `up`.
    whole = parts[0] if count == 1 else stack.flatten(1)[:, : 2 * stack.shape[2]]
    down = _of_weight(products, grad, parts[-1], tensors.down) if wanted.down else None
    ups = _of_ups(products, whole, parts, x, tensors, wanted)
    of_x = _of_input(products, whole, parts, tensors) if wanted.x else None
    of_x = of_x if of_x is None or len(shape) == 2 else of_x.view(shape)
    return [of_x, *ups, down, whole if wanted.up_bias or wanted.second_bias else None]


def _of_weight(products: Products, grad: Tensor, x: Tensor, like: Tensor) -> Tensor:
    """A weight's gradient, laid out like the weight so that autograd need not copy it."""
    if like.stride(0) == 1 and like.stride(1) != 1:
        return products.multiply(x, grad, turned=True).t()
    return products.multiply(grad, x, turned=True)


def _of_ups(
    products: Products,
    whole: Tensor,
    parts: Sequence[Tensor],
    x: Tensor,
    tensors: Tensors,
    wanted: Tensors,
) -> Sequence[Maybe]:
    if not (wanted.up or wanted.second_up):
        return None, None
    up = tensors.up
    if products.settings.interleaved:
        result = products.empty(up)
        for first in range(2):
            products.multiply_into(result[first::2], parts[first].t(), x)
        return result, None
    if tensors.second_up is None:
        return _of_weight(products, whole, x, up), None
    if wanted.up and wanted.second_up and up.is_contiguous():
        return _of_weight(products, whole, x, up).chunk(2)  # One launch fills the GPU better.
    each = zip(parts, (up, tensors.second_up), (wanted.up, wanted.second_up), strict=False)
    return [_of_weight(products, part, x, like) if wants else None for part, like, wants in each]


def _of_biases(
    grad: Tensor, tensors: Tensors, settings: Settings, wanted: Tensors
) -> Sequence[Maybe]:
    if not (wanted.up_bias or wanted.second_bias):
        return None, None
    dtype = tensors.up_bias.dtype
    if tensors.second_bias is not None:
        gate, up = grad.sum(0, dtype=dtype).chunk(2)
        return gate, up.to(tensors.second_bias.dtype)
    if settings.interleaved:
        return torch.unflatten(grad, 1, (2, -1)).mT.sum(0, dtype=dtype).flatten(), None
    return grad.sum(0, dtype=dtype), None


def _of_input(
    products: Products, whole: Tensor, parts: Sequence[Tensor], tensors: Tensors
) -> Tensor:
    gate, up = tensors.up, tensors.second_up
    if products.settings.interleaved:
        gate, up = gate[0::2], gate[1::2]
    if up is None:
        return products.multiply(whole, gate)
    if stacking.joined_dim(gate) == 0 and stacking.obstacle((gate, up)) is None:
        return products.by_stack(whole, (gate, up))
    return products.multiply(parts[1], up, products.multiply(parts[0], gate))
