"""`Linear`, the class of a converted `nn.Linear`, and `replace_linears`."""

from typing import TypeVar

import torch
import torch.fx
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]

from bwkernels.pytorch.compiled import product
from bwkernels.pytorch.conversion.kind import Limits
from bwkernels.pytorch.conversion.layer import SETTINGS, Layer, nested_like, rows_of
from bwkernels.pytorch.conversion.layer_kind import LayerKind
from bwkernels.pytorch.conversion.walk import convert_modules
from bwkernels.pytorch.functional import linear
from bwkernels.pytorch.watchers import has_only_a_default_device
from bwkernels.torch_private import is_function_mode_enabled, without_function_modes

Model = TypeVar("Model", bound=nn.Module)

torch.fx.wrap("linear")  # `symbolic_trace` records the call, as it would that of an `nn.Linear`.


class Linear(Layer, nn.Linear):
    """An `nn.Linear` that calls `bwkernels.linear`."""

    __constants__ = nn.Linear.__constants__ + SETTINGS
    stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():  # noqa: SIM102  TorchScript then skips the inner `if`.
            if self.is_plain or self.is_plain_for(input):
                return _plain_forward(input, self.weight, self.bias)
        return self.general_forward(input, self.weight, self.bias)

    def weight_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _get_name(self) -> str:
        return f"bwkernels.{type(self).__name__}"


def _plain_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_dynamo_compiling() and isinstance(x, Tensor) and not x.is_nested:
        return product(x, weight.t(), bias)
    if is_function_mode_enabled() and has_only_a_default_device(x, weight, bias):
        with without_function_modes():
            return _plain_forward(x, weight, bias)
    if x.is_nested is True:  # In `symbolic_trace`, no attribute is ever `True`.
        return nested_like(x, linear(rows_of(x), weight, bias))
    return linear(x, weight, bias)


def replace_linears(
    model: Model,
    *,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Model:
    """Make every `nn.Linear` in `model` call `bwkernels.linear`, in place, and return `model`.

    This is `convert` for plain linear layers only, without the report. The modules stay the same
    objects and only change class, so parameters, tied weights, hooks, optimizers and checkpoints
    are untouched. Subclasses of `nn.Linear` are left as they are, and so is any layer that
    `convert` would leave. The options are passed to each product, as for `gemm`.
    """
    limits = Limits(use_2cta, batch_invariant, max_sms)
    convert_modules(model, [LayerKind(Linear, takes_subclasses=False)], limits)
    return model
