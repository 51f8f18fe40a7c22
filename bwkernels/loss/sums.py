"""Gradients that are summed over the chunks in float32, and scaled once the backward is reached."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.gemm import api
from bwkernels.gemm.spec.layout import ceil_div, round_up
from bwkernels.loss.spec import ScaleSpec
from bwkernels.runtime.targets import target_for

_TILE_ROWS = 256
_OWN_KERNEL_FROM = 2**22  # Elements. Below this, PyTorch's product is not worth a compile to beat.


def kept_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which a gradient waits for the backward.

    A float16 one could underflow there, before a loss scale has been applied to it.
    """
    return dtype if dtype == torch.bfloat16 else torch.float32


class Sum(NamedTuple):
    """Some rows of a gradient, to which each chunk adds a product."""

    rows: slice
    running: Tensor  # In float32.
    final: Tensor  # The last chunk writes here.

    def add(
        self, a: Tensor, b: Tensor, is_first: bool, is_last: bool, limits: dict[str, Any]
    ) -> None:
        out = self.final if is_last else self.running
        if is_first or out.dtype == torch.float32:
            api.gemm(a, b, out=out, accumulates=not is_first, **limits)
        else:  # A last chunk that rounds the sums has to read them.
            api.gemm(a, b, out=out, c=self.running, **limits)


def weight_sums(gradient: Tensor, *, in_one_step: bool) -> list[Sum]:
    """The parts of the weight's gradient, in the order in which the last chunk must finish them.

    A bfloat16 gradient is unused until then. So the float32 sums of its last three sevenths lie in
    its own first six. The last seventh is finished first, which frees the place of the two before.
    """
    if in_one_step or gradient.dtype == torch.float32 or gradient.numel() == 0:
        return [Sum(slice(None), gradient, gradient)]
    rows, columns = gradient.shape
    last = min(rows, round_up(ceil_div(6 * rows, 7), _TILE_ROWS))
    middle = min(last, round_up(ceil_div(2 * last, 3), _TILE_ROWS))
    borrowed = gradient.view(-1)[: 2 * (rows - middle) * columns].view(torch.float32)
    borrowed = borrowed.view(rows - middle, columns)
    parts = [
        (slice(last, rows), borrowed[last - middle :]),
        (slice(middle, last), borrowed[: last - middle]),
        (slice(middle), gradient.new_empty(middle, columns, dtype=torch.float32)),
    ]
    return [Sum(part, running, gradient[part]) for part, running in parts if len(running)]


def scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype, *, may_overwrite: bool) -> Tensor:
    """`gradient * factor` in float32, rounded to `dtype`. `factor` is one float32."""
    size = gradient.numel()
    suits = gradient.dtype == dtype == torch.bfloat16 and size >= _OWN_KERNEL_FROM and size % 8 == 0
    where = target_for(gradient.device) if suits and gradient.is_contiguous() else None
    if where is None:
        # With a dimension of its own, the factor is not rounded to the gradient's type.
        return torch.mul(
            gradient, factor.reshape(1), out=gradient.new_empty(gradient.shape, dtype=dtype)
        )
    result = gradient if may_overwrite else gradient.clone()
    launch = where.launcher(ScaleSpec(where.device.arch))
    launch(
        (result.data_ptr(), 2 * size, factor.data_ptr(), where.device.sm_count), (result, factor)
    )
    return result
