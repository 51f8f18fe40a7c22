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
from bwkernels.gemm.choose.table import ONE, Column, Extents, Table
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.runtime.device import Device

_SHARE_OF_L2 = 0.6  # What it holds of lines that all SMs read. Its two halves each keep a copy.


class Order(NamedTuple):
    """In each order, the share of a GPC's loads of A, and of B, that are distinct."""

    for_l2: tuple[Column, Column]
    for_gpcs: Any  # It is infinite for a row that cannot take that order, and None if none can.


class Swizzle(NamedTuple):
    raster: str
    width: int


class Sharing:
    """Works out the `Order` of each problem, for the rows of one table on one GPU."""

    def __init__(self, table: Table, device: Device, most_tiles: Column) -> None:
        """A row is ordered by GPC for up to `most_tiles`: none, one wave at most, or any number."""
        self._flatness, gpc_rows = table.flatness, most_tiles > 0
        classes = np.array([_weight_class(weight) for weight in table.a_weight.tolist()])
        # All bands go into flat arrays, so that one look-up serves every row.
        first_grids, distinct = [np.zeros(1)], [np.full((2, 1), np.inf)]
        self._first_at, self._most = np.zeros((2, len(classes)))
        kinds = np.array([table.cluster_size, classes, table.traits.split_k == 1], int).T
        for size, weight, is_unsplit in set(map(tuple, kinds[gpc_rows].tolist())):
            rows = gpc_rows & (kinds == (size, weight, is_unsplit)).all(axis=1)
            bands, earlier = bands_for(size, device), sum(x.shape[1] for x in distinct)
            self._first_at[rows] = sum(map(len, first_grids))
            self._most[rows] = np.minimum(most_tiles[rows], len(bands.first_grid) - 1)
            first_grids.append(bands.first_grid + earlier)
            # A loose SM uses the link of some GPC all the same, and the driver does not say which.
            # So the worst run is joined by a stranger, whose row and column it does not share. The
            # timings show no such cost where K is split.
            has_stranger = is_unsplit and gpcs.dealing(size, device).loose > 0
            distinct.append(bands.distinct[:, weight] + has_stranger)
            if np.isfinite(most_tiles[rows]).all():
                distinct[-1][:, 0] = np.inf  # This grid stands for all that have more tiles.
        self._first_grid = np.concatenate(first_grids)
        self._distinct_a, self._distinct_b = np.concatenate(distinct, axis=1)

    def order(self, parts: Partition, run: Column, by_gpc: bool = True) -> Order:
        """`run` is the number of clusters in the fullest GPC."""
        # In L2's order, a GPC has tiles from anywhere in the wave, which share rows only by chance.
        clusters, others = parts.clusters, run - ONE
        rows = np.sqrt(clusters * self._flatness)
        rows = np.minimum(np.maximum(rows, clusters / parts.tiles_n), parts.tiles_m)
        for_l2 = rows / (rows + others), clusters / (clusters + others * rows)
        return Order(for_l2, self._shares_by_gpc(parts, run) if by_gpc else None)

    def _shares_by_gpc(self, parts: Partition, run: Column) -> tuple[Column, Column]:
        fits = (parts.tiles <= self._most).astype(float)
        first = self._first_grid[(self._first_at + parts.tiles_m * fits).astype(int)]
        grid = (first + parts.tiles_n * fits).astype(int)
        return self._distinct_a[grid] / run, self._distinct_b[grid] / run


def for_l2(
    table: Table,
    row: int,
    problem: Extents,
    parts: Partition,
    raster: str | None,
    kept_bytes: float = 0,
) -> Swizzle:
    """Bands along the longer side, so wide that one wave covers about a square.

    If the operand across them has no more than `kept_bytes`, one band takes all of it.
    """
    m, n = (problem.n, problem.m) if table.swap_ab[row] else (problem.m, problem.n)
    raster, flatness = raster or ("m" if m >= n else "n"), table.flatness.item(row)
    across = parts.clusters / flatness if raster == "m" else parts.clusters * flatness
    width = max(1, round(math.sqrt(across)))
    if parts.tiles > parts.clusters:
        # Each band reads all of one operand anew, which a narrow last one is not worth.
        breadth = parts.tiles_n if raster == "m" else parts.tiles_m
        side = int((raster == "m") != table.swap_ab[row])  # 0 for the caller's a, and 1 for b.
        is_kept = problem[side] * problem.k * table.element_bytes[side] <= kept_bytes
        width = breadth if is_kept else math.ceil(breadth / max(1, round(breadth / width)))
    return Swizzle(raster, width)


def has_waves(spec: KernelSpec, parts: Partition, batch_count: int) -> bool:
    """Whether a launch is one dense product of several waves, which may share operands in L2."""
    return parts.tiles > parts.clusters and batch_count == 1 and not spec.signature.ragged


def outgrows_l2(spec: KernelSpec, parts: Partition, swizzle: Swizzle, device: Device) -> bool:
    """Whether a wave pushes the start of its band out of L2 before the next wave reads it again.

    The next one then does better to take K backwards. Otherwise that would lose a little.
    """
    lines = swizzle.width, math.ceil(parts.clusters / swizzle.width)
    columns, rows = lines if swizzle.raster == "m" else lines[::-1]
    block = (
        rows * spec.cluster[0] * spec.a.bytes
        + columns * spec.cluster[1] * spec.b.bytes * spec.group
    )
    types, (height, width) = spec.signature, spec.halved_place(*spec.cluster_tile(parts.width))
    element = types.outputs * types.out_dtype.itemsize
    element += sum(each.dtype.itemsize for each in spec.streamed_inputs)
    passing = block * parts.k_blocks + parts.clusters * height * width * element
    return passing > _SHARE_OF_L2 * device.l2_bytes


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
