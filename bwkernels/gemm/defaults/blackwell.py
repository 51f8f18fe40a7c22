"""Blackwell's default kernels: published configurations, and the sizes between them."""

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults.entry import kernel
from bwkernels.gemm.spec import Signature

_PAIR = (2, 1)
_16_BIT = (
    kernel(256, 256, 64, _PAIR),
    kernel(512, 256, 64, _PAIR),
    # Narrower tiles, to fill the SMs in the last wave.
    *(kernel(256, n, 64, _PAIR) for n in (224, 192, 160, 128)),
    kernel(256, 64, 128, _PAIR),
    *(kernel(128, n, 128, _PAIR) for n in (128, 64)),
    kernel(128, 256, 64, _PAIR),
    kernel(128, 128, 64),
    # Few tiles and a long K.
    *(kernel(256, 128, 64, _PAIR, split_k=split) for split in (2, 4)),
    *(kernel(128, 64, 64, split_k=split) for split in (2, 4, 8)),
    # Few rows: the weight takes the MMA's M side.
    *(
        kernel(64, n, 128, swap_ab=True, split_k=split)
        for n in (16, 32, 64)
        for split in (1, 2, 4, 8)
    ),
)


def kernels(signature: Signature) -> tuple[GemmConfig, ...]:
    return _16_BIT
