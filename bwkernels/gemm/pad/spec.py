"""The shape of a padding copy. Plain Python."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PadSpec:
    arch: str
    itemsize: int

    entry = "bwkernels.gemm.pad.kernel"

    def __str__(self) -> str:
        return f"pad_{8 * self.itemsize}bit"
