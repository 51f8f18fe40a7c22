"""Fences. The `sync_restrict` ones order shared memory only, and so leave L1 and L2 alone."""

from bwkernels.dsl import ptx


def fence_sc_cluster() -> None:
    """A sequentially consistent fence among the threads of the cluster."""
    ptx("fence.sc.cluster;")


def fence_mbarrier_init() -> None:
    """Release this thread's `mbarrier_init`s to the cluster, ahead of a relaxed cluster arrive."""
    ptx("fence.mbarrier_init.release.cluster;")


def fence_acquire_shared() -> None:
    """Make the relaxed wait before it acquire the cluster's shared memory. Assembles to a NOP."""
    ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


def fence_release_shared() -> None:
    """Make the relaxed arrive after it release this thread's accesses to its own shared memory."""
    ptx("fence.release.sync_restrict::shared::cta.cluster;")


def fence_proxy_async() -> None:
    """Order ordinary accesses to this CTA's shared memory with those of TMA or the tensor cores."""
    ptx("fence.proxy.async.shared::cta;")


def fence_proxy_async_release() -> None:
    """Before a relaxed arrive that lets another CTA overwrite, asynchronously, what was read."""
    ptx("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;")


def fence_proxy_async_acquire() -> None:
    """The other half of `fence_proxy_async_release`: after the wait, before the overwrite."""
    ptx("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")


def tcgen05_fence_before_thread_sync() -> None:
    """Order this thread's tensor-memory work before the signal that follows."""
    ptx("tcgen05.fence::before_thread_sync;")


def tcgen05_fence_after_thread_sync() -> None:
    """Order this thread's later tensor-memory work after the wait that precedes."""
    ptx("tcgen05.fence::after_thread_sync;")
