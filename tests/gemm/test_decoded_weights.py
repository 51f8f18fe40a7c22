"""16-bit activations with weights that the kernel decodes: int4, mxfp4, nvfp4 and fp8 groups."""

import math
from typing import NamedTuple

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig, QuantizedTensor, machine_code
from bwkernels.gemm.api import gemm
from bwkernels.gemm.choose import heuristics
from bwkernels.pytorch.quantized import widened
from bwkernels.runtime import counters
from tests.gemm.test_groups import reference as grouped_reference
from tests.support import ARCHS, BLACKWELL, HOPPER, exact_product, integers, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
FEW_ROWS = GemmConfig(tile=(128, 16, 256), cluster=(1, 1))


class Kind(NamedTuple):
    format: str
    group: int = 128
    dtype: torch.dtype = BF16  # Of int4's scales, or of fp8's elements.
    zero_point: bool = False

    def __str__(self):
        return "-".join(map(str, self)).replace("torch.", "")


INT4, MXFP4, NVFP4 = Kind("int4"), Kind("mxfp4", 32), Kind("nvfp4", 16)
GPTQ, FP8_BLOCK = Kind("int4", 32, F16, True), Kind("fp8_block", 128, E4M3)


def weight(target, kind, *shape, ordered=False, rough=False):
    """A weight and its values. Unless its scales are `rough`, every product and sum is exact."""
    *batch, rows, k = shape
    group = k if kind.group == -1 else kind.group
    tall = 128 if kind.format == "fp8_block" else 1
    size = (*batch, -(-rows // tall), -(-k // group))
    scales = (
        torch.rand(size) + 0.01
        if rough
        else torch.randint(2, 4, size) / 8 * 2 ** torch.randint(3, size)
    )

    def spread(each):
        each = each.double().repeat_interleave(tall, -2).repeat_interleave(group, -1)
        return each[..., :rows, :k]

    codes, order = torch.randint(16, shape), None
    if kind.format == "int4":
        scales = scales.to(kind.dtype) * (1 - 2 * torch.randint(2, size))
        zeros = torch.randint(17, size) if kind.zero_point else None
        values = (codes - (8 if zeros is None else spread(zeros))) * spread(scales)
        if ordered:
            order = torch.rand(*batch, k).argsort().int()
            values = values.gather(-1, order.argsort().unsqueeze(-2).expand(shape))
        q = QuantizedTensor.from_int4(codes, scales, zeros, block_size=kind.group, order=order)
    elif kind.format.startswith("fp8"):
        data = (torch.randn(shape) * 30 if rough else codes - 8).to(kind.dtype)
        q = QuantizedTensor(data, scales.mT.contiguous().mT, kind.format)
        values = data.double() * spread(scales)
    else:
        q, factors = _fp4(kind, codes, scales, rough)
        values = E2M1[codes] * spread(factors)
    return q.to(target.device), values


def _fp4(kind, codes, scales, rough):
    """The padding of its scales is NaN, as another library's may be."""
    k, second = codes.shape[-1], None
    if kind.format == "mxfp4":
        stored = torch.randint(*((0, 250) if rough else (125, 129)), scales.shape)
        factors = 2.0 ** (stored.double() - 127)
    else:
        second = 2.0 ** torch.randint(-1, 2, (*codes.shape[:-1], 1))
        stored = torch.randint(127, scales.shape) if rough else scales.to(E4M3).view(torch.uint8)
        factors = stored.to(torch.uint8).view(E4M3).double() * second
    codes = torch.nn.functional.pad(codes, (0, -k % 128))
    extra = codes.shape[-1] // kind.group - stored.shape[-1]
    stored = torch.nn.functional.pad(stored, (0, extra), value=255).to(torch.uint8)
    data = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    flat = bwkernels.swizzle_scales(stored)
    q = QuantizedTensor(data, flat, kind.format, tensor_scale=second, k=k, swizzled=True)
    return q, factors


def activations(target, *shape, dtype=BF16):
    """Rows that are aligned, and followed by NaN."""
    padded = torch.full((*shape[:-1], shape[-1] // 8 * 8 + 8), math.nan, dtype=dtype)
    padded[..., : shape[-1]] = integers(*shape, dtype=dtype)
    return target.put(padded[..., : shape[-1]]), padded[..., : shape[-1]]


def check(target, q, values, m, dtype=BF16, **options):
    x, plain = activations(target, m, values.shape[-1], dtype=dtype)
    out = target.poisoned(*values.shape[:-2], m, values.shape[-2], dtype=F32)
    bwkernels.gemm(x, q.t(), out=out, **options)
    target.check_equal(out, exact_product(plain, values.mT))


def case(*values, on=ARCHS, is_wide=True, **config):
    words = "-".join([*map(str, values), *(f"{key}={value}" for key, value in config.items())])
    marks = [pytest.mark.wide] * is_wide
    name = words.replace("torch.", "").replace(" ", "")
    return [
        pytest.param(x, *values, GemmConfig(**config), id=f"{x}-{name}", marks=marks) for x in on
    ]


@pytest.mark.parametrize(
    ("target", "kind", "dtype", "config"),
    [
        *case(INT4, BF16, tile=(128, 16, 256), cluster=(1, 1), is_wide=False),
        *case(INT4, F16, tile=(128, 32, 64), cluster=(1, 2)),
        *case(Kind("int4", 64, F32, True), BF16, tile=(64, 16, 128), split_k=3),
        *case(Kind("int4", -1, F16), F16, tile=(128, 64, 128), split_k=2),
        *case(Kind("int4", 32, F32), F16, tile=(256, 64, 64)),
        *case(MXFP4, F16, tile=(128, 16, 64), split_k=4),
        *case(NVFP4, BF16, tile=(128, 32, 256)),
        *case(Kind("fp8_group", 128, E5M2), F16, tile=(128, 16, 256)),
        *case(MXFP4, BF16, on=[HOPPER], tile=(128, 256, 64), stream_k=True),
        *case(GPTQ, BF16, on=[HOPPER], tile=(128, 64, 128), pingpong=True),
        *case(NVFP4, F16, on=[HOPPER], tile=(192, 16, 256), scheduler="dynamic"),
        *case(INT4, BF16, on=[HOPPER], tile=(256, 8, 256), cluster=(1, 1), is_wide=False),
        *case(MXFP4, BF16, on=[HOPPER], tile=(256, 32, 128)),
        *case(GPTQ, F16, on=[HOPPER], tile=(256, 16, 256), cluster=(1, 1), split_k=2),
        *case(FP8_BLOCK, BF16, on=[HOPPER], tile=(256, 16, 128), scheduler="dynamic"),
        *case(MXFP4, BF16, on=[BLACKWELL], tile=(256, 256, 128), mixed_clusters=True),
        *case(GPTQ, BF16, on=[BLACKWELL], tile=(512, 64, 128)),
        *case(FP8_BLOCK, BF16, on=[BLACKWELL], tile=(128, 64, 128), use_2cta=True),
    ],
    indirect=["target"],
)
def test_sizes_that_fill_no_tile(target, kind, dtype, config):
    """Two batches, more tiles than SMs, and a K that ends inside a record of scales."""
    m, n, _ = config.tile
    q, values = weight(target, kind, 2, m + 12, 256 + 41)
    check(target, q, values, n + 3, dtype, config=config)


@pytest.mark.parametrize("rows", [128, 192, 256])
def test_stream_k_has_a_counter_for_every_warp_of_the_largest_hopper(rows):
    x, w = (torch.empty(m, 4096, dtype=BF16, device="meta") for m in (8, 4096))
    config = GemmConfig(tile=(rows, 8, 256), stream_k=True)
    plan = bwkernels.explain(x, bwkernels.quantize(w, "int4").t(), HOPPER, config=config)
    assert 144 * heuristics.choose(*plan._question).spec.epilogue_warps <= counters.COUNT


def test_the_ring_laps(target):
    check(target, *weight(target, INT4, 20, 256 * 11 + 130), 5, config=FEW_ROWS)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 33), (130, 128)])
def test_the_smallest_weights(target, n, k):
    check(target, *weight(target, INT4, n, k), 1, config=FEW_ROWS)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (GPTQ, BF16),
        *(wide(kind, dtype) for kind in (MXFP4, NVFP4, FP8_BLOCK) for dtype in (BF16, F16)),
        wide(GPTQ, F16),
        wide(INT4, F16),
        wide(Kind("int4", 64, F32, True), BF16),
    ],
    ids=str,
)
def test_each_value_is_rounded_once(target, kind, dtype):
    """A product with the identity shows the decoded weight, and so does the dequantizing kernel."""
    q, values = weight(target, kind, 132, 150, rough=True)
    if kind == MXFP4 and dtype == F16:  # Float16 cannot hold most of those scales.
        q, values = weight(target, kind, 132, 150)
    expected = values if kind == NVFP4 else values.float().to(dtype)
    eye = target.put(torch.eye(152, dtype=dtype)[:150, :150])
    config = GemmConfig(tile=(128, 64, 128), cluster=(1, 1))
    target.check_equal(bwkernels.gemm(eye, q.t(), out_dtype=F32, config=config), expected.t())
    target.check_equal(widened(q, dtype), expected)


