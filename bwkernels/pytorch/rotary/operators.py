"""The rotary embedding in a compiled graph: `torch.ops.bwkernels.rotary`, and its gradient.

The compiler does fuse the model's own operators. But it works the sines and cosines out anew for
every head, and its kernels take several times as long as ours.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from bwkernels import torch_private
from bwkernels.pytorch.rotary import plan
from bwkernels.pytorch.rotary.eager import keep_frozen
from bwkernels.pytorch.rotary.plan import Angles, Form
from bwkernels.pytorch.watchers import is_under_any_transform, needs_grad
from bwkernels.rotary.call import Rotation, target_of

# A decoding step has only its launches to save, and the compiler merges some of these with others.
_DECODED_TOKENS = 16

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
for _schema in (
    "rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, str angles, bool keeps_dtype)",
    "rotary_gradient(Tensor q, Tensor k, Tensor cos, Tensor sin, str angles, ScalarType dtype)",
):
    _library.define(f"{_schema} -> (Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
_ROTARY, _GRADIENT = torch.ops.bwkernels.rotary.default, torch.ops.bwkernels.rotary_gradient.default


def turned(form: Form, q: Any, k: Any, cos: Any, sin: Any) -> tuple[Tensor, Tensor] | None:
    """As `eager.turned`, for the compiler to trace."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # A slow import.

    if type(q) is not Tensor or q.is_nested or q.dim() != 4:
        return None
    if statically_known_true(q.shape[2] <= _DECODED_TOKENS):
        return None
    if not _suits_graph(q.device) or is_under_any_transform() or not plan.is_plain(q, k, cos, sin):
        return None
    outlines = plan.outlines_of((q, k, cos, sin))
    if plan.fitting_sizes(form.angles, *outlines) is None:
        return None
    if not (plan.has_an_order(outlines[0]) and plan.has_an_order(outlines[1])):
        return None
    return _ROTARY(q, k, cos, sin, form.angles.name, form.keeps_dtype)


@torch_private.constant_while_compiling
def _suits_graph(device: torch.device) -> bool:
    """The kernel's limits would narrow the dynamic sizes that an exported program promises to take.

    In code that it traces, PyTorch 2.11 takes `is_exporting` to be always true.
    """
    return not is_exporting() and target_of(device) is not None


def _rotary(*arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, angles, keeps_dtype = arguments
    form = Form(Angles[angles], keeps_dtype)
    if isinstance(tensors[0], torch_private.FakeTensor):  # Symbolic sizes are no keys of a cache.
        found = plan.new_plan(form, *plan.outlines_of(tensors))
    else:
        found = plan.plan_for(form, *tensors)
    if found is None:
        raise _unfit(tensors)
    return _results(found.forward, tensors)


def _rotary_gradient(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`q` and `k` are the gradients of the results here, and may have any strides."""
    *tensors, angles, dtype = arguments
    if dtype not in plan.DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    if plan.fitting_sizes(Angles[angles], *plan.outlines_of(tensors)) is None:
        raise _unfit(tensors)
    return _results(_gradient(Angles[angles], tensors, dtype), tensors)


def _gradient(angles: Angles, tensors: Any, dtype: torch.dtype) -> Rotation:
    """A token's heads lie side by side in its results, as the projections want them."""
    q, k, cos, _ = (x.shape for x in tensors)
    strides = plan.dense(q, 0, 2, 1), plan.dense(k, 0, 2, 1)
    return plan.gradient(plan.sizes_of(angles, q, k, cos), dtype, strides)


def _unfit(tensors: Any) -> ValueError:
    found = ", ".join(f"{tuple(x.shape)} of {x.dtype} on {x.device}" for x in tensors)
    return ValueError(f"the rotary kernel cannot take q, k, cos and sin that are {found}")


def _results(rotation: Rotation, tensors: Any) -> tuple[Tensor, Tensor]:
    if isinstance(tensors[0], torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return rotation.results_like(tensors)
    return rotation.launched(tensors) or rotation.composed_pair(tensors)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    q, _, cos, sin, ctx.angles, _ = inputs
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("the rotary kernel has no gradient for cos and sin")
    ctx.dtype = q.dtype
    ctx.save_for_backward(cos, sin)
    keep_frozen(ctx, output)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    tensors = *grads, *ctx.saved_tensors
    if needs_grad(*grads):  # A second derivative follows.
        results = _gradient(Angles[ctx.angles], tensors, ctx.dtype).composed_pair(tensors)
    else:
        results = _GRADIENT(*tensors, ctx.angles, ctx.dtype)
    return *results, None, None, None, None


for _operator, _function in (_ROTARY, _rotary), (_GRADIENT, _rotary_gradient):
    _library.impl(_operator, _function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, _function, lib=_library)
torch.library.register_autograd(_ROTARY, _backward, setup_context=_save, lib=_library)
