"""A prepared call of the kernel: everything is decided that depends only on shape and strides."""

import array
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.gemm.spec.layout import ceil_div, round_up
from bwkernels.quant import storage
from bwkernels.quant.formats import Recipe
from bwkernels.quant.stored import Stored, scale_shape
from bwkernels.quantizer.spec import (
    SHELF_BYTES,
    SMALL_PART_SPANS,
    SPAN,
    SPAN_THREADS,
    STEP_SPANS,
    THREADS,
    TILE_ROWS,
    VECTOR_BYTES,
    QuantizeSpec,
    Words,
)
from bwkernels.runtime.targets import Target

_WARP = 32
_MOST_INDICES = 2**31 - 2**20  # Spans and columns are counted in 32 bits, and a loop may overshoot.
# A warp that has one span of eight rows stores their scales side by side. With few rows, such bands
# would leave many lanes idle.
_BAND_ROWS, _FEWEST_BANDED_ROWS = _WARP // SPAN_THREADS, 64
# Where neighbouring rows share the sectors of memory, a warp should have several of them. That
# leaves enough threads only if there are many rows for each SM.
_TRANSPOSED_ROW_THREADS, _MANY_ROWS = 8, 24
_address = Tensor.data_ptr


def empty_result(x: Tensor, recipe: Recipe) -> Stored:
    """Uninitialised tensors with the layouts that `quantize` gives `x`."""
    element, k = recipe.element, x.shape[-1]
    width = storage.padded_depth(k, element.bits) * element.bits // 8
    data = x.new_empty(*x.shape[:-1], width, dtype=_stored_dtype(element.dtype))
    shape, dtype = scale_shape(data, recipe, k), _stored_dtype(recipe.scale_dtype)
    if recipe.format in ("fp8_group", "int8_group"):  # As `storage.along_rows` lays them out.
        scales = x.new_empty(shape[-1], *shape[:-1], dtype=dtype).movedim(0, -1)
    else:
        scales = x.new_empty(shape, dtype=dtype)
    tensor_scale = x.new_empty((), dtype=torch.float32) if recipe.has_tensor_scale else None
    return Stored(data, scales, tensor_scale)


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def is_within_limits(x: Tensor) -> bool:
    """Whether the kernel has anything to do for `x`, and can count its spans."""
    if x.numel() == 0:
        return False
    *batch, rows, k = 1, *x.shape
    spans = math.prod(batch) * round_up(rows, TILE_ROWS) * ceil_div(k, SPAN)
    return max(spans, k) < _MOST_INDICES


def has_few_strides(x: Tensor) -> bool:
    """Whether the batches of `x` lie in at most two dimensions, which is all the kernel takes."""
    return len(_batch_dimensions(x)) == 2


def _batch_dimensions(x: Tensor) -> list[tuple[int, int]]:
    """The sizes and strides of at least two dimensions. Neighbours are joined where they can be."""
    found: list[tuple[int, int]] = []
    for size, stride in zip(x.shape[:-2], x.stride()[:-2], strict=True):
        if size > 1:
            follows = found and found[-1][1] == size * stride
            found.append((size * found.pop()[0] if follows else size, stride))
    return [(1, 0)] * (2 - len(found)) + found


class Call:
    """Quantizes any tensor that is like the one it was prepared for, in one launch."""

    def __init__(self, x: Tensor, recipe: Recipe, target: Target) -> None:
        spec = QuantizeSpec(target.device.arch, x.dtype, recipe)
        like = empty_result(torch.empty(x.shape, device="meta"), recipe)
        self._allocators = [target.allocator(tensor) for tensor in like if tensor is not None]
        self._words = _words(x, spec, target.device.sm_count)
        self._counters = target.counters if self._words.counters else None
        self._spare: list[tuple[Any, tuple[int]]] = []
        self._launch = target.launcher(spec)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Return the tensors of a `Stored`."""
        # Another thread may be in the middle of this very call, so each takes words of its own.
        try:
            words, arguments = spare = self._spare.pop()
        except IndexError:
            words = array.array("q", self._words)
            words, arguments = spare = words, (words.buffer_info()[0],)
        words[0], results, zeros = _address(x), [], None
        for place, allocate in enumerate(self._allocators, 1):
            results.append(result := allocate(x))
            words[place] = _address(result)
        if self._counters is not None:
            words[4], zeros = self._counters()
        self._launch(arguments, (x, zeros, *results))
        self._spare.append(spare)
        return results


def _words(x: Tensor, spec: QuantizeSpec, sm_count: int) -> Words:
    """The addresses are left out, but `counters` is 1 if the launch needs those."""
    (outer, outer_stride), (inner, inner_stride) = _batch_dimensions(x)
    *_, rows, k = 1, *x.shape
    batches, spans, walk = outer * inner, ceil_div(k, SPAN), spec.walk
    down = x.stride(-2) if rows > 1 else 0
    strides = [each * x.itemsize for each in (outer_stride, inner_stride, down, x.stride(-1))]
    is_aligned = all(each % VECTOR_BYTES == 0 for each in (x.data_ptr(), *strides[:3]))
    covered_rows = round_up(rows, TILE_ROWS) if spec.is_swizzled or walk == "tile" else rows
    threads, row_threads = THREADS[walk], _row_threads(spans, spec.sm_threads)
    lines = batches * (rows if walk == "tensor" else covered_rows)
    band = _BAND_ROWS if lines >= _FEWEST_BANDED_ROWS else 1
    numbered = round_up(lines, band) * spans
    ctas, sharing = ceil_div(numbered * SPAN_THREADS, threads), _Sharing()
    if walk == "row":
        if down == 1 and lines >= _MANY_ROWS * sm_count:
            row_threads = min(row_threads, _TRANSPOSED_ROW_THREADS)
        threads = threads if row_threads <= _WARP else row_threads
        ctas = ceil_div(batches * rows, threads // row_threads)
    elif walk == "tensor":
        sharing = _share_out(numbered, spec, sm_count)
        paddings = batches * spans * (covered_rows > rows)
        ctas = max(sharing.parts, min(sharing.parts + paddings, sm_count))
    words = (
        *(0, 0, 0, 0, int(sharing.shelved > 0)),
        *(k, storage.padded_depth(k, spec.recipe.element.bits), rows, covered_rows, batches, inner),
        *strides,
        int(is_aligned and x.stride(-1) == 1),
        *(row_threads, band.bit_length() - 1, *sharing, threads, ctas),
    )
    return Words._make(words)


class _Sharing(NamedTuple):
    """How the "tensor" walk deals out a tensor. `Words` describes the fields."""

    steps: int = 0
    parts: int = 1
    shelved: int = 0


def _share_out(spans: int, spec: QuantizeSpec, sm_count: int) -> _Sharing:
    steps = ceil_div(spans, STEP_SPANS)
    if steps <= spec.steps_at_once:  # Every CTA loads all of it, and needs no shelf or counters.
        return _Sharing(steps, ceil_div(spans, SMALL_PART_SPANS))
    parts = min(steps, sm_count, THREADS["tensor"])
    return _Sharing(steps, parts, min(ceil_div(steps, parts), SHELF_BYTES // spec.step_bytes))


def _row_threads(spans: int, most: int) -> int:
    """A power of two within a warp, or else whole warps. If possible, they hold all the row."""
    wanted = spans * SPAN_THREADS
    if wanted <= _WARP:
        return 1 << (wanted - 1).bit_length()
    return round_up(ceil_div(wanted, ceil_div(wanted, most)), _WARP)
