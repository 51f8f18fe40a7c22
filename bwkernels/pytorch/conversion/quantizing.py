"""Quantize the weights of a model's converted modules, wherever that breaks nothing."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bwkernels.gemm import api
from bwkernels.pytorch.conversion import earlier_states, obstacles, quantized_weight
from bwkernels.pytorch.conversion.bypass import reads_weight
from bwkernels.pytorch.conversion.layer import Layer
from bwkernels.pytorch.conversion.quantized_weight import Outline, QuantizedWeight
from bwkernels.pytorch.quantize import quantize as quantize_by_kernel
from bwkernels.quant.quantize import quantize
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.runtime.targets import target_for

# No kernel multiplies weights in these formats by 16-bit activations. Each has its partner here.
_PARTNERS = {"fp6": "fp8_row", "fp4": "fp8_row", "mxfp8": "mxfp8", "mxfp6": "mxfp8"}
_SAMPLE = 256, 256  # The shape on which a format is tried. It is a multiple of every block.


class Holder(NamedTuple):
    """A converted module, with all its qualified names and the attributes of its matrices."""

    module: nn.Module
    names: Sequence[str]
    matrices: Mapping[str, bool]  # Whether each is (..., K, N), and not (..., N, K).


class _Place(NamedTuple):
    holder: Holder
    attribute: str

    @property
    def weight(self) -> Any:
        return getattr(self.holder.module, self.attribute)

    @property
    def is_transposed(self) -> bool:
        return self.holder.matrices[self.attribute]


@dataclass(frozen=True)
class Quantizer:
    """What `convert` was asked to do to weights and activations. Either may be None."""

    arguments: Mapping[str, Any] | None = None  # For `quantize`.
    activations: str | None = None
    heads: Sequence[nn.Module] = ()  # The layers whose weight the fused loss needs in 16 bits.

    @staticmethod
    def of(weights: Any, activations: Any, heads: Sequence[nn.Module]) -> "Quantizer":
        """Check the arguments of `convert`."""
        if activations is not None:
            _quantized_sample("activations", {"format": activations})
        if weights is None:
            return Quantizer(None, activations, heads)
        arguments = dict(weights) if isinstance(weights, Mapping) else {"format": weights}
        _quantized_sample("weights", arguments)
        return Quantizer(arguments, activations, heads)

    def check(self, modules: Sequence[nn.Module]) -> None:
        """Raise, before anything is changed, if a product could not run where its module is."""
        cases = set[tuple[Outline | None, str | None]]()
        for module in modules:
            arch, held = _arch_of(module), quantized_weight.held_by(module)
            if isinstance(module, Layer) or "weight" in held:
                cases |= {(weight.outline, arch) for weight in held.values() if self.activations}
            cases |= {(None, arch)} if self.arguments is not None and not held else set()
        for outline, arch in cases:
            weight = outline.on_meta() if outline else _quantized_sample("weights", self.arguments)
            self._check_product(weight, arch)
        if self.activations is not None and not cases:
            raise ValueError(
                f"activations must be None, got {self.activations!r}: no layer of the model has a "
                "quantized weight, so give weights too"
            )

    def _check_product(self, weight: QuantizedTensor, arch: str | None) -> None:
        x: Any = torch.empty(1, weight.k, dtype=torch.bfloat16, device="meta")
        partner = self._partner_of(weight.format)
        try:
            api.explain(x if partner is None else quantize(x, partner), weight.t(), arch)
        except (TypeError, ValueError) as error:
            if arch is not None or isinstance(error, TypeError):
                raise ValueError(
                    f"weights in {weight.format} cannot be multiplied by activations in "
                    f"{partner or '16 bits'}{f' on {arch}' if arch else ''}: {error}"
                ) from None

    def _partner_of(self, format: str) -> str | None:
        return self.activations or _PARTNERS.get(format)

    def quantize(self, model: nn.Module, holders: Sequence[Holder]) -> dict[nn.Module, str]:
        """Quantize one weight at a time, and give the reason for each module that keeps its own."""
        reasons = dict[nn.Module, str]()
        if self.arguments is not None:
            users = _users_of_parameters(model)
            for places in _tied_places(holders):
                if reason := self._obstacle(model, places, users):
                    reasons |= {place.holder.module: reason for place in places}
                else:
                    self._replace(places, self.arguments)
        for holder in holders:
            for weight in quantized_weight.held_by(holder.module).values():
                if isinstance(holder.module, Layer):
                    weight.activations = self._partner_of(weight.outline.recipe.format)
        return reasons

    def _replace(self, places: list[_Place], arguments: Mapping[str, Any]) -> None:
        first, *others = places
        if isinstance(first.weight, QuantizedWeight):
            if first.weight.outline.recipe.format != arguments["format"]:
                warnings.warn(
                    f"weights that are in {first.weight.outline.recipe.format} already stay as "
                    "they are, since quantizing them again would add to their error",
                    stacklevel=5,
                )
            return
        # The emulator would take far longer over a model than PyTorch does, for the same bits.
        function = quantize_by_kernel if first.weight.is_cuda else quantize
        tensor = function(first.weight.mT if first.is_transposed else first.weight, **arguments)
        module, attribute = first.holder.module, first.attribute
        weight = quantized_weight.hold(module, attribute, tensor, first.is_transposed)
        for place in others:
            quantized_weight.share(place.holder.module, place.attribute, weight)
        for place in places:
            earlier_states.allow_for(place.holder.module)

    def _obstacle(
        self, model: nn.Module, places: list[_Place], users: Mapping[int, Mapping[Any, str]]
    ) -> str | None:
        if _own_parameter(places[0]) is None:
            is_held = places[0].attribute in quantized_weight.held_by(places[0].holder.module)
            return None if is_held else "it is computed, as by a parametrization"
        weight = places[0].weight
        ours = {(place.holder.module, place.attribute) for place in places}
        for user, name in users[id(weight)].items():
            if user not in ours:
                return f"it is tied to {name}"
        if len({place.is_transposed for place in places}) > 1:
            return "layers sum over both of its dimensions"
        if obstacles.is_dtensor(weight):
            return "it is a DTensor"
        reasons = (self._in_place(model, place, weight) for place in places)
        return next(filter(None, reasons), None)

    def _in_place(self, model: nn.Module, place: _Place, weight: Tensor) -> str | None:
        module, format = place.holder.module, (self.arguments or {})["format"]
        if any(module is head for head in self.heads):
            return "the fused loss takes only 16 bits"
        if format in _PARTNERS and not isinstance(module, Layer):
            return f"experts take no weights in {format}"
        lineage = [pair for name in place.holder.names for pair in _ancestors(model, name)]
        if weight.is_meta and any(hasattr(x, "_hf_hook") for x in (module, *dict(lineage))):
            return "accelerate has offloaded it"
        for ancestor, path in lineage:
            if path[0] in (*getattr(ancestor, "adapter_layer_names", ()), "modules_to_save"):
                return "it belongs to an adapter, which is to be trained"
            if isinstance(module, Layer) and reads_weight(ancestor, path[-1]):
                return f"{type(ancestor).__name__} uses it as a tensor"
        return None


def _quantized_sample(name: str, arguments: Any) -> QuantizedTensor:
    """A meta tensor in this format. The errors name the argument of `convert`."""
    sample = torch.empty(_SAMPLE, dtype=torch.bfloat16, device="meta")
    try:
        inspect.signature(quantize).bind(sample, **arguments)
        return quantize(sample, **arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must name a format as quantize does: {error}") from None


def _arch_of(module: nn.Module) -> str | None:
    """The architecture that the module runs on, if that is known yet."""
    try:
        target = target_for(obstacles.device_of(module) or torch.device("meta"))
    except (ValueError, RuntimeError):
        return None
    return None if target is None else target.device.arch


def _own_parameter(place: _Place) -> Tensor | None:
    """This does not read the attribute, since a parametrization may change its state then."""
    parameters = place.holder.module.named_parameters(recurse=False, remove_duplicate=False)
    return dict(parameters).get(place.attribute)


def _tied_places(holders: Sequence[Holder]) -> list[list[_Place]]:
    """For each weight, the places that hold it. Nothing here keeps a weight from being freed."""
    tied = defaultdict[Any, list[_Place]](list)
    for holder in holders:
        for place in (_Place(holder, attribute) for attribute in holder.matrices):
            parameter = _own_parameter(place)
            tied[id(place) if parameter is None else id(parameter)].append(place)
    return list(tied.values())


def _users_of_parameters(model: nn.Module) -> dict[int, dict[tuple[nn.Module, str], str]]:
    """By each parameter's `id`, the modules and attributes that hold it, with a name for each."""
    users = defaultdict[int, dict[tuple[nn.Module, str], str]](dict)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        users[id(parameter)][model.get_submodule(owner), attribute] = name
    return users


def _ancestors(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each module that contains the named one, with the attributes that lead down from it."""
    path = name.split(".") if name else []
    for depth in range(len(path)):
        yield model.get_submodule(".".join(path[:depth])), path[depth:]
