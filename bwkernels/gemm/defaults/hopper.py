"""Hopper's default kernels."""

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults.entry import kernel
from bwkernels.gemm.spec import Signature

_16_BIT = (
    kernel(128, 256, 64, (2, 1)),
    kernel(128, 128, 64),
    kernel(64, 16, 128, swap_ab=True),
)


def kernels(signature: Signature) -> tuple[GemmConfig, ...]:
    return _16_BIT
