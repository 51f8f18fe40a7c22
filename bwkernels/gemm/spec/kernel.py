"""`KernelSpec`: everything that is fixed when a kernel is compiled. Plain Python.

It is built up in steps, one for each file, and each step uses only those before it: the
`Signature`, the `Tiling`, the epilogue's `Pieces`, and the `Budget` of shared memory. This file
adds names and checks, and each architecture has a subclass.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

from bwkernels.gemm.spec.budget import SHARED_CAPACITY, SHARED_CAPACITY_OF_TWO, Budget
from bwkernels.gemm.spec.elements import Element, name
from bwkernels.gemm.spec.epilogue import NUMBERS, output_name
from bwkernels.gemm.spec.layout import (
    GROUP_ROWS,
    PANEL_ROWS,
)
from bwkernels.gemm.spec.quantizing import SCALES
from bwkernels.gemm.spec.row_sums import SPAN
from bwkernels.gemm.spec.signature import Signature
from bwkernels.gemm.spec.stack import PART_LINES, part_name
from bwkernels.gemm.spec.sum_scales import STEP_K
from bwkernels.gemm.spec.tiling import MMA_K_BYTES
from bwkernels.gemm.spec.weight_scales import DEPTHS

if TYPE_CHECKING:  # A config has no say in a kernel's code, and so none in its cache key.
    from bwkernels.gemm.config import GemmConfig

__all__ = ["MAX_CLUSTER_SIZE", "MMA_K_BYTES", "SHARED_CAPACITY", "KernelSpec", "Signature"]

MAX_CLUSTER_SIZE = 8
_SCALED_FP8_WORK = 1.4
_NARROWEST_USUAL_GATE = 192
# With no more than these, half of an SM's registers, and of its tensor memory, is ample.
_MOST_SHARING_COLUMNS, _MOST_SHARING_WARPS = 32, 7

_Spec = TypeVar("_Spec", bound="KernelSpec")


@dataclass(frozen=True)
class KernelSpec(Budget):
    """One kernel, as the cache knows it and as the compiler gets it."""

    entry: ClassVar[str]  # The module whose `launch` builds this kernel.
    decoding_work: ClassVar[dict[Element, float]]  # The `widening_work` of each 4-bit type.

    @classmethod
    def of(cls: type[_Spec], arch: str, signature: Signature, config: "GemmConfig") -> _Spec:
        """Take from a config the fields that mean the same on every architecture."""
        assert config.tile is not None and config.cluster is not None
        swaps = signature.swaps_by_default if config.swap_ab is None else config.swap_ab
        return cls(
            arch,
            signature.swapped() if swaps else signature,
            config.tile,
            config.cluster,
            config.stages or 2,
            config.split_k or 1,
            dynamic=config.scheduler == "dynamic",
            swap_ab=swaps,
            pingpong=bool(config.pingpong),
            stream_k=bool(config.stream_k),
            weight_stationary=bool(config.weight_stationary),
            acc_dtype=config.acc_dtype or signature.sum_dtype,
            max_trim=config.max_trim or 0,
        )

    def __str__(self) -> str:
        """A name for logs, files and profilers. It does not tell every two kernels apart."""
        types = self.signature
        layout = "tn"[types.a_k_major] + "nt"[types.b_k_major]
        flags = (
            "pair",
            "dynamic",
            "swap_ab",
            "pingpong",
            "stream_k",
            "weight_stationary",
            "mixed_clusters",
        )
        words = [name(types.a_dtype), layout, "x".join(map(str, self.tile))]
        words.append("x".join(map(str, (*self.cluster, self.split_k))))
        words += ["gated"] * bool(types.gated) + [f"ragged_{types.ragged}"] * bool(types.ragged)
        words += ["gathered"] * bool(types.gathered) + ["stacked"] * bool(types.stacked)
        words += ["accumulates"] * types.accumulates
        return "_".join(words + [flag for flag in flags if getattr(self, flag)])

    @property
    @abstractmethod
    def stores(self) -> Literal["overlapped", "deferred", "exposed"]:
        """What the tensor cores wait for after a tile: nothing, its rounding, or its stores too."""

    @property
    @abstractmethod
    def warps(self) -> int:
        """All those of one CTA."""

    @property
    @abstractmethod
    def register_split(self) -> tuple[int, int] | None:
        """The registers of an epilogue thread and of any other, unless all have as many."""

    @cached_property
    def ctas_per_sm(self) -> int:
        """Two CTAs for few rows share an SM if they fit. docs/kernel.md says why that pays."""
        # Decoding the weight would make an SM that has two CTAs slower than one that has one.
        only_reads = self.swap_ab and not self.signature.converts
        is_light = self.tile[1] <= _MOST_SHARING_COLUMNS and self.warps <= _MOST_SHARING_WARPS
        # Stream-K's CTAs wait for each other, so it must be sure that all of them run.
        fits = self.shared_bytes <= SHARED_CAPACITY_OF_TWO and not self.stream_k
        return 2 if only_reads and is_light and fits else 1

    def lead(self, width: int, *, is_one_wave: bool) -> int:
        """The K blocks by which one warpgroup finishes a tile of this width before the next."""
        return 0

    @property
    def has_cheap_epilogue(self) -> bool:
        """Whether a second copy of the epilogue, for a case of its own, is worth compiling.

        What that saves does not count beside an activation, whereas compiling that twice would. And
        in a grouped result, each piece has to decide for itself.
        """
        types = self.signature
        if types.cuts_result or types.quantizes:
            return False
        return types.fusion is None or not (types.fusion.activation or types.fusion.softmax)

    @property
    def has_usual_gate(self) -> bool:
        """Whether a gate gets further copies of the epilogue, for calls that need no more than it.

        It must be a bare named one, to be short enough. Narrow or swapped tiles gain nothing.
        """
        types, fusion = self.signature, self.signature.fusion
        is_bare = fusion is not None and isinstance(fusion.activation, str) and not fusion.inputs
        is_wide = types.in_row_groups == "n" and self.tile[1] >= _NARROWEST_USUAL_GATE
        return is_bare and is_wide and not (types.ragged or types.quantizes)

    @property
    def spills(self) -> bool:
        """Whether a thread needs more registers than it has. The library avoids such kernels."""
        return False

    @property
    @abstractmethod
    def has_two_mmas_in_a_warp(self) -> bool:
        """Whether an epilogue warp can read the same rows of exactly two MMAs."""

    @property
    def has_packed_math(self) -> bool:
        """Whether one instruction adds or multiplies two float32 values."""
        return False

    @property
    def paid_rows(self) -> int:
        """The rows that one CTA's MMAs take the time of, which may be more than it has."""
        return self.cta_rows

    @property
    def widening_work(self) -> float:
        """The instructions that it takes to widen A, over those for 8 bits without group scales."""
        types = self.signature
        if types.weight_scale is None:
            return float(types.converts)
        return self.decoding_work.get(types.a_dtype, _SCALED_FP8_WORK)

    @property
    def exposed_promotions(self) -> int:
        """The columns of fp8 sums in each K block that are added while the tensor cores wait."""
        return 0

    @property
    def uncalibrated_promotions(self) -> int:
        """Further such columns, which the choice counts and a calibration does not.

        They were timed on products that are too long for a calibration, or of other formats.
        """
        return 0

    @property
    def scale_warps(self) -> int:
        """The warps that load the scales of `fp8_group` and `fp8_block`."""
        return 1 if self.signature.sum_scales else 0

    @property
    def scales_fill_operands(self) -> bool:
        """Whether those count towards the operands' full barrier, so that one wait serves both."""
        return False

    @property
    def load_warp_fences_reads(self) -> bool:
        """Whether threads that read a slot leave the proxy fence before its refill to that warp."""
        return False

    @property
    def operand_names(self) -> tuple[str, str]:
        """The caller's names for the MMA's A and B."""
        return ("b", "a") if self.swap_ab else ("a", "b")

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        """Every tensor that a launch is given, in the order of its arguments."""
        types = self.signature
        block_scales = ["a.scales", "b.scales"] if types.block_scale or types.sum_scales else []
        block_scales += ["b_up.scales" for x in types.sum_scales or () if x.parts == "pair"]
        block_scales += self.weight_scale_names
        inputs = [each.name for each in self.signature.inputs]
        up = ("b_up",) if self.signature.gated else ()
        groups = ("offs",) * bool(self.signature.ragged)
        groups += (self.index_name,) if self.signature.gathered else ()
        of_b = ["", *(name[1:] for name in (*block_scales, *inputs) if name.startswith("b."))]
        rest = (part_name(i) + name for i in range(1, types.stacked) for name in of_b)
        outputs = *self.output_names, *(SCALES,) * self.signature.quantizes
        return "a", "b", *outputs, *block_scales, *inputs, *up, *groups, *rest

    @property
    def index_name(self) -> str:
        """The caller's name for the index of the gathered operand."""
        return f"{self.operand_names[self.signature.gathered == 'b']}_index"

    @property
    def weight_scale_names(self) -> tuple[str, ...]:
        if (scale := self.signature.weight_scale) is None:
            return ()
        return f"{self.operand_names[0]}.scales", *["b_up.scales"] * (scale.parts == "pair")

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(map(output_name, range(self.signature.outputs)))

    @property
    def number_names(self) -> tuple[str, ...]:
        """Every float that a launch is given, in the order of its arguments."""
        return NUMBERS if self.signature.fusion is None else self.signature.fusion.number_names

    @property
    def steals_launches(self) -> bool:
        """Whether the grid has a cluster for each tile, and those that run cancel the others."""
        return False

    @property
    def draws_tiles(self) -> bool:
        """Whether clusters take every tile, even their first, from a counter in global memory."""
        return self.dynamic and not self.steals_launches

    @property
    def leader_awaits_loads(self) -> bool:
        """Whether the loads of both CTAs of a pair count towards the leader's full barrier."""
        return self.pair

    def check_shape(self) -> None:
        """Raise a ValueError unless the tile and the cluster make sense on this architecture."""
        if self.cluster_size > MAX_CLUSTER_SIZE:
            raise ValueError(
                f"cluster={self.cluster} with split_k={self.split_k} makes {self.cluster_size} "
                f"CTAs, but a cluster has at most {MAX_CLUSTER_SIZE}"
            )
        self._check_groups()
        softmax = self.signature.fusion and self.signature.fusion.softmax
        if softmax and (self.swap_ab or self.max_trim or self.piece_widths != (softmax.span,)):
            raise ValueError(f"a softmax needs whole pieces of {softmax.span} of b's columns")
        if self.signature.sums_rows and (
            self.swap_ab or self.max_trim or self.piece_widths[0] % SPAN
        ):
            raise ValueError(f"row sums need whole spans of {SPAN} of b's columns")
        self._check_gating()
        self._check_stack()
        self._check_quantizing()
        if self.signature.sum_scales and self.tile[2] % STEP_K:
            raise ValueError(
                f"tile={self.tile}: k must be a multiple of {STEP_K}, as the scales' groups are"
            )
        if self.signature.weight_scale and self.tile[2] not in DEPTHS:
            raise ValueError(f"tile={self.tile}: for a weight's groups, k must be one of {DEPTHS}")
        deepest = 512 if self.a.bits == self.b.bits == 4 else 256
        if self.tile[2] % self.mma_k or self.tile[2] > deepest:
            raise ValueError(
                f"tile={self.tile}: k must be a multiple of {self.mma_k}, and at most {deepest}"
            )

    def _check_groups(self) -> None:
        types = self.signature
        if types.ragged and self.stream_k:
            raise ValueError("stream_k=True cannot serve offs, since it needs the number of tiles")
        if types.gathered:
            layout = getattr(self, types.gathered)
            if layout.sharers > 1:
                raise ValueError(
                    f"cluster={self.cluster} would multicast the operand that "
                    f"{self.index_name} gathers: use a cluster along the other dimension"
                )
            if layout.swizzle < 32:  # Four lines of it would not fill TMA's 128 bytes.
                raise ValueError(f"tile={self.tile} is too narrow for {self.index_name}")

    def _check_stack(self) -> None:
        if not self.signature.stacked:
            return
        weight = self.a if self.swap_ab else self.b
        if weight.bits < 16 and not self.swap_ab:
            raise ValueError("a quantized b_rest needs swap_ab=True")
        # Each CTA reads all the scales of its rows, even if it loads only a slice of them.
        lines = weight.lines if weight.bits < 16 else weight.lines // weight.loaders
        if PART_LINES % lines or (weight.k_major and any(weight.trims)):
            raise ValueError(
                f"tile={self.tile} would reach from one part of b into the next: the lines that "
                f"a CTA loads of it must divide {PART_LINES}, and cannot be trimmed"
            )

    def _check_quantizing(self) -> None:
        types = self.signature
        if types.quantizes and self.swap_ab:
            raise ValueError("out_format needs swap_ab=False, so that a warp holds whole groups")
        if types.quantizes and self.warp_columns % types.group_width:
            step = types.group_width * self.tile[1] // self.warp_columns
            raise ValueError(f"tile={self.tile}: for out_format, n must be a multiple of {step}")

    def _check_gating(self) -> None:
        paneled, column_groups = self.signature.paneled, self.tile[1] // self.warp_columns
        what = "gate and up halves that are contiguous along N" if paneled else "a gated activation"
        step = GROUP_ROWS * max(self.group, column_groups)
        step = 2 * PANEL_ROWS * column_groups if paneled else step
        if self.signature.gated == "n" and self.tile[1] % step:
            raise ValueError(
                f"tile={self.tile}: for {what} n must be a multiple of {step}, "
                "unless the operands are swapped"
            )
        if paneled == "m" and not self.has_two_mmas_in_a_warp:
            raise ValueError(
                f"tile={self.tile} with swap_ab={self.swap_ab}: for {what} each warp needs the "
                "sums of two MMAs, as in a tile of (128, 64, 64) on Hopper, and on Blackwell "
                "(256, 64, 64) with use_2cta=False"
            )
