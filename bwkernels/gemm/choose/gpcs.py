"""What a GPU's GPCs mean for clusters: how many fit, and how they are dealt.

A GPC is a group of about 16 SMs with one link to L2. A cluster lives within one GPC, except that
clusters of one or two CTAs also fit on the loose SMs, which belong to none.
"""

from typing import NamedTuple

import numpy as np

from bwkernels.gemm.choose.table import ONE, Column, Table
from bwkernels.gemm.spec.kernel import MAX_CLUSTER_SIZE
from bwkernels.runtime.device import Device, flagship

COUNT = 8  # The GPCs that `GpcOrder` deals to. The cost model takes every GPU to have as many.
_LARGE_GPCS = np.array(COUNT - 1.0)
LARGEST = 18  # The SMs in the largest GPC of a GPU with up to 144 SMs.


class Dealing(NamedTuple):
    """What `GpcOrder` needs to know, in clusters."""

    loose: int
    small_gpc: int


class Room(NamedTuple):
    """How the clusters of each row of a table fit on a GPU."""

    resident: Column  # The clusters that run at once,
    half: Column  # half of those,
    in_one_gpc: Column  # and those that fit into the largest GPC.
    gpu_share: Column  # The share of the GPU's SMs that one cluster takes,
    gpc_share: Column  # and its share of the largest GPC's.
    most_busy: Column  # The share of the GPU's SMs that a whole wave takes.


def room_for(table: Table, device: Device, max_sms: int | None = None) -> Room:
    size, sms = table.cluster_size, min(device.sm_count, max_sms or device.sm_count)
    counts = [device.resident_clusters(each, sms) for each in range(1, MAX_CLUSTER_SIZE + 1)]
    resident = np.array([0, *counts], float)[size.astype(int)]
    # Where a mixed launch has no room for a whole cluster, pairs take the SMs that are left.
    resident = np.where(table.traits.is_mixed, np.maximum(sms // size, 1), resident)
    largest = max(LARGEST, 2 * -(-device.sm_count // (2 * COUNT)))  # SMs come in twos.
    # The GPU is free to give each CTA an SM of its own, so `max_sms` must count CTAs.
    sharing = table.traits.ctas_per_sm if max_sms is None else 1
    resident, in_one = resident * sharing, largest * sharing // size
    share = size / device.sm_count
    most_busy = np.minimum(resident * share, 1)
    return Room(resident, resident / 2, in_one, share, size / largest, most_busy)


def resident_clusters(sms: int) -> Column:
    """How many clusters run at once, by their size, on a GPU like an H100 with `sms` SMs."""
    device = flagship("sm_90a", sms)
    return np.array([0, *map(device.resident_clusters, range(1, MAX_CLUSTER_SIZE + 1))])


def are_known(device: Device) -> bool:
    """Whether anyone has seen how this GPU deals clusters to its GPCs."""
    return bool(device.gpcs)


def dealing(size: int, device: Device) -> Dealing:
    """Where the GPCs are not known, they are taken to be equal."""
    if not are_known(device):
        return Dealing(0, device.sm_count)
    loose_sms = device.sm_count - sum(device.gpcs)
    return Dealing(loose_sms // size if size <= 2 else 0, min(device.gpcs) // size)


def clusters_in_one(room: Room, clusters: Column) -> Column:
    """The clusters in the fullest GPC. The small GPC takes so few that it is not counted."""
    return np.maximum(np.minimum(clusters / _LARGE_GPCS, room.in_one_gpc), ONE)
