"""Find the parameter that each quantized layer belongs to, and read its value.

transformers renames some keys as it loads them, and stacks experts that a checkpoint stores one by
one. We ask its own table what it would do with the layer's weight, and do the same.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from bwkernels.integrations.pretrained.files import Entry, Reader
from bwkernels.integrations.pretrained.layers import Layer
from bwkernels.pytorch.conversion import quantized_weight
from bwkernels.pytorch.conversion.experts import probe
from bwkernels.quant import joining
from bwkernels.quant.checkpoints import methods
from bwkernels.quant.checkpoints.layer import Config
from bwkernels.quant.tensor import QuantizedTensor

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Names:
    """Translates a checkpoint's keys to the model's, as transformers does."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        steps = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [x for x in steps if isinstance(x, loading.WeightRenaming)]
        self._converters = [x for x in steps if isinstance(x, loading.WeightConverter)]
        self._prefix, self.state = model.base_model_prefix, model.state_dict()

    def translate(self, key: str) -> tuple[str, str | None]:
        """The model's key, and the pattern of the converter that takes this one, if any does."""
        rest = self._prefix, self.state
        found = loading.rename_source_key(key, self._renamings, self._converters, *rest)
        return (key, None) if found[0] not in self.state and key in self.state else found

    def converter(self, pattern: str) -> Any:
        return next(x for x in self._converters if pattern in x.source_patterns)


