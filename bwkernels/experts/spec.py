"""What the experts' small kernels are compiled from. Plain Python."""

from dataclasses import dataclass

import torch

from bwkernels.gemm.spec.elements import name

MAX_EXPERTS = 4096  # The sort keeps a counter for each warp and expert in shared memory.
SORT_WARPS = 8
# A warp holds the logits of so many experts in registers, and has a lane for each choice.
MAX_ROUTED, MAX_TOP_K = 512, 32
# The sort takes the routing weights' type at run time, as a place in this tuple.
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Strip:
    """The part of a row that a warp moves at once, which is a few elements for each lane."""

    dtype: torch.dtype
    is_aligned: bool  # Whether every row starts and ends on a multiple of 16 bytes.

    @property
    def per_lane(self) -> int:
        return 16 // self.dtype.itemsize if self.is_aligned else 1

    @property
    def lane_bytes(self) -> int:
        return self.per_lane * self.dtype.itemsize

    @property
    def width(self) -> int:
        return 32 * self.per_lane

    def __str__(self) -> str:
        return f"{name(self.dtype)}x{self.per_lane}"


@dataclass(frozen=True)
class TopKSpec:
    """The kernel that chooses each token's experts."""

    arch: str
    dtype: torch.dtype  # Of the logits, which have 16 bits.
    weight_dtype: torch.dtype
    per_lane: int  # The logits that each lane holds.
    over_all: bool  # Whether the softmax is over all the experts, and not only the chosen ones.

    entry = "bwkernels.experts.device.top_k"

    def __str__(self) -> str:
        types = f"{name(self.dtype)}x{self.per_lane}_to_{name(self.weight_dtype)}"
        return f"experts_top_k_{types}" + "_over_all" * self.over_all


@dataclass(frozen=True)
class TopKGradientSpec(TopKSpec):
    """The kernel that makes the gradient of its logits."""

    entry = "bwkernels.experts.device.top_k_gradient"

    def __str__(self) -> str:
        return f"{super().__str__()}_gradient"


@dataclass(frozen=True)
class SortSpec:
    """The kernel that sorts the pairs by expert."""

    arch: str
    max_experts: int

    entry = "bwkernels.experts.device.sort"

    def __str__(self) -> str:
        return f"experts_sort_{self.max_experts}"


@dataclass(frozen=True)
class CombineSpec:
    """The kernel that adds up each token's rows."""

    arch: str
    strip: Strip
    rows_at_once: int  # How many a warp starts to load before it uses any.

    entry = "bwkernels.experts.device.combine"

    def __str__(self) -> str:
        return f"experts_combine_{self.strip}x{self.rows_at_once}"


@dataclass(frozen=True)
class ExpertSumsSpec:
    """The kernel that adds up each expert's rows, for a bias's gradient."""

    arch: str
    strip: Strip

    entry = "bwkernels.experts.device.expert_sums"

    def __str__(self) -> str:
        return f"experts_sums_{self.strip}"


@dataclass(frozen=True)
class PairSumsSpec:
    """The kernel that finishes the routing weights' gradient."""

    arch: str

    entry = "bwkernels.experts.device.pair_sums"

    def __str__(self) -> str:
        return "experts_pair_sums"


@dataclass(frozen=True)
class InterleaveSpec:
    """The kernel that interleaves the gradients of gate and up."""

    arch: str
    itemsize: int

    entry = "bwkernels.experts.device.interleave"

    def __str__(self) -> str:
        return f"experts_interleave_{8 * self.itemsize}bit"
