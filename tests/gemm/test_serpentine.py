"""Launches in which every other wave takes K from its end to its start."""

import dataclasses

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig, quantize
from bwkernels.gemm import api
from bwkernels.gemm.choose import heuristics
from tests.gemm import test_gated
from tests.gemm.test_heuristics import explain
from tests.gemm.test_kernels import BF16, FP32, PAIR, SINGLE, case, check, extent
from tests.gemm.test_taper import one_wave_high
from tests.support import ARCHS, BLACKWELL, HOPPER, exact_product, integers, operands, wide

TURNING = {"scheduler": "dynamic", "stages": 3, "serpentine": True}
CASES = [
    case(BLACKWELL, "nt", (256, 64, 32), (2, 1), **PAIR, **TURNING),
    wide(case(BLACKWELL, "tn", (512, 128, 32), (2, 1), BF16, FP32, **PAIR, **TURNING)),
    wide(case(BLACKWELL, "nt", (256, 64, 32), (2, 2), **PAIR, **TURNING, mixed_clusters=True)),
    wide(case(BLACKWELL, "nn", (128, 64, 32), (1, 2), **SINGLE, **TURNING, swap_ab=True)),
    case(HOPPER, "nt", (64, 64, 32), (2, 1), **TURNING),
    wide(case(HOPPER, "tn", (64, 64, 32), (1, 2), BF16, FP32, **TURNING, pingpong=True)),
    wide(case(HOPPER, "nt", (256, 192, 64), (1, 2), **TURNING | {"stages": 4}, max_trim=32)),
]


def small_config(target, **fields):
    rows = 64 if target.arch == HOPPER else 256
    return GemmConfig(tile=(rows, 64, 32), cluster=(2, 1), **PAIR | TURNING | fields)


def three_waves(target, config):
    height, width = extent(target, dataclasses.replace(config, swap_ab=False))
    sides = one_wave_high(target, config, height), 3 * width - 8
    return sides[::-1] if config.swap_ab else sides


@pytest.mark.sanitize
@pytest.mark.parametrize(("target", "config", "layout", "dtype", "out"), CASES, indirect=["target"])
def test_both_directions_are_exact(target, config, layout, dtype, out):
    """A reversed tile begins with the partial block, whether K takes the ring round or not."""
    for seed, k in enumerate((7 * config.tile[2] - 8, 2 * config.tile[2] - 8)):
        with target.seeded(seed):
            check(target, *three_waves(target, config), k, layout, dtype, out, config=config)


@pytest.mark.parametrize("serpentine", [False, True])
def test_every_other_wave_adds_its_blocks_backwards(target, serpentine):
    """The blocks give 1, 2**80 and -2**80. The 1 survives only if it is added last."""
    config = small_config(target, serpentine=serpentine, raster="m", swizzle=1, gpc_order=False)
    m, n = three_waves(target, config)
    a, b = torch.zeros(m, 96, dtype=BF16), torch.ones(n, 96, dtype=BF16)
    a[:, ::32] = torch.tensor([1, 2**80, -(2**80)], dtype=BF16)
    out = bwkernels.gemm(target.put(a), target.put(b).t(), config=config)
    expected = torch.zeros(m, n, dtype=torch.float64)
    expected[:, 64:128] = serpentine
    target.check_equal(out, expected)


@pytest.mark.wide
def test_a_gated_weight_turns_too(target):
    config = small_config(target)
    m, n = three_waves(target, config)
    test_gated.check(target, m, n // 2 + 1, 152, "up first", config=config)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("target", "format", "depth"),
    [(BLACKWELL, "mxfp8", 128), ("sm_103a", "mxfp4", 256)],
    indirect=["target"],
)
def test_block_scales_turn_with_their_blocks(target, format, depth):
    """On B300 an MMA also reaches from one stage into the next, here from the partial block."""
    config = GemmConfig(tile=(256, 128, depth), cluster=(2, 1), **PAIR, **TURNING)
    m, n = three_waves(target, dataclasses.replace(config, tile=(256, 128, 64)))
    k = 4 * depth - 32
    powers = 2.0 ** (torch.arange(k) // depth)  # So that each block of K has scales of its own.
    a, b = (integers(m, k) * powers).to(BF16), integers(n, k)
    x, w = (quantize(target.put(each), format) for each in (a, b))
    out = bwkernels.gemm(x, w.t(), out_dtype=FP32, config=config)
    target.check_equal(out, exact_product(x.dequantize(), w.dequantize().t()))


@pytest.mark.wide
def test_the_parts_of_a_stack_along_k_are_met_backwards(target):
    config = small_config(target)
    m, n = three_waves(target, config)
    a, parts = integers(m, 384), [integers(lines, n) for lines in (128, 256)]
    first, second = map(target.put, parts)
    out = api.gemm(target.put(a), first, b_rest=(second,), config=config)
    target.check_equal(out, exact_product(a, torch.cat(parts)))


@pytest.mark.parametrize("arch", ARCHS)
def test_the_library_turns_only_where_a_wave_outgrows_l2(arch):
    def turns(*shape, **arguments):
        return explain(arch, *shape, **arguments).config.serpentine

    assert turns(16384, 16384, 16384) and turns(16384, 16384, 16384, use_2cta=True)
    assert not turns(16384, 16384, 512)
    assert not turns(1024, 1024, 65536)  # A single wave.


@pytest.mark.parametrize("arch", ARCHS)
def test_a_caller_who_may_count_on_the_order_keeps_it(arch):
    shape = (16384,) * 3
    for arguments in ({"batch_invariant": True}, {"config": GemmConfig(split_k=1, stream_k=False)}):
        plan = explain(arch, *shape, **arguments)
        assert plan.config.serpentine is False
        assert not any(x.serpentine for x in heuristics.alternatives(*plan._question))
    with pytest.raises(ValueError, match="batch_invariant=True contradicts serpentine=True"):
        explain(arch, *shape, batch_invariant=True, config=GemmConfig(serpentine=True))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_kernel_whose_other_warps_count_the_blocks_does_not_turn(arch):
    a, b = (x.to("meta") for x in operands(256, 256, 256))
    config = GemmConfig(scheduler="dynamic", serpentine=True)
    for weight in ("int4", "fp8_block"):
        assert not bwkernels.explain(
            a, quantize(b.t(), weight).t(), arch, config=config
        ).config.serpentine
