"""A launch begins by prefetching what its first wave starts on, and each block of that once."""

import random

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.launch.sizes import first_lines
from tests.gemm.test_kernels import check


@pytest.mark.parametrize(
    ("batch", "tiles_m", "tiles_n", "k_blocks", "boxes"),
    [
        ((), 2, 3, 5, 2 * (2 + 3)),
        ((), 2, 3, 1, 2 + 3),
        ((3,), 1, 2, 5, 2 * 3 * (1 + 2)),
        ((), 9, 9, 2, 2 * (4 + 2)),  # The first wave fills four rows of a band of two columns.
    ],
)
def test_each_block_is_prefetched_once(target, batch, tiles_m, tiles_n, k_blocks, boxes):
    if not target.emulated:
        pytest.skip("only the emulator counts instructions")
    config = GemmConfig(tile=(128, 64, 64), swizzle=2, raster="m", prefetch=2)
    sizes = 128 * tiles_m, 64 * tiles_n, 64 * k_blocks
    with bwkernels.emulate(target.arch, sm_count=8, strict=True) as run:
        check(target, *sizes, batch=batch, use_2cta=False, config=config)
    counts = run.launches[-1].opcodes
    assert sum(counts[x] for x in counts if x.startswith("cp.async.bulk.prefetch")) == boxes


@pytest.mark.needs_dsl
def test_the_first_lines_are_those_that_the_swizzle_reaches():
    from tests.schedulers.test_swizzle import places

    draw = random.Random(0)
    for _ in range(200):
        m, n, swizzle = draw.randint(1, 40), draw.randint(1, 40), draw.randint(1, 20)
        config = GemmConfig(tile=(128, 64, 64), swizzle=swizzle, raster=draw.choice("mn"))
        a, b = (torch.empty(x, 64, dtype=torch.bfloat16, device="meta") for x in (128 * m, 64 * n))
        plan = bwkernels.explain(a, b.t(), "sm_90a", use_2cta=False, config=config)
        choice = heuristics.choose(*plan._question)
        wave = torch.as_tensor(places(m, n, swizzle, config.raster == "m", choice.parts.clusters))
        reached = wave[:, :2].amax(0) + 1
        # A wave that has only just turned into a band has not yet crossed it.
        spare = torch.tensor(first_lines(choice, 1)) - reached
        assert spare.min() == 0 and spare.max() < swizzle
