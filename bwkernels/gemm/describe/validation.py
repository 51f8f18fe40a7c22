"""Every check on a call's arguments but those for overlap and for the hardware's limits."""

import numbers
from typing import Any

import torch

from bwkernels.gemm.config import GemmConfig, check_count, check_flag
from bwkernels.gemm.describe import (
    activation_checks,
    grouping,
    operands,
    overlap,
    quantizing,
    stacking,
)
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.activations import FORMULAS
from bwkernels.gemm.spec.epilogue import NUMBERS, Addend, extra_name, up_name
from bwkernels.quant.stored import check_dense
from bwkernels.quant.tensor import QuantizedTensor

ACTIVATIONS = tuple(FORMULAS)  # Kept for callers. `activation_checks` knows all the names.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_NUMBER = numbers.Real | torch.SymFloat | torch.SymInt
# TMA's coordinates are int32, and a ragged cluster's reach past the edge.
MAX_DIMENSION = 2**31 - 2**13


def check(request: Request) -> tuple[tuple[int, ...], torch.dtype]:
    """Raise what is wrong with the arguments, or return the result's shape and dtype."""
    check_types(request)
    if request.b_rest:
        stacking.check(request)
        request = stacking.joined(request)
    shape = grouping.result_shape(request, _result_shape(*grouping.operand_shapes(request)))
    product, dtype = shape, _result_dtype(request)
    if request.is_gated:
        product, shape = activation_checks.gated_shapes(request, shape)
    for addend, tensor in request.addends():
        _check_addend(addend, tuple(tensor.shape), request, product)
    for name, tensor in request.tensor_extras().items():
        _check_broadcasts(name, tuple(tensor.shape), shape)
    for name, tensor in request.outputs().items():
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        _check_dtype(name, tensor.dtype, (dtype,))
    if dtype == torch.int32:
        _check_no_epilogue(request)
    return shape, dtype


def checked_result(request: Request) -> torch.Tensor:
    """Run `check`, and give `out` or a meta tensor like the one that the call will allocate."""
    shape, dtype = check(request)
    for name, tensor in request.outputs().items():
        overlap.check_distinct_elements(tensor, name)
    return torch.empty(shape, dtype=dtype, device="meta") if request.out is None else request.out


def check_types(request: Request) -> None:
    """The part of `check` that reads no size, and so leaves no mark on a trace."""
    tensors = request.tensors()  # This refuses extras that are no tuple.
    _check_extras(request)
    _check_tensors(request, tensors)
    _check_options(request)
    activation_checks.check(request)
    if request.out_format is not None:
        quantizing.check(request, _result_dtype(request))
    grouping.check_form(request)
    if request.accumulates:
        _check_accumulation(request)


