"""Work stealing from a counter in global memory (Hopper and later)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx, select
from bwkernels.schedulers.mailbox import DEPTH, NO_TILE, Mailbox, Reader, Sender
from bwkernels.schedulers.protocol import cluster_count


@dataclass(frozen=True)
class AtomicScheduler:
    """Launch as many clusters as fit on the GPU at once. Each draws its tiles from a counter.

    It draws its first tile too, so a cluster that has to wait for SMs holds no work up.
    `counter` is the global address of an int32 that is zero at the launch. The kernel leaves it
    zero, so launches on one stream can share it.
    """

    knows_first_tile: ClassVar[bool] = False

    mailbox: Mailbox
    counter: Int64
    tile_count: Int32

    @classmethod
    def allocate(
        cls,
        smem: SmemAllocator,
        counter: Int64,
        tile_count: Int32,
        cluster_size: int = 1,
        *,
        on_demand: bool = False,
        depth: int = DEPTH,
    ) -> "AtomicScheduler":
        mailbox = Mailbox.allocate(smem, cluster_size, on_demand, async_proxy=False, depth=depth)
        return cls(mailbox, Int64(counter), Int32(tile_count))

    def init(self, reader_warps: Int32 | int) -> None:
        self.mailbox.init(reader_warps)

    def tiles(self) -> Reader:
        tiles = self.mailbox.reader(NO_TILE, _decode)
        tiles.advance()
        return tiles

    @jit
    def serve(self) -> None:
        sender = self.mailbox.sender()
        self._send(sender, self._draw())
        tiles = self.tiles()
        while tiles.valid():
            sender.wait_for_demand()
            self._send(sender, self._draw())
            tiles.advance()
        sender.drain()

    def _draw(self) -> Int32:
        # Every cluster draws one blank at the end, so the launch's last draw wraps back to zero.
        last = self.tile_count + cluster_count(self.mailbox.cluster_size) - 1
        increment = "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;"
        first_lane = cute.arch.lane_idx() == 0
        (drawn,) = ptx(increment, self.counter, last, updates=[Int32(0)], when=first_lane)
        drawn = Int32(cute.arch.shuffle_sync(drawn, 0))
        return select(drawn < self.tile_count, drawn, NO_TILE)

    def _send(self, sender: Sender, tile: Int32) -> None:
        lane, size = Int32(cute.arch.lane_idx()), self.mailbox.cluster_size
        with sender.next() as slot:
            message = self.mailbox.message(slot)
            if size == 1:  # st.async needs a cluster of several CTAs.
                ptx("st.shared.v4.b32 [$0], {$1, $1, $1, $1};", message, tile, when=lane == 0)
                sync.mbarrier_arrive(slot.full, when=lane == 0)
                return
            sender.expect_in_every_cta(slot)
            rank = divide(lane, size)[1]
            ptx(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                " [$0], {$2, $2, $2, $2}, [$1];",
                sync.map_to_rank(message, rank),
                sync.map_to_rank(slot.full, rank),
                tile,
                when=lane < size,
            )


def _decode(halves: Sequence[Int64], cluster_size: int) -> Int32:
    return Int32(halves[0])
