"""The time of each row of a table on a problem.

The main loop goes at the pace of the slowest of four limits: one SM working through its waves of
tiles, a GPC's link to L2, the power limit, and device memory. The launch and the last store come
on top. Every line here runs for each new shape, at about a microsecond for each operation on a
column, so whatever does not depend on the problem belongs in `Costs` or in `Ends`, and results are
written in place: the third argument of a NumPy function is its output.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose.cost.figures import Figures
from bwkernels.gemm.choose.cost.kernel import Costs
from bwkernels.gemm.choose.gpcs import Room
from bwkernels.gemm.choose.order import Order
from bwkernels.gemm.choose.partition import Partition
from bwkernels.gemm.choose.table import ONE, Column, Extents, Table
from bwkernels.runtime.device import Device

# The share of a group's weight that comes from memory twice, for each line of tiles after the
# first, and at most. They were fitted on the products of four models' experts, in three formats.
_REREAD_PER_LINE, _MOST_REREAD = 0.75, 0.375
_LEAST_DRIFTING_K = 4096  # Tiles that are drawn start together, so only long ones drift apart.


class Launch(enum.IntEnum):
    """The ways to launch a kernel. They differ only in run-time values, and give the same bits."""

    FOR_L2 = 0  # The usual order of tiles, and an early start wherever that is possible.
    FOR_GPCS = 1  # `gpc_order`, and never an early start.
    FOR_GPCS_OR_EARLY = 2  # `gpc_order`, unless in a graph the kernel before is one of ours.


class Load(NamedTuple):
    """What a problem asks of each kernel. None of it depends on the model's constants."""

    blocks: Column  # The K blocks of the busiest SM,
    changes: Column  # and how often it goes on to another tile.
    mean_blocks: Column  # The K blocks of the average SM of the GPU,
    gpc_blocks: Column  # and of the average SM of its fullest GPC.
    busy: Column  # The share of the SMs that have a CTA.
    leaves_room: Column  # Whether the whole of a like kernel could start beside this one.
    streams: Any  # Whether stream-K shares out any tiles, or None if no kernel has it.
    reads: Any  # The microseconds that the operands take at full bandwidth,
    writes: Any  # and that the result takes.


class Block(NamedTuple):
    """The times of one K block. They depend on a problem only if it is smaller than a tile."""

    one_sm: Column
    power: Column
    repeats: Column  # On the link to L2, even if other SMs ask for the same lines.
    # In each `Order`, for A and for B, the further time on that link if none does.
    distinct: tuple[tuple[Column, ...], ...]


class Ends(NamedTuple):
    """The time outside the main loop, for a given share of calls that follow one of our kernels."""

    of_launch: Column  # For each `Launch`.
    relief: Any  # What an early start takes off that where it `leaves_room`.
    spaced: Any  # The share of the calls that cannot start early.


def block_of(figures: Figures, costs: Costs, real_rows: Column) -> Block:
    loads = costs.loads * real_rows
    feed, power, repeats = loads[:3].sum(axis=1)
    one_sm = _root(costs.block_limits + _raise(feed, figures.sm_blend), figures.sm_blend)
    # L2's order shares loads only by chance. A view would keep all of `loads` alive.
    distinct = tuple(loads[3] * figures.chance), tuple(loads[3].copy())
    return Block(one_sm, costs.power + power, repeats, distinct)


def ends_of(figures: Figures, costs: Costs, chained: Any) -> Ends:
    """`chained` is the share of calls that directly follow another of our kernels."""
    spaced = 1 - chained
    once = costs.once + spaced * figures.start + chained * (figures.chained_start + figures.crowded)
    of_launch = once + spaced * figures.dependent, once + chained * figures.late_start, once
    return Ends(np.array(of_launch), np.array(chained * figures.crowded), np.array(spaced))


def microseconds(
    figures: Figures, costs: Costs, load: Load, order: Order, block: Block, ends: Ends
) -> Column:
    """Each row's time for each `Launch`, or only for the first if `order` rules the others out."""
    shares = order[:1] if order.for_gpcs is None else order
    times = np.empty((2 * len(shares) - 1, len(load.blocks)))
    loops = _main_loop(figures, costs, load, shares, block, out=times[: len(shares)])
    if load.streams is not None:
        loops += costs.stream * load.streams
    usual, relief = times[Launch.FOR_L2], load.leaves_room * ends.relief
    if order.for_gpcs is not None:
        # A launch that starts early finds SMs wherever they fall free, and so loses that order.
        either = np.subtract(times[Launch.FOR_GPCS], usual, times[Launch.FOR_GPCS_OR_EARLY])
        either *= ends.spaced
        either += usual
        either -= relief
    usual -= relief
    times += ends.of_launch[: len(times)]
    return times


