"""The rotary embedding outside a compiled graph, where it needs no operator."""

from typing import Any

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.pytorch.rotary.plan import Form, Plan, is_plain, plan_for
from bwkernels.pytorch.watchers import is_unrecorded, needs_grad
from bwkernels.rotary.call import Rotation


def turned(form: Form, *tensors: Any) -> tuple[Tensor, Tensor] | None:
    """What a function of this form gives for `q, k, cos, sin`, or None if it must run itself."""
    if not is_plain(*tensors) or torch_private.is_intercepted() or torch_private.is_transformed():
        return None
    if (plan := plan_for(form, *tensors)) is None:
        return None
    return _record(*tensors, plan) if needs_grad(*tensors) else _forward(plan.forward, tensors)


def _by_kernel(rotation: Rotation, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor] | None:
    """It is None if anything has to see the operators."""
    if needs_grad(*tensors) or not is_unrecorded(*tensors):
        return None
    if torch_private.is_function_mode_enabled() and not torch_private.modes_only_set_a_device():
        return None
    return rotation.launched(tensors)


def _forward(rotation: Rotation, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    return _by_kernel(rotation, tensors) or rotation.composed_pair(tensors)


def keep_frozen(ctx: Any, results: tuple[Tensor, Tensor]) -> None:
    """Each result depends only on its own argument, which may need no gradient."""
    if not all(wanted := ctx.needs_input_grad[:2]):
        ctx.mark_non_differentiable(results[wanted.index(False)])


class _Turn(torch.autograd.Function):
    """It is used under a dispatch mode too, so that a checkpoint saves the same with or without."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        results = _forward(plan.forward, (q, k, cos, sin))
        ctx.save_for_backward(cos, sin)
        ctx.rotation = plan.backward
        keep_frozen(ctx, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotation, angles = ctx.rotation, ctx.saved_tensors
        results = _by_kernel(rotation, (*grads, *angles))
        return *(results or [rotation.composed(x, *angles) for x in grads]), None, None, None


_record = torch_private.bare_apply(_Turn)
