"""The cost model's constants, as shipped. `bwkernels calibrate` fits them to another GPU."""

import dataclasses
from dataclasses import dataclass

from bwkernels.gemm.backend import backend_for

# Beyond these bounds, the powers that the model takes could overflow or lose all their digits.
_LEAST, _MOST, _ORDERS = 1e-9, 1e9, (1, 20)
# The shipped and the fitted `blend` and `sm_blend`. Powers of two are quick to work out, and these
# rank kernels as well as any orders do.
QUICK_ORDER, QUICK_SM_ORDER = 8, 4


@dataclass(frozen=True)
class Figures:
    """Times are in microseconds, and rates are for one SM and one microsecond.

    A step is the work on 32 bytes of K for one element of the result. A K block is one stage of
    the operand ring; docs/glossary.md has the other words. All constants are positive.
    """

    # The tensor cores.
    steps: float  # The rate of steps.
    narrowest: float  # An MMA with a smaller N than this is no quicker.
    narrowest_widening: float  # The same, where 8-bit weights have to be widened first.
    widening: float  # The columns that widening adds to any N.
    promotion: float  # The time to add one column of fp8 partial sums, if the MMAs wait for it.
    lone_group: float  # The share of time added where a CTA has only 64 rows to multiply.
    mixed: float  # A factor on the MMAs' time in a launch with clusters of two sizes.
    sustained: float  # The rate of steps when every SM works, at the power limit.
    feed_power: float  # What a byte from L2 costs of that power, in steps.

    # The loads.
    feed: float  # The rate of bytes into shared memory.
    split_line: float  # The share of bytes added where a tile starts inside a line of L2,
    split_sector: float  # and the further share where it starts inside a 32-byte sector.
    latency: float  # The time of one load, which the ring's other stages have to cover.
    quickest_block: float  # The time that the warps need to go round their loops once.
    l2: float  # The rate of bytes through an SM's share of its GPC's link to L2.
    chance: float  # A factor on those bytes where SMs share loads only by chance.
    repeats: float  # The share of the bytes requested that load the link even if they are shared,
    split_repeats: float  # the further share where a tile starts inside a line of L2,
    multicast: float  # and the share of the bytes delivered that do.
    memory: float  # The time that operands take from device memory, over that at full bandwidth.
    short_rows: float  # The share added to that where a K block holds only 128 bytes of a row.
    writes: float  # The same as `memory`, for the result.

    # The end of each tile.
    tile: float  # The time to go on to the next tile.
    jump: float  # The time added for each column, in a kernel that can be trimmed.
    exposed: float  # The rate of a result's bytes, if the tensor cores wait for their stores,
    deferred: float  # and if they wait only for their rounding.
    ragged: float  # The rate of the bytes that `split_line` and `split_sector` add to a result.
    transposed: float  # The rate at which a result that lies along M adds time.
    split: float  # The time that each CTA adds to a sum by split-K.
    split_rate: float  # The rate of partial sums' bytes between the SMs of a cluster.
    stream: float  # The time of stream-K's hand-over,
    stream_rate: float  # and the rate of its bytes through L2.

    # The start and the end of a launch.
    start: float  # The time of any launch after another kind of kernel, that kernel included.
    dependent: float  # What dependent launch adds to that.
    chained_start: float  # The time of any launch after one of our own.
    late_start: float  # What it adds to that to forgo dependent launch, as `gpc_order` may,
    crowded: float  # and what it adds to leave the next kernel too few SMs to start on early.
    cluster: float  # The time added for each doubling of the cluster.
    first_draw: float  # The time to draw the first tile from a counter in global memory.
    last_store: float  # The rate of the last tile's bytes, for one warpgroup that stores.

    # Limits that nearly tie cost more than the larger of them, so they combine as a norm.
    blend: float  # The norm's order for the limits of the whole GPU,
    sm_blend: float  # and for those within one SM.

    # This has a default, since the calibrations that were saved before it was added lack it.
    idle: float = _LEAST  # The share added to `memory` for the share of the SMs that load nothing.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least, most = bounds(name)
            if not (isinstance(value, int | float) and least <= value <= most):
                raise ValueError(f"{name} must be a number from {least} to {most:g}, got {value!r}")


def bounds(name: str) -> tuple[float, float]:
    """The least and the most that a constant can be."""
    return _ORDERS if name.endswith("blend") else (_LEAST, _MOST)


# These are what `bwkernels calibrate --load tests/bench/data/h100-timings.json` prints. They are
# fitted together to rank kernels well, and are no measurements of the parts that they name.
HOPPER = Figures(
    steps=205000,
    narrowest=63.4,
    narrowest_widening=101,
    widening=37.2,
    promotion=0.000148,
    lone_group=0.156,
    mixed=1,
    sustained=254000,
    feed_power=0.0786,
    feed=192000,
    split_line=0.066,
    split_sector=0.491,
    latency=0.834,
    quickest_block=0.149,
    l2=55500,
    chance=1.18,
    repeats=0.168,
    split_repeats=0.178,
    multicast=0.0306,
    memory=0.937,
    short_rows=0.115,
    writes=0.51,
    tile=0.528,
    jump=0.00186,
    exposed=41500,
    deferred=45400,
    ragged=38100,
    transposed=199000,
    split=0.0215,
    split_rate=22000,
    stream=2.7,
    stream_rate=15400,
    start=3.99,
    dependent=0.0722,
    chained_start=1.46,
    late_start=1.01,
    crowded=0.507,
    cluster=0.0459,
    first_draw=1.45,
    last_store=23600,
    blend=QUICK_ORDER,
    sm_blend=QUICK_SM_ORDER,
    idle=0.115,
)
# No Blackwell was timed. Its tensor cores do twice the work in a clock. The other rates are set so
# that the model agrees with the tiles that others have published for a B200.
BLACKWELL = dataclasses.replace(
    HOPPER,
    steps=2 * HOPPER.steps,
    narrowest=HOPPER.narrowest / 2,
    sustained=500e3,
    feed_power=2,
    feed=1.5 * HOPPER.feed,
    l2=1.5 * HOPPER.l2,
    exposed=2 * HOPPER.exposed,
    deferred=2 * HOPPER.deferred,
    last_store=2 * HOPPER.last_store,
)


def figures_of(arch: str) -> Figures:
    """The shipped constants for an architecture."""
    return {"hopper": HOPPER, "blackwell": BLACKWELL}[backend_for(arch).FAMILY]
