"""What autocast does to a product's tensors: the same as to those of `F.linear`."""

from typing import Any

import torch


def cast(
    a: Any, b: Any, bias: Any, c: Any, out_dtype: torch.dtype | None
) -> tuple[Any, Any, Any, Any]:
    """Whatever is no tensor passes unchanged, for the checks to report."""
    plain = a if isinstance(a, torch.Tensor) else b
    dtype = _autocast_dtype(plain.device.type) if isinstance(plain, torch.Tensor) else None
    if dtype is None:
        return a, b, bias, c
    if out_dtype is None:  # Whoever asks for a wider result does not want its addends rounded.
        bias, c = _lowered(bias, dtype), _lowered(c, dtype)
    return _lowered(a, dtype), _lowered(b, dtype), bias, c


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    # Meta tensors have no autocast of their own, and `precompile` must see the real call's dtypes.
    for kind in ("cuda", "cpu"):
        if device_type in (kind, "meta") and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return None


def _lowered(tensor: Any, dtype: torch.dtype) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype in (dtype, torch.float64):
        return tensor
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor
