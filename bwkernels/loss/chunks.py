"""Each token's loss, and the gradients of their weighted sum, a chunk of tokens at a time.

A chunk takes three products. The first makes its logits and begins their softmax. Then one small
kernel finishes each row, which leaves the logits' gradient in their place. The other two products
turn that into the gradients of `x` and of the weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.gemm import api
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.spec.layout import ceil_div, round_up
from bwkernels.gemm.spec.program import Program
from bwkernels.gemm.spec.softmax import HEADER_WORDS, Softmax
from bwkernels.loss.spec import RowsSpec
from bwkernels.loss.sums import Sum, kept_dtype, weight_sums
from bwkernels.runtime.targets import Target, target_for

MAX_CHUNK = 4096  # Tokens. More would make the products no faster.
TILE_ROWS = 128
# With these, each piece of a tile is one span of the caller's rows, and finished by one warp.
WHOLE_SPANS = GemmConfig(swap_ab=False, max_trim=0, split_k=1, stream_k=False)
_SCALE = Program.of(lambda product, factor: product * factor, 2)


class Settings(NamedTuple):
    """The arguments of `linear_cross_entropy` that reach the kernels and are no tensors."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None
    use_2cta: bool | None = None
    batch_invariant: bool = False
    max_sms: int | None = None


class Gradients(NamedTuple):
    """Something for each of the three differentiable arguments."""

    x: Any
    weight: Any
    bias: Any


def results_like(x: Tensor, weight: Tensor, wanted: Gradients) -> tuple[Tensor, Gradients]:
    """Room for the losses and the gradients. One that is not wanted has no elements."""
    shapes = x.shape, weight.shape, weight.shape[:1]
    dtypes = kept_dtype(x.dtype), kept_dtype(x.dtype), torch.float32
    gradients = (
        x.new_empty(shape if is_wanted else (0,), dtype=dtype)
        for shape, dtype, is_wanted in zip(shapes, dtypes, wanted, strict=True)
    )
    return x.new_empty(x.shape[0], dtype=torch.float32), Gradients(*gradients)


def chunk_size(tokens: int, hidden: int, sums_weight: bool) -> int:
    """The tokens in a chunk.

    Each further chunk reads and writes the weight's float32 gradient once more, so chunks are as
    few as memory allows. A wide layer gets smaller ones, since that gradient takes more of it.
    """
    if sums_weight and tokens <= hidden:  # The float32 sums would take more than all the logits.
        return tokens
    fewest = (2 if tokens >= 4 * hidden else 3) if sums_weight else 4
    count = max(fewest, ceil_div(tokens, MAX_CHUNK))
    return min(tokens, round_up(ceil_div(tokens, count), TILE_ROWS))


def losses_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    wanted: Gradients,
    settings: Settings,
) -> tuple[Tensor, Gradients]:
    """The loss of each row of `x`, and the gradients of `(losses * token_weights).sum()`.

    `token_weights` is float32, and needed only if a gradient is wanted.
    """
    losses, gradients = results_like(x, weight, wanted)
    (tokens, hidden), where = x.shape, _target_of(x)
    if where is None or tokens == 0:
        return losses, Gradients(*(gradient.zero_() for gradient in gradients))
    is_ignored = target == settings.ignore_index
    columns = target.masked_fill(is_ignored | (target < 0) | (target >= weight.shape[0]), -1)
    factors = None
    if token_weights is not None and any(wanted):
        factors = token_weights.masked_fill(columns < 0, torch.nan).masked_fill_(is_ignored, 0)

    size = chunk_size(tokens, hidden, wanted.weight)
    chunks = _Chunks(weight, bias, size, settings, where)
    sums = weight_sums(gradients.weight, in_one_step=size == tokens) if wanted.weight else []
    bias_sum = Sum(slice(None), gradients.bias[None], gradients.bias[None])
    for start in range(0, tokens, size):
        rows, steps = slice(start, start + size), (start == 0, start + size >= tokens)
        own_factors = None if factors is None else factors[rows]
        slopes = chunks.softmax(x[rows], columns[rows], losses[rows], own_factors)
        if own_factors is None:
            continue
        missing = own_factors[:, None] if chunks.form.stores_exponentials else None
        if wanted.x:
            chunks.input_gradient(slopes, missing, gradients.x[rows])
        scaled = _times(x[rows], missing) if sums else x
        for part in sums:
            part.add(slopes[:, part.rows].t(), scaled, *steps, chunks.limits)
        if wanted.bias:
            ones = _times(x.new_ones(slopes.shape[0], 1), missing)
            bias_sum.add(ones.view(1, -1), slopes, *steps, chunks.limits)
    return losses.masked_fill_(is_ignored, 0), gradients


class _Chunks:
    """The buffers that every chunk uses in turn."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, size: int, settings: Settings, where: Target
    ) -> None:
        self.form = Softmax(weight.dtype, settings.softcap, settings.label_smoothing > 0)
        names = "use_2cta", "batch_invariant", "max_sms"
        self.limits = {name: getattr(settings, name) for name in names}
        self._weight, self._bias, self._smoothing = weight, bias, float(settings.label_smoothing)
        self._finish = where.launcher(RowsSpec(where.device.arch, self.form))
        spans = ceil_div(weight.shape[0], self.form.span)
        words = round_up(HEADER_WORDS + spans * self.form.entry_words, 8)
        self._logits = weight.new_empty(size, spans * self.form.span)
        self._records = weight.new_empty((size, words), dtype=torch.float32)

    def softmax(self, x: Tensor, columns: Tensor, losses: Tensor, factors: Tensor | None) -> Tensor:
        """Write `losses`, and return the logits' gradient if `factors` holds the rows' weights.

        Where the form stores exponentials, `factors` becomes what each row is yet to be scaled by.
        """
        rows, vocabulary = x.shape[0], self._weight.shape[0]
        logits, records = self._logits[:rows, :vocabulary], self._records[:rows]
        records.view(torch.int32)[:, 0] = columns
        options = dict(self.limits, config=WHOLE_SPANS, softmax=self.form, softmax_records=records)
        api.gemm(x, self._weight.t(), bias=self._bias, out=logits, **options)
        buffers = logits.data_ptr(), records.data_ptr(), records.shape[1], losses.data_ptr()
        weights = 0 if factors is None else factors.data_ptr()
        self._finish(
            (*buffers, weights, rows, vocabulary, self._smoothing),
            (self._logits, records, losses, factors),
        )
        return logits

    def input_gradient(self, slopes: Tensor, missing: Tensor | None, out: Tensor) -> None:
        scaling = {} if missing is None else {"activation": _SCALE, "extras": (missing,)}
        api.gemm(slopes, self._weight, out=out, **scaling, **self.limits)


def _target_of(x: Tensor) -> Target | None:
    try:
        return target_for(x.device)
    except ValueError as error:
        raise ValueError(str(error).replace("a and b are", "x is")) from None


def _times(rows: Tensor, factors: Tensor | None) -> Tensor:
    """Multiply in float32, and round once."""
    return rows if factors is None else torch.mul(rows, factors, out=rows.new_empty(rows.shape))
