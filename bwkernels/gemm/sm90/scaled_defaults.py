"""Hopper's default kernels for `fp8_group` and `fp8_block`.

They are the tiles of accurate fp8 that have registers left for the scales.
"""

import functools

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.spec.entry import kernel
from bwkernels.gemm.spec.kernel import Signature

_PAIR, _ROW_PAIR = (2, 1), (1, 2)
_swapped = functools.partial(kernel, swap_ab=True)

# The weight takes the MMA's M side.
_FEW_ROWS = (
    *(_swapped(64, 16, 256, split_k=split) for split in (1, 2, 5, 8)),
    *(_swapped(64, 32, 256, split_k=split) for split in (1, 2, 3, 5)),
)


def kernels(signature: Signature) -> tuple[GemmConfig, ...]:
    # A gated result that is quantized needs the widest tile, which spills if K is split in two.
    is_tight = signature.quantizes and signature.gated and not signature.ragged
    return tuple(x for x in _listed(signature) if not (is_tight and x.split_k == 2))


def _listed(signature: Signature) -> tuple[GemmConfig, ...]:
    """Blocks go on the MMA's N side, where a thread then needs few scales for all its columns."""
    assert signature.sum_scales is not None
    a, b = signature.sum_scales
    swaps = a.rows > b.rows
    make = functools.partial(kernel, swap_ab=swaps)
    # With a scale for each column, the widest tiles would have to sum in narrow runs.
    has_blocks = (a if swaps else b).rows > 1 and not b.is_shifted
    widest = 256 if has_blocks else 192
    if signature.ragged:  # Many groups fill the SMs without a split of K.
        return (
            *(make(128, n, 128, x) for n in (widest, 128) for x in ((1, 1), _PAIR, _ROW_PAIR)),
            *(make(64, n, 256) for n in (128, 64)),
            *(_swapped(128, n, 128) for n in (64, 32, 16)),
            *(_swapped(64, 16, 256, split_k=split) for split in (1, 2, 4)),
        )
    return (
        *(make(128, n, 128, _PAIR) for n in (256, 224, 192, 160, 128, 96) if n <= widest),
        # Stream-K leaves no registers for a wide run with a scale for each column.
        make(128, widest, 128, _PAIR, stream_k=True) if has_blocks else make(128, 176, 128, _PAIR),
        *(make(128, n, 128) for n in (widest, 128, 64)),
        make(128, 128, 128, _ROW_PAIR),
        make(192, 128 if has_blocks else 64, 128),
        *(make(64, n, 256) for n in (128, 96, 64)),
        *(make(128, 128, 128, split_k=split) for split in (2, 3, 4)),
        make(128, 64, 128, split_k=2),
        *(make(64, 64, 256, split_k=split) for split in (2, 4)),
        *_FEW_ROWS,
    )
