"""Every tensor that `torch.matmul` takes gives the right result, with no needless copy."""

import gc
import math
import random
import sys

import pytest
import torch

import bwkernels
from bwkernels.gemm import api
from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.describe import copies
from bwkernels.gemm.launch import memo
from bwkernels.runtime import targets
from tests.pytorch.support import SMALL, draw, reference, small_gemm
from tests.support import exact_product, integers, operands, wide

M, N, K = 70, 40, 72


def copied(a, b, **arguments):
    return [line.split()[0] for line in bwkernels.explain(a, b, **arguments).copies]


def check_product(target, a, b):
    result = small_gemm(a, b)
    assert result.is_contiguous() and result.dtype == a.dtype
    target.check_equal(result, exact_product(a, b))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((M, 0), (0, N)), ((0,), (0,)), ((2, 3, 0), (2, 0, 5)), ((3, 0), (0,))]
)
def test_k_of_zero_gives_zeros(target, a_shape, b_shape):
    a, b = draw(target, *a_shape), draw(target, *b_shape)
    expected = exact_product(a, b)
    out = target.poisoned(*expected.shape)
    target.check_equal(small_gemm(a, b, out=out), expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8)), ((8,), (0, 8, 8)), ((0, 0), (0, 0))],
)
def test_an_empty_result_launches_nothing(target, a_shape, b_shape, monkeypatch):
    monkeypatch.setattr(api, "Call", None)
    a, b = draw(target, *a_shape), draw(target, *b_shape)
    result = bwkernels.gemm(a, b, use_2cta=True)
    assert (result.shape, result.device) == (exact_product(a, b).shape, a.device)
    assert bwkernels.gemm(a, b, out=result) is result


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((K,), (K,)),
        ((K,), (K, N)),
        ((M, K), (K,)),
        ((K,), (3, K, N)),
        ((2, 3, 5, K), (K,)),
        ((3, 5, K), (K, N)),
        ((5, K), (3, K, N)),
        ((3, 5, K), (3, K, 8)),
        ((3, 1, K), (K, N)),
        ((2, 1, 5, K), (3, K, 8)),
        ((2, 1, 2, 1, 5, K), (2, 1, 2, K, 8)),
    ],
)
def test_vectors_and_broadcasts_need_no_copy(target, a_shape, b_shape):
    a, b = draw(target, *a_shape), draw(target, *b_shape)
    assert copied(a, b) == []
    check_product(target, a, b)


def test_a_shared_weight_makes_batches_into_rows():
    x, weight = torch.empty(8, 4, 3, 64).bfloat16(), torch.empty(32, 64).bfloat16()
    flat = bwkernels.explain(x.flatten(0, 2), weight.t())
    assert bwkernels.explain(x, weight.t()).tuning_key == flat.tuning_key
    assert bwkernels.explain(x, weight.t().expand(8, 4, 64, 32)).tuning_key == flat.tuning_key


