"""The short way to the operators for plain layers under `torch.compile`.

The compiler puts a guard on every global, default and attribute that it reads, and checks them all
before each call of the compiled model. The usual way reads hundreds, which takes a decoding step
about as long as our kernels save it. So these functions read next to nothing, and leave all checks
to the operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import bwkernels.pytorch.epilogue.calls  # noqa: F401  It defines both operators.
from bwkernels.pytorch.epilogue.product import Product
from bwkernels.pytorch.options import Maybe, Options, addends_of
from bwkernels.torch_private import constant_while_compiling

Layer = tuple[Tensor, Maybe]  # The `b` and the bias of a product.

_GEMM, _FUSED_GEMM = torch.ops.bwkernels.gemm.default, torch.ops.bwkernels.fused_gemm.default


def product(x: Tensor, b: Tensor, bias: Maybe) -> Tensor:
    return _GEMM(x, b, bias)


def mlp(x: Tensor, ups: Sequence[Layer], down: Layer, activation: str) -> Tensor:
    """An MLP that needs no gradients. `ups` is one layer, or the gate's and the up part's."""
    given = x, *ups[0], *ups[-1]
    places, rest = _packed(activation, len(ups) == 2, ups[0][1] is not None)
    return _GEMM(_FUSED_GEMM([given[place] for place in places], *rest), *down)


@constant_while_compiling
def _packed(activation: str, is_pair: bool, has_bias: bool) -> tuple[Any, Any]:
    """The first operator's arguments, with each tensor's place in `given` standing in for it."""
    present = True, True, has_bias, is_pair, is_pair and has_bias
    places: list[Any] = [place if is_there else None for place, is_there in enumerate(present)]
    x, gate, bias, up, up_bias = places
    options = Options(1, 1, activation)
    tensors, *rest = Product(x, gate, addends_of(bias=bias), options, (), False, up, up_bias).pack()
    return tuple(tensors), tuple(rest)