@dataclass
class Place:
    """One of the model's parameters, and the layers of the checkpoint that make it up."""

    key: str
    module: Any
    parameter: Tensor  # On the meta device.
    is_transposed: bool  # Whether the parameter is (..., K, N).
    parts: int = 1  # The layers whose rows it holds one after the other, such as gate and up.
    is_stack: bool = False  # Whether each expert is stored apart.
    is_swapped: bool = False  # Whether the checkpoint has the parameter's transpose.
    layers: dict[tuple[int, int], Layer] = field(default_factory=dict)  # By expert and part.

    @property
    def attribute(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def experts(self) -> int:
        return self.parameter.shape[0] if self.is_stack else 1

    def check_complete(self) -> None:
        wanted = {(expert, part) for expert in range(self.experts) for part in range(self.parts)}
        if odd := wanted ^ set(self.layers):
            expert, part = min(odd)
            problem = "is missing or not quantized" if min(odd) in wanted else "is one too many"
            raise ValueError(
                f"cannot read {self.key}: it has {self.experts} experts of {self.parts} layers "
                f"each, like {next(iter(self.layers.values())).name}, but layer {part} of expert "
                f"{expert} {problem}"
            )

    def read(self, reader: Reader, config: Config | None) -> QuantizedTensor:
        """The parameter's value, as `(..., N, K)`."""
        if self.parts == 1 and not self.is_stack:
            return self._read_layer(self.layers[0, 0], reader, config)

        def matrix(expert: int) -> QuantizedTensor:
            layers = [self.layers[expert, part] for part in range(self.parts)]
            parts = [self._read_layer(layer, reader, config) for layer in layers]
            with methods.naming(" with ".join(layer.name for layer in layers)):
                joined = joining.concatenate(parts)
                self._check_shape(joined)
            return joined

        if not self.is_stack:
            return matrix(0)
        return joining.stack(map(matrix, range(self.experts)), self.experts, self.key)

    def _read_layer(self, layer: Layer, reader: Reader, config: Config | None) -> QuantizedTensor:
        tensors = dict(zip(layer.keys, reader.read([*layer.keys.values()]), strict=True))
        is_whole = self.parts == 1 and not self.is_stack
        with methods.naming(layer.name):
            if layer.is_ours:
                tensor = quantized_weight.from_saved(tensors)
                self._check_shape(tensor)
                return tensor
            if config is None:
                raise ValueError(
                    f"it has the quantized tensors {sorted(tensors)}, but config.json has no "
                    "quantization_config to say how to read them"
                )
            # An fp8 weight keeps its parameter's layout, while packed ones always have their own.
            if is_whole and "weight" in tensors and self.is_transposed != self.is_swapped:
                tensors = _transposed(tensors, config)
        tensor = QuantizedTensor.from_checkpoint(tensors, config, layer=layer.name)
        if is_whole:
            with methods.naming(layer.name):
                self._check_shape(tensor)
        return tensor

    def _check_shape(self, tensor: QuantizedTensor) -> None:
        shape = self.parameter.shape[self.is_stack :]
        if self.is_transposed:
            shape = torch.Size((*shape[:-2], shape[-1], shape[-2]))
        if tensor.shape != shape:
            raise ValueError(
                f"it holds a weight of shape {tuple(tensor.shape)}, but the model needs "
                f"{tuple(shape)}"
            )


def _transposed(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Square blocks cover the same elements whichever dimension is K."""
    if (
        "weight_scale_inv" not in tensors
        or list(config.get("weight_block_size") or ()) != [128] * 2
    ):
        raise ValueError("it is stored as (K, N), which only fp8 in blocks of 128 by 128 may be")
    return {key: x.mT.contiguous() if x.dim() > 1 else x for key, x in tensors.items()}


def find(model: Any, names: Names, layers: list[Layer], entries: dict[str, Entry]) -> list[Place]:
    """The places of the layers. Those of a part that the model lacks, such as a head, have none."""
    places = dict[str, Place]()
    for layer in layers:
        key, pattern = names.translate(layer.parameter)
        with methods.naming(layer.name):
            if key not in names.state:
                _check_unused(model, key)
                continue
            if key not in places:
                module = model.get_submodule(key.rpartition(".")[0])
                places[key] = Place(key, module, names.state[key], _is_transposed(module))
            place, position = places[key], (0, 0)
            if pattern is not None and not layer.is_ours:
                position = _follow(names.converter(pattern), pattern, layer, place, entries)
            if position in place.layers:
                raise ValueError(f"{place.layers[position].name} holds the same weight")
            place.layers[position] = layer
    for place in places.values():
        place.check_complete()
    return list(places.values())


def _is_transposed(module: Any) -> bool:
    """Experts that transformers does not dispatch, such as Llama 4's, have no flag for this."""
    if hasattr(module, "is_transposed") or not probe.matrices_of(module):
        return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    form = probe.form_of(module, 1)
    return not isinstance(form, str) and form.is_transposed


def _follow(
    converter: Any, pattern: str, layer: Layer, place: Place, entries: dict[str, Entry]
) -> tuple[int, int]:
    """Note in `place` what the converter does. Return the layer's expert and part."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    first = converter.operations[0]
    if steps == [("Transpose", None)] and "weight" in layer.keys:
        has_same_shape = entries[layer.keys["weight"]].shape == place.parameter.shape
        place.is_swapped = not (getattr(first, "check_dims", False) and has_same_shape)
        return 0, 0
    place.is_stack = steps[0] == ("MergeModulelist", 0)
    place.parts = len(converter.source_patterns)
    expected = [("Concatenate", int(place.is_stack))] * (place.parts > 1)
    if steps[place.is_stack :] != expected or place.is_transposed:
        raise ValueError(
            f"transformers turns it into {place.key} by {' and '.join(x for x, _ in steps)}, "
            "which cannot be done to a quantized weight"
        )
    expert = int(_NUMBER.findall(layer.parameter)[-1]) if place.is_stack else 0
    return expert, converter.source_patterns.index(pattern)


def _check_unused(model: Any, key: str) -> None:
    """Refuse a layer that the model has no parameter for, if it lies in a module that computes."""
    modules, path = dict(model.named_modules()), key.split(".")[:-1]
    names = [".".join(path[:depth]) for depth in range(len(path), -1, -1)]
    nearest = next(name for name in names if name in modules)
    if nearest == names[0] or (nearest and list(modules[nearest].parameters(recurse=False))):
        raise ValueError(
            f"it belongs to {type(modules[nearest]).__name__}, which has no parameter for it"
        )
