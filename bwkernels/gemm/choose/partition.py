"""How a problem falls into tiles, waves and stream-K shares, for each row of a table."""

from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose import gpcs, groups
from bwkernels.gemm.choose.table import Column, Extents, Table
from bwkernels.gemm.spec.kernel import KernelSpec

_SHORTEST_SHARE = 4  # K blocks. Less is not worth the partial sum that it costs.


class Partition(NamedTuple):
    """The fields are columns of whole numbers or, in what `row` returns, integers."""

    width: Any  # Of one tile.
    tiles_m: Any  # Tiles from here on are those of whole clusters.
    tiles_n: Any
    tiles: Any
    k_blocks: Any  # Of one tile in one CTA.
    clusters: Any  # That run at once.
    whole_tiles: Any  # The rest are shared out by stream-K,
    share: Any  # at this many K blocks for each cluster.

    def row(self, index: int) -> "Partition":
        return Partition._make([int(column.item(index)) for column in self])


def partition(table: Table, problem: Extents, room: gpcs.Room | int) -> Partition:
    """Cut the problem up for each row. In place of `room`, a count of an H100's SMs will do."""
    if isinstance(room, int):
        clusters = gpcs.resident_clusters(room)[table.cluster_size.astype(int)]
    else:
        clusters = room.resident
    sides = table.spans(problem)
    counts = np.ceil(sides)
    if problem.groups:
        counts = np.where(table.is_ragged, np.maximum(sides + table.padding, 1), counts)
    tiles_m, tiles_n = counts[0], counts[1]  # Unpacking an array would take a microsecond.
    tiles = tiles_m * tiles_n
    if problem.batch_count > 1 or problem.groups:
        tiles = np.ceil(tiles * problem.batch_count)
    k_blocks = table.k_blocks(problem.k)
    busy, whole_tiles, share = tiles, tiles, k_blocks
    if table.has_stream_k:
        rest = tiles % clusters
        share = _share(np.maximum(rest, 1), k_blocks, clusters)
        streams = table.stream_k & (rest > 0) & (share < k_blocks) & (clusters * k_blocks < 2**31)
        busy = np.where(streams & (tiles == rest), np.ceil(rest * k_blocks / share), tiles)
        whole_tiles, share = tiles - rest * streams, np.where(streams, share, k_blocks)
    clusters = np.minimum(clusters, busy)
    return Partition(table.width, tiles_m, tiles_n, tiles, k_blocks, clusters, whole_tiles, share)


def for_any_offsets(parts: Partition, spec: KernelSpec, problem: Extents, room: int) -> Partition:
    """Turn the partition of the typical groups into one that has enough tiles for any."""
    lines = groups.most_lines(spec, problem.ragged_length, problem.groups)
    tiles = lines * spec.along_ragged(parts.tiles_n, parts.tiles_m)
    return parts._replace(tiles=tiles, whole_tiles=tiles, clusters=min(room, tiles))


def _share(tiles: Column, k_blocks: Column, clusters: Column) -> Column:
    """The K blocks that each cluster takes of the last wave's tiles."""
    even = np.maximum(_SHORTEST_SHARE, np.ceil(tiles * k_blocks / clusters))
    # Shares that divide a tile keep the clusters in step along K, and so share their loads in L2.
    parts = np.floor(clusters / tiles)
    return np.where(parts > 1, np.maximum(even, np.ceil(k_blocks / parts)), even)
