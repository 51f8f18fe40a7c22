"""`explain`: the first steps of a call, without its launch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.describe import overlap, validation
from bwkernels.gemm.describe.operands import Operand
from bwkernels.gemm.describe.problem import Problem, describe
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.quant.quantize import quantize
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.runtime import cache
from bwkernels.runtime.compiler import Artifacts
from bwkernels.runtime.device import Device, flagship
from bwkernels.runtime.targets import target_for


@dataclass(frozen=True)
class Plan:
    """What a call would do. docs/gemm.md describes each attribute."""

    config: GemmConfig  # Every field is filled in.
    copies: list[str]  # One line for each operand that is copied first, with the reason.
    _spec: KernelSpec = field(repr=False)
    _question: tuple[Problem, Device, Request] = field(repr=False, compare=False)

    @property
    def ptx(self) -> str:
        return self._artifacts.ptx.decode()

    @property
    def cubin(self) -> bytes:
        return self._artifacts.cubin

    @property
    def shared_bytes(self) -> int:
        return self._spec.shared_bytes

    @property
    def alternatives(self) -> list[GemmConfig]:
        """The configurations worth timing for this problem, the most promising first."""
        return heuristics.alternatives(*self._question)

    @property
    def tuning_key(self) -> str:
        return heuristics.tuning_key(self._question[0])

    @cached_property
    def _artifacts(self) -> Artifacts:
        return cache.fetch(self._spec)


def explain(
    a: Operand,
    b: Operand,
    arch: str | None = None,
    *,
    sm_count: int | None = None,
    **arguments: Any,
) -> Plan:
    """What `gemm(a, b, **arguments)` would do, without doing it. Meta tensors will do.

    The device is the one that the call would run on. If there is none, or `arch` or `sm_count`
    differ from its own, it is the flagship of `arch` (by default "sm_100a") with `sm_count` SMs.
    """
    if unknown := sorted(arguments.keys() - Request._fields):
        raise TypeError(f"gemm takes no argument {unknown[0]!r}")
    request = Request(a, b, **arguments)
    result = validation.checked_result(request)
    device = _assumed_device(a.device, arch, sm_count)
    _check_overlap(request)
    if result.numel() == 0:  # Nothing is launched; this is the kernel for the smallest product.
        result = torch.empty((1,) * _has_columns(request), dtype=result.dtype, device="meta")
        request = _smallest(request, result)
    problem, copies = describe(request, result, device.arch)
    choice = heuristics.choose(problem, device, request)
    reasons = {name: copy.reason for name, copy in copies.items()} | request.lazy_tensors()
    lines = [f"{name} is copied: {reason}" for name, reason in reasons.items()]
    return Plan(choice.config, lines, choice.spec, (problem, device, request))


def _check_overlap(request: Request) -> None:
    tensors = request.tensors()
    for written, out in reversed(request.outputs().items()):
        del tensors[written]
        for name, tensor in tensors.items():
            if not out.is_meta and tensor.data_ptr() and out.data_ptr():
                overlap.check_apart(name, tensor, out, written)


def _smallest(request: Request, result: torch.Tensor) -> Request:
    """A request with the same types and activation, whose result has one element."""
    changes: dict[str, Any] = {addend.name: None for addend, _ in request.addends()}
    changes |= {"out": None, "b_up": None, "bias_up": None, "a": _like(request.a, 1)}
    changes |= {"offs": None, "a_index": None, "b_index": None, "accumulates": False}
    is_matrix, columns = _has_columns(request), 1 + request.is_gated
    changes["b"] = _like(request.b, columns, 1).t() if is_matrix else _like(request.b, 1)
    for name, extra in request.tensor_extras().items():
        changes[name] = result.to(extra.dtype)
    more_outs = (result,) * len(request.more_outs)
    return request.with_tensors(changes)._replace(more_outs=more_outs, b_rest=())


def _has_columns(request: Request) -> bool:
    return request.is_gated or request.out_format is not None


def _like(like: Operand, *shape: int) -> Operand:
    """A meta tensor of this shape, and of the same type as `like`."""
    if not isinstance(like, QuantizedTensor):
        return torch.empty(shape, dtype=like.dtype, device="meta")
    format, element, block_size, scale_type = like.recipe.spelled()
    x = torch.empty(shape, device="meta")
    return quantize(x, format, element, block_size=block_size, scale_type=scale_type)


def _assumed_device(where: torch.device, arch: str | None, sm_count: int | None) -> Device:
    try:
        target = target_for(where)
    except (ValueError, RuntimeError):
        target = None  # No call would run there, but the question has an answer.
    if arch is None:
        arch = "sm_100a" if target is None else target.device.arch
    assumed = flagship(arch, sm_count)
    if target is None or arch != target.device.arch:
        return assumed
    return target.device if sm_count in (None, target.device.sm_count) else assumed
