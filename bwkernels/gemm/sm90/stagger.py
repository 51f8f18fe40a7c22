"""Has the warpgroups that share a tile finish it one after another.

Left alone they finish together, and the tensor cores then idle while all of them store. So a few
blocks before the end, each waits until the one before it has started its last MMAs. The tensor
cores have as much to do as ever, but the first warpgroup stores while the next one multiplies.

The barriers only delay. They guard no data, so the result is the same without them.
"""

from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32

from bwkernels.dsl import ptx, select
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.sm90.spec import Sm90Spec

_TWO_WARPGROUPS = 256  # Threads: those that wait, and those that they wait for.


@dataclass(frozen=True)
class Stagger:
    """One warpgroup's part in one tile. The g-th waits on the CTA's barrier number g."""

    spec: Constexpr[Sm90Spec]
    group: Int32
    lead: Int32  # In K blocks. It is less than the ring's length, or the last could not be loaded.
    held_block: Int32  # The one that this warpgroup has to wait for. The first has none.

    @classmethod
    def of_tile(
        cls, spec: Sm90Spec, group: Int32, work: Work, lead: Int32, stages: Int32 | int
    ) -> "Stagger":
        # Through a tile that is shorter than the ring, a warpgroup could get a whole tile ahead,
        # and arrive on a barrier twice.
        applies: Boolean = work.k_end - work.k_begin >= stages
        if spec.rests:  # A warpgroup that has no rows would never come to its barrier.
            applies &= work.row + spec.tile[0] - spec.group_rows < work.end
        lead = select(applies, lead, 0)
        return cls(spec, group, lead, work.k_end - select(group > 0, lead, 0))

    def hold(self, k_block: Int32) -> None:
        """Wait if this is the held block. Call it before that block's MMAs."""
        if self.spec.staggers:
            ptx(f"bar.sync $0, {_TWO_WARPGROUPS};", self.group, when=k_block == self.held_block)

    def let_next_go(self) -> None:
        """Call this once the tile's last MMAs have been started."""
        if self.spec.staggers:
            is_awaited = (self.lead > 0) & (self.group + 1 < self.spec.groups_per_tile)
            ptx(f"bar.arrive $0, {_TWO_WARPGROUPS};", self.group + 1, when=is_awaited)