# Each makes a (40, 40) view of a (96, 96) matrix, and says whether TMA can read that.
VIEWS = {
    "slice": (lambda x: x[1:41, 8:48], True),
    "every other row": (lambda x: x[:80:2, :40], True),
    "overlapping rows": (lambda x: x.as_strided((40, 40), (8, 1)), True),
    "odd offset": (lambda x: x[:40, 1:41], False),
    "odd offset, transposed": (lambda x: x[:40, 1:41].t(), False),
    "odd stride": (lambda x: x.as_strided((40, 40), (45, 1)), False),
    "no unit stride": (lambda x: x[:80:2, :80:2], False),
    "expanded row": (lambda x: x[:1, :40].expand(40, 40), False),
    "expanded column": (lambda x: x[:40, :1].expand(40, 40), False),
    "expanded scalar": (lambda x: x[:1, :1].expand(40, 40), False),
    "negative bit": (lambda x: torch._neg_view(x[:40, :40]), False),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_copied_only_if_tma_cannot_read_it(target, name):
    make, readable = VIEWS[name]
    view, other = make(draw(target, 96, 96)), draw(target, 40, 40)
    assert copied(view, other) + copied(other, view) == ([] if readable else ["a", "b"])
    check_product(target, view, other)
    check_product(target, other, view)


def test_a_remembered_call_is_not_used_for_tensors_that_only_look_alike(target):
    whole, b = draw(target, 16, 32), draw(target, 16, 16)
    aligned = whole[:, :16]
    for a in (aligned, whole[:, 1:17], torch._neg_view(aligned), aligned):
        check_product(target, a, b)
    for lookalike in (b, torch._neg_view(b)):
        check_product(target, aligned, lookalike)
    zeros = torch._efficientzerotensor(16, 16, dtype=b.dtype, device=b.device)
    target.check_equal(small_gemm(aligned, zeros), torch.zeros(16, 16))


def test_an_out_with_the_negative_bit_reads_as_the_result(target):
    a, b, out = draw(target, 16, 16), draw(target, 16, 16), target.poisoned(16, 16)
    small_gemm(a, b, out=out)
    small_gemm(a, b, out=torch._neg_view(out))
    target.check_equal(out, -exact_product(a, b))


def test_an_odd_k_needs_no_copy_in_a_weight_gradient(target):
    grad, x = draw(target, 111, 24), draw(target, 111, 40)
    assert copied(grad.t(), x) == []
    check_product(target, grad.t(), x)


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_large_operands_are_padded_by_our_own_kernel(target, transposed, monkeypatch):
    monkeypatch.setattr(copies, "_OWN_KERNEL_FROM", 1)
    a = draw(target, 2, 37, 45)[..., 1:]
    a = a.mT if transposed else a
    check_product(target, a, draw(target, a.shape[-1], 8))
    if target.emulated:
        assert len(target.run.launches) == 2


@pytest.mark.parametrize("stride", [0, 1, 3, 10**12])
def test_the_stride_of_a_dimension_of_size_one_does_not_matter(target, stride):
    x, y, b = draw(target, K), draw(target, K), draw(target, K, N)
    row, column = x.as_strided((1, 1, K), (stride, stride, 1)), y.as_strided((K, 1), (1, stride))
    out = target.poisoned(N).as_strided((1, 1, N), (stride, stride, 1))
    assert copied(row, column) + copied(column, row) + copied(row, b, out=out) == []
    target.check_equal(small_gemm(row, column)[0, 0, 0], exact_product(x, y))
    target.check_equal(small_gemm(column, row)[0], torch.outer(y, x))
    target.check_equal(small_gemm(row, b, out=out)[0, 0], exact_product(x, b))


OUTS = {
    "whole chunks": (40, lambda big, n: big[2 : M + 2, 8 : 8 + n]),
    "ragged rows": (38, lambda big, n: big[:M, :n]),
    "odd offset": (40, lambda big, n: big[:M, 1 : n + 1]),
    "odd stride": (39, lambda big, n: big.as_strided((M, n), (41, 1))),
    "no unit stride": (40, lambda big, n: big[:M, : 2 * n : 2]),
    "transposed": (40, lambda big, n: big[:n, :M].t()),
    "one column": (1, lambda big, n: big[:M, 3 : 3 + n]),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", OUTS)
def test_nothing_around_out_is_written(target, name):
    n, view = OUTS[name]
    a, b = map(target.put, operands(M, n, K))
    big, expected = target.poisoned(80, 80), target.poisoned(80, 80)
    view(expected, n).copy_(exact_product(a, b))
    out = view(big, n)
    assert small_gemm(a, b, out=out) is out
    target.check_equal(big, expected)


def test_out_may_have_permuted_batches(target):
    a, b = draw(target, 2, 3, 2, 5, K), draw(target, 2, 3, 2, K, 8)
    out = target.poisoned(2, 5, 3, 2, 8).permute(3, 2, 0, 1, 4)
    target.check_equal(small_gemm(a, b, out=out), exact_product(a, b))


def test_out_may_interleave_with_an_operand(target):
    both, b = draw(target, M, 80), draw(target, 40, 40)
    a, out = both[:, :40], both[:, 40:]
    expected = torch.cat([a.double(), exact_product(a, b)], dim=1)
    small_gemm(a, b, out=out)
    target.check_equal(both, expected)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_nans_just_outside_a_view_stay_out(target, layout):
    def surrounded(rows, columns, transposed):
        if transposed:
            return surrounded(columns, rows, False).t()
        view = target.poisoned(rows + 2, 96)[1:-1, 8 : 8 + columns]
        return view.copy_(integers(rows, columns))

    a, b = surrounded(67, 69, layout[0] == "t"), surrounded(69, 35, layout[1] == "t")
    assert copied(a, b) == []
    check_product(target, a, b)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_poison_stays_in_its_row_and_column_and_batch(target, poison):
    a, b = integers(2, M, K), integers(2, K, N)
    a[1, 0, 0] = b[1, 0, 7] = poison
    expected = (a.double().unsqueeze(-1) * b.double().unsqueeze(1)).sum(2)
    assert (~expected.isfinite()).sum() == M + N - 1
    target.check_equal(small_gemm(target.put(a), target.put(b)), expected)


def test_parameters_and_inference_mode(target):
    weight = torch.nn.Parameter(draw(target, K, N))
    with torch.inference_mode():
        a, out = draw(target, M, K), target.poisoned(M, N)
        assert small_gemm(a, weight).is_inference()
        small_gemm(a, weight, out=out)
    target.check_equal(out, exact_product(a, weight.detach()))
    check_product(target, a, weight.detach())


@pytest.mark.parametrize("strides", [(2**30 + 8, 128, 1), (128, 2**30 + 8, 1), (128, 2**30 + 9, 1)])
def test_offsets_past_2_to_the_31(target, strides):
    """Only the few pages that hold elements are touched."""
    memory = torch.empty(2**31 + 1024, dtype=torch.bfloat16, device=target.device)
    a, b, out, c = (memory.as_strided((3, 3, 8), strides, 16 * i) for i in range(4))
    for tensor in (a, b, c):
        tensor.copy_(integers(3, 3, 8))
    out.fill_(math.nan)
    small_gemm(a[..., :3], b, c=c, out=out)
    target.check_equal(out.clone(), reference(a[..., :3], b, c=c))


@pytest.mark.parametrize(("n", "k"), [(64, 4096), (4096, 64)], ids=["operand", "result"])
def test_more_than_2_to_the_31_elements(target, n, k):
    if target.emulated or (target.on_gpu and torch.cuda.mem_get_info()[0] < 10 << 30):
        pytest.skip("needs a GPU with 10 GiB free")
    rows, repeats = 251, 2100  # An offset that wraps lands on another row, since 251 is prime.
    assert rows * repeats * max(n, k) > 2**31
    block, b = draw(target, rows, k), draw(target, n, k).t()
    result = bwkernels.gemm(block.repeat(repeats, 1), b, out=target.poisoned(rows * repeats, n))
    if target.on_gpu:
        expected = exact_product(block, b).bfloat16()
        for part in result.view(repeats, rows, n).split(100):
            assert torch.equal(part, expected.expand_as(part))
        del result, part
        torch.cuda.empty_cache()


def test_more_than_65535_batches(target, monkeypatch):
    a, b = draw(target, 70_000, 2, 8), draw(target, 70_000, 8, 8)
    if not target.emulated:
        check_product(target, a, b)
        return
    monkeypatch.setattr(
        "bwkernels.emulator.machine.grid.execute", lambda *arguments: None
    )  # Too slow.
    small_gemm(a, b)
    (launch,) = target.run.launches
    is_persistent = bwkernels.explain(a, b, config=SMALL).config.scheduler == "static"
    assert launch.grid == (target.sm_count if is_persistent else 70_000, 1, 1)


@pytest.mark.parametrize("calls", [10_000, wide(100_000)])
def test_calls_with_changing_m_neither_grow_nor_compile(monkeypatch, calls):
    """The host's side of it: launches do nothing, and the kernels asked for are noted."""
    kernels = set()
    monkeypatch.setattr(
        targets.CacheOnly, "launcher", lambda _, recipe: kernels.add(recipe) or (lambda *_: None)
    )
    api.forget_calls()
    monkeypatch.setattr(memo, "MAX_ENTRIES", 200)
    x, b = (torch.empty(m, 512, dtype=torch.bfloat16, device="meta") for m in (8193, 512))
    rows = [x[1:m] for m in range(2, 8193, 11)]

    def blocks_after(inputs):
        for a in inputs:
            bwkernels.gemm(a, b)
            assert memo._count <= 200
        api.forget_calls()
        gc.collect()
        return sys.getallocatedblocks()

    with bwkernels.precompile("sm_90a"):
        before, built = blocks_after(rows), set(kernels)
        after = blocks_after(rows + random.Random(0).choices(rows[::4], k=calls))
    assert kernels == built and len(built) <= len(heuristics.default_configs("sm_90a"))
    assert after - before < max(250, calls // 100)  # Some 100 blocks come and go by themselves.
