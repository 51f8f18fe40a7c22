"""Products of `fp8_group` and `fp8_block`, whose float32 scales are applied at each 128 of K."""

import math

import pytest
import torch

import bwkernels
from bwkernels import Gated, GemmConfig, QuantizedTensor
from bwkernels.gemm import api
from tests.gemm.test_groups import reference
from tests.support import BLACKWELL, HOPPER, exact_product, integers, wide

GROUP, BLOCK = "fp8_group", "fp8_block"
E4M3, E5M2, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32
PAIR = (2, 1)
FEW_ROWS = GemmConfig(tile=(64, 16, 256), swap_ab=True, split_k=2)


def scaled(target, format, *shape, dtype=E4M3, by_columns=False, scales=None):
    """A quantized (..., rows, K), and its values. NaN surrounds its elements and its scales.

    The scales are no powers of two, but so small that all sums are exact.
    """
    *batch, rows, k = shape
    down = 128 if format == BLOCK else 1
    size = (*batch, -(-rows // down), -(-k // 128))
    scales = torch.randint(1, 8, size) / 4 if scales is None else scales(size)
    data = torch.randint(-2, 3, shape).float()
    by_row = scales[..., torch.arange(rows) // down, :]
    values = data.double() * by_row[..., torch.arange(k) // 128]
    stored = _among_nans(scales.mT, 1, 3).mT if by_columns else _among_nans(scales, 1, 3)
    data = _among_nans(data.to(dtype), 16, 16 + -k % 16)
    return QuantizedTensor(target.put(data), target.put(stored), format), values


def _among_nans(matrix, before, after):
    room = torch.nn.functional.pad(matrix.float(), (before, after, 1, 1), value=math.nan)
    return room.to(matrix.dtype)[..., 1:-1, before : before + matrix.shape[-1]]


def case(arch, a, b, **config):
    words = [arch, a[4:], b[4:], *(f"{key}={value}" for key, value in config.items())]
    return pytest.param(arch, a, b, GemmConfig(**config), id="-".join(words).replace(" ", ""))


@pytest.mark.parametrize(
    ("target", "a_format", "b_format", "config"),
    [
        case(HOPPER, GROUP, BLOCK, tile=(128, 192, 128), cluster=PAIR),
        case(HOPPER, GROUP, GROUP, tile=(128, 144, 128)),
        case(BLACKWELL, GROUP, BLOCK, tile=(256, 192, 128), cluster=PAIR),
        wide(case(HOPPER, GROUP, BLOCK, tile=(128, 256, 128), stream_k=True)),
        wide(case(HOPPER, GROUP, BLOCK, tile=(192, 128, 128), scheduler="dynamic")),
        wide(case(HOPPER, GROUP, BLOCK, tile=(64, 104, 256), pingpong=True)),
        wide(case(HOPPER, GROUP, BLOCK, tile=(128, 64, 128), pingpong=True)),
        wide(case(HOPPER, GROUP, BLOCK, tile=(128, 128, 128), split_k=3)),
        wide(case(HOPPER, GROUP, GROUP, tile=(128, 192, 128), cluster=(1, 2))),
        wide(case(HOPPER, GROUP, GROUP, tile=(128, 192, 128), stream_k=True)),
        wide(case(HOPPER, GROUP, GROUP, tile=(128, 240, 128))),  # Its runs cut a vector of scales.
        wide(case(HOPPER, GROUP, GROUP, tile=(64, 104, 128))),
        wide(case(HOPPER, BLOCK, GROUP, tile=(256, 64, 128), split_k=2)),
        wide(case(HOPPER, BLOCK, BLOCK, tile=(128, 160, 128), swap_ab=True, fast_accum=True)),
        wide(case(BLACKWELL, GROUP, GROUP, tile=(256, 256, 128), mixed_clusters=True)),
        wide(case(BLACKWELL, GROUP, BLOCK, tile=(128, 160, 128), cluster=PAIR)),
        wide(case(BLACKWELL, BLOCK, GROUP, tile=(512, 64, 128), cluster=PAIR)),
        wide(case(BLACKWELL, BLOCK, BLOCK, tile=(128, 40, 256), scheduler="static", split_k=3)),
        wide(case(BLACKWELL, GROUP, BLOCK, tile=(32, 128, 128), weight_stationary=True)),
    ],
    indirect=["target"],
)
def test_every_edge_is_ragged_and_every_ring_laps(target, a_format, b_format, config):
    m, n, k = config.tile[0] // 2 + 71, 2 * config.tile[1] + 8, 4 * 128 + 48
    m, n = (n, m) if config.swap_ab else (m, n)
    a, x = scaled(target, a_format, m, k, by_columns=True)
    b, w = scaled(target, b_format, n, k)
    out = target.poisoned(m, n)
    assert bwkernels.explain(a, b.t(), target.arch, config=config).copies == []
    bwkernels.gemm(a, b.t(), out=out, config=config)
    target.check_equal(out, exact_product(x, w.T))


def few_rows(a, b, **arguments):
    return bwkernels.gemm(a, b.t(), config=FEW_ROWS, out_dtype=F32, **arguments)


def test_scales_keep_all_their_bits(target):
    def any_float(size):
        return torch.rand(size) + 0.5

    a, x = scaled(target, GROUP, 5, 300, scales=any_float)
    b, w = scaled(target, BLOCK, 140, 300, scales=any_float)
    target.check_close(few_rows(a, b), exact_product(x, w.T), rtol=0, atol=2e-5)


def test_an_infinite_scale_stays_in_its_row(target):
    def one_infinite(size):
        return torch.ones(size).index_fill_(0, torch.tensor(4), math.inf)

    (a, x), (b, w) = (
        scaled(target, GROUP, 5, 128, scales=one_infinite),
        scaled(target, BLOCK, 8, 128),
    )
    expected = exact_product(x.nan_to_num(0, 0, 0), w.T)
    target.check_equal(few_rows(a, b)[:4], expected[:4])


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), ()), ((2, 1), (2,)), ((), (2,)), ((2, 1, 2), (2, 2, 1))]
)
def test_batches_broadcast(target, a_batch, b_batch):
    a, x = scaled(target, GROUP, *a_batch, 3, 150, by_columns=True)
    b, w = scaled(target, BLOCK, *b_batch, 132, 150)
    target.check_equal(few_rows(a, b), exact_product(x, w.mT))


