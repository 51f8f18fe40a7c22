"""Tell whether a subclass of `nn.Linear` only spells the same product in its own way.

Falcon's layers, for one, compute `input @ self.weight.T + self.bias`.
"""

import inspect
from typing import Any

from torch import fx, nn

from bwkernels.pytorch.conversion import classes
from bwkernels.pytorch.conversion.bypass import names_in_forward
from bwkernels.pytorch.conversion.mlp_trace import name_of, traced

# A forward that reads anything else, such as a flag, may do something else on another day.
_NAMES = {"weight", "bias", "T", "mT", "t", "matmul", "linear", "F", "torch", "nn", "functional"}
_TURNED = ("getattr(weight, T)", "getattr(weight, mT)", "t(weight)")
_PRODUCTS = ("linear(input, weight)", *(f"matmul(input, {weight})" for weight in _TURNED))


def is_linear(module: nn.Module) -> bool:
    """Whether the forward of the module's class can give way to that of `nn.Linear`."""
    own = classes.own_class(module)
    if not isinstance(module, nn.Linear) or not names_in_forward(own) <= _NAMES:
        return False
    if not inspect.isfunction(own.forward) or own.forward.__closure__:
        return False
    bare = object.__new__(own)  # The module's own weight may be quantized, or parametrized.
    nn.Module.__init__(bare)
    bare.register_parameter("weight", nn.Parameter())
    bare.register_parameter("bias", None if module.bias is None else nn.Parameter())
    if (trace := traced(bare, training=True)) is None or trace.keeps_state:
        return False
    *_, output = trace.graph.nodes
    if module.bias is None:
        return _spelled(output.args[0]) in (*_PRODUCTS, "linear(input, weight, None)")
    sums = (f"add({product}, bias)" for product in _PRODUCTS)
    return _spelled(output.args[0]) in (*sums, "linear(input, weight, bias)")


def _spelled(value: Any) -> str:
    """The formula of a traced value. The argument keeps its name, which callers may use."""
    if not isinstance(value, fx.Node):
        return str(value)
    name = name_of(value)
    arguments = ", ".join(map(_spelled, (*value.args, *value.kwargs.items())))
    return f"{name}({arguments})" if arguments else name
