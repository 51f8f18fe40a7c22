"""Each scheduler, in a kernel of its own that counts who was dealt which tile."""

import pytest
import torch

import bwkernels

cutlass = pytest.importorskip("cutlass")

from cutlass import Constexpr, Int32, cute  # noqa: E402
from cutlass.memory import SmemAllocator  # noqa: E402

from bwkernels import sync  # noqa: E402
from bwkernels.schedulers import AtomicScheduler, ClcScheduler, StaticScheduler  # noqa: E402

READERS = 2


def make_scheduler(kind, size, counter, count):
    if kind == "static":
        return StaticScheduler(count, size)
    if kind == "clc":
        return ClcScheduler.allocate(SmemAllocator(), size)
    return AtomicScheduler.allocate(SmemAllocator(), counter.iterator.toint(), count, size)


@cute.kernel
def count_visits(
    kind: Constexpr, size: Constexpr, visits: cute.Tensor, counter: cute.Tensor, count: Int32
):
    scheduler, warp = make_scheduler(kind, size, counter, count), cute.arch.warp_idx()
    if cute.arch.thread_idx()[0] == 0:
        scheduler.init(READERS * size)
    sync.cluster_sync()
    if warp < READERS:
        tiles = scheduler.tiles()
        while tiles.valid():
            if sync.elect_one():
                visits[tiles.current(), sync.block_rank_in_cluster(), warp] += 1
            tiles.advance()
    elif sync.block_rank_in_cluster() == 0:
        scheduler.serve()
    sync.cluster_sync()


@cute.jit
def launch(
    kind: Constexpr,
    size: Constexpr,
    visits: cute.Tensor,
    counter: cute.Tensor,
    count: Int32,
    clusters: Int32,
):
    count_visits(kind, size, visits, counter, count).launch(
        grid=(clusters * size, 1, 1), block=(32 * (READERS + 1), 1, 1), cluster=(size, 1, 1)
    )


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", ["static", "clc", "atomic"])
def test_every_reader_of_one_cluster_sees_each_tile_once(kind, size):
    arch = "sm_100a" if kind == "clc" else "sm_90a"
    visits = torch.zeros(40, size, READERS, dtype=torch.int32)
    counter = torch.zeros(1, dtype=torch.int32)
    tensors = [cute.runtime.from_dlpack(tensor) for tensor in (visits, counter)]
    kernel = bwkernels.emulator.compile(launch, kind, size, *tensors, Int32(1), Int32(1), arch=arch)
    for seed, count in enumerate((1, 2, 7, 39)):
        visits.zero_()
        with bwkernels.emulate(arch, sm_count=6, seed=seed, strict=True):
            kernel(visits, counter, count, count if kind == "clc" else 3)
        assert visits[:count].eq(1).all() and visits[count:].eq(0).all()
        assert counter.item() == 0