@pytest.mark.wide
@pytest.mark.parametrize("rows", [1, 3])
def test_the_batches_of_blocks_do_not_become_rows(target, rows):
    (a, x), (b, w) = scaled(target, BLOCK, 3, rows, 150), scaled(target, GROUP, 8, 150, dtype=E5M2)
    dense = QuantizedTensor(a.data.contiguous(), a.scales.contiguous(), BLOCK, k=150)
    for operand in (a, dense):
        target.check_equal(few_rows(operand, b), exact_product(x, w.mT))


def test_square_blocks_serve_the_transposed_product(target):
    """A layer's input gradient multiplies by the weight as it is stored."""
    (a, x), (b, w) = scaled(target, GROUP, 4, 200), scaled(target, BLOCK, 200, 144)
    if target.arch != HOPPER:  # Its MMA could transpose the elements, in another kernel.
        b = QuantizedTensor(b.data.mT.contiguous().mT[:, :143], b.scales, BLOCK)
        w = w[:, :143]
    target.check_equal(few_rows(a, b.t()), exact_product(x, w))


def test_without_k_there_is_only_the_epilogue():
    a, b = (bwkernels.quantize(torch.empty(4, 0), format) for format in (GROUP, BLOCK))
    assert len(bwkernels.explain(a, b.t(), HOPPER).copies) == 2


def gating(form, format, n, swap_ab, default=False):
    found = pytest.param(form, format, n, swap_ab, id=f"{form}-{format}-{n}-{swap_ab=}")
    return found if default else wide(found)


@pytest.mark.parametrize(
    ("form", "format", "n", "swap_ab"),
    [
        gating("halves", BLOCK, 192, False, default=True),
        gating("halves", BLOCK, 192, True),
        gating("halves", BLOCK, 140, False),
        gating("halves", GROUP, 140, True),
        gating("interleaved", BLOCK, 140, False),
        gating("interleaved", GROUP, 140, True),
        gating("pair", BLOCK, 140, True, default=True),
        gating("pair", GROUP, 140, False),
    ],
)
def test_gated_weights(target, form, format, n, swap_ab):
    config = GemmConfig(tile=(64, 16, 128) if swap_ab else (128, 96, 128), swap_ab=swap_ab)
    (a, x), bias = scaled(target, GROUP, 9, 200), integers(2 * n)
    if form == "pair":  # One of the two orders has the up projection first in memory.
        both = [scaled(target, format, n, 200, by_columns=by) for by in (False, True)]
        weights = [((p.t(), q.t()), torch.cat([v, w])) for (p, v), (q, w) in (both, both[::-1])]
    else:
        b, w = scaled(target, format, 2 * n, 200)
        weights = [(b.t(), w)]
    activation = Gated(lambda gate, up: gate.relu() * up, interleaved=form == "interleaved")
    for b, w in weights:
        sums = (exact_product(x, w.T) + bias).float()
        gate, up = (sums[:, ::2], sums[:, 1::2]) if form == "interleaved" else sums.chunk(2, -1)
        result = bwkernels.gemm(a, b, bias=target.put(bias), activation=activation, config=config)
        target.check_equal(result, gate.relu() * up)


def grouped(arch, a, b, form, **config):
    found = case(arch, a, b, **config)
    return pytest.param(*found.values, form, id=f"{found.id}-{form}")


