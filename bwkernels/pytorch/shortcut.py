"""A plain `gemm(a, b)` like an earlier one, recognised in a third of the usual time.

The guard that `torch.compile` puts on its inputs compares types, dtypes, devices, shapes, strides
and `requires_grad` in one C++ call. It also compares the dispatch keys in force, which differ under
autocast, dispatch modes, `torch.func` and tracing, and for the negative bit.
"""

from typing import Any

from torch import Tensor, bfloat16, float16
from torch._C import _is_torch_function_mode_enabled, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from bwkernels.gemm import api
from bwkernels.runtime.targets import target_for

_MOST_FOR_ONE_SHAPE = 4
_DTYPES = (bfloat16, float16)  # Not float32, which a global switch may forbid at any time.


def repeat(a: Any, b: Any) -> Tensor | None:
    """The product, or None if the call has to take the usual way."""
    try:
        known = api.shortcuts[a.shape, b.shape]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return None
    for is_alike, requires_grad, target, call in known:
        if (
            is_alike(a, b)
            and _are_aligned(a.data_ptr(), b.data_ptr())
            and not (requires_grad and is_grad_enabled())
            and forward_ad._current_level < 0
            and not _is_torch_function_mode_enabled()
            and (target is None or target == target_for(a.device))
        ):
            return call(a, b, None, None, 1.0, 1.0, None)
    return None


def remember(a: Tensor, b: Tensor) -> None:
    """After a call that went straight to the kernel."""
    if a.dtype not in _DTYPES:
        return
    if a.is_neg() or b.is_neg() or not _are_aligned(a.data_ptr(), b.data_ptr()):
        return
    target = None if a.is_cuda else target_for(a.device)  # Only a GPU's never changes.
    if a.is_cuda or target is not None:
        guards = TensorGuards(a, b, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[misc, arg-type]
        newest = guards.check, a.requires_grad or b.requires_grad, target, api.prepared(a, b)
        older = api.shortcuts.get((a.shape, b.shape), ())
        api.shortcuts[a.shape, b.shape] = (newest, *older)[:_MOST_FOR_ONE_SHAPE]


def _are_aligned(a: int, b: int) -> bool:
    """A null pointer, as of a freed storage, does not count."""
    return a != 0 and b != 0 and not (a | b) & 15
