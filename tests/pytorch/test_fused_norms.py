"""`convert(model, fuse_norms=True)`. No kernel of ours runs here, so the norms run on the CPU."""

import copy
import pickle

import pytest
import torch
from torch import nn

import bwkernels
from tests.pytorch.test_fused_modules import H, language_model


class Own(nn.Module):
    def __init__(self, formula="llama"):
        super().__init__()
        self.formula, self.eps, self.seen = formula, 1e-5, []
        self.weight = nn.Parameter(torch.randn(H, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return FORMULAS[self.formula](self, x)


def _unit(m, x, dim=-1):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + m.eps)).type_as(x)


def _remembering(m, x):
    m.seen.append(x)
    return m.weight * _unit(m, x)


NORMS = {
    "llama": lambda m, x: m.weight * _unit(m, x),
    "gemma": lambda m, x: (_unit(m, x.float()) * (1 + m.weight.float())).to(x.dtype),
    "divided": lambda m, x: x / (m.eps + (x * x).mean(-1, keepdim=True)).sqrt() * m.weight,
}
LOOK_ALIKES = {
    "centred": lambda m, x: m.weight * _unit(m, x - x.mean(-1, keepdim=True)),
    "scaled": lambda m, x: m.weight * _unit(m, x) * 1.001,
    "eps outside": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
    "second dimension": lambda m, x: m.weight * _unit(m, x, 1),
    "clamped": lambda m, x: m.weight * _unit(m, x.clamp(max=1e4)),
    "detached": lambda m, x: m.weight.detach() * _unit(m, x),
    "float32 result": lambda m, x: m.weight * _unit(m, x.float()),
    "other in training": lambda m, x: (m.weight + int(m.training)) * _unit(m, x),
    "state": _remembering,
}
FORMULAS = NORMS | LOOK_ALIKES


def pair(formula="llama", dtype=torch.bfloat16):
    stock = Own(formula).to(dtype)
    ours = copy.deepcopy(stock)
    assert bwkernels.convert(ours, fuse_norms=True).converted == {"": "torch.rms_norm"}
    return ours, stock


def rows(dtype=torch.bfloat16):
    return torch.randn(3, 5, H, generator=torch.Generator().manual_seed(1)).to(dtype)


def is_fused(module, x):
    """Whether the call leaves out the forward's own operators."""
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with Spy():
        module(x)
    return torch.rms_norm in calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("formula", NORMS)
def test_results_and_gradients_are_the_norms_own(formula, dtype):
    ours, stock = pair(formula, dtype)
    exact = stock.float()
    found = []
    for module, x in ((ours, rows(dtype)), (exact, rows(dtype).float())):
        y = module(x.requires_grad_())
        found.append([y, *torch.autograd.grad(y, (x, module.weight), rows(dtype).flip(0).to(y))])
    assert is_fused(ours, rows(dtype))
    for mine, theirs in zip(*found, strict=True):
        assert mine.dtype == dtype
        assert (mine - theirs).norm() <= 2 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.parametrize("formula", LOOK_ALIKES)
def test_a_look_alike_is_left_with_the_reason(formula):
    module = Own(formula)
    report = bwkernels.convert(module, fuse_norms=True)
    assert "plain RMS norm" in report.skipped[""]
    assert type(module) is Own and module.seen == []


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2", "phi3", "gpt_oss"])
def test_the_usual_models_norms_are_fused_only_on_request(family):
    model = language_model(family)
    norms = {name for name, each in model.named_modules() if "RMSNorm" in type(each).__name__}
    keys, stock = list(model.state_dict()), type(model.model.norm)
    plain = bwkernels.convert(model)
    report = bwkernels.convert(model, fuse_norms=True)
    assert report.converted == plain.converted | dict.fromkeys(norms, "torch.rms_norm")
    assert (report.skipped, report.share) == (plain.skipped, plain.share)
    assert list(model.state_dict()) == keys and isinstance(model.model.norm, stock)
    assert bwkernels.convert(model) == plain and type(model.model.norm) is stock


def test_skip_and_pytorchs_own_norms_are_left():
    model = nn.Sequential(Own(), Own(), nn.RMSNorm(H), nn.LayerNorm(H, bias=False), nn.PReLU(H))
    report = bwkernels.convert(model, fuse_norms=True, skip=["0"])
    assert (report.converted, report.skipped) == ({"1": "torch.rms_norm"}, {})


@pytest.mark.parametrize(
    "x",
    [rows(torch.float32), rows().transpose(0, 1), rows()[..., :1].contiguous()],
    ids=["another dtype", "transposed", "broadcast"],
)
def test_an_input_whose_result_would_differ_takes_the_own_forward(x):
    ours, stock = pair()
    assert not is_fused(ours, x)
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0, check_stride=True)


def test_autocast_leaves_the_dtype_alone():
    ours, stock = pair()
    with torch.autocast("cpu", torch.bfloat16):
        assert is_fused(ours, rows()) and ours(rows()).dtype == stock(rows()).dtype


def test_a_new_epsilon_ends_the_fusion_and_a_new_weight_does_not():
    ours, stock = pair()
    ours.weight = stock.weight = nn.Parameter(2 * stock.weight.detach())
    assert is_fused(ours, rows())
    ours.eps = stock.eps = 0.5
    assert torch.equal(ours(rows()), stock(rows()))


def test_copies_stay_fused_and_tracers_see_the_own_forward():
    ours, stock = pair()
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert is_fused(twin, rows()) and torch.equal(twin(rows()), ours(rows()))
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for traced in (compiled, torch.fx.symbolic_trace(nn.Sequential(ours))):
        assert torch.equal(traced(rows()), stock(rows()))


def test_the_flag_is_checked_first():
    layer = nn.Linear(H, H).bfloat16()
    with pytest.raises(TypeError, match="fuse_norms must be True or False, got 'yes'"):
        bwkernels.convert(layer, fuse_norms="yes")
    assert type(layer) is nn.Linear
