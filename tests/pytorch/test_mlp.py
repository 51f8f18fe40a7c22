"""`mlp`: its result, its gradients, what it launches and what it keeps."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bwkernels
from bwkernels import Gated, mlp
from bwkernels.gemm.launch import memo
from bwkernels.pytorch.mlp import backward, functional
from tests.pytorch.support import ACTIVATIONS, autocast, draw, leaves
from tests.support import BLACKWELL, HOPPER, wide

M, H, WIDTH = 8, 24, 16
on_one_architecture = pytest.mark.parametrize("target", [HOPPER], indirect=True)
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def tensors(target, width=WIDTH, rows=(2, M // 2), biases=False):
    shapes = (*rows, H), (width, H), (width, H), (H, width), *[(width,), (width,), (H,)] * biases
    inputs = leaves(target, *shapes)
    inputs[0].detach().mul_(0.125)
    return inputs


def stock(x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, function=F.silu):
    return F.linear(
        function(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias), down, down_bias
    )


def ours(x, gate, up, down, *biases, layout="pair", activation="swiglu"):
    def joined(*parts):
        if layout == "pair" or not parts:
            return parts or None
        return torch.stack(parts, int(layout == "interleaved")).flatten(0, 1)

    activation = Gated(activation, interleaved=True) if layout == "interleaved" else activation
    more = {"up_bias": joined(*biases[:2]), "down_bias": biases[2] if biases else None}
    return mlp(x, joined(gate, up), down, activation=activation, **more)


def check_close(target, actual, expected):
    """The hidden values are rounded to bfloat16, so errors go with the size of a sum's terms."""
    size = 0 if target.precompiling else expected.abs().max().item()
    target.check_close(actual, expected, rtol=0, atol=2**-6 * size)


def check(target, function, reference, inputs):
    doubles = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    actual, expected = function(*inputs), reference(*doubles)
    upstream = draw(target, *actual.shape)
    found = torch.autograd.grad(actual, [x for x in inputs if x.requires_grad], upstream)
    wanted = torch.autograd.grad(
        expected, [x for x in doubles if x.requires_grad], upstream.double()
    )
    for one, other in zip((actual, *found), (expected, *wanted), strict=True):
        check_close(target, one, other)


@pytest.mark.parametrize("layout", ["pair", "halves", "interleaved"])
def test_swiglu_and_its_gradients(target, layout):
    for _ in range(2):  # The second call is a repeated one.
        check(target, lambda *x: ours(*x, layout=layout), stock, tensors(target))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("layout", "width", "rows"),
    [("pair", 13, (3,)), ("halves", 136, (2, 150)), ("interleaved", 20, ()), ("pair", 8, (0,))],
)
def test_biases_and_other_sizes(target, layout, width, rows):
    def fused(*inputs):
        return ours(*inputs, layout=layout, activation="geglu")

    inputs = tensors(target, width, rows, biases=True)
    if rows == (0,):
        grads = torch.autograd.grad(fused(*inputs).sum(), inputs)
        for grad, tensor in zip(grads, inputs, strict=True):
            target.check_equal(grad, torch.zeros_like(tensor))
    else:
        for _ in range(2):
            check(target, fused, lambda *x: stock(*x, function=F.gelu), inputs)


@on_one_architecture
@pytest.mark.wide
@pytest.mark.parametrize("activation", ["gelu_tanh", None, lambda y: F.relu(y) ** 2])
def test_without_a_gate_and_with_transposed_weights(target, activation):
    def fused(x, up, down):
        return mlp(x, up.t(), down.t(), activation=activation)

    def plain(x, up, down):
        return ACTIVATIONS.get(activation, activation)(x @ up) @ down

    for _ in range(2):
        check(target, fused, plain, leaves(target, (M, H), (H, WIDTH), (WIDTH, H)))


@on_one_architecture
@pytest.mark.parametrize("frozen", [(0, 2), wide((1, 2, 3)), wide((0, 1, 2))])
def test_frozen_tensors(target, frozen):
    inputs = [x.requires_grad_(i not in frozen) for i, x in enumerate(tensors(target))]
    check(target, ours, stock, inputs)


@on_one_architecture
@pytest.mark.parametrize("layout", ["pair", wide("halves"), wide("interleaved")])
def test_a_repeated_step_skips_the_usual_way_in_both_passes(target, layout, monkeypatch):
    def fused(x, *weights):
        return ours(x.transpose(0, 1), *weights, layout=layout)  # These rows need a copy.

    def plain(x, *weights):
        return stock(x.transpose(0, 1), *weights)

    for function, reference in (functools.partial(ours, layout=layout), stock), (fused, plain):
        check(target, function, reference, tensors(target))
        with monkeypatch.context() as patch:
            if not target.precompiling:
                patch.delattr(backward, "_by_products")
                if function is not fused:
                    patch.delattr(functional, "_remembered")
            check(target, function, reference, tensors(target))


@on_one_architecture
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view_as(x)])
def test_weights_that_were_tied_in_one_step_may_differ_in_the_next(target, alias):
    def tied(function):
        return lambda x, gate, _, down: function(x, gate, alias(gate), down) + 0 * _.sum()

    memo.forget()
    check(target, tied(ours), tied(stock), tensors(target))
    check(target, ours, stock, tensors(target))


