"""The numbers of a launch that follow from its shapes and its choice of kernel."""

import functools
import itertools
from collections.abc import Iterator

import torch

from bwkernels.gemm.choose import gpcs, tapering
from bwkernels.gemm.choose.heuristics import Choice
from bwkernels.gemm.choose.order import has_waves
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.spec.arguments import Sizes, Strides
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import ceil_div
from bwkernels.runtime.device import Device

_MAX_CTAS = 2**31 - 2**13
_LONGEST_K_IN_STEP = 4096


def launch_sizes(problem: Problem, choice: Choice, device: Device) -> Sizes:
    """`problem` is the one that the MMA sees, so it is swapped already if the kernel swaps."""
    spec, config, parts = choice
    if parts.tiles * spec.cluster_size > _MAX_CTAS:
        raise ValueError(
            f"a and b give {parts.tiles * spec.cluster_size} tiles of {spec.tile}, "
            f"but a launch holds at most {_MAX_CTAS}"
        )
    if (
        spec.signature.cuts_result
        and parts.tiles * spec.ragged_extent
        > _MAX_CTAS * spec.along_ragged(parts.tiles_n, parts.tiles_m)
    ):
        raise ValueError(f"offs has too many groups, or too long ones, for tiles of {spec.tile}")
    stream_blocks = (parts.tiles - parts.whole_tiles) * parts.k_blocks
    dealing = gpcs.dealing(spec.cluster_size, device)
    # TMA may overwrite an input that it has loaded itself, since the warp saw that load complete.
    # After the lanes' own loads it would need a costly fence, so then the lanes store too.
    streamed = {each.name for each in spec.streamed_inputs}
    can_store = problem.tma_store and spec.stores_whole_chunks
    first_rows, first_columns = first_lines(choice, problem.batches[-1])
    keeps_band, passes_once = _keeps_band(choice, problem), _weight_passes_once(choice, problem)
    return Sizes(
        problem.m,
        problem.n,
        problem.k,
        inner_batches=problem.batches[-1],
        outer_batches=problem.batches[-2],
        tma_store=can_store and streamed.issuperset(problem.in_place),
        width=parts.width,
        **_sizes_by_width(spec, parts.width, parts.tiles <= parts.clusters),
        clusters=parts.tiles if spec.steals_launches else parts.clusters,
        ordered_clusters=min(parts.clusters, parts.whole_tiles) if config.gpc_order else 0,
        loose_clusters=dealing.loose,
        small_gpc_clusters=dealing.small_gpc,
        swizzle=min(config.swizzle or 1, parts.tiles),
        along_m=config.raster == "m",
        prefetch=min(config.prefetch or 0, parts.k_blocks),
        first_rows=first_rows,
        first_columns=first_columns,
        a_streams=(parts.tiles_n <= 2 and problem.m >= 4 * problem.n)
        or (passes_once and spec.swap_ab),
        b_streams=(parts.tiles_m <= 2 and problem.n >= 4 * problem.m)
        or (passes_once and not spec.swap_ab),
        k_blocks=parts.k_blocks,
        units=parts.whole_tiles + (2 * parts.clusters if stream_blocks else 0),
        whole_tiles=parts.whole_tiles,
        stream_blocks=stream_blocks,
        stream_share=parts.share,
        **problem.groups._asdict(),
        taper=config.taper or 0,
        wide_tiles=_wide_tiles(choice, problem.n),
        a_stays=keeps_band and config.raster == "n",
        b_stays=keeps_band and config.raster == "m",
        serpentine_wave=parts.clusters if config.serpentine else 0,
    )


def _weight_passes_once(choice: Choice, problem: Problem) -> bool:
    """Whether a single band takes all rows of the caller's a, so that no later wave rereads its b.

    L2 may then drop those lines first, and keep the result for the next kernel. But the clusters
    that share a line must want it at about the same time, which ping-pong's drawn tiles do not.
    """
    spec, config, parts = choice
    along, breadth = ("m", parts.tiles_n) if spec.swap_ab else ("n", parts.tiles_m)
    is_one_band = config.raster == along and (config.swizzle or 1) >= breadth
    is_in_step = problem.k <= _LONGEST_K_IN_STEP and not (spec.pingpong and spec.dynamic)
    return is_one_band and is_in_step and has_waves(spec, parts, problem.batch_count)


def _keeps_band(choice: Choice, problem: Problem) -> bool:
    """Whether the operand that each wave of a band reads again needs a hint to stay in L2.

    A wave's epilogues push it out if they read two matrices, or one of float32. Memory then sets
    the pace. Experts were timed to gain nothing.
    """
    spec, _, parts = choice
    streamed_bytes = sum(each.dtype.itemsize for each in spec.streamed_inputs)
    return streamed_bytes >= torch.float32.itemsize and has_waves(spec, parts, problem.batch_count)


def _wide_tiles(choice: Choice, n: int) -> int:
    spec, config, parts = choice
    if not config.taper:
        return 0
    along_n = spec.cluster[1]
    return along_n * tapering.wide_columns(n, parts.tiles_n, parts.width, along_n, config.taper)


@functools.lru_cache(maxsize=1024)  # They take a tenth of the time of preparing a call.
def _sizes_by_width(spec: KernelSpec, width: int, is_one_wave: bool) -> dict[str, int]:
    return spec.allotment(width)._asdict() | {"lead": spec.lead(width, is_one_wave=is_one_wave)}


def first_lines(choice: Choice, batches: int) -> tuple[int, int]:
    """The rows and the columns of tiles that the first wave touches, as `Swizzle` lays it out."""
    _, config, parts = choice
    rows, columns, along_m = parts.tiles_m, parts.tiles_n, config.raster == "m"
    if (whole_batches := min(parts.clusters // (rows * columns), batches)) > 0:
        return whole_batches * rows, whole_batches * columns
    length, breadth = (rows, columns) if along_m else (columns, rows)
    band = min(config.swizzle or 1, breadth)
    along = min(ceil_div(parts.clusters, band), length)
    across = min(band * ceil_div(parts.clusters, band * length), breadth)
    return (along, across) if along_m else (across, along)


def launch_strides(problem: Problem, name: str) -> Strides:
    view = problem.views[name]
    return Strides(view.m, view.n, view.k, inner=view.batches[-1], outer=view.batches[-2])


def gated_words(problem: Problem, names: tuple[str, ...]) -> list[int]:
    """The words that only a gated launch has."""
    if not problem.gated_columns:
        return []
    return [problem.gated_columns, *(problem.views[name].offset for name in names)]


def batch_offsets(problem: Problem, names: tuple[str, ...]) -> Iterator[list[int]]:
    """Each tensor's offset in bytes, for each index into the batches that a launch leaves out."""
    views = [problem.views[name] for name in names]
    for index in itertools.product(*map(range, problem.batches[:-2])):
        yield [
            view.bits * sum(i * stride for i, stride in zip(index, view.batches, strict=False)) // 8
            for view in views
        ]
