"""Stream-K: the tiles of a last, partial wave are shared out along K over every cluster.

Their K blocks form one sequence, cut into equal shares. A share touches at most two tiles, so it
makes two of the scheduler's units, either of which may be empty. Each warp leaves its partial sum
in global memory and counts itself in; the one that comes last adds them all up, in a fixed order.
Nobody waits for anybody, so the clusters need not be on the GPU together.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from bwkernels import sync
from bwkernels.dsl import Registers, jit, ptx, select
from bwkernels.schedulers.divisor import Divisor

_IN_FLIGHT = 64  # Registers loaded before the first is used.


@dataclass(frozen=True)
class StreamK:
    whole_tiles: Int32
    clusters: Int32
    blocks: Int32
    per_tile: Divisor
    per_share: Divisor

    @classmethod
    def build(cls, sizes: Any) -> "StreamK":
        counts = map(Int32, (sizes.whole_tiles, sizes.clusters, sizes.stream_blocks))
        return cls(
            *counts, Divisor.of(Int32(sizes.k_blocks)), Divisor.of(Int32(sizes.stream_share))
        )

    def segment(self, unit: Int32) -> tuple[Int32, Int32, Int32]:
        """A unit's tile and its range of K blocks.

        The part of a share that spills into the next tile comes first. Clusters then move through
        K in step, and find in L2 what the others have just loaded.
        """
        per_tile, whole = self.per_tile.value, unit < self.whole_tiles
        spills = unit - self.whole_tiles < self.clusters
        start = self.share(unit) * self.per_share.value
        tile, begin = self.per_tile.divmod(start)
        end = begin + cutlass.min(self.per_share.value, self.blocks - start)
        return (
            select(whole, unit, self.whole_tiles + tile + Int32(spills)),
            select(whole | spills, 0, begin),
            select(whole, per_tile, select(spills, end - per_tile, cutlass.min(end, per_tile))),
        )

    def share(self, unit: Int32) -> Int32:
        index = cutlass.max(unit - self.whole_tiles, 0)
        return select(index < self.clusters, index, index - self.clusters)


@dataclass(frozen=True)
class Partials:
    """One warp's view of the scratch memory. The counters are zero between launches."""

    stream_k: StreamK
    counters: Int64
    sums: Int64
    warp: Int32  # Among the cluster's consumer warps,
    warps: Constexpr[int]  # which are this many.

    @jit
    def combine(self, unit: Int32, accumulator: Registers) -> Boolean:
        """Hand in a unit's sums. True if this warp has now the whole sum in `accumulator`."""
        stream_k = self.stream_k
        tile, begin, end = stream_k.segment(unit)
        finishes = end - begin == stream_k.per_tile.value
        if not finishes:
            tile = tile - stream_k.whole_tiles
            start = tile * stream_k.per_tile.value
            first = stream_k.per_share.divmod(start)[0]
            last = stream_k.per_share.divmod(start + stream_k.per_tile.value - 1)[0]
            mine = stream_k.share(unit)
            counter = self.counters + Int64(tile * self.warps + self.warp) * 4
            # Addition commutes, so either of the first two parts may stay in its registers.
            stays = mine - first < 2
            finishes = stays & (
                _count(counter, "ld.acquire.gpu.global.u32 $0, [$1];") == last - first
            )
            if not finishes:
                _save(self._slot(mine, start, accumulator), accumulator)
                # Releases this warp's sums, and acquires the others' if it is the last.
                increment = "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;"
                finishes = _count(counter, increment) == last - first
            if finishes:
                ptx("st.relaxed.gpu.global.u32 [$0], 0;", counter, when=sync.elect_one())
                self._add_up(accumulator, first, last, select(stays, mine, -1), start)
        return finishes

    @jit
    def _add_up(
        self, accumulator: Registers, first: Int32, last: Int32, held: Int32, start: Int32
    ) -> None:
        # Negative zero, unlike zero, changes no sum.
        accumulator.set(*[select(held >= 0, x, -0.0, Float32) for x in accumulator.get()])
        for share in cutlass.range(first, last + 1, unroll=1):
            if share != held:
                _add(self._slot(share, start, accumulator), accumulator)

    def _slot(self, share: Int32, tile_start: Int32, accumulator: Registers) -> Int64:
        spilled = Int32(share * self.stream_k.per_share.value < tile_start)
        slot = (2 * share + spilled) * self.warps + self.warp
        size = 32 * 4 * cute.size(accumulator.tensor)
        return self.sums + Int64(slot * size + cute.arch.lane_idx() * 16)


def _count(counter: Int64, access: str) -> Int32:
    """Lane 0 accesses the counter; the warp syncs extend its ordering to the other lanes."""
    sync.sync_warp()
    (count,) = ptx(access, counter, updates=[Int32(0)], when=cute.arch.lane_idx() == 0)
    sync.sync_warp()
    return Int32(cute.arch.shuffle_sync(count, 0))


def _save(slot: Int64, accumulator: Registers) -> None:
    values = accumulator.get()
    for i in range(0, len(values), 4):
        ptx(f"st.global.cg.v4.f32 [$0+{128 * i}], {{$1, $2, $3, $4}};", slot, *values[i : i + 4])


def _add(slot: Int64, accumulator: Registers) -> None:
    values = accumulator.get()
    for first in range(0, len(values), _IN_FLIGHT):
        loaded = []
        for i in range(first, min(first + _IN_FLIGHT, len(values)), 4):
            load = f"ld.global.cg.v4.f32 {{$0, $1, $2, $3}}, [$4+{128 * i}];"
            loaded += ptx(load, slot, returns=[Float32] * 4)
        for i, value in enumerate(loaded, first):
            values[i] += value
    accumulator.set(*values)
