"""The base of the converted layers that make one product: `Linear`, and transformers' `Conv1D`."""

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from bwkernels.gemm.describe.operands import FLOATS
from bwkernels.pytorch.conversion import (
    classes,
    obstacles,
    quantized_product,
    quantized_shortcut,
    quantized_weight,
)
from bwkernels.pytorch.conversion.kind import Converted, Limits, Outcome, StandIn
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.pytorch.functional import linear
from bwkernels.pytorch.watchers import needs_grad
from bwkernels.torch_private import child_of, constant_while_compiling

# TorchScript reads a class's defaults only if the class lists them in `__constants__`.
SETTINGS = ["use_2cta", "batch_invariant", "max_sms", "was_float32"]

torch.fx.wrap("product")  # `symbolic_trace` records the call, and does not look inside.


class Layer(Converted):
    """A converted layer with a `weight` and perhaps a `bias`.

    A subclass's `forward` makes one direct call if the layer `is_plain`, and else calls
    `general_forward`, which handles everything that is rare.
    """

    stock_class: ClassVar[type[nn.Module]]  # What the layer was before its conversion.
    is_transposed: ClassVar[bool] = False  # Whether `weight` is (K, N), and not (N, K).

    # These defaults also serve the layers that were pickled before the settings existed.
    use_2cta: bool | None = None
    batch_invariant: bool = False
    max_sms: int | None = None
    was_float32: bool = False  # Then PyTorch runs the calls that our kernels do not take.
    is_plain: bool = True  # Whether the settings have their defaults, and the weight is a tensor.

    def configure(self, limits: Limits, was_float32: bool) -> None:
        self.use_2cta, self.max_sms = limits.use_2cta, limits.max_sms
        self.batch_invariant, self.was_float32 = bool(limits.batch_invariant), was_float32
        self.is_plain = limits == Limits() and not was_float32 and self.quantized() is None

    def is_plain_for(self, x: Tensor) -> bool:
        """Whether only float32 keeps the layer from being plain, and autocast deals with that."""
        return (
            self.was_float32
            and self.use_2cta is self.max_sms is None
            and not self.batch_invariant
            and x.is_cuda is True
            and x.dtype in FLOATS  # Autocast leaves float64 alone.
            and torch.is_autocast_enabled()  # Unnamed, it is CUDA's.
            and child_of(self, "weight") is None
        )

    def quantized(self) -> QuantizedWeight | None:
        """The weight, if it is quantized. This does not compute a parametrized one."""
        weight = child_of(self, "weight")
        return weight if isinstance(weight, QuantizedWeight) else None

    def restore(self) -> None:
        """Become the stock layer again. A quantized weight turns into a parameter."""
        quantized_weight.release(self)
        for name in (*SETTINGS, "is_plain"):
            vars(self).pop(name, None)
        classes.set_own_class(self, self.stock_class)

    def general_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return product(
            x, weight, bias, self.use_2cta, self.batch_invariant, self.max_sms, self.was_float32
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Step aside if a library such as torchao gives the layer a weight of its own class."""
        super().register_parameter(name, param)
        if name == "weight" and param is not None and (reason := obstacles.in_class_of(param)):
            warnings.warn(f"a converted layer goes back to PyTorch, since {reason}", stacklevel=3)
            self.restore()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        if name == "weight":
            self.is_plain = False

    def stand_ins(self, dtype: torch.dtype | None) -> Iterator[StandIn]:
        limits = Limits(self.use_2cta, self.batch_invariant, self.max_sms)
        has_bias = self.has_bias()
        if (held := self.quantized()) is not None:
            n, k = held.shape[::-1] if self.is_transposed else held.shape
            function, outlines = quantized_product.Product(held.activations), (held.outline, None)
            layouts = (None, (n,) if has_bias else None), (None, (1,) if has_bias else None)
            yield StandIn(function, k, dtype or held.dtype, *layouts, limits, outlines=outlines)
            return
        stored = max(obstacles.tensors_of(self), key=Tensor.numel)
        if dtype is None:
            # Our kernels get a float32 layer's calls under TF32, or else only under autocast.
            is_lowered = stored.dtype == torch.float32 and not _allows_tf32()
            dtype = torch.bfloat16 if is_lowered else stored.dtype
        for weight in _local_weights(self.weight_shape(), stored):
            weight = weight.t() if self.is_transposed else weight
            n, k = weight.shape
            shapes = (n, k), (n,) if has_bias else None
            strides = weight.stride(), (1,) if has_bias else None
            yield StandIn(linear, k, dtype, shapes, strides, limits)

    def weight_and_bias(self: Any) -> tuple[Any, Tensor | None]:
        """As `linear` takes them."""
        if not self.is_plain and (held := self.quantized()) is not None:
            return held.tensor(), self.bias
        return self.weight.t() if self.is_transposed else self.weight, self.bias

    def outcome_of_fusing(self, text: str) -> Outcome:
        """The report's entry for a module that is fused with this layer, and runs as `text`."""
        device = obstacles.device_of(self) or torch.device("meta")
        if self.was_float32 and not takes(torch.float32, device):
            return Outcome(False, f"it is float32: it becomes {text} once its layers' calls move")
        return Outcome(True, text)

    def has_bias(self) -> bool:
        return "bias" in getattr(self, "parametrizations", ()) or self.bias is not None

    def weight_shape(self) -> tuple[int, int]:
        """The shape of `weight`, found without computing a parametrized one."""
        raise NotImplementedError


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    use_2cta: bool | None,
    batch_invariant: bool,
    max_sms: int | None,
    was_float32: bool,
) -> Tensor:
    """A layer's forward for any settings and any input, in Python or compiled by TorchScript."""
    if is_scripting():
        if was_float32 and x.dtype == weight.dtype and x.element_size() > 2:
            return F.linear(x, weight, bias)
        return torch.ops.bwkernels.gemm(
            x, weight.t(), bias, None, 1.0, 1.0, None, None, use_2cta, batch_invariant, max_sms
        )
    else:  # TorchScript skips this branch only if it is spelled with `else`.
        return _eager_product(x, weight, bias, use_2cta, batch_invariant, max_sms, was_float32)


