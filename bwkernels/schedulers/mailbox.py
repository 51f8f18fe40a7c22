"""How a dynamic scheduler's warp hands 16-byte messages to every warp of its cluster.

Each hop is a relaxed wait or arrive plus a fence restricted to shared memory. That is as well
ordered as an acquire and a release at cluster scope, without the L1 invalidation and the GPU-wide
`MEMBAR` that those assemble to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import Registers, ptx

MESSAGE_BYTES = 16
NO_TILE = -1
# With two slots, the loads can start on a tile while the epilogue is still one tile behind.
DEPTH = 2

# Turns a message's two halves into a tile index or NO_TILE, given the cluster's size.
Decoder = Callable[[Sequence[Int64], int], Int32]


@dataclass(frozen=True)
class Mailbox:
    """A ring of messages that every CTA of a cluster has a copy of."""

    ring: sync.Ring  # Every CTA's full barriers are used, but only the first CTA's empty ones.
    messages: cute.Pointer
    demand: cute.Pointer
    cluster_size: Constexpr[int]
    on_demand: Constexpr[bool]
    async_proxy: Constexpr[bool]  # Whether messages are written through it.
    mixed: Constexpr[bool] = False  # Whether clusters may also be a multiple of `cluster_size`.

    @classmethod
    def allocate(
        cls,
        smem: SmemAllocator,
        cluster_size: int,
        on_demand: bool,
        *,
        async_proxy: bool,
        mixed: bool = False,
        depth: int = DEPTH,
    ) -> "Mailbox":
        messages = smem.allocate_array(Int64, 2 * depth, byte_alignment=MESSAGE_BYTES)
        demand = smem.allocate_array(Int64, 1, byte_alignment=8)
        ring = sync.Ring.allocate(smem, depth, name="tiles")
        return cls(ring, messages, demand, cluster_size, on_demand, async_proxy, mixed)

    def init(self, reader_warps: Int32 | int) -> None:
        # The serving warp reads each message too, to learn when to stop.
        self.ring.init(producers=1, consumers=reader_warps + 1)
        if self.on_demand:
            sync.mbarrier_init(self.demand, 1)

    def message(self, slot: sync.Slot) -> cute.Pointer:
        return self.messages + 2 * slot.stage

    def reader(self, first: Int32 | int, decode: Decoder) -> "Reader":
        return Reader(self, self.ring.consumer(), Registers.holding(first), decode)

    def sender(self) -> "Sender":
        return Sender(self, self.ring.producer(), Registers.holding(0))


@dataclass(frozen=True)
class Sender:
    """The scheduler warp's end of a mailbox."""

    mailbox: Mailbox
    cursor: sync.Cursor
    demand_parity: Registers

    def wait_for_demand(self) -> None:
        """Claim no tile before it is needed: a hoarded tile is one that an idle cluster lacks."""
        if self.mailbox.on_demand:
            (parity,) = self.demand_parity.get()
            sync.mbarrier_wait(self.mailbox.demand, parity, order="relaxed", name="demand")
            self.demand_parity.set(parity ^ 1)

    @contextmanager
    def next(self) -> Iterator[sync.Slot]:
        """Wait for a slot that every warp of the cluster has finished reading."""
        with self.cursor.next() as slot:
            sync.fence_acquire_shared()  # Their reads come before the overwrite.
            if self.mailbox.async_proxy:
                sync.fence_proxy_async_acquire()
            yield slot

    def expect_in_every_cta(self, slot: sync.Slot) -> None:
        size = sync.cluster_size() if self.mailbox.mixed else self.mailbox.cluster_size
        everyone = (1 << size) - 1
        sync.mbarrier_arrive_mask(slot.full, everyone, expect_tx=MESSAGE_BYTES)

    def drain(self) -> None:
        self.cursor.drain()


@dataclass(frozen=True)
class Reader:
    """The `Tiles` of a dynamic scheduler."""

    mailbox: Mailbox
    cursor: sync.Cursor
    index: Registers
    decode: Constexpr[Decoder]

    def valid(self) -> Boolean:
        return self.current() != NO_TILE

    def current(self) -> Int32:
        return self.index.get()[0]

    def advance(self) -> None:
        with self.cursor.next() as slot:
            sync.fence_acquire_shared()  # The relaxed wait alone would not order the load.
            load = "ld.shared.v2.b64 {$0, $1}, [$2];"
            halves = ptx(load, self.mailbox.message(slot), returns=[Int64, Int64])
            self.index.set(self.decode(halves, self.mailbox.cluster_size))
            # One lane frees the slot, once all have read it and their reads are ordered before
            # the next message.
            sync.sync_warp()
            if self.mailbox.async_proxy:
                sync.fence_proxy_async_release()
            else:
                sync.fence_release_shared()
            sync.mbarrier_arrive(slot.empty, order="relaxed", rank=0, when=sync.elect_one())

    def ask_for_next(self) -> None:
        # No empty barrier is needed: this warp cannot ask again before it has had its answer.
        if self.mailbox.on_demand:
            asks = sync.elect_one() & (sync.block_rank_in_cluster() == 0)
            sync.mbarrier_arrive(self.mailbox.demand, order="relaxed", when=asks)
