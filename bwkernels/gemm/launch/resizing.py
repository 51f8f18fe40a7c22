"""Prepares a call from an earlier one that differed only in the number of its rows.

A server's M changes at every step, while its weights stay. If the rows lie densely in the first
tensor, and no other argument has them, then every check and stride holds for any number of them.
Only the choice of a kernel and the sizes of its launch are new.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.describe import overlap
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.describe.validation import MAX_DIMENSION
from bwkernels.gemm.launch import memo
from bwkernels.gemm.launch.call import Call
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.runtime.device import Device

# Takes the first tensor's shape without its last dimension, and gives the prepared call for that.
Resize = Callable[[torch.Size], Any]


def recall(key: Hashable, tensors: Sequence[Any]) -> Prepared | None:
    """As `memo.recall`, but `key` leaves out the first tensor's shape, whose rows may be new."""
    a = tensors[0]
    if (call := memo.recall((key, a.shape), tensors)) is not None:
        return call
    resize: Any = memo.recall((key, "any rows"), tensors)
    if resize is None or not _has_dense_rows(a):
        return None
    call = resize(a.shape[:-1])
    memo.remember((key, a.shape), tensors, call)
    return call


def remember(key: Hashable, tensors: Sequence[torch.Tensor], call: Prepared) -> None:
    """Keep a call for `recall`. It serves other rows too if it has a `Resize` as its `resize`."""
    memo.remember((key, tensors[0].shape), tensors, call)
    if (resize := getattr(call, "resize", None)) is not None and _has_dense_rows(tensors[0]):
        memo.remember((key, "any rows"), tensors, resize, any_rows=True)


def _has_dense_rows(a: torch.Tensor) -> bool:
    """A single row has no stride from row to row, and so makes another problem."""
    if not (a.is_contiguous() and 1 < a.shape[:-1].numel() <= MAX_DIMENSION):
        return False
    return len(a.untyped_storage()) >= overlap.reach(a)


def resize_of(call: Call, request: Request, problem: Problem, device: Device) -> Resize | None:
    """The call's `Resize`, if its problem would differ only in `m` for other rows of `a`."""
    types, a = problem.signature, request.a
    if call.copies or request.outputs() or request.c is not None or request.tensor_extras():
        return None
    if not (isinstance(a, torch.Tensor) and _has_dense_rows(a) and request.b.dim() == 2):
        return None
    has_rows = {name for name, view in problem.views.items() if "m" in view.along}
    is_usual = types.a_k_major and types.out_n_major and not types.ragged
    return (
        _Family(call, request, problem, device) if is_usual and has_rows == {"a", "out"} else None
    )


def resize_of_all(calls: Sequence[Any], combine: Callable[[list[Call]], Any]) -> Resize | None:
    """The `Resize` of what `combine` makes of several calls, if each of them has one."""
    resizes: list[Any] = [getattr(call, "resize", None) for call in calls]
    return (lambda shape: combine([each(shape) for each in resizes])) if all(resizes) else None


class _Family:
    """The calls that differ only in their rows. It keeps no tensor alive."""

    def __init__(self, call: Call, request: Request, problem: Problem, device: Device) -> None:
        self._first, self._problem = call, problem
        self._chooser = heuristics.Chooser(heuristics.demands_of(problem, device, request), device)
        self._kernels: dict[KernelSpec, Call] = {}

    def __call__(self, shape: torch.Size) -> Call:
        problem = dataclasses.replace(self._problem, m=shape.numel())
        choice = self._chooser.choose(problem)
        if (like := self._kernels.get(choice.spec)) is None:
            like = self._kernels[choice.spec] = self._first.with_kernel(problem, choice.spec)
        columns, dtype = problem.gated_columns or problem.n, problem.signature.out_dtype
        result = torch.empty((*shape, columns), dtype=dtype, device="meta")
        return like.with_sizes(problem.m, choice, result)