def _eager_product(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    use_2cta: bool | None,
    batch_invariant: bool,
    max_sms: int | None,
    was_float32: bool,
) -> Tensor:
    if was_float32 and isinstance(weight, Tensor) and not takes(weight.dtype, x.device):
        return F.linear(x, weight, bias)
    rows = rows_of(x) if x.is_nested else x
    limits: dict[str, Any]
    limits = {"use_2cta": use_2cta, "batch_invariant": batch_invariant, "max_sms": max_sms}
    y: Tensor | None
    if not isinstance(weight, QuantizedWeight):
        y = linear(rows, weight, bias, **limits)
    elif (y := quantized_shortcut.run(rows, [(weight, bias)], None, limits)) is None:
        y = quantized_product.product(rows, weight.tensor(), bias, weight.activations, limits)
    return nested_like(x, y) if x.is_nested else y


def may_be_bypassed(layer: Any, x: Any) -> bool:
    """Whether a fused product may use the layer's weight, in place of a call that is given `x`."""
    if not isinstance(layer, Layer) or obstacles.is_hooked(layer):
        return False
    if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "placements"):  # That is a DTensor.
        return False
    if not layer.is_plain and (held := layer.quantized()) is not None:
        is_half = x.dtype in obstacles.HALVES or autocast_dtype(x.device) is not None
        return is_half and (held.activations is None or not needs_grad(x, layer.bias))
    # A parametrization may change its state when it runs, so this does not read `layer.weight`.
    return not layer.was_float32 or takes(x.dtype, x.device)


def takes(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether our kernels would take a weight of this dtype now, given autocast and TF32."""
    if dtype != torch.float32:
        return dtype in obstacles.HALVES
    return autocast_dtype(device) is not None or _allows_tf32()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast lowers to on `device`. Meta tensors follow CUDA's, or else the CPU's."""
    for kind in ("cuda", "cpu"):
        if device.type in (kind, "meta") and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return None


@constant_while_compiling  # The compiler cannot trace the switch, but compiles anew if it changes.
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def rows_of(nested: Tensor) -> Tensor:
    """The sequences of a nested tensor, one after another in a dense one."""
    if nested.layout == torch.jagged:
        return nested.values()
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in nested.unbind()])


def nested_like(nested: Any, rows: Tensor) -> Tensor:
    """The inverse of `rows_of`, for rows of any width."""
    if nested.layout == torch.jagged:
        ragged = [
            isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in nested.shape
        ]
        return torch.nested.nested_tensor_from_jagged(
            rows, nested.offsets(), nested.lengths(), ragged.index(True)
        )
    shapes = [part.shape[:-1] for part in nested.unbind()]
    parts = zip(torch.split(rows, [shape.numel() for shape in shapes]), shapes, strict=True)
    return torch.nested.as_nested_tensor([x.view(*shape, rows.shape[-1]) for x, shape in parts])


def _local_weights(shape: tuple[int, int], stored: Any) -> list[Tensor]:
    """Meta tensors like each weight that the kernel may be handed.

    A `DTensor` does not say whether it is multiplied in shards, as under tensor parallelism, or
    gathered first, as under FSDP. So each dimension of its mesh is taken both ways.
    """
    if not obstacles.is_dtensor(stored):
        if tuple(stored.shape) == shape:
            return [torch.empty_strided(shape, stored.stride(), device="meta")]
        return [torch.empty(shape, device="meta")]
    shapes = {shape}
    for count, placement in zip(stored.device_mesh.shape, stored.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            wholes = [torch.empty(each, device="meta") for each in shapes]
            shapes |= {(x.size(0), x.size(1)) for w in wholes for x in w.chunk(count, dim)}
    return [torch.empty(each, device="meta") for each in sorted(shapes)]
