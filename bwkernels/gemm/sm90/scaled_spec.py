"""What a Hopper kernel for `fp8_group` and `fp8_block` does differently. Plain Python."""

from dataclasses import dataclass

from bwkernels.gemm.sm90.spec import MMA_M, Sm90Spec
from bwkernels.gemm.spec.layout import Piece
from bwkernels.gemm.spec.sum_scales import Tables

# The part of a run whose scales are loaded before the rest is streamed. Wider ones were slower.
FIRST_SCALED = Piece(0, 0, 0, 32)

_FREE_SCALES = 4  # So many of a run's scales fit among the bookkeeping registers.
_SCALES_AHEAD = 6  # So many of the next stage's fit there beside the factors in use.
# Tiles of fewer columns were timed to lose by streaming their scales, and wider ones have no room.
_STREAMED_WIDTHS = range(144, 193, 16)

# For the cost model, which counts columns of sums. These were fitted on an H100.
_MOST_EXPOSED = 128  # A wider run keeps the tensor cores waiting no longer.
_PRODUCT_COST = 2  # Multiplying scales takes the registers' ports, which the MMAs need too.
_STREAM_K_DELAY = 128  # With scales, stream-K's loop is 4 to 8% slower.


@dataclass(frozen=True)
class ScaledSpec(Sm90Spec):
    """A thread holds scales beside its partial sums, and their number decides when to load them."""

    @property
    def _tables(self) -> Tables:
        assert self.sum_scales is not None
        return self.sum_scales

    def run_piece(self, slab: int, column: int) -> Piece:
        return Piece(slab, self.slab_rows[slab], column, self.run_columns)

    @property
    def step_pieces(self) -> list[Piece]:
        """The runs of each 128 of K."""
        return [self.run_piece(slab, column) for k, slab, column in self.runs if k == 0]

    @property
    def reads_scales_ahead(self) -> bool:
        """Whether a thread loads all of a stage's scales during the stage before."""
        if self.stage_steps > 1 or self.consumer_groups > 2:
            return False
        return self._tables.registers(*self.step_pieces) <= _SCALES_AHEAD

    @property
    def streams_scales(self) -> bool:
        """Whether a thread loads most of its columns' scales only while it adds a run's sums."""
        if self._tables.b.span > 1 or self.stage_steps > 1:
            return False
        if self.stream_k or self.split_k > 1:  # So wide a run leaves no registers to add the parts.
            return False
        return self.tile[0] == 2 * MMA_M and not self.pingpong and self.tile[1] in _STREAMED_WIDTHS

    def scale_registers(self, width: int) -> int:
        """The most scales that a thread holds while the MMAs of a run of this width are at work."""
        if self.streams_scales:
            return self._tables.registers(FIRST_SCALED)
        runs = (Piece(0, 0, column, width) for column in range(0, self.tile[1], width))
        return max(map(self._tables.registers, runs))

    def _run_registers(self, width: int) -> int:
        return super()._run_registers(width) + max(0, self.scale_registers(width) - _FREE_SCALES)

    @property
    def _peak_registers(self) -> int:
        if self.streams_scales:  # Its few scales fit, and matrices take the partial sums' place.
            return self.accumulators + self.run_columns // 2
        return super()._peak_registers

    @property
    def _gains_by_staggering(self) -> bool:
        return self.tile[:2] == (128, 256)  # Its stores are the most exposed.

    @property
    def exposed_promotions(self) -> int:
        # It takes three warpgroups to hide each other's additions. A step's further runs count
        # twice, since their MMAs read A again.
        runs = (len(self.runs) + len(self.step_pieces) - 1) * (self.groups_per_tile < 3)
        products = self.stage_steps * sum(map(self._tables.extra_columns, self.step_pieces))
        columns = runs * min(self.run_columns, _MOST_EXPOSED) + _PRODUCT_COST * products
        return columns + _STREAM_K_DELAY * self.stream_k
