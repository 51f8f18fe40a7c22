"""A repeated plain call takes a shortcut, and nothing else does."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import bwkernels
from bwkernels.gemm import api
from bwkernels.pytorch import shortcut
from tests.pytorch.support import autocast, check_gradients, draw, leaves, reference


@pytest.fixture
def known(target):
    """Two operands that have been multiplied before. Meta tensors need an offset to count."""
    a, b = draw(target, 17, 32)[1:, :16], draw(target, 17, 16)[1:]
    api.forget_calls()
    bwkernels.gemm(a, b)
    return a, b


def test_a_repeated_call_takes_it(target, known, monkeypatch):
    a, b = known
    monkeypatch.setattr(api, "call_for", None)
    a.copy_(draw(target, 16, 16))
    target.check_equal(bwkernels.gemm(a, b), reference(a, b))
    api.forget_calls()
    assert shortcut.repeat(a, b) is None


def test_tensors_that_only_look_alike_do_not(target, known):
    a, b = known
    shifted = draw(target, 16, 32)[:, 1:17]
    for pair in (
        (shifted, b),
        (torch._neg_view(a), b),
        (a, torch._neg_view(b)),
        (a, b.t()),
        (b, a),
    ):
        assert shortcut.repeat(*pair) is None
        for _ in range(2):
            target.check_equal(bwkernels.gemm(*pair), reference(*pair))
            pair[0].add_(1)
    with pytest.raises(TypeError, match="same dtype"):
        bwkernels.gemm(a, b.view(torch.float16))


def test_a_repeated_call_with_out_takes_it_and_keeps_every_check(target, known, monkeypatch):
    a, b = known
    out, spare = draw(target, 17, 16)[1:], draw(target, 17 * 16)
    bwkernels.gemm(a, b, out=out)
    with monkeypatch.context() as patch:
        patch.setattr(api, "call_for", None)
        version = out.zero_()._version
        assert bwkernels.gemm(a, b, out=out) is out
    assert out._version > version
    target.check_equal(out, reference(a, b))
    if not target.precompiling:
        with pytest.raises(ValueError, match="out overlaps b"):
            bwkernels.gemm(a, b, out=b)
    with pytest.raises(TypeError, match="out"):
        bwkernels.gemm(a, b, out=3)
    with pytest.raises(RuntimeError, match="out"):
        bwkernels.gemm(a, b, out=out.detach().requires_grad_())
    for other in (spare[1:257].view(16, 16), out.t(), torch._neg_view(out)):
        assert shortcut.repeat(a, b, other) is None
        target.check_equal(bwkernels.gemm(a, b, out=other), reference(a, b))


def test_a_freed_storage_is_noticed(target):
    a, b = draw(target, 16, 16), draw(target, 16, 16)
    bwkernels.gemm(a, b)
    b.untyped_storage().resize_(0)
    if not target.precompiling:
        with pytest.raises(ValueError, match="no memory"):
            bwkernels.gemm(a, b)


def test_whatever_watches_calls_still_sees_them(target, known):
    a, b = known
    for watcher in (autocast(target, torch.float16), forward_ad.dual_level(), torch.device("cpu")):
        if not target.precompiling:
            with watcher:
                assert shortcut.repeat(a, b) is None
    assert "bwkernels.gemm" in make_fx(lambda a, b: bwkernels.gemm(a, b))(a, b).code
    traced = torch.jit.trace(lambda a, b: bwkernels.gemm(a, b), (a, b), check_trace=False)
    assert "bwkernels::gemm" in str(traced.graph)
    weight = b.detach().requires_grad_()
    with torch.no_grad():
        bwkernels.gemm(a, weight)
    assert bwkernels.gemm(a, weight).requires_grad


def test_each_emulated_architecture_runs_its_own_kernel(target, known):
    if not target.emulated:
        pytest.skip("needs the emulator")
    with bwkernels.emulate("sm_90a" if target.arch == "sm_100a" else "sm_100a") as other:
        bwkernels.gemm(*known)
    assert f".target {other.arch}" in other.launches[0].ptx


@pytest.mark.parametrize("left", [0, 64], ids=["freed", "shrunk"])
@pytest.mark.parametrize("name", ["a", "b", "bias", "c", "out"])
def test_a_storage_that_no_longer_holds_a_view_is_noticed(target, name, left):
    """Sharded training keeps its parameters as views, at offsets, of a buffer that it frees."""
    shapes = {"a": (16, 16), "b": (16, 16), "bias": (16,), "c": (16, 16), "out": (16, 16)}
    given = {key: draw(target, 4, *shape)[3] for key, shape in shapes.items()}
    calls = [lambda: bwkernels.gemm(**given)]
    if name in ("a", "b", "bias"):
        calls.append(lambda: bwkernels.linear(given["a"], given["b"], given["bias"]))
    for call in calls:
        call()
    given[name].untyped_storage().resize_(left)
    for call in [] if target.precompiling else calls:
        with pytest.raises(ValueError, match=f"{name} has shape .* but no memory"):
            call()


def test_a_dispatch_mode_sees_a_call_that_was_made_before(target, known):
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(operator)
            return operator(*arguments, **(keywords or {}))

    for call in (bwkernels.gemm, torch.ops.bwkernels.gemm, torch.ops.bwkernels.gemm.default):
        call(*known)
        with Recording():
            call(*known)
    assert seen == [torch.ops.bwkernels.gemm.default] * 3


def test_a_compiled_graphs_repeated_call_skips_the_dispatcher(target, known, monkeypatch):
    a, b = (x.clone() for x in known)
    backend = "aot_eager" if target.precompiling else "inductor"
    compiled = torch.compile(bwkernels.gemm, backend=backend, fullgraph=True)
    for _ in range(2):  # The first run of a graph is watched.
        compiled(a, b)
    repeat, ways = shortcut.repeat, []
    monkeypatch.setattr(shortcut, "repeat", lambda *x: ways.append(x[-1][0]) or repeat(*x))
    target.check_equal(compiled(a, b), reference(a, b))
    if not target.precompiling:  # Meta tensors always go through it.
        assert ways == ["before the dispatcher"]


def test_the_operators_shortcut_tells_its_arguments_apart(target, known):
    operator, (a, b) = torch.ops.bwkernels.gemm.default, known
    for _ in range(2):
        target.check_equal(operator(a, b=b, beta=1), reference(a, b))
        target.check_equal(operator(a, b, alpha=2), reference(2 * a, b))
    assert operator(a.requires_grad_(), b, beta=1).requires_grad


def test_the_operators_shortcut_leaves_wrapped_tensors_to_the_dispatcher(target, known):
    """All of these have the type `torch.Tensor`."""
    operator, (a, b) = torch.ops.bwkernels.gemm.default, known
    stack = torch.stack([a, 2 * a])
    for _ in range(2):
        target.check_equal(operator(a, b), reference(a, b))
        target.check_equal(operator(torch._neg_view(a), b), reference(-a, b))
        functional = operator(*map(torch._to_functional_tensor, known))
        target.check_equal(torch._from_functional_tensor(functional), reference(a, b))
        batched = torch._remove_batch_dim(operator(torch._add_batch_dim(stack, 0, 0), b), 0, 2, 0)
        target.check_equal(batched, reference(stack, b))
        assert operator(a.to("meta"), b.to("meta")).is_meta


def test_the_profiler_sees_a_repeated_call_by_name(target, known):
    bwkernels.linear(*known)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bwkernels.gemm(*known)
        bwkernels.linear(*known)
    assert (
        sum(event.name == "bwkernels::gemm" and not event.cpu_parent for event in profile.events())
        == 2
    )


@pytest.mark.parametrize("way", ["plain", "autocast", "default device"])
def test_a_repeated_layer_checks_nothing_again_and_has_the_right_gradients(
    target, way, monkeypatch
):
    surroundings = {
        "plain": contextlib.nullcontext,
        "autocast": lambda: autocast(target),
        "default device": lambda: torch.device(target.device),
    }[way]

    def layer(*inputs):
        with surroundings():
            return bwkernels.linear(*inputs)

    dtype = torch.float32 if way == "autocast" else torch.bfloat16
    for _ in range(2):
        inputs = leaves(target, (2, 8, 24), (16, 24), (16,), dtype=dtype)
        check_gradients(target, layer, torch.nn.functional.linear, inputs)
        monkeypatch.setattr(api, "call_for", None)


def test_a_repeated_layer_has_second_derivatives(target):
    def penalty(linear, x, weight):
        (grad,) = torch.autograd.grad(linear(x, weight).sum(), x, create_graph=True)
        return grad

    for _ in range(2):
        x, weight = leaves(target, (8, 24), (16, 24))
        ours, theirs = (
            torch.autograd.grad(penalty(linear, x, weight).sum(), weight)[0]
            for linear in (bwkernels.linear, torch.nn.functional.linear)
        )
        target.check_equal(ours, theirs)


def test_an_option_that_only_equals_a_valid_one_is_refused(target, known):
    for call in (bwkernels.gemm, bwkernels.linear):
        call(*known, batch_invariant=True)
        with pytest.raises(TypeError, match="batch_invariant"):
            call(*known, batch_invariant=1)


def test_a_repeated_call_with_c_takes_it_with_its_own_numbers(target, known, monkeypatch):
    (a, b), c = known, draw(target, 17, 16)[1:]
    bwkernels.gemm(a, b, c=c, alpha=2.0, beta=3.0)
    with monkeypatch.context() as patch:
        patch.setattr(api, "call_for", None)
        result = bwkernels.gemm(a, b, c=c, alpha=-1.0, beta=2.0)
    target.check_equal(result, 2 * c.double() - reference(a, b))
    # Each of these needs another kernel, or an error.
    c.fill_(torch.nan)
    target.check_equal(bwkernels.gemm(a, b, c=c, alpha=2.0, beta=0.0), 2 * reference(a, b))
    target.check_equal(bwkernels.gemm(a, b, alpha=2.0, beta=3.0), 2 * reference(a, b))
    with pytest.raises(TypeError, match="alpha"):
        bwkernels.gemm(a, b, c=c, alpha="2", beta=3.0)


def test_a_repeated_call_tells_c_from_out(target, known):
    (a, b), c, out = known, draw(target, 17, 16)[1:], draw(target, 17, 16)[1:]
    for written in (out, c, c, out, c[:]):
        expected = reference(a, b) + c.double()
        target.check_equal(bwkernels.gemm(a, b, c=c, out=written), expected)
        c.copy_(draw(target, 16, 16))
