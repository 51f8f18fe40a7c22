"""How a kernel cuts a product into clusters, tiles and operand layouts. Plain Python."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from bwkernels.gemm.spec.elements import Element, bits
from bwkernels.gemm.spec.layout import (
    GROUP_ROWS,
    SCALE_TILE_ROWS,
    TMA_CHUNK,
    ScaleLayout,
    TileLayout,
)
from bwkernels.gemm.spec.signature import Signature
from bwkernels.gemm.spec.weight_scales import RecordLayout

MMA_K_BYTES = 32  # One MMA reads this much of each row, whatever the type; more on Rubin.
_SECTOR_BITS = 256
_NARROWEST_TAPERED = 128  # Narrower tiles are for few rows or one wave, where each cycle counts.


@dataclass(frozen=True)
class Tiling(ABC):
    """A kernel's fields. A, B, M and N are the MMA's, and so exchanged already if `swap_ab`."""

    arch: str
    signature: Signature
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    stages: int
    split_k: int = 1
    pair: bool = False
    dynamic: bool = False
    swap_ab: bool = False
    pingpong: bool = False
    stream_k: bool = False
    weight_stationary: bool = False
    fast_accum: bool = False
    acc_dtype: torch.dtype = torch.float32
    max_trim: int = 0  # The most columns that a launch may leave off each tile.
    mixed_clusters: bool = False  # Whether a cluster of two pairs may run as two of one pair.

    @property
    @abstractmethod
    def mma_widths(self) -> Sequence[int]:
        """The N that this kernel's MMAs could be given at run time, in rising order."""

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """What a launch can narrow the tiles to, so as to fill the SMs. The tile's own is first."""
        n = self.tile[1]
        if self.signature.ragged:  # The host does not know how many tiles there will be.
            return (n,)
        if self.signature.paneled or self.signature.quantizes:  # Their pieces must be whole.
            return (n,)
        narrower = (w for w in reversed(self.mma_widths) if n - self.max_trim <= w < n)
        if self.signature.gated == "n":
            # Each CTA that loads a slice of the whole tile must still get whole groups.
            step = math.gcd(n, GROUP_ROWS * self.cluster[0])
            narrower = (w for w in narrower if w % step == 0)
        if self.signature.out_dtype.itemsize == 1 and self.signature.out_n_major:
            chunk = TMA_CHUNK * (2 if self.signature.gated == "n" else 1)
            narrower = (w for w in narrower if (n - w) % chunk == 0)
        return n, *narrower

    @cached_property
    def tapers(self) -> bool:
        """Whether the tiles of one launch may have two widths. Only several waves gain by that."""
        is_for_waves = self.dynamic and self.split_k == 1 and self.tile[1] >= _NARROWEST_TAPERED
        # A narrow tile lies in a wide one's stage, so no panel's place may depend on the width.
        return is_for_waves and self.max_trim > 0 and (self.b.panels == 1 or not self.b.k_major)

    @cached_property
    def can_reverse_k(self) -> bool:
        """Whether a tile may take its blocks of K from the last to the first.

        Only the load warp may know which block is which, and only several waves gain by it.
        """
        types = self.signature
        others_know = types.ragged or types.sum_scales or types.weight_scale
        return self.dynamic and self.split_k == 1 and not others_know

    def taper(self, width: int, most: int | None = None) -> int:
        """The columns that a launch's narrow tiles lack of `width`, or 0 if there can be none.

        Unless `most` asks for more, it is the least that keeps B's lines in whole sectors of L2.
        """
        steps = [width - x for x in self.widths if x < width and self.tapers]
        if most is not None:
            return max((step for step in steps if step <= most), default=0)
        whole = (
            x for x in steps if self.b.k_major or (width - x) * self.b.bits % _SECTOR_BITS == 0
        )
        return min(whole, default=0)

    @property
    def group(self) -> int:
        """The CTAs that one MMA spans. Each holds its share of A's rows and of B's."""
        return 2 if self.pair else 1

    @cached_property
    def cta_rows(self) -> int:
        return self.tile[0] // self.group

    @cached_property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    @property
    def dealt_size(self) -> int:
        """The CTAs to which the scheduler deals one index: the smallest cluster that may run."""
        return self.group if self.mixed_clusters else self.cluster_size

    def cluster_tile(self, width: Any) -> tuple[int, Any]:
        return self.cta_rows * self.cluster[0], width * self.cluster[1]

    def along_ragged(self, of_m: Any, of_n: Any) -> Any:
        """Of two values, pick the one that belongs to the ragged M or N."""
        return of_m if self.signature.ragged == "m" else of_n

    @property
    def ragged_extent(self) -> int:
        """A cluster's tile along the ragged M or N."""
        return self.along_ragged(*self.cluster_tile(self.tile[1]))

    @property
    def narrowing_step(self) -> int:
        """If not 0, a group's last tile along a ragged N is only so many of these columns wide."""
        return 0

    @property
    def group_padding(self) -> float:
        """The share of a tile's time that each group wastes, on average.

        Groups vary in length, so the last tile of each is half empty. A kernel that narrows that
        tile still loads all of it, and is taken to save half of the waste.
        """
        return 0.25 if self.narrowing_step else 0.5

    @property
    def cuts_between_lines(self) -> bool:
        """Whether each line of the result lies within one group."""
        types = self.signature
        return types.cuts_result and (types.ragged == "m") == types.out_n_major

    @cached_property
    def ragged_step(self) -> int:
        """A group's first tile, or K block, starts on a multiple of this: perhaps before the group.

        A box of TMA's must start on 16 bytes within a line, and block scales on one of their tiles.
        """
        types, operand = self.signature, self.along_ragged(self.a, self.b)
        if types.ragged == "k":
            return 128 // self.a.bits if self.mask_warps else 1
        if types.block_scale is not None:
            return SCALE_TILE_ROWS
        # An input of the epilogue may have 16 bits even if the result has 32.
        for_result = 1 if self.cuts_between_lines else 16 // min(2, types.out_dtype.itemsize)
        return max(for_result, 1 if operand.k_major else 128 // operand.bits)

    @property
    def gather_warps(self) -> int:
        """The warps that load a gathered operand."""
        return 0

    @property
    def mask_warps(self) -> int:
        """The warps that clear other groups' elements from a ragged K, where TMA cannot."""
        types = self.signature
        return 2 if types.ragged == "k" and (types.a_k_major or types.b_k_major) else 0

    @property
    def masked_step(self) -> int:
        """The `ragged_step` of a kernel that has mask warps, and else 0."""
        return self.ragged_step if self.mask_warps else 0

    @property
    def side_warps(self) -> int:
        """The warps that help the load warp to fill the slots. They are all of one kind."""
        return self.gather_warps + self.mask_warps

    @property
    def gathers_by_tma(self) -> bool:
        return False

    @property
    def pads(self) -> bool:
        """Whether the MMA wants 4- and 6-bit elements padded to bytes."""
        return False

    @cached_property
    def a(self) -> TileLayout:
        types = self.signature
        layout = self._layout(self.cta_rows, types.a_dtype, types.a_k_major, self.cluster[1])
        return dataclasses.replace(
            layout, gated=types.in_row_groups == "m", ragged=self._ragged("m")
        )

    @cached_property
    def b(self) -> TileLayout:
        types, group = self.signature, self.group
        rows, sharers = self.tile[1] // group, self.cluster[0] // group
        trims = tuple(rows - width // group for width in self.widths)
        layout = self._layout(rows, types.b_dtype, types.b_k_major, sharers)
        gated, ragged = types.in_row_groups == "n", self._ragged("n")
        return dataclasses.replace(layout, trims=trims, gated=gated, ragged=ragged)

    def _ragged(self, rows: str) -> Literal["", "rows", "depth"]:
        ragged = self.signature.ragged
        return "depth" if ragged == "k" else "rows" if ragged == rows else ""

    def _layout(self, rows: int, element: Element, k_major: bool, sharers: int) -> TileLayout:
        if bits(element) == 4 and self.signature.converts:
            # Hopper's TMA has no 4-bit type, and nothing but our own threads reads these.
            return TileLayout(rows, self.tile[2] // 2, torch.uint8, k_major, sharers)
        padded = bits(element) < 8 and self.pads
        return TileLayout(rows, self.tile[2], element, k_major, sharers, padded)

    @cached_property
    def scales(self) -> tuple[ScaleLayout, ...]:
        """The block scales of A and of B, or nothing. Each CTA of a pair needs all of B's."""
        if self.signature.block_scale is None:
            return ()
        (_, n, k), block = self.tile, self.signature.block_scale.block
        a = ScaleLayout(self.cta_rows, k, block, self.cluster[1])
        return a, ScaleLayout(n, k, block, self.cluster[0])

    @cached_property
    def weight_scales(self) -> RecordLayout | None:
        """The scales that are applied to A as it is decoded, if it has any."""
        scale = self.signature.weight_scale
        return None if scale is None else RecordLayout(scale, self.cta_rows, self.tile[2])

    @property
    def scale_bytes(self) -> int:
        return sum(layout.bytes for layout in self.scales)

    @property
    def mma_k(self) -> int:
        return 8 * MMA_K_BYTES // self.b.bits
