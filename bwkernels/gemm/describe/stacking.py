"""What `b_rest` changes in a call. It continues `b`, so that several weights take one launch.

The weights are joined along the dimension that is not contiguous: along N if they are contiguous
along K, as the transposed weights of linear layers are, and else along K. Quantized weights are
always joined along N, and each keeps its own scales.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bwkernels.gemm.describe.copies import Matrix, Realign, Transfer, address, misalignment
from bwkernels.gemm.describe.operands import HALVES, Operand, data_of
from bwkernels.gemm.describe.placement import SPREAD_ALIGNMENT
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.layout import TMA_CHUNK
from bwkernels.gemm.spec.stack import PART_LINES, part_name
from bwkernels.quant.stored import Stored, scale_shape
from bwkernels.quant.tensor import QuantizedTensor, assemble

FEW_ROWS = 64  # Joining along N is for decoding, so its default kernels are those for so many rows.
_QUANTIZED_K = 128  # No format pads a multiple of this.


def joined_dim(part: Operand) -> int:
    return 1 if isinstance(part, QuantizedTensor) or part.stride(0) == 1 else 0


def obstacle(parts: Sequence[Any]) -> str | None:
    """Why a kernel cannot read these as one matrix, or None if it can. Fake tensors will do."""
    is_quantized = all(isinstance(x, QuantizedTensor) for x in parts)
    if reason := _quantized_obstacle(parts) if is_quantized else _plain_obstacle(parts):
        return reason
    lines = [x.shape[joined_dim(parts[0])] for x in parts]
    if any(count % PART_LINES or count == 0 for count in lines):
        return f"each must have a multiple of {PART_LINES} lines"
    return None


def _plain_obstacle(parts: Sequence[Any]) -> str | None:
    if not all(isinstance(x, Tensor) and x.dim() == 2 and x.dtype in HALVES for x in parts):
        return "they must be matrices of bfloat16 or float16, or all be quantized"
    first, dim = parts[0], joined_dim(parts[0])
    dtype, strides, length = form = first.dtype, first.stride(), first.shape[1 - dim]
    if any((x.dtype, x.stride(), x.shape[1 - dim]) != form for x in parts[1:]):
        return "they must have the same dtype and strides, and lines of the same length"
    lines = Matrix((PART_LINES, length), (strides[dim], strides[1 - dim]), dtype)
    if length < 2 or misalignment(lines):
        return f"their lines must be contiguous, and a multiple of {TMA_CHUNK} bytes apart"
    return None


def _quantized_obstacle(parts: Sequence[QuantizedTensor]) -> str | None:
    if not all(x.dim() == 2 and x.transposed and x.order is None for x in parts):
        return "they must be the t() of quantized (N, K) matrices that have no order"
    if len({(x.recipe, x.k, x.stored.scales.dtype) for x in parts}) > 1:
        return "they must have the same format and the same K"
    if parts[0].k % _QUANTIZED_K or parts[0].k == 0:
        return f"their K must be a multiple of {_QUANTIZED_K}"
    is_dense = all(data_of(x).is_contiguous() for x in parts)
    return None if is_dense else "their elements must be contiguous"


def check(request: Request) -> None:
    if reason := obstacle(_parts(request)):
        raise ValueError(f"b and b_rest are no stack: {reason}")
    only_a = isinstance(request.a, QuantizedTensor) and isinstance(request.b, Tensor)
    if request.offs is not None or request.is_gated or only_a:
        raise ValueError("b_rest cannot go with offs or a gated activation, or a quantized a alone")
    if request.out_format is not None and isinstance(request.b, QuantizedTensor):
        raise ValueError("a quantized b_rest cannot go with out_format")


def lines_of(request: Request) -> tuple[int, ...]:
    """The number of lines in each part, or nothing if `b` stands alone."""
    return tuple(part.shape[joined_dim(part)] for part in _parts(request))


def joined(request: Request) -> Request:
    """The request with a meta tensor for `b` that is like the whole stack, and no `b_rest`."""
    if not request.b_rest:
        return request
    like, shape = request.b_rest[0], list(request.b.shape)
    shape[joined_dim(like)] = sum(lines_of(request))
    if isinstance(like, QuantizedTensor):
        return request._replace(b=_with_rows(like, shape[1]), b_rest=())
    whole = torch.empty_strided(shape, like.stride(), dtype=like.dtype, device="meta")
    return request._replace(b=whole, b_rest=())


def _with_rows(like: QuantizedTensor, rows: int) -> QuantizedTensor:
    """A meta weight of the same format."""
    data, scales, tensor_scale = like.stored
    data = torch.empty(rows, data.shape[1], dtype=data.dtype, device="meta")
    scales = data.new_empty(scale_shape(data, like.recipe, like.k), dtype=scales.dtype)
    tensor_scale = None if tensor_scale is None else data.new_empty((), dtype=tensor_scale.dtype)
    return assemble(Stored(data, scales, tensor_scale), like.recipe, like.k, transposed=True)


def copies_of(request: Request) -> dict[str, Transfer]:
    step = TMA_CHUNK if isinstance(request.b, Tensor) else SPREAD_ALIGNMENT
    parts = enumerate(map(data_of, _parts(request)))
    return {part_name(i): Realign(step) for i, part in parts if address(part) % step}


def _parts(request: Request) -> tuple[Any, ...]:
    return (request.b, *request.b_rest) if request.b_rest else ()
