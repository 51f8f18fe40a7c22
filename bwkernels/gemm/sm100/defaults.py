"""The kernels that a call on Blackwell chooses among, unless it is given a tile.

They are published configurations, and the sizes between them. The tiles' k is written for 16-bit
elements, and other types get the same number of bytes.
"""

import dataclasses
import functools

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.spec.elements import bits
from bwkernels.gemm.spec.entry import kernel
from bwkernels.gemm.spec.kernel import Signature

_PAIR = (2, 1)
# Two pairs that share A by multicast. Such clusters leave some SMs over, where lone pairs run.
_mixed = functools.partial(kernel, cluster=(2, 2), mixed_clusters=True)
_SPLITS = (1, 2, 4, 8)
_FEW_TILES = (  # and a long K.
    *(kernel(256, 128, 64, _PAIR, split_k=split, max_trim=64) for split in (2, 4)),
    *(kernel(128, 64, 64, split_k=split, max_trim=32) for split in (2, 4, 8)),
)
_DENSE = (
    *(_mixed(m, 256, 64) for m in (256, 512)),
    _mixed(256, 240, 64, max_trim=96),
    kernel(256, 256, 64, _PAIR),
    kernel(512, 256, 64, _PAIR),
    # Narrower tiles, to fill the SMs in the last wave or, swapped, to fit any number of tokens.
    *(kernel(256, 240, 64, _PAIR, swap_ab=swap, max_trim=96) for swap in (False, True)),
    *(kernel(256, 128, 64, _PAIR, swap_ab=swap, max_trim=48) for swap in (False, True)),
    kernel(256, 64, 128, _PAIR, max_trim=32),
    *(kernel(128, n, 128, _PAIR) for n in (128, 64)),
    kernel(128, 256, 64, _PAIR),
    kernel(128, 128, 64, max_trim=88),
    *_FEW_TILES,
    *(kernel(128, 128, 64, swap_ab=True, split_k=split, max_trim=88) for split in (1, 2, 4)),
    # Few rows: the weight takes the MMA's M side.
    *(
        kernel(64, n, 128, swap_ab=True, split_k=split, max_trim=n - 8)
        for n in (16, 64)
        for split in _SPLITS
    ),
    # With so few stages, two CTAs share an SM.
    *(kernel(64, 32, 128, swap_ab=True, split_k=x, max_trim=24, stages=4) for x in (1, 2, 3, 4)),
)
# Many groups fill the SMs without a split of K. Swapped, a kernel narrows each group's last tile.
_GROUPED = (
    *(kernel(256, n, 64, _PAIR, swap_ab=swap) for n in (256, 128) for swap in (False, True)),
    kernel(256, 192, 64, _PAIR),
    kernel(128, 256, 64, _PAIR),
    kernel(128, 256, 64),
    # Few rows in each group.
    *(kernel(256, n, 128, _PAIR, swap_ab=True) for n in (64, 32)),
    *(kernel(128, n, 128, swap_ab=True) for n in (32, 16)),
    *(kernel(64, 16, 128, swap_ab=True, split_k=split) for split in (1, 2, 4)),
)
_BLOCK_SCALED = (
    *(_mixed(256, n, 64) for n in (256, 192)),
    *(kernel(256, n, 64, _PAIR) for n in (256, 192, 128, 64)),
    *(kernel(128, n, 64) for n in (256, 192, 128, 64)),
    *_FEW_TILES,
    *(kernel(128, 64, 64, swap_ab=True, split_k=split) for split in _SPLITS),
)
# The 8-bit operand is always on the MMA's M side, and its lines are 128 bytes long.
_CONVERTING = (
    *(_mixed(256, n, 128) for n in (256, 192)),
    *(kernel(256, n, 128, _PAIR) for n in (256, 192, 128, 64)),
    kernel(128, 128, 128),
    *(kernel(128, n, 128, split_k=split) for n in (16, 32, 64) for split in _SPLITS),
)
# With `fp8_group` and `fp8_block`, a CTA's totals must fit in registers.
_PROMOTING = (
    _mixed(256, 256, 64),
    *(kernel(256, n, 64, _PAIR, swap_ab=swap) for n in (256, 128) for swap in (False, True)),
    *(kernel(256, n, 64, _PAIR) for n in (192, 64)),
    *(kernel(128, n, 64, _PAIR) for n in (256, 128)),
    *(kernel(128, n, 64) for n in (128, 64)),
    *_FEW_TILES,
    *(kernel(128, n, 128, swap_ab=True, split_k=split) for n in (16, 32, 64) for split in _SPLITS),
)
# With 4 bits, lines that long leave room in tensor memory only beside a narrow accumulator.
_DECODING = (
    *(x for x in _CONVERTING if x.tile and x.tile[1] > 32),
    *(kernel(128, n, 256, split_k=split) for n in (16, 32) for split in (1, 2, 3, 4, 6, 8)),
)
_WEIGHT_STATIONARY = (
    *(kernel(m, n, 64) for m in (128, 64, 32) for n in (256, 128, 64)),
    *(kernel(32, 128, 64, split_k=split) for split in (2, 4, 8)),
)


def kernels(signature: Signature, weight_stationary: bool = False) -> tuple[GemmConfig, ...]:
    listed: tuple[GemmConfig, ...] = _GROUPED if signature.ragged else _DENSE
    if weight_stationary:
        listed = _WEIGHT_STATIONARY
    elif signature.block_scale is not None:
        listed = _BLOCK_SCALED
    elif signature.sum_scales and not signature.ragged:
        listed = _PROMOTING
    elif signature.converts:
        listed = _DECODING if signature.narrowest_bits == 4 else _CONVERTING
    # Narrow elements are padded to bytes, but for block-scaled fp4 on both sides.
    widest = max(bits(signature.a_dtype), bits(signature.b_dtype))
    size = 4 if widest == 4 and signature.block_scale is not None else max(widest, 8)
    return tuple(_deepened(config, size) for config in listed)


def _deepened(config: GemmConfig, element_bits: int) -> GemmConfig:
    assert config.tile is not None
    m, n, k = config.tile
    return dataclasses.replace(config, tile=(m, n, k * 16 // element_bits))