@pytest.mark.parametrize("kind", [INT4, wide(MXFP4), wide(NVFP4)], ids=str)
def test_a_scale_that_is_nan_spoils_its_own_row_only(target, kind):
    w = integers(8, 256)
    w[3, 40] = math.nan
    x = target.put(torch.ones(2, 256, dtype=BF16))
    q = bwkernels.quantize(w, kind.format).to(target.device)
    y = bwkernels.gemm(x, q.t(), out_dtype=F32, config=FEW_ROWS)
    target.check_equal(y.isnan(), (torch.arange(8) == 3).expand(2, 8))


def gated(sums, interleaved=False):
    gate, up = (sums[..., 0::2], sums[..., 1::2]) if interleaved else sums.chunk(2, -1)
    return gate.relu() * up


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        (FP8_BLOCK, "halves"),
        (NVFP4, "pair"),
        wide(MXFP4, "halves"),
        wide(GPTQ, "pair"),
        wide(INT4, "interleaved"),
    ],
    ids=str,
)
def test_gating(target, kind, parts):
    """The up rows start inside a band of scales, and the last group of rows is not whole."""
    n, k = 139, 200
    x, plain = activations(target, 70, k)
    tall = 256 if target.arch != HOPPER else 128
    config = GemmConfig(tile=(tall, 64, 128), use_2cta=True)
    options = {"activation": "reglu", "out_dtype": F32, "config": config}
    if parts != "pair":
        q, values = weight(target, kind, 2 * n, k)
        y = gemm(x, q.t(), interleaved=parts == "interleaved", **options)
        target.check_equal(y, gated(exact_product(plain, values.t()), parts == "interleaved"))
        return
    q, values = weight(target, kind, 2, n, k)
    for gate, up in ((0, 1), (1, 0)):  # Either may come first in memory.
        y = bwkernels.gemm(x, (q[gate].t(), q[up].t()), **options)
        both = torch.cat([values[gate], values[up]])
        target.check_equal(y, gated(exact_product(plain, both.t())))


