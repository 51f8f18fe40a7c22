"""An MLP's tensors, and its two forward launches."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.gemm import api
from bwkernels.gemm.describe import quantizing, validation
from bwkernels.gemm.describe.operands import data_of, scales_sums
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.launch import memo, resizing
from bwkernels.gemm.launch.call import Call
from bwkernels.gemm.spec.program import Program, as_program
from bwkernels.pytorch import shortcut
from bwkernels.pytorch.epilogue.product import Product, check_weight
from bwkernels.pytorch.options import Options, addends_of
from bwkernels.pytorch.watchers import needs_grad
from bwkernels.runtime.targets import target_for

_passed: set[Hashable] = set()


class Tensors(NamedTuple):
    """An MLP's tensors, in the order in which its two launches take those that are there."""

    x: Any
    up: Any  # Of a pair, this is the gate's weight,
    up_bias: Any
    second_up: Any  # and this the up part's.
    second_bias: Any
    down: Any
    down_bias: Any


class Settings(NamedTuple):
    activation: str | None  # A name or a trace.
    interleaved: bool
    use_2cta: bool | None
    batch_invariant: bool
    max_sms: int | None

    def options(self, activation: str | None = None, dtype: torch.dtype | None = None) -> Options:
        return Options(1, 1, activation, dtype, *self.limits())

    def limits(self) -> tuple[bool | None, bool, int | None]:
        return self.use_2cta, self.batch_invariant, self.max_sms


def first_product(tensors: Tensors, settings: Settings, extras: tuple[Any, ...] = ()) -> Product:
    x, up, up_bias, second_up, second_bias = tensors[:5]
    options, b_up = (
        settings.options(settings.activation),
        None if second_up is None else second_up.t(),
    )
    addends = addends_of(bias=up_bias)
    return Product(x, up.t(), addends, options, extras, settings.interleaved, b_up, second_bias)


def hidden_format(tensors: Tensors, extras: tuple[Any, ...] = ()) -> str | None:
    """The format in which the first product hands its result to the second, if it is quantized.

    No gradient flows through a quantized tensor, so it is not if the first product needs one.
    """
    others = [x for x in (tensors.up_bias, tensors.second_bias, *extras) if isinstance(x, Tensor)]
    is_fp8 = scales_sums(tensors.x, tensors.down) and tensors.up.dim() == 2
    return "fp8_group" if is_fp8 and not needs_grad(*others) else None


@contextmanager
def naming(names: str) -> Iterator[None]:
    """Say in a product's error which of the caller's arguments its own stand for."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"{error} (in {names})",)
        raise


def checked_requests(
    tensors: Tensors, settings: Settings, extras: tuple[Any, ...] = ()
) -> tuple[Request, Request]:
    """Check both products before either runs. The second gets a stand-in for the hidden values."""
    seconds = [] if tensors.second_up is None else [("up", tensors.second_up)]
    for name, weight in (("up", tensors.up), *seconds, ("down", tensors.down)):
        check_weight(name, weight)
    with naming("mlp, a is x, b is up.t() and bias is up_bias"):
        first = first_product(tensors, settings, extras).request()
        shape, dtype = validation.check(first)
    with naming("mlp, a is the activation's result, b is down.t() and bias is down_bias"):
        hidden: Any = data_of(tensors.x).new_empty(shape, dtype=dtype)
        if hidden_format(tensors, extras):
            hidden = quantizing.assembled(quantizing.new_stored(hidden, shape), shape[-1])
        addends = addends_of(bias=tensors.down_bias)
        second = settings.options().request(hidden, tensors.down.t(), addends)
        validation.check(second)
    return first, second


def check(tensors: Tensors, settings: Settings, extras: tuple[Any, ...] = ()) -> None:
    """Raise what is wrong with either product, unless tensors like these have passed before."""
    try:
        key = shortcut.way_of("mlp", *settings), *map(_outline, (*tensors, *extras))
        if key in _passed:
            return
    except (AttributeError, TypeError):  # They are no tensors, or their sizes are symbolic.
        key = None
    checked_requests(tensors, settings, extras)
    if len(_passed) >= memo.MAX_ENTRIES:
        _passed.clear()
    _passed.add(key)


def _outline(operand: Any) -> Hashable:
    return None if operand is None else (operand.shape, data_of(operand).dtype, operand.device)


def forward(tensors: Tensors, settings: Settings, keeps_sums: bool) -> Sequence[Tensor]:
    """The result of plain tensors, and if `keeps_sums`, what the activation received."""
    given = [tensor for tensor in tensors if tensor is not None]
    run: Any = recalled(tensors, settings, keeps_sums)
    if run is None:
        run = _Launches(tensors, settings, keeps_sums)
        if run.can_repeat:
            resizing.remember(_key(tensors, settings, keeps_sums), given, run)
    return run(given)


def recalled(tensors: Tensors, settings: Settings, keeps_sums: bool) -> Any:
    """The launches of an earlier `forward`, or None. They take those tensors that are there."""
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        return resizing.recall(_key(tensors, settings, keeps_sums), given)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None  # The checks will say what is wrong.


def _key(tensors: Tensors, settings: Settings, keeps_sums: bool) -> Hashable:
    return shortcut.way_of("mlp", *settings), keeps_sums, *[x is None for x in tensors]


class _Launches:
    """Both prepared calls. They read only a weight's address, so it is not transposed again."""

    def __init__(self, tensors: Tensors, settings: Settings, keeps_sums: bool) -> None:
        first, second = checked_requests(tensors, settings)
        hidden: Any = second.a
        self._sums = keeps_sums * (1 + first.is_gated)
        if keeps_sums:
            outs = tuple(torch.empty_like(hidden) for _ in range(self._sums))
            first = first._replace(activation=with_sums(first.activation), more_outs=outs)
        self._first_inputs = len(first.tensors()) - self._sums
        calls = [api.call_for(request, request.tensors()) for request in (first, second)]
        # Any other call has checks or copies around it, which need the tensors as they were given.
        self.can_repeat = all(isinstance(call, Call) for call in calls)
        target = target_for(hidden.device) if keeps_sums and self.can_repeat else None
        self._new_sums: Any = target and target.allocator(hidden)
        self._requests = None if self.can_repeat else (first, second)
        self._calls: list[Any] = [
            call.unchecked if isinstance(call, Call) else call for call in calls
        ]
        self.resize = resizing.resize_of_all(calls, self._with_calls)

    def _with_calls(self, calls: list[Call]) -> "_Launches":
        launches = copy.copy(self)
        launches._calls = calls
        return launches

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._requests is not None:
            first, second = self._requests
            return api.gemm(*second._replace(a=api.gemm(*first))), *first.more_outs
        sums = [self._new_sums(tensors[0]) for _ in range(self._sums)] if self._sums else ()
        hidden = self._calls[0]((*tensors[: self._first_inputs], *sums), shortcut.ONES)
        return self._calls[1]((hidden, *tensors[self._first_inputs :]), shortcut.ONES), *sums


def with_sums(activation: Any) -> Program:
    """The program that has its arguments as further outputs."""
    program = as_program(activation)
    return Program(" ".join([program.text, *(f"x{i}" for i in range(program.arguments))]))
