"""`linear_cross_entropy`: its operator and its autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from bwkernels import torch_private
from bwkernels.gemm.describe import operands
from bwkernels.loss import chunks, sums
from bwkernels.loss.chunks import Gradients, Settings
from bwkernels.pytorch import autocast, loss_checks
from bwkernels.pytorch.options import Maybe
from bwkernels.pytorch.watchers import is_unrecorded, needs_grad

_NONE_WANTED = (False, False, False)
_FLOAT16_WEIGHT = 2.0**14  # It lifts small probabilities above float16's subnormal range.


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, a chunk of logits at a time.

    The result is float32. It works with autograd, autocast, `torch.compile` and CUDA graphs, and
    the same call always gives the same bits. For a mean or a sum the forward makes the gradients
    too, so call it under `torch.no_grad()` if no backward will follow.

    Args:
        x: `(..., hidden)`: bfloat16, float16, or float32 where PyTorch allows TF32.
        weight: `(vocabulary, hidden)`, of the same dtype.
        target: Class indices, in the shape of `x` less its last dimension. One that is out of
            range, and not `ignore_index`, makes its row's loss and gradient NaN.
        bias: `(vocabulary,)`.
        ignore_index: Rows with this target have no loss, and do not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target's probability that is spread over all classes.
        softcap: Each logit first becomes `softcap * tanh(logit / softcap)`, as in Gemma 2.
        use_2cta: Passed to each product, as for `gemm`. So are `batch_invariant` and `max_sms`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong.
        RuntimeError: The GPU is not supported, or a kernel can be neither found nor compiled.
    """
    limits = use_2cta, batch_invariant, max_sms
    settings = Settings(ignore_index, label_smoothing, softcap, *limits)
    return cross_entropy(x, weight, target, bias, reduction, settings)


def cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Maybe,
    reduction: str,
    settings: Settings,
    divisor: Tensor | None = None,
) -> Tensor:
    """`linear_cross_entropy`. A sum may have a `divisor`, which spares its gradients a rounding."""
    x, weight, (bias,) = autocast.cast(x, weight, (bias,), None)
    loss_checks.check_tensors(x, weight, target, bias)
    loss_checks.check_options(reduction, settings)
    if x.dtype == torch.float32:
        operands.check_tf32("x")
    rows, indices = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).long()
    if reduction == "none":
        return _EachToken.apply(rows, weight, bias, indices, settings).view(target.shape)  # type: ignore[no-untyped-call]
    if reduction == "mean":
        divisor = (indices != settings.ignore_index).sum()
    divisor = x.new_ones((), dtype=torch.float32) if divisor is None else divisor.float()
    wanted = needs_grad(rows), needs_grad(weight), needs_grad(bias)
    if not any(wanted):
        return _run(rows, weight, bias, indices, None, _NONE_WANTED, settings)[0].sum() / divisor
    return _Reduced.apply(rows, weight, bias, indices, divisor, wanted, settings)  # type: ignore[no-untyped-call]


class _Reduced(torch.autograd.Function):
    """A sum of the losses, over a divisor.

    Its gradients are known but for one number, so the forward makes them while it has the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Maybe,
        target: Tensor,
        divisor: Tensor,
        wanted: Sequence[bool],
        settings: Settings,
    ) -> Tensor:
        # Where every target is ignored, the divisor is 0 and the gradients must still be.
        share = torch.where(divisor == 0, 0, 1 / divisor)
        weights, unit = _in_range(share.expand(target.shape), x.dtype)
        losses, *gradients = _run(x, weight, bias, target, weights, wanted, settings)
        ctx.save_for_backward(unit, *gradients)
        ctx.dtypes = _dtypes((x, weight, bias), wanted)
        return losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        _refuse_a_graph()
        unit, *gradients = ctx.saved_tensors
        is_last_use = not is_compiling() and not torch_private.backward_keeps_graph()
        return *_scaled(gradients, grad * unit, ctx.dtypes, is_last_use), None, None, None, None


class _EachToken(torch.autograd.Function):
    """The losses themselves. Their weights come with the backward, which makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, settings: Settings
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, target)
        ctx.settings = settings
        return _run(x, weight, bias, target, None, _NONE_WANTED, settings)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        _refuse_a_graph()
        (x, weight, bias, target), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        weights, unit = _in_range(grad, x.dtype)
        _, *gradients = _run(x, weight, bias, target, weights, wanted, ctx.settings)
        return *_scaled(gradients, unit, _dtypes((x, weight, bias), wanted), True), None, None


def _in_range(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Split the tokens' weights into some that suit `dtype`, and one number to multiply them by."""
    if dtype != torch.float16 or weights.numel() == 0:
        return weights, weights.new_ones(())
    unit = (weights.abs().amax() / _FLOAT16_WEIGHT).clamp_min(torch.finfo(torch.float32).tiny)
    return weights / unit, unit


def _dtypes(inputs: Sequence[Maybe], wanted: Sequence[bool]) -> list[torch.dtype | None]:
    pairs = zip(inputs, wanted, strict=True)
    return [tensor.dtype if tensor is not None and wants else None for tensor, wants in pairs]


def _scaled(
    gradients: Sequence[Tensor],
    factor: Tensor,
    dtypes: Sequence[torch.dtype | None],
    may_overwrite: bool,
) -> list[Maybe]:
    results: list[Maybe] = []
    for gradient, dtype in zip(gradients, dtypes, strict=True):
        if dtype is None:
            results.append(None)
        elif is_unrecorded(gradient, factor):
            results.append(sums.scaled(gradient, factor, dtype, may_overwrite=may_overwrite))
        else:
            results.append((gradient.float() * factor).to(dtype))
    return results


def _refuse_a_graph() -> None:
    if not is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            "linear_cross_entropy has no second derivative: leave create_graph=True away, or use "
            "F.cross_entropy on the result of bwkernels.linear"
        )


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    target: Tensor,
    token_weights: Maybe,
    wanted: Sequence[bool],
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ignored, smoothing, cap, use_2cta, batch_invariant, max_sms = settings
    numbers = ignored, float(smoothing), None if cap is None else float(cap)
    limits = use_2cta, bool(batch_invariant), max_sms
    return _OPERATOR(x, weight, bias, target, token_weights, list(wanted), *numbers, *limits)


def _compute(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    bias, target, token_weights, wanted, *settings = rest
    with torch.no_grad():
        losses, gradients = chunks.losses_and_gradients(
            x, weight, bias, target, token_weights, Gradients(*wanted), Settings(*settings)
        )
    return losses, *gradients


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if not isinstance(x, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _compute(x, weight, *rest)
    losses, gradients = chunks.results_like(x, weight, Gradients(*rest[3]))
    return losses, *gradients


_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, "
    "Tensor? token_weights, bool[3] wanted, int ignore_index, float label_smoothing, "
    "float? softcap, bool? use_2cta, bool batch_invariant, int? max_sms) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.impl("linear_cross_entropy", _compute, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_OPERATOR = torch.ops.bwkernels.linear_cross_entropy.default
torch.library.register_fake(_OPERATOR, _fake, lib=_library)
