"""What the library chooses, and which configurations it refuses. Nothing here compiles."""

import dataclasses
import math
import random

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.choose.cost import power
from bwkernels.gemm.choose.heuristics import choose, default_configs
from bwkernels.gemm.choose.table import table_for
from bwkernels.gemm.launch.sizes import launch_sizes
from bwkernels.gemm.spec.demands import Demands
from bwkernels.gemm.spec.kernel import Signature
from tests.support import ARCHS, BLACKWELL, HOPPER


def explain(arch, m=4096, n=4096, k=4096, **options):
    a, w = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    return bwkernels.explain(a, w.t(), arch=arch, **options)


def launched(plan):
    """The `Sizes` that a call would hand to its kernel."""
    problem, device, request = plan._question
    seen = problem.swapped() if plan.config.swap_ab else problem
    return launch_sizes(seen, choose(problem, device, request), device)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("swap_ab", [False, True])
def test_a_weight_that_one_band_reads_once_is_the_first_to_leave_l2(arch, swap_ab):
    tile = (128, 256, 64) if arch == HOPPER else (256, 256, 64)
    config = GemmConfig(tile=tile, cluster=(2, 1), swap_ab=swap_ab, max_trim=0)

    def streams(m, n, k):
        sizes = launched(explain(arch, m, n, k, config=config))
        return (sizes.a_streams, sizes.b_streams)[:: -1 if swap_ab else 1]

    assert streams(2048, 16384, 2048) == (False, True)
    for shape in (8192, 16384, 2048), (2048, 16384, 8192), (16384, 2048, 2048), (1024, 2048, 2048):
        assert streams(*shape) == (False, False)


def random_shapes(count):
    generator = random.Random(0)
    sizes = (round(2 ** generator.uniform(0, 16)) for _ in range(3 * count))
    return list(zip(sizes, sizes, sizes, strict=True))


@pytest.mark.parametrize("arch", ARCHS)
def test_plain_calls_choose_among_at_most_40_kernels(arch):
    listed = {explain(arch, config=config)._spec for config in default_configs(arch)}
    chosen = {explain(arch, m, n + 1, 8 * k)._spec for m, n, k in random_shapes(300) if m > 1}
    assert len(listed) <= 40
    assert len(chosen) > 10
    assert chosen <= listed


@pytest.mark.parametrize("arch", ARCHS)
def test_a_plans_config_is_complete_and_reproduces_it(arch):
    for shape in random_shapes(40):
        plan = explain(arch, *shape)
        assert None not in dataclasses.astuple(plan.config)
        assert explain(arch, *shape, config=plan.config) == plan


@pytest.mark.parametrize("arch", ARCHS)
def test_demands_hold_for_every_shape(arch):
    for shape in random_shapes(40):
        paired = explain(arch, *shape, use_2cta=True).config
        assert paired.use_2cta and math.prod(paired.cluster) % 2 == 0
        assert explain(arch, *shape, use_2cta=False).config.cluster == (1, 1)
        invariant = explain(arch, *shape, batch_invariant=True).config
        assert invariant.split_k == 1 and not invariant.stream_k
        limited = explain(arch, *shape, max_sms=3).config
        assert limited.scheduler == "static"
        assert math.prod(limited.cluster) * limited.split_k <= 3


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL, "sm_107a"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("split_k", [None, 2])
def test_batch_invariant_sums_k_in_the_same_steps_for_every_m(arch, dtype, split_k):
    w, steps = torch.empty(2048, 4096 + 320, dtype=dtype, device="meta"), set()
    options = {"batch_invariant": True, "config": GemmConfig(split_k=split_k)}
    for m in (2**i for i in range(15)):
        spec = bwkernels.explain(w.new_empty(m, w.shape[1]), w.t(), arch, **options)._spec
        steps.add((spec.mma_k, spec.split_k, spec.tile[2] if spec.split_k > 1 else None))
    assert len(steps) == 1


def test_blackwell_defaults_follow_the_published_configurations():
    assert explain(BLACKWELL, config=GemmConfig(tile=(256, 256, 64))).config.stages == 6
    assert explain(BLACKWELL, 32, 28672, 4096).config.swap_ab
    for size in (4096, 8192, 16384):
        large = explain(BLACKWELL, size, size, size).config
        assert (large.tile, large.stages, large.scheduler) == ((512, 256, 64), 4, "dynamic")
    assert explain(BLACKWELL, 8192, 8192, 1024).config.tile == (256, 256, 64)


