"""Operations on mbarriers, with the memory order and the scope of each spelled out.

An mbarrier is 8 bytes of shared memory that count arrivals, and the bytes of asynchronous copies.
When all that it expects has come, its current phase ends and the next begins. A waiter names a
phase by its parity: 0 for the first phase, 1 for the second, then 0 again.

Each function takes a pointer into this CTA's shared memory. With `rank`, the operation goes to the
barrier at the same address in that CTA of the cluster. With `when`, only the threads in which that
condition holds take part.
"""

from typing import Literal

from cutlass import Boolean, Int32, cute

from bwkernels import switches
from bwkernels.dsl import ptx, target_arch
from bwkernels.sync.cluster import elect_one
from bwkernels.sync.watchdog import wait_or_trap

Scope = Literal["cta", "cluster"]
ArriveOrder = Literal["release", "relaxed"]
WaitOrder = Literal["acquire", "relaxed"]


def map_to_rank(pointer: cute.Pointer | Int32, rank: Int32 | int) -> Int32:
    """Turn an address in this CTA's shared memory into that of its twin in CTA `rank`."""
    return ptx("mapa.shared::cluster.u32 $0, $1, $2;", pointer, rank, returns=[Int32], pure=True)[0]


def mbarrier_init(barrier: cute.Pointer, arrivals: Int32 | int) -> None:
    """Set up a barrier whose phases each end after this many arrivals. One thread calls this.

    If other CTAs will use the barrier, follow with `fence_mbarrier_init` and a cluster sync.
    """
    ptx("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals)


def mbarrier_expect_tx(
    barrier: cute.Pointer,
    size: Int32 | int,
    *,
    scope: Scope | None = None,
    rank: Int32 | int | None = None,
    when: Boolean | None = None,
) -> None:
    """Make the current phase also wait for `size` bytes of asynchronous copies.

    This is not an arrival, and it orders no memory.
    """
    qualifiers, address = _target(barrier, "relaxed", scope, rank)
    ptx(f"mbarrier.expect_tx.{qualifiers}.b64 [$0], $1;", address, size, when=when)


def mbarrier_arrive(
    barrier: cute.Pointer,
    *,
    order: ArriveOrder = "release",
    scope: Scope | None = None,
    rank: Int32 | int | None = None,
    expect_tx: Int32 | int | None = None,
    when: Boolean | None = None,
) -> None:
    """Add one arrival for each calling thread, after expecting `expect_tx` more bytes if given.

    By default the scope is the smallest that reaches the barrier. A releasing arrive at cluster
    scope costs a GPU-wide `MEMBAR`, so in a loop use `fence_release_shared` and a relaxed arrive.
    """
    _require("order", order, ("release", "relaxed"))
    qualifiers, address = _target(barrier, order, scope, rank)
    if expect_tx is None:
        ptx(f"mbarrier.arrive.{qualifiers}.b64 _, [$0];", address, when=when)
    else:
        text = f"mbarrier.arrive.expect_tx.{qualifiers}.b64 _, [$0], $1;"
        ptx(text, address, expect_tx, when=when)


def mbarrier_arrive_mask(
    barrier: cute.Pointer,
    mask: Int32 | int,
    *,
    order: ArriveOrder = "relaxed",
    expect_tx: Int32 | int | None = None,
    when: Boolean | bool = True,
) -> None:
    """Arrive once in each CTA whose rank's bit is set in `mask`. A whole warp calls this.

    On Rubin, one lane's arrive is multicast. Elsewhere lane i signals CTA i, so there too the mask
    costs one instruction however many bits it has.
    """
    if target_arch().startswith("sm_107"):
        _multicast_arrive(barrier, mask, order, expect_tx, elect_one() & when)
        return
    lane = Int32(cute.arch.lane_idx())
    chosen = (Int32(mask) >> lane) & 1
    # A lane with nobody to signal maps rank 0, since its own number may lie outside the cluster.
    rank, signals = lane * chosen, (chosen != 0) & when
    mbarrier_arrive(barrier, order=order, rank=rank, expect_tx=expect_tx, when=signals)


def mbarrier_wait(
    barrier: cute.Pointer,
    parity: Int32 | int,
    *,
    order: WaitOrder = "acquire",
    scope: Scope = "cta",
    name: str | None = None,
    index: Int32 | int | None = None,
) -> None:
    """Wait until the phase of this parity is over. On a new barrier, parity 1 passes at once.

    Acquiring at cluster scope invalidates L1 (`CCTL.IVALL`). Where only shared memory is handed
    over, wait relaxed and follow with `fence_acquire_shared`.

    In a kernel that is compiled with `BWKERNELS_DEBUG=1`, a wait that lasts for seconds prints a
    report and traps. The report calls the barrier `name`, or `name[index]` if it is one of several.
    """
    _require("order", order, ("acquire", "relaxed"))
    _require("scope", scope, ("cta", "cluster"))
    try_wait = f"mbarrier.try_wait.parity.{order}.{scope}.shared::cta.b64"
    if switches.debug():
        wait_or_trap(try_wait, barrier, parity, name, index)
        return
    ptx(
        "{\n\t.reg .pred done;\n\tRETRY:\n"
        f"\t{try_wait} done, [$0], $1;\n"
        "\t@!done bra RETRY;\n\t}",
        barrier,
        parity,
    )


def _multicast_arrive(
    barrier: cute.Pointer,
    mask: Int32 | int,
    order: ArriveOrder,
    expect_tx: Int32 | int | None,
    when: Boolean,
) -> None:
    _require("order", order, ("release", "relaxed"))
    qualifiers = f"{order}.cluster.shared::cluster.multicast::cluster::32b.b64"
    if expect_tx is None:
        ptx(f"mbarrier.arrive.{qualifiers} _, [$0], $1;", barrier, mask, when=when)
    else:
        text = f"mbarrier.arrive.expect_tx.{qualifiers} _, [$0], $1, $2;"
        ptx(text, barrier, expect_tx, mask, when=when)


def _target(
    barrier: cute.Pointer, order: str, scope: Scope | None, rank: Int32 | int | None
) -> tuple[str, cute.Pointer | Int32]:
    if rank is None:
        _require("scope", scope or "cta", ("cta", "cluster"))
        return f"{order}.{scope or 'cta'}.shared::cta", barrier
    _require("the scope of a signal to another CTA", scope or "cluster", ("cluster",))
    return f"{order}.cluster.shared::cluster", map_to_rank(barrier, rank)


def _require(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
