"""What the copy kernels are compiled from. Plain Python."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PadSpec:
    """All that a padding copy is compiled from."""

    arch: str
    itemsize: int

    entry = "bwkernels.gemm.pad.kernel"

    def __str__(self) -> str:
        return f"pad_{8 * self.itemsize}bit"


@dataclass(frozen=True)
class TransposeSpec(PadSpec):
    """A padding copy that also transposes."""

    entry = "bwkernels.gemm.pad.transpose"

    def __str__(self) -> str:
        return f"transpose_{8 * self.itemsize}bit"
