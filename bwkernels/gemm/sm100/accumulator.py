"""The accumulators in tensor memory, and how the MMA and epilogue warps take turns at them.

Tensor memory has 512 columns, and a tile's sums take up to all of them. The aim is always that the
next tile's MMAs start as soon as they can, and there are three arrangements:

- Two accumulators side by side. One is emptied while the other is filled.
- Two that overlap, where block scales leave too little room for two whole ones. The epilogue reads
  the columns that they share first, and then lets the MMAs into the other accumulator.
- One accumulator. The epilogue moves it into registers and releases it before storing anything. If
  it is the work of two MMAs, each half is handed over and released by itself.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Constexpr, Float32, Int16, Int32

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, ptx
from bwkernels.gemm.device.epilogue.gating import read_in_groups
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Place
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.gemm.spec.layout import Piece

LANE = 1 << 16  # A tensor-memory address is lane << 16 | column.


def part_of_warp(spec: Sm100Spec, warp: Int32) -> tuple[Int32, Int32, Int32]:
    """Give a warp's offset into an accumulator, and the row and column of the tile found there."""
    mma, quarter = divide(warp, 4)
    if spec.signature.paneled == "m":  # Two warps share 32 lanes, and each reads both MMAs' sums.
        lane = 32 * quarter + 16 * mma
        return lane * LANE, 2 * lane, Int32(0)
    column_group, row_group = divide(quarter, 4 // spec.column_groups)
    offset = 32 * quarter * LANE + mma * spec.warp_columns
    row = mma * spec.mma_rows + row_group * spec.warp_rows
    return offset, row, column_group * spec.warp_columns


def signal_when_done(place: Place, barrier: Any, ctas: Int32) -> None:
    """Arrive on `barrier` in each of `ctas` once this thread's MMAs so far are complete."""
    sync.umma_arrive(barrier, ctas if place.spec.cluster_size > 1 else None, pair=place.spec.pair)


def hand_back(place: Place, cursor: sync.Cursor) -> None:
    """Tell the leader that this warp has finished with the accumulator that `cursor` is at."""
    # The reads are complete, and ordered before the signal.
    sync.tmem_wait_load()
    sync.tcgen05_fence_before_thread_sync()
    empty, leader = cursor.current().empty, place.leader()
    sync.mbarrier_arrive(empty, order="relaxed", rank=leader, when=sync.elect_one())


@dataclass(frozen=True)
class Turns:
    """Which accumulator the next tile gets. Each warp keeps its own count."""

    spec: Constexpr[Sm100Spec]
    first: Int32
    offset: Registers

    @classmethod
    def starting_at(cls, spec: Sm100Spec, address: Int32) -> "Turns":
        return cls(spec, address, Registers.holding(0))

    def next(self) -> Int32:
        (offset,) = self.offset.get()
        self.offset.set(offset ^ self.spec.accumulator_pitch)
        return self.first + offset


@dataclass(frozen=True)
class Filling:
    """The MMA warp's side of the accumulators' ring."""

    place: Place
    cursor: sync.Cursor
    turns: Turns

    @classmethod
    def of(cls, place: Place, ring: sync.Ring, tmem: Int32) -> "Filling":
        return cls(place, ring.producer(), Turns.starting_at(place.spec, tmem))

    def begin(self) -> Int32:
        """Wait until a tile's first MMAs may start, and give the address of their accumulator."""
        with self.cursor.next():
            return self.turns.next()

    @jit
    def between_halves(self, is_first: Boolean, is_last: Boolean) -> None:
        """Call this in each K block, after the MMAs of the first half of the accumulator.

        The first half is then emptied during the second half's last MMAs, and the second half
        during the first MMAs of the next tile.
        """
        if is_last:
            self._hand_over(0)
        if is_first:
            with self.cursor.next():
                sync.tcgen05_fence_after_thread_sync()  # The MMAs come after the epilogue's reads.

    def end(self) -> None:
        """Hand over what the tile's last MMAs fill."""
        self._hand_over(self.cursor.previous().stage)

    def drain(self) -> None:
        self.cursor.drain()

    @jit
    def _hand_over(self, stage: Int32 | int) -> None:
        if sync.elect_one():
            signal_when_done(self.place, self.cursor.ring.slot(stage).full, self.place.group())


@dataclass(frozen=True)
class Emptying:
    """An epilogue warp's side of the accumulators' ring."""

    place: Place
    cursor: sync.Cursor
    turns: Turns
    width: Int32

    @classmethod
    def of(
        cls, place: Place, ring: sync.Ring, tmem: Int32, warp: Int32, width: Int32
    ) -> "Emptying":
        spec = place.spec
        if spec.halved:  # Each half has a slot of its own, which is all that its four warps see.
            own = ring.slot(divide(warp, 4)[0])
            ring = dataclasses.replace(ring, full=own.full, empty=own.empty, stages=1)
        turns = Turns.starting_at(spec, tmem + part_of_warp(spec, warp)[0])
        if spec.max_trim:
            starts = [turns.first + i * spec.accumulator_pitch for i in range(spec.accumulators)]
            _clear_columns(starts, width, spec.tile[1])
        return cls(place, ring.consumer(), turns, width)

    @contextmanager
    def next(self) -> Iterator["Accumulator"]:
        """Wait for a finished tile. Call `release` once inside the block."""
        with self.cursor.next():
            sync.tcgen05_fence_after_thread_sync()  # The reads come after the MMAs.
            yield Accumulator(self.place.spec, self.turns.next(), self.width)

    def release(self) -> None:
        """Say that this warp has read all that the next MMAs will overwrite."""
        hand_back(self.place, self.cursor)

    def finish(self) -> None:
        """Order the reads that came after the last release before the kernel's final sync."""
        if self.place.spec.overlap:
            sync.tmem_wait_load()
            sync.tcgen05_fence_before_thread_sync()


@jit
def _clear_columns(accumulators: list[Int32], begin: Int32, end: Int32 | int) -> None:
    """Give columns that no MMA writes a value, so that pieces can be read whole."""
    store = f"tcgen05.st.sync.aligned.32x32b.x8.b32 [$0], {registers(1, 8)};"
    for column in cutlass.range(begin, end, 8, unroll=1):
        for number in cutlass.range_constexpr(len(accumulators)):
            ptx(store, accumulators[number] + column, *[0] * 8)
    sync.tmem_wait_store()


@dataclass(frozen=True)
class Accumulator:
    """A warp's lanes and columns of one accumulator."""

    spec: Constexpr[Sm100Spec]
    address: Int32
    width: Int32  # Of the tile.
    saved: tuple[list[Any], ...] = ()  # The values of `spec.overlapped_pieces`, if read already.

    def clear_from(self, column: Int32) -> None:
        """Clear what a tapered tile lacks. Any earlier, that could meet a wide tile's MMAs."""
        _clear_columns([self.address], column, self.width)

    def with_overlap_saved(self) -> "Accumulator":
        """Read now the columns that the other accumulator may share, and keep them for `read`."""
        saved = tuple(self.read(piece) for piece in self.spec.overlapped_pieces)
        return dataclasses.replace(self, saved=saved)

    def read(self, piece: Piece) -> list[Any]:
        if self.saved and piece in self.spec.overlapped_pieces:
            return self.saved[self.spec.overlapped_pieces.index(piece)]
        words = read_in_groups(self.spec, piece, self._load)
        if self.spec.acc_dtype != torch.float16:
            return words
        widen = "cvt.f32.f16 $0, $1;"  # A float16 has a word to itself, and is its lower half.
        return [ptx(widen, Int16(word), returns=[Float32], pure=True)[0] for word in words]

    def _load(self, piece: Piece) -> list[Any]:
        """The 16x256b shape gives each lane the elements that it would hold of a Hopper MMA."""
        kind, count = Float32 if self.spec.acc_dtype == torch.float32 else Int32, piece.registers
        opcode = f"tcgen05.ld.sync.aligned.16x256b.x{piece.width // 8}.b32"
        address = self.address + piece.row * LANE + piece.column
        return ptx(f"{opcode} {registers(0, count)}, [${count}];", address, returns=[kind] * count)
