"""`Experts`, the class of a converted module of experts."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bwkernels.pytorch import shortcut
from bwkernels.pytorch.conversion import classes, obstacles
from bwkernels.pytorch.conversion.experts import forms, probe
from bwkernels.pytorch.conversion.kind import Converted, Limits, StandIn
from bwkernels.pytorch.conversion.layer import autocast_dtype
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.pytorch.epilogue.gated import Activation
from bwkernels.pytorch.epilogue.product import resolve
from bwkernels.pytorch.mlp.forward import Settings
from bwkernels.pytorch.moe.forward import recalled
from bwkernels.pytorch.moe.layer import Layer

SETUP = "experts_of_bwkernels"


class Setup(NamedTuple):
    """All that a module needs beside its tensors to run on our kernels. Pickles name this class."""

    form: forms.Form
    limits: Limits = Limits()
    top_ks: tuple[int, ...] = ()  # The numbers of experts for a token that `warm_up` covers.
    arguments: tuple[str, ...] = ()  # Of the forward, if we replace it. Else its library calls us.
    was_float32: bool = False  # Then PyTorch runs the calls outside autocast.
    # A name spares each call the tracing. It holds while the module has this `act_fn`.
    named: tuple[Activation, Any] | None = None

    def takes(self, module: nn.Module, x: Tensor) -> bool:
        """Whether this call runs on our kernels."""
        if not self.was_float32:
            return True
        weight = getattr(module, self.form.matrices[0])
        is_narrow = isinstance(weight, QuantizedWeight) or weight.dtype != torch.float32
        return is_narrow or autocast_dtype(x.device) is not None

    def activation(self, module: nn.Module) -> Activation:
        if self.named is not None and getattr(module, forms.ATTRIBUTE, None) is self.named[1]:
            return self.named[0]
        return self.form.activation(module)

    def run(self, module: nn.Module, inputs: Sequence[Any]) -> Tensor:
        form, activation, x = self.form, self.activation(module), inputs[0]
        stored = forms.stored_in(module, form)
        if type(form) is not forms.Routed or form.weighs_all or not shortcut.is_plain_inference(x):
            return self._multiply(inputs, forms.as_operands(stored, form), activation)
        function, _, interleaved = resolve(activation, (), x)
        limits = self.limits
        settings = function, interleaved, limits.use_2cta, limits.batch_invariant, limits.max_sms
        formats, parts = _parts_of(inputs, stored)
        way = "experts", form, settings, formats
        if results := shortcut.repeat_whole(way, parts):
            return results[0]
        up, up_bias, down, down_bias = operands = forms.as_operands(stored, form)
        y = self._multiply(inputs, operands, activation)
        layer = Layer(x, up, down, inputs[1], inputs[2], up_bias, down_bias)
        shortcut.remember_whole(way, parts, recalled(layer, Settings(*settings), False))
        return y

    def _multiply(
        self, inputs: Sequence[Any], tensors: list[Any], activation: Activation
    ) -> Tensor:
        x, limits = inputs[0], self.limits
        is_widened = x.dtype == torch.float32 and not isinstance(tensors[0], Tensor)
        if is_widened and autocast_dtype(x.device) is None:  # No MMA takes that beside 4 or 8 bits.
            inputs = x.bfloat16(), *inputs[1:]
        y = self.form.multiply(
            inputs,
            tensors,
            activation,
            use_2cta=limits.use_2cta,
            batch_invariant=limits.batch_invariant,
            max_sms=limits.max_sms,
        )
        # Under autocast, a routed module adds its experts' results in the dtype of its input.
        is_restored = isinstance(self.form, forms.Routed) or autocast_dtype(x.device) is None
        return y.to(x.dtype) if y.dtype != x.dtype and is_restored else y


class Experts(Converted):
    """What `classes.overlay` puts before the class of a module of experts. Pickles name it."""

    experts_of_bwkernels: Setup | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        setup = self.experts_of_bwkernels
        if (
            setup is not None
            and setup.arguments
            and len(args) + len(kwargs) == len(setup.arguments)
        ):
            inputs = *args, *[kwargs[name] for name in setup.arguments[len(args) :]]
            if setup.takes(self, inputs[0]):
                return setup.run(self, inputs)
        return super().forward(*args, **kwargs)

    def stand_ins(self, dtype: torch.dtype | None) -> Iterator[StandIn]:
        if (setup := self.experts_of_bwkernels) is None:
            return
        form, activation = setup.form, setup.activation(self)
        weights = [probe.stored(self, name) for name in form.matrices]
        dtype = dtype or (torch.bfloat16 if weights[0].dtype == torch.float32 else weights[0].dtype)
        outlines = [x for w in weights for x in (getattr(w, "outline", None), None)]
        traced = resolve(activation, (), None)[0]
        for is_local, top_k in itertools.product((False, True), setup.top_ks):
            matrices = [_on_meta(weight, form.is_transposed, is_local) for weight in weights]
            biases = [x.new_empty(x.shape[:2]) if form.has_bias else None for x in matrices]
            tensors = [x for pair in zip(matrices, biases, strict=True) for x in pair]
            yield StandIn(
                _Products(form, top_k, traced, activation),
                matrices[0].shape[2],
                dtype,
                tuple(None if x is None else tuple(x.shape) for x in tensors),
                tuple(None if x is None else x.stride() for x in tensors),
                setup.limits,
                outlines=tuple(outlines),
            )


def restore(module: nn.Module) -> None:
    if isinstance(module, Experts):
        vars(module).pop(SETUP, None)
        classes.remove_overlay(module)


def _parts_of(inputs: Sequence[Any], stored: list[Any]) -> tuple[Hashable, list[Any]]:
    """What the guards on tensors cannot see, and the tensors in the order of `Layer.parts`."""
    up, up_bias, down, down_bias = stored
    formats: list[Any] = []
    parts = [inputs[0]]
    for given in (up, down, inputs[1], inputs[2], up_bias, down_bias):
        if type(given) is QuantizedWeight:
            formats.append(given.text)
            parts += [part for part in given.parts() if part is not None]
        else:
            formats.append(given is None)
            if given is not None:
                parts.append(given)
    return tuple(formats), parts


def _on_meta(weight: Any, is_transposed: bool, is_local: bool) -> Tensor:
    """A matrix as (E, N, K). A `DTensor` may be multiplied whole, or as this rank's shard."""
    if obstacles.is_dtensor(weight):
        weight = torch.empty((weight.to_local() if is_local else weight).shape, device="meta")
    if isinstance(weight, QuantizedWeight):
        weight = torch.empty(weight.shape, device="meta")
    like = torch.empty_strided(weight.shape, weight.stride(), device="meta")
    return like.mT if is_transposed else like


@dataclass(frozen=True)
class _Products:
    """The function of a stand-in. Two are equal if their activations have the same trace."""

    form: forms.Form
    top_k: int
    trace: str | None
    activation: Activation = field(compare=False)

    def __call__(self, x: Tensor, *tensors: Any, **limits: Any) -> Tensor:
        inputs = self.form.inputs_like(x, tensors[0].shape[0], self.top_k)
        y = self.form.multiply(inputs, tensors, self.activation, **limits)
        return y.view(len(x), -1, y.shape[-1])
