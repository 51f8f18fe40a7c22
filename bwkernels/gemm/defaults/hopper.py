"""Hopper's default kernels."""

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults.entry import kernel
from bwkernels.gemm.spec import Signature

_PAIR = (2, 1)
# Kept from some 70 candidates, as the 40 that lost the least over the shapes of many models.
_16_BIT = (
    # Many tiles. The widths are there to fill the last wave.
    kernel(128, 256, 64, _PAIR),
    kernel(128, 256, 64, _PAIR, stream_k=True),
    kernel(128, 192, 64, _PAIR, stream_k=True),
    *(kernel(128, n, 64, _PAIR, pingpong=True) for n in (208, 192, 176, 160, 128)),
    # About one wave, or a height that a pair would overhang.
    *(kernel(128, n, 64) for n in (256, 224)),
    kernel(128, 128, 64, (1, 2), pingpong=True),
    kernel(128, 96, 64, _PAIR),
    *(kernel(192, n, 64) for n in (192, 128, 96, 64)),
    *(kernel(256, n, 64, swap_ab=True) for n in (200, 144)),
    kernel(128, 168, 64, _PAIR, swap_ab=True, pingpong=True),
    *(kernel(64, n, 128) for n in (128, 96, 64)),
    # Few tiles and a long K.
    *(kernel(128, 128, 64, split_k=split) for split in (2, 3, 4)),
    kernel(128, 80, 64, split_k=2),
    *(kernel(128, 64, 64, split_k=split) for split in (2, 4)),
    kernel(128, 192, 32, _PAIR, split_k=4),
    kernel(192, 64, 64, split_k=2),
    *(kernel(64, 64, 128, split_k=split) for split in (2, 4)),
    # Few rows: the weight takes the MMA's M side.
    *(kernel(64, 16, 128, swap_ab=True, split_k=split) for split in (1, 2, 5, 8)),
    *(kernel(64, 32, 128, swap_ab=True, split_k=split) for split in (1, 2, 3, 5)),
)


def kernels(signature: Signature) -> tuple[GemmConfig, ...]:
    return _16_BIT
