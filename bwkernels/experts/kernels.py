"""Launches the experts' small kernels. No size may be zero.

Those that a forward pass needs are prepared once, for any tensors like the first ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bwkernels.experts.spec import (
    MAX_EXPERTS,
    SORT_WARPS,
    WEIGHT_TYPES,
    CombineSpec,
    ExpertSumsSpec,
    InterleaveSpec,
    PairSumsSpec,
    SortSpec,
    Strip,
    TopKGradientSpec,
    TopKSpec,
)
from bwkernels.gemm.describe.copies import address
from bwkernels.gemm.spec.layout import ceil_div, round_up
from bwkernels.runtime.targets import Allocator, Target

_USUAL_EXPERTS = 1024  # A sort for more takes most of an SM's shared memory.
_PAIRS_WORTH_A_CTA = 2048
_MAX_SORT_CTAS = 64  # Each of them reads the counts of all.
_address = Tensor.data_ptr


class Routing(NamedTuple):
    """The pairs, sorted by expert. Those whose index is out of range follow the last expert's."""

    ends: Tensor  # Where each expert's rows end.
    tokens: Tensor  # The token of each row.
    weights: Tensor  # The routing weight of each row, in float32. The others are int32.
    rows: Tensor  # The row of each pair, or -1 if its index is out of range.

    @classmethod
    def empty(cls, like: Tensor, experts: int, pairs: int) -> "Routing":
        sizes, dtypes = (
            (experts, *[pairs] * 3),
            (torch.int32, torch.int32, torch.float32, torch.int32),
        )
        return cls(*(like.new_empty(n, dtype=x) for n, x in zip(sizes, dtypes, strict=True)))


def allocator(target: Target, dtype: torch.dtype, *shape: int) -> Allocator:
    return target.allocator(torch.empty(shape, dtype=dtype, device="meta"))


class TopK:
    """Makes each token's weights, like `like`, and its index from its dense logits."""

    def __init__(
        self, target: Target, logits: Tensor, like: Tensor, over_all: bool, max_sms: int | None
    ) -> None:
        (tokens, top_k), experts = like.shape, logits.shape[1]
        self._sizes = tokens, experts, top_k, _limit(target, max_sms)
        self._weights = target.allocator(like)
        self._index = allocator(target, torch.int64, tokens, top_k)
        spec = TopKSpec(
            target.device.arch, logits.dtype, like.dtype, ceil_div(experts, 32), over_all
        )
        self._launch = target.launcher(spec)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        tensors = logits, self._weights(logits), self._index(logits)
        self._launch((*map(_address, tensors), *self._sizes), tensors)
        return tensors[1:]


class Sort:
    """Makes the `Routing` of an index and its weights, which are (tokens, top_k)."""

    def __init__(
        self, target: Target, index: Tensor, weights: Tensor, experts: int, max_sms: int | None
    ) -> None:
        pairs, top_k = index.numel(), index.shape[1]
        ctas = min(ceil_div(pairs, _PAIRS_WORTH_A_CTA), _MAX_SORT_CTAS, max_sms or _MAX_SORT_CTAS)
        run = round_up(ceil_div(pairs, ctas * SORT_WARPS), 32)
        self._sizes = (
            *(stride * index.itemsize for stride in index.stride()),
            int(index.dtype == torch.int64),
            *(stride * weights.itemsize for stride in weights.stride()),
            WEIGHT_TYPES.index(weights.dtype),
            *(pairs, top_k, experts, run, ctas),
        )
        outputs = Routing.empty(torch.empty(0, device="meta"), experts, pairs)
        self._allocators = [target.allocator(like) for like in outputs]
        self._counts = allocator(target, torch.int32, ctas, experts + 1) if ctas > 1 else None
        capacity = _USUAL_EXPERTS if experts <= _USUAL_EXPERTS else MAX_EXPERTS
        self._launch = target.launcher(SortSpec(target.device.arch, capacity))

    def __call__(self, index: Tensor, weights: Tensor) -> Routing:
        routing = Routing(*[allocate(index) for allocate in self._allocators])
        tensors = index, weights, *routing
        arguments = *map(_address, tensors), *self._sizes
        if self._counts is None:
            self._launch((0, 0, *arguments), tensors)
            return routing
        counts = self._counts(index)
        for only_counts in (1, 0):
            self._launch((only_counts, _address(counts), *arguments), (counts, *tensors))
        return routing


