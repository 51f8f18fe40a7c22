"""Threads, warps and CTAs meeting each other."""

from cutlass import Boolean, Int32, cute

from bwkernels.dsl import ptx


def block_rank_in_cluster() -> Int32:
    return Int32(cute.arch.block_idx_in_cluster())


def cluster_arrive() -> None:
    """Arrive on the cluster's barrier, releasing this thread's writes (a GPU-wide `MEMBAR`)."""
    ptx("barrier.cluster.arrive.release.aligned;")


def cluster_arrive_relaxed() -> None:
    """Arrive on the cluster's barrier, ordering only what an earlier fence has released."""
    ptx("barrier.cluster.arrive.relaxed.aligned;")


def cluster_wait() -> None:
    """Wait for every thread of the cluster to arrive, and acquire what they released."""
    ptx("barrier.cluster.wait.acquire.aligned;")


def cluster_sync() -> None:
    cluster_arrive()
    cluster_wait()


def sync_threads() -> None:
    ptx("bar.sync 0;")


def sync_warp() -> None:
    """Meet the warp's other lanes, so that one lane can then signal for all of them."""
    ptx("bar.warp.sync 0xffffffff;")


def elect_one() -> Boolean:
    """True in one lane of a converged warp, and always in the same one."""
    return ptx("elect.sync _|$0, 0xffffffff;", returns=[Boolean])[0]


def launch_dependents() -> None:
    """Let the stream's next kernel start its prologue, if it was launched to allow that."""
    ptx("griddepcontrol.launch_dependents;")


def wait_for_previous_kernel() -> None:
    """Under programmatic dependent launch, this comes before any access to global memory."""
    ptx("griddepcontrol.wait;")
