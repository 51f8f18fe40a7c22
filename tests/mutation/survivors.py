"""The mutants that nothing catches, and why.

A new survivor is a hole in the checker, a fence to take out of the kernel, or an entry here.
`python -m tests.mutation.mutants ARCH` lists every name.
"""

from tests.support import BLACKWELL, HOPPER

# These mutants are wrong, so the instructions stay.
_BETWEEN_LANES = "not harmless: it orders the lanes of one warp, which the checker takes as one"

_SYNC_FOLLOWS = (
    "the cluster's last sync also keeps the CTA alive, and the checker takes a signal as delivered "
    "once a later one of its sender is. The ISA does not promise that, so the drain stays"
)
_RESET_COMES_LAST = "the warp has acquired every other access to the counter, so none can race"

_EITHER = {
    "parts/split_k.py release bar.warp: removed": _BETWEEN_LANES,
    "parts/store.py write bar.warp #1: removed": _BETWEEN_LANES,
    "parts/store.py write bar.warp #3: removed": _BETWEEN_LANES,
}
SURVIVORS = {
    BLACKWELL: {
        **_EITHER,
        "parts/load.py load_warp mbarrier.try_wait #2: removed": _SYNC_FOLLOWS,
        "parts/split_k.py finish mbarrier.try_wait: removed": _SYNC_FOLLOWS,
        "schedulers/mailbox.py drain mbarrier.try_wait: removed": _SYNC_FOLLOWS,
        "sm100/mma.py mma_warp mbarrier.try_wait #3: removed": _SYNC_FOLLOWS,
        "parts/plan.py meet_cluster bar #1: removed": "a lone CTA syncs again after allocating",
        "parts/plan.py meet_cluster bar #2: removed": "a lone CTA's MMA warp has drained its ring",
        "sm100/kernel.py bwkernels_sm100 tcgen05.fence::after_thread_sync: removed": (
            "it orders asynchronous operations, and tcgen05.dealloc is synchronous"
        ),
    },
    HOPPER: {
        **_EITHER,
        "parts/stream_k.py _count bar.warp #2: removed": _BETWEEN_LANES,
        "parts/stream_k.py combine st: CTA scope": _RESET_COMES_LAST,
        "parts/stream_k.py combine st: weak": _RESET_COMES_LAST,
        "schedulers/mailbox.py next fence.proxy.async::generic.acquire: removed": (
            "only cluster launch control writes its messages through the async proxy"
        ),
    },
}
