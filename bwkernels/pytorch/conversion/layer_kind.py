"""The kind that converts layers of one product, whose converted classes derive from `Layer`."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from bwkernels.pytorch.conversion import bypass, classes, obstacles, quantized_weight, respelled
from bwkernels.pytorch.conversion.kind import Limits, Outcome, Site
from bwkernels.pytorch.conversion.layer import Layer, takes

_FLOAT32_AMONG_HALVES = (
    "it is float32 among 16-bit layers, as PEFT keeps its adapters: "
    "cast it to their dtype, or convert under autocast"
)
_FLOAT32 = (
    "it is float32, which PyTorch goes on running: its calls move to our kernels under autocast, "
    "with TF32 allowed, or once its weight is 16-bit"
)


@dataclass(frozen=True)
class LayerKind:
    """Turns modules of the class `ours.stock_class` into modules of the class `ours`."""

    ours: type[Layer]
    takes_subclasses: bool = True  # Those that compute anything else are never taken.

    def recognises(self, module: nn.Module) -> bool:
        return isinstance(module, self.ours.stock_class)

    def weights(self, module: nn.Module) -> dict[Hashable, int]:
        rows, columns = self.ours.weight_shape(cast(Layer, module))
        held = dict(module.named_parameters(recurse=False)) | quantized_weight.held_by(module)
        return {id(held.get("weight", module)): rows * columns}

    def matrices(self, module: nn.Module) -> dict[str, bool]:
        return {"weight": self.ours.is_transposed} if isinstance(module, self.ours) else {}

    def convert(self, module: nn.Module, site: Site, limits: Limits) -> Outcome:
        tensors = obstacles.tensors_of(module)
        reason = (
            self._in_class(module)
            or obstacles.in_parents(site)
            or obstacles.in_forward(module)
            or obstacles.in_tensors(tensors)
            or obstacles.in_device(module, site)
        )
        is_float32 = any(tensor.dtype == torch.float32 for tensor in tensors)
        device = obstacles.device_of(module) or torch.device("meta")
        is_quantized = bool(quantized_weight.held_by(module))
        is_taken_now = is_quantized or not is_float32 or takes(torch.float32, device)
        if reason is None and not is_taken_now and site.has_16_bit_layers:
            reason = _FLOAT32_AMONG_HALVES
        if reason is not None:
            self.restore(module)
            return Outcome(False, reason)

        if not isinstance(module, self.ours):
            classes.set_own_class(module, self._class_for(classes.own_class(module)))
        cast(Layer, module).configure(limits, is_float32)
        for parent, _ in site.parents:
            _leave_fast_path(parent)
        if not is_taken_now:
            return Outcome(False, _FLOAT32)
        return Outcome(True, self._spelled(limits) + _remark_on_parents(site))

    def restore(self, module: nn.Module) -> None:
        if isinstance(module, self.ours) and type(module).forward is self.ours.forward:
            module.restore()
        quantized_weight.release(module)

    def _class_for(self, own: type) -> type:
        ours: type = self.ours
        return ours if own is self.ours.stock_class else classes.blend(own, ours)

    def _in_class(self, module: nn.Module) -> str | None:
        own, stock = classes.own_class(module), self.ours.stock_class
        if own is stock or type(module).forward is self.ours.forward:
            return None
        if type(module).forward is not stock.forward and not respelled.is_linear(module):
            return f"{own.__name__} has a forward of its own: call bwkernels.linear there"
        if not self.takes_subclasses:
            return f"{own.__name__} is a subclass of {stock.__name__}: use bwkernels.convert"
        return None

    def _spelled(self, limits: Limits) -> str:
        given = dataclasses.asdict(limits).items() - dataclasses.asdict(Limits()).items()
        options = ", ".join(f"{name}={value}" for name, value in sorted(given))
        return f"bwkernels.{self.ours.__name__}" + (f"({options})" if options else "")


def _remark_on_parents(site: Site) -> str:
    """A parent may have code to call a layer and to use its weight. Only a run shows which runs."""
    for parent, attribute in site.parents:
        if bypass.reads_weight(parent, attribute):
            return f", but not where {type(parent).__name__} uses its weight without calling it"
    return ""


def _leave_fast_path(parent: nn.Module) -> None:
    """Make an encoder layer call its linear layers in inference too.

    Its fast path hands their weights to one fused operator of PyTorch's. That path needs ReLU or
    GELU, and this attribute, which has no other use, says whether the layer has one of them.
    """
    if isinstance(parent, nn.TransformerEncoderLayer):
        parent.activation_relu_or_gelu = 0
