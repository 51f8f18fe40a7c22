"""Both kernels are exact across configurations, layouts, ragged shapes and schedules."""

import contextlib
import dataclasses
import math

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.describe import copies
from tests.support import BLACKWELL, HOPPER, exact_product, operands, wide

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def case(arch, layout, tile, cluster, dtype=BF16, out_dtype=None, **fields):
    config = GemmConfig(tile=tile, cluster=cluster, **fields)
    words = [arch, layout, "x".join(map(str, tile)), "x".join(map(str, cluster))]
    name = "-".join(words + [f"{key}={value}" for key, value in fields.items()])
    return pytest.param(arch, config, layout, dtype, out_dtype or dtype, id=name)


PAIR, SINGLE = {"use_2cta": True}, {"use_2cta": False}
CASES = [
    case(BLACKWELL, "nt", (256, 256, 64), (2, 1), **PAIR),
    case(BLACKWELL, "tn", (256, 208, 64), (4, 2), FP16, **PAIR),
    wide(case(BLACKWELL, "nn", (256, 48, 128), (2, 2), BF16, FP32, **PAIR, scheduler="static")),
    case(BLACKWELL, "tt", (128, 256, 64), (4, 1), **PAIR),  # Layout B
    wide(case(BLACKWELL, "nt", (128, 16, 32), (2, 1), FP16, BF16, **PAIR, stages=3)),
    wide(case(BLACKWELL, "nn", (512, 256, 64), (2, 1), **PAIR)),
    wide(case(BLACKWELL, "tn", (128, 64, 64), (1, 1), BF16, FP16, **SINGLE)),
    wide(case(BLACKWELL, "nt", (128, 32, 16), (2, 2), **SINGLE)),
    case(BLACKWELL, "tt", (64, 64, 64), (3, 2), **SINGLE),  # Layout F
    wide(case(BLACKWELL, "nn", (64, 24, 64), (1, 2), BF16, FP32, **SINGLE, swap_ab=True)),
    case(BLACKWELL, "nt", (128, 8, 128), (1, 1), **SINGLE, swap_ab=True, split_k=4),
    wide(case(BLACKWELL, "tn", (128, 112, 64), (2, 1), **PAIR, split_k=3)),
    case(HOPPER, "nt", (128, 256, 64), (2, 1)),
    wide(case(HOPPER, "tn", (256, 168, 64), (1, 2), FP16, scheduler="dynamic")),
    wide(case(HOPPER, "nn", (128, 208, 64), (2, 1), pingpong=True)),
    case(HOPPER, "tt", (64, 40, 32), (1, 1), BF16, FP32, pingpong=True, scheduler="dynamic"),
    case(HOPPER, "nt", (192, 96, 64), (2, 2), FP16, BF16, stages=3),
    wide(case(HOPPER, "tn", (64, 64, 16), (4, 2), BF16, FP16)),
    wide(case(HOPPER, "nn", (128, 24, 128), (1, 3), BF16, FP32, swap_ab=True)),
    case(HOPPER, "nt", (64, 8, 128), (1, 1), swap_ab=True, split_k=8),
    wide(case(HOPPER, "tt", (128, 112, 64), (2, 1), split_k=3, scheduler="dynamic")),
    wide(case(HOPPER, "nt", (128, 256, 64), (2, 1), stream_k=True)),
    case(HOPPER, "tn", (128, 64, 64), (1, 1), BF16, FP32, stream_k=True),
]
SPLIT = [entry for entry in CASES if "split_k" in entry.id or "stream_k" in entry.id]


