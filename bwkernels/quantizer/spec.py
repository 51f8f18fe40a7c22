"""What the kernel of `quantize` is compiled from, and what a launch is given. Plain Python."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bwkernels.gemm.spec.elements import name
from bwkernels.quant.formats import Recipe

CHUNK, SPAN = 16, 128  # In elements. The `device` package describes both.
SPAN_THREADS = 4
TILE_ROWS = 128  # Of swizzled scales, and of a block of fp8_block.
VECTOR_BYTES = 16
# The threads of a CTA for each walk. The "row" walk has more for a long row.
THREADS = {"span": 128, "row": 128, "tile": TILE_ROWS * SPAN_THREADS, "tensor": 512}
# The spans that a CTA of the "tensor" walk loads at once, and that it rounds of a small tensor.
STEP_SPANS, SMALL_PART_SPANS = THREADS["tensor"] // SPAN_THREADS, 128 // SPAN_THREADS
AGREEMENT_BYTES = 1024  # Of shared memory. That is room for two meetings of a CTA's threads.
SHELF_BYTES = 224 * 1024  # At most. With the above, it fits an SM of either architecture.


@dataclass(frozen=True)
class QuantizeSpec:
    """One kernel serves a recipe and a dtype, at every shape and with any strides."""

    arch: str
    dtype: torch.dtype
    recipe: Recipe

    entry = "bwkernels.quantizer.device.kernel"

    @property
    def walk(self) -> str:
        """What must be read before an element can be rounded. It is a key of `THREADS`."""
        recipe = self.recipe
        if recipe.scaling == "tensor" or recipe.has_tensor_scale:
            return "tensor"
        return "tile" if recipe.block_rows > 1 else "span" if self.reach else "row"

    @property
    def reach(self) -> int:
        """The elements under one scale, or 0 if they are more than one span holds."""
        return max(self.recipe.block_size or 0, 0) if self.recipe.block_rows == 1 else 0

    @property
    def is_swizzled(self) -> bool:
        return self.recipe.scaling == "block"

    @property
    def held_dtype(self) -> torch.dtype:
        """The type in which elements wait in registers."""
        return torch.float32 if self.dtype == torch.float64 else self.dtype

    @property
    def chunk_words(self) -> int:
        return CHUNK * self.held_dtype.itemsize // 4

    @property
    def step_bytes(self) -> int:
        """What a CTA of the "tensor" walk loads at once."""
        return STEP_SPANS * SPAN * self.held_dtype.itemsize

    @property
    def steps_at_once(self) -> int:
        """The steps whose loads fit in the registers together."""
        return 4 // self.held_dtype.itemsize

    @property
    def sm_threads(self) -> int:
        """The threads that must fit on an SM, which bounds their registers and a CTA's size.

        With fewer, too few loads would be in flight. With more, registers would spill. The
        "tensor" walk has one CTA on an SM, which takes all its shared memory.
        """
        return 512 if self.held_dtype.itemsize == 4 or self.walk == "tensor" else 1024

    @property
    def converts_to_fp4(self) -> bool:
        """Whether the GPU has an instruction that rounds to e2m1."""
        return self.arch != "sm_90a"

    def __str__(self) -> str:
        choices = [str(choice) for choice in self.recipe.spelled() if choice is not None]
        return "_".join(["quantize", name(self.dtype), *choices])


class Words(NamedTuple):
    """The 8-byte words that the launcher reads. Only the five addresses change between calls."""

    source: Any
    data: Any
    scales: Any
    tensor_scale: Any
    counters: Any  # It is 0 if each CTA is to find the whole tensor's peak by itself.
    k: Any
    depth: Any  # K with the padding of a stored row.
    rows: Any  # Of one matrix.
    covered_rows: Any  # With the padding of their last tile, if the scales come in tiles.
    batches: Any
    inner_batches: Any  # The batches lie in two dimensions, and this is the size of the second.
    outer_stride: Any  # Strides count bytes.
    inner_stride: Any
    row_stride: Any
    k_stride: Any
    is_aligned: Any  # Whether every whole chunk can be loaded as vectors.
    row_threads: Any  # In the "row" walk, those that share a row.
    band_shift: Any  # Spans are numbered in bands of 2 to this power of rows.
    steps: Any  # These three are of the "tensor" walk.
    parts: Any
    shelved: Any  # The steps of a part that stay in shared memory.
    threads: Any
    ctas: Any
