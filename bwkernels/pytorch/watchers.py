"""Whether anything in PyTorch has to see a call. `routing` says what a watcher is."""

from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from bwkernels.torch_private import (
    is_dispatch_observed,
    is_function_mode_enabled,
    is_intercepted,
    is_legacy_batched,
    is_observed,
    is_transformed,
    is_under_torch_func,
    modes_only_set_a_device,
)

PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def is_unwatched(*tensors: Any) -> bool:
    """Whether the dispatcher would only hand these to the kernel, autograd and autocast aside."""
    if is_dynamo_compiling():
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return False
    return not (is_observed() or is_intercepted())


def is_unrecorded(*tensors: Any) -> bool:
    """Whether a kernel that has no operator may stand in for PyTorch's in a backward pass.

    The profiler is no obstacle, since it should see the kernels that run without it.
    """
    if is_compiling() or not PLAIN.issuperset(map(type, tensors)) or is_transformed():
        return False
    return not (is_intercepted() or is_dispatch_observed() or any(map(is_legacy_batched, tensors)))


def is_under_any_transform() -> bool:
    """Whether `torch.func` or forward mode is active. The compiler can ask only about the first."""
    return is_under_torch_func() or (not is_dynamo_compiling() and is_transformed())


def needs_grad(*tensors: Any) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def has_only_a_default_device(*tensors: Any) -> bool:
    """Whether the only function modes are those of `with torch.device(...)`.

    Such a mode has nothing to say to a product, yet it takes every look at a tensor through Python.
    """
    return (
        not is_dynamo_compiling()
        and is_function_mode_enabled()
        and PLAIN.issuperset(map(type, tensors))
        and modes_only_set_a_device()
    )