def _main_loop(
    figures: Figures, costs: Costs, load: Load, shares: Sequence[Any], block: Block, out: Column
) -> Column:
    """Its time in each order, given the `shares` of the loads that are distinct in that order."""
    limits = np.empty((3 + len(shares), len(load.blocks)))
    one_sm, power, memory = limits[0], limits[1], limits[2]
    np.multiply(load.blocks, block.one_sm, one_sm)
    one_sm += load.changes * costs.tile
    np.multiply(load.mean_blocks, block.power, power)
    np.multiply(load.reads, costs.memory - costs.busy * load.busy, memory)
    memory += figures.writes * load.writes
    for place, (of_a, of_b) in enumerate(shares):
        for_a, for_b = block.distinct[place]
        link = np.multiply(for_a, of_a, limits[3 + place])
        link += for_b * of_b
        link += block.repeats
        link *= load.gpc_blocks
    _raise(limits, figures.blend)
    common = one_sm + power + memory
    for place in range(len(shares)):
        np.add(common, limits[3 + place], out[place])
    return _root(out, figures.blend)


def _raise(x: Column, order: float) -> Column:
    """It overwrites `x`. A power takes as long as ten squares, hence the shipped orders."""
    while order % 2 == 0:
        x, order = np.square(x, x), order // 2
    return x if order == 1 else np.power(x, order, x)


def _root(x: Column, order: float) -> Column:
    """It overwrites `x`."""
    while order % 2 == 0:
        x, order = np.sqrt(x, x), order // 2
    return x if order == 1 else np.power(x, 1 / order, x)


def load_of(
    table: Table, problem: Extents, parts: Partition, device: Device, room: Room, run: Column
) -> Load:
    """`run` is the number of clusters in the fullest GPC."""
    waves = np.ceil(parts.whole_tiles / room.resident)
    blocks, changes, streams = waves * parts.k_blocks, waves - ONE, None
    if table.has_stream_k:
        streams = parts.whole_tiles < parts.tiles
        blocks, changes = blocks + streams * parts.share, changes + streams
    tiles_per_sm = parts.tiles * room.gpu_share
    per_byte = problem.batch_count / device.bandwidth * 1e6
    read_bytes = _read_bytes(table, problem, parts, device)
    if table.has_groups_of_rows:
        read_bytes = read_bytes + _weight_bytes_read_again(table, problem, parts)
    return Load(
        blocks,
        changes,
        parts.k_blocks * tiles_per_sm,
        blocks * run * room.gpc_share,
        np.minimum(tiles_per_sm, room.most_busy),
        parts.clusters <= room.half,
        streams,
        per_byte * read_bytes,
        per_byte * problem.m * problem.n * table.result_element_bytes,
    )


def kept_bytes(device: Device) -> float:
    """The size of an operand that stays in L2 while the other one and the result pass through."""
    return device.l2_bytes / 4


def _read_bytes(table: Table, problem: Extents, parts: Partition, device: Device) -> Any:
    """Each wave loads its rows of A and of B anew, unless a whole operand stays in L2."""
    a_size, b_size = table.element_bytes
    a, b = problem.m * problem.k * a_size, problem.n * problem.k * b_size
    if min(a, b) <= kept_bytes(device):
        return a + b
    # A wave covers a square of the result, and finds about half of its rows left in L2.
    span = np.sqrt(parts.clusters * table.cluster_area)
    return (a * np.maximum(problem.n / 2, span) + b * np.maximum(problem.m / 2, span)) / span


def _weight_bytes_read_again(table: Table, problem: Extents, parts: Partition) -> Column:
    """A group's last line of tiles has fewer rows, and so runs too far ahead for L2 to share."""
    lines = np.where(table.swap_ab, parts.tiles_n, parts.tiles_m)
    share = np.minimum(_REREAD_PER_LINE * (lines - ONE), _MOST_REREAD)
    if problem.k < _LEAST_DRIFTING_K:
        share *= ~table.dynamic
    return share * (problem.n * problem.k * table.element_bytes[1])
