"""The run-time numbers of a launch. Plain Python."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """Worked out once for a call's shapes, and passed as one array of int64.

    A, B, M and N are the MMA's. There are two batch dimensions, and a stride of 0 broadcasts.
    Strides count elements.
    """

    m: int
    n: int
    k: int
    inner_batches: int
    outer_batches: int
    a_line_stride: int
    a_inner_stride: int
    a_outer_stride: int
    b_line_stride: int
    b_inner_stride: int
    b_outer_stride: int
    out_m_stride: int
    out_n_stride: int
    out_inner_stride: int
    out_outer_stride: int
    c_m_stride: int
    c_n_stride: int
    c_inner_stride: int
    c_outer_stride: int
    bias_stride: int
    tma_store: int  # Whether TMA can write the result.
    clusters: int  # How many to launch.
    swizzle: int
    along_m: int
    prefetch: int  # K blocks to bring into L2 while the previous kernel still runs.
    k_blocks: int  # Of one tile in one CTA.
    units: int  # What the scheduler deals: whole tiles, and then stream-K's segments.
    whole_tiles: int
    stream_blocks: int  # K blocks of all the tiles that stream-K shares out,
    stream_share: int  # and of one cluster's share.
