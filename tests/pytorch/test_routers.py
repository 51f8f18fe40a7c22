"""`convert` on the routers of mixtures of experts."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bwkernels
from bwkernels.experts.spec import TopKGradientSpec, TopKSpec
from bwkernels.pytorch.moe import top_k
from bwkernels.pytorch.warm_up import needed_kernels
from bwkernels.runtime.device import flagship
from bwkernels.runtime.targets import on_meta
from tests.pytorch.test_experts_in_models import build, distance
from tests.pytorch.test_fused_modules import launches
from tests.support import HOPPER, wide

hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)
H, E = 32, 8


class Own(nn.Module):
    def __init__(self, change=None, experts=E):
        super().__init__()
        self.weight, self.k = nn.Parameter(torch.randn(experts, H) / H**0.5), 2
        self.change = change

    def forward(self, x):
        steps = {"x": x}

        def step(name, value):
            is_changed = self.change is not None and CHANGES[self.change][0] == name
            steps[name] = CHANGES[self.change][1](self, value, steps) if is_changed else value
            return steps[name]

        logits = step("logits", F.linear(step("input", x), self.weight))
        weights, index = step("shares", logits.float().softmax(-1)).topk(self.k)
        weights = step("weights", weights / weights.sum(-1, keepdim=True))
        return step("results", (logits, weights, index))


# Each look-alike changes one step.
CHANGES = {
    "some rows": ("input", lambda m, x, _: x[:100000]),
    "float32 product": ("logits", lambda m, _, s: F.linear(s["x"].float(), m.weight.float())),
    "temperature": ("logits", lambda m, y, _: y / 1.0001),
    "noise in training": ("logits", lambda m, y, _: y + torch.rand_like(y) if m.training else y),
    "sigmoid": ("shares", lambda m, _, s: s["logits"].float().sigmoid()),
    "16-bit softmax": ("shares", lambda m, _, s: s["logits"].softmax(-1)),
    "softmax over tokens": ("shares", lambda m, _, s: s["logits"].float().softmax(0)),
    "second softmax": ("weights", lambda m, y, _: y.softmax(-1)),
    "detached": ("weights", lambda m, y, _: y.detach()),
    "another order": ("results", lambda m, y, _: (y[1], y[2], y[0])),
    "two results": ("results", lambda m, y, _: y[1:]),
}


class Reversed(Own):
    def forward(self, x):
        return super().forward(x)[::-1]


def own(change=None, device="meta", dtype=torch.bfloat16, **sizes):
    return Own(change, **sizes).to(device, dtype)


def rows(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, H, dtype=dtype, device="meta")


def kinds_launched(module, x):
    return [isinstance(spec, TopKSpec) for spec in launches(module, x)]


def in_order(results):
    return results[::-1] if results[0].dtype == torch.int64 else results


@pytest.fixture
def kernel_chooses(monkeypatch):
    """On the emulator too. The tests' logits have no ties."""
    monkeypatch.setattr(top_k, "_breaks_ties_otherwise", lambda logits: False)


def router_of(family, device):
    if family == "own":
        return own(device=device)
    if family == "reversed":
        return Reversed().to(device, torch.bfloat16)
    sizes = {"num_experts" if family in ("qwen3_moe", "olmoe") else "num_local_experts": E}
    modules = build(family, "cpu", **sizes).named_modules()
    return next(x for name, x in modules if name.endswith((".gate", ".router"))).to(device)


@hopper
@pytest.mark.parametrize(
    "family", ["reversed", "qwen3_moe", *map(wide, ("mixtral", "olmoe", "granitemoe", "gpt_oss"))]
)
def test_results_and_two_derivatives_agree_with_the_stock_router(target, family, kernel_chooses):
    stock = router_of(family, target.device)
    ours = copy.deepcopy(stock)
    assert bwkernels.convert(ours).share == 1
    x = torch.randn(6, H).to(target.device, torch.bfloat16).requires_grad_()
    factors = torch.randn(6, 2).to(x)

    def results(router):
        logits, weights, index = in_order(router(x))
        loss = (weights * factors).sum() + logits.float().square().mean()
        first = torch.autograd.grad(loss, [x, *router.parameters()], create_graph=True)
        (second,) = torch.autograd.grad(first[0].square().sum(), x)
        return index, logits, weights, *first, second

    found, expected = results(ours), results(stock)
    assert [(y.dtype, y.shape) for y in found] == [(y.dtype, y.shape) for y in expected]
    with torch.no_grad():
        inferred = [in_order(ours(x)) for _ in range(2)]  # The second is remembered whole.
    if not target.precompiling:
        assert torch.equal(found[0], expected[0])
        assert all(
            torch.equal(y, each[i - 1]) for each in inferred for i, y in enumerate(found[:3])
        )
        assert max(distance(a.detach(), b.detach()) for a, b in zip(found, expected)) < 0.03  # noqa: B905


