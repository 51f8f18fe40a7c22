"""Hopper's warpgroups finish a tile one after another, and no length of K makes them hang."""

import pytest

import bwkernels
from bwkernels import GemmConfig
from bwkernels.emulator import KernelFault
from bwkernels.gemm.launch import sizes
from bwkernels.gemm.sm90.spec import Sm90Spec
from tests.gemm import test_groups
from tests.gemm.test_fp8_blocks import BLOCK, GROUP, scaled
from tests.gemm.test_kernels import check
from tests.support import HOPPER, exact_product, wide

pytestmark = pytest.mark.parametrize("target", [HOPPER], indirect=True)

STAGES = 3
TWO = GemmConfig(tile=(128, 128, 64), cluster=(1, 1), stages=STAGES)
THREE = GemmConfig(tile=(192, 96, 64), cluster=(2, 2), stages=STAGES)
TRIMMED = GemmConfig(tile=(128, 192, 64), cluster=(2, 1), stages=STAGES, max_trim=88)
SPLIT = GemmConfig(tile=(128, 128, 64), cluster=(1, 1), stages=2, split_k=2)


def hand_overs(target):
    """How often one warpgroup of the last launch let the next one go."""
    return target.run.launches[-1].opcodes["bar.arrive"] // 4


@pytest.mark.sanitize
@pytest.mark.parametrize("blocks", [1, STAGES - 1, STAGES, STAGES + 2])
def test_only_a_tile_that_is_as_long_as_the_ring_is_staggered(target, blocks):
    tiles = 3 * target.sm_count
    check(target, 128, 128 * tiles, 64 * blocks, config=TWO)
    assert not target.emulated or hand_overs(target) == tiles * (blocks >= STAGES)


@pytest.mark.parametrize("config", [wide(THREE), wide(TRIMMED), wide(SPLIT)], ids=str)
@pytest.mark.parametrize("blocks", [STAGES, 2 * STAGES + 1])
def test_other_forms_of_tile_on_several_schedules(target, config, blocks):
    for seed in range(3):
        with target.seeded(seed):
            check(target, 400, 1000, 64 * blocks, config=config)


@pytest.mark.parametrize("blocks", [STAGES - 1, STAGES, STAGES + 2])
def test_the_loop_that_scales_its_sums_is_cut_in_two(target, blocks):
    tiles = 2 * target.sm_count
    a, x = scaled(target, GROUP, 128, 128 * blocks)
    b, w = scaled(target, BLOCK, 256 * tiles, 128 * blocks)
    out = target.poisoned(128, 256 * tiles)
    config = GemmConfig(tile=(128, 256, 128), cluster=(1, 1), stages=STAGES)
    bwkernels.gemm(a, b.t(), out=out, config=config)
    target.check_equal(out, exact_product(x, w.T))
    assert not target.emulated or hand_overs(target) == tiles * (blocks >= STAGES)


def test_no_warpgroup_waits_where_one_rests(target):
    """The groups' last tiles have 5, 70 and 64 rows. Only the second needs both warpgroups."""
    offs, config = [5, 75, 139], GemmConfig(tile=(128, 128, 64), cluster=(1, 1), stages=STAGES)
    a, b = test_groups.grouped_operands("m", 139, offs, "nt", depth=64 * STAGES)
    test_groups.check(target, a, b, offs, config=config)
    assert not target.emulated or hand_overs(target) == 1


def test_a_lead_of_the_whole_ring_would_hang(target, monkeypatch):
    if not target.emulated:
        pytest.skip("a GPU would not come back")
    monkeypatch.setattr(Sm90Spec, "lead", lambda *_, **__: STAGES)
    monkeypatch.setattr(sizes, "_sizes_by_width", sizes._sizes_by_width.__wrapped__)  # Uncached.
    with bwkernels.emulate(HOPPER), pytest.raises(KernelFault, match="deadlock"):
        check(target, 128, 128, 64 * (STAGES + 3), config=TWO)
