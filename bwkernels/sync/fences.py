"""Fences, which order a thread's memory accesses with its waits and signals.

A relaxed wait or arrive orders nothing by itself, so it is paired with a fence: a release before
the arrive, and an acquire after the wait. The `sync_restrict` fences cover shared memory only. That
makes them cheap, because they leave L1 and L2 alone.

TMA and the tensor cores reach shared memory by a path of their own, the async proxy. Handing a
buffer between them and ordinary loads and stores takes a proxy fence as well.
"""

from bwkernels.dsl import ptx


def fence_sc_cluster() -> None:
    """Order all of this thread's accesses for the whole cluster, with sequential consistency."""
    ptx("fence.sc.cluster;")


def fence_mbarrier_init() -> None:
    """Release the barriers that this thread has initialised to the other CTAs of the cluster.

    Call it before `cluster_arrive_relaxed`, so that no CTA signals a barrier that is not ready.
    """
    ptx("fence.mbarrier_init.release.cluster;")


def fence_acquire_shared() -> None:
    """After a relaxed wait, acquire what the signalling threads released in shared memory.

    It covers the whole cluster. It assembles to a NOP that waits for what the warp has under way,
    such as loads and committed copies.
    """
    ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


def fence_release_shared() -> None:
    """Before a relaxed arrive, release this thread's accesses to its own CTA's shared memory."""
    ptx("fence.release.sync_restrict::shared::cta.cluster;")


def fence_proxy_async() -> None:
    """Order ordinary accesses to this CTA's shared memory with those of TMA or the tensor cores.

    For example, it goes between writing a buffer and the TMA store that reads it.
    """
    ptx("fence.proxy.async.shared::cta;")


def fence_proxy_async_release() -> None:
    """Order this thread's reads of a buffer before the asynchronous write that will refill it.

    The reader calls it before the relaxed arrive that frees the buffer. The writer may be in
    another CTA.
    """
    ptx("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;")


def fence_proxy_async_acquire() -> None:
    """Order an asynchronous write after the reads that `fence_proxy_async_release` released.

    The writer calls it after its wait for the buffer, and before it starts the write.
    """
    ptx("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")


def tcgen05_fence_before_thread_sync() -> None:
    """Order this thread's tensor-memory work before the signal that follows."""
    ptx("tcgen05.fence::before_thread_sync;")


def tcgen05_fence_after_thread_sync() -> None:
    """Order this thread's later tensor-memory work after the wait that precedes."""
    ptx("tcgen05.fence::after_thread_sync;")
