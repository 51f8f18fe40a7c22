"""Describes the scales of a weight that is decoded on chip."""

import torch

from bwkernels.gemm.describe.copies import Matrix, Realign, Transfer, address
from bwkernels.gemm.spec.weight_scales import BAND_ROWS, WeightScale
from bwkernels.quant import storage
from bwkernels.quant.formats import WHOLE_ROW
from bwkernels.quant.stored import row_count
from bwkernels.quant.tensor import QuantizedTensor


def weight_scale_of(weight: QuantizedTensor) -> WeightScale:
    """How a kernel finds and reads the scales of a weight in one of `DECODED_FORMATS`."""
    recipe, dtype = weight.recipe, weight.recipe.scale_dtype
    group = None if recipe.block_size == WHOLE_ROW else recipe.block_size
    if weight.format == "int4":
        return WeightScale(dtype, group, "rows", 2 * dtype.itemsize, recipe.zero_point)
    if recipe.scaling == "block":
        return WeightScale(dtype, group, "swizzled")
    return WeightScale(dtype, group, "shared" if recipe.block_rows > 1 else "rows")


def records_of(weight: QuantizedTensor) -> Matrix:
    """The scales as (..., rows or bands, records of a row). Only its strides count, in bytes."""
    (data, scales, _), size = weight.stored, weight_scale_of(weight).record_bytes
    strides = [stride * scales.itemsize for stride in Matrix.of(scales).strides]
    batch = data.shape[:-2]
    if weight.format == "int4":
        inner = size, row_count(data) * size
    elif weight.recipe.scaling == "block":
        bands = max(1, storage.ceil_div(row_count(data), BAND_ROWS))
        inner = scales.shape[-1] // bands, BAND_ROWS * size
    else:
        inner = strides[-2] if scales.dim() > 1 else 0, strides[-1]
    return Matrix((*batch, 1, 1), (*strides[: len(batch)], *inner), torch.uint8)


def realignment(weight: QuantizedTensor) -> Transfer | None:
    """The copy that the scales need if their records are not aligned."""
    size = weight_scale_of(weight).record_bytes
    if address(weight.stored.scales) % size == 0:
        return None
    return Realign(size)