@pytest.mark.parametrize("arch", [BLACKWELL, "sm_103a", "sm_107a"])
@pytest.mark.parametrize("use_2cta", [None, True])
def test_large_blackwell_products_have_mixed_clusters(arch, use_2cta):
    generator = random.Random(0)
    sizes = [[8 * generator.randint(512, 2500) for _ in "mnk"] for _ in range(30)]
    for shape in [(4096, 4096, 4096), (4097, 4104, 4096), *sizes]:
        config = explain(arch, *shape, use_2cta=use_2cta).config
        assert (config.cluster, config.mixed_clusters) == ((2, 2), True)


@pytest.mark.parametrize("formats", [("fp8", "fp8"), ("nvfp4", "nvfp4"), (None, "int8_row")])
def test_large_quantized_products_have_mixed_clusters(formats):
    x = torch.empty(4200, 4096, dtype=torch.bfloat16, device="meta")
    a, w = (bwkernels.quantize(x, format) if format else x for format in formats)
    assert bwkernels.explain(a, w.t(), BLACKWELL).config.mixed_clusters


@pytest.mark.parametrize("sm_count", [6, 10])
def test_a_smaller_product_is_large_for_a_small_gpu(sm_count):
    assert explain(BLACKWELL, 1024, 1024, 1024, sm_count=sm_count).config.mixed_clusters


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (300, 4096, 4096)])
def test_tuning_tries_both_mixed_clusters_and_plain_pairs(shape):
    first = explain(BLACKWELL, *shape).alternatives[:2]
    assert {config.mixed_clusters for config in first} == {False, True}


@pytest.mark.parametrize("shape", [(128, 1024, 4096), (512, 1024, 8192)])
def test_a_b200_runs_a_small_split_product_in_one_wave(shape):
    """Sixteen clusters of eight would suit these best, but a B200 holds only fifteen."""
    spec, _, parts = choose(*explain(BLACKWELL, *shape)._question)
    assert parts.tiles <= {1: 148, 2: 74, 4: 33, 8: 15}[spec.cluster_size]
    eights = explain(BLACKWELL, *shape, config=GemmConfig(tile=(128, 64, 64), split_k=8))
    assert choose(*eights._question).parts.clusters == 15


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (8192, 28672, 4096), (4096, 4096, 4096)])
def test_hopper_draws_the_tiles_of_a_long_product(shape):
    """A fixed schedule would take nearly twice as long beside a kernel that holds a few SMs."""
    assert explain(HOPPER, *shape).config.scheduler == "dynamic"
    assert explain(HOPPER, *shape, max_sms=128).config.scheduler == "static"
    assert explain(HOPPER, *shape, config=GemmConfig(stream_k=True)).config.stream_k


