"""The ring of buffers through which a producer hands data to a consumer.

Every pipeline in our kernels is one of these. While the consumer reads one buffer, the producer
fills the ones after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from bwkernels.dsl import Registers, divide, jit, select
from bwkernels.sync.mbarrier import mbarrier_init, mbarrier_wait
from bwkernels.sync.watchdog import calling_line


class Slot(NamedTuple):
    """One stage of a ring: its number, which picks the buffer, and its two barriers."""

    stage: Int32
    full: cute.Pointer
    empty: cute.Pointer


@dataclass(frozen=True)
class Ring:
    """The barriers that guard `stages` buffers: a `full` and an `empty` one for each.

    A producer waits for `empty`, fills the buffer and signals `full`. A consumer waits for `full`,
    reads the buffer and signals `empty`. The ring does the waiting and keeps track of the phases.
    Signals and fences are left to the caller, because they depend on what wrote or read the buffer.

    Waits are relaxed and have cluster scope, so they order nothing by themselves: follow one with
    `fence_acquire_shared` or `tcgen05_fence_after_thread_sync` as the buffer needs.
    """

    full: cute.Pointer
    empty: cute.Pointer
    stages: Constexpr[int]
    in_use: Int32 | None = None
    name: Constexpr[str] = "ring"

    @classmethod
    def allocate(cls, smem: SmemAllocator, stages: int, name: str | None = None) -> "Ring":
        """Reserve the ring's barriers in shared memory. The buffers are the caller's to allocate.

        Under `BWKERNELS_DEBUG=1`, a wait that times out calls the ring by `name`, or without one
        by the file and line that allocated it.
        """
        if stages < 1:
            raise ValueError(f"stages must be at least 1, got {stages}")
        barriers = smem.allocate_array(Int64, 2 * stages, byte_alignment=8)
        return cls(barriers, barriers + stages, stages, name=name or f"ring({calling_line()})")

    def shortened(self, stages: Int32) -> "Ring":
        """Give a ring that uses only the first `stages` slots, a number known only at run time."""
        return replace(self, in_use=stages)

    @property
    def length(self) -> Int32 | int:
        """The number of slots in use."""
        return self.stages if self.in_use is None else self.in_use

    def init(self, producers: int, consumers: Int32 | int) -> None:
        """Set how many arrivals fill a slot and how many empty it. One thread calls this."""
        for stage in range(self.stages):
            mbarrier_init(self.full + stage, producers)
            mbarrier_init(self.empty + stage, consumers)

    def slot(self, stage: Int32) -> Slot:
        return Slot(stage, self.full + stage, self.empty + stage)

    def producer(self) -> "Cursor":
        """Give a cursor, at the first slot, that waits for each slot to be empty."""
        # Parity 1 passes on a new barrier: every slot starts out empty.
        return Cursor(self, self.empty, Registers.holding(0, 1), f"{self.name}.empty")

    def consumer(self) -> "Cursor":
        """Give a cursor, at the first slot, that waits for each slot to be full."""
        return Cursor(self, self.full, Registers.holding(0, 0), f"{self.name}.full")


@dataclass(frozen=True)
class Cursor:
    """The position of one role, such as the load warp, as it goes round a ring."""

    ring: Ring
    awaited: cute.Pointer
    position: Registers  # (stage, parity)
    name: Constexpr[str | None] = None  # Of the awaited barriers.

    @contextmanager
    def next(self) -> Iterator[Slot]:
        """Wait for the next slot and give it. The cursor moves on when the `with` block ends."""
        self.wait()
        yield self.current()
        self.advance()

    def wait(self) -> None:
        """The first half of `next`, for a role that waits for a slot long before it uses it."""
        stage, parity = self.position.get()
        barrier = self.awaited + stage
        mbarrier_wait(
            barrier, parity, order="relaxed", scope="cluster", name=self.name, index=stage
        )

    def advance(self) -> None:
        """The second half of `next`: move on to the following slot."""
        stage, parity = self.position.get()
        wraps = stage == self.ring.length - 1
        self.position.set(select(wraps, 0, stage + 1), select(wraps, parity ^ 1, parity))

    def current(self) -> Slot:
        """Give the slot that the cursor is at. Inside `next`, that is the slot that it gave."""
        return self.ring.slot(self.position.get()[0])

    def previous(self) -> Slot:
        """Give the slot before the current one, for a consumer that frees slots one step late."""
        stage, _ = self.position.get()
        return self.ring.slot(select(stage == 0, self.ring.length, stage) - 1)

    def skip(self, count: Int32 | int) -> None:
        """Move past `count` slots that another consumer takes, without waiting for them.

        A parity tells only odd laps from even ones. So wait again only once the skipped slots have
        been filled.
        """
        stage, parity = self.position.get()
        laps, stage = divide(stage + count, self.ring.length)
        self.position.set(stage, parity ^ (laps & 1))

    @jit
    def drain(self) -> None:
        """Wait until the consumers have freed every slot. A producer calls this before it exits.

        Otherwise a consumer in another CTA could signal a barrier whose CTA has gone.
        """
        for _ in cutlass.range(self.ring.length, unroll=1):
            with self.next():
                pass
