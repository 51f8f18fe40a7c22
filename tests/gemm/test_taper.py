"""Launches whose later tiles are narrower than their first ones."""

import dataclasses
import math

import pytest

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.choose import heuristics
from tests.gemm import test_gated
from tests.gemm.test_heuristics import explain, launched, random_shapes
from tests.gemm.test_kernels import BF16, FP32, PAIR, SINGLE, case, check, extent
from tests.pytorch.support import draw, reference
from tests.support import ARCHS, BLACKWELL, HOPPER, operands, wide

DRAWN = {"scheduler": "dynamic", "stages": 3, "max_trim": 48}
CASES = [
    case(BLACKWELL, "nt", (256, 128, 32), (2, 1), **PAIR, **DRAWN),
    wide(case(BLACKWELL, "tn", (512, 128, 32), (2, 1), BF16, FP32, **PAIR, **DRAWN)),
    wide(case(BLACKWELL, "nt", (256, 128, 32), (4, 1), **PAIR, **DRAWN, swap_ab=True)),
    wide(case(BLACKWELL, "nt", (256, 128, 32), (2, 2), **PAIR, **DRAWN, mixed_clusters=True)),
    wide(case(BLACKWELL, "nn", (128, 128, 32), (1, 2), **SINGLE, **DRAWN)),
    case(HOPPER, "nt", (128, 128, 32), (2, 1), **DRAWN),
    wide(case(HOPPER, "tn", (64, 128, 32), (1, 2), BF16, FP32, **DRAWN, pingpong=True)),
    wide(case(HOPPER, "nt", (128, 144, 32), (2, 1), **DRAWN, pingpong=True, swap_ab=True)),
    wide(case(HOPPER, "nt", (256, 192, 64), (1, 2), scheduler="dynamic", max_trim=48)),
]


def one_wave_high(target, config, height):
    """So many rows that each column of tiles is a wave, and each cluster meets both widths."""
    plan = explain(target.arch, config=config, sm_count=target.sm_count)
    return heuristics.choose(*plan._question).parts.clusters * height - 5


def small_config(target, **fields):
    rows = 64 if target.arch == HOPPER else 256
    return GemmConfig(tile=(rows, 128, 32), cluster=(2, 1), **DRAWN | fields)


@pytest.mark.sanitize
@pytest.mark.parametrize(("target", "config", "layout", "dtype", "out"), CASES, indirect=["target"])
def test_tiles_of_two_widths_are_exact(target, config, layout, dtype, out):
    height, _ = extent(target, dataclasses.replace(config, swap_ab=False))
    along = config.cluster[1]
    # The last slice of B is whole, or has only a few rows, or its rows are no multiple of 16 bytes.
    for seed, (trim, taper, spare) in enumerate([(0, 16, 0), (16, 32, 40), (0, 48, 27)]):
        own = dataclasses.replace(config, trim=trim, taper=taper, raster="mn"[seed % 2], swizzle=2)
        wide_columns, width = (1 if spare else 2), config.tile[1] - trim
        columns = along * (wide_columns * width + 2 * (width - taper)) - spare
        sides = one_wave_high(target, config, height), columns
        m, n = sides[::-1] if config.swap_ab else sides
        sizes = launched(explain(target.arch, m, n, 256, config=own, sm_count=target.sm_count))
        assert (sizes.taper, sizes.wide_tiles) == (taper, wide_columns * along)
        with target.seeded(seed):
            check(target, m, n, 7 * config.tile[2] - 3, layout, dtype, out, config=own)


@pytest.mark.wide
def test_a_cluster_may_begin_with_a_narrow_tile(target):
    """Its last columns then hold no earlier tile's sums. A batch tapers too, if it is asked to."""
    config = small_config(target, trim=0, taper=32)
    assert explain(target.arch, 100, 200, 64, config=config).config.taper == 32
    check(target, 100, 200, 64, config=config)
    check(target, 100, 200, 64, batch=(3,), config=config)


