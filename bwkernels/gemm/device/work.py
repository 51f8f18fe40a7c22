"""Turns a scheduler's index into the rows, columns and K blocks that one CTA works on.

CTAs that need the same rows of an operand are its sharers. Each loads one slice of those rows and
multicasts it to the others, which makes it their supplier.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32

from bwkernels import sync
from bwkernels.dsl import ceil_div, divide, select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.groups import Groups
from bwkernels.gemm.device.stream_k import StreamK
from bwkernels.gemm.device.taper import Taper, narrowed
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.schedulers import Swizzle
from bwkernels.schedulers.divisor import Divisor
from bwkernels.schedulers.gpc_order import GpcOrder


@dataclass(frozen=True)
class Place:
    """A CTA's place in its cluster, and the masks and counts that follow from it.

    Ranks run along m first, so a pair is two neighbours in m. With `mixed_clusters`, the cluster
    that runs may be only the first pair of the spec's. So every mask and count here follows the
    size that the hardware reports.
    """

    spec: Constexpr[KernelSpec]
    m: Int32
    n: Int32
    split: Int32

    @classmethod
    def here(cls, spec: KernelSpec) -> "Place":
        rank = sync.block_rank_in_cluster() if spec.cluster_size > 1 else Int32(0)
        rest, m = divide(rank, spec.cluster[0])
        rest, n = divide(rest, spec.cluster[1])
        return cls(spec, m, n, rest if spec.split_k > 1 else Int32(0))

    def rank(self, m: Any = None, n: Any = None, split: Any = None) -> Int32:
        """The rank of the CTA that differs from this one in the coordinates given."""
        along_m, along_n = self.spec.cluster
        m, n = self.m if m is None else m, self.n if n is None else n
        return m + along_m * (n + along_n * (self.split if split is None else split))

    def size(self) -> Int32 | int:
        """The CTAs in this cluster."""
        return sync.cluster_size() if self.spec.mixed_clusters else self.spec.cluster_size

    def groups(self) -> Int32 | int:
        """The pairs in this cluster or, in a kernel without pairs, its CTAs."""
        return self.size() >> (self.spec.group - 1)

    def a_slices(self) -> list[tuple[Int32, Boolean | bool]]:
        """The slices of A that this CTA loads, each with its condition: a lone pair loads both."""
        others = [(Int32(1), self.groups() == 1)] if self.spec.mixed_clusters else []
        return [(self.n, True), *others]

    def half(self) -> Int32:
        """0 in a pair's leader, which issues the MMAs, and in a CTA that works alone."""
        return self.m & (self.spec.group - 1)

    def leader(self) -> Int32:
        return self.rank() - self.half()

    def group(self) -> Int32:
        """The mask of the CTAs that a leader's MMAs span. Only a leader may ask."""
        return self._mask(self.rank(), 1, self.spec.group)

    def a_sharers(self) -> Int32:
        return self._mask(self.rank(n=0), self.spec.cluster[0], self.spec.a.sharers)

    def b_sharers(self) -> Int32:
        return self._mask(self.rank(m=self.half()), self.spec.group, self.spec.b.sharers)

    def column(self) -> Int32:
        """The CTAs whose tiles have the same columns, both of each pair."""
        return self._mask(self.rank(m=0), 1, self.spec.cluster[0])

    def a_suppliers(self) -> Int32:
        """The sharers that load a slice: all of them, unless the tile will not be cut so."""
        return self._mask(self.rank(n=0), self.spec.cluster[0], self.spec.a.loaders)

    def suppliers(self) -> Int32:
        """The mask of this CTA and those whose loads land in it or, for a leader, in its pair."""
        own = self.own_suppliers()
        return own | (own << 1) if self.spec.pair else own

    def own_suppliers(self) -> Int32:
        """The mask of this CTA and those whose loads land in it.

        A sharer that loads nothing must not be signalled. Nobody waits for it, so the next
        phase's signals could reach it before it has seen this one's.
        """
        a, b = self.spec.a, self.spec.b
        own = self.a_suppliers() | self._mask(self.rank(m=self.half()), self.spec.group, b.loaders)
        if a.loaders < a.sharers or b.loaders < b.sharers:
            own |= Int32(1) << self.rank()
        return own

    def a_readers(self) -> Int32 | int:
        """How many CTAs have this one among their `a_suppliers`."""
        a = self.spec.a
        if self.spec.mixed_clusters:
            return self.groups()
        return a.sharers if a.loaders == a.sharers else select(self.n < a.loaders, a.sharers, 0)

    def readers(self) -> Int32 | int:
        """How many CTAs, or pairs, have this one among their `suppliers`."""
        a, b = self.spec.a, self.spec.b
        if a.loaders == a.sharers and b.loaders == b.sharers:
            return self.a_readers() + b.sharers - 1
        loads_a, loads_b = self.n < a.loaders, self.m < b.loaders * self.spec.group
        return 1 + select(loads_a, a.sharers - 1, 0) + select(loads_b, b.sharers - 1, 0)

    def splits(self) -> Int32:
        """The CTAs that hold partial sums of the same tile, this one among them."""
        step = self.spec.cluster[0] * self.spec.cluster[1]
        return self._mask(self.rank(split=0), step, self.spec.split_k)

    def _mask(self, first: Int32, step: int, count: int) -> Int32:
        mask = Int32(sum(1 << (step * i) for i in range(count))) << first
        return mask & ((Int32(1) << self.size()) - 1) if self.spec.mixed_clusters else mask


