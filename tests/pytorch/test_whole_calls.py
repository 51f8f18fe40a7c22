"""A fused module's inference is remembered whole, and still follows every later change."""

import copy

import pytest
import torch
from torch import nn

import bwkernels
from bwkernels.pytorch.conversion import mlp
from bwkernels.pytorch.conversion.experts import forms
from tests.pytorch.test_experts_in_models import E, H, build, experts_of
from tests.pytorch.test_fused_modules import language_model, own
from tests.support import HOPPER, wide

pytestmark = pytest.mark.parametrize("target", [HOPPER], indirect=True)


def fused(kind, target, **options):
    """A converted module, and what gives new inputs of so many rows for it."""
    if kind == "swiglu":
        module = own(kind, "cpu")
    elif kind == "gpt2":
        module = language_model(kind, "cpu", n_inner=H).transformer.h[0].mlp
    else:
        (module,) = experts_of(build(kind, "cpu"))
    bwkernels.convert(module.to(target.device), **options)

    def inputs(rows=5):
        x = torch.randn(rows, H).to(target.device, torch.bfloat16)
        weights, index = torch.rand(rows, E).to(x).topk(2)
        return (x,) if kind in ("swiglu", "gpt2") else (x, index, weights)

    return module, inputs


def check_as_with_gradients(target, module, inputs):
    """A call with gradients enabled is never remembered whole. Frozen, it has the same kernels."""
    expected = copy.deepcopy(module).requires_grad_(False)(*inputs)
    with torch.no_grad():
        found = module(*inputs)
    assert found.dtype == expected.dtype
    assert target.precompiling or torch.equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("swiglu", None),
        ("mixtral", None),
        wide("gpt2", None),  # Its weights are transposed, and here square too.
        wide("gpt_oss", None),  # So are these, and it has biases and an activation of its own.
        wide("mixtral", {"format": "int4", "block_size": 32}),
    ],
)
def test_a_repeated_call_skips_the_usual_way_and_reads_new_weights(
    target, kind, weights, monkeypatch
):
    (first, inputs), (second, _) = (fused(kind, target, weights=weights) for _ in range(2))
    given = inputs()
    expected = copy.deepcopy(second).requires_grad_(False)(*given)
    with torch.no_grad():
        first(*inputs())
        monkeypatch.setattr(mlp, "mlp", None)
        monkeypatch.setattr(forms, "moe", None)
        found = second(*given)
    assert target.precompiling or torch.equal(found, expected)


@pytest.mark.parametrize("kind", ["swiglu", "mixtral"])
def test_a_call_that_only_looks_alike_takes_the_usual_way(target, kind):
    module, inputs = fused(kind, target)
    check_as_with_gradients(target, module, inputs())
    check_as_with_gradients(target, module, inputs(rows=3))
    x, *routing = inputs()
    check_as_with_gradients(target, module, (torch._neg_view(x), *routing))
    check_as_with_gradients(target, module, (x[None], *routing))
    assert module(x, *routing).requires_grad
    next(module.parameters()).untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises((ValueError, RuntimeError), match="storage"):
        module(x, *routing)


def test_a_hook_that_is_added_later_is_called(target):
    (module, inputs), seen = fused("swiglu", target), []
    with torch.no_grad():
        module(*inputs())
        module.out.register_forward_hook(lambda *_: seen.append(True))
        module(*inputs())
    assert seen == [True]


@pytest.mark.wide
def test_experts_follow_a_later_change_of_their_activation(target):
    module, inputs = fused("mixtral", target)
    check_as_with_gradients(target, module, inputs())
    module.act_fn = nn.ReLU()
    check_as_with_gradients(target, module, inputs())
