"""What autocast does to a product's tensors: the same as to those of `F.linear`."""

import threading
import weakref
from typing import Any

import torch
from torch import is_autocast_cache_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from bwkernels.pytorch.options import Addends
from bwkernels.torch_private import einsum, is_dispatch_observed, is_intercepted


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[torch.Tensor, torch.Tensor]]):
    """The weights that were cast in one autocast block, each with its cast."""


class _Thread(threading.local):
    casts: weakref.ref[_Casts] = weakref.ref(_Casts())  # Dead until a block has begun.


_thread = _Thread()


def cast(
    a: Any, b: Any, addends: Addends, out_dtype: torch.dtype | None
) -> tuple[Any, Any, Addends]:
    """Cast a product's tensors. What is no tensor passes unchanged, for the checks to report."""
    plain = a if isinstance(a, torch.Tensor) else b
    dtype = _autocast_dtype(plain) if isinstance(plain, torch.Tensor) else None
    if dtype is None:
        return a, b, addends
    if out_dtype is None:  # Whoever asks for a wider result does not want its addends rounded.
        addends = tuple([_lowered(addend, dtype) for addend in addends])
    return _lowered(a, dtype), _lowered(b, dtype), addends


def _autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    # Meta tensors have no autocast of their own, and `precompile` must see the real call's dtypes.
    for kind, is_there in (("cuda", tensor.is_cuda), ("cpu", tensor.is_cpu)):
        if (is_there or tensor.is_meta) and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return None


def _lowered(tensor: Any, dtype: torch.dtype) -> Any:
    is_parameter = type(tensor) is Parameter and not is_dynamo_compiling()
    if is_parameter and (casts := _thread.casts()) and is_autocast_cache_enabled():  # noqa: SIM102
        if (entry := casts.get((id(tensor), dtype, is_grad_enabled()))) is not None:
            return entry[1]
    if not isinstance(tensor, torch.Tensor) or tensor.dtype in (dtype, torch.float64):
        return tensor
    if is_parameter and tensor.dtype == torch.float32 and tensor.is_cuda:
        return _lowered_weight(tensor, dtype)
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor


def _lowered_weight(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a weight, and keep the cast for the rest of the autocast block, as PyTorch does."""
    is_kept = weight.requires_grad and is_autocast_cache_enabled()
    # PyTorch has rules of its own for inference mode, and a watcher's cast must not be kept.
    is_special = torch.is_inference_mode_enabled() or is_intercepted() or is_dispatch_observed()
    if is_special or not is_kept:
        return _cast_by_autocast(weight)
    if (casts := _thread.casts()) is None:
        casts = _new_casts(weight)
    lowered = weight.to(dtype)
    casts[id(weight), dtype, is_grad_enabled()] = weight, lowered  # That keeps the id unique.
    return lowered


def _new_casts(like: torch.Tensor) -> _Casts:
    """Make a table that lives exactly as long as autocast's own cache keeps its entries.

    Nothing tells us when a block ends. So the table's one owner is an empty tensor in that cache.
    """
    owner: Any = _cast_by_autocast(like.new_empty(0, requires_grad=True)).untyped_storage()
    owner.casts_of_bwkernels = casts = _Casts()
    _thread.casts = weakref.ref(casts)
    return casts


def _cast_by_autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Autocast's cache serves only its own operators. This one just returns a view, but slowly."""
    return einsum("...", (tensor,))
