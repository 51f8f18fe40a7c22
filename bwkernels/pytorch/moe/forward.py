"""The forward pass of `moe`: the sort, two grouped products, and the sum of each token's rows."""

import operator
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.experts import kernels
from bwkernels.experts.kernels import Routing
from bwkernels.gemm import api
from bwkernels.gemm.describe import quantizing, validation
from bwkernels.gemm.describe.operands import scales_sums
from bwkernels.gemm.describe.request import Request, named_tensors
from bwkernels.gemm.launch import memo
from bwkernels.gemm.launch.call import Call
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.pytorch import shortcut
from bwkernels.pytorch.epilogue.product import program_of
from bwkernels.pytorch.mlp.forward import Settings, naming, with_sums
from bwkernels.pytorch.moe.layer import IDENTITY, Layer, check, sums_of
from bwkernels.pytorch.options import NO_ADDENDS
from bwkernels.pytorch.quantized import details_of
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.runtime.targets import Target, target_for


class _Role(NamedTuple):
    """What a product's tensors are called here."""

    a: str
    b: str
    bias: str

    def naming(self) -> AbstractContextManager[None]:
        return naming(f"moe, a is {self.a} and b is {self.b}.mT")


_FIRST, _SECOND = _Role("x", "gate_up", "gate_up_bias"), _Role("hidden", "down", "down_bias")


def forward(layer: Layer, settings: Settings, keeps_sums: bool) -> Sequence[Tensor]:
    """The result, the `Routing`, and if `keeps_sums`, what the activation received.

    The tokens have one dimension, and nothing watches the call.
    """
    launches: Any = recalled(layer, settings, keeps_sums)
    if launches is None:
        check(layer, settings, sums_of(settings))
        if any(map(is_lazy, layer)):
            return forward(Layer(*map(in_memory, layer)), settings, keeps_sums)
        for name, tensor in named_tensors(**layer._asdict()).items():
            validation.check_storage(name, tensor)
        outputs, requests = planned(layer, settings, keeps_sums)
        if (target := target_of(layer)) is None or layer.is_empty:
            return [output.zero_() for output in outputs]
        launches = _Launches(target, layer, settings, *requests)
        memo.remember(_key(layer, settings, keeps_sums), layer.parts(), launches)
    return launches(layer.parts())


def recalled(layer: Layer, settings: Settings, keeps_sums: bool) -> Any:
    """The launches of an earlier `forward`, or None. They take the layer's `parts`."""
    try:
        return memo.recall(_key(layer, settings, keeps_sums), layer.parts())
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None  # The checks will say what is wrong.


def _key(layer: Layer, settings: Settings, keeps_sums: bool) -> Hashable:
    return shortcut.way_of("moe", *settings), keeps_sums, layer.x.shape, *map(_kind_of, layer)


def _kind_of(given: Any) -> Hashable:
    if isinstance(given, QuantizedTensor):
        return given.stored.tensor_scale is None, *details_of(given)[2:]
    return given is None


def planned(
    layer: Layer, settings: Settings, keeps_sums: bool
) -> tuple[list[Tensor], tuple[Request, Request]]:
    """For a checked layer: tensors like those that `forward` gives, and its two products."""
    index, (experts, columns, width) = layer.top_k_index, layer.down.shape
    routing = Routing.empty(index, experts, index.numel())
    hidden, *sums = (
        index.new_empty(index.numel(), width, dtype=layer.dtype)
        for _ in range(1 + keeps_sums * sums_of(settings))
    )
    activation = program_of(settings.activation)
    first = grouped(layer.x, layer.gate_up.mT, routing, settings)._replace(
        a_index=routing.tokens,
        bias=layer.gate_up_bias,
        activation=with_sums(activation or program_of(IDENTITY)) if keeps_sums else activation,
        interleaved=settings.interleaved,
        more_outs=tuple(sums),
    )
    second = grouped(hidden, layer.down.mT, routing, settings)._replace(bias=layer.down_bias)
    if scales_sums(*layer[:3]) and not keeps_sums:  # Then both products can run in fp8.
        stored = quantizing.new_stored(hidden, hidden.shape)
        first = first._replace(out_format="fp8_group")
        second = second._replace(a=quantizing.assembled(stored, width))
    for request, role in ((first, _FIRST), (second, _SECOND)):
        with role.naming():
            validation.check_types(request)
    return [hidden.new_empty(index.shape[0], columns), *routing, *sums], (first, second)


def grouped(a: Any, b: Any, routing: Routing, settings: Settings) -> Request:
    """A product with a group for each expert. Nothing reads the rows that follow the last one's."""
    request = settings.options().request(a, b, NO_ADDENDS)
    return request._replace(offs=routing.ends, zero_tail=False)


def target_of(layer: Layer) -> Target | None:
    try:
        return target_for(layer.x.device)
    except ValueError as error:
        raise ValueError(str(error).replace("a and b are", "x is")) from None


def is_lazy(tensor: Any) -> bool:
    """Whether a tensor's values are not what its memory holds."""
    return isinstance(tensor, Tensor) and (tensor.is_neg() or torch_private.is_zero_tensor(tensor))


def in_memory(tensor: Any) -> Any:
    return torch.empty_like(tensor).copy_(tensor.detach()) if is_lazy(tensor) else tensor


def _prepared(request: Request, role: _Role, known: list[str]) -> tuple[Prepared, Any]:
    """A product's call, and what picks its tensors from those with the `known` names.

    It reads only a weight's address, so that is not transposed again.
    """
    tensors, ours = request.tensors(), role._asdict()
    with role.naming():
        call = api.call_for(request, tensors)
    names = [name.partition(".") for name in tensors]
    places = [known.index(ours.get(x, x) + dot + part) for x, dot, part in names]
    return call.unchecked if isinstance(call, Call) else call, operator.itemgetter(*places)


class _Launches:
    """All four launches, prepared. The first runs only once all have been found possible."""

    def __init__(
        self, target: Target, layer: Layer, settings: Settings, first: Request, second: Request
    ) -> None:
        known = [*named_tensors(**layer._asdict()), "offs", "a_index", *first.outputs()]
        self._first, self._for_first = _prepared(first, _FIRST, known)
        known += named_tensors(hidden=second.a)
        self._second, self._for_second = _prepared(second, _SECOND, known)
        self._for_sort = operator.itemgetter(*map(known.index, ("top_k_index", "top_k_weights")))
        self._is_hidden_quantized = first.out_format is not None
        index, max_sms = layer.top_k_index, settings.max_sms
        self._sums = [target.allocator(like) for like in first.outputs().values()]
        self._sort = kernels.Sort(target, index, layer.top_k_weights, layer.down.shape[0], max_sms)
        self._combine = kernels.Combine(target, layer.dtype, layer.x.shape, index.shape[1], max_sms)

    def __call__(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        ends, tokens, weights, rows = self._sort(*self._for_sort(parts))
        sums = [allocate(ends) for allocate in self._sums] if self._sums else ()
        known = [*parts, ends, tokens, *sums]
        hidden: Any = self._first(self._for_first(known), shortcut.ONES)
        known += hidden.stored if self._is_hidden_quantized else (hidden,)
        products = self._second(self._for_second(known), shortcut.ONES)
        return self._combine(products, rows, weights), ends, tokens, weights, rows, *sums