@pytest.mark.wide
def test_a_narrow_tile_may_load_all_of_the_last_one(target):
    """In a pair, the peer's rows then start before the edge, where a wide tile's would not."""
    config = small_config(target, trim=0, taper=64, max_trim=64)
    assert explain(target.arch, 100, 264, 256, config=config).config.taper == 64
    check(target, 100, 264, 256, config=config)


@pytest.mark.parametrize("columns", [153, wide(160), wide(161)])
def test_a_gated_weight_is_tapered_in_whole_groups(target, columns):
    """With 161 columns the last tile is nearly empty, and the one before loads past the end."""
    options = {"config": small_config(target, trim=0, taper=32)}
    a, b = operands(70, 2 * columns, 160)
    assert bwkernels.explain(a, b, target.arch, activation="reglu", **options).config.taper == 32
    test_gated.check(target, 70, columns, 160, "up first", **options)


@pytest.mark.parametrize("columns", [312, wide(309)])
def test_a_narrow_tile_leaves_its_neighbours_c_alone(target, columns):
    """In place, a load of c beyond the tile would race with the next tile's stores."""
    a, b = map(target.put, operands(70, columns, 64))
    bias, c = draw(target, columns), draw(target, 70, columns)
    expected = reference(a, b, bias=bias, c=c)
    options = {"bias": bias, "c": c, "out": c, "config": small_config(target, trim=0, taper=16)}
    assert bwkernels.explain(a, b, target.arch, **options).config.taper == 16
    target.check_equal(bwkernels.gemm(a, b, **options), expected)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_library_tapers_only_where_that_saves_time(arch):
    def taper(m, n, k=4096, **fields):
        tile = (128, 256, 64)
        config = GemmConfig(tile=tile, cluster=(1, 1), scheduler="dynamic", max_trim=56, **fields)
        sizes = launched(explain(arch, m, n, k, sm_count=132, config=config))
        return sizes.width, sizes.taper, sizes.wide_tiles

    assert taper(2048, 16384) == (256, 8, 2)
    assert taper(2048, 16384, 128256) == (256, 0, 0)  # The clusters would drift too far apart.
    assert taper(2048, 66 * 256) == (256, 0, 0)
    assert taper(2048, 2048) == (256, 0, 0)  # In one wave, a single wide tile sets the time.
    assert taper(2048, 16384, taper=0)[1:] == taper(2048, 16384, trim=0)[1:] == (0, 0)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_taper_is_an_upper_bound(arch):
    def found(**fields):
        fields = {"tile": (128, 128, 64), "cluster": (1, 1), "scheduler": "dynamic"} | fields
        config = explain(arch, 128, 1000, config=GemmConfig(**fields)).config
        return config.taper, config.max_trim

    assert found(trim=8, taper=20) == (16, 24)
    assert found(trim=8, taper=40, max_trim=24) == (16, 24)
    assert found(trim=0, taper=16, scheduler="static")[0] == 0
    assert found(trim=0, taper=16, tile=(128, 128, 128))[0] == 0


@pytest.mark.parametrize("arch", ARCHS)
def test_a_tapered_choice_covers_the_result_in_as_many_waves_and_can_be_repeated(arch):
    tapered = 0
    for m, n, k in random_shapes(600):
        plan = explain(arch, m + 1000, n + 1000, k)
        if not (config := plan.config).taper:
            continue
        tapered += 1
        sizes, again = launched(plan), explain(arch, m + 1000, n + 1000, k, config=config)
        uniform = dataclasses.replace(config, taper=0)
        before = launched(explain(arch, m + 1000, n + 1000, k, config=uniform))
        height, width = plan._spec.cluster_tile(sizes.width - sizes.taper)
        columns = sizes.units // math.ceil(sizes.m / height)
        covered = columns * width + sizes.wide_tiles * sizes.taper
        room = plan._question[1].resident_clusters(plan._spec.dealt_size)
        assert launched(again) == sizes
        assert covered - width < sizes.n <= covered
        if not config.mixed_clusters:
            assert math.ceil(sizes.units / room) == math.ceil(before.units / room)
    assert tapered > 20
