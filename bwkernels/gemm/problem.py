"""Any call's tensors, reduced to what a kernel sees: three matrices and their batch strides."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bwkernels.gemm.copies import Copy, Matrix, misalignment, place_operand
from bwkernels.gemm.overlap import same_elements
from bwkernels.gemm.spec import Fusion, Signature
from bwkernels.gemm.validation import MAX_DIMENSION, Request


class Batch(NamedTuple):
    """A batch dimension, and each tensor's stride along it."""

    size: int
    a: int = 0
    b: int = 0
    out: int = 0
    c: int = 0


@dataclass(frozen=True)
class Problem:
    """out[m, n] = Σ a[m, k] b[n, k], for each batch. No size is zero."""

    m: int
    n: int
    k: int
    signature: Signature
    batches: tuple[Batch, ...]  # Outermost first. A launch covers the last two.
    a_line_stride: int
    b_line_stride: int
    out_strides: tuple[int, int]
    c_strides: tuple[int, int]
    bias_stride: int
    tma_store: bool

    @property
    def batch_count(self) -> int:
        """Of one launch."""
        return self.batches[-2].size * self.batches[-1].size

    def swapped(self) -> "Problem":
        """The same product, transposed."""
        return dataclasses.replace(
            self,
            m=self.n,
            n=self.m,
            signature=self.signature.swapped(),
            batches=tuple(batch._replace(a=batch.b, b=batch.a) for batch in self.batches),
            a_line_stride=self.b_line_stride,
            b_line_stride=self.a_line_stride,
            out_strides=self.out_strides[::-1],
            c_strides=self.c_strides[::-1],
        )


def describe(request: Request, out: torch.Tensor) -> tuple[Problem, dict[str, Copy]]:
    """The problem, and the operands that must be copied first. `out` may be a meta tensor."""
    a, a_k_major, a_copy = place_operand(_operand(request.a, is_b=False))
    b, b_k_major, b_copy = place_operand(_operand(request.b, is_b=True))
    c = None if request.c is None or request.beta == 0 else request.c
    result = _like_result(out, request)
    addend = result.with_zero_strides() if c is None else _like_result(c.expand(out.shape), request)
    batches = _merged_batches(result.shape[:-2], a, b, result, addend)
    (m, n), k = result.shape[-2:], a.shape[-1]
    _check_limits(m, n, k)
    m_strides = Batch(m, a.strides[-2], 0, result.strides[-2], addend.strides[-2])
    if batches and a_k_major and _folds_into_m(batches[-1], m_strides):
        m_strides = _merge(batches.pop(), m_strides)
    m, out_strides = m_strides.size, (m_strides.out, result.strides[-1])
    out_n_major = m == 1 or (n > 1 and out_strides[1] <= out_strides[0])
    stored = Matrix(
        (*(batch.size for batch in batches), m, n),
        (*(batch.out for batch in batches), *out_strides),
        out.dtype,
        result.misaligned_by,
    )
    # A plain store comes after the load of c in one thread, which TMA's would not without a fence.
    in_place = c is not None and request.out is not None and same_elements(c, out)
    fusion = _fusion(request, c)
    problem = Problem(
        m,
        n,
        k,
        Signature(a.dtype, b.dtype, out.dtype, a_k_major, b_k_major, out_n_major, fusion),
        (*[Batch(1)] * (2 - len(batches)), *batches),
        m_strides.a if a_k_major else a.strides[-1],
        b.strides[-2 if b_k_major else -1],
        out_strides,
        (m_strides.c, addend.strides[-1]),
        0 if request.bias is None else request.bias.stride(0),
        not in_place and _tma_can_store(stored, out_n_major),
    )
    return problem, {name: copy for name, copy in (("a", a_copy), ("b", b_copy)) if copy}


def _operand(tensor: torch.Tensor, *, is_b: bool) -> Matrix:
    """As (..., rows, K)."""
    matrix = Matrix.of(tensor)
    if tensor.dim() == 1:
        return matrix.with_unit_dimension(0)
    return matrix.transposed() if is_b else matrix


def _like_result(tensor: torch.Tensor, request: Request) -> Matrix:
    """As (..., M, N), with the dimensions that a 1-D operand leaves out."""
    matrix = Matrix.of(tensor)
    if request.b.dim() == 1:
        matrix = matrix.with_unit_dimension(len(matrix.shape))
    if request.a.dim() == 1:
        matrix = matrix.with_unit_dimension(len(matrix.shape) - 1)
    return matrix


def _merged_batches(shape: tuple[int, ...], *tensors: Matrix) -> list[Batch]:
    """As few batch dimensions as address the same elements."""
    strides = [(0,) * (len(shape) + 2 - len(t.shape)) + t.strides[:-2] for t in tensors]
    batches: list[Batch] = []
    for batch in map(Batch._make, zip(shape, *strides, strict=True)):
        if batch.size == 1:
            continue
        mergeable = batches and _continues(batches[-1], batch)
        batches.append(_merge(batches.pop(), batch) if mergeable else batch)
    return batches


def _continues(outer: Batch, inner: Batch) -> bool:
    steps = zip(outer[1:], inner[1:], strict=True)
    fits = outer.size * inner.size <= MAX_DIMENSION
    return fits and all(far == near * inner.size for far, near in steps)


def _merge(outer: Batch, inner: Batch) -> Batch:
    return outer if inner.size == 1 else inner._replace(size=outer.size * inner.size)


def _folds_into_m(batch: Batch, rows: Batch) -> bool:
    """Batches that share b are just more rows, which fill the tiles better."""
    if rows.size == 1:
        return batch.b == 0 and batch.a != 0 and batch.size <= MAX_DIMENSION
    return _continues(batch, rows)


def _tma_can_store(out: Matrix, n_major: bool) -> bool:
    lines = out if n_major else out.transposed()
    whole_chunks = lines.shape[-1] * out.dtype.itemsize % 16 == 0
    return whole_chunks and misalignment(lines) is None


def _fusion(request: Request, c: torch.Tensor | None) -> Fusion | None:
    bias = request.bias
    fusion = Fusion(
        None if c is None else c.dtype, None if bias is None else bias.dtype, request.activation
    )
    return None if fusion == Fusion() and request.alpha == 1 else fusion


def _check_limits(m: int, n: int, k: int) -> None:
    for name, size in (("M", m), ("N", n), ("K", k)):
        if size > MAX_DIMENSION:
            raise ValueError(f"a and b give {name} = {size}, but it can be at most {MAX_DIMENSION}")
