"""`warm_up`. Most tests look only at which kernels it would compile, which takes no compiler."""

import contextlib
import os
import random
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import bwkernels
from bwkernels.gemm import api
from bwkernels.gemm.choose import tuned
from bwkernels.gemm.pad.spec import PadSpec, TransposeSpec
from bwkernels.pytorch import warm_up
from bwkernels.runtime import cache, targets, workers
from bwkernels.runtime.device import flagship
from tests.support import ARCHS, HOPPER, child_environment

AUTOCAST = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["ask", "take all"])
def way(request, monkeypatch):
    """Force one of the two ways to find the kernels, with nothing cached."""
    monkeypatch.setattr(cache, "holds", lambda recipe: False)
    monkeypatch.setattr(warm_up, "_CALLS_WORTH_A_COMPILE", 1e9 if request.param == "ask" else 0)
    return request.param


def converted(*layers, dtype=torch.bfloat16, **options):
    with torch.device("meta"):
        model = nn.ModuleList(make() for make in layers).to(dtype)
    bwkernels.convert(model, **options)
    return model


def launched(model, arch, inputs, backward=False):
    """The kernels of real use: each layer on each input, with two kinds of loss."""
    recipes = set()
    with targets.on_meta(flagship(arch), recipes.add), torch.set_grad_enabled(backward):
        for layer in model:
            k = layer.in_features if isinstance(layer, nn.Linear) else layer.nx
            for make in inputs:
                x = make(k).to(layer.weight.dtype).requires_grad_(backward)
                y = layer(x)
                if backward:
                    y.sum().backward(retain_graph=True)
                    y.backward(torch.empty_like(y))
    return recipes


def dense(*shape):
    return lambda k: torch.empty(*shape, k, device="meta", dtype=torch.bfloat16)


def usual_inputs(counts):
    inputs = [dense(), *(dense(count) for count in counts)]
    for count in counts:
        for batch in (b for b in (2, 3, count) if count % b == 0):
            tokens = count // batch
            inputs.append(dense(batch, tokens))
            inputs.append(lambda k, b=batch, t=tokens: dense(b, t + 5)(k)[:, 5:])
            inputs.append(lambda k, b=batch, t=tokens: dense(t, b)(k).transpose(0, 1))
    return inputs


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("backward", [False, True])
def test_every_number_of_rows_is_covered(way, arch, backward):
    model = converted(lambda: nn.Linear(4096, 1024), lambda: nn.Linear(768, 50257, bias=False))
    most = 10 if backward else 40
    needed = warm_up.needed_kernels(model, most, backward, flagship(arch))
    used = launched(model, arch, usual_inputs(range(1, most + 1)), backward)
    assert len(used) > 2 and used <= needed
    if way == "ask" and not backward:
        assert len(needed) < 2 * len(used)


@pytest.mark.parametrize(
    "options", [{}, {"use_2cta": False}, {"batch_invariant": True, "max_sms": 100}]
)
def test_long_prompts_with_an_odd_vocabulary_are_covered(options, monkeypatch):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D
    monkeypatch.setattr(cache, "holds", lambda recipe: False)
    layers = lambda: conv(3072, 768), lambda: nn.Linear(768, 50257, bias=False)
    model = converted(*layers, **options)
    needed = warm_up.needed_kernels(model, 65536, True, flagship(HOPPER))
    counts = [int(2 ** random.Random(seed).uniform(0, 16)) for seed in range(12)]
    used = launched(model, HOPPER, usual_inputs([*counts, 65536]), backward=True)
    assert PadSpec(HOPPER, 2) in used and used <= needed


def test_the_transposing_copies_of_tf32_are_covered(tf32, monkeypatch):
    monkeypatch.setattr(cache, "holds", lambda recipe: False)
    model = converted(lambda: nn.Linear(512, 256), dtype=torch.float32)
    needed = warm_up.needed_kernels(model, 3000, True, flagship(HOPPER))
    used = launched(model, HOPPER, usual_inputs([1, 100, 2048, 3000]), backward=True)
    assert TransposeSpec(HOPPER, 4) in used and used <= needed


