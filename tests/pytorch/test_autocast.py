"""Autocast treats `gemm` and `linear` as it treats `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

import bwkernels
from tests.pytorch.support import autocast, check_gradients, draw, leaves, reference
from tests.support import wide

M, N, K = 8, 16, 24


def through_the_operator(x, weight, bias):
    return torch.ops.bwkernels.gemm(x, weight.t(), bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, wide(torch.float16)])
@pytest.mark.parametrize("function", [bwkernels.linear, through_the_operator])
def test_float32_inputs_are_lowered_and_get_float32_gradients(target, function, dtype):
    if target.precompiling:
        function = bwkernels.linear  # The dispatcher has no autocast for meta tensors.
    inputs = leaves(target, (M, K), (N, K), (N,), dtype=torch.float32)
    lowered = autocast(target, dtype)(function)
    assert lowered(*inputs).dtype == dtype
    check_gradients(target, lowered, F.linear, inputs)


def test_mixed_dtypes_are_rounded_as_for_f_linear(target):
    x, weight = draw(target, M, K, dtype=torch.float16), draw(target, N, K).float() * 1.001
    bias = draw(target, N).float() * 1.001
    with autocast(target):
        target.check_equal(bwkernels.linear(x, weight, bias), F.linear(x, weight, bias))


def test_a_float32_result_keeps_its_addends_unrounded(target):
    a, b = draw(target, M, K).float(), draw(target, K, N).float()
    bias, c = draw(target, N).float() + 4096, draw(target, M, N).float() + 4096
    with autocast(target):
        result = bwkernels.gemm(a, b, bias=bias, c=c, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    target.check_equal(result, reference(a, b, bias=bias, c=c))


def test_what_autocast_leaves_alone(target):
    a = draw(target, K, K)
    with autocast(target):
        for operand in (a.double(), a.long()):
            with pytest.raises(TypeError, match=f"got {operand.dtype}"):
                bwkernels.gemm(operand, operand)
        with pytest.raises(TypeError, match="fp32_precision"):
            bwkernels.gemm(a.float(), a.float(), out=torch.empty_like(a))
        with autocast(target, enabled=False), pytest.raises(TypeError, match="fp32_precision"):
            bwkernels.gemm(a.float(), a.float())


def test_the_cpus_autocast_does_not_reach_a_gpu(target):
    if not target.on_gpu:
        pytest.skip("needs a GPU")
    a = draw(target, K, K).float()
    with torch.autocast("cpu"), pytest.raises(TypeError, match="fp32_precision"):
        bwkernels.gemm(a, a)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_weights_cast_lasts_as_long_as_pytorchs(target, mode, cache_enabled):
    if not target.on_gpu:
        pytest.skip("needs a GPU")
    x, weight = draw(target, M, K), torch.nn.Parameter(draw(target, N, K).float())
    graphs = []  # They keep old casts alive, which a later block must not take.
    for _ in range(2):
        with mode(), torch.autocast("cuda", torch.bfloat16, cache_enabled=cache_enabled):
            for ends_block in (False, False, True):
                graphs.append(bwkernels.linear(x, weight))
                target.check_equal(graphs[-1], F.linear(x, weight))
                weight.data.neg_()  # As with some optimizers, the weight's version stays the same.
                if ends_block:
                    torch.clear_autocast_cache()
                    target.check_equal(bwkernels.linear(x, weight), F.linear(x, weight))
                    weight.data.neg_()
        weight.data.add_(1)


def test_casts_are_freed_with_their_block_and_pass_gradients_on(target):
    if not target.on_gpu:
        pytest.skip("needs a GPU")
    x, weight = draw(target, M, K), torch.nn.Parameter(draw(target, N, K).float())
    before = torch.cuda.memory_allocated()
    with autocast(target):
        with torch.no_grad():
            bwkernels.linear(x, weight)
        assert torch.cuda.memory_allocated() > before
        (bwkernels.linear(x, weight) + bwkernels.linear(x, weight)).sum().backward()
    target.check_equal(weight.grad, 2 * x.float().sum(0).expand(N, K))
    weight.grad = None
    assert torch.cuda.memory_allocated() == before


def test_a_float32_layer_follows_autocast_and_leaves_float64_to_pytorch(target):
    layer = torch.nn.Linear(K, N, bias=False, device=target.device)
    layer.weight = torch.nn.Parameter(draw(target, N, K).float())
    model, x = bwkernels.replace_linears(torch.nn.Sequential(layer)), draw(target, M, K).float()
    expected = reference(x, layer.weight.t())
    with autocast(target):
        for dtype, result_dtype in ((torch.float32, torch.bfloat16), (torch.float64,) * 2):
            result = model.to(dtype)(x.to(dtype))
            assert result.dtype == result_dtype
            target.check_equal(result, expected)
