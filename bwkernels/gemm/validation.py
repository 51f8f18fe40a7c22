"""Every check on a call's arguments but those for overlap and for the hardware's limits."""

import numbers
from typing import Any, NamedTuple

import torch

from bwkernels.gemm.config import GemmConfig, check_choice, check_count, check_flag

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
# TMA's coordinates are int32, and a ragged cluster's reach past the edge.
MAX_DIMENSION = 2**31 - 2**13
_OPERAND_DTYPES = (torch.bfloat16, torch.float16)
_FLOAT_DTYPES = (*_OPERAND_DTYPES, torch.float32)


class Request(NamedTuple):
    """The arguments of `gemm`."""

    a: torch.Tensor
    b: torch.Tensor
    use_2cta: bool | None = None
    bias: torch.Tensor | None = None
    c: torch.Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    out: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    batch_invariant: bool = False
    max_sms: int | None = None
    config: GemmConfig | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        given = {"a": self.a, "b": self.b, "bias": self.bias, "c": self.c, "out": self.out}
        return {name: tensor for name, tensor in given.items() if tensor is not None}


def check(request: Request) -> tuple[tuple[int, ...], torch.dtype]:
    """Raise what is wrong with the arguments, or return the result's shape and dtype."""
    check_types(request)
    shape, dtype = _result_shape(request.a, request.b), _result_dtype(request)
    n = request.b.shape[-1] if request.b.dim() > 1 else 1
    if request.bias is not None and request.bias.shape != (n,):
        raise ValueError(f"bias must have shape ({n},), got {tuple(request.bias.shape)}")
    if request.c is not None and _broadcast(request.c.shape, shape) != shape:
        raise ValueError(
            f"c of shape {tuple(request.c.shape)} does not broadcast to the result's, {shape}"
        )
    if request.out is not None and request.out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(request.out.shape)}")
    return shape, dtype


def check_types(request: Request) -> None:
    """The part of `check` that reads no size, and so leaves no mark on a trace."""
    _check_tensors(request)
    _check_options(request)


def check_allocated(request: Request) -> None:
    """Sharded and offloaded parameters keep their shape while their storage is freed."""
    for name, tensor in request.tensors().items():
        if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().data_ptr():
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} but no memory: its storage must be "
                "allocated during the call"
            )


def _check_tensors(request: Request) -> None:
    for name in ("a", "b", "bias", "c", "out"):
        tensor, is_operand = getattr(request, name), name in ("a", "b")
        if tensor is None and not is_operand:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
            raise TypeError(f"{name} must be a dense tensor (torch.strided), got {kind}")
        _check_dtype(name, tensor.dtype, _OPERAND_DTYPES if is_operand else _FLOAT_DTYPES)
        if tensor.device != request.a.device:
            raise ValueError(
                f"{name} is on {tensor.device} and a is on {request.a.device}: "
                "all tensors must be on one device"
            )
    if request.a.dtype != request.b.dtype:
        raise TypeError(
            f"a and b must have the same dtype, got {request.a.dtype} and {request.b.dtype}"
        )


def _check_dtype(name: str, dtype: Any, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        hint = ""
        if dtype is torch.float32:
            hint = " (there is no TF32 path, whatever torch.backends.cuda.matmul.fp32_precision is)"
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype!r}{hint}")


def _check_options(request: Request) -> None:
    check_flag("use_2cta", request.use_2cta)
    check_flag("batch_invariant", request.batch_invariant)
    check_count("max_sms", request.max_sms)
    check_choice("activation", request.activation, ACTIVATIONS)
    if request.out_dtype is not None:
        _check_dtype("out_dtype", request.out_dtype, _FLOAT_DTYPES)
    for name, value in (("alpha", request.alpha), ("beta", request.beta)):
        if not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
            raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if not isinstance(request.config, GemmConfig | None):
        raise TypeError(f"config must be a GemmConfig, got {type(request.config).__name__}")


def _result_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    def mismatch(problem: str) -> ValueError:
        return ValueError(
            f"a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)} are not (..., M, K) "
            f"and (..., K, N): {problem}"
        )

    if a.dim() == 0 or b.dim() == 0:
        raise mismatch("both need at least one dimension")
    b_depth = b.shape[-2] if b.dim() > 1 else b.shape[0]
    if a.shape[-1] != b_depth:
        raise mismatch(f"K must be the same in both, but is {a.shape[-1]} and {b_depth}")
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise mismatch("their batch dimensions do not broadcast")
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def _result_dtype(request: Request) -> torch.dtype:
    if request.out_dtype is None:
        return request.a.dtype if request.out is None else request.out.dtype
    if request.out is not None and request.out.dtype != request.out_dtype:
        raise TypeError(f"out has dtype {request.out.dtype}, but out_dtype is {request.out_dtype}")
    return request.out_dtype


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """Compares no more sizes than it must: under `torch.compile`, each comparison is a guard."""
    if len(first) < len(second):
        first, second = second, first
    sizes = list(first)
    for i, size in enumerate(second, len(first) - len(second)):
        if size != sizes[i] and size != 1:
            if sizes[i] != 1:
                return None
            sizes[i] = size
    return tuple(sizes)
