"""Work stealing by cluster launch control (Blackwell)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx, select
from bwkernels.schedulers.mailbox import DEPTH, NO_TILE, Mailbox, Reader
from bwkernels.schedulers.protocol import cluster_index


@dataclass(frozen=True)
class ClcScheduler:
    """Launch one cluster for each tile. Running clusters cancel waiting ones and take their tiles.

    A request can fail while tiles are left, on a shared GPU for one. That loses nothing: a cluster
    that nobody cancelled is launched and does its own tile.

    With `mixed`, the launch has a preferred cluster shape and a smaller fallback, whose size is
    `cluster_size`. An index then counts groups of that size, and each group of a larger cluster
    gets its own. A cluster cancels only clusters of its own shape, so those stay together.
    """

    knows_first_tile: ClassVar[bool] = True

    mailbox: Mailbox

    @classmethod
    def allocate(
        cls,
        smem: SmemAllocator,
        cluster_size: int = 1,
        *,
        on_demand: bool = False,
        mixed: bool = False,
        depth: int = DEPTH,
    ) -> "ClcScheduler":
        options = smem, cluster_size, on_demand
        return cls(Mailbox.allocate(*options, async_proxy=True, mixed=mixed, depth=depth))

    def init(self, reader_warps: Int32 | int) -> None:
        self.mailbox.init(reader_warps)

    def tiles(self) -> Reader:
        decode = _decode_mixed if self.mailbox.mixed else _decode
        return self.mailbox.reader(cluster_index(self.mailbox.cluster_size), decode)

    @jit
    def serve(self) -> None:
        tiles, sender = self.tiles(), self.mailbox.sender()
        # Each answer is read before the next request, since asking after a failure is undefined.
        while tiles.valid():
            sender.wait_for_demand()
            with sender.next() as slot:
                sender.expect_in_every_cta(slot)
                ptx(
                    "clusterlaunchcontrol.try_cancel.async.shared::cta"
                    ".mbarrier::complete_tx::bytes.multicast::cluster::all.b128 [$0], [$1];",
                    self.mailbox.message(slot),
                    slot.full,
                    when=sync.elect_one(),
                )
            tiles.advance()
        sender.drain()


def _decode_mixed(halves: Sequence[Int64], cluster_size: int) -> Int32:
    return _decode(halves, cluster_size, sync.block_rank_in_cluster())


def _decode(halves: Sequence[Int64], cluster_size: int, rank: Int32 | int = 0) -> Int32:
    # The CTA index in a failed response is undefined, so it is not even queried.
    cancelled, first_cta = ptx(
        "{\n\t.reg .b128 response;\n\tmov.b128 response, {$2, $3};\n\tmov.b32 $1, 0;\n"
        "\tclusterlaunchcontrol.query_cancel.is_canceled.pred.b128 $0, response;\n"
        "\t@$0 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 $1, response;\n\t}",
        *halves,
        returns=[Boolean, Int32],
    )
    return select(cancelled, divide(first_cta + rank, cluster_size)[0], NO_TILE)
