"""`grouped_mm` in PyTorch. The kernels' own guarantees are tested with the kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import bwkernels
from bwkernels.gemm import api
from bwkernels.pytorch.grouped import calls
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.pytorch.support import autocast, draw, leaves
from tests.support import ARCHS, HOPPER, wide

G, M, K, N = 4, 24, 24, 24
ENDS, TAIL = (5, 5, 6, 19), 19  # An empty group, one of a single line, and a tail.
SHAPES = {"m": ((M, K), (G, K, N)), "k": ((M, K), (K, N)), "n": ((G, M, K), (K, N))}
SHAPES["none"] = (G, M, K), (G, K, N)
# The dimension of a, of b and of the result that the offsets cut.
CUTS = {"m": (0, None, 0), "k": (1, 0, None), "n": (None, 1, 1), "none": (None, None, None)}
CLOSE = {"rtol": 2e-2, "atol": 0.3}

on_hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)


def reference(a, b, ends, bias=None, function=lambda y: y, extras=()):
    """A loop over the groups, which touches nothing past the last of them."""
    results, start = [], 0
    for group, end in enumerate(ends or [0] * G):
        cut = slice(start, end := max(start, end))
        row = 0 if bias is None else bias if bias.dim() == 1 else bias[group]
        if a.dim() == b.dim():
            y = a[group] @ b[group] if a.dim() == 3 else a[:, cut] @ b[cut]
            results.append(function(y + row, *(x.expand(G, *y.shape)[group] for x in extras)))
        elif a.dim() == 2:
            own = (x.expand(len(a), -1)[cut] for x in extras)
            results.append(function(a[cut] @ b[group] + row, *own))
        else:
            y = a[group] @ b[:, cut] + (0 if bias is None else row[cut])
            results.append(function(y, *(x.expand(-1, b.shape[1])[:, cut] for x in extras)))
        start = end
    if a.dim() == b.dim():
        return torch.stack(results)
    if a.dim() == 2:
        return F.pad(torch.cat(results), (0, 0, 0, len(a) - start))
    return F.pad(torch.cat(results, 1), (0, b.shape[1] - start))


def poisoned(tensor, dimension):
    if dimension is not None:
        tensor.detach().narrow(dimension, TAIL, tensor.shape[dimension] - TAIL).fill_(math.nan)
    return tensor


def operands(target, form):
    """Leaves with NaN in their tails. Weights are stored as (G, N, K), as a model's are."""
    a, b = (draw(target, *shape) for shape in SHAPES[form])
    b = b.mT if b.dim() == 3 else b
    return [poisoned(x, cut).requires_grad_() for x, cut in zip((a, b), CUTS[form], strict=False)]


def offsets(target, ends=ENDS, dtype=torch.int32):
    return None if ends is None else torch.tensor(ends, dtype=dtype).to(target.device)


def check(target, ours, theirs, inputs, cut, **tolerances):
    """Compare the results, and the gradients for one whose tail holds NaN."""
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = ours(*inputs), theirs(*doubles)
    upstream = poisoned(draw(target, *actual.shape, dtype=actual.dtype), cut)
    found = actual, *torch.autograd.grad(actual, inputs, upstream)
    wanted = expected, *torch.autograd.grad(expected, doubles, upstream.double())
    for one, other in zip(found, wanted, strict=True):
        assert target.precompiling or not other.isnan().any()
        target.check_close(one, other, **(tolerances or {"rtol": 0, "atol": 0}))
    return found


@pytest.mark.parametrize("form", ["m", wide("k"), wide("n"), wide("none")])
@pytest.mark.parametrize("bias_shape", [(G, N), wide((N,))], ids=["each", "shared"])
def test_results_and_gradients_are_exact_and_zero_in_tails(target, form, bias_shape):
    ends = None if form == "none" else ENDS
    offs, inputs = offsets(target, ends), [*operands(target, form), *leaves(target, bias_shape)]
    for _ in range(2):  # The second time takes the shortcut.
        found = check(
            target,
            lambda a, b, bias: bwkernels.grouped_mm(a, b, offs=offs, bias=bias),
            lambda a, b, bias: reference(a, b, ends, bias),
            inputs,
            CUTS[form][2],
        )
    assert found[2].stride() == inputs[1].stride()


@on_hopper
@pytest.mark.parametrize("form", ["m", wide("n")])
def test_gradients_clamp_bad_offsets_as_the_product_does(target, form):
    ends = (-3, 11, 7, TAIL)
    offs = offsets(target, ends, torch.int64)
    check(
        target,
        lambda a, b, bias: bwkernels.grouped_mm(a, b, offs=offs, bias=bias),
        lambda a, b, bias: reference(a, b, ends, bias),
        [*operands(target, form), *leaves(target, (G, N))],
        CUTS[form][2],
    )


