"""Hopper's largest tile stages its result in the operand ring, and serves long products only."""

import dataclasses

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from tests.gemm.test_kernels import check
from tests.support import HOPPER, exact_product, operands, wide

on_hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)

LARGEST = GemmConfig(tile=(256, 192, 64), cluster=(1, 2), scheduler="dynamic", max_trim=32)
SWAPPED = dataclasses.replace(LARGEST, cluster=(2, 1), swap_ab=True)
DEEP = GemmConfig(tile=(128, 160, 128), cluster=(1, 1))


def spec_of(m, n, k, dtype=torch.bfloat16, **options):
    a, weight = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return bwkernels.explain(a, weight.t(), HOPPER, **options)._spec


def rows_for_two_waves(target):
    return 256 * target.sm_count - 100


@on_hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("blocks", [1, 3, 5])
def test_a_slot_that_held_a_result_is_loaded_anew_even_beyond_the_edge(target, blocks):
    check(target, rows_for_two_waves(target), 360, 64 * blocks, config=LARGEST)


@on_hopper
@pytest.mark.parametrize(
    ("config", "layout", "out_dtype"),
    [
        (dataclasses.replace(SWAPPED, trim=24), "nn", torch.bfloat16),
        wide(LARGEST, "tn", torch.float32),
        wide(SWAPPED, "tn", torch.float32),
        wide(DEEP, "tn", torch.float32),
    ],
    ids=["swapped and trimmed", "float32", "swapped float32", "deep"],
)
def test_other_forms(target, config, layout, out_dtype):
    m = rows_for_two_waves(target)
    a, b = operands(64, 64, 64, layout)
    assert bwkernels.explain(a, b, HOPPER, config=config, out_dtype=out_dtype)._spec.borrows_staging
    check(target, m, 400, 320, layout, out_dtype=out_dtype, config=config)


@on_hopper
def test_a_result_that_the_lanes_store(target):
    a, b = map(target.put, operands(rows_for_two_waves(target), 205, 256))
    out = target.poisoned(a.shape[0], 205)
    bwkernels.gemm(a, b, out=out, config=LARGEST)
    target.check_equal(out, exact_product(a, b))


@on_hopper
def test_a_gated_result(target):
    a, b = map(target.put, operands(rows_for_two_waves(target), 384, 256))
    gate, up = exact_product(a, b).chunk(2, 1)
    out = target.poisoned(a.shape[0], 192)
    bwkernels.gemm(a, b, out=out, activation="reglu", config=LARGEST)
    target.check_equal(out, gate.relu() * up)


@pytest.mark.parametrize(
    ("tile", "stages", "borrows"),
    [((256, 192, 64), 4, True), ((256, 160, 64), 4, False), ((256, 208, 64), 3, False)],
)
def test_a_tile_borrows_only_if_that_gives_it_a_fourth_stage(tile, stages, borrows):
    spec = spec_of(512, 512, 512, config=GemmConfig(tile=tile))
    assert (spec.stages, spec.borrows_staging) == (stages, borrows)
    with pytest.raises(ValueError, match=f"at most {stages} stages"):
        spec_of(512, 512, 512, config=GemmConfig(tile=tile, stages=stages + 1))


def test_no_tile_borrows_buffers_that_the_swizzle_would_find_misaligned():
    """Three stages of this tile would fit, but each warp would get 4.5 KiB of the last."""
    a, b = operands(64, 64, 64, "tn")
    config = GemmConfig(tile=(128, 128, 144))
    plan = bwkernels.explain(a, b, HOPPER, config=config, out_dtype=torch.float32)
    assert plan.config.stages == 2


@pytest.mark.parametrize(
    ("sizes", "is_taken"),
    [((8192, 38016, 4096), True), ((1024, 6336, 4096), False), ((512, 38016, 8192), False)],
    ids=["long", "short", "narrow"],
)
def test_a_plain_call_takes_it_only_at_the_power_limit(sizes, is_taken):
    """Its tiles would fill whole waves in all three."""
    assert spec_of(*sizes).borrows_staging == is_taken


def test_a_gate_takes_it_only_if_k_is_long_enough_to_make_up_for_its_epilogue():
    assert spec_of(16384, 16384, 2048, activation="swiglu").pingpong
    assert spec_of(16384, 28672, 4096, activation="swiglu").borrows_staging


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.int8}, {"config": GemmConfig(stream_k=True)}],
    ids=["int8", "stream-K"],
)
def test_other_types_and_a_kernel_that_would_spill_do_not_take_it(options):
    assert spec_of(8192, 38016, 8192, **options).tile[:2] != (256, 192)
