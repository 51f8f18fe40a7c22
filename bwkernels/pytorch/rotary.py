"""transformers' `apply_rotary_pos_emb` in one launch, with its gradient in another."""

import enum
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.gemm.describe.operands import HALVES
from bwkernels.pytorch.watchers import is_unrecorded, needs_grad
from bwkernels.rotary.call import Rotation, Strides
from bwkernels.rotary.spec import Sizes


class Angles(enum.Enum):
    """What a head's elements the last dimension of `cos` and `sin` is for. Pickles name this."""

    ALL = enum.auto()  # As in Llama.
    LEADING = enum.auto()  # As in Phi-3: the others are not turned.
    HALF = enum.auto()  # As in gpt-oss: each half uses all of them.


class Form(NamedTuple):
    """One of the ways in which models spell the function. Pickles name this class."""

    angles: Angles
    keeps_dtype: bool  # Whether the results are cast back after float32 angles, as in OLMo.


class Plan(NamedTuple):
    forward: Rotation
    backward: Rotation


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    device: torch.device


def turned(form: Form, *tensors: Any) -> tuple[Tensor, Tensor] | None:
    """What a function of this form gives for `q, k, cos, sin`, or None if it must run itself."""
    q, k, cos, sin = tensors
    if not type(q) is type(k) is type(cos) is type(sin) is Tensor or needs_grad(cos, sin):
        return None
    if torch_private.is_intercepted() or torch_private.is_transformed() or q.is_nested:
        return None
    if (plan := plan_for(form, *tensors)) is None:
        return None
    return _record(*tensors, plan) if needs_grad(q, k) else _forward(plan.forward, tensors)


def plan_for(form: Form, *tensors: Tensor) -> Plan | None:
    return _plan(form, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])


@functools.lru_cache(maxsize=1024)
def _plan(form: Form, *outlines: tuple[Any, ...]) -> Plan | None:
    q, k, cos, sin = (_Outline(*each) for each in outlines)
    if not (_are_heads(q, k) and _are_angles(cos, sin, q)):
        return None
    (batch, q_heads, tokens, width), count = q.shape, cos.shape[-1]
    is_shared = form.angles is Angles.HALF
    span = 2 * count if is_shared else count
    if span % 2 or span > width or (span < width and form.angles is not Angles.LEADING):
        return None
    half = span // 2
    sizes = Sizes(batch, tokens, q_heads, k.shape[1], width, half, 0 if is_shared else half, 0)
    own = _dense_like(q), _dense_like(k)
    # The other forms end in `torch.cat`, whose result is contiguous.
    strides = own if form.angles is Angles.ALL else (_dense(q.shape), _dense(k.shape))
    forward = Rotation(sizes, cos.dtype, q.dtype if form.keeps_dtype else cos.dtype, strides)
    # Autograd casts the gradient from each product to the dtype of `q` before it adds them. In the
    # order of `q`, the sum is what the projection's backward pass reads without a copy.
    backward = Rotation(sizes._replace(is_backward=1), q.dtype, q.dtype, own)
    return Plan(forward, backward) if forward.fits_kernel() else None


def _are_heads(q: _Outline, k: _Outline) -> bool:
    if any(len(x.shape) != 4 or 0 in (*x.shape, *x.strides) or x.strides[3] != 1 for x in (q, k)):
        return False
    is_alike = (q.shape[0], *q.shape[2:], q.dtype) == (k.shape[0], *k.shape[2:], k.dtype)
    return is_alike and q.device == k.device and q.dtype in (*HALVES, torch.float32)


def _are_angles(cos: _Outline, sin: _Outline, q: _Outline) -> bool:
    if len(cos.shape) != 3 or 0 in cos.shape or cos._replace(strides=sin.strides) != sin:
        return False
    fits = cos.shape[0] in (1, q.shape[0]) and cos.shape[1] == q.shape[2]
    return fits and cos.device == q.device and cos.dtype in (q.dtype, torch.float32)


def _dense_like(x: _Outline) -> Strides:
    return _dense(x.shape, *sorted(range(3), key=lambda dim: -x.strides[dim]))


def _dense(shape: tuple[int, ...], outer: int = 0, middle: int = 1, inner: int = 2) -> Strides:
    """The strides of a tensor whose first three dimensions lie in this order."""
    line = shape[3]
    strides = {inner: line, middle: line * shape[inner], outer: line * shape[inner] * shape[middle]}
    return strides[0], strides[1], strides[2], 1


def _by_kernel(rotation: Rotation, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor] | None:
    """It is None if anything has to see the operators."""
    if needs_grad(*tensors) or not is_unrecorded(*tensors):
        return None
    if torch_private.is_function_mode_enabled() and not torch_private.modes_only_set_a_device():
        return None
    return rotation.launched(tensors)


def _forward(rotation: Rotation, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    if (results := _by_kernel(rotation, tensors)) is not None:
        return results
    turned_q, turned_k = (
        x.new_empty_strided(x.shape, strides, dtype=rotation.result).copy_(
            rotation.composed(x, *tensors[2:])
        )
        for x, strides in zip(tensors[:2], rotation.strides, strict=True)
    )
    return turned_q, turned_k


class _Turn(torch.autograd.Function):
    """It is used under a dispatch mode too, so that a checkpoint saves the same with or without."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        results = _forward(plan.forward, (q, k, cos, sin))
        ctx.save_for_backward(cos, sin)
        ctx.rotation = plan.backward
        if not all(wanted := ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(results[wanted.index(False)])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotation, angles = ctx.rotation, ctx.saved_tensors
        results = _by_kernel(rotation, (*grads, *angles))
        return *(results or [rotation.composed(x, *angles) for x in grads]), None, None, None


_record = torch_private.bare_apply(_Turn)
