"""Moving a model's linear layers onto our kernels."""

from typing import TypeVar

import torch
import torch.fx
from torch import nn
from torch.nn.utils import parametrize

from bwkernels.pytorch.functional import linear

Model = TypeVar("Model", bound=nn.Module)

torch.fx.wrap("linear")  # `symbolic_trace` records the call, as it would that of an `nn.Linear`.


class Linear(nn.Linear):
    """An `nn.Linear` that calls `bwkernels.linear`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return f"bwkernels.{type(self).__name__}"


def replace_linears(model: Model) -> Model:
    """Make every `nn.Linear` in `model` call `bwkernels.linear`, in place, and return `model`.

    The modules stay the same objects and only change class, so parameters, tied weights, hooks,
    optimizers and checkpoints are untouched. Subclasses of `nn.Linear`, whose `forward` may do
    anything, are left as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        kind = type(module)
        if kind is nn.Linear:
            module.__class__ = Linear
        elif parametrize.is_parametrized(module) and kind.__bases__ == (nn.Linear,):
            # A parametrization lives in a class made for the module, on top of its own.
            module.__class__ = type(kind.__name__, (Linear,), dict(vars(kind)))
    return model
