"""Several weights in one launch, each read where it lies."""

import pytest
import torch

from bwkernels import GemmConfig, QuantizedTensor, quantize
from bwkernels.gemm import api
from bwkernels.machine_code import inspect
from tests.gemm.test_gated_along_n import PAIR, SMALL, SWAPPED
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands, wide

BF16 = torch.bfloat16
KERNELS = [
    (HOPPER, "n", SWAPPED | {"tile": (64, 24, 64)}),
    (HOPPER, "k", PAIR | {"tile": (64, 80, 64), "max_trim": 48, "trim": 16}),
    (BLACKWELL, "n", PAIR | {"tile": (256, 32, 64), "swap_ab": True}),
    (BLACKWELL, "k", PAIR | {"tile": (256, 128, 64)}),
    wide(HOPPER, "n", PAIR | {"tile": (64, 256, 32), "scheduler": "dynamic"}),
    wide(HOPPER, "n", {"tile": (128, 24, 32), "swap_ab": True, "cluster": (4, 1)}),
    wide(HOPPER, "k", {"tile": (64, 24, 128), "swap_ab": True, "split_k": 4}),
    wide(HOPPER, "k", {"tile": (128, 64, 32), "stream_k": True}),
    wide(BLACKWELL, "n", PAIR | {"tile": (256, 256, 32)}),
    wide(BLACKWELL, "k", SWAPPED | {"tile": (128, 24, 128)}),
]


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("target", "along", "fields"), KERNELS, indirect=["target"])
@pytest.mark.sanitize
def test_a_stack_is_the_weights_joined(target, along, fields):
    """The lines are ragged, with NaN between them, and the last cluster reaches beyond them."""
    m, length, counts = 19, 75, (128, 256, 128) if along == "n" else (256, 128)
    if along == "n":
        a, parts = operands(m, 1, length)[0], [operands(1, n, length, "nt")[1] for n in counts]
    else:
        a, parts = integers(m, sum(counts)), [operands(1, length, k, "nn")[1] for k in counts]
    whole = torch.cat(parts, int(along == "n"))
    first, *rest = map(target.put, parts)
    out, config = target.poisoned(m, whole.shape[1]), GemmConfig(**SMALL | fields)
    given = {"b_rest": tuple(rest), "out": out, "config": config}
    assert api.explain(target.put(a), first, **given).copies == []
    api.gemm(target.put(a), first, **given)
    target.check_equal(out, exact_product(a, whole))
    assert not target.emulated or len(target.run.launches) == 1


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_a_repeated_call_follows_other_parts_and_copies_a_misaligned_one(target):
    a, config = integers(19, 64), GemmConfig(**SMALL | KERNELS[0][2])
    for counts, offset in (((128, 256, 128), 0), ((128, 128, 256), 0), ((128, 128, 256), 3)):
        parts = [integers(n * 64 + offset)[offset:].view(n, 64).t() for n in counts]
        first, *rest = map(target.put, parts)
        found = api.gemm(target.put(a), first, b_rest=tuple(rest), config=config)
        target.check_equal(found, exact_product(a, torch.cat(parts, 1)))


def quantized_parts(format, counts=(128, 256, 128), k=384):
    """Weights whose magnitude changes from row to row and from part to part, and those factors."""
    factors = [
        2.0 ** (torch.arange(n) % 3 + torch.arange(n) // 128 + 4 * i) for i, n in enumerate(counts)
    ]
    parts = [quantize(integers(len(x), k) * x[:, None].to(BF16), format) for x in factors]
    return parts, torch.cat(factors)


def check_quantized(target, a, parts, factors, weights=None, **fields):
    """`a` and the `parts` are on the CPU. `weights` are the parts as the call is to get them."""
    weights = weights or [part.to(target.device).t() for part in parts]
    out = target.poisoned(a.shape[0], len(factors), dtype=torch.float32)
    given = {"b_rest": tuple(weights[1:]), "out": out, "config": GemmConfig(**fields)}
    api.gemm(a.to(target.device), weights[0], **given)
    values = a if isinstance(a, torch.Tensor) else a.dequantize()
    expected = exact_product(values, torch.cat([part.dequantize() for part in parts]).t())
    target.check_close(out / factors.to(out.device), (expected / factors).float(), rtol=0, atol=1)


_NARROW = {
    HOPPER: SMALL | SWAPPED | {"tile": (64, 16, 128)},
    BLACKWELL: SMALL | PAIR | {"tile": (256, 64, 128), "swap_ab": True},
}


@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (None, "int4"),
        (None, "nvfp4"),
        ("fp8_group", "fp8_block"),
        wide(None, "mxfp4"),
        wide(None, "fp8_block"),
        wide(None, "int8_group"),
        wide(None, "int8_row"),
        wide(None, "fp8"),
        wide("fp8_row", "fp8_row"),
        wide("fp8", "fp8"),
        wide("int8_row", "int8_row"),
        wide("fp8_group", "fp8_group"),
    ],
)
@pytest.mark.sanitize
def test_each_quantized_part_keeps_its_scales(target, activations, weights):
    """On Blackwell, a pair's CTAs take different parts, and the last reaches beyond them."""
    x, (parts, factors) = integers(11, 384), quantized_parts(weights, (128, 256, 256))
    a = x if activations is None else quantize(x, activations)
    check_quantized(target, a, parts, factors, **_NARROW[target.arch])
    assert not target.emulated or len(target.run.launches) == 1