class Combine:
    """Makes (tokens, columns) from a new, dense tensor that has a row for each pair."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        shape: tuple[int, int],
        top_k: int,
        max_sms: int | None,
    ) -> None:
        tokens, columns = shape
        self._sizes = tokens, top_k, columns, _limit(target, max_sms)
        self._allocate = allocator(target, dtype, *shape)
        strip = Strip(dtype, columns * dtype.itemsize % 16 == 0)
        at_once = 2 if top_k <= 2 else 4 if top_k <= 4 else 8
        self._launch = target.launcher(CombineSpec(target.device.arch, strip, at_once))

    def __call__(self, source: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        out, factors = self._allocate(source), 0 if weights is None else _address(weights)
        self._launch(
            (_address(source), _address(rows), factors, _address(out), *self._sizes),
            (source, rows, weights, out),
        )
        return out


def top_k_gradient(
    target: Target, logits: Tensor, index: Tensor, grad: Tensor, over_all: bool, max_sms: int | None
) -> Tensor:
    """The gradient of the logits of `TopK`, from that of its weights. All tensors are dense."""
    (tokens, experts), tensors = logits.shape, (logits, grad, index, torch.empty_like(logits))
    types = logits.dtype, grad.dtype
    spec = TopKGradientSpec(target.device.arch, *types, ceil_div(experts, 32), over_all)
    sizes = tokens, experts, index.shape[1], _limit(target, max_sms)
    target.launcher(spec)((*map(_address, tensors), *sizes), tensors)
    return tensors[-1]


def expert_sums(
    target: Target, source: Tensor, routing: Routing, max_sms: int | None, *, of_tokens: bool
) -> Tensor:
    """The float32 sum of each expert's rows. The lines of `source` must be contiguous.

    They are the rows themselves, or `of_tokens`: then a row is its token's line times its weight.
    """
    experts, columns, size = routing.ends.shape[0], source.shape[1], source.itemsize
    out, row_bytes = (
        source.new_empty(experts, columns, dtype=torch.float32),
        source.stride(0) * size,
    )
    strip = Strip(source.dtype, (address(source) | row_bytes | columns * size) % 16 == 0)
    gathering = (_address(routing.tokens), _address(routing.weights)) if of_tokens else (0, 0)
    arguments = _address(source), row_bytes, _address(routing.ends), *gathering, _address(out)
    target.launcher(ExpertSumsSpec(target.device.arch, strip))(
        (*arguments, experts, columns, _limit(target, max_sms)), (source, out, *routing)
    )
    return out


def pair_sums(target: Target, source: Tensor, rows: Tensor, max_sms: int | None) -> Tensor:
    """For each pair, the sum of its row of a dense float32 tensor, or 0 if it has no row."""
    tensors = source, rows, source.new_empty(rows.shape)
    target.launcher(PairSumsSpec(target.device.arch))(
        (*map(_address, tensors), *source.shape, _limit(target, max_sms)), tensors
    )
    return tensors[-1]


def interleaved(target: Target, both: Tensor, max_sms: int | None) -> Tensor:
    """(rows, 2 * columns) from a new (2, rows, columns), whose rows are multiples of 16 bytes."""
    out = both.new_empty(both.shape[1], 2 * both.shape[2])
    start, size = _address(both), both.nbytes // 2
    target.launcher(InterleaveSpec(target.device.arch, both.itemsize))(
        (start, start + size, _address(out), size, _limit(target, max_sms)), (both, out)
    )
    return out


def _limit(target: Target, max_sms: int | None) -> int:
    """The most CTAs that a kernel may have, or 0 for any number."""
    return max_sms if max_sms is not None and max_sms < target.device.sm_count else 0
