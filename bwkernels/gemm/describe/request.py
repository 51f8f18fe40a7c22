"""The arguments of one call of `gemm`, and the tensors among them."""

import operator
from typing import Any, NamedTuple

import torch

from bwkernels import torch_private
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.describe.operands import Operand
from bwkernels.gemm.spec.epilogue import ADDENDS, NUMBERS, Addend, extra_name, output_name
from bwkernels.gemm.spec.program import GATED, Program
from bwkernels.gemm.spec.row_sums import ROW_SUMS
from bwkernels.gemm.spec.softmax import RECORDS, Softmax
from bwkernels.gemm.spec.stack import part_name
from bwkernels.quant.tensor import QuantizedTensor

_addends = operator.attrgetter(*(addend.name for addend in ADDENDS))
_numbers = operator.attrgetter(*NUMBERS)


class Request(NamedTuple):
    """`bwkernels.gemm` describes each field. Callers rely on the order: add new ones at the end."""

    a: Operand
    b: Operand
    use_2cta: bool | None = None
    bias: torch.Tensor | None = None
    c: torch.Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | Program | None = None
    out: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    batch_invariant: bool = False
    max_sms: int | None = None
    config: GemmConfig | None = None
    softmax: Softmax | None = None  # Only `linear_cross_entropy` sets these two.
    softmax_records: torch.Tensor | None = None
    extras: tuple[torch.Tensor | float, ...] = ()
    more_outs: tuple[torch.Tensor, ...] = ()  # For the activation's outputs after the first.
    interleaved: bool = False  # Whether gate and up are the even and the odd columns, not halves.
    b_up: Operand | None = None  # If these are given, `b` and `bias` are those of the gate alone.
    bias_up: torch.Tensor | None = None
    offs: torch.Tensor | None = None  # The ends of the groups, as `bwkernels.grouped_mm` has them.
    # One of these may pick an operand's lines along the ragged dimension, as `a[a_index]` would.
    a_index: torch.Tensor | None = None
    b_index: torch.Tensor | None = None
    zero_tail: bool = True  # Whether the result is zeroed past the last offset, or left as it is.
    row_sums: torch.Tensor | None = None  # Only `moe` sets this: see `spec.row_sums`.
    out_format: str | None = None  # With this, the result is a `QuantizedTensor`.
    b_rest: tuple[Operand, ...] = ()  # Weights that continue `b`: see `describe.stacking`.
    # Whether the result is added to a float32 `out`. L2 does that, which spares the SMs reading
    # `out`. Each element gets one addition, which may flush subnormal numbers to zero.
    accumulates: bool = False

    @property
    def is_gated(self) -> bool:
        """Whether the activation takes a gate and an up part before its extras."""
        if isinstance(self.activation, Program):
            return self.activation.arguments == 2 + len(self.extras)
        return self.activation in GATED

    def addends(self) -> list[tuple[Addend, torch.Tensor]]:
        """The addends that are given, each with its row of the table."""
        return [pair for pair in zip(ADDENDS, _addends(self), strict=True) if pair[1] is not None]

    def numbers(self) -> tuple[float, ...]:
        """The `NUMBERS`, and then the extras that are no tensors."""
        if not self.extras:
            return _numbers(self)
        return *_numbers(self), *[x for x in self.extras if not isinstance(x, torch.Tensor)]

    def tensor_extras(self) -> dict[str, torch.Tensor]:
        return {extra_name(i): x for i, x in enumerate(self.extras) if isinstance(x, torch.Tensor)}

    def outputs(self) -> dict[str, torch.Tensor]:
        """The tensors that the caller has given to be written. If `out` is one, it comes last."""
        found = {output_name(i): tensor for i, tensor in enumerate(self.more_outs, 1)}
        return found if self.out is None else found | {"out": self.out}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor by its name: those of a and of b, the other inputs, and the `outputs`."""
        a, b = self.a, self.b
        is_quantized = isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor)
        found: dict[str, Any] = named_tensors(a=a, b=b) if is_quantized else {"a": a, "b": b}
        for name, place in _PLACES:
            if self[place] is not None:
                found[name] = self[place]
        has_up = self.b_up is not None or self.bias_up is not None
        if has_up or self.extras != () or self.more_outs != () or self.b_rest != ():
            _check_tuples(extras=self.extras, more_outs=self.more_outs, b_rest=self.b_rest)
            found.pop("out", None)
            found |= named_tensors(**{part_name(i): x for i, x in enumerate(self.b_rest, 1)})
            found |= named_tensors(b_up=self.b_up, bias_up=self.bias_up)
            found |= self.tensor_extras() | self.outputs()
        return found

    def with_tensors(self, tensors: dict[str, Any]) -> "Request":
        """The same request, with other tensors under some of the names of `tensors()`."""
        outs, parts = enumerate(self.more_outs, 1), enumerate(self.b_rest, 1)
        return self._replace(
            **{name: tensor for name, tensor in tensors.items() if name in self._fields},
            extras=tuple(tensors.get(extra_name(i), x) for i, x in enumerate(self.extras)),
            more_outs=tuple(tensors.get(output_name(i), x) for i, x in outs),
            b_rest=tuple(tensors.get(part_name(i), x) for i, x in parts),
        )

    def lazy_tensors(self) -> dict[str, str]:
        """The tensors whose values are not what their memory holds, each with the reason."""
        lazy = {}
        for name, tensor in self.tensors().items():
            if tensor.is_neg():
                lazy[name] = "its negative bit is set"
            elif torch_private.is_zero_tensor(tensor):  # Some of PyTorch's gradients are.
                lazy[name] = "it stands for zeros and has no memory"
        return lazy


_PLACES = [
    (name, Request._fields.index(name))
    for name in (*(x.name for x in ADDENDS), "offs", "a_index", "b_index", RECORDS, ROW_SUMS, "out")
]


def _check_tuples(**arguments: Any) -> None:
    for name, given in arguments.items():
        if not isinstance(given, tuple | list):
            raise TypeError(f"{name} must be a tuple, got {type(given).__name__}")


def named_tensors(**arguments: Operand | None) -> dict[str, torch.Tensor]:
    """Give each tensor a name. A quantized `a` has "a", "a.scales" and "a.tensor_scale"."""
    found: dict[str, torch.Tensor] = {}
    for name, given in arguments.items():
        if isinstance(given, QuantizedTensor):
            found[name], found[name + ".scales"], tensor_scale = given.stored
            if tensor_scale is not None:
                found[name + ".tensor_scale"] = tensor_scale
        elif given is not None:
            found[name] = given
    return found
