"""`mlp`, its autograd Function, and its operator `torch.ops.bwkernels.mlp`."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bwkernels import torch_private
from bwkernels.gemm.describe.operands import FLOATS, Operand
from bwkernels.pytorch import autocast, shortcut
from bwkernels.pytorch.epilogue import calls, quantizing
from bwkernels.pytorch.epilogue.gated import Activation
from bwkernels.pytorch.epilogue.gradients import needs_plain_operators
from bwkernels.pytorch.epilogue.product import Bias, Weight, parts_of, resolve
from bwkernels.pytorch.functional import linear
from bwkernels.pytorch.mlp.backward import backward
from bwkernels.pytorch.mlp.forward import (
    Settings,
    Tensors,
    check,
    checked_requests,
    first_product,
    forward,
    hidden_format,
    recalled,
)
from bwkernels.pytorch.options import Maybe
from bwkernels.pytorch.watchers import PLAIN, is_under_any_transform, is_unwatched, needs_grad

_TRACED = (*PLAIN, torch_private.FakeTensor)
_COUNT = len(Tensors._fields)

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
# Its arguments are `Tensors` and `Settings`. It gives the result, and what the activation received.
_library.define(  # type: ignore[no-untyped-call]
    "mlp(Tensor x, Tensor up, Tensor? up_bias, Tensor? second_up, Tensor? second_bias, "
    "Tensor down, Tensor? down_bias, str activation, bool interleaved, bool? use_2cta, "
    "bool batch_invariant, int? max_sms) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
_MLP = torch.ops.bwkernels.mlp.default


def mlp(
    x: Operand,
    up: Weight,
    down: Operand,
    *,
    activation: Activation = "swiglu",
    up_bias: Bias = None,
    down_bias: Maybe = None,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """`linear(linear(x, up, up_bias, activation=activation), down, down_bias)`, in two launches.

    For its gradients it keeps only `x` and what the activation received, and its backward pass
    runs no elementwise kernel. `gemm` describes the last three arguments and the errors.

    Args:
        x: `(..., H)`. If it is in `fp8_group`, and `down` in `fp8_block` or `fp8_group`, the first
            product writes its result in `fp8_group` too.
        up: `(I, H)`. With a gated activation it is `(2I, H)` with the gate's rows first, or a pair
            of `(I, H)` tensors: the gate's, then the up part's.
        down: `(O, I)`.
        activation: A name, a function or a `Gated`, as for `gemm`.
        up_bias: One value for each row of `up`. It may be a pair too.
        down_bias: `(O,)`.
    """
    function, extras, interleaved = resolve(activation, (), x)
    (gate, second_up), (bias, second_bias) = parts_of("up", up), parts_of("up_bias", up_bias)
    given = x, gate, bias, second_up, second_bias, down, down_bias
    options = function, interleaved, use_2cta, batch_invariant, max_sms
    casts = torch_private.is_any_autocast_enabled()
    if not casts and len(extras) == 0 and (y := _repeated(given, options)) is not None:
        return y
    tensors, settings = Tensors(*given), Settings(*options)
    if casts:
        x, down, others = autocast.cast(x, down, (*tensors[1:5], down_bias), None)
        tensors = Tensors(x, others[0], others[1], others[2], others[3], down, others[4])
    if function is not None and len(extras) == 0:
        if is_unwatched(*tensors):
            if not (records := needs_grad(*tensors)) or _has_fused_backward(tensors):
                return _remembered(tensors, settings, records)
        elif _suits_the_operator(tensors):
            if not is_dynamo_compiling() and type(x) in PLAIN:
                check(tensors, settings)  # The schema's own errors would say less.
            return _MLP(*tensors, *settings)[0]
    if not is_dynamo_compiling() and not isinstance(x, torch_private.FakeTensor):
        check(tensors, settings, extras)
    return _as_two_layers(tensors, settings, extras)


def _repeated(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor | None:
    """The result by one look in the memo, if a call like this one has been `_remembered`."""
    if is_dynamo_compiling() or torch_private.is_observed():
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    results = shortcut.repeat_whole(_way(tensors, options), given)
    if results is None:
        return None
    # Autograd hears of the launches only now, so that the GPU need not wait for that.
    return results[0] if len(results) == 1 else _record(options, results, *tensors)


def _remembered(tensors: Tensors, settings: Settings, records: bool) -> Tensor:
    """The result of plain tensors that nothing watches. `records` says whether autograd does."""
    y = _record(settings, None, *tensors) if records else forward(tensors, settings, False)[0]
    if not torch_private.is_any_autocast_enabled():  # Its casts have to be made for every call.
        given = [tensor for tensor in tensors if tensor is not None]
        shortcut.remember_whole(
            _way(tensors, settings), given, recalled(tensors, settings, records)
        )
    return y


def _way(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Hashable:
    absent = [tensor is None for tensor in tensors]
    return shortcut.way_of("whole mlp", *options), torch.is_grad_enabled(), *absent


def _has_fused_backward(tensors: Tensors) -> bool:
    """Whether a gradient passes through the activation, and all products have one dtype."""
    x, up, down = tensors.x, tensors.up, tensors.down
    return (
        x is not None
        and up is not None
        and down is not None
        and needs_grad(*tensors[:5])
        and x.dtype == up.dtype == down.dtype
        and x.dtype in FLOATS
        and up.dim() == down.dim() == 2
        and up.numel() * down.numel() > 0
    )


def _suits_the_operator(tensors: Tensors) -> bool:
    """Tensor subclasses and `torch.func` have rules for each layer, and none for the whole."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _TRACED:
            return False
    return not is_under_any_transform() and _has_fused_backward(tensors)


