"""The kernel that chooses each token's experts, and its operator."""

import math

import pytest
import torch
from torch.autograd import forward_ad

from bwkernels.machine_code import inspect
from bwkernels.runtime import cache
from bwkernels.runtime.device import flagship
from bwkernels.runtime.targets import on_meta
from tests.support import ARCHS, HOPPER, wide

top_k = torch.ops.bwkernels.top_k
hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)


def by_torch(logits, k, over_all):
    """In float64. A stable sort puts the first of equal logits first, and a NaN before all."""
    chosen, index = (x[:, :k] for x in logits.double().sort(descending=True, stable=True))
    weights = logits.double().softmax(-1).gather(-1, index) if over_all else chosen.softmax(-1)
    return weights, index


def check(target, logits, k, over_all, in_float32, max_sms=None):
    weights, index = top_k(target.put(logits), k, over_all, in_float32, max_sms)
    expected_weights, expected_index = by_torch(logits, k, over_all)
    target.check_equal(index, expected_index)
    assert weights.dtype == (torch.float32 if in_float32 else logits.dtype)
    if not target.precompiling:
        error = 1e-5 if in_float32 else torch.finfo(logits.dtype).eps
        found = weights.cpu().double()
        torch.testing.assert_close(found, expected_weights, rtol=error, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("experts", "k", "dtype", "over_all", "in_float32"),
    [
        (128, 8, torch.bfloat16, False, False),
        (60, 4, torch.float16, True, True),
        wide(1, 1, torch.bfloat16, False, False),
        wide(32, 32, torch.float16, False, False),
        wide(512, 10, torch.bfloat16, True, False),
    ],
)
def test_it_takes_the_largest_logits_and_the_first_of_equal_ones(
    target, experts, k, dtype, over_all, in_float32
):
    logits = (3 * torch.randn(14, experts)).to(dtype)
    logits[0] = 0
    logits[1] = torch.randint(-2, 3, (experts,)) * 0.5
    logits[2] = -logits[2].abs()
    logits[3] = torch.tensor([0.0, -0.0]).repeat(experts)[1 : experts + 1]
    logits[4] = logits[4].sign() * torch.finfo(dtype).max
    logits[5] *= torch.finfo(dtype).tiny / 8  # Subnormal.
    logits[6, 1:] = logits[7] = -math.inf
    logits[8, -1] = math.inf
    logits[9, -1], logits[9, 0] = math.nan, math.inf
    logits[10, ::2] = -torch.tensor(math.nan, dtype=dtype)
    check(target, logits, k, over_all, in_float32)


@hopper
def test_any_number_of_tokens_with_any_strides_on_any_number_of_sms(target):
    logits = torch.randn(128, 70).bfloat16().t()
    check(target, logits, 8, False, False, max_sms=1)
    check(target, logits[:0], 8, False, False)


@pytest.mark.parametrize(
    "case",
    [
        (128, 8, torch.bfloat16, False),
        (60, 4, torch.float16, True),
        wide((32, 32, torch.float16, False)),
        wide((512, 10, torch.bfloat16, True)),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])  # The kernel, and PyTorch's operators.
def test_the_gradient_is_that_of_the_softmax(target, case, create_graph):
    experts, k, dtype, over_all = case
    # Both are transposed, and there are more tokens than one SM has warps.
    logits, grad = torch.randn(experts, 37).to(dtype).t(), torch.randn(k, 37).to(dtype).t()
    logits[0], logits[1, 1:], logits[2, -1], grad[3, 0] = 0, -math.inf, math.nan, math.inf
    ours, exact = target.put(logits).requires_grad_(), logits.double().requires_grad_()
    weights, index = top_k(ours, k, over_all, over_all, 1)
    upstream = target.put(grad).to(weights.dtype)
    (found,) = torch.autograd.grad(weights, ours, upstream, create_graph=create_graph)
    (expected,) = torch.autograd.grad(by_torch(exact, k, over_all)[0], exact, grad.double())
    assert not index.requires_grad
    if not target.precompiling:
        error, found = torch.finfo(dtype).eps, found.detach().cpu().double()
        torch.testing.assert_close(found, expected, rtol=error, atol=1e-6, equal_nan=True)


@hopper
def test_the_gradient_takes_no_tokens_a_batch_of_gradients_and_a_tangent(target):
    logits = target.put(torch.randn(3, 128).bfloat16()).requires_grad_()
    (empty,) = torch.autograd.grad(top_k(logits[:0], 8, False, False, None)[0].sum(), logits)
    target.check_equal(empty, torch.zeros_like(logits, device="cpu"))
    weights, grads = top_k(logits, 8, False, False, None)[0], torch.randn(2, 3, 8).to(logits)
    each = [torch.autograd.grad(weights, logits, grad, retain_graph=True)[0] for grad in grads]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(grads[0].clone(), grads[1].clone())
        both = forward_ad.unpack_dual(
            *torch.autograd.grad(weights, logits, dual, retain_graph=True)
        )
    (batch,) = torch.autograd.grad(weights, logits, grads, is_grads_batched=True)
    if not target.precompiling:
        torch.testing.assert_close(batch, torch.stack(each))
        torch.testing.assert_close(list(both), each)  # It is linear in the weights' gradient.


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "error", "message"),
    [
        ((3, 8), torch.float32, 2, TypeError, "logits must be bfloat16 or float16"),
        ((2, 3, 8), torch.bfloat16, 2, ValueError, "logits must be a matrix"),
        ((3, 513), torch.bfloat16, 2, ValueError, "at most 512 columns"),
        ((3, 8), torch.bfloat16, 9, ValueError, "k must be from 1 to 8"),
        ((3, 64), torch.bfloat16, 33, ValueError, "k must be from 1 to 32"),
        ((3, 8), torch.bfloat16, 0, ValueError, "k must be from 1"),
    ],
)
def test_bad_arguments_are_refused(shape, dtype, k, error, message):
    with pytest.raises(error, match=message):
        top_k(torch.empty(shape, dtype=dtype, device="meta"), k, False, False, None)


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("experts", [128, wide(512)])
def test_the_logits_stay_in_registers(arch, experts):
    specs, logits = [], torch.empty(8, experts, dtype=torch.bfloat16, device="meta")
    with on_meta(flagship(arch), specs.append):
        weights, _ = top_k(logits.requires_grad_(), 8, experts > 128, False, None)
        weights.backward(torch.empty_like(weights))
    assert [inspect(cache.fetch(spec).cubin).failures() for spec in specs] == [[], []]
