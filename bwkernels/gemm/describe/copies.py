"""Decides which operands TMA can read where they lie, and how the others are copied first.

A line is a run of elements that is contiguous in memory, such as a row of a row-major matrix. TMA
needs every line to start on a multiple of 16 bytes.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from bwkernels.gemm.pad.spec import PadSpec, TransposeSpec
from bwkernels.gemm.spec.layout import round_up
from bwkernels.runtime.targets import Target

MAX_STRIDE_BYTES = 2**40
_OWN_KERNEL_FROM = 2**22  # Elements. Below this, PyTorch's copy is not worth a compile to beat.
_SHORTEST_TRANSPOSED = 16  # A matrix with a shorter side would leave our kernel's tiles near empty.

# A copy kernel, and its arguments after the two addresses.
_OwnKernel = tuple[type[PadSpec], tuple[int, ...]]


@dataclass(frozen=True)
class Matrix:
    """A tensor's geometry. A dimension of size 1 has stride 0, whatever the tensor says."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misaligned_by: int = 0  # The bytes by which the address is past a multiple of 16.

    @classmethod
    def of(cls, tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> "Matrix":
        """Give the geometry of a tensor or, with `shape`, of that corner of it."""
        shape = tuple(tensor.shape) if shape is None else shape
        steps = zip(shape, tensor.stride(), strict=True)
        strides = tuple(0 if size == 1 else stride for size, stride in steps)
        return cls(shape, strides, tensor.dtype, address(tensor) % 16)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Matrix":
        steps = (math.prod(shape[i + 1 :]) if size > 1 else 0 for i, size in enumerate(shape))
        return cls(shape, tuple(steps), dtype)

    def transposed(self) -> "Matrix":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return Matrix(shape, strides, self.dtype, self.misaligned_by)

    def with_unit_dimension(self, at: int) -> "Matrix":
        shape = (*self.shape[:at], 1, *self.shape[at:])
        strides = (*self.strides[:at], 0, *self.strides[at:])
        return Matrix(shape, strides, self.dtype, self.misaligned_by)

    def with_zero_strides(self) -> "Matrix":
        return dataclasses.replace(self, strides=(0,) * len(self.shape))


def address(tensor: torch.Tensor) -> int:
    """Give a tensor's address. A meta tensor's storage is taken to be aligned, as a real one is."""
    if tensor.is_meta:
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def misalignment(lines: Matrix) -> str | None:
    """Why TMA cannot address a tensor along its last dimension. Extents do not matter to it."""
    if lines.shape[-1] > 1 and lines.strides[-1] != 1:
        return "neither of its last two dimensions has stride 1"
    if lines.shape[-2] > 1 and lines.strides[-2] == 0:
        return "it is expanded, with stride 0, along one of its last two dimensions"
    if lines.misaligned_by:
        return "its address is no multiple of 16 bytes"
    for stride in lines.strides[:-1]:
        size = stride * lines.dtype.itemsize
        if size % 16 or size >= MAX_STRIDE_BYTES:
            return f"its stride of {size} bytes is no multiple of 16 below 2**40"
    return None


class Transfer(Protocol):
    """Brings a tensor into a form that the kernel can read."""

    @property
    def reason(self) -> str: ...

    def __call__(self, tensor: torch.Tensor, target: Target) -> torch.Tensor: ...


@dataclass(frozen=True)
class Copy:
    """Copies an operand to a buffer with aligned lines. Both are seen with their lines last."""

    reason: str
    source: Matrix
    padded: Matrix

    def __call__(self, tensor: torch.Tensor, target: Target) -> torch.Tensor:
        shape = (*self.padded.shape[:-1], self.source.shape[-1])
        allocate = tensor.new_empty if shape == self.padded.shape else tensor.new_zeros
        buffer = allocate(self._room, dtype=self.padded.dtype)
        if shape[-1] == 0:
            return buffer
        if self._own_kernel is not None:
            kind, sizes = self._own_kernel
            launch = target.launcher(kind(target.device.arch, tensor.element_size()))
            launch((tensor.data_ptr(), buffer.data_ptr(), *sizes), (tensor, buffer))
        else:
            buffer[..., : shape[-1]] = tensor.detach().as_strided(shape, self.source.strides)
        return buffer

    @functools.cached_property
    def _room(self) -> tuple[int, ...]:
        """The buffer's shape."""
        return *self.padded.shape[:-1], _padded_length(self.padded)

    @functools.cached_property
    def _own_kernel(self) -> _OwnKernel | None:
        return self._padding(self._room) or self._transposing(self._room)

    def _padding(self, room: tuple[int, ...]) -> _OwnKernel | None:
        *strides, step = self.source.strides
        if step != 1 or not _OWN_KERNEL_FROM <= math.prod(room) < 2**31:
            return None
        if (stride := _single_stride(room[:-1], strides)) is None:
            return None
        return PadSpec, (math.prod(room[:-1]), self.source.shape[-1], stride, room[-1])

    def _transposing(self, room: tuple[int, ...]) -> _OwnKernel | None:
        """PyTorch's copy is so slow at this that our kernel pays at a quarter of the size."""
        *strides, across, step = self.source.strides
        sides = room[-2], self.source.shape[-1]
        if across != 1 or min(sides) < _SHORTEST_TRANSPOSED:
            return None
        stride = _single_stride(room[:-2], strides)
        if stride is None or 4 * math.prod(room) < _OWN_KERNEL_FROM:
            return None
        return TransposeSpec, (math.prod(room[:-2]), *sides, stride, step, room[-1])


def _single_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of the one dimension into which all of these merge, if they do."""
    longer = [i for i, size in enumerate(shape) if size > 1]
    stride = strides[longer[-1]] if longer else 0
    even = all(strides[i] == stride * math.prod(shape[i + 1 :]) for i in longer)
    return stride if even else None


def place_operand(
    operand: Matrix, depth: int, only_k_major: bool
) -> tuple[Matrix, bool, Copy | None]:
    """Give what the kernel reads of a (..., rows, K) operand, if that is K-major, and any copy.

    The kernel reads `depth` elements along K, and those past the operand's own must be zeros.
    """
    if operand.shape[-1] == 0:
        return place_zeros(operand)
    if depth > operand.shape[-1]:
        return _extended(operand, depth, f"the other operand's type needs K padded to {depth}")
    if misalignment(operand) is None:
        return operand, True, None
    is_turned = operand.strides[-2] == 1 and operand.strides[-1] > 1
    if is_turned and only_k_major:
        reason = "it is not contiguous along K, and the MMA cannot transpose its type"
        return _extended(operand, depth, reason)
    if not only_k_major and misalignment(operand.transposed()) is None:
        return operand, False, None
    # The copy keeps the operand's order, so that it reads and writes consecutive addresses.
    lines = operand.transposed() if is_turned else operand
    padded = _padded(lines)
    copy = Copy(str(misalignment(lines)), lines, padded)
    return padded.transposed() if is_turned else padded, not is_turned, copy


def place_zeros(operand: Matrix) -> tuple[Matrix, bool, Copy]:
    return _extended(operand, 1, "K is 0, so one column of zeros stands in")


def place_along_k(operand: Matrix, depth: int, reason: str, *, dense: bool) -> Copy:
    """Give a K-major copy. If it is `dense`, its strides follow from its shape alone."""
    like = Matrix.dense(operand.shape, operand.dtype) if dense else operand
    return Copy(reason, operand, _extended(like, depth, reason)[0])


def place_across_k(operand: Matrix, reason: str) -> Copy:
    """Give a copy that is contiguous along the rows. Like every `Copy`, it has its lines last."""
    return Copy(reason, operand.transposed(), _padded(operand.transposed()))


def _extended(operand: Matrix, depth: int, reason: str) -> tuple[Matrix, bool, Copy]:
    padded = _padded(dataclasses.replace(operand, shape=(*operand.shape[:-1], depth)))
    return padded, True, Copy(reason, operand, padded)


def _padded(lines: Matrix) -> Matrix:
    """Give the geometry of an aligned copy. A batch dimension that is broadcast stays so."""
    batches = zip(lines.shape[:-2], lines.strides, strict=False)
    shape = (*(size if stride else 1 for size, stride in batches), *lines.shape[-2:])
    room = (*shape[:-1], _padded_length(lines))
    return Matrix(shape, Matrix.dense(room, lines.dtype).strides, lines.dtype)


def _padded_length(lines: Matrix) -> int:
    """Give a line's length in the copy. Long lines start on L2's, where TMA reads fastest."""
    size = lines.dtype.itemsize
    return round_up(lines.shape[-1], (128 if lines.shape[-1] * size > 1024 else 16) // size)


@dataclass(frozen=True)
class Realign:
    """Copies a tensor to new memory, whose address is aligned, and keeps its strides."""

    alignment: int  # The bytes that its own address is no multiple of.

    @property
    def reason(self) -> str:
        return f"its address is no multiple of {self.alignment} bytes"

    def __call__(self, tensor: torch.Tensor, target: Target) -> torch.Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