def check_allocated(request: Request) -> None:
    for name, tensor in request.tensors().items():
        check_storage(name, tensor)


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Raise a ValueError unless a tensor's storage still holds all of it.

    Sharded and offloaded parameters keep their shape while their storage is freed or shrunk.
    """
    if tensor.numel() and not tensor.is_meta:
        storage, needed = tensor.untyped_storage(), overlap.reach(tensor)
        if not storage.data_ptr() or storage.nbytes() < needed:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} but no memory for it: its storage must "
                f"hold {needed} bytes during the call"
            )


def _check_addend(
    addend: Addend, shape: tuple[int, ...], request: Request, result: tuple[int, ...]
) -> None:
    if addend.along == "mn":
        _check_broadcasts(addend.name, shape, result, "product" if request.is_gated else "result")
        return
    operand, dimension = (request.a, -2) if addend.along == "m" else (request.b, -1)
    length = operand.shape[dimension] if operand.dim() > 1 else 1
    if request.is_gated and addend.along == "n":
        is_parted = getattr(request, up_name(addend.name), None) is not None
        length = result[-1] // 2 if is_parted else result[-1]
    if request.offs is None:
        allowed: list[tuple[int, ...]] = [(length,)]
    else:  # The operand's length may be that before gathering.
        length = length if request.is_gated else result[dimension]
        allowed = [(length,), (request.offs.shape[0], length)]
    if shape not in allowed:
        spelled = " or ".join(map(str, allowed))
        raise ValueError(f"{addend.name} must have shape {spelled}, got {shape}")


def _check_broadcasts(
    name: str, shape: tuple[int, ...], to: tuple[int, ...], whose: str = "result"
) -> None:
    if _broadcast(shape, to) != to:
        raise ValueError(f"{name} of shape {shape} does not broadcast to the {whose}'s, {to}")


def _check_extras(request: Request) -> None:
    for number, extra in enumerate(request.extras):
        name = extra_name(number)
        if isinstance(extra, torch.Tensor):
            check_dense(name, extra)
            _check_dtype(name, extra.dtype, (*operands.FLOATS, *_INTEGERS))
        elif not isinstance(extra, _NUMBER):
            raise TypeError(f"{name} must be a real number or a tensor, got {type(extra).__name__}")


def _check_tensors(request: Request, tensors: dict[str, torch.Tensor]) -> None:
    up = [] if request.b_up is None else [("b_up", request.b_up)]
    for name, operand in (("a", request.a), ("b", request.b), *up):
        if not isinstance(operand, QuantizedTensor):
            check_dense(name, operand)
            operands.check_dtype(name, operand.dtype)
    for addend, tensor in request.addends():
        check_dense(addend.name, tensor)
        _check_dtype(addend.name, tensor.dtype, operands.FLOATS)
    if request.bias_up is not None:
        check_dense("bias_up", request.bias_up)
        _check_dtype("bias_up", request.bias_up.dtype, operands.FLOATS)
    for name, tensor in request.outputs().items():
        check_dense(name, tensor)
    for part in request.b_rest:
        if not isinstance(part, QuantizedTensor):
            check_dense("b_rest", part)
    grouping.check_tensors(request)
    for name, tensor in tensors.items():
        if tensor.device != request.a.device:
            raise ValueError(
                f"{name} is on {tensor.device} and a is on {request.a.device}: "
                "all tensors must be on one device"
            )
    operands.check_pair(request.a, request.b)
    if request.out is not None:
        _check_dtype("out", request.out.dtype, operands.result_dtypes(request.a, request.b))


def _check_dtype(name: str, dtype: Any, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype!r}")


def _check_accumulation(request: Request) -> None:
    if request.out is None or request.out.dtype != torch.float32:
        raise ValueError("accumulates=True needs a float32 out to add to")
    if request.offs is not None or request.is_gated or request.more_outs or request.softmax:
        raise ValueError("accumulates=True cannot go with offs, gating or further outputs")


def _check_no_epilogue(request: Request) -> None:
    given = [addend.name for addend, _ in request.addends()]
    given += ["activation"] * (request.activation is not None) + ["alpha"] * bool(
        request.alpha != 1
    )
    if given:
        raise ValueError(
            f"{given[0]} cannot be applied to an int32 result: leave it out, "
            "or ask for a floating-point out_dtype"
        )


def _check_options(request: Request) -> None:
    check_flag("use_2cta", request.use_2cta)
    check_flag("batch_invariant", request.batch_invariant)
    check_count("max_sms", request.max_sms)
    check_flag("interleaved", request.interleaved)
    check_flag("accumulates", request.accumulates)
    if request.out_dtype is not None:
        _check_dtype("out_dtype", request.out_dtype, operands.result_dtypes(request.a, request.b))
    for name, value in zip(NUMBERS, request.numbers(), strict=False):
        if not isinstance(value, _NUMBER):
            raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if not isinstance(request.config, GemmConfig | None):
        raise TypeError(f"config must be a GemmConfig, got {type(request.config).__name__}")


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    def mismatch(problem: str) -> ValueError:
        return ValueError(
            f"a of shape {a} and b of shape {b} are not (..., M, K) and (..., K, N): {problem}"
        )

    if len(a) == 0 or len(b) == 0:
        raise mismatch("both need at least one dimension")
    b_depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != b_depth:
        raise mismatch(f"K must be the same in both, but is {a[-1]} and {b_depth}")
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise mismatch("their batch dimensions do not broadcast")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _result_dtype(request: Request) -> torch.dtype:
    if request.out_dtype is None:
        default = operands.result_dtypes(request.a, request.b)[0]
        return default if request.out is None else request.out.dtype
    if request.out is not None and request.out.dtype != request.out_dtype:
        raise TypeError(f"out has dtype {request.out.dtype}, but out_dtype is {request.out_dtype}")
    return request.out_dtype


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """Give the shape that two broadcast to, or None.

    It compares no more sizes than it must, since under `torch.compile` each comparison is a guard.
    """
    if len(first) < len(second):
        first, second = second, first
    sizes = list(first)
    for i, size in enumerate(second, len(first) - len(second)):
        if size != sizes[i] and size != 1:
            if sizes[i] != 1:
                return None
            sizes[i] = size
    return tuple(sizes)
