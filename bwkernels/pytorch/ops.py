"""`torch.ops.bwkernels.gemm` and `gemm_out`, for whatever traces or intercepts a call."""

from typing import Any

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.gemm import api
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.request import Request
from bwkernels.pytorch import autocast, batching, derivatives, shortcut
from bwkernels.pytorch.options import (
    SCHEMA,
    Addends,
    Maybe,
    Options,
    pack,
    pack_addends,
    unpack,
    unpack_addends,
)
from bwkernels.pytorch.watchers import is_unwatched, needs_grad
from bwkernels.torch_private import is_any_autocast_enabled

# `torch.library.custom_op` would add five times as much to the cost of a call.
_library = torch.library.Library("bwkernels", "DEF")  # type: ignore[no-untyped-call]
for _schema in (
    f"gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, {SCHEMA}) -> Tensor",
    f"gemm_out(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, {SCHEMA})"
    " -> ()",
):
    _library.define(_schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
_GEMM, _GEMM_OUT = torch.ops.bwkernels.gemm.default, torch.ops.bwkernels.gemm_out.default


def multiply(a: Tensor, b: Tensor, addends: Addends, options: Options) -> Tensor:
    return _GEMM(a, b, *pack(addends, options.to_schema()))


def multiply_into(out: Tensor, a: Tensor, b: Tensor, addends: Addends, options: Options) -> None:
    _GEMM_OUT(out, a, b, *pack(addends, options.to_schema()))


def _request(out: Maybe, a: Tensor, b: Tensor, *values: Any) -> Request:
    addends, options = unpack(values)
    return options.request(a, b, addends, out)


def _gemm(a: Tensor, b: Tensor, bias: Maybe = None, *values: Any) -> Tensor:
    way = "operator", *values
    if (result := shortcut.repeat(a, b, None, bias, way)) is None:
        request = _request(None, a, b, bias, *values)
        result = api.gemm(*request)
        if not _holds_a_tensor(way):
            _remember(request, way)
    return result


def _before_dispatcher(
    usual: Any, a: Tensor, b: Tensor, bias: Maybe = None, *values: Any, **named: Any
) -> Tensor:
    """Spare a compiled graph the trip through the dispatcher, which takes as long as a launch."""
    way = "before the dispatcher", *values, *named, *named.values()
    if (result := shortcut.repeat(a, b, None, bias, way)) is None:
        result = usual(a, b, bias, *values, **named)
        if not _holds_a_tensor(way) and _goes_straight_to_the_kernel(a, b, bias):
            given = torch_private.named_arguments(_GEMM, (a, b, bias, *values)) | named
            _remember(_request(None, *given.values()), way)
    return result


def _holds_a_tensor(way: tuple[Any, ...]) -> bool:
    """Such a call, as one with `c`, is never remembered, and so would pay for the try each time."""
    return any(isinstance(value, Tensor) for value in way)


def _goes_straight_to_the_kernel(*tensors: Maybe) -> bool:
    if not is_unwatched(*tensors) or needs_grad(*tensors) or is_any_autocast_enabled():
        return False
    return all(x is None or torch_private.is_ordinary(x) for x in tensors)


def _remember(request: Request, way: tuple[Any, ...]) -> None:
    if request.numbers() == shortcut.ONES:
        shortcut.remember(request, way)


def _gemm_out(out: Tensor, *inputs: Any) -> None:
    api.gemm(*_request(out, *inputs))


def _fake_gemm(a: Tensor, *inputs: Any) -> Tensor:
    if not isinstance(a, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _gemm(a, *inputs)
    shape, dtype = validation.check(_request(None, a, *inputs))
    return a.new_empty(shape, dtype=dtype)


def _fake_gemm_out(out: Tensor, *inputs: Any) -> None:
    if isinstance(out, torch_private.FakeTensor):
        validation.check(_request(out, *inputs))
    else:
        _gemm_out(out, *inputs)


def _autocast_gemm(a: Tensor, b: Tensor, *values: Any) -> Tensor:
    addends, options = unpack(values)
    tensors = autocast.cast(a, b, addends, options.out_dtype)
    with torch_private.without_autocast():
        return multiply(*tensors, options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    addends, options = unpack(inputs[2:])
    derivatives.save(ctx, (*inputs[:2], *addends), options, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    operands, rest = ctx.needs_input_grad[:2], ctx.needs_input_grad[2:]
    grads = derivatives.backward(multiply, ctx, grad, (*operands, *unpack_addends(rest)))
    return *grads[:2], *pack_addends(grads[2:], len(rest))


def _batched_gemm(
    info: Any, dims: tuple[int | None, ...], a: Tensor, b: Tensor, *values: Any
) -> tuple[Tensor, int]:
    addends, options = unpack(values)
    mapped = list(zip((a, b, *addends), (*dims[:2], *unpack_addends(dims[2:])), strict=True))
    return batching.multiply_mapped(multiply, mapped, info.batch_size, options), 0


torch_private.put_before_dispatcher(_GEMM, _before_dispatcher)
for _name, _key, _kernel in (
    ("gemm", "CompositeExplicitAutograd", _gemm),
    ("gemm_out", "CompositeExplicitAutograd", _gemm_out),
    ("gemm", "AutocastCUDA", _autocast_gemm),
    ("gemm", "AutocastCPU", _autocast_gemm),
):
    _library.impl(_name, _kernel, _key)  # type: ignore[no-untyped-call]
torch.library.register_fake(_GEMM, _fake_gemm, lib=_library)
torch.library.register_fake(_GEMM_OUT, _fake_gemm_out, lib=_library)
torch.library.register_autograd(_GEMM, _backward, setup_context=_save, lib=_library)
torch.library.register_vmap(_GEMM, _batched_gemm, lib=_library)
