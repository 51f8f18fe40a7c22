"""Blackwell's tensor memory: allocating it, and learning that the MMAs into it are done.

With `pair`, an operation covers two CTAs whose ranks differ in the last bit. A kernel uses either
the paired forms throughout or the single ones.
"""

from cutlass import Int16, Int32, cute

from bwkernels.dsl import ptx, target_arch

_RUBIN_COLUMNS = 576


def tmem_alloc(slot: cute.Pointer, columns: int, *, pair: bool = False) -> None:
    """One warp allocates `columns` and writes their address to `slot`, in shared memory.

    For a pair, one warp of each CTA calls this after a cluster sync has shown that both run.
    `columns` is a power of two from 32 to 512 or, on Rubin, all 576.
    """
    ptx(
        f"tcgen05.alloc.{_claim(columns, pair)}.sync.aligned.shared::cta.b32 [$0], {columns};", slot
    )


def tmem_relinquish(*, pair: bool = False) -> None:
    """The allocating warp promises to allocate no more, which lets another CTA onto the SM."""
    ptx(f"tcgen05.relinquish_alloc_permit.{cta_group(pair)}.sync.aligned;")


def tmem_dealloc(address: Int32, columns: int, *, pair: bool = False) -> None:
    """The allocating warp frees the columns, after a sync with all that use them in either CTA."""
    ptx(f"tcgen05.dealloc.{_claim(columns, pair)}.sync.aligned.b32 $0, {columns};", address)


def tmem_wait_load() -> None:
    """Wait for this warp's `tcgen05.ld`s: only then may what they read be overwritten."""
    ptx("tcgen05.wait::ld.sync.aligned;")


def tmem_wait_store() -> None:
    """Wait for this warp's `tcgen05.st`s: only then may another warp be told of them."""
    ptx("tcgen05.wait::st.sync.aligned;")


def umma_arrive(
    barrier: cute.Pointer, mask: Int32 | int | None = None, *, pair: bool = False
) -> None:
    """Arrive once the MMAs that this thread has issued are complete (`tcgen05.commit`).

    With `mask`, the arrival is multicast to each CTA whose rank's bit is set.
    """
    commit = f"tcgen05.commit.{cta_group(pair)}.mbarrier::arrive::one.shared::cluster"
    if mask is None:
        ptx(f"{commit}.b64 [$0];", barrier)
    else:
        ptx(f"{commit}.multicast::cluster.b64 [$0], $1;", barrier, Int16(mask))


def cta_group(pair: bool) -> str:
    return "cta_group::2" if pair else "cta_group::1"


def _claim(columns: int, pair: bool) -> str:
    if columns == _RUBIN_COLUMNS and target_arch().startswith("sm_107"):
        return f"exclusive.{cta_group(pair)}"
    if columns not in (32, 64, 128, 256, 512):
        raise ValueError(f"columns must be a power of two from 32 to 512, got {columns}")
    return cta_group(pair)
