"""Hopper's default kernels for operands that are not both 16 bits wide."""

import dataclasses

import torch

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults import hopper
from bwkernels.gemm.defaults.entry import kernel
from bwkernels.gemm.elements import Element, bits, is_integer
from bwkernels.gemm.layout import round_up
from bwkernels.gemm.sm90.spec import FP8, check_types
from bwkernels.gemm.spec import Signature

_PAIR = (2, 1)

# Accurate fp8 keeps the tensor cores busy with two runs in a stage, or with three warpgroups.
# Four stages leave room to stage a whole tile of the result.
_PROMOTING = (
    kernel(128, 224, 128, _PAIR),
    kernel(192, 128, 128, (1, 2), stages=4),
    kernel(128, 64, 128),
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


def kernels(signature: Signature, fast_accum: bool) -> tuple[GemmConfig, ...]:
    check_types(signature)
    if signature.converts:
        return _WIDENING
    halves = dataclasses.replace(signature, a_dtype=torch.bfloat16, b_dtype=torch.bfloat16)
    configs = [_same_bytes(config, signature.a_dtype) for config in hopper.kernels(halves)]
    if signature.a_dtype in FP8 and not fast_accum:
        deep = [config for config in configs if config.tile and config.tile[2] >= 128]
        configs = [*map(_for_promotion, deep), *_PROMOTING]  # A shallower stage promotes too often.
    return tuple(dict.fromkeys(configs))


def _same_bytes(config: GemmConfig, element: Element) -> GemmConfig:
    """A stage of the same size takes the same time to load and to multiply, whatever its type."""
    assert config.tile is not None
    m, n, k = config.tile
    n = round_up(n, 16) if is_integer(element) else n
    return dataclasses.replace(config, tile=(m, n, k * 16 // bits(element)))


def _for_promotion(config: GemmConfig) -> GemmConfig:
    """Partial sums need registers, and a second warpgroup that multiplies while they are added."""
    assert config.tile is not None
    m, n, k = config.tile
    return dataclasses.replace(config, tile=(m, min(n, 128) if m > 128 else n, k), pingpong=None)
