"""A model of how long a kernel takes on a problem. It only has to put kernels in the right order.

The main loop goes at the pace of the slowest of four: one SM working through its waves of tiles,
L2, device memory, and the power limit. Starting, summing splits and the last store come on top.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from bwkernels.gemm.elements import bits
from bwkernels.gemm.layout import TileLayout, ceil_div
from bwkernels.gemm.partition import Partition, partition
from bwkernels.gemm.problem import Problem
from bwkernels.gemm.sm90.spec import Sm90Spec
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.gemm.spec import KernelSpec
from bwkernels.runtime.device import Device


@dataclass(frozen=True)
class Figures:
    """Rates are for one SM and one microsecond. A step is 32 bytes of K for one result element."""

    steps: float
    narrowest: float  # An MMA with a smaller N is no quicker.
    narrowest_widening: float  # The same where A has to be widened first.
    promotion: float  # For each column of fp8 sums that is added while the tensor cores wait.
    feed: float  # Bytes into shared memory.
    outside: float  # What a byte beyond the tensor's edge costs TMA, in real ones.
    l2: float  # Bytes out of L2, when every SM asks.
    latency: float  # Of a load, which the stages have to cover.
    block: float  # The barriers of one K block.
    tile: float  # Going from one tile to the next.
    exposed: float  # Bytes of a result that is stored while the tensor cores wait,
    deferred: float  # and of one that only has to be rounded meanwhile.
    sustained: float  # Steps at the power limit,
    feed_power: float  # and what a byte from L2 costs of that power, in steps.
    cluster: float  # Starting as a cluster.
    crowded: float  # Leaving the next kernel too few SMs to start on early.
    rereads: float  # What each doubling of the SMs that ask for a line adds to its first load.
    few_sms: float  # How much longer memory takes for each share of the SMs that is idle.
    last_store: float  # Bytes.
    split: float
    split_rate: float  # Bytes of partial sums between SMs.
    stream: float
    stream_rate: float  # Bytes of partial sums through L2.
    blend: float  # The limits combine as a norm of this order, since near ties cost extra.


# Fitted, to lose the least time by a wrong pick, to H100 SXM timings of some 100 kernels on 170
# shapes, those of the built-in suite among them. They are not measurements of the parts they name.
HOPPER = Figures(
    steps=208e3,
    narrowest=44.3,
    narrowest_widening=80,
    promotion=0.0007,
    feed=229e3,
    outside=4,
    l2=114e3,
    latency=0.292,
    block=0.00403,
    tile=0.399,
    exposed=23.9e3,
    deferred=43.3e3,
    sustained=423e3,
    feed_power=0.115,
    cluster=0.0793,
    crowded=0.3,
    rereads=0.438,
    few_sms=0.138,
    last_store=112e3,
    split=0.275,
    split_rate=48.9e3,
    stream=2.55,
    stream_rate=10.8e3,
    blend=3.36,
)
# No Blackwell was timed. Its tensor cores do twice the work in a clock. The feed is scaled so that
# the model agrees with the tiles that others have published for a B200; the rest is Hopper's.
BLACKWELL = dataclasses.replace(
    HOPPER,
    steps=2 * HOPPER.steps,
    sustained=2 * HOPPER.sustained,
    feed=1.5 * HOPPER.feed,
    l2=1.3 * HOPPER.l2,
    exposed=2 * HOPPER.exposed,
)


class _Costs(NamedTuple):
    """What depends on the kernel alone, in microseconds. The first four are for one K block."""

    multiply: float
    feed: float
    l2: float
    power: float
    tile: float
    once: float
    stream: float


def microseconds(spec: KernelSpec, problem: Problem, device: Device, sms: int) -> float:
    """`problem` is the MMA's: swapped already, if the kernel swaps."""
    if _spills(spec):
        return math.inf
    figures, costs, parts = _figures(spec), _costs(spec), partition(spec, problem, sms)
    load = parts.tiles * spec.cluster_size * parts.k_blocks / device.sm_count
    share = parts.clusters * spec.cluster_size / device.sm_count
    memory = _memory_bytes(spec, problem, parts, device, figures.rereads) / device.bandwidth * 1e6
    memory *= 1 + figures.few_sms * max(1 - share, 0)
    one_sm = _one_sm(spec, problem, parts, figures, costs)
    time = _blend(figures, one_sm, load * costs.l2, load * costs.power, memory) + costs.once
    return time + figures.crowded * (share > 0.5) + costs.stream * (parts.whole_tiles < parts.tiles)


