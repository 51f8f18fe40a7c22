"""`gemm(a, b)` or `gemm(a, b, out=out)` like an earlier one, known in a third of the usual time.

The guard that `torch.compile` puts on its inputs compares types, dtypes, devices, shapes, strides
and `requires_grad` in one C++ call. It also compares the dispatch keys in force, which differ under
autocast, dispatch modes, `torch.func` and tracing, and for the negative bit.
"""

from typing import Any

from torch import Tensor, bfloat16, float16
from torch._C import _increment_version, _is_torch_function_mode_enabled, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from bwkernels.gemm import api
from bwkernels.runtime.targets import target_for

_MOST_FOR_ONE_SHAPE = 4
_DTYPES = (bfloat16, float16)  # Not float32, which a global switch may forbid at any time.


def repeat(a: Any, b: Any, out: Any = None) -> Tensor | None:
    """The product, or None if the call has to take the usual way."""
    try:
        known = api.shortcuts[a.shape, b.shape, out is None]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return None
    for is_alike, requires_grad, target, call in known:
        if (
            (is_alike(a, b) if out is None else is_alike(a, b, out))
            and _are_aligned(a, b, out)
            and not (requires_grad and is_grad_enabled())
            and forward_ad._current_level < 0
            and not _is_torch_function_mode_enabled()
            and (target is None or target == target_for(a.device))
        ):
            result = call(a, b, None, None, 1.0, 1.0, out)
            if out is not None:
                _increment_version((out,))
            return result
    return None


def remember(a: Tensor, b: Tensor, out: Tensor | None = None) -> None:
    """After a call that went straight to the kernel."""
    tensors = (a, b) if out is None else (a, b, out)
    if a.dtype not in _DTYPES or any(x.is_neg() for x in tensors) or not _are_aligned(a, b, out):
        return
    target = None if a.is_cuda else target_for(a.device)  # Only a GPU's never changes.
    if a.is_cuda or target is not None:
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        requires_grad = any(x.requires_grad for x in tensors)
        newest = guards.check, requires_grad, target, api.prepared(a, b, out=out)
        key = a.shape, b.shape, out is None
        api.shortcuts[key] = (newest, *api.shortcuts.get(key, ()))[:_MOST_FOR_ONE_SHAPE]


def _are_aligned(a: Tensor, b: Tensor, out: Tensor | None) -> bool:
    """A null pointer, as of a freed storage, does not count."""
    a_at, b_at, out_at = a.data_ptr(), b.data_ptr(), 16 if out is None else out.data_ptr()
    return a_at != 0 and b_at != 0 and out_at != 0 and not (a_at | b_at | out_at) & 15
