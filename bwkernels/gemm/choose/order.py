"""The two orders in which tiles can be taken, and how many loads each saves a GPC's link to L2.

In both, the swizzle cuts the grid of tiles into bands. The order "for L2" makes the bands so wide
that a whole wave covers a square. The order "for GPCs" (`gpc_order`) makes them narrow, and gives
each GPC a run of neighbouring tiles.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose import gpcs
from bwkernels.gemm.choose.bands import WEIGHTS, WIDEST, bands_for
from bwkernels.gemm.choose.partition import Partition
from bwkernels.gemm.choose.table import Column, Extents, Table
from bwkernels.runtime.device import Device


class Order(NamedTuple):
    """In each order, the share of a GPC's loads of A, and of B, that are distinct."""

    for_l2: Column
    for_gpcs: Any  # It is None if that order was ruled out.


class Swizzle(NamedTuple):
    raster: str
    width: int


class Sharing:
    """Works out the `Order` of each problem, for the rows of one table on one GPU."""

    def __init__(self, table: Table, device: Device, gpc_rows: Column) -> None:
        """Only `gpc_rows` are ever ordered by GPC."""
        self._flatness = table.flatness
        classes = np.array([_weight_class(weight) for weight in table.a_weight.tolist()])
        # The bands of all cluster sizes go into two flat arrays, so that one look-up serves all.
        first_grids, distinct = [np.zeros(1, int)], [np.ones((2, 1))]
        self._first_at, self._distinct_at, self._most, meets_loose = np.zeros((4, len(classes)))
        for size in set(table.cluster_size[gpc_rows].tolist()):
            bands, rows = bands_for(int(size), device), gpc_rows & (table.cluster_size == size)
            self._most[rows] = len(bands.first_grid) - 1
            meets_loose[rows] = gpcs.dealing(int(size), device).loose > 0
            self._first_at[rows] = sum(map(len, first_grids))
            earlier = sum(x.shape[1] for x in distinct)
            self._distinct_at[rows] = earlier + classes[rows] * bands.distinct.shape[2]
            first_grids.append(bands.first_grid)
            distinct.append(bands.distinct.reshape(2, -1))
        self._first_grid = np.concatenate(first_grids).astype(float)
        self._distinct = np.concatenate(distinct, axis=1)
        # A loose SM uses the link of some GPC all the same, and the driver does not say which.
        # So the worst run is joined by a stranger, whose row and column it does not share. The
        # timings show no such cost where K is split.
        self._strangers = meets_loose * (table.traits.split_k == 1)

    def order(self, parts: Partition, run: Column, by_gpc: bool = True) -> Order:
        """`run` is the number of clusters in the fullest GPC."""
        # In L2's order, a GPC has tiles from anywhere in the wave, which share rows only by chance.
        rows = np.sqrt(parts.clusters * self._flatness)
        rows = np.minimum(np.maximum(rows, parts.clusters / parts.tiles_n), parts.tiles_m)
        lines = np.array((rows, parts.clusters / rows))
        for_l2 = lines / (lines + (run - 1.0))
        return Order(for_l2, self._distinct_in_run(parts) / run if by_gpc else None)

    def _distinct_in_run(self, parts: Partition) -> Column:
        first = self._first_grid.take((self._first_at + parts.tiles_m).astype(int), mode="clip")
        grid = np.where(parts.tiles <= self._most, first + parts.tiles_n, 0.0)
        return self._distinct.take((self._distinct_at + grid).astype(int), axis=1) + self._strangers


def for_l2(
    table: Table, row: int, problem: Extents, parts: Partition, raster: str | None
) -> Swizzle:
    """Bands that run along the longer side, and are so wide that one wave covers a square."""
    m, n = (problem.n, problem.m) if table.swap_ab[row] else (problem.m, problem.n)
    raster, flatness = raster or ("m" if m >= n else "n"), table.flatness.item(row)
    across = parts.clusters / flatness if raster == "m" else parts.clusters * flatness
    return Swizzle(raster, max(1, round(math.sqrt(across))))


def for_gpcs(
    table: Table, row: int, device: Device, parts: Partition, raster: str | None
) -> Swizzle:
    """The bands in which the GPCs' runs touch the fewest rows and columns."""
    bands = bands_for(int(table.cluster_size[row]), device)
    fits = parts.tiles_m * parts.tiles_n < len(bands.first_grid)
    grid = bands.first_grid[parts.tiles_m] + parts.tiles_n if fits else 0
    cost = bands.cost[_weight_class(table.a_weight.item(row)), grid]
    if raster is not None:
        return Swizzle(raster, int(cost["mn".index(raster)].argmin()) + 1)
    second, narrower = divmod(int(cost.argmin()), WIDEST)
    return Swizzle("mn"[second], narrower + 1)


def _weight_class(a_weight: float) -> int:
    """The index of the nearest of `WEIGHTS`, which are evenly spaced."""
    return min(max(round(a_weight * (len(WEIGHTS) + 1)), 1), len(WEIGHTS)) - 1