@pytest.mark.parametrize("arch", ARCHS)
def test_the_tiles_of_a_choice_cover_its_problem_with_none_to_spare(arch):
    """Eight values of M share one choice, so this must hold for each of them."""
    for m, n, k in [*random_shapes(60), *((m, 4096, 4096) for m in range(120, 140))]:
        spec, _, parts = choose(*explain(arch, m, n, 8 * k, config=GemmConfig(taper=0))._question)
        sides = zip((n, m) if spec.swap_ab else (m, n), spec.cluster_tile(parts.width), strict=True)
        assert [parts.tiles_m, parts.tiles_n] == [math.ceil(size / tile) for size, tile in sides]


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
@pytest.mark.parametrize(("columns", "bands"), [(11, [11]), (18, [9, 9]), (26, [9, 9, 8])])
def test_no_band_of_many_waves_is_left_narrow(arch, columns, bands):
    tile = (128, 256, 64) if arch == HOPPER else (256, 256, 64)
    config = GemmConfig(tile=tile, cluster=(2, 1), swap_ab=False, max_trim=0)
    width = explain(arch, 65536, 256 * columns, 1024, config=config).config.swizzle
    assert [min(width, columns - start) for start in range(0, columns, width)] == bands


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize(("m", "n"), [(65536, 6144), (6144, 65536)])
def test_beside_two_matrices_one_band_takes_an_operand_that_stays_in_l2(arch, swap_ab, m, n):
    tile = (128, 256, 64) if arch == HOPPER else (256, 256, 64)
    config = GemmConfig(tile=tile, cluster=(2, 1), swap_ab=swap_ab, max_trim=0)
    matrix = torch.empty(m, n, dtype=torch.bfloat16, device="meta")
    fused = {"activation": lambda x, y, z: x * y + z, "extras": (matrix, matrix)}

    def band(k, **options):
        return explain(arch, m, n, k, config=config, **options).config.swizzle

    assert band(1024, **fused) == 6144 // 256 > max(band(8192, **fused), band(1024))


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
def test_beside_two_matrices_l2_is_asked_to_keep_the_operand_that_each_wave_reads_again(arch):
    def stays(m, n, matrices, dtype=torch.bfloat16):
        extras = [torch.empty(m, n, dtype=dtype, device="meta")] * matrices
        function = (lambda x, y, z: x * y + z) if matrices == 2 else torch.mul
        config = GemmConfig(tile=(128, 128, 64), cluster=(1, 1))
        sizes = launched(
            explain(arch, m, n, 1024, activation=function, extras=extras, config=config)
        )
        return sizes.a_stays, sizes.b_stays

    assert stays(16384, 3072, 2) == stays(3072, 16384, 2)[::-1] == (False, True)
    assert stays(16384, 3072, 1, torch.float32) == (False, True)
    assert stays(16384, 3072, 1) == stays(1024, 1024, 2) == (False, False)


@pytest.mark.parametrize(
    ("shape", "changes"),
    [((4096, 1536, 14336), True), ((1024, 7168, 14336), False), ((8192, 3072, 4096), False)],
)
def test_near_the_power_limit_only_the_largest_tile_changes_a_choice(monkeypatch, shape, changes):
    def tile():
        ranking = heuristics.ranked(*explain(HOPPER, *shape)._question)
        return ranking.choice(ranking.in_order()[0], GemmConfig()).spec.tile

    near = tile()
    monkeypatch.setattr(power, "is_near_limit", lambda problem: False)
    assert tile() != (256, 192, 64) and near == ((256, 192, 64) if changes else tile())


