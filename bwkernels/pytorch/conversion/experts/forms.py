"""What a module of experts may compute, and how our kernels compute the same."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.pytorch.epilogue.gated import Activation, Gated
from bwkernels.pytorch.grouped.functional import grouped_mm
from bwkernels.pytorch.moe.functional import moe

GATE_UP, UP, DOWN, WEIGHT = "gate_up_proj", "up_proj", "down_proj", "weight"
# Where an activation may come from, if it has no name of ours. The last is gpt-oss's formula.
METHOD, ATTRIBUTE, CLAMPED = "_apply_gate", "act_fn", "alpha and limit"


class Routed(NamedTuple):
    """A forward that takes tokens, the experts of each and their weights, as `moe` does."""

    up: str  # `GATE_UP`, or `UP` if there is no gate.
    source: str  # Of the activation.
    is_transposed: bool = False  # Whether the weights are (E, K, N), and not (E, N, K).
    is_interleaved: bool = False
    has_bias: bool = False
    weighs_all: bool = False  # Whether a token has a routing weight for every expert.
    flattens: bool = False  # Whether the result has two dimensions, whatever the input has.

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.up, DOWN

    def activation(self, module: Any) -> Activation:
        """It reads the module at each call, and so follows a change to a limit or the like."""
        if self.up == UP:
            return _bare(module.act_fn) if self.source == ATTRIBUTE else self.source

        def gate_of_module(gate: Any, up: Any) -> Any:
            if self.source == METHOD:
                return getattr(module, METHOD)(_Columns(gate, up, self.is_interleaved))
            if self.source == ATTRIBUTE:
                return _bare(module.act_fn)(gate) * up
            gate, up = gate.clamp(max=module.limit), up.clamp(-module.limit, module.limit)
            return (up + 1) * (gate * torch.sigmoid(gate * module.alpha))

        is_named = self.source not in (METHOD, ATTRIBUTE, CLAMPED)
        return Gated(self.source if is_named else gate_of_module, self.is_interleaved)

    def multiply(
        self, inputs: Sequence[Any], tensors: Sequence[Any], activation: Activation, **limits: Any
    ) -> Tensor:
        """`tensors` has each matrix and its bias, as `tensors_of` gives them."""
        (x, index, weights), (up, up_bias, down, down_bias) = inputs, tensors
        if self.weighs_all:
            experts = weights.shape[-1]
            weights = weights.gather(-1, index.clamp(0, experts - 1))
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if index.dim() != 2:
            index, weights = index.flatten(0, -2), weights.flatten(0, -2)
        y = moe(
            rows,
            up,
            down,
            index,
            weights,
            activation=activation,
            gate_up_bias=up_bias,
            down_bias=down_bias,
            **limits,
        )
        return y if x.dim() == 2 or self.flattens else y.view(*x.shape[:-1], y.shape[-1])

    def inputs_like(self, x: Tensor, experts: int, top_k: int) -> Sequence[Any]:
        """Inputs for these tokens, whose values do not matter."""
        index = x.new_empty((x.shape[:-1].numel(), top_k), dtype=torch.int64)
        weights = x.new_empty((len(index), experts if self.weighs_all else top_k))
        return x, index, weights.requires_grad_(x.requires_grad)


class Stacked(NamedTuple):
    """A forward whose one input has equally many rows for each expert, in the experts' order.

    Such a stack is padded with rows of zeros. Llama 4 even gives every token to every expert, and
    zeroes it for those that it did not choose. Without biases, and with a gate that is 0 at 0, such
    a row has a result of zeros and adds to no gradient. So it goes to no expert, and costs no MMA.
    """

    routed: Routed

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.routed.matrices

    @property
    def is_transposed(self) -> bool:
        return self.routed.is_transposed

    @property
    def has_bias(self) -> bool:
        return False

    def activation(self, module: Any) -> Activation:
        return self.routed.activation(module)

    def multiply(
        self, inputs: Sequence[Any], tensors: Sequence[Any], activation: Activation, **limits: Any
    ) -> Tensor:
        (x,), experts = inputs, tensors[0].shape[0]
        is_used = x.any(-1).reshape(experts, x.shape[:-1].numel() // experts)
        owners = torch.arange(experts, dtype=torch.int32, device=x.device).unsqueeze(1)
        index = torch.where(is_used, owners, -1).reshape(-1, 1)
        ones = x.new_ones(1, 1, dtype=torch.float32).expand(index.shape)
        return self.routed.multiply((x, index, ones), tensors, activation, **limits)

    def inputs_like(self, x: Tensor, experts: int, top_k: int) -> Sequence[Any]:
        return (x.flatten(0, -2).repeat(experts, 1),)


class Sorted(NamedTuple):
    """One linear layer of each expert, for rows that come sorted, with a list of their counts."""

    is_transposed: bool = False
    has_bias: bool = False

    @property
    def matrices(self) -> tuple[str, ...]:
        return (WEIGHT,)

    def activation(self, module: Any) -> Activation:
        return None

    def multiply(
        self, inputs: Sequence[Any], tensors: Sequence[Any], activation: Activation, **limits: Any
    ) -> Tensor:
        x, counts = inputs
        ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device="cpu")
        return grouped_mm(x, tensors[0].mT, offs=ends.to(x.device, non_blocking=True), **limits)

    def inputs_like(self, x: Tensor, experts: int, top_k: int) -> Sequence[Any]:
        return x.flatten(0, -2).repeat(top_k, 1), [0] * experts


Form = Routed | Stacked | Sorted
INPUTS = {Routed: 3, Stacked: 1, Sorted: 2}  # The arguments that each form's forward takes.


def tensors_of(module: nn.Module, form: Form) -> list[Any]:
    """Each matrix as (E, N, K), followed by its bias or None."""
    return as_operands(stored_in(module, form), form)


def stored_in(module: nn.Module, form: Form) -> list[Any]:
    """Each matrix as the module holds it, followed by its bias or None."""
    stored: list[Any] = []
    for name in form.matrices:
        stored += getattr(module, name), getattr(module, name + "_bias") if form.has_bias else None
    return stored


def as_operands(stored: list[Any], form: Form) -> list[Any]:
    """Turn each matrix of `stored_in` into an operand of shape (E, N, K)."""
    operands = stored.copy()
    for place in range(0, len(stored), 2):
        if isinstance(weight := stored[place], QuantizedWeight):
            operands[place] = weight.tensor()
        elif form.is_transposed:
            operands[place] = weight.mT
    return operands


def _bare(function: Any) -> Callable[..., Any]:
    """A module's hooks must not be called, since they would be given symbols."""
    return function.forward if isinstance(function, nn.Module) else function


class _Columns:
    """Stands for the first product in a method that parts it into gate and up by itself."""

    def __init__(self, gate: Any, up: Any, is_interleaved: bool) -> None:
        self._parts, self._is_interleaved = (gate, up), is_interleaved

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if chunks != 2 or dim not in (-1, 1) or self._is_interleaved:
            raise ValueError("it does not part its columns as its weights are laid out")
        return self._parts

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index
        is_alternate = columns.start in (None, 0, 1) and columns.stop is None and columns.step == 2
        if not (self._is_interleaved and is_alternate and (rows is ... or rows == slice(None))):
            raise ValueError("it parts its columns neither by chunk(2, -1) nor by ::2 and 1::2")
        return self._parts[columns.start or 0]
