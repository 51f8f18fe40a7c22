"""What a Hopper kernel for `fp8_group` and `fp8_block` does differently. Plain Python."""

from dataclasses import dataclass

from bwkernels.gemm.sm90.spec import MMA_M, Sm90Spec
from bwkernels.gemm.spec.layout import Piece
from bwkernels.gemm.spec.sum_scales import Tables

# The part of a run whose scales are loaded before the rest is streamed. Wider ones were slower.
FIRST_SCALED = Piece(0, 0, 0, 32)

_SCALES_AHEAD = 6  # So many of the next stage's fit among the bookkeeping registers.
# Tiles of fewer columns were timed to lose by streaming their scales, and wider ones have no room.
_STREAMED_WIDTHS = range(144, 193, 16)

# For the cost model, which counts columns of sums. These were timed on an H100.
_LONG_RUN = 192  # A stage of one such run is as fast as one of two runs.
_MOST_EXPOSED = 128  # A wider run keeps the tensor cores waiting no longer.
_STREAM_K_DELAY = 128  # With scales, stream-K's loop is 4 to 8% slower.


@dataclass(frozen=True)
class ScaledSpec(Sm90Spec):
    """A thread holds scales beside its partial sums, and their number decides when to load them."""

    @property
    def _tables(self) -> Tables:
        assert self.sum_scales is not None
        return self.sum_scales

    @property
    def reads_scales_ahead(self) -> bool:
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
        if self.streams_scales:
            return self._tables.registers(FIRST_SCALED)
        runs = (Piece(0, 0, column, width) for column in range(0, self.tile[1], width))
        return max(map(self._tables.registers, runs))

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
        additions = 0 if self._has_long_run else super().exposed_promotions
        return additions + self._products + _STREAM_K_DELAY * self.stream_k

    @property
    def uncalibrated_promotions(self) -> int:
        # Two warpgroups do not quite hide each other's runs, and a step's further runs read A
        # again. The products of scales take the registers' ports, which the MMAs need too.
        is_hidden = self.groups_per_tile == 2 and (len(self.runs) > 1 or self._has_long_run)
        runs = (len(self.runs) + len(self.step_pieces) - 1) * is_hidden
        return runs * min(self.run_columns, _MOST_EXPOSED) + self._products

    @property
    def _has_long_run(self) -> bool:
        """Whether a stage is one run, so wide that two warpgroups hide each other's additions."""
        is_wide = self.reads_scales_ahead and self.run_columns >= _LONG_RUN
        return self.groups_per_tile == 2 and (is_wide or self.streams_scales)

    @property
    def _products(self) -> int:
        return self.stage_steps * sum(map(self._tables.extra_columns, self.step_pieces))


Sm90Spec.scaled_kind = ScaledSpec