@pytest.mark.parametrize(
    ("target", "a_format", "b_format", "config", "form"),
    [
        grouped(HOPPER, GROUP, BLOCK, "gathered", tile=(128, 64, 128)),
        grouped(BLACKWELL, GROUP, BLOCK, "gathered", tile=(256, 64, 128), cluster=PAIR),
        wide(grouped(HOPPER, BLOCK, BLOCK, "m", tile=(64, 64, 128), pingpong=True)),
        wide(grouped(HOPPER, GROUP, BLOCK, "n", tile=(64, 64, 256), scheduler="dynamic")),
        wide(grouped(HOPPER, GROUP, BLOCK, "gathered", tile=(64, 16, 256), swap_ab=True)),
        wide(grouped(BLACKWELL, BLOCK, BLOCK, "m", tile=(128, 64, 128), split_k=2)),
        wide(grouped(BLACKWELL, GROUP, BLOCK, "n", tile=(128, 64, 128), cluster=PAIR)),
        wide(grouped(BLACKWELL, BLOCK, GROUP, "gathered", tile=(128, 72, 256), swap_ab=True)),
    ],
    indirect=["target"],
)
def test_a_group_starts_at_any_row(target, a_format, b_format, config, form):
    ends, size, arguments = [5, 5, 139, 150], 170, {}
    shapes = [(size, 272), (len(ends), 136, 272)][:: -1 if form == "n" else 1]
    (a, x), (b, w) = scaled(target, a_format, *shapes[0]), scaled(target, b_format, *shapes[1])
    if form == "gathered":
        index = torch.randint(size, (size,), dtype=torch.int32)
        x = x[index]
        index[ends[-1] :] = 2**31 - 1
        arguments["a_index"] = target.put(index)
    expected = reference(x, w.mT, ends)
    out, offs = target.poisoned(*expected.shape), target.put(torch.tensor(ends))
    api.gemm(a, b.t(), offs=offs, out=out, config=config, **arguments)
    target.check_equal(out, expected)


@pytest.mark.wide
@pytest.mark.parametrize("compiled", [False, True])
def test_linear_with_an_epilogue_of_the_users(target, compiled):
    def layer(x, weight, skip):
        return bwkernels.linear(x, weight, activation=lambda y, skip: y.abs() + skip, extras=[skip])

    (a, x), (b, w) = (
        scaled(target, GROUP, 2, 20, 260, by_columns=True),
        scaled(target, BLOCK, 136, 260),
    )
    skip = integers(2, 20, 136)
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    target.check_equal(layer(a, b, target.put(skip)), exact_product(x, w.T).abs() + skip)


@pytest.mark.wide
def test_a_row_has_the_same_bits_in_any_tile_and_on_either_side(target):
    a, b = (
        bwkernels.quantize(torch.randn(rows, 400), format).to(target.device)
        for rows, format in ((20, GROUP), (136, BLOCK))
    )
    configs = GemmConfig(tile=(128, 64, 128)), GemmConfig(tile=(64, 16, 256), swap_ab=True)
    results = [bwkernels.gemm(a, b.t(), out_dtype=F32, config=config) for config in configs]
    target.check_equal(*results)


def on_meta(format, *shape):
    return bwkernels.quantize(torch.empty(shape, device="meta"), format)


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
def test_the_default_kernels_follow_the_shape(arch):
    def plan(m, a=GROUP, b=BLOCK):
        return bwkernels.explain(on_meta(a, m, 4096), on_meta(b, 8192, 4096).t(), arch)

    assert plan(8).config.swap_ab
    large = plan(8192).config
    assert large.use_2cta and not large.swap_ab and min(large.tile) >= 128
    assert (
        len({plan(8, *x).tuning_key for x in [(GROUP, BLOCK), (GROUP, GROUP), ("fp8",) * 2]}) == 3
    )


@pytest.mark.parametrize("format", [GROUP, BLOCK])
def test_a_large_product_on_hopper_sums_each_step_in_one_wide_run(format):
    plan = bwkernels.explain(on_meta(GROUP, 8192, 8192), on_meta(format, 8192, 8192).t(), HOPPER)
    spec = plan._spec
    assert spec.run_columns == spec.tile[1] > 128


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
def test_what_cannot_work_is_refused(arch):
    a, b = on_meta(GROUP, 256, 256), on_meta(BLOCK, 256, 256)
    with pytest.raises(TypeError, match="a and b"):
        bwkernels.explain(a, on_meta("fp8_row", 256, 256).t(), arch)
    with pytest.raises(ValueError, match=r"b of shape .* must be along K"):
        bwkernels.explain(b, a, arch)
    with pytest.raises(ValueError, match="k must be a multiple of 128"):
        bwkernels.explain(a, b.t(), arch, config=GemmConfig(tile=(128, 128, 64)))
    with pytest.raises(ValueError, match="smaller tile"):
        bwkernels.explain(
            a, b.t(), arch, config=GemmConfig(tile=(512 >> (arch == HOPPER), 256, 128))
        )