@on_one_architecture
def test_a_repeated_call_follows_the_grad_mode_and_what_requires_a_gradient(target):
    inputs = tensors(target)
    for _ in range(2):
        with torch.no_grad():
            assert not ours(*inputs).requires_grad
        assert ours(*inputs).requires_grad
        assert not ours(*(x.detach() for x in inputs)).requires_grad


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.seen.append(func.name())
        return func(*args, **(kwargs or {}))


@on_one_architecture
def test_it_launches_only_products_and_keeps_only_the_input_and_the_sums(target):
    inputs, upstream, saved = tensors(target), draw(target, 2, M // 2, H), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = ours(*inputs)
    assert not target.emulated or len(target.run.launches) == 2
    kept = [x.untyped_storage().nbytes() for x in saved if not any(x is y for y in inputs)]
    assert kept == [2 * M * WIDTH] * 2
    with Operators() as operators:
        torch.autograd.grad(y, inputs, upstream)
    assert operators.seen == ["bwkernels::fused_gemm", *["bwkernels::gemm"] * 4]
    assert not target.emulated or len(target.run.launches) == 7


@pytest.mark.parametrize(
    ("target", "layout"),
    [(HOPPER, "pair"), wide(HOPPER, "interleaved"), wide(BLACKWELL, "pair")],
    indirect=["target"],
)
def test_the_gradient_of_x_takes_one_launch_if_the_weights_make_a_stack(target, layout):
    inputs = [x.requires_grad_(i == 0) for i, x in enumerate(tensors(target, width=128))]
    for _ in range(2):
        check(target, lambda *x: ours(*x, layout=layout), stock, inputs)
    assert not target.emulated or len(target.run.launches) == 2 * 4
    y, upstream = ours(*inputs, layout=layout), draw(target, 2, M // 2, H)
    (unwatched,) = torch.autograd.grad(y, inputs[0], upstream, retain_graph=True)
    with Operators() as operators:
        target.check_equal(*torch.autograd.grad(y, inputs[0], upstream)[:1], unwatched)
    assert operators.seen[:2] == ["bwkernels::fused_gemm", "bwkernels::stacked_gemm"]


@on_one_architecture
def test_without_gradients_and_under_autocast(target):
    for _ in range(2):
        inputs = tensors(target)
        with torch.no_grad():
            check_close(target, ours(*inputs), stock(*(x.double() for x in inputs)))
    assert not target.emulated or len(target.run.launches) == 4
    with autocast(target):
        check(target, ours, stock, [torch.nn.Parameter(x.float()) for x in inputs])


@on_one_architecture
@pytest.mark.parametrize("backend", ["aot_eager", wide("inductor")])
def test_compiled(target, backend):
    backend = "aot_eager" if target.precompiling else backend
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for rows in (M // 2, 3):
        check(target, compiled, stock, tensors(target, rows=(2, rows)))
    assert not target.emulated or len(target.run.launches) == 14
    with torch.no_grad():
        inputs = tensors(target)
        target.check_equal(compiled(*inputs), ours(*inputs))


@on_one_architecture
def test_checkpointed_and_exported(target):
    class Layer(torch.nn.Module):
        def forward(self, x, gate, up, down):
            return ours(x, gate, up, down)

    inputs, file = tensors(target), io.BytesIO()
    check(target, lambda *x: checkpoint(ours, *x, use_reentrant=False), stock, inputs)
    if not target.precompiling:
        torch.export.save(torch.export.export(Layer(), tuple(inputs)), file)
        check(target, torch.export.load(file).module(), stock, inputs)


@on_one_architecture
@pytest.mark.wide
def test_second_derivatives_and_torch_func(target):
    def gradient_of(function):
        return lambda *x: torch.autograd.grad(function(*x).sum(), x[0], create_graph=True)[0]

    inputs = tensors(target)
    check(target, gradient_of(ours), gradient_of(stock), inputs)
    found = torch.func.grad(lambda *x: ours(*x).sum())(*inputs)
    check_close(target, found, gradient_of(stock)(*(x.double() for x in inputs)))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("width", [WIDTH, 128])
def test_flops_are_those_of_the_stock_layers(width):
    inputs = [meta(*x).requires_grad_() for x in ((M, H), (width, H), (width, H), (H, width))]
    counts = []
    for function in (ours, stock):
        with FlopCounterMode(display=False) as counter:
            function(*inputs).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [18 * M * H * width] * 2


@on_one_architecture
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("down", (H, WIDTH + 8), ValueError),
        ("down", None, TypeError),
        ("down_bias", (H + 1,), ValueError),
        ("up", (2 * WIDTH + 1, H), ValueError),
        ("up", (2, 2 * WIDTH, H), ValueError),
        ("up_bias", (WIDTH,), ValueError),
        ("x", [1.0], TypeError),
        ("activation", "swish", ValueError),
        ("max_sms", 0, ValueError),
    ],
)
def test_bad_arguments_are_named_before_any_launch(target, requires_grad, name, value, error):
    shapes = {"x": (M, H), "up": (2 * WIDTH, H), "down": (H, WIDTH), name: value}
    arguments = {
        key: draw(target, *x).requires_grad_(requires_grad) if isinstance(x, tuple) else x
        for key, x in shapes.items()
    }
    with pytest.raises(error, match=name):
        bwkernels.mlp(**arguments)
    assert not target.emulated or not target.run.launches