def check(target, m, n, k, layout="nt", dtype=BF16, out_dtype=BF16, batch=(), **options):
    """The result is exact, and the NaNs on every side of it are untouched."""
    a, b = map(target.put, operands(m, n, k, layout, dtype, batch))
    frame = target.poisoned(*batch, m + 2, -(-n // 8) * 8 + 16, dtype=out_dtype)
    expected = frame.clone()
    expected[..., 1:-1, 8 : 8 + n] = exact_product(a, b).float()
    out = frame[..., 1:-1, 8 : 8 + n]
    assert bwkernels.gemm(a, b, out=out, **options) is out
    target.check_equal(frame, expected)


def extent(target, config):
    """The rows and columns of the result that one cluster covers."""
    pair = config.use_2cta and target.arch != HOPPER
    size = (
        config.tile[0] * config.cluster[0] // (1 + bool(pair)),
        config.tile[1] * config.cluster[1],
    )
    return size[::-1] if config.swap_ab else size


@pytest.mark.sanitize
@pytest.mark.parametrize(("target", "config", "layout", "dtype", "out"), CASES, indirect=["target"])
def test_configuration_is_exact(target, config, layout, dtype, out):
    rows, columns = extent(target, config)
    depth = config.tile[2] * (config.split_k or 1)
    # Several tiles for each cluster, and rings that wrap in the middle of one.
    across = 2 if target.emulated else 13
    shapes = [
        ((across + 1) * rows - 5, across * columns - 8, 7 * depth - 3),
        (rows + 1, columns + 3, 2 * depth + 1),  # TMA cannot store this one.
        (1, 1, 1),
    ]
    for seed, shape in enumerate(shapes):
        with target.seeded(seed):
            check(target, *shape, layout, dtype, out, config=config)


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
@pytest.mark.parametrize("k", [wide(0), 64, wide(6 * 64), 7 * 64])
def test_the_largest_tile_hands_over_to_the_next_at_any_k(target, k):
    """It looks ahead during its last MMAs, and keeps its staging slot only into a long tile."""
    config = GemmConfig(tile=(256, 192, 64), cluster=(1, 1), scheduler="dynamic", max_trim=32)
    check(target, 200, 2 * 192 + 8, k, config=config, max_sms=1)


@pytest.mark.wide
def test_more_splits_than_pieces_over_several_tiles(target):
    """A 64 x 16 tile has four pieces, so half of these CTAs only send."""
    config = GemmConfig(tile=(64, 16, 128), swap_ab=True, split_k=8)
    for seed in range(4):
        with target.seeded(seed):
            check(target, 1, 264 if target.emulated else 8200, 2048, config=config)


@pytest.mark.parametrize("use_2cta", [True, False])
def test_forced_cta_count_holds_for_every_shape(target, use_2cta):
    config = GemmConfig(tile=(128, 64, 64))
    for m in (1, 128, 129, 384):  # An odd number of CTA tiles leaves half a pair idle.
        check(target, m, 72, 136, use_2cta=use_2cta, config=config)
        if target.emulated:
            launch = target.run.launches[-1]
            assert math.prod(launch.cluster) == 1 + use_2cta
            mark = "multicast::cluster" if target.arch == HOPPER else "tcgen05.mma.cta_group::2"
            assert any(mark in opcode for opcode in launch.opcodes) == use_2cta


@pytest.mark.parametrize("raster", ["m", "n"])
@pytest.mark.parametrize("swizzle", [wide(1), wide(2), 3, wide(1000)])
def test_swizzle_covers_every_tile(target, swizzle, raster):
    config = GemmConfig(tile=(128, 64, 64), swizzle=swizzle, raster=raster)
    check(target, 640, 300, 64, use_2cta=True, config=config)


@pytest.mark.parametrize("scheduler", ["static", wide("dynamic")])
def test_gpc_order_covers_every_tile_and_forgoes_the_early_start(target, scheduler):
    config = GemmConfig(tile=(128, 64, 64), cluster=(2, 1), stages=3, scheduler=scheduler)
    for ordered, m in ((True, 256 * 3), (True, 256 * 7), (False, 256)):
        emulation = bwkernels.emulate(target.arch, sm_count=132, strict=True)
        with emulation if target.emulated else contextlib.nullcontext() as run:
            check(target, m, 64 * 11, 64, config=dataclasses.replace(config, gpc_order=ordered))
        assert not target.emulated or run.launches[-1].overlaps_previous != ordered


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
def test_phases_hold_over_many_waves(target, scheduler):
    config = GemmConfig(tile=(128, 64, 64), cluster=(2, 1), stages=3, scheduler=scheduler)
    for seed, k_blocks in enumerate((1, 2, 4, 5)):
        with target.seeded(seed) as run:
            check(target, 256, 64 * 4 * target.sm_count, 64 * k_blocks, config=config)
        if target.emulated and target.arch == BLACKWELL and scheduler == "dynamic":
            assert run.launches[-1].stolen > 0


def test_batches_share_one_launch_along_x(target):
    config = GemmConfig(tile=(128, 64, 64))
    check(target, 130, 72, 80, batch=(2, 3), use_2cta=True, config=config)
    if target.emulated:
        (launch,) = target.run.launches
        assert tuple(launch.grid[1:]) == (1, 1)


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
@pytest.mark.parametrize("waves", [0.1, 0.3, 0.5, 0.8, 1.0, 1.3, 2.5])
def test_stream_k_shares_out_any_last_wave(target, waves):
    config = GemmConfig(tile=(128, 64, 64), cluster=(1, 1), stream_k=True)
    tiles = math.ceil(waves * target.sm_count)
    for seed, k in enumerate((64 * 23 - 7, 64 * 5)):
        with target.seeded(seed):
            check(target, 128, 64 * tiles, k, "tn", BF16, FP32, config=config)


@pytest.mark.parametrize(("target", "config", "layout", "dtype", "out"), SPLIT, indirect=["target"])
def test_split_sums_have_the_same_bits_in_every_run(target, config, layout, dtype, out):
    rows, columns = extent(target, config)
    a, b = operands(rows, columns, 2048, layout, dtype)
    a, b = target.put(a.normal_()), target.put(b.normal_())
    results = []
    for seed in range(3 if target.emulated else 50):
        with target.seeded(seed):
            results.append(bwkernels.gemm(a, b, out_dtype=out, config=config))
    target.check_close(results[0], exact_product(a, b), rtol=2**-7, atol=1e-2)
    for result in results[1:]:
        target.check_equal(result, results[0])


def test_batch_invariant_rows_do_not_depend_on_m(target):
    sizes = (1, 40, 300) if target.emulated else (1, 8, 17, 64, 100, 300, 1332, 4096)
    n, k = (136, 512) if target.emulated else (1280, 8192)
    a, w = (target.put(torch.randn(rows, k).bfloat16()) for rows in (sizes[-1], n))
    whole = bwkernels.gemm(a, w.t(), batch_invariant=True)
    target.check_close(whole, exact_product(a, w.t()), rtol=2**-7, atol=1e-2)
    for m in sizes[:-1]:
        target.check_equal(bwkernels.gemm(a[-m:], w.t(), batch_invariant=True), whole[-m:])


@pytest.mark.parametrize("max_sms", [1, 3])
def test_max_sms_bounds_the_grid(target, max_sms):
    check(target, 520, 200, 64, max_sms=max_sms, config=GemmConfig(tile=(128, 64, 64)))
    if target.emulated:
        launch = target.run.launches[-1]
        assert math.prod(launch.grid) <= max_sms
        assert not any("clusterlaunchcontrol" in opcode for opcode in launch.opcodes)


def test_a_call_sees_what_the_one_before_wrote(target):
    """Under dependent launch, each kernel starts while its operand is still being written."""
    size, config = 256 if target.emulated else 2048, GemmConfig(tile=(128, 64, 64))
    start = target.put(operands(size, size, size)[0])
    shift = target.put(torch.eye(size, dtype=BF16).roll(1, 0))
    steps, x = 2 if target.emulated else 200, start
    for _ in range(steps):
        x = bwkernels.gemm(x, shift.t(), use_2cta=True, config=config)
    target.check_equal(x, start.roll(steps, 1))


@pytest.mark.sanitize
def test_large_unaligned_operand_is_padded_by_our_kernel(target, monkeypatch):
    monkeypatch.setattr(copies, "_OWN_KERNEL_FROM", 0)
    a, b = operands(67, 40, 601)
    a, b = target.put(a.contiguous()), target.put(b)
    result = bwkernels.gemm(a, b, use_2cta=True, config=GemmConfig(tile=(128, 64, 64)))
    target.check_equal(result, exact_product(a, b))
    assert not target.emulated or len(target.run.launches) == 2
