"""How a problem falls into tiles, waves and stream-K shares for one kernel. Plain Python."""

from typing import NamedTuple

from bwkernels.gemm.layout import ceil_div
from bwkernels.gemm.problem import Problem
from bwkernels.gemm.spec import KernelSpec

# A cluster lives within one GPC. These sizes reproduce cudaOccupancyMaxActiveClusters on an H100
# SXM for clusters of 3 to 8; other GPUs are taken to lose the same fraction of their SMs.
_H100_GPCS, _H100_SMS = (18, 18, 16, 16, 16, 16, 16, 8), 132
_SHORTEST_SHARE = 4  # K blocks. Less is not worth the partial sum that it costs.


class Partition(NamedTuple):
    tiles_m: int  # Tiles here are those of whole clusters.
    tiles_n: int
    tiles: int
    k_blocks: int  # Of one tile in one CTA.
    clusters: int  # That run at once.
    whole_tiles: int  # The rest are shared out by stream-K,
    share: int  # at this many K blocks for each cluster.


def partition(spec: KernelSpec, problem: Problem, sms: int) -> Partition:
    """`problem` is the MMA's: swapped already, if the kernel swaps."""
    height, width = spec.cluster_tile
    tiles_m, tiles_n = ceil_div(problem.m, height), ceil_div(problem.n, width)
    tiles = tiles_m * tiles_n * problem.batch_count
    k_blocks = ceil_div(problem.k, spec.tile[2] * spec.split_k)
    clusters = resident_clusters(spec.cluster_size, sms)
    rest = tiles % clusters
    share = _share(rest, k_blocks, clusters) if spec.stream_k and rest else k_blocks
    if share >= k_blocks or clusters * k_blocks >= 2**31:
        return Partition(tiles_m, tiles_n, tiles, k_blocks, min(clusters, tiles), tiles, k_blocks)
    if tiles == rest:
        clusters = ceil_div(rest * k_blocks, share)
    return Partition(tiles_m, tiles_n, tiles, k_blocks, clusters, tiles - rest, share)


def resident_clusters(size: int, sms: int) -> int:
    if size <= 2:
        return max(1, sms // size)
    return max(1, sum(gpc // size for gpc in _H100_GPCS) * sms // _H100_SMS)


def _share(tiles: int, k_blocks: int, clusters: int) -> int:
    even = max(_SHORTEST_SHARE, ceil_div(tiles * k_blocks, clusters))
    # Shares that divide a tile keep the clusters in step along K, and so share their loads in L2.
    parts = clusters // tiles
    return max(even, ceil_div(k_blocks, parts)) if parts > 1 else even
