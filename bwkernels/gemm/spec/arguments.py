"""The run-time values of a launch, and their order in memory. Plain Python.

The launcher gets one address, of an array of 8-byte words:

    the numbers, as doubles | Scratch | each tensor's address | each tensor's Strides | Sizes

The tensors are those of `KernelSpec.tensor_names`. All from the strides on is the same for every
call with the same shapes, so a repeated call writes only a few words.

A gated launch has more words at the end: the number of the result's columns, and then for each
tensor the bytes to add to its address, since the up projection may be a part of the gate's tensor.
A launch with a stack has the number of lines in each part there instead.
"""

from typing import Any, NamedTuple


class Scratch(NamedTuple):
    """The addresses of a launch's scratch memory, or 0 where it needs none."""

    counters: Any  # Int32s that are zero between launches.
    partials: Any  # Room for stream-K's partial sums.


class Strides(NamedTuple):
    """A tensor's steps in elements, along the MMA's M, N and K and along two batch dimensions.

    A stride is 0 where the tensor is broadcast, or has no such dimension.
    """

    m: Any
    n: Any
    k: Any
    inner: Any
    outer: Any


class Sizes(NamedTuple):
    """What follows from a call's shapes and its choice of kernel. A, B, M and N are the MMA's."""

    m: int
    n: int
    k: int
    inner_batches: int
    outer_batches: int
    tma_store: int  # Whether TMA can write the result.
    width: int  # Of a tile, once it is trimmed.
    stages: int  # These three are the `Allotment` for that width.
    b_stage_bytes: int
    staging_buffers: int
    clusters: int  # How many to launch.
    ordered_clusters: int  # `GpcOrder` applies to this many, or none,
    loose_clusters: int  # and these are its other two counts.
    small_gpc_clusters: int
    swizzle: int
    along_m: int
    prefetch: int  # K blocks to bring into L2 while the previous kernel still runs.
    first_rows: int  # The rows of tiles, and the columns, that the first wave touches.
    first_columns: int
    lead: int  # The K blocks by which one of Hopper's warpgroups finishes a tile before the next.
    a_streams: int  # Whether A is so large, and read so few times, that L2 should not keep it.
    b_streams: int
    k_blocks: int  # Of one tile in one CTA.
    units: int  # What the scheduler deals: whole tiles, and then stream-K's segments.
    whole_tiles: int
    stream_blocks: int  # K blocks of all the tiles that stream-K shares out,
    stream_share: int  # and of one cluster's share.
    offset_bytes: int  # These three are a grouped launch's `Grouping`. Its batches are the groups.
    zeroes_tail: int
    source_lines: int
    taper: int = 0  # The columns that a tile lacks of `width`,
    wide_tiles: int = 0  # unless it is among the first so many along N.
    a_stays: int = 0  # Whether L2 should keep A from one wave to the next, above all else.
    b_stays: int = 0
    serpentine_wave: int = 0  # After every so many tiles, K is taken in the other direction.
