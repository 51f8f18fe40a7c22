"""What `b_rest` changes in a call. It continues `b`, so that several weights take one launch.

The weights are joined along the dimension that is not contiguous: along N if they are contiguous
along K, as the transposed weights of linear layers are, and else along K.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bwkernels.gemm.describe.copies import Matrix, Transfer, address, misalignment
from bwkernels.gemm.describe.operands import HALVES
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.layout import TMA_CHUNK
from bwkernels.gemm.spec.stack import PART_LINES, part_name
from bwkernels.runtime.targets import Target

FEW_ROWS = 64  # Joining along N is for decoding, so its default kernels are those for so many rows.


def joined_dim(part: Tensor) -> int:
    return 1 if part.stride(0) == 1 else 0


def obstacle(parts: Sequence[Any]) -> str | None:
    """Why a kernel cannot read these as one matrix, or None if it can. Fake tensors will do."""
    if not all(isinstance(x, Tensor) and x.dim() == 2 and x.dtype in HALVES for x in parts):
        return "they must be matrices of bfloat16 or float16"
    first, dim = parts[0], joined_dim(parts[0])
    dtype, strides, length = form = first.dtype, first.stride(), first.shape[1 - dim]
    if any((x.dtype, x.stride(), x.shape[1 - dim]) != form for x in parts[1:]):
        return "they must have the same dtype and strides, and lines of the same length"
    lines = Matrix((PART_LINES, length), (strides[dim], strides[1 - dim]), dtype)
    if length < 2 or misalignment(lines):
        return f"their lines must be contiguous, and a multiple of {TMA_CHUNK} bytes apart"
    if any(x.shape[dim] % PART_LINES or x.shape[dim] == 0 for x in parts):
        return f"each must have a multiple of {PART_LINES} lines"
    return None


def check(request: Request) -> None:
    a = request.a
    if reason := obstacle(_parts(request)):
        raise ValueError(f"b and b_rest are no stack: {reason}")
    if request.offs is not None or request.is_gated or not isinstance(a, Tensor):
        raise ValueError("b_rest cannot go with offs, a gated activation or a quantized a")


def lines_of(request: Request) -> tuple[int, ...]:
    """The number of lines in each part, or nothing if `b` stands alone."""
    return tuple(part.shape[joined_dim(part)] for part in _parts(request))


def joined(request: Request) -> Request:
    """The request with a meta tensor for `b` that is like the whole stack, and no `b_rest`."""
    if not request.b_rest:
        return request
    like, shape = request.b_rest[0], list(request.b.shape)
    shape[joined_dim(like)] = sum(lines_of(request))
    whole = torch.empty_strided(shape, like.stride(), dtype=like.dtype, device="meta")
    return request._replace(b=whole, b_rest=())


def copies_of(request: Request) -> dict[str, Transfer]:
    parts = enumerate(_parts(request))
    return {part_name(i): _Realign() for i, part in parts if address(part) % TMA_CHUNK}


def _parts(request: Request) -> tuple[Any, ...]:
    return (request.b, *request.b_rest) if request.b_rest else ()


class _Realign:
    """Copies a part, and keeps its strides like those of the others."""

    reason = f"its address is no multiple of {TMA_CHUNK} bytes"

    def __call__(self, tensor: Tensor, target: Target) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
