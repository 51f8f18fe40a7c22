"""A call with a new number of rows is made from an earlier one, and is as if it were made anew."""

import ctypes
import gc
import random
import weakref

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig, quantize
from bwkernels.gemm import api
from bwkernels.gemm.choose import tuned
from bwkernels.gemm.spec.arguments import Scratch, Sizes, Strides
from bwkernels.runtime import targets
from tests.support import ARCHS, HOPPER, exact_product, integers

BF16, K, N = torch.bfloat16, 512, 1280


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


@pytest.fixture(params=ARCHS)
def launches(request, monkeypatch):
    """Nothing runs. Each launch is noted as its kernel, strides and sizes."""
    seen = []

    def launcher(self, spec):
        count = len(spec.tensor_names)
        skipped = len(spec.number_names) + len(Scratch._fields) + count
        more = bool(spec.signature.gated) * (1 + count) + spec.signature.stacked
        words = ctypes.c_int64 * (count * len(Strides._fields) + len(Sizes._fields) + more)
        return lambda at, _: seen.append((spec, list(words.from_address(at[0] + 8 * skipped))))

    monkeypatch.setattr(targets.Emulated, "launcher", launcher)
    monkeypatch.setattr("bwkernels.pytorch.quantize.kernel_target", lambda device: None)
    api.forget_calls()
    with bwkernels.emulate(request.param, sm_count=132), torch.no_grad():
        yield seen
    api.forget_calls()


@pytest.fixture
def described(monkeypatch):
    """The M of each call that was prepared from the start."""
    rows, describe = [], api.describe
    monkeypatch.setattr(api, "describe", lambda *x: rows.append(x[0].a.shape) or describe(*x))
    return rows


def layers():
    w, up, down, bias = empty(N, K), empty(N, K), empty(K, N), empty(N)
    narrow = torch.nn.Sequential(torch.nn.Linear(K, N, dtype=BF16), torch.nn.Linear(N, K).to(BF16))
    bwkernels.convert(narrow, weights="int4")
    held, column, odd = quantize(w.zero_(), "fp8_row"), empty(1, K), empty(N + 3, K)
    return {
        "gemm": lambda x: bwkernels.gemm(x, w.t(), alpha=2.0, out_dtype=torch.float32),
        "linear": lambda x: bwkernels.linear(x, odd, batch_invariant=True, max_sms=100),
        "function": lambda x: bwkernels.linear(x, w, bias, activation=torch.sin),
        "mlp": lambda x: bwkernels.mlp(x, (w, up), down, up_bias=(bias, bias)),
        "stack": lambda x: api.gemm(x, w.t(), b_rest=(up.t(),)),
        "quantized": lambda x: bwkernels.linear(x, held),
        "converted": narrow,
        "column": lambda x: bwkernels.linear(x, column),
    }


@pytest.mark.parametrize("name", list(layers()))
def test_it_launches_what_a_first_call_would(launches, described, name):
    layer, generator = layers()[name], random.Random(0)
    counts = [40, 1, 2, 9, *(round(2 ** generator.uniform(1, 13)) for _ in range(12))]
    inputs = [empty(*rows, K) for m in counts for rows in ((m,), (1, m), (m, 1), (2, m))]
    inputs += [empty(2 * m, K)[::2] for m in counts] + [empty(K, 64).t(), empty(9, K + 8)[:, 8:]]

    def outline(x):
        launches.clear()
        y = layer(x)
        return y.shape, y.stride(), y.dtype, list(launches)

    in_a_row, first_calls = [outline(x) for x in inputs], len(described)
    described.clear()
    assert in_a_row == [api.forget_calls() or outline(x) for x in inputs]
    assert name == "column" or first_calls < len(described) / 2


def test_the_checks_still_see_what_is_new(launches):
    w, short = empty(N, K), empty(64, K)
    bwkernels.linear(empty(32, K), w)
    short.untyped_storage().resize_(63 * K * 2)
    for x, error in ((short, ValueError), (empty(9, K + 8), ValueError), (w.half(), TypeError)):
        with pytest.raises(error):
            bwkernels.linear(x, w)
    for rows in (8, 9):
        with pytest.raises(ValueError) if rows == 9 else torch.no_grad():
            bwkernels.gemm(empty(rows, K), w.t(), c=empty(8, N))
    assert len(launches) == 2


def test_it_keeps_no_tensor_alive(launches):
    tensors = [empty(32, K), empty(N, K), empty(N, K), empty(N), empty(N)]
    bwkernels.linear(tensors[0], tuple(tensors[1:3]), tuple(tensors[3:]), activation="swiglu")
    storages = [weakref.ref(x.untyped_storage()) for x in tensors]
    del tensors
    gc.collect()
    assert [ref() for ref in storages] == [None] * 5


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_the_results_are_right(target, described):
    b, config = integers(24, 40), GemmConfig(tile=(64, 16, 32), stages=2)
    api.forget_calls()
    for rows in (5, 70, 2):
        a = integers(rows, 24)
        found = bwkernels.gemm(target.put(a), target.put(b), config=config)
        target.check_equal(found, exact_product(a, b))
    assert len(described) == 1


def test_a_new_number_of_rows_gets_the_kernel_that_was_tuned_for_it(
    launches, tmp_path, monkeypatch
):
    monkeypatch.setenv("BWKERNELS_TUNING_DIR", str(tmp_path))
    w, odd = empty(N, K), GemmConfig(tile=(128, 48, 64), use_2cta=False)
    plan = bwkernels.explain(empty(40, K), w.t())
    tuned.save(plan._question[1].name, {plan.tuning_key: odd})
    for rows in (24, 40, 48):
        bwkernels.gemm(empty(rows, K), w.t())
    assert [spec.tile == odd.tile for spec, _ in launches] == [False, True, False]
