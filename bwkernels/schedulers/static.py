"""Tiles dealt in turn: cluster i takes tiles i, i + clusters, and so on."""

from dataclasses import dataclass
from typing import ClassVar

from cutlass import Boolean, Constexpr, Int32

from bwkernels.dsl import Registers
from bwkernels.schedulers.protocol import cluster_count, cluster_index


@dataclass(frozen=True)
class StaticScheduler:
    """Launch as many clusters as fit on the GPU at once. Each warp works out its own tiles."""

    knows_first_tile: ClassVar[bool] = True

    tile_count: Int32
    cluster_size: Constexpr[int] = 1

    def init(self, reader_warps: Int32 | int) -> None:
        """There is no shared state to set up."""

    def serve(self) -> None:
        """There is nothing to hand over."""

    def tiles(self) -> "StaticTiles":
        return StaticTiles(self, Registers.holding(cluster_index(self.cluster_size)))


@dataclass(frozen=True)
class StaticTiles:
    """The `Tiles` of a static scheduler."""

    scheduler: StaticScheduler
    index: Registers

    def valid(self) -> Boolean:
        return self.current() < self.scheduler.tile_count

    def current(self) -> Int32:
        return self.index.get()[0]

    def advance(self) -> None:
        self.index.set(self.current() + cluster_count(self.scheduler.cluster_size))

    def has_next(self) -> Boolean:
        """Whether this cluster has a tile after the current one. No other scheduler can tell."""
        scheduler = self.scheduler
        return self.current() + cluster_count(scheduler.cluster_size) < scheduler.tile_count

    def ask_for_next(self) -> None:
        """The next tile is known already."""
