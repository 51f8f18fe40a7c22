"""Whether writing `out` would change an input, or one element of `out` another."""

from types import SimpleNamespace

import numpy as np
import torch

from bwkernels.gemm.spec.epilogue import ADDENDS

_MATRIX_ADDENDS = {addend.name for addend in ADDENDS if addend.along == "mn"}
_MAX_WORK = 100_000  # Beyond this, NumPy gives up on the exact answer and we assume the worst.


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def reach(tensor: torch.Tensor) -> int:
    """The bytes that its storage must hold."""
    return int(tensor.storage_offset()) * tensor.element_size() + span(tensor)


def same_elements(c: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether `c`, broadcast, is `out` itself: then each element is read just before its write."""
    if c.dtype != out.dtype or c.data_ptr() != out.data_ptr():
        return False
    if c.shape[-1:] not in ((), (1,), out.shape[-1:]):  # That of a gated product is twice as wide.
        return False
    steps = zip(out.shape, out.stride(), c.expand(out.shape).stride(), strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in steps)


def check_distinct_elements(out: torch.Tensor, name: str = "out") -> None:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(
                f"{name}, of shape {tuple(out.shape)} and strides {out.stride()}, may overlap "
                "itself: pass a tensor in which every element has memory of its own"
            )
        reach += (size - 1) * stride


def check_apart(name: str, tensor: torch.Tensor, out: torch.Tensor, written: str = "out") -> None:
    """Raise a ValueError if a tensor shares memory with `out`, whose name is `written`.

    The test is exact, so that interleaved views such as `x[:, :64]` and `x[:, 64:]` pass.
    """
    may_be_out = name in _MATRIX_ADDENDS or name.startswith("extras")
    if may_be_out and (tensor is out or same_elements(tensor, out)):
        return
    try:
        overlaps = np.shares_memory(_outline(tensor), _outline(out), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        overlaps = True
    if overlaps:
        remedy = f"{written} may be {name} itself, or apart from it"
        remedy = remedy if may_be_out else f"use another {written}"
        raise ValueError(f"{written} overlaps {name} in memory: {remedy}")


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, which may be a GPU's. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
