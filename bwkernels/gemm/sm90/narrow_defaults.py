"""Hopper's default kernels for operands that are not both 16 bits wide."""

import dataclasses

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.sm90 import defaults as hopper
from bwkernels.gemm.sm90 import scaled_defaults
from bwkernels.gemm.sm90.spec import FP8, check_types
from bwkernels.gemm.spec.elements import Element, bits
from bwkernels.gemm.spec.entry import kernel
from bwkernels.gemm.spec.kernel import Signature

_PAIR = (2, 1)
_DEEPEST = 256  # The longest K of a tile.

# Accurate fp8 keeps the tensor cores busy with two runs in a stage, or with three warpgroups, and
# needs registers for its partial sums. Its tiles cannot be trimmed, so there are more widths.
_PROMOTING = (
    *(kernel(128, n, 128, _PAIR) for n in (256, 224, 208, 192, 176, 160, 128, 96)),
    *(kernel(128, n, 128, _PAIR, stream_k=True) for n in (256, 192)),
    *(kernel(128, n, 128) for n in (256, 224, 64)),
    kernel(128, 128, 128, (1, 2)),
    kernel(192, 128, 128, (1, 2), stages=4),  # Leaves room to stage a whole tile of the result.
    *(kernel(192, n, 128) for n in (128, 96, 64)),
    kernel(256, 128, 128, swap_ab=True),
    kernel(128, 168, 128, _PAIR, swap_ab=True),
    *(kernel(64, n, 256) for n in (128, 96, 64)),
    *(kernel(128, 128, 128, split_k=split) for split in (2, 3, 4)),
    kernel(128, 80, 128, split_k=2),
    *(kernel(128, 64, 128, split_k=split) for split in (2, 4)),
    kernel(192, 64, 128, split_k=2),
    *(kernel(64, 64, 256, split_k=split) for split in (2, 4)),
    *(kernel(64, 16, 256, swap_ab=True, split_k=split) for split in (1, 2, 5, 8)),
    *(kernel(64, 32, 256, swap_ab=True, split_k=split) for split in (1, 2, 3, 5)),
)

# The weight takes the MMA's M side, so n counts the rows of the activations.
_WIDENING = (
    *(kernel(128, n, 64, _PAIR) for n in (256, 192)),
    kernel(128, 256, 64, _PAIR, stream_k=True),
    kernel(128, 128, 128, _PAIR),
    *(kernel(128, 128, 128, split_k=split) for split in (1, 2, 3)),
    *(kernel(128, n, 128, split_k=split) for n in (16, 32, 64) for split in (1, 2, 3, 4, 6)),
    *(kernel(64, n, 256, split_k=split) for n in (16, 32) for split in (1, 2, 3, 4, 8)),
    *(kernel(64, 64, 128, split_k=split) for split in (1, 2, 4, 8)),
)
# A stage of 4-bit weights needs twice the K for lines of the same length. With few rows, decoding
# sets the pace, and the more warpgroups share it, the better they hide each other's waits.
_DECODING = (
    *(kernel(128, n, 64, _PAIR) for n in (256, 224)),
    kernel(128, 256, 64, _PAIR, stream_k=True),
    *(kernel(128, n, 128, _PAIR) for n in (192, 160, 128)),
    *(kernel(128, 128, 128, split_k=split) for split in (1, 2)),
    *(kernel(128, 64, 128, split_k=split) for split in (1, 2, 4)),
    *(kernel(128, 32, 256, split_k=split) for split in (1, 2, 3, 4, 6, 8)),
    *(kernel(128, 16, 256, split_k=split) for split in (1, 2, 4, 6, 8)),
    *(kernel(128, 8, 256, split_k=split) for split in (1, 2, 4, 8)),
    *(kernel(192, 16, 256, split_k=split) for split in (1, 2, 4)),
    *(kernel(256, n, 256) for n in (8, 16, 32)),
    *(kernel(128, n, 256, stream_k=True) for n in (16, 32)),
    *(kernel(64, n, 256, split_k=split) for n in (8, 16, 64) for split in (2, 4, 8)),
)
# Many groups fill the SMs with hardly a split of K.
_GROUPED_DECODING = (
    *(kernel(128, n, 128) for n in (128, 64)),
    *(kernel(m, n, 256) for m in (128, 192) for n in (32, 16, 8)),
    kernel(256, 8, 256),
    *(kernel(128, n, 256, split_k=split) for n in (16, 8) for split in (2, 4)),
)
# Wider tiles would wait for the lanes that gather their tokens, so those get a taller one instead.
_LARGE_GATHERED = (kernel(192, 128, 128),)
_LARGE_GROUPED = tuple(kernel(128, n, 128) for n in (256, 192))


def kernels(signature: Signature, fast_accum: bool) -> tuple[GemmConfig, ...]:
    check_types(signature)
    if signature.sum_scales:
        return scaled_defaults.kernels(signature)
    if signature.converts and signature.narrowest_bits == 4:
        if signature.ragged:
            return (_LARGE_GATHERED if signature.gathered else _LARGE_GROUPED) + _GROUPED_DECODING
        return _DECODING
    if signature.converts:
        return _WIDENING
    if signature.a_dtype in FP8 and not fast_accum:
        return _PROMOTING
    return tuple(_same_bytes(config, signature.a_dtype) for config in hopper.kernels(signature))


def _same_bytes(config: GemmConfig, element: Element) -> GemmConfig:
    """A stage of the same size takes the same time to load and to multiply, whatever its type."""
    assert config.tile is not None
    m, n, k = config.tile
    return dataclasses.replace(config, tile=(m, n, min(k * 16 // bits(element), _DEEPEST)))
