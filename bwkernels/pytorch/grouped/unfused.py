"""A grouped `Product` as plain products in float32, followed by PyTorch's pointwise operators.

This is for `torch.func`, forward mode, derivatives of a higher order, and a gate on columns that
the offsets cut.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bwkernels.pytorch.epilogue import unfused
from bwkernels.pytorch.epilogue.product import Product
from bwkernels.pytorch.options import addends_of

Multiply = Callable[[Product, Tensor], Tensor]


def multiply(plain: Multiply, product: Product, offs: Tensor) -> Tensor:
    """What `product.launch(offs)` gives. `options.out_dtype` must be filled in."""
    if product.options.activation is None:
        return plain(product, offs)
    sums = _sums(plain, product, offs)
    if sums[0].dim() == 3:  # The offsets cut K, so the result has no tail.
        return unfused.apply_function(product, sums)
    inside = _before_tail(product, offs)
    # The tail may hold NaN, and the function may make more. No gradient may pass through either.
    extras = [
        torch.where(inside, x, 0) if isinstance(x, Tensor) and x.is_floating_point() else x
        for x in product.extras
    ]
    result = unfused.apply_function(product._replace(extras=tuple(extras)), sums)
    return torch.where(inside if result.dim() == 2 else inside.unsqueeze(1), result, 0)


def _before_tail(product: Product, offs: Tensor) -> Tensor:
    """Whether each row of the result, or each column, is made from groups alone. It has 2 dims."""
    if product.a.dim() == 2:
        return membership(offs, product.a.shape[0]).any(0).unsqueeze(1)
    columns = membership(offs, product.b.shape[-1]).any(0).unsqueeze(0)
    if product.sums == 1 or product.b_up is not None:
        return columns
    return unfused.parts(product, columns)[1]  # An up column lies after its gate.


def membership(offs: Tensor, size: int) -> Tensor:
    """Whether each group holds each index of the cut dimension, as (G, size)."""
    ends = offs.cummax(0).values.unsqueeze(1)
    is_before_end = torch.arange(size, device=offs.device) < ends
    return is_before_end.diff(dim=0, prepend=torch.zeros_like(is_before_end[:1]))


def one_bias(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    """The gate's bias and the up part's, in the order of the product's columns."""
    return torch.stack([*parts], -1 if interleaved else -2).flatten(-2)


def _sums(plain: Multiply, product: Product, offs: Tensor) -> list[Tensor]:
    """What the function receives before its extras."""
    options = dataclasses.replace(
        product.options, activation=None, out_dtype=torch.float32, config=None
    )
    weights, bias = [product.b], product.addends[0]
    biases = [bias] if product.bias_up is None else [bias, product.bias_up]
    if product.b_up is not None:
        weights.append(product.b_up)
        if product.bias_up is None:
            biases = [None, None] if bias is None else [*unfused.parts(product, bias)]
    elif bias is not None and product.bias_up is not None:
        biases = [one_bias([bias, product.bias_up], product.interleaved)]
    sums = [
        plain(Product(product.a, weight, addends_of(bias=each), options), offs)
        for weight, each in zip(weights, biases, strict=True)
    ]
    return sums if len(sums) == product.sums else unfused.parts(product, sums[0])
