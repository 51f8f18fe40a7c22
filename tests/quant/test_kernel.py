"""The kernel of `quantize` gives the bits of the plain path, which `reference` checks elsewhere."""

import math

import pytest
import torch

import bwkernels
from bwkernels import machine_code
from bwkernels.gemm.launch import memo
from bwkernels.quant import formats
from bwkernels.quant.quantize import quantize as plain
from bwkernels.quantizer import call
from bwkernels.quantizer.call import empty_result
from bwkernels.quantizer.spec import SPAN, STEP_SPANS, QuantizeSpec
from bwkernels.runtime import cache, targets
from bwkernels.runtime.device import flagship
from tests.quant.recipes import RECIPES, check_same, spread
from tests.support import ARCHS, BLACKWELL, HOPPER, wide

pytestmark = pytest.mark.quantize_kernel
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def arguments(format, element=None, block_size=None, scale_type=None):
    return {
        "format": format,
        "element": element,
        "block_size": block_size,
        "scale_type": scale_type,
    }


EVERY = [arguments(*recipe) for recipe in RECIPES]
EVERY += [arguments(name, e) for name in ("fp8_group", "fp8_block") for e in ("e4m3", "e5m2")]
EVERY += [arguments("int4", e, size) for e in ("int4", "uint4") for size in (32, 64, 128, -1)]
EVERY += [arguments("int8_group", "int8")]


def check(target, x, choices):
    """One launch, whose results have the plain path's bits and strides."""
    launches = len(target.run.launches) if target.emulated else 0
    actual, expected = bwkernels.quantize(target.put(x), **choices), plain(x, **choices)
    if target.emulated:
        assert len(target.run.launches) == launches + 1
    if not target.precompiling:
        check_same(actual, expected)
    for ours, theirs in zip(actual.stored[:2], expected.stored[:2], strict=True):
        check_layout(ours, theirs)


def check_layout(one, other):
    assert (one.shape, one.dtype) == (other.shape, other.dtype)
    steps = zip(one.shape, one.stride(), other.stride(), strict=True)
    assert one.numel() == 0 or all(size == 1 or a == b for size, a, b in steps)


