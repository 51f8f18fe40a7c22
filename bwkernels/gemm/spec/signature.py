"""The part of a kernel that a call's tensors fix. Plain Python."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import torch

from bwkernels.gemm.spec.elements import BlockScale, Element, bits, is_integer
from bwkernels.gemm.spec.epilogue import Along, Fusion, Input
from bwkernels.gemm.spec.quantizing import GROUP_COLUMNS
from bwkernels.gemm.spec.row_sums import ROW_SUMS
from bwkernels.gemm.spec.sum_scales import SumScale
from bwkernels.gemm.spec.weight_scales import WeightScale

Ragged = Literal["", "m", "n", "k"]
_SWAPPED: dict[Ragged, Ragged] = {"m": "n", "n": "m"}


@dataclass(frozen=True)
class Signature:
    """What a call's tensors fix: types and layouts, never sizes."""

    a_dtype: Element
    b_dtype: Element
    out_dtype: torch.dtype
    a_k_major: bool = True
    b_k_major: bool = True
    out_n_major: bool = True
    fusion: Fusion | None = None
    block_scale: BlockScale | None = None
    ragged: Ragged = ""  # The dimension that offsets cut into groups, if any.
    gathered: str = ""  # "a" or "b", if an index picks that operand's lines along it.
    sum_scales: tuple[SumScale, SumScale] | None = None  # Of A and of B.
    weight_scale: WeightScale | None = None  # Of the operand that is widened.
    stacked: int = 0  # The parts of the caller's b, if it is a stack of several tensors.
    accumulates: bool = False  # Whether the result is added to what `out` holds, in float32.

    @property
    def converts(self) -> bool:
        """Whether one operand is widened on chip to the other's 16 bits. The MMA takes it as A."""
        return sorted((bits(self.a_dtype), bits(self.b_dtype))) in ([4, 16], [8, 16])

    @property
    def narrowest_bits(self) -> int:
        return min(bits(self.a_dtype), bits(self.b_dtype))

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The tensors that the epilogue reads."""
        return () if self.fusion is None else self.fusion.inputs

    @property
    def outputs(self) -> int:
        """How many tensors the epilogue writes. All have the same shape and type."""
        return 1 if self.fusion is None else self.fusion.outputs

    @property
    def sums_rows(self) -> bool:
        """Whether the activation has one more output, which is summed along each row."""
        return any(each.name == ROW_SUMS for each in self.inputs)

    @property
    def gated(self) -> Along:
        """The dimension that gating halves, or ""."""
        return "" if self.fusion is None else self.fusion.gated

    @property
    def quantizes(self) -> bool:
        """Whether the result is stored as `fp8_group`."""
        return self.fusion is not None and self.fusion.quantized_from is not None

    @property
    def group_width(self) -> int:
        """The columns of the product whose results then share a scale."""
        return GROUP_COLUMNS * (2 if self.gated else 1)

    @property
    def in_row_groups(self) -> Along:
        """`gated`, if the weight comes in groups of rows."""
        return self.gated if self.fusion and self.fusion.gate_order == "groups" else ""

    @property
    def paneled(self) -> Along:
        """`gated`, if the gate and the up projection fill panels of their own."""
        return self.gated if self.fusion and self.fusion.gate_order == "panels" else ""

    @property
    def cuts_result(self) -> bool:
        """Whether the groups lie side by side in one result."""
        return self.ragged in ("m", "n")

    @property
    def swaps_by_default(self) -> bool:
        """Whether b is the operand to be widened, and so has to change places with a."""
        return self.converts and bits(self.b_dtype) < 16

    @property
    def sum_dtype(self) -> torch.dtype:
        """The type in which the products are summed, unless `acc_dtype` asks for another."""
        integers = is_integer(self.a_dtype) and is_integer(self.b_dtype)
        return torch.int32 if integers else torch.float32

    def swapped(self) -> "Signature":
        """Give the signature of the transposed product, Bᵀ Aᵀ."""
        return dataclasses.replace(
            self,
            a_dtype=self.b_dtype,
            b_dtype=self.a_dtype,
            a_k_major=self.b_k_major,
            b_k_major=self.a_k_major,
            out_n_major=not self.out_n_major,
            fusion=self.fusion and self.fusion.swapped(),
            ragged=_SWAPPED.get(self.ragged, self.ragged),
            gathered={"a": "b", "b": "a"}.get(self.gathered, ""),
            sum_scales=self.sum_scales and self.sum_scales[::-1],
        )
