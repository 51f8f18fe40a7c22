"""`linear_cross_entropy` against PyTorch and float64."""

import math

import pytest
import torch

import bwkernels
from bwkernels.loss import sums
from tests.loss.support import (
    HIDDEN,
    TOKENS,
    VOCABULARY,
    check_as_close_as_stock,
    evaluated,
    inputs,
    ours,
    stock,
)
from tests.support import HOPPER, wide

BF16, FP16 = torch.bfloat16, torch.float16
# What follows the first product is the same on both architectures.
hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)


@pytest.mark.parametrize(
    ("dtype", "bias", "upstream", "options"),
    [
        (BF16, False, 1.0, {}),
        wide(BF16, True, 0.3, {"reduction": "sum", "ignore_index": 0}),
        wide(BF16, False, 1.0, {"label_smoothing": 1.0}),
        (BF16, False, 1.0, {"softcap": 3.0, "label_smoothing": 0.1}),
        wide(BF16, False, 1.0, {"softcap": 3.0}),
        wide(FP16, True, 1024.0, {"softcap": 5.0, "label_smoothing": 0.1}),
        wide(FP16, False, 65536.0, {}),
        wide(BF16, False, 1.0, {"use_2cta": True, "max_sms": 2}),
    ],
)
def test_it_is_as_close_to_float64_as_pytorch(target, dtype, bias, upstream, options):
    tensors = inputs(dtype, bias=bias)
    if "ignore_index" in options:
        tensors[3].clamp_(min=0)
    check_as_close_as_stock(target, tensors, upstream, **options)


@hopper
@pytest.mark.parametrize("dtype", [BF16, wide(FP16)])
def test_each_token_has_its_own_loss_and_weight(target, dtype):
    check_as_close_as_stock(target, inputs(dtype), torch.randn(TOKENS), reduction="none")


@hopper
@pytest.mark.parametrize("spread", [40.0, wide(3000.0)])
def test_large_logits_whose_spans_have_different_references(target, spread):
    x, weight, _, indices = inputs(spread=spread)
    x[:, 0], weight[:, 0] = 16, -30  # Some rows then have no logit anywhere near 0.
    check_as_close_as_stock(target, (x, weight, None, indices))


@hopper
@pytest.mark.parametrize("highest", [slice(8192, None), wide(slice(64)), wide(slice(4096, 4160))])
def test_the_highest_reference_may_come_in_any_step_of_a_long_row(target, highest):
    """A warp merges 128 spans in each step. The lower spans are close enough to count."""
    x, weight, bias, indices = inputs(tokens=4, vocabulary=8260, spread=0.1, bias=True)
    bias[:], bias[highest] = 42, 46  # References change at 44.
    check_as_close_as_stock(target, (x, weight, bias, indices), slack=2)


@pytest.mark.wide
def test_a_bias_may_rule_out_whole_spans(target):
    x, weight, bias, indices = inputs(bias=True)
    bias[64:256], indices[(indices >= 64) & (indices < 256)] = -math.inf, 5
    check_as_close_as_stock(target, (x, weight, bias - 100, indices))


@pytest.mark.wide
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 1), (3, 1), (3, 2), (20, 8200), (700, 64)])
def test_other_sizes(target, tokens, vocabulary):
    check_as_close_as_stock(target, inputs(tokens=tokens, vocabulary=vocabulary), slack=2)


@pytest.mark.wide
def test_tf32(target):
    tensors = inputs(torch.float32)
    exact = evaluated(stock, tensors, torch.Tensor.double)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        results = ours(target, tensors)
    finally:
        matmul.fp32_precision = before
    for result, truth in zip(results, exact, strict=True):
        target.check_close(result, truth, rtol=0, atol=0.01 * truth.abs().max().item())


@hopper
def test_a_batch_with_no_target_left_gives_nan_and_zero_gradients(target):
    x, weight, _, indices = inputs()
    tensors = x, weight, None, indices.fill_(-100)
    for result, expected in zip(ours(target, tensors), (math.nan, 0, 0), strict=True):
        target.check_equal(result, torch.full(result.shape, expected))


@hopper
def test_no_tokens(target):
    tensors = inputs(tokens=0)
    expected = evaluated(stock, tensors, torch.clone)
    for result, theirs in zip(ours(target, tensors), expected, strict=True):
        target.check_equal(result, theirs)


@hopper
@pytest.mark.sanitize
def test_a_target_out_of_range_spoils_only_its_row(target):
    x, weight, _, indices = inputs()
    rows, wrong = [3, 50, 130, 159], indices.clone()
    wrong[rows] = torch.tensor([VOCABULARY, -1, 2**32 + 5, -(2**40)])
    good, bad = (
        ours(target, (x, weight, None, each), torch.ones(TOKENS), reduction="none")[:2]
        for each in (indices, wrong)
    )
    for expected, result in zip(good, bad, strict=True):
        expected[rows] = math.nan
        target.check_equal(result, expected)


@pytest.mark.wide
def test_batches_strides_and_schedules_change_no_bit(target):
    x, weight, _, indices = inputs()
    expected = ours(target, (x, weight, None, indices))
    gapped = torch.zeros(2, TOKENS // 2 + 1, HIDDEN + 1, dtype=BF16)[:, 1:, 1:]
    gapped.copy_(x.view(2, -1, HIDDEN))
    with target.seeded(7):
        results = ours(target, (gapped, weight, None, indices.view(2, -1).int()))
    for result, same in zip(results, expected, strict=True):
        target.check_equal(result.reshape(same.shape), same)


@pytest.mark.wide
def test_batch_invariance(target):
    x, weight, _, indices = inputs()
    options = {"reduction": "none", "batch_invariant": True}
    whole = ours(target, (x, weight, None, indices), torch.ones(TOKENS), **options)
    few = ours(target, (x[3:6], weight, None, indices[3:6]), torch.ones(3), **options)
    target.check_equal(few[0], whole[0][3:6])
    target.check_equal(few[1], whole[1][3:6])


@hopper
def test_a_kept_graph_keeps_its_gradients_unscaled(target, monkeypatch):
    monkeypatch.setattr(sums, "_OWN_KERNEL_FROM", 0)
    x, weight, _, indices = inputs()
    weight = target.put(weight).requires_grad_()
    loss = bwkernels.linear_cross_entropy(target.put(x), weight, target.put(indices))
    (tripled,) = torch.autograd.grad(3 * loss, weight, retain_graph=True)
    (plain,) = torch.autograd.grad(loss, weight, retain_graph=True)
    (fifth,) = torch.autograd.grad(0.2 * loss, weight)
    target.check_equal(tripled, plain.float() * 3)
    target.check_equal(fifth, plain.float() * 0.2)


@pytest.mark.parametrize("rows", [1, 255, 257, 513, 843, 1792, 1793, 50257, 128256])
def test_finishing_a_part_of_the_gradient_spoils_no_sum_that_is_still_needed(rows):
    gradient, expected = torch.empty(rows, 3, dtype=BF16), torch.randn(rows, 3)
    parts = sums.weight_sums(gradient, in_one_step=False)
    for part in parts:
        part.running.copy_(expected[part.rows])
    for part in parts:
        part.final.fill_(torch.nan)  # A kernel's stores may come before any of its loads.
        part.final.copy_(part.running)
    assert torch.equal(gradient, expected.to(BF16))
    assert len(parts[-1].running) <= 4 * rows / 7 + 2 * 256
