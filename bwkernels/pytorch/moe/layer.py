"""The tensors of a call of `moe`, and the checks on them. No check reads a tensor's values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.experts.spec import MAX_EXPERTS, WEIGHT_TYPES
from bwkernels.gemm.config import check_count, check_flag
from bwkernels.gemm.describe.operands import FLOATS, data_of, result_dtypes
from bwkernels.gemm.describe.validation import MAX_DIMENSION
from bwkernels.pytorch import autocast, quantized
from bwkernels.pytorch.epilogue import trace
from bwkernels.pytorch.epilogue.product import trace_of
from bwkernels.pytorch.mlp.forward import Settings
from bwkernels.quant.stored import Stored, check_dense
from bwkernels.quant.tensor import QuantizedTensor, assemble

IDENTITY = "1:  -> x0"  # The trace that stands for no activation.
_OPERANDS = ("x", "gate_up", "down")  # These come first, and may be quantized.
_DTYPES = {"top_k_index": (torch.int32, torch.int64), "top_k_weights": WEIGHT_TYPES}

# A layer as an operator's arguments: its tensors, its `Settings`, and each operand's details.
SCHEMA = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor top_k_index, Tensor top_k_weights, "
    "Tensor? gate_up_bias, Tensor? down_bias, str activation, bool interleaved, bool? use_2cta, "
    "bool batch_invariant, int? max_sms, "
) + ", ".join(
    f"Tensor? {x}_scales, Tensor? {x}_tensor_scale, str? {x}_format, SymInt {x}_k"
    for x in _OPERANDS
)


class Layer(NamedTuple):
    """Something for each of the tensors that `moe` takes."""

    x: Any
    gate_up: Any
    down: Any
    top_k_index: Any
    top_k_weights: Any
    gate_up_bias: Any
    down_bias: Any

    @property
    def dtype(self) -> torch.dtype:
        """That of the hidden values and of the result."""
        return result_dtypes(self.x, self.gate_up)[0]

    @property
    def is_empty(self) -> bool:
        """Whether no pair can have a row, or the result has no elements."""
        return bool(self.top_k_index.numel() * self.down.shape[0] * self.down.shape[1] == 0)

    def data(self) -> tuple[Any, ...]:
        """The tensors, with its elements in place of each quantized one."""
        return data_of(self.x), data_of(self.gate_up), data_of(self.down), *self[3:]

    def parts(self) -> list[Any]:
        """The tensors that are there, with all the stored ones in place of each quantized one."""
        parts: list[Any] = []
        for given in self:
            if isinstance(given, QuantizedTensor):
                parts += [part for part in given.stored if part is not None]
            elif given is not None:
                parts.append(given)
        return parts

    def cast(self) -> "Layer":
        """Apply autocast. The routing weights stay as they are, since they meet float32 sums."""
        x, gate_up, biases = autocast.cast(self.x, self.gate_up, self[5:], None)
        down = autocast.cast(self.down, x, (), None)[0]
        return Layer(x, gate_up, down, self.top_k_index, self.top_k_weights, biases[0], biases[1])

    def flattened(self) -> "Layer":
        """The same layer, with one dimension for all the tokens."""
        x, index, weights = map(_as_matrix, (self.x, self.top_k_index, self.top_k_weights))
        return Layer(x, self.gate_up, self.down, index, weights, self.gate_up_bias, self.down_bias)

    def pack(self, settings: Settings) -> tuple[Any, ...]:
        """The arguments of `SCHEMA`."""
        details = [each for operand in self[:3] for each in quantized.details_of(operand)]
        return *self.data(), *settings, *details

    @staticmethod
    def unpack(*arguments: Any) -> tuple["Layer", Settings]:
        first, last = len(Layer._fields), len(Layer._fields) + len(Settings._fields)
        operands = [
            quantized.operand_of(arguments[i], *arguments[last + 4 * i : last + 4 * i + 4])
            for i in range(3)
        ]
        return Layer(*operands, *arguments[3:first]), Settings(*arguments[first:last])


def sums_of(settings: Settings) -> int:
    """How many values the activation takes: 2 if it is gated, and else 1. It has no extras."""
    return trace.parse(trace_of(settings.activation or IDENTITY))[0]


def _as_matrix(tensor: Any) -> Any:
    if not isinstance(tensor, QuantizedTensor):
        return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]
    data, scales, _ = tensor.stored
    stored = Stored(_as_matrix(data), _as_matrix(scales) if scales.dim() else scales)
    return assemble(stored, tensor.recipe, tensor.k)


def check(layer: Layer, settings: Settings, sums: int) -> None:
    """Raise what is wrong with the arguments, but for which types each product can take."""
    for name, given in zip(Layer._fields, layer, strict=True):
        if given is not None or not name.endswith("bias"):
            _check_tensor(name, given, layer.x)
    _check_choices(layer.x, layer.top_k_index, layer.top_k_weights)
    _check_experts(layer, sums)
    check_flag("use_2cta", settings.use_2cta)
    check_flag("batch_invariant", settings.batch_invariant)
    check_count("max_sms", settings.max_sms)


def _check_tensor(name: str, given: Any, x: Any) -> None:
    if isinstance(given, QuantizedTensor) and name in _OPERANDS:
        _check_quantized(name, given)
    else:
        check_dense(name, given)
        if given.dtype not in (allowed := _DTYPES.get(name, FLOATS)):
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {given.dtype}")
        if name in _OPERANDS and isinstance(x, Tensor) and given.dtype != x.dtype:
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {given.dtype}")
    if given.device != x.device:
        raise ValueError(
            f"{name} is on {given.device} and x is on {x.device}: all tensors must be on one device"
        )


def _check_quantized(name: str, given: QuantizedTensor) -> None:
    if name == "x" and given.format not in ("fp8", "fp8_row", "int8_row", "fp8_group"):
        raise TypeError(
            "x can be quantized only to 'fp8', 'fp8_row', 'int8_row' or 'fp8_group', whose rows "
            f"can be gathered; got {given.format!r}"
        )
    if given.transposed and (name == "x" or given.recipe.scaling != "tensor"):
        raise ValueError(f"{name} must be quantized along its last dimension, and not transposed")


def _check_choices(x: Any, index: Tensor, weights: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError("x must have shape (..., H), got ()")
    if index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"top_k_index must have shape (..., top_k) for x of shape (..., H), got "
            f"{tuple(index.shape)} and {tuple(x.shape)}"
        )
    if weights.shape != index.shape:
        raise ValueError(
            f"top_k_weights must have the shape of top_k_index, {tuple(index.shape)}, got "
            f"{tuple(weights.shape)}"
        )
    if index.numel() > MAX_DIMENSION:
        raise ValueError(f"top_k_index can have at most {MAX_DIMENSION} elements")


def _check_experts(layer: Layer, sums: int) -> None:
    gate_up, hidden = layer.gate_up, layer.x.shape[-1]
    if gate_up.dim() != 3 or gate_up.shape[2] != hidden or gate_up.shape[1] % sums:
        raise ValueError(
            f"gate_up must have shape (E, {'2I' if sums == 2 else 'I'}, {hidden}), for this "
            f"activation and x of shape {tuple(layer.x.shape)}; got {tuple(gate_up.shape)}"
        )
    experts, width = gate_up.shape[:2]
    if experts > MAX_EXPERTS:
        raise ValueError(f"gate_up can have at most {MAX_EXPERTS} experts, got {experts}")
    for name, given, shape in (
        ("down", layer.down, (experts, hidden, width // sums)),
        ("gate_up_bias", layer.gate_up_bias, (experts, width)),
        ("down_bias", layer.down_bias, (experts, hidden)),
    ):
        if given is not None and tuple(given.shape) != shape:
            raise ValueError(
                f"{name} must have shape {shape}, for this activation and gate_up of shape "
                f"{tuple(gate_up.shape)}; got {tuple(given.shape)}"
            )