@dataclass(frozen=True)
class Work:
    """What one CTA does for one index. At a ragged edge it may lie wholly outside the result.

    Such a CTA still takes part in every barrier; it multiplies rubbish, and TMA drops its stores.
    """

    row: Int32
    column: Int32
    inner_batch: Int32
    outer_batch: Int32
    k_begin: Int32
    k_end: Int32
    # In a grouped product `inner_batch` is the group, and these are its bounds along the ragged
    # dimension. A tile in the tail has no K blocks.
    begin: Any = None
    end: Any = None

    @classmethod
    def none(cls) -> "Work":
        return cls(*(Int32(0) for _ in range(6)))

    def is_in_group(self, place: Int32) -> Boolean:
        return (self.begin <= place) & (place < self.end)

    def narrowed_width(self, spec: KernelSpec) -> Int32:
        """The columns that a kernel with a `narrowing_step` multiplies, to cover the group."""
        left, step = cutlass.min(self.end - self.column, spec.tile[1]), spec.narrowing_step
        return (cutlass.max(left, 1) + step - 1) & -step


@dataclass(frozen=True)
class Grid:
    """The launch's tiles: their size, their order, and how K is shared out."""

    width: Int32
    gpc_order: GpcOrder
    swizzle: Swizzle
    inner_batches: Divisor
    k_blocks: Int32
    units: Int32
    stream_k: StreamK | None
    groups: Groups | None
    taper: Taper | None = None
    wave: Divisor | None = None  # The tiles that take K in one direction, before it changes.

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments) -> "Grid":
        sizes = arguments.sizes
        counts = tile_counts(spec, sizes)
        dealing = sizes.ordered_clusters, sizes.loose_clusters, sizes.small_gpc_clusters
        wave = select(sizes.serpentine_wave > 0, sizes.serpentine_wave, sizes.units)
        return cls(
            Int32(sizes.width),
            GpcOrder.build(*map(Int32, dealing)),
            Swizzle.build(*counts, Int32(sizes.swizzle), sizes.along_m != 0),
            Divisor.of(Int32(sizes.inner_batches)),
            Int32(sizes.k_blocks),
            Int32(sizes.units),
            StreamK.build(sizes) if spec.stream_k else None,
            Groups.build(spec, arguments, counts) if spec.signature.ragged else None,
            Taper.build(spec, sizes),
            Divisor.of(wave) if spec.can_reverse_k else None,
        )

    def on_device(self) -> "Grid":
        """Give each warp the registers that `work` needs. Call this before the warps part."""
        return self if self.groups is None else replace(self, groups=self.groups.opened())

    def width_of(self, work: Work) -> Int32:
        return narrowed(self.width, self.taper, work.column)

    def mma_width(self, spec: KernelSpec, work: Work) -> Int32:
        """The columns that a tile's MMAs compute, which are fewer in a group's last tile."""
        return work.narrowed_width(spec) if spec.narrowing_step else self.width_of(work)

    def reverses_k(self, index: Int32, place: Place) -> Boolean:
        """Whether a tile starts at the end of K, where the wave before left its band in L2."""
        assert self.wave is not None
        return self.wave.divmod(self.dealt(index, place)[0])[0] & 1 != 0

    def has_sums(self, work: Work) -> Boolean | bool:
        """Whether a tile needs MMAs, as all do but those in the tail of a grouped result."""
        cuts_result = self.groups is not None and self.groups.spec.signature.cuts_result
        return work.k_begin < work.k_end if cuts_result else True

    def blocks_of(self, work: Work) -> Int32:
        """The K blocks of a whole tile in one CTA."""
        return self.k_blocks if self.groups is None else work.k_end - work.k_begin

    def blocks_at(self, index: Int32, place: Place) -> Int32:
        """The same, for a warp that needs nothing else of the tile."""
        return self.k_blocks if self.groups is None else self.blocks_of(self.work(index, place))

    def work(self, index: Int32, place: Place) -> Work:
        index, place = self.dealt(index, place)
        if self.groups is not None:
            return self._in_group(self.groups, index, place)
        k_begin = place.split * self.k_blocks
        k_end = k_begin + self.k_blocks
        if self.stream_k is not None:
            index, k_begin, k_end = self.stream_k.segment(index)
            index = select(k_begin < k_end, index, 0)
        # The swizzle moves whole clusters, so it never parts a pair or the CTAs of a multicast.
        m, n, batch = self.swizzle.place(self.gpc_order.tile(index))
        outer, inner = self.inner_batches.divmod(batch)
        return Work(*self.corner(m, n, place), inner, outer, k_begin, k_end)

    def dealt(self, index: Int32, place: Place) -> tuple[Int32, Place]:
        """With mixed clusters, an index names one pair's half of a tile, whoever gets it."""
        if not place.spec.mixed_clusters:
            return index, place
        index, along_n = divide(index, place.spec.cluster[1])
        return index, replace(place, n=along_n)

    def corner(self, m: Int32, n: Int32, place: Place) -> tuple[Int32, Int32]:
        """This CTA's first row and column, in the cluster's tile at (m, n)."""
        along_m, along_n = place.spec.cluster
        row, tile = (m * along_m + place.m) * place.spec.cta_rows, n * along_n + place.n
        column = tile * self.width
        return row, column if self.taper is None else column - self.taper.before(tile)

    def _in_group(self, groups: Groups, index: Int32, place: Place) -> Work:
        spec, blocks = place.spec, self.k_blocks
        height, width = spec.cluster_tile(spec.tile[1])
        if spec.signature.ragged == "k":
            m, n, batch = self.swizzle.place(index)
            row, column, group = m * height, n * width, groups.find(batch)
            # An empty group gets one block, of zeros, so that its result goes the usual way.
            length = cutlass.max(group.end - (group.begin & -spec.ragged_step), 1)
            blocks, end = ceil_div(length, spec.tile[2] * spec.split_k), group.end
        else:
            start, other, group = groups.tile(index)
            row, column = spec.along_ragged((start, other * width), (other * height, start))
            is_tail = group.number >= groups.offsets.count
            blocks = select(is_tail, 0, blocks)
            # Where several CTAs split a tile's K, one of them is enough to zero it.
            end = select(is_tail & (place.split > 0), 0, group.end)
        corner = row + place.m * spec.cta_rows, column + place.n * spec.tile[1]
        k_begin = place.split * blocks
        return Work(*corner, group.number, Int32(0), k_begin, k_begin + blocks, group.begin, end)


def tile_counts(spec: KernelSpec, sizes: Any) -> tuple[Int32, Int32]:
    """Those of whole clusters, along M and along N."""
    height, width = spec.cluster_tile(Int32(sizes.width - sizes.taper))
    columns = sizes.n - sizes.wide_tiles * sizes.taper  # As if all tiles were narrow.
    return divide(sizes.m + height - 1, height)[0], divide(columns + width - 1, width)[0]