@pytest.mark.parametrize("target", [BLACKWELL], indirect=True)
@pytest.mark.parametrize("format", ["mxfp8", wide("nvfp4"), wide("mxfp4")])
def test_each_part_keeps_the_scales_that_the_mma_applies(target, format):
    a, (parts, factors) = (
        quantize(integers(11, 384), format),
        quantized_parts(format, (128, 256, 256)),
    )
    check_quantized(target, a, parts, factors, **_NARROW[BLACKWELL] | {"tile": (256, 64, 256)})


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_a_quantized_part_at_an_odd_address_is_copied(target):
    a, (parts, factors) = integers(11, 384), quantized_parts("int4")
    b, *rest = weights = [part.to(target.device).t() for part in parts]
    data, scales = (x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in rest[0].stored[:2])
    rest[0].stored = rest[0].stored._replace(data=data, scales=scales)
    copied = {x.split()[0] for x in api.explain(target.put(a), b, b_rest=tuple(rest)).copies}
    assert target.precompiling or copied == {"b_rest[0]", "b_rest[0].scales"}
    check_quantized(target, a, parts, factors, weights, **_NARROW[HOPPER])


def weight(format="int4", n=128, k=128, **options):
    return quantize(meta(n, k), format, **options).t()


_ROWS = weight("fp8_row", k=256).stored
STRIDED = QuantizedTensor(_ROWS.data[:, :128], _ROWS.scales, "fp8_row").t()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b_rest": (weight(n=192),)}, "a multiple of 128 lines"),
        ({"b_rest": (weight("mxfp4"),)}, "the same format"),
        ({"b_rest": (weight(block_size=32),)}, "the same format"),
        ({"b_rest": (weight(k=256),)}, "the same K"),
        ({"b_rest": (weight().t(),)}, r"the t\(\) of"),
        ({"b_rest": (meta(128, 128).t(),)}, "or all be quantized"),
        ({"a": meta(8, 96), "b": weight(k=96), "b_rest": (weight(k=96),)}, "a multiple of 128"),
        ({"out_format": "fp8_group"}, "out_format"),
        ({"config": GemmConfig(tile=(192, 16, 128))}, "from one part of b into"),
        ({"config": GemmConfig(tile=(256, 16, 128), cluster=(1, 2))}, "from one part of b into"),
        ({"b": STRIDED, "b_rest": (STRIDED,)}, "must be contiguous"),
        (
            {"a": weight("fp8").t(), "b": weight("fp8"), "b_rest": (weight("fp8"),)}
            | {"config": GemmConfig(tile=(128, 128, 128), swap_ab=False)},
            "needs swap_ab=True",
        ),
    ],
)
def test_what_is_no_quantized_stack_is_refused(changes, message):
    given = {"a": meta(8, 128), "b": weight(), "b_rest": (weight(),)}
    with pytest.raises(ValueError, match=message):
        api.explain(**given | changes, arch=HOPPER)


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", [BLACKWELL, HOPPER])
@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (None, "int4"),
        wide(None, "nvfp4"),
        wide("fp8_group", "fp8_block"),
        wide("fp8_row", "fp8_row"),
    ],
)
def test_the_chosen_quantized_kernels_pass_the_gates(arch, activations, weights):
    a = meta(8, 4096) if activations is None else quantize(meta(8, 4096), activations)
    b, *rest = (weight(weights, n, 4096) for n in (4096, 1024, 1024))
    plan = api.explain(a, b, arch, b_rest=tuple(rest))
    code = inspect(plan.cubin)
    assert code.local_bytes == code.local_accesses == 0
    assert arch == HOPPER or code.failures(plan.config.tile) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b_rest": (meta(100, 64).t(),)}, "a multiple of 128 lines"),
        ({"b_rest": (meta(0, 64).t(),)}, "a multiple of 128 lines"),
        ({"b_rest": (meta(64, 128),)}, "the same dtype and strides"),
        ({"b_rest": (meta(128, 64, dtype=torch.float16).t(),)}, "the same dtype and strides"),
        ({"b_rest": (meta(2, 128, 64).mT,)}, "must be matrices"),
        ({"b": quantize(meta(128, 64), "fp8_row").t()}, "must be matrices"),
        ({"a": meta(8, 60), "b": meta(128, 60).t(), "b_rest": (meta(128, 60).t(),)}, "16 bytes"),
        ({"a": meta(8, 128)}, "K must be the same"),
        ({"bias": meta(128)}, r"bias must have shape \(256,\)"),
        ({"activation": "swiglu"}, "cannot go with"),
        ({"config": GemmConfig(tile=(192, 64, 64), swap_ab=True)}, "from one part of b into"),
    ],
)
def test_what_is_no_stack_is_refused(changes, message):
    given = {"a": meta(8, 64), "b": meta(128, 64).t(), "b_rest": (meta(128, 64).t(),)}
    with pytest.raises(ValueError, match=message):
        api.explain(**given | changes, arch=HOPPER)


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", [BLACKWELL, wide(HOPPER)])
@pytest.mark.parametrize("along", ["n", wide("k")])
def test_the_chosen_kernels_pass_the_gates(arch, along):
    if along == "n":
        a, (b, *rest) = meta(8, 4096), [meta(n, 4096).t() for n in (4096, 1024, 1024)]
    else:
        a, (b, *rest) = meta(8192, 28672), [meta(14336, 4096)] * 2
    plan = api.explain(a, b, arch, b_rest=tuple(rest))
    code = inspect(plan.cubin)
    assert code.local_bytes == code.local_accesses == 0
    assert arch == HOPPER or code.failures(plan.config.tile) == []
