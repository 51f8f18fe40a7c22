"""Inference through a quantized layer or MLP, with as little Python as can be.

Narrow weights make a decoding step's products so short that the host would set its pace. So a call
that nothing watches or differentiates is remembered whole, as a list of prepared launches.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from bwkernels.gemm import api
from bwkernels.gemm.describe.operands import HALVES
from bwkernels.gemm.launch import resizing
from bwkernels.pytorch.conversion import quantized_product
from bwkernels.pytorch.conversion.quantized_product import Stage
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.pytorch.quantize import quantize
from bwkernels.pytorch.shortcut import ONES
from bwkernels.pytorch.watchers import is_unwatched, needs_grad
from bwkernels.torch_private import is_any_autocast_enabled, is_observed

Parameters = Sequence[tuple[QuantizedWeight, Tensor | None]]  # Each layer's weight and bias.


def run(
    x: Any, layers: Parameters, activation: str | None, limits: dict[str, Any]
) -> Tensor | None:
    """The result of one layer or of an MLP's, or None if the call has to take the usual way."""
    if is_dynamo_compiling() or type(x) is not Tensor or is_observed():
        return None
    tensors, forms = [x], []
    for weight, bias in layers:
        tensors += [part for part in (*weight.parts(), bias) if part is not None]
        forms.append((weight.text, weight.activations, bias is None))
    try:
        key = "quantized", activation, *forms, *limits.values(), is_grad_enabled()
        if launches := resizing.recall(key, tensors):
            return launches(tensors, ONES)
        if not _is_usual(tensors, layers):
            return None
        new = _Launches(layers[0][0].activations)
        result = new.record(x, layers, activation, limits)
    except (TypeError, ValueError):
        return None  # The usual way will say what is wrong.
    resizing.remember(key, tensors, new)
    return result


def _is_usual(tensors: list[Tensor], layers: Parameters) -> bool:
    # A gate and an up weight whose columns have orders of their own cannot share a launch.
    are_apart = len(layers) == 3 and any(x.tensor().order is not None for x, _ in layers[:2])
    return (
        tensors[0].dtype in HALVES
        and is_unwatched(*tensors)
        and not (needs_grad(*tensors) or is_any_autocast_enabled() or are_apart)
        and not any(tensor.is_neg() for tensor in tensors)
    )


class _Launches:
    """Each product's prepared call, with the place of its weights and biases among the tensors."""

    def __init__(self, activations: str | None) -> None:
        self._activations = activations
        self._steps: list[tuple[Any, slice]] = []

    @property
    def resize(self) -> resizing.Resize | None:
        return resizing.resize_of_all([call for call, _ in self._steps], self._with_calls)

    def _with_calls(self, calls: Sequence[Any]) -> "_Launches":
        launches = _Launches(self._activations)
        launches._steps = [(call, own) for call, (_, own) in zip(calls, self._steps, strict=True)]
        return launches

    def record(
        self, x: Tensor, layers: Parameters, activation: str | None, limits: dict[str, Any]
    ) -> Tensor:
        def multiply(a: Any, stage: Stage, **options: Any) -> Any:
            (b, *b_up), (bias, *bias_up) = [each.t() for each in stage.weights], stage.biases
            options |= {"b_up": b_up[0], "bias_up": bias_up[0]} if b_up else {}
            request = api.Request(a, b, bias=bias, activation=stage.activation, **options)
            named = request.tensors()
            start = self._steps[-1][1].stop if self._steps else 1
            own = slice(start, start + len(named) - len(_tensors_of(a)))
            self._steps.append((api.call_for(request, named), own))
            return self._steps[-1][0]((*named.values(),), ONES)

        parameters = [each for weight, bias in layers for each in (weight.tensor(), bias)]
        stages = quantized_product.stages_of(parameters, activation)
        return quantized_product.in_turn(x, stages, self._activations, limits, multiply)

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
        x: Any = tensors[0]
        if self._activations is None:
            for call, own in self._steps:
                x = call((x, *tensors[own]), numbers)
            return x
        x = quantized_product.as_matrix(x)
        for call, own in self._steps:
            x = quantize(x, self._activations) if isinstance(x, Tensor) else x
            x = call((*_tensors_of(x), *tensors[own]), numbers)
        return x.view(*tensors[0].shape[:-1], x.shape[-1])


def _tensors_of(x: Any) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [part for part in x.stored if part is not None]
