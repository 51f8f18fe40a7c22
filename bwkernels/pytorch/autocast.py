"""What autocast does to a product's tensors: the same as to those of `F.linear`."""

import threading
import weakref
from typing import Any

import torch
from torch import (
    Tensor,
    get_autocast_dtype,
    is_autocast_cache_enabled,
    is_autocast_enabled,
    is_grad_enabled,
)
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from bwkernels.pytorch.options import Addends
from bwkernels.torch_private import einsum, is_dispatch_observed, is_intercepted


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[Tensor, Tensor]]):
    """The weights that were cast in one autocast block, each with its cast."""


class _Thread(threading.local):
    casts: weakref.ref[_Casts] = weakref.ref(_Casts())  # Dead until a block has begun.


_thread = _Thread()


def cast(
    a: Any, b: Any, addends: Addends, out_dtype: torch.dtype | None
) -> tuple[Any, Any, Addends]:
    """Cast a product's tensors. What is no tensor passes unchanged, for the checks to report."""
    if (dtype := _autocast_dtype(a if isinstance(a, Tensor) else b)) is None:
        return a, b, addends
    if out_dtype is None:  # Whoever asks for a wider result does not want its addends rounded.
        addends = tuple([_lowered(addend, dtype) for addend in addends])
    return _lowered(a, dtype), _lowered(b, dtype), addends


def cast_layer(
    x: Any, weight: Any, bias: Any, out_dtype: torch.dtype | None
) -> tuple[Any, Any, Any]:
    """`cast` for a linear layer, which has no microsecond to spare for a loop."""
    if (dtype := _autocast_dtype(x if isinstance(x, Tensor) else weight)) is None:
        return x, weight, bias
    if bias is not None and out_dtype is None:
        bias = _lowered(bias, dtype)
    return _lowered(x, dtype), _lowered(weight, dtype), bias


def _autocast_dtype(tensor: Any) -> torch.dtype | None:
    if not isinstance(tensor, Tensor):
        return None
    # Meta tensors have no autocast of their own, and `precompile` must see the real call's dtypes.
    if is_autocast_enabled() and (tensor.is_cuda or tensor.is_meta):  # Unnamed, it is CUDA's.
        return get_autocast_dtype("cuda")
    if is_autocast_enabled("cpu") and (tensor.is_cpu or tensor.is_meta):
        return get_autocast_dtype("cpu")
    return None


def _lowered(tensor: Any, dtype: torch.dtype) -> Any:
    is_parameter = type(tensor) is Parameter and not is_dynamo_compiling()
    if is_parameter and (casts := _thread.casts()) and is_autocast_cache_enabled():  # noqa: SIM102
        if (entry := casts.get((id(tensor), dtype, is_grad_enabled()))) is not None:
            return entry[1]
    if not isinstance(tensor, Tensor) or tensor.dtype in (dtype, torch.float64):
        return tensor
    if is_parameter and tensor.dtype == torch.float32 and tensor.is_cuda:
        return _lowered_weight(tensor, dtype)
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor


def _lowered_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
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


def _new_casts(like: Tensor) -> _Casts:
    """Make a table that lives exactly as long as autocast's own cache keeps its entries.

    Nothing tells us when a block ends. So the table's one owner is an empty tensor in that cache.
    """
    owner: Any = _cast_by_autocast(like.new_empty(0, requires_grad=True)).untyped_storage()
    owner.casts_of_bwkernels = casts = _Casts()
    _thread.casts = weakref.ref(casts)
    return casts


def _cast_by_autocast(tensor: Tensor) -> Tensor:
    """Autocast's cache serves only its own operators. This one just returns a view, but slowly."""
    return einsum("...", (tensor,))
