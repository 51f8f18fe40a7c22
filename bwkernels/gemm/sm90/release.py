"""Frees a slot of the operand ring that a consumer's lanes have touched, and not only its MMAs."""

from bwkernels import sync
from bwkernels.gemm.device.work import Place


def release_after_own_accesses(slot: sync.Slot, place: Place) -> None:
    """All lanes' accesses, which loaded A or staged a result, must come before TMA's refill."""
    sync.sync_warp()
    if place.spec.load_warp_fences_reads:  # The arrive releases the loads to that warp.
        sync.mbarrier_arrive(slot.empty, when=sync.elect_one())
    else:
        sync.fence_proxy_async_release()
        sync.mbarrier_arrive_mask(slot.empty, place.suppliers())
