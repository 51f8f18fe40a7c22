"""`gemm` without autograd: describe the tensors, choose a kernel, launch it.

docs/call.md follows one call through these steps.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.describe import operands, validation
from bwkernels.gemm.describe.problem import describe
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.explain import Plan, explain
from bwkernels.gemm.launch import memo, resizing
from bwkernels.gemm.launch.call import Call, EmptyCall, with_scales
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.retired import traits
from bwkernels.runtime.targets import target_for

__all__ = ["Plan", "Request", "call_for", "explain", "forget_calls", "gemm", "prepared", "traits"]

forget_calls, shortcuts = memo.forget, memo.entries  # Their earlier names.
_options = operator.attrgetter(
    *("use_2cta", "activation", "out_dtype", "batch_invariant", "max_sms", "config"),
    *("softmax", "interleaved", "zero_tail", "out_format", "accumulates"),
)


def gemm(*arguments: Any, **keywords: Any) -> torch.Tensor:
    """Multiply, with the fields of a `Request` as the arguments.

    With an `out_format`, the result is a `QuantizedTensor` in spite of its annotation.
    """
    request = Request(*arguments, **keywords)
    tensors = request.tensors()
    return call_for(request, tensors)((*tensors.values(),), request.numbers())


def call_for(request: Request, tensors: dict[str, torch.Tensor]) -> Prepared:
    """The prepared call for a request and its `tensors()`, from the memo if it is there."""
    key, given = None, tuple(tensors.values())
    try:
        if call := resizing.recall(key := _key(request, tensors), given):
            return call
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        key = None  # The checks will say what is wrong.
    result = validation.checked_result(request)
    if lazy := request.lazy_tensors():
        return lambda *_: _gemm_of_lazy(request, lazy)
    call = _prepare(request, result)
    if request.out_format is not None:
        call = with_scales(call, request, result)
    if operands.element_of(request.a) == torch.float32:
        call = _only_under_tf32(call)
    if key is not None:
        resizing.remember(key, given, call)
    return call


def prepared(*arguments: Any, **keywords: Any) -> Callable[..., torch.Tensor]:
    """`call_for` in its earlier form: the result takes a, b, bias, c, alpha, beta and out."""
    first = Request(*arguments, **keywords)
    call, names = call_for(first, first.tensors()), "a b bias c alpha beta out".split()  # noqa: SIM905

    def repeat(*values: Any) -> torch.Tensor:
        request = first._replace(**dict(zip(names, values, strict=True)))
        return call(tuple(request.tensors().values()), request.numbers())

    return repeat


def _prepare(request: Request, result: torch.Tensor) -> Prepared:
    target = target_for(request.a.device)
    if target is None or result.numel() == 0:
        return EmptyCall(request, result)
    validation.check_allocated(request)
    problem, copies = describe(request, result, target.device.arch)
    choice = heuristics.choose(problem, target.device, request)
    call = Call(request, result, problem, copies, choice, target)
    call.resize = resizing.resize_of(call, request, problem, target.device)
    return call


def _key(request: Request, tensors: dict[str, torch.Tensor]) -> Hashable:
    """All that preparing a call reads, but for what the memo itself compares of each tensor."""
    a, b, options, alpha, beta = (
        request.a,
        request.b,
        _options(request),
        request.alpha,
        request.beta,
    )
    # The types are there because 1, 1.0 and True are equal, but not all of them are valid.
    types = type(request.use_2cta), type(request.batch_invariant), type(request.max_sms)
    numbers = type(alpha), type(beta), alpha == 1, beta == 0
    key: Hashable = tuple(tensors), tensors["b"].shape, options, types, numbers
    if isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        key = key, *map(_format_of, (a, b, request.b_up, *request.b_rest))
    if request.extras:
        key = key, *map(type, request.extras)
    if request.out is not None or request.more_outs:
        # An input that is an output itself changes how the result is stored.
        starts = [tensor.data_ptr() for tensor in tensors.values()]
        key = key, *map(starts.index, starts)
    return key


def _format_of(operand: operands.Operand | None) -> Hashable:
    if not isinstance(operand, QuantizedTensor):
        return None
    return operand.recipe.spelled(), operand.k, operand.transposed, operand.has_clean_padding


def _gemm_of_lazy(request: Request, lazy: Iterable[str]) -> torch.Tensor:
    """Multiply real copies of the tensors whose values are not what their memory holds."""
    given = request.tensors()
    stored: dict[str, Any] = {
        name: torch.empty_like(given[name]).copy_(given[name].detach()) for name in lazy
    }
    result = gemm(*request.with_tensors(stored))
    for name in stored.keys() & request.outputs().keys() - {"out"}:
        given[name].copy_(stored[name])
    return given["out"].copy_(result) if "out" in stored else result


def _only_under_tf32(call: Prepared) -> Prepared:
    """Wrap `call` so that it checks PyTorch's TF32 switch each time.

    The switch is not in the memo's key, which keeps other dtypes fast.
    """

    def checked(tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> torch.Tensor:
        operands.check_tf32("a")
        return call(tensors, numbers)

    return checked
