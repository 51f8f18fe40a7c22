"""Our kernel that transposes an operand gives every bit, and zeros in the padding."""

import pytest
import torch

import bwkernels
from bwkernels.gemm.api import forget_calls
from bwkernels.gemm.describe import copies
from bwkernels.gemm.pad.spec import TransposeSpec
from bwkernels.runtime.device import flagship
from bwkernels.runtime.targets import on_meta, target_for
from tests.support import HOPPER, exact_product, integers, wide

# Each makes (..., lines, K) from a tensor of (2, 3, 150, 80), and says if our kernel copies that.
VIEWS = {
    "one whole tile": (lambda x: x[0, 0, :32, :64].t(), True),
    "ragged tiles at an odd address": (lambda x: x[1, 1, 1:, 3:].t(), True),
    "batches": (lambda x: x[:, :, :19, :17].mT, True),
    "a broadcast batch": (lambda x: x[:, :1, :16, :65].expand(2, 3, 16, 65).mT, True),
    "expanded along K": (lambda x: x[0, 0, :1].expand(21, 80).t(), True),
    "batches that do not merge": (lambda x: x[:, :2, :16, :16].mT, False),
    "few lines": (lambda x: x[0, 0, :, :15].t(), False),
    "no unit stride": (lambda x: x[0, 0, :, ::2].t(), False),
}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(copies, "_OWN_KERNEL_FROM", 0)
    forget_calls()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_the_copy_holds_the_operand_and_then_zeros(target, any_size, dtype, view):
    make, is_ours = VIEWS[view]
    limits = torch.iinfo(dtype)
    whole = target.put(torch.randint(limits.min, limits.max, (2, 3, 150, 80), dtype=dtype))
    operand = make(whole)
    depth = operand.shape[-1]
    copy = copies.place_along_k(copies.Matrix.of(operand), depth + 5, "a test", dense=False)
    result = copy(operand, target_for(whole.device))
    assert torch.equal(result[..., :depth].expand(operand.shape), operand)
    assert result.shape[-1] >= depth + 5 and not result[..., depth:].any()
    assert not target.emulated or len(target.run.launches) == is_ours


@pytest.mark.parametrize("dtype", [torch.float32, wide(torch.int8)], ids=str)
@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_a_weights_gradient_transposes_both_operands(target, any_size, tf32, dtype):
    grad, x = integers(70, 40, dtype=dtype), integers(70, 72, dtype=dtype)
    result = bwkernels.gemm(target.put(grad).t(), target.put(x), out_dtype=torch.float32)
    target.check_equal(result, exact_product(grad.t(), x))
    assert not target.emulated or len(target.run.launches) == 3


@pytest.mark.parametrize(("side", "is_ours"), [(512, False), (1024, True)])
def test_only_a_large_operand_is_worth_a_compile(tf32, side, is_ours):
    a, recipes = torch.empty(side, side, device="meta"), set()
    with on_meta(flagship(HOPPER), recipes.add):
        bwkernels.gemm(a, a)
    assert (TransposeSpec(HOPPER, 4) in recipes) == is_ours