@on_hopper
def test_no_rows_give_zero_gradients(target):
    a, b, bias = leaves(target, (0, K), (G, K, N), (G, N))
    y = bwkernels.grouped_mm(a, b, offs=offsets(target, (0,) * G), bias=bias)
    for grad, like in zip(torch.autograd.grad(y.sum(), (a, b, bias)), (a, b, bias), strict=True):
        target.check_equal(grad, torch.zeros_like(like))


def scaled(y, scale, skip):
    return torch.relu(y) * scale + skip


@pytest.mark.wide
@pytest.mark.parametrize("form", SHAPES)
def test_a_function_with_extras(target, form):
    ends, cut = None if form == "none" else ENDS, CUTS[form][2]
    offs, (bias, scale, skip) = offsets(target, ends), leaves(target, (G, N), (1, N), (M, N))
    check(
        target,
        lambda a, b, bias, *extras: bwkernels.grouped_mm(
            a, b, offs=offs, bias=bias, activation=scaled, extras=extras
        ),
        lambda a, b, bias, *extras: reference(a, b, ends, bias, scaled, extras),
        [*operands(target, form), bias, scale, poisoned(skip, cut)],
        cut,
    )


def halves(y):
    return torch.relu(y[:, : N // 2]) * y[:, N // 2 :]


@pytest.mark.wide
@pytest.mark.parametrize("form", ["m", "k", "none"])
@pytest.mark.parametrize("layout", ["halves", "interleaved", "pairs"])
def test_gating(target, form, layout):
    ends = None if form == "none" else ENDS
    offs = offsets(target, ends)

    def ours(a, b, bias):
        activation = bwkernels.Gated("reglu", interleaved=layout == "interleaved")
        b, bias = (b.chunk(2, -1), bias.chunk(2, -1)) if layout == "pairs" else (b, bias)
        return bwkernels.grouped_mm(a, b, offs=offs, bias=bias, activation=activation)

    def theirs(a, b, bias):
        gate = (lambda y: torch.relu(y[:, ::2]) * y[:, 1::2]) if layout == "interleaved" else halves
        return reference(a, b, ends, bias, gate)

    inputs = [*operands(target, form), *leaves(target, (G, N))]
    check(target, ours, theirs, inputs, CUTS[form][2], rtol=2e-2, atol=4)


@on_hopper
@pytest.mark.parametrize("layout", ["halves", wide("interleaved"), wide("pairs")])
@pytest.mark.parametrize("is_compiled", [False, wide(True)], ids=["eager", "compiled"])
def test_a_gate_on_columns_that_the_offsets_cut(target, layout, is_compiled):
    """A column of the result is zero if its gate or its up projection lies in the tail."""
    offs, is_pair = offsets(target), layout == "pairs"
    activation = bwkernels.Gated("reglu", interleaved=layout == "interleaved")

    def ours(a, b, bias):
        b, bias = ((b, 2 * b), (bias, -bias)) if is_pair else (b, bias)
        return bwkernels.grouped_mm(a, b, offs=offs, bias=bias, activation=activation)

    def theirs(a, b, bias):
        y = reference(a, b, ENDS, bias)
        if is_pair:
            return torch.relu(y) * reference(a, 2 * b, ENDS, -bias)
        return torch.relu(y[:, ::2]) * y[:, 1::2] if layout == "interleaved" else halves(y)

    inputs = [*operands(target, "n"), *leaves(target, (G, N))]
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    for _ in range(2):  # The first call must leave no shortcut that the second would trip over.
        check(target, ours, theirs, inputs, None, rtol=2e-2, atol=4)


@pytest.mark.wide
@on_hopper
def test_a_float32_gradient_keeps_its_precision_in_the_bias(target):
    (a, b), (bias,) = operands(target, "m"), leaves(target, (G, N), dtype=torch.float32)
    y = bwkernels.grouped_mm(
        a.detach(), b.detach(), offs=offsets(target), bias=bias, out_dtype=torch.float32
    )
    upstream = poisoned(draw(target, M, N, dtype=torch.float32) + 2**-12, 0)
    sums = [part.sum(0) for part in upstream[:TAIL].tensor_split(ENDS[:-1])]
    target.check_equal(torch.autograd.grad(y, bias, upstream)[0], torch.stack(sums))


@pytest.mark.wide
@pytest.mark.parametrize("format", ["int8_row", "int4"])
def test_quantized_weights_pass_gradients_to_the_rest(target, format):
    weights, offs = bwkernels.quantize(draw(target, G, N, 128), format), offsets(target)
    a, bias = leaves(target, (M, 128), (G, N))
    check(
        target,
        lambda a, bias: bwkernels.grouped_mm(a, weights.mT, offs=offs, bias=bias),
        lambda a, bias: reference(a, weights.dequantize().double().mT, ENDS, bias),
        [poisoned(a, 0), bias],
        0,
        **CLOSE,
    )


@pytest.mark.wide
@on_hopper
def test_second_derivatives(target):
    def penalty(product):
        def function(a, b, scale):
            grads = torch.autograd.grad(product(a, b, scale).sum(), (a, b), create_graph=True)
            return grads[0].float() + grads[1].float().sum()

        return function

    def square(y, scale):
        return y * y * scale / 64

    offs, scale = offsets(target), poisoned(leaves(target, (M, 1))[0], 0)
    check(
        target,
        penalty(
            lambda a, b, x: bwkernels.grouped_mm(a, b, offs=offs, activation=square, extras=[x])
        ),
        penalty(lambda a, b, x: reference(a, b, ENDS, None, square, [x])),
        [*operands(target, "m"), scale],
        None,
        rtol=5e-2,
        atol=8,
    )


@on_hopper
def test_torch_func_and_forward_mode(target):
    (a, b), offs = (x.detach() for x in operands(target, "m")), offsets(target)
    bias, tangent = draw(target, G, N), draw(target, G, N)

    def product(a, bias=bias):
        return bwkernels.grouped_mm(a, b, offs=offs, bias=bias)

    expected = reference(a.double(), b.double(), ENDS, bias.double())
    mapped = torch.func.vmap(product)(torch.stack([a, a]))
    target.check_equal(mapped, torch.stack([expected, expected]))
    grad = torch.func.grad(lambda bias: (product(a, bias) * a.new_ones(M, N)).sum())(bias)
    target.check_equal(grad, torch.tensor([5, 0, 1, 13]).unsqueeze(1).expand(G, N))
    with forward_ad.dual_level():
        y = product(forward_ad.make_dual(a, a), forward_ad.make_dual(bias, tangent))
        found = forward_ad.unpack_dual(y).tangent
    target.check_equal(found, reference(a.double(), b.double(), ENDS, tangent.double()))


@on_hopper
def test_autocast(target):
    offs = offsets(target)

    def ours(a, b, bias):
        with autocast(target):
            y = bwkernels.grouped_mm(a, b, offs=offs, bias=bias)
        assert y.dtype == torch.bfloat16
        return y

    inputs = [x.detach().float() for x in (*operands(target, "m"), draw(target, G, N))]
    inputs = [x.requires_grad_() for x in inputs]
    check(target, ours, lambda a, b, bias: reference(a, b, ENDS, bias), inputs, 0)


@on_hopper
@pytest.mark.parametrize(
    ("form", "activation"), [("m", None), wide("m", halves), wide("k", None), wide("n", None)]
)
def test_one_compiled_graph_serves_every_size_and_routing(target, fresh_compiler, form, activation):
    from torch._dynamo.testing import CompileCounterWithBackend

    def product(a, b, bias, offs):
        gate = activation and bwkernels.Gated(lambda gate, up: torch.relu(gate) * up)
        return bwkernels.grouped_mm(a, b, offs=offs, bias=bias, activation=gate)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(product, backend=counter, fullgraph=True, dynamic=True)
    for size, ends in ((40, (9, 9, 10, TAIL)), (32, ENDS)):
        m, k, n = (size if form == name else 24 for name in "mkn")
        shapes = {"m": [(m, k), (G, n, k)], "k": [(m, k), (k, n)], "n": [(G, m, k), (k, n)]}[form]
        offs, turn = offsets(target, ends), (lambda b: b.mT if form == "m" else b)
        check(
            target,
            lambda a, b, bias: compiled(a, turn(b), bias, offs),  # noqa: B023
            lambda a, b, bias: reference(a, turn(b), ends, bias, activation or (lambda y: y)),  # noqa: B023
            leaves(target, *shapes, (G, n)),
            CUTS[form][2],
            **({"rtol": 2e-2, "atol": 4} if activation else {}),
        )
    assert counter.frame_count == 1


@on_hopper
def test_a_repeated_call_skips_the_checks_and_follows_the_offsets(target, monkeypatch):
    (a, b), bias = (x.detach() for x in operands(target, "m")), draw(target, G, N)
    offs = offsets(target)
    bwkernels.grouped_mm(a, b, offs=offs, bias=bias)
    monkeypatch.setattr(calls, "multiply", None)
    offs.copy_(offsets(target, ends := (0, 8, 17, 17)))
    expected = reference(a.double(), b.double(), ends, bias.double())
    target.check_equal(bwkernels.grouped_mm(a, b, offs=offs, bias=bias), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="graphs need a GPU")
def test_a_captured_step_follows_the_offsets(target):
    inputs, offs = [*operands(target, "m"), *leaves(target, (G, N))], offsets(target)
    upstream = draw(target, M, N)

    def step(product, a, b, bias):
        y = product(a, b, bias)
        return y.detach(), *torch.autograd.grad(y, (a, b, bias), upstream.to(y.dtype))

    def ours(a, b, bias):
        return bwkernels.grouped_mm(a, b, offs=offs, bias=bias)

    step(ours, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(ours, *inputs)
    offs.copy_(offsets(target, ends := (0, 8, 17, 17)))
    graph.replay()
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    wanted = step(lambda a, b, bias: reference(a, b, ends, bias), *doubles)
    for one, other in zip(found, wanted, strict=True):
        target.check_equal(one, other)


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


META_OFFS = on_meta(G, dtype=torch.int32)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("form", SHAPES)
def test_a_training_step_on_meta_tensors_reads_no_value(arch, form):
    """A meta tensor has none, so reading `offs` would raise."""
    inputs = [on_meta(*shape).requires_grad_() for shape in (*SHAPES[form], (G, N))]
    offs, kernels = None if form == "none" else META_OFFS, []
    api.forget_calls()
    with targets.on_meta(flagship(arch), kernels.append):
        y = bwkernels.grouped_mm(*inputs[:2], offs=offs, bias=inputs[2], activation="gelu")
        grads = torch.autograd.grad(y, inputs, torch.empty_like(y))
    assert [x.shape for x in grads] == [x.shape for x in inputs] and len(set(kernels)) >= 4


def test_a_frozen_weight_lets_the_input_go():
    a, b, saved = on_meta(M, K).requires_grad_(), on_meta(G, K, N), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        bwkernels.grouped_mm(a, b, offs=META_OFFS)
    assert saved == [b.shape, META_OFFS.shape]


@pytest.mark.parametrize("form", SHAPES)
def test_flops_count_each_term_once(form):
    a, b = (on_meta(*shape).requires_grad_() for shape in SHAPES[form])
    with FlopCounterMode(display=False) as counter:
        bwkernels.grouped_mm(a, b, offs=None if form == "none" else META_OFFS).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * M * N * K * (G if form == "none" else 1)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"mat_a": [1.0]}, TypeError, "mat_a must be a torch.Tensor"),
        ({"mat_b": on_meta(N)}, ValueError, "mat_b must have 2 or 3 dimensions"),
        ({"mat_b": on_meta(G, 8, N)}, ValueError, "K must be the same.*b is mat_b"),
        ({"mat_b": on_meta(G, K, N, dtype=torch.float16)}, TypeError, "same dtype"),
        ({"offs": None}, ValueError, "offs must give each group's end"),
        ({"offs": [1, 2, 3, 4]}, TypeError, "offs must be a torch.Tensor"),
        ({"offs": on_meta(G)}, TypeError, "offs must be torch.int32 or torch.int64"),
        ({"offs": META_OFFS[:3]}, ValueError, "offs must have an end for each"),
        ({"offs": torch.zeros(G, dtype=torch.int32)}, ValueError, "offs is on cpu"),
        ({"bias": on_meta(3, N)}, ValueError, "bias must have shape"),
        ({"bias": 1.0}, TypeError, "bias must be"),
        ({"activation": "soft"}, ValueError, "activation must be one of"),
        (
            {"mat_a": on_meta(G, M, K), "mat_b": on_meta(K, 7), "activation": "swiglu"},
            ValueError,
            "2N",
        ),
        ({"max_sms": 0}, ValueError, "max_sms"),
        ({"mat_a": on_meta(G, M, K)}, ValueError, "offs must be None"),
        ({"mat_a": on_meta(1, M, K), "offs": None}, ValueError, "same number of groups"),
        ({"mat_a": on_meta(G, M, K), "offs": None, "bias": on_meta(1, N)}, ValueError, "bias must"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    arguments = {"mat_a": on_meta(M, K), "mat_b": on_meta(G, K, N), "offs": META_OFFS} | changes
    with pytest.raises(error, match=words):
        bwkernels.grouped_mm(**arguments)