def test_gathered_rows_meet_interleaved_experts(target):
    offs, k = [3, 3, 22, 23], 160
    q, values = weight(target, MXFP4, 4, 144, k)
    (x, plain), index = activations(target, 9, k), torch.randint(9, (26,)).int()
    groups = {"offs": target.put(torch.tensor(offs)), "a_index": target.put(index)}
    y = gemm(x, q.t(), activation="reglu", interleaved=True, config=FEW_ROWS, **groups)
    target.check_equal(y, gated(grouped_reference(plain[index], values.mT, offs), True))


@pytest.mark.parametrize("shape", [(20, 200), (2, 20, 131)], ids=str)
def test_columns_in_an_order_of_their_own(target, shape):
    q, values = weight(target, INT4, *shape, ordered=True)
    check(target, q, values, 3, config=FEW_ROWS)


@pytest.mark.wide
@pytest.mark.parametrize("gathers", [False, True])
def test_each_expert_has_an_order_of_its_own(target, gathers):
    offs, k = [3, 2, 22, 23], 140
    q, values = weight(target, INT4, 4, 24, k, ordered=True)
    (x, plain), index = activations(target, 26, k), torch.randint(26, (26,)).int()
    expected = grouped_reference(plain[index] if gathers else plain, values.mT, offs)
    index[23:] = 10**6
    groups = {"offs": target.put(torch.tensor(offs))}
    groups |= {"a_index": target.put(index)} if gathers else {}
    target.check_equal(gemm(x, q.t(), config=FEW_ROWS, **groups), expected)


@pytest.mark.wide
def test_a_pair_of_weights_with_orders(target):
    q, values = weight(target, INT4, 2, 24, 136, ordered=True)
    x, plain = activations(target, 3, 136)
    y = bwkernels.linear(x, (q[0], q[1]), activation="reglu", out_dtype=F32)
    target.check_equal(y, gated(exact_product(plain, values.flatten(0, 1).t())))
    with pytest.raises(TypeError, match="b and b_up cannot be two tensors if one has an order"):
        gemm(x, q[0].t(), b_up=q[1].t(), activation="reglu")


@pytest.mark.wide
@pytest.mark.parametrize("kind", [INT4, MXFP4], ids=str)
def test_the_weight_may_come_first(target, kind):
    """Its batches share the other operand, which is contiguous along N, but are not more rows."""
    q, values = weight(target, kind, 3, 20, 140, ordered=kind == INT4)
    x, plain = activations(target, 140, 24)
    target.check_equal(bwkernels.gemm(q, x, out_dtype=F32), exact_product(values, plain))