@hopper
def test_equal_logits_go_to_the_experts_of_the_stock_router(target):
    stock = own(device=target.device)
    stock.weight.data = torch.randint(-1, 2, (E, H)).to(stock.weight) * (torch.arange(H) < 2).to(
        stock.weight
    )
    ours, x = copy.deepcopy(stock), torch.randint(-1, 2, (16, H)).to(stock.weight)
    bwkernels.convert(ours)
    found, expected = (router(x)[2].sort().values for router in (ours, stock))
    assert target.precompiling or torch.equal(found, expected)


@pytest.mark.parametrize("family", ["own", "reversed", "qwen3_moe", "mixtral", "granitemoe"])
def test_tokens_in_a_batch_keep_the_routers_own_shapes(family):
    stock = router_of(family, "meta")
    ours = copy.deepcopy(stock)
    bwkernels.convert(ours)
    assert kinds_launched(ours, rows(2, 3)) == [False, True]
    forms = [[(y.dtype, y.shape) for y in router(rows(2, 3))] for router in (ours, stock)]
    assert forms[0] == forms[1]


@pytest.mark.parametrize("change", CHANGES)
def test_a_look_alike_is_left_with_the_reason(change):
    report = bwkernels.convert(router := own(change))
    assert "does more than a product, a top-k and a softmax" in report.skipped[""]
    assert report.share == 0 and type(router) is Own


def test_float32_and_too_many_experts_are_left_with_the_reason():
    assert "float32" in bwkernels.convert(own(dtype=torch.float32)).skipped[""]
    assert "among over 512" in bwkernels.convert(own(experts=520)).skipped[""]


def test_its_own_forward_runs_after_a_change_or_a_cast():
    bwkernels.convert(router := own())
    assert kinds_launched(copy.deepcopy(router).float(), rows(3, dtype=torch.float32)) == []
    router.k = 3
    assert kinds_launched(router, rows(3)) == [] and router(rows(3))[2].shape == (3, 3)


def test_it_is_pickled_skipped_and_never_quantized():
    model = nn.Sequential(own())
    assert "top 2" in bwkernels.convert(model, weights="int4").converted["0"]
    assert type(model[0].weight) is nn.Parameter and list(model.state_dict()) == ["0.weight"]
    assert kinds_launched(pickle.loads(pickle.dumps(model)), rows(3)) == [False, True]
    bwkernels.convert(model, skip="0")
    assert type(model[0]) is Own


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, torch.profiler.profile])
def test_the_gradient_is_a_launch_that_warm_up_covers_and_the_profiler_sees(watcher):
    bwkernels.convert(router := own())
    specs = []
    with on_meta(flagship(HOPPER), specs.append), watcher():
        router(rows(5))[1].sum().backward()
    assert sum(isinstance(spec, TopKGradientSpec) for spec in specs) == 1
    assert set(specs) <= needed_kernels(router, 8, True, flagship(HOPPER))


def test_warm_up_covers_it_under_autocast_too():
    bwkernels.convert(router := own())
    with torch.autocast("cpu", torch.float16):
        needed = needed_kernels(router, 8, True, flagship(HOPPER))
        used = launches(router, rows(5, dtype=torch.float32))
    assert set(used) <= needed and used[-1].dtype == torch.float16


@hopper
def test_the_compiler_and_the_transforms_take_it(target, kernel_chooses, fresh_compiler):
    bwkernels.convert(router := own(device=target.device))
    x = torch.randn(6, H).to(target.device, torch.bfloat16).requires_grad_()

    def first_weights(x):
        return router(x)[1][:, 0].sum()

    compiled = torch.compile(first_weights, backend="aot_eager", fullgraph=True, dynamic=True)
    expected, found = (torch.autograd.grad(f(x), x)[0] for f in (first_weights, compiled))
    transformed = torch.func.grad(first_weights)(x.detach())
    if not target.precompiling:
        assert torch.equal(found, expected) and distance(transformed.detach(), expected) < 0.02