@pytest.mark.parametrize(("dtype", "is_inside"), [(torch.float16, True), (torch.bfloat16, False)])
def test_a_float32_model_is_warmed_for_autocast(way, dtype, is_inside):
    model = converted(lambda: nn.Linear(512, 512), dtype=torch.float32)
    with torch.autocast(AUTOCAST, dtype, enabled=is_inside), torch.inference_mode():
        needed = warm_up.needed_kernels(model, 4, True, flagship(HOPPER))
    with torch.autocast(AUTOCAST, dtype):
        used = launched(model, HOPPER, usual_inputs(range(1, 5)), backward=True)
    assert used and used <= needed


def test_a_tuned_kernel_is_covered(way, monkeypatch, tmp_path):
    monkeypatch.setenv("BWKERNELS_TUNING_DIR", str(tmp_path))
    model = converted(lambda: nn.Linear(512, 256, bias=False))
    key = bwkernels.explain(dense(13)(512), model[0].weight.t(), HOPPER).tuning_key
    tuned.save(flagship(HOPPER).name, {key: bwkernels.GemmConfig(tile=(64, 40, 64), stages=3)})
    try:
        (used,) = launched(model, HOPPER, [dense(13)])
        assert used.stages == 3
        assert used in warm_up.needed_kernels(model, 20, False, flagship(HOPPER))
        assert used not in warm_up.needed_kernels(model, 12, False, flagship(HOPPER))
    finally:
        api.forget_calls()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_tokens": 0}, ValueError, "max_tokens"),
        ({"max_tokens": None}, TypeError, "max_tokens"),
        ({"max_tokens": 8.0}, TypeError, "max_tokens"),
        ({"backward": "yes"}, TypeError, "backward"),
        ({"arch": "sm_80"}, ValueError, "arch must be one of"),
        ({"model": "llama"}, TypeError, "model must be"),
    ],
)
def test_a_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        bwkernels.warm_up(**{"model": converted(lambda: nn.Linear(8, 8))} | arguments)


def test_a_model_that_was_not_converted_warns():
    with pytest.warns(UserWarning, match="call bwkernels.convert first"):
        bwkernels.warm_up(nn.Linear(8, 8), arch=HOPPER)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_asks_for_an_architecture():
    with pytest.raises(RuntimeError, match="arch='sm_90a'"):
        bwkernels.warm_up(converted(lambda: nn.Linear(8, 8)))


@pytest.mark.needs_dsl
def test_a_script_without_a_main_guard_warms_a_cold_cache(tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(
        textwrap.dedent("""
        import contextlib, torch, bwkernels
        from bwkernels.runtime import compiler
        print("started", flush=True)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Linear(24, 8, bias=False))
        bwkernels.convert(model.to(device, torch.bfloat16))
        with bwkernels.emulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
            bwkernels.warm_up(model, 4)
            compiler.build = None
            for rows in range(1, 5):
                model(torch.ones(rows, 16, device=device, dtype=torch.bfloat16))
        """)
    )
    result = subprocess.run(
        [sys.executable, script],
        env=child_environment(BWKERNELS_CACHE_DIR=str(tmp_path / "cache")),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == "started\n" and "Compiling bwkernels: 100%" in result.stderr


def test_workers_keep_the_order_and_pass_on_an_error():
    answers = workers.in_parallel(int, ["3", "1", "x", "2"], workers=2)
    assert [next(answers), next(answers)] == [3, 1]
    with pytest.raises(ValueError, match="invalid literal"), contextlib.closing(answers):
        next(answers)


@pytest.mark.wide
@pytest.mark.needs_dsl
def test_the_whole_model_benchmark_runs():
    pytest.importorskip("transformers", minversion="5")
    root = os.path.dirname(os.path.dirname(bwkernels.__file__))
    command = [sys.executable, "examples/whole_model.py", "--emulate", HOPPER]
    output = subprocess.check_output(command, cwd=root, env=child_environment(), text=True)
    assert "warm_up from a cold cache" in output and output.count("× |") == 12
