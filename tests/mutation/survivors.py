"""The mutants that nothing catches, and why.

A new survivor is a hole in the checker, a fence to take out of the kernel, or an entry here.
`python -m tests.mutation.mutants ARCH` lists every name.
"""

from tests.support import BLACKWELL, HOPPER

_SYNC_FOLLOWS = (
    "the CTA also waits for later signals of the same senders, at the cluster's last sync if not "
    "before. That satisfies the checker, but the ISA does not order them, so the drain stays"
)
_RESET_COMES_LAST = "the warp has acquired every other access to the counter, so none can race"
_ONE_CTA = "the ring of scales belongs to one CTA"
_OUTLIVES_COPIES = (
    "the drain only keeps the scale warp alive until its copies have arrived, which the ISA does "
    "not promise of a thread that has exited. The emulator completes them anyway"
)
_RELAXED_ORDER = (
    "the emulator's relaxed atomics take effect in the order of the program. The ISA lets those on "
    "different addresses pass each other, so the ordering stays"
)

_EITHER = {
    "device/load/sum_scales.py scale_warp mbarrier.try_wait #1: CTA scope": _ONE_CTA,
    "device/load/sum_scales.py scale_warp mbarrier.try_wait #2: CTA scope": _ONE_CTA,
    "device/load/sum_scales.py scale_warp mbarrier.try_wait #2: removed": _OUTLIVES_COPIES,
    "device/load/weight_scales.py load bar.warp: removed": (
        "the emulator runs a warp's lanes in step there, so each has added its arrival in time"
    ),
    "device/epilogue/split_k.py release bar.warp: removed": (
        "the epilogue stores each piece after reading its sums, and the lanes meet in that store"
    ),
}
SURVIVORS = {
    BLACKWELL: {
        **_EITHER,
        "device/sum_scales.py wait mbarrier.try_wait: CTA scope": _ONE_CTA,
        "sm100/promoting.py stepping_warp mbarrier.try_wait #2: removed": _SYNC_FOLLOWS,
        "device/epilogue/split_k.py finish mbarrier.try_wait: removed": _SYNC_FOLLOWS,
        "schedulers/mailbox.py drain mbarrier.try_wait: removed": _SYNC_FOLLOWS,
        "sm100/converter.py converter_warps mbarrier.try_wait #2: removed": _SYNC_FOLLOWS,
        "schedulers/mailbox.py expect_in_every_cta mbarrier.arrive.expect_tx: mask of all": (
            "that is its mask already"
        ),
        "sm100/kernel.py bwkernels_sm100 griddepcontrol.wait: removed": (
            "the scheduler's warp touches no global memory, and the ISA lets it cancel a cluster "
            "at any time. It waits because CUTLASS does"
        ),
        "sm100/kernel.py bwkernels_sm100 tcgen05.fence::after_thread_sync: removed": (
            "the warp has synchronised with the end of every read, which is all that the checker "
            "asks before tcgen05.dealloc. The fence stays as a precaution"
        ),
    },
    HOPPER: {
        **_EITHER,
        "sm90/epilogue.py take bar: removed": (
            "the emulator ends a warpgroup's MMAs together. The ISA promises a warp only that its "
            "own have ended, so the barrier stays"
        ),
        "sm90/stagger.py hold bar: removed": "it only delays a warpgroup, and guards no data",
        "device/stream_k.py combine st: CTA scope": _RESET_COMES_LAST,
        "device/stream_k.py combine st: weak": _RESET_COMES_LAST,
        "quantizer/device/board.py clear st: CTA scope": _RESET_COMES_LAST,
        "quantizer/device/board.py clear st: weak": _RESET_COMES_LAST,
        "quantizer/device/board.py leave atom.acq_rel.add: no release": _RELAXED_ORDER,
        "quantizer/device/board.py leave atom.acq_rel.add: no acquire": _RELAXED_ORDER,
    },
}
