"""Finds the group that a tile of a grouped product belongs to.

Offsets in global memory cut one dimension, the ragged one, into groups. The host never reads them,
so it launches as many tiles as any offsets could need, and each warp works out for itself what an
index stands for. What lies past the last offset is the tail: one more group, which takes all the
indices that are left over.

Along a ragged M or N, every group begins with a new line of tiles. Along a ragged K, every group
has all the tiles of one result, so it counts as a single line.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, ptx, select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.schedulers.divisor import Divisor

_STEP = 31  # The groups that a warp holds at a time. Lane 0 holds the one before them.
_LARGEST = 2**31 - 1


class Group(NamedTuple):
    number: Int32
    begin: Int32  # Along the ragged dimension.
    end: Int32
    first_line: Int32  # Of tiles, counted over all groups.
    end_line: Int32


@dataclass(frozen=True)
class Offsets:
    """The caller's `offs`, in int32 or int64."""

    address: Int64
    stride: Int64  # In bytes.
    is_wide: Int32
    count: Int32
    size: Int32  # Of the ragged dimension.
    tail_end: Int32  # The same, or 0 if the tail is to be left alone.

    def read(self, group: Int32) -> Int32:
        """Load a group's end, as a number from 0 to `size`."""
        address, exists = self.address + self.stride * group, (group >= 0) & (group < self.count)
        load = "ld.global.b32 $0, [$1];"
        (low,) = ptx(load, address, updates=[Int32(0)], when=exists)
        (high,) = ptx(load, address + 4, updates=[Int32(0)], when=exists & (self.is_wide != 0))
        value = Int64(select(self.is_wide != 0, high, low >> 31)) << 32 | Int64(low) & 0xFFFFFFFF
        clamped = Int32(cutlass.min(cutlass.max(value, 0), Int64(self.size)))
        return select(group < self.count, clamped, self.tail_end)

    def prefetch(self, first: Int32) -> None:
        """Bring a thousand offsets into L1, so that only one step waits for L2.

        Were `first` always 0, the compiler would keep the address in two registers throughout.
        """
        group = cutlass.min(first + 32 * Int32(cute.arch.lane_idx()), self.count - 1)
        ptx("prefetch.global.L1 [$0];", self.address + self.stride * group)


@dataclass(frozen=True)
class Groups:
    """A warp's window on the groups, one in each lane. It moves on as the indices rise."""

    spec: Constexpr[KernelSpec]
    offsets: Offsets
    lines: Int32  # Of tiles, in the whole launch.
    line_tiles: Divisor
    band: Divisor  # The lines whose tiles run together, and so share the other operand in L2.
    # Lane 0's group, and where this lane's ends: along the ragged dimension, and in lines.
    window: Registers | None = None

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments, counts: tuple[Int32, Int32]) -> "Groups":
        """`counts` are the tiles that a dense product of the same size has along M and N."""
        sizes, offs, ragged = arguments.sizes, arguments.tensors["offs"], spec.signature.ragged
        size, stride = Int32(getattr(sizes, ragged)), offs.strides.k * sizes.offset_bytes
        is_wide, count = Int32(sizes.offset_bytes == 8), Int32(sizes.inner_batches)
        tail_end = select(sizes.zeroes_tail != 0, size, 0)
        line_tiles = counts[0] * counts[1] if ragged == "k" else counts[ragged == "m"]
        return cls(
            spec,
            Offsets(offs.address, stride, is_wide, count, size, tail_end),
            divide(sizes.units, line_tiles)[0],
            Divisor.of(line_tiles),
            Divisor.of(Int32(sizes.swizzle)),
        )

    def opened(self) -> "Groups":
        """On the device: the same groups, with a window that lies before the first."""
        return replace(self, window=Registers.holding(-1 - _STEP, 0, 0))

    def tile(self, index: Int32) -> tuple[Int32, Int32, Group]:
        """Give a tile's start along the ragged M or N, its number along the other, and its group.

        The order crosses a band of the group's lines, and then steps along it.
        """
        line = self.line_tiles.divmod(index)[0]
        group = self.find(line)
        band_start = line - self.band.divmod(line - group.first_line)[1]
        height = cutlass.min(self.band.value, group.end_line - band_start)
        other, across = divide(index - band_start * self.line_tiles.value, height)
        skipped = (band_start + across - group.first_line) * self.spec.ragged_extent
        return self._start(group.begin) + skipped, other, group

    def find(self, line: Int32) -> Group:
        """Give the group that has this line of tiles. The whole warp calls this."""
        assert self.window is not None
        self._move_to(line)
        first, end, end_line = self.window.get()
        is_before = end_line <= line
        # A reduction's result is known to be the same in all lanes, as TMA and the MMAs need.
        return Group(
            first + _reduce("add", Int32(is_before)),
            _reduce("max", select(is_before, end, 0)),
            _reduce("min", select(is_before, _LARGEST, end)),
            _reduce("max", select(is_before, end_line, 0)),
            _reduce("min", select(is_before, _LARGEST, end_line)),
        )

    @jit
    def _move_to(self, line: Int32) -> None:
        window: Any = self.window
        # Cluster launch control does not promise that the indices rise.
        if line < _reduce("min", window.get()[2]):
            window.set(-1 - _STEP, 0, 0)
        while _reduce("max", window.get()[2]) <= line:
            window.set(*self._following(*window.get()))

    def _following(self, first: Int32, end: Int32, end_line: Int32) -> tuple[Int32, Int32, Int32]:
        """Load the next window. Its lane 0 takes over from this one's last."""
        sync.wait_for_previous_kernel()  # It may be the one that writes the offsets.
        lane, first = Int32(cute.arch.lane_idx()), first + _STEP
        self.offsets.prefetch(first + 1)
        carried_end, carried_line = _reduce("max", end), _reduce("max", end_line)
        end = select(lane == 0, carried_end, self.offsets.read(first + lane))
        end = _scan(cutlass.max, end)  # An offset that falls makes an empty group.
        end_line = _scan(Int32.__add__, select(lane == 0, carried_line, self._lines_in(end)))
        return first, end, select(first + lane < self.offsets.count, end_line, self.lines)

    def _lines_in(self, end: Int32) -> Int32:
        """Count the lines of tiles in each lane's group."""
        if self.spec.signature.ragged == "k":
            return Int32(1)
        begin, extent = _from_below(end, 1), self.spec.ragged_extent
        return select(begin < end, divide(end - self._start(begin) + extent - 1, extent)[0], 0)

    def _start(self, begin: Int32) -> Int32:
        return begin & -self.spec.ragged_step


def _reduce(operation: str, value: Int32) -> Int32:
    return ptx(f"redux.sync.{operation}.s32 $0, $1, -1;", value, returns=[Int32])[0]


def _from_below(value: Int32, lanes: int) -> Int32:
    return ptx(f"shfl.sync.up.b32 $0, $1, {lanes}, 0, -1;", value, returns=[Int32])[0]


def _scan(combine: Any, value: Int32) -> Int32:
    """Combine each lane's value with those of all the lanes below it."""
    lane = Int32(cute.arch.lane_idx())
    for lanes in (1, 2, 4, 8, 16):
        value = select(lane >= lanes, combine(value, _from_below(value, lanes)), value)
    return value
