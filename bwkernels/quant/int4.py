"""The int4 format: its rounding, and the order in which its codes and scales are stored.

A value is `(code - zero) * scale`. Codes run from 0 to 15, and a group of neighbours along K shares
one scale and one zero point. Without zero points of its own, each group has 8.
"""

import math
from typing import Any

import torch
from torch import Tensor

from bwkernels.quant import formats, storage
from bwkernels.quant.formats import WHOLE_ROW, Recipe

MIDDLE = formats.INT4_MIDDLE
RUN = 32  # Codes change places within runs of this length.
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LAST_CODE = 15


def spelled_size(block_size: Any, k: int) -> Any:
    """A `block_size` as a recipe has it. Any other size that equals K means a whole row."""
    is_other = type(block_size) is int and block_size not in (32, 64, 128)
    return WHOLE_ROW if is_other and block_size == k else block_size


def round_groups(groups: Tensor, recipe: Recipe) -> list[Tensor]:
    """Round float32 `(..., groups, size)`. Return the codes, the scales and any zero points.

    The codes are chosen for the scale as it is stored, so rounding that adds no error of its own.
    """
    finite, dtype = groups.isfinite(), recipe.scale_dtype
    values = torch.where(finite, groups, 0.0)
    steps = values.new_full((), recipe.element.largest)  # CUDA would multiply by a reciprocal.
    if recipe.zero_point:
        below = (-values).amax(-1, keepdim=True).clamp(min=0)
        above = values.amax(-1, keepdim=True).clamp(min=0)
        span = above * 0.5 + below * 0.5  # The whole span could overflow.
        is_zero, scales = (above == 0) & (below == 0), span / steps * 2
    else:
        peaks = values.abs().amax(-1, keepdim=True)
        is_zero, scales = peaks == 0, peaks / steps
    # A float32 subnormal could be flushed to zero. Those of float16 cannot, and are common.
    least = 2.0**-24 if dtype == torch.float16 else 2.0**-126
    scales = torch.where(is_zero, 1.0, scales.clamp(least, torch.finfo(dtype).max)).to(dtype)
    zeros = (below / scales.float()).round().clamp(max=_LAST_CODE) if recipe.zero_point else MIDDLE
    codes = ((values / scales.float()).round() + zeros).clamp(0, _LAST_CODE).to(torch.uint8)
    parts = [torch.where(finite.all(-1, keepdim=True), scales, math.nan)]
    parts += [zeros.to(torch.uint8)] if isinstance(zeros, Tensor) else []
    return [codes, *(part.squeeze(-1) for part in parts)]


def pack(codes: Tensor) -> Tensor:
    """Pad uint8 codes along K, and pack them in the order in which the kernels decode them.

    A run of 32 codes is four 32-bit words. Code `8j + 2c + e` is nibble `j + 4e` of word `c`. So a
    word holds what one thread gives to the MMA, and one mask takes two neighbours out of it.
    """
    codes = storage.padded_to(codes, storage.padded_depth(codes.shape[-1], 4))
    runs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // RUN, 4, 4, 2)
    return storage.pack(runs.movedim(-3, -1).flatten(-4), 4)


def unpack(data: Tensor) -> Tensor:
    """Undo `pack`, but keep the padding."""
    codes = storage.unpack(data, 4)
    runs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // RUN, 4, 2, 4)
    return runs.movedim(-1, -3).flatten(-4)


def scale_shape(rows: int, groups: int, recipe: Recipe) -> tuple[int, int, int]:
    return groups if recipe.zero_point else storage.ceil_div(groups, 2), rows, 2


def pack_scales(scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Bring `(..., rows, groups)` to `(..., pairs, rows, 2)`.

    A pair is a scale and its zero point, or else the scales of two groups. Even of 16-bit numbers,
    it has the 4 bytes that an asynchronous copy needs, and the pairs of a tile's rows lie together.
    """
    if zeros is None:
        count = storage.ceil_div(scales.shape[-1], 2)
        pairs = storage.padded_to(scales, 2 * count).reshape(*scales.shape[:-1], count, 2)
    else:
        pairs = torch.stack([scales, zeros.to(scales.dtype)], -1)
    return pairs.transpose(-3, -2).contiguous()


def unpack_scales(stored: Tensor, recipe: Recipe, k: int) -> tuple[Tensor, Tensor | None]:
    """Undo `pack_scales`. The zero points keep the dtype of the scales."""
    pairs = stored.transpose(-3, -2)
    if recipe.zero_point:
        return pairs[..., 0], pairs[..., 1]
    return pairs.flatten(-2)[..., : recipe.groups(k)], None


def dequantize(
    data: Tensor, stored_scales: Tensor, order: Tensor | None, recipe: Recipe, k: int
) -> Tensor:
    def spread(part: Tensor) -> Tensor:
        part = part.float() if data.dim() > 1 else part[0].float()
        if recipe.block_size is None or recipe.block_size == WHOLE_ROW:
            return part
        return part.repeat_interleave(recipe.block_size, -1)[..., :k]

    scales, zeros = unpack_scales(stored_scales, recipe, k)
    values = unpack(data)[..., :k].float() - (MIDDLE if zeros is None else spread(zeros))
    values = values * spread(scales)
    if order is None:
        return values
    columns = order.long().unsqueeze(-2) if data.dim() > 1 else order.long()
    return torch.zeros_like(values).scatter(-1, columns.expand(values.shape), values)


def check_plain(codes: Tensor, scales: Tensor, zeros: Tensor | None, block_size: Any) -> Recipe:
    """Check the arguments of `QuantizedTensor.from_int4`, and return their recipe."""
    if scales.dtype not in SCALE_DTYPES:
        raise TypeError(f"scales must be {' or '.join(map(str, SCALE_DTYPES))}, got {scales.dtype}")
    if codes.dim() < 2:
        raise ValueError(f"codes must have shape (..., rows, K), got {tuple(codes.shape)}")
    size = spelled_size(block_size, codes.shape[-1])
    recipe = formats.choose("int4", None, size, scales.dtype, zeros is not None)
    shape = *codes.shape[:-1], recipe.groups(codes.shape[-1])
    for name, tensor in (("scales", scales), ("zeros", zeros)):
        if tensor is not None and (tensor.shape != shape or tensor.device != codes.device):
            raise ValueError(
                f"{name} must have shape {shape} and be on {codes.device} for codes of shape "
                f"{tuple(codes.shape)}, got {tuple(tensor.shape)} on {tensor.device}"
            )
    for name, tensor, last in (("codes", codes, _LAST_CODE), ("zeros", zeros, _LAST_CODE + 1)):
        if tensor is None:
            continue
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
        if tensor.numel() and not tensor.is_meta and (tensor.min() < 0 or tensor.max() > last):
            raise ValueError(
                f"{name} must be from 0 to {last}, got {int(tensor.min())} to {int(tensor.max())}: "
                "add 8 to signed ones"
            )
    return recipe