def _one_sm(
    spec: KernelSpec, problem: Problem, parts: Partition, figures: Figures, costs: _Costs
) -> float:
    waves = ceil_div(parts.whole_tiles, parts.clusters)
    streams = parts.whole_tiles < parts.tiles
    blocks = waves * parts.k_blocks + streams * parts.share
    plain = _blend(figures, costs.multiply, costs.feed)
    time = blocks * (plain + figures.block) + (waves + streams - 1) * costs.tile
    edges = (
        (spec.a, parts.tiles_m, parts.tiles_m * spec.cluster_tile[0] - problem.m),
        (spec.b, parts.tiles_n, parts.tiles_n * spec.cluster_tile[1] - problem.n),
    )
    for layout, tiles, overhang in edges:
        if overhang:
            # Some cluster meets a ragged tile at least once, and the others wait for it.
            missing = layout.bytes * min(overhang / layout.rows, 1) / layout.loaders
            slow = _blend(
                figures, costs.multiply, costs.feed + missing * figures.outside / figures.feed
            )
            time += (slow - plain) * max(min(blocks, parts.k_blocks), blocks / tiles)
    return time


@functools.lru_cache(maxsize=1024)
def _costs(spec: KernelSpec) -> _Costs:
    figures, a, b = _figures(spec), spec.a, spec.b
    rows, columns, depth = spec.cta_rows, spec.tile[1], spec.tile[2] / spec.mma_k
    narrowest = figures.narrowest_widening if spec.signature.converts else figures.narrowest
    multiply = _mma_rows(spec) * _blend(figures, columns, narrowest) * depth / figures.steps
    multiply += figures.promotion * _exposed_promotions(spec)
    fetched = _requested(a) / a.loaders + _requested(b) / b.loaders
    result, sums = rows * columns * spec.signature.out_dtype.itemsize, rows * columns * 4
    split = 0.0
    if spec.split_k > 1:
        split = figures.split + sums * (1 - 1 / spec.split_k) / figures.split_rate
    start = figures.cluster * math.log2(spec.cluster_size)
    return _Costs(
        multiply=_blend(figures, multiply, figures.latency / (spec.stages - 1)),
        feed=(_requested(a) + _requested(b)) / figures.feed,
        l2=fetched / figures.l2,
        power=(rows * columns * depth + figures.feed_power * fetched) / figures.sustained,
        tile=figures.tile + split + _store_wait(spec, figures) * result,
        once=start + split + result / spec.split_k / figures.last_store,
        stream=figures.stream + sums / figures.stream_rate,
    )


def _spills(spec: KernelSpec) -> bool:
    """A piece of `c` does not fit in a thread's registers beside Hopper's widest accumulators."""
    fusion = spec.signature.fusion
    loads_c = fusion is not None and fusion.c_dtype is not None
    return loads_c and isinstance(spec, Sm90Spec) and spec.accumulators > 176


def _figures(spec: KernelSpec) -> Figures:
    return HOPPER if spec.arch == "sm_90a" else BLACKWELL


def _mma_rows(spec: KernelSpec) -> int:
    """One CTA's 64-row MMA leaves half of Blackwell's tensor core idle."""
    fills = spec.arch == "sm_90a" or spec.pair or spec.weight_stationary
    return spec.cta_rows if fills else max(spec.cta_rows, 128)


def _exposed_promotions(spec: KernelSpec) -> int:
    """Columns in each K block. Two warpgroups hide each other's, but not at one run to a stage."""
    if not (isinstance(spec, Sm90Spec) and spec.promotes):
        return 0
    hidden = spec.groups_per_tile == 3 or (spec.groups_per_tile == 2 and len(spec.runs) > 1)
    return 0 if hidden else len(spec.runs) * spec.run_columns


def _requested(layout: TileLayout) -> float:
    """A stage's bytes, counting extra for lines shorter than L2's, which waste requests."""
    return layout.bytes * math.sqrt(128 / layout.swizzle)


def _store_wait(spec: KernelSpec, figures: Figures) -> float:
    """How long the tensor cores stand still for each byte of a finished tile."""
    if spec.pingpong or (isinstance(spec, Sm100Spec) and spec.accumulators > 1):
        return 0
    fusion = spec.signature.fusion
    activates = fusion is not None and fusion.activation not in (None, "relu")
    rate = (
        figures.deferred if isinstance(spec, Sm90Spec) and spec.defers_stores else figures.exposed
    )
    return 1 / rate + (1 / figures.exposed if activates else 0)


def _memory_bytes(
    spec: KernelSpec, problem: Problem, parts: Partition, device: Device, rereads: float
) -> float:
    """Each wave loads its rows of A and of B, unless a whole operand stays in L2."""
    types, (height, width) = spec.signature, spec.cluster_tile
    a = problem.m * problem.k * bits(types.a_dtype) / 8
    b = problem.n * problem.k * bits(types.b_dtype) / 8
    waiting = rereads * (a * math.log2(parts.tiles_n) + b * math.log2(parts.tiles_m))
    if min(a, b) > device.l2_bytes / 4:
        side = math.sqrt(parts.clusters * height * width)
        a, b = a * max(1, problem.n / side / 2), b * max(1, problem.m / side / 2)
    result = problem.m * problem.n * types.out_dtype.itemsize
    return problem.batch_count * (a + b + waiting + result)


def _blend(figures: Figures, *limits: float) -> float:
    return sum(limit**figures.blend for limit in limits) ** (1 / figures.blend)