def hard_rows(dtype, k=304):
    """Each row has another difficulty. The first two hold all that is not finite."""
    info, x = torch.finfo(F32 if dtype == F64 else dtype), spread(12, k).double().clamp(-6e4, 6e4)
    x[0, 3], x[0, 70], x[0, 140], x[0, k - 1] = math.nan, math.inf, -math.inf, -math.nan
    x[1, 16:32] = math.inf
    x[2], x[3, ::3], x[4, 32:160] = 0, -0.0, 0
    x[5] = torch.randn(k).double() * info.tiny * 2.0 ** (torch.arange(k) // 16 - 8)  # Subnormals.
    x[6] = torch.randn(k).double() * min(info.tiny * 2**30, 1e-3)
    x[7] = (torch.rand(k).double() * 2 - 1) * info.max
    x[7, 0], x[7, 1], x[8], x[9] = info.max, -info.max, x[8].abs(), -x[9].abs()
    # Quotients that are ties, or would be but for the rounding of the scale.
    x[10], x[11] = torch.randint(-112, 113, (k,)) / 16, torch.randint(-84, 85, (k,)) * 0.1875
    x[10, ::16], x[11, ::16] = 7, 15.75
    return x.to(dtype)


@pytest.fixture(autouse=True)
def _poisoned_results(monkeypatch):
    """A byte that the kernel leaves out must not be right by luck."""
    stock = torch.Tensor.new_empty_strided
    poisoned = lambda *a, **k: stock(*a, **k).fill_(85)  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", poisoned)
    yield
    memo.forget()  # Other tests would repeat these calls.


def name_of(value):
    if isinstance(value, dict):
        return "-".join(str(part) for part in value.values() if part)
    return str(value).removeprefix("torch.")


QUICK = [
    (HOPPER, BF16, arguments("fp8_group")),
    (HOPPER, BF16, arguments("fp8_row")),
    (HOPPER, F32, arguments("fp8_block", "e5m2")),
    (HOPPER, BF16, arguments("int4", "uint4", 64)),
    (HOPPER, BF16, arguments("mxfp4")),
    (BLACKWELL, BF16, arguments("nvfp4")),
    (BLACKWELL, BF16, arguments("mxfp8")),
    (BLACKWELL, F16, arguments("int8_row")),
]
# Each recipe meets both architectures, and the dtypes take turns.
OTHERS = [
    (arch, (BF16, F32, F16)[(i + j) % 3], choices)
    for i, choices in enumerate(EVERY)
    for j, arch in enumerate(ARCHS)
]
OTHERS += [
    (HOPPER, F64, arguments("fp8_row", "e5m2")),
    (BLACKWELL, BF16, arguments("int4", scale_type=F16)),
]


@pytest.mark.parametrize(
    ("target", "dtype", "choices"),
    [*QUICK, *(wide(*case) for case in OTHERS)],
    indirect=["target"],
    ids=name_of,
)
def test_hard_values_and_a_ragged_k(target, dtype, choices):
    x = hard_rows(dtype)
    check(target, x[:, :299], choices)
    if choices["format"] in ("fp8", "fp6", "fp4", "nvfp4", "fp8_block"):  # Rows share a scale.
        for rows in (slice(0, 5), slice(2, 3), slice(5, 6), slice(6, 7), slice(10, 12)):
            check(target, x[rows], choices)


LAYOUTS = {
    "vector": lambda x: x[0, 0, 0],
    "one element": lambda x: x[:1, 0, :1, :1],
    "transposed": lambda x: x[0, 0].t(),
    "odd address": lambda x: x[0, 0, :, 1:],
    "stepped": lambda x: x[0, :, ::2, ::3],
    "broadcast": lambda x: x[0, 0, :1].expand(2, 3, -1),
    "two batch strides": lambda x: x.transpose(0, 1),
    "short rows": lambda x: x.view(-1, 24),
}


@pytest.mark.parametrize(
    ("target", "dtype", "choices"),
    [*QUICK[:2], QUICK[5], *map(lambda x: wide(*x), QUICK[2:5])],
    indirect=["target"],
    ids=name_of,
)
def test_any_strides(target, dtype, choices):
    x = spread(2, 2, 3, 144).to(dtype)
    for layout in LAYOUTS.values():
        check(target, layout(x), choices)


@pytest.mark.parametrize(
    ("target", "dtype", "choices", "shape"),
    [
        (*QUICK[1], (2, 1300)),  # A CTA has the row.
        (*QUICK[1], (1, 33000)),  # It cannot hold it.
        (*QUICK[2], (2, 130, 130)),
        (*QUICK[6], (2, 129, 16)),
        wide(HOPPER, F16, arguments("int4", "uint4", -1), (1, 33000)),
    ],
    indirect=["target"],
    ids=name_of,
)
def test_long_rows_and_several_tiles(target, dtype, choices, shape):
    x = torch.randn(shape).to(dtype)
    x.view(-1)[-2] = 9
    check(target, x, choices)


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_every_value_is_rounded_to_e2m1_without_the_instruction(target):
    sizes = torch.arange(0x3D00, 0x4100, dtype=torch.int16).view(BF16)  # From 1/32 to nearly 8.
    x = torch.stack([sizes, -sizes, torch.full_like(sizes, 4), -sizes.flip(0)], 1).view(-1, 128)
    check(target, x, arguments("mxfp4"))


@pytest.mark.parametrize("target", [HOPPER, wide(BLACKWELL)], indirect=True)
@pytest.mark.parametrize("element", ["int4", "uint4"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
def test_ties_and_their_neighbours_are_rounded_to_int4_without_a_division(target, dtype, element):
    """Each group has another scale. Those of few bits give true ties, and the others near ones."""
    scales = torch.cat([torch.arange(16, 32) / 16, 1 + torch.rand(48)]).to(dtype).float()
    ties = (scales[:, None] * torch.arange(-7.5, 8)).to(dtype)
    bits = ties[:, 1:-1].view(torch.int16)
    x = torch.cat([ties, (bits - 1).view(dtype), (bits + 1).view(dtype), ties, ties[:, :4]], 1)
    # With zero points, these rows have an odd one, and then an even one.
    shifted = [(x + scales[:, None] * by).to(dtype) for by in (0.5, 1.5)]
    check(target, torch.cat([x, *shifted]), arguments("int4", element, 64))


TENSOR_WALKS = [
    QUICK[5],
    wide(HOPPER, F16, arguments("fp4")),
    wide(HOPPER, BF16, arguments("fp8")),
    wide(HOPPER, F32, arguments("nvfp4")),
]
tensor_walks = pytest.mark.parametrize(
    ("target", "dtype", "choices"), TENSOR_WALKS, indirect=["target"], ids=name_of
)


@pytest.fixture
def counters(monkeypatch):
    """Emulated launches all get these, as the launches of one stream do on a GPU."""
    zeros = torch.zeros(32, dtype=torch.int32)
    monkeypatch.setattr(targets.Emulated, "counters", lambda _: (zeros.data_ptr(), zeros))
    return zeros


def check_twice(target, shape, dtype, choices, counters):
    """The second peak is lower, so it shows what the first has left. One input is not finite."""
    for peak, row in ((300, -1), (20, 0)):
        x = torch.randn(shape).to(dtype)
        x.view(-1, shape[-1])[row, 5] = peak
        x.view(-1, shape[-1])[70, 0] = math.inf if row else 0
        check(target, x, choices)
        assert not counters.any()


@pytest.mark.sanitize
@tensor_walks
def test_a_part_that_outgrows_the_shelf_is_read_again(
    target, dtype, choices, counters, monkeypatch
):
    monkeypatch.setattr(call, "SHELF_BYTES", STEP_SPANS * SPAN * dtype.itemsize)
    check_twice(target, (2, target.sm_count * STEP_SPANS + 3, 24), dtype, choices, counters)


@pytest.mark.sanitize
@tensor_walks
def test_ctas_read_the_parts_of_those_that_find_no_room(
    target, dtype, choices, counters, monkeypatch
):
    """Waiting for them would never end. The peak lies in the part of one that starts late."""
    ctas, words = target.sm_count + 3, call._words
    monkeypatch.setattr(call, "_words", lambda x, spec, _: words(x, spec, ctas))
    check_twice(target, (ctas * STEP_SPANS, 16), dtype, choices, counters)


@pytest.mark.parametrize(
    ("target", "dtype", "choices"),
    [wide(*QUICK[5]), wide(HOPPER, F32, arguments("nvfp4"))],
    indirect=["target"],
    ids=name_of,
)
def test_the_whole_shelf_fits_an_sm(target, dtype, choices):
    check(target, torch.randn(target.sm_count * 8 + 1, STEP_SPANS * SPAN).to(dtype), choices)


@pytest.mark.parametrize(
    ("target", "dtype", "choices"),
    [QUICK[0], QUICK[3], QUICK[5], wide(*QUICK[4])],
    indirect=["target"],
    ids=name_of,
)
def test_bands_of_rows_may_cross_matrices_and_end_short(target, dtype, choices):
    check(target, spread(3, 23, 264).to(dtype), choices)


@pytest.mark.parametrize(
    ("target", "dtype", "choices"), [QUICK[1], wide(*QUICK[7])], indirect=["target"], ids=name_of
)
def test_a_warp_shares_several_rows_of_a_tall_transposed_tensor(target, dtype, choices):
    x = spread(600, 24 * target.sm_count + 3).to(dtype).t()
    spec = QuantizeSpec(target.arch, dtype, plain(x[:1], **choices).recipe)
    assert call._words(x, spec, target.sm_count).row_threads == 8
    check(target, x, choices)


hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)


@hopper
def test_a_repeated_call_reads_its_own_tensor_and_still_checks(target):
    x = spread(3, 4, 64).to(BF16)
    for each in (x[0], x[1], x[2].clone().requires_grad_()):
        check(target, each.detach(), arguments("fp8_row"))
        assert not bwkernels.quantize(each.to(target.device), "fp8_row").scales.requires_grad
    there = target.put(x[0])
    with pytest.raises(TypeError, match="zero_point must be"):
        bwkernels.quantize(there, "fp8_row", zero_point=0)
    if not target.precompiling:
        there.untyped_storage().resize_(16)
        with pytest.raises(ValueError, match=r"x has shape .* but no memory"):
            bwkernels.quantize(there, "fp8_row")


@hopper
def test_tensors_that_are_copied_first_or_need_no_launch(target):
    x = target.put(spread(2, 2, 2, 3, 16).to(BF16))
    zeros = torch._efficientzerotensor((3, 16), dtype=BF16, device=target.device)
    for each in (x.permute(2, 1, 0, 3, 4), x._neg_view(), zeros, x[:0], x[..., :0]):
        actual = bwkernels.quantize(each, "fp8_row")
        if not target.precompiling:
            values = torch.empty(each.shape, dtype=BF16).copy_(each)
            check_same(actual, plain(values, "fp8_row"))


@hopper
def test_a_compiled_function_makes_the_same_one_launch_at_any_size(target):
    torch.compiler.reset()
    backend = "inductor" if target.on_gpu else "aot_eager"
    compiled = torch.compile(bwkernels.quantize, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 5):
        x = spread(rows, 272).to(BF16)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            actual = compiled(target.put(x), "fp8_group")
        if not target.precompiling:
            check_same(actual, plain(x, "fp8_group"))
    assert not target.emulated or len(target.run.launches) == 2


@pytest.mark.parametrize("choices", EVERY, ids=name_of)
def test_the_operator_gives_the_layouts_that_it_promises(choices):
    """The compiler trusts the fake result, also where the plain path serves the operator."""
    spelled = formats.choose(**choices).spelled()
    for x in (torch.randn(2, 130, 3).mT, torch.randn(40), torch.randn(0, 40), torch.randn(2, 0)):
        real = torch.ops.bwkernels.quantize(x, *spelled)
        fake = [each for each in empty_result(x, formats.choose(**choices)) if each is not None]
        for one, other in zip(real, fake, strict=True):
            check_layout(one, other)


@pytest.mark.parametrize(
    ("target", "dtype", "choices"), [QUICK[0], QUICK[5]], indirect=["target"], ids=name_of
)
def test_a_graph_replays_it(target, dtype, choices):
    if not target.on_gpu:
        pytest.skip("needs a GPU")
    x, graph = torch.randn(2048, 512, dtype=dtype, device=target.device), torch.cuda.CUDAGraph()
    bwkernels.quantize(x, **choices)
    with torch.cuda.graph(graph):
        result = bwkernels.quantize(x, **choices)
    for factor in (4, 0.01):
        x *= factor
        graph.replay()
        check_same(result, plain(x.cpu(), **choices))


def test_meta_tensors_ask_for_one_kernel_at_every_shape():
    found = []
    with targets.on_meta(flagship(HOPPER), found.append), torch.device("meta"):
        for shape in ((8, 4096), (2, 4096, 4096), (77,)):
            bwkernels.quantize(torch.empty(shape, dtype=BF16), "nvfp4")
    assert found == [QuantizeSpec(HOPPER, BF16, formats.choose("nvfp4"))] * 3


@pytest.mark.needs_dsl
@pytest.mark.parametrize(
    ("arch", "dtype", "choices"), [*QUICK, *(wide(*case) for case in OTHERS)], ids=name_of
)
def test_the_machine_code_keeps_everything_in_registers(arch, dtype, choices):
    recipe = plain(torch.empty(1, dtype=dtype, device="meta"), **choices).recipe
    code = machine_code.inspect(cache.fetch(QuantizeSpec(arch, dtype, recipe)).cubin)
    assert code.failures() == []