def test_run_time_fields_share_one_table():
    signature = Signature(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    configs = GemmConfig(), GemmConfig(swizzle=3, raster="n"), GemmConfig(prefetch=1)
    assert len({id(table_for(Demands(HOPPER, signature, config))) for config in configs}) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_few_rows_swap_the_operands_and_few_tiles_split_k(arch):
    config = explain(arch, 8, 256, 7168).config
    assert config.swap_ab and config.split_k > 1


def test_tiles_are_ordered_by_gpc_only_where_the_gpcs_are_known():
    shape = 450, 2048, 8192  # One wave of small tiles, which the GPCs' links to L2 hold up.
    assert explain(HOPPER, *shape).config.gpc_order
    assert not explain(HOPPER, *shape, config=GemmConfig(gpc_order=False)).config.gpc_order
    assert not explain(HOPPER, *shape, config=GemmConfig(swizzle=8)).config.gpc_order
    assert not explain(HOPPER, *shape, sm_count=114).config.gpc_order
    assert not explain(HOPPER, 8192, 8192, 8192).config.gpc_order
    plan = explain(BLACKWELL, *shape)
    assert not plan.config.gpc_order
    assert any(config.gpc_order for config in plan.alternatives[:8])


@pytest.mark.parametrize("arch", ARCHS)
def test_a_plans_config_still_works_with_another_tile(arch):
    """Its trims, which suit the tile that it had, give way."""
    for shape in random_shapes(40):
        config = explain(arch, *shape, use_2cta=False).config
        other = dataclasses.replace(config, tile=(128, 16, 64), stages=None)
        assert explain(arch, *shape, config=other).config.tile == (128, 16, 64)


def test_adding_c_avoids_the_tiles_that_would_spill():
    shape = 4096, 32768, 512
    c = torch.empty(shape[:2], dtype=torch.bfloat16, device="meta")
    assert explain(HOPPER, *shape)._spec.accumulators > 192
    assert explain(HOPPER, *shape, c=c)._spec.accumulators <= 192


def test_every_n_that_the_hardware_allows_is_accepted():
    for m, two, step in ((256, True, 16), (128, True, 16), (128, False, 8), (64, False, 8)):
        for n in range(step, 257, step):
            config = explain(BLACKWELL, use_2cta=two, config=GemmConfig(tile=(m, n, 64))).config
            assert config.tile == (m, n, 64) and config.stages >= 4


@pytest.mark.parametrize(
    ("arch", "fields", "options", "reason"),
    [
        (BLACKWELL, {"cluster": (1, 2)}, {"use_2cta": True}, "no pair"),
        (BLACKWELL, {"tile": (256, 256, 64), "cluster": (3, 1)}, {}, "no pair"),
        (BLACKWELL, {"tile": (256, 256, 64), "stages": 8}, {}, "shared memory.*at most 6 stages"),
        (BLACKWELL, {"tile": (1024, 256, 64)}, {}, "tensor memory"),
        (BLACKWELL, {"tile": (256, 24, 64)}, {}, "n must be 16, 32"),
        (BLACKWELL, {"tile": (256, 256, 64)}, {"use_2cta": False}, "m must be"),
        (BLACKWELL, {"tile": (128, 128, 24)}, {}, "k must be"),
        (BLACKWELL, {"cluster": (4, 2), "split_k": 2}, {}, "at most 8"),
        (BLACKWELL, {"weight_stationary": True}, {"use_2cta": True}, "contradicts"),
        (BLACKWELL, {"scheduler": "dynamic"}, {"max_sms": 8}, "max_sms needs"),
        (BLACKWELL, {"pingpong": True}, {}, "sm_90a only"),
        (BLACKWELL, {"use_2cta": False}, {"use_2cta": True}, "contradicts"),
        # The reason lies in what the caller gave, and not in a tile that the library tried.
        (BLACKWELL, {"pingpong": True}, {"use_2cta": False}, "sm_90a only"),
        (BLACKWELL, {"acc_dtype": torch.float16}, {"max_sms": 1}, "acc_dtype must be"),
        (BLACKWELL, {"scheduler": "dynamic"}, {"max_sms": 1}, "max_sms needs"),
        (BLACKWELL, {"split_k": 9}, {}, "makes 9 CTAs"),
        (BLACKWELL, {"stages": 12}, {"use_2cta": False}, "at most 11 stages"),
        (BLACKWELL, {"stages": 40}, {"use_2cta": True}, "shared memory.*use at most"),
        (HOPPER, {"stages": 12}, {"max_sms": 1}, "at most 11 stages"),
        (HOPPER, {"cluster": (1, 1)}, {"use_2cta": True}, "no pair"),
        (HOPPER, {"tile": (256, 256, 64)}, {}, "registers"),
        (HOPPER, {"tile": (128, 256, 64), "stages": 5}, {}, "shared memory"),
        (HOPPER, {"stream_k": True}, {"batch_invariant": True}, "contradicts"),
        (HOPPER, {"stream_k": True, "scheduler": "dynamic"}, {}, "needs scheduler"),
        (HOPPER, {}, {"use_2cta": True, "max_sms": 1}, "less than one cluster"),
        ("sm_80", {}, {}, "arch must be"),
    ],
)
def test_a_configuration_that_cannot_work_says_why(arch, fields, options, reason):
    with pytest.raises(ValueError, match=reason):
        explain(arch, config=GemmConfig(**fields), **options)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tile": (128, 128)}, ValueError),
        ({"tile": (128, 128, 64.0)}, TypeError),
        ({"cluster": 2}, TypeError),
        ({"cluster": (0, 1)}, ValueError),
        ({"swizzle": 0}, ValueError),
        ({"split_k": True}, TypeError),
        ({"scheduler": "clc"}, ValueError),
        ({"swap_ab": 1}, TypeError),
        ({"acc_dtype": "float32"}, TypeError),
    ],
)
def test_a_bad_field_is_named(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        GemmConfig(**fields)


def test_a_config_is_frozen_and_hashable():
    config = GemmConfig(tile=[128, 128, 64])
    assert {config: 1}[GemmConfig(tile=(128, 128, 64))] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stages = 2
