"""What the rotary kernel is compiled from. Plain Python."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from bwkernels.gemm.spec.elements import name

RUN = 8  # The neighbouring elements that a thread takes from each half of a head.
_MAX_BATCH = 65535  # A grid's second dimension.
_MAX_THREADS = 2**30  # For one sequence. `Divisor` is exact below twice that.


class Sizes(NamedTuple):
    """The numbers that reach the kernel at run time."""

    batch: int
    tokens: int
    q_heads: int
    k_heads: int
    width: int  # Of a head.
    half: int  # A head's elements from twice this on are not turned.
    angles_half: int  # `half`, or 0 if both halves of a head have the same angles.
    is_backward: int

    def fits_kernel(self) -> bool:
        threads = self.tokens * (self.q_heads + self.k_heads) * self.width // (2 * RUN)
        is_whole = self.half % RUN == 0 and self.width % (2 * RUN) == 0
        return is_whole and self.batch <= _MAX_BATCH and threads <= _MAX_THREADS


@dataclass(frozen=True)
class RotarySpec:
    arch: str
    source: torch.dtype
    angles: torch.dtype
    products: torch.dtype  # What each product is rounded to, before two are added.
    result: torch.dtype

    entry = "bwkernels.rotary.kernel"

    def __str__(self) -> str:
        dtypes = self.source, self.angles, self.products, self.result
        return "_".join(["rotary", *dict.fromkeys(map(name, dtypes))])