def _as_two_layers(tensors: Tensors, settings: Settings, extras: tuple[Any, ...] = ()) -> Tensor:
    limits: dict[str, Any] = {
        "use_2cta": settings.use_2cta,
        "batch_invariant": settings.batch_invariant,
        "max_sms": settings.max_sms,
    }
    hidden: Operand
    if out_format := hidden_format(tensors, extras):
        hidden = quantizing.multiply(first_product(tensors, settings, extras), out_format)
    elif settings.activation is None:
        hidden = linear(tensors.x, tensors.up, tensors.up_bias, **limits)
    else:
        hidden = calls.multiply(first_product(tensors, settings, extras))
    return linear(hidden, tensors.down, tensors.down_bias, **limits)


def _gradients(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> Sequence[Maybe]:
    saved = ctx.saved_tensors
    tensors, sums = Tensors(*saved[:_COUNT]), saved[_COUNT:]
    if not needs_plain_operators(grad):
        return backward(tensors, sums, ctx.settings, grad, Tensors(*wanted))
    # The saved sums have no history. The views tell apart two uses of one tensor.
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = Tensors(*(None if x is None else x.view_as(x) for x in tensors))
        result = _as_two_layers(tensors, ctx.settings)
    inputs = [tensor for tensor, wants in zip(tensors, wanted, strict=True) if wants]
    grads = iter(torch.autograd.grad(result, inputs, grad, create_graph=keeps_graph))
    return [next(grads) if wants else None for wants in wanted]


class _Mlp(torch.autograd.Function):
    """Eager autograd, without the dispatcher's two trips into Python."""

    @staticmethod
    def forward(ctx: Any, options: Any, results: Any, *tensors: Maybe) -> Tensor:
        ctx.settings = settings = Settings(*options)
        result, *sums = results or forward(Tensors(*tensors), settings, True)
        ctx.save_for_backward(*tensors, *sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        return None, None, *_gradients(ctx, grad, ctx.needs_input_grad[2:])


def _mlp(*arguments: Any) -> list[Tensor]:
    return list(forward(Tensors(*arguments[:_COUNT]), Settings(*arguments[_COUNT:]), True))


def _fake_mlp(x: Tensor, *rest: Any) -> list[Tensor]:
    if not isinstance(x, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _mlp(x, *rest)
    tensors = Tensors(x, *rest[: _COUNT - 1])
    first, second = checked_requests(tensors, Settings(*rest[_COUNT - 1 :]))
    sums = [x.new_empty(second.a.shape) for _ in range(1 + first.is_gated)]
    return [x.new_empty((*x.shape[:-1], tensors.down.shape[0])), *sums]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = Settings(*inputs[_COUNT:])


def _backward(ctx: Any, grads: list[Maybe]) -> tuple[Maybe, ...]:
    wanted = ctx.needs_input_grad
    found = () if grads[0] is None else _gradients(ctx, grads[0], wanted[:_COUNT])
    return *found, *[None] * (len(wanted) - len(found))


_record = torch_private.bare_apply(_Mlp)
_library.impl("mlp", _mlp, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(_MLP, _fake_mlp, lib=_library)
torch.library.register_autograd(_MLP, _backward, setup_context=_save, lib=_library)