def test_only_misaligned_tensors_are_copied(target):
    q, values = weight(target, INT4, 20, 130)
    x, _ = activations(target, 2, 130)
    assert bwkernels.explain(x, q.t(), target.arch).copies == []
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t) for t in q.stored[:2]]
    q = QuantizedTensor(*shifted, "int4", k=130)
    assert len(bwkernels.explain(x, q.t(), target.arch).copies) == 2
    check(target, q, values, 2, config=FEW_ROWS)


@pytest.mark.parametrize("compiled", [False, wide(True)])
def test_the_activations_gradient(target, compiled):
    if compiled and target.precompiling:
        pytest.skip("it needs the same kernels as the eager case")
    q, values = weight(target, GPTQ, 2, 24, 77, ordered=True)
    (x, _), (grad, plain) = activations(target, 2, 5, 77), activations(target, 2, 5, 24)
    config = GemmConfig(tile=(128, 64, 128), cluster=(1, 1))

    def product(x, q):
        return bwkernels.gemm(x, q.t(), out_dtype=F32, config=config)

    function = torch.compile(product, fullgraph=True, backend="aot_eager") if compiled else product
    (found,) = torch.autograd.grad(function(x.requires_grad_(), q), x, grad.float())
    target.check_equal(found, exact_product(plain, values))


@pytest.mark.wide
@pytest.mark.parametrize("compiled", [False, True])
def test_mlp(target, compiled):
    (up, up_values), (down, down_values) = (
        weight(target, INT4, 80, 40),
        weight(target, NVFP4, 8, 40),
    )
    x, plain = activations(target, 3, 40)
    mlp = torch.compile(bwkernels.mlp, fullgraph=True, backend="aot_eager")
    y = (mlp if compiled and not target.precompiling else bwkernels.mlp)(
        x.requires_grad_(), up, down, activation="reglu"
    )
    plain = plain.double().requires_grad_()
    expected = gated(plain @ up_values.t()) @ down_values.t()
    target.check_close(y, expected, rtol=0, atol=expected.abs().max().item() / 64)
    (found,), (wanted,) = (
        torch.autograd.grad(y.sum(), x),
        torch.autograd.grad(expected.sum(), plain),
    )
    target.check_close(found, wanted, rtol=0, atol=wanted.abs().max().item() / 64)


def test_the_compiler_takes_block_sizes_for_constants_under_dynamic_shapes():
    torch.compiler.reset()
    layer = torch.compile(bwkernels.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.empty(4, 256, dtype=BF16, device="meta")
    for format, size in (("int4", 32), ("int4", 64), ("nvfp4", 16), ("fp8_block", 128)):
        weight = bwkernels.quantize(x.new_empty(48, 256), format, block_size=size)
        assert layer(x, weight).shape == (4, 48)


@pytest.mark.parametrize("arch", ARCHS)
def test_what_is_refused(arch):
    x = torch.empty(4, 256, dtype=BF16, device="meta")
    q = bwkernels.quantize(torch.empty(256, 256, dtype=BF16, device="meta"), "int4")
    with pytest.raises(ValueError, match="quantized to int4 along N"):
        bwkernels.explain(x, q, arch)
    with pytest.raises(TypeError, match="int4"):
        bwkernels.explain(x.to(E4M3), q.t(), arch)
    with pytest.raises(TypeError, match="int4"):
        bwkernels.explain(q, q.t(), arch)
    with pytest.raises(ValueError, match="k must be one of"):
        bwkernels.explain(x, q.t(), arch, config=GemmConfig(tile=(128, 16, 96)))
    with pytest.raises(ValueError, match="swap_ab"):
        bwkernels.explain(x, q.t(), arch, config=GemmConfig(swap_ab=False))


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("format", "limit"), [("int4", 5.5), wide("mxfp4", 8.5)])
def test_decoding_takes_few_instructions(arch, format, limit):
    """At an H100's speed of memory, an SM has about ten instructions for each pair of 4 bits."""
    x = torch.empty(4, 256, dtype=BF16, device="meta")
    q = bwkernels.quantize(torch.empty(256, 256, dtype=BF16, device="meta"), format)
    plan = bwkernels.explain(x, q.t(), arch, out_dtype=F32, config=FEW_ROWS)
    code = machine_code.inspect(plan.cubin)
    loop = code.issue_loop.instructions if arch == HOPPER else code.converter_loop
    assert code.failures() == []
    assert loop <= limit * 64  # On either, a thread decodes 64 pairs of each stage.
