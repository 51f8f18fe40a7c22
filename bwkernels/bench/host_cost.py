"""The host's time for a product and for a linear layer beside PyTorch's, and for first calls."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bwkernels import explain, gemm, replace_linears
from bwkernels.bench import experiment
from bwkernels.bench.accuracy import Reference
from bwkernels.bench.measure import Bench, current_gpu
from bwkernels.bench.precompile import Job
from bwkernels.bench.report import table
from bwkernels.bench.shapes import Shape
from bwkernels.bench.timing import shuffled_rounds
from bwkernels.bench.variants import Variant
from bwkernels.gemm.choose import heuristics

# Small, so that the GPU keeps up and the host never waits for room in the launch queue.
SHAPES = (Shape(256, 256, 256), Shape(16, 4096, 4096))
_CALLS, _ROUNDS = 200, 25
_NEW_ROWS = range(16, 1025, 8), range(1032, 8193, 8)  # One ranking serves eight values of M.
# Layers in one call. Several share what `torch.compile` or a backward pass costs only once.
_DEPTHS = (1, 4)
# The ways in which a model calls a layer: what surrounds the call, and the parameters' dtype.
_WAYS: dict[str, tuple[Callable[[], Any], torch.dtype]] = {
    "No gradients": (torch.no_grad, torch.bfloat16),
    "Recording gradients": (contextlib.nullcontext, torch.bfloat16),
    "With backward": (contextlib.nullcontext, torch.bfloat16),
    "Compiled": (torch.no_grad, torch.bfloat16),
    "Autocast": (lambda: torch.autocast("cuda", torch.bfloat16), torch.bfloat16),
    "Autocast, float32 weights": (lambda: torch.autocast("cuda", torch.bfloat16), torch.float32),
    "Default device": (lambda: torch.device("cuda"), torch.bfloat16),
}

_FIRST_CALLS = """
import json, time, torch
a, b = (torch.randn(256, 256, dtype=torch.bfloat16, device="cuda") for _ in range(2))
b, times = b.t(), {}
for step in ("import bwkernels", "bwkernels.gemm(a, b)", "torch.mm(a, b)"):
    torch.cuda.synchronize()
    start = time.perf_counter()
    exec(step)
    torch.cuda.synchronize()
    times[step] = time.perf_counter() - start
print(json.dumps(times))
"""


def jobs(arch: str, sm_count: int | None) -> list[Job]:
    return [Job(arch, shape, torch.bfloat16, Variant(), sm_count) for shape in SHAPES]


def host_seconds(
    calls: Mapping[str, Callable[[], object]], drain: Callable[[], object], count: int = _CALLS
) -> dict[str, float]:
    """The median time until each call returns. `drain` waits for the GPU, off the clock."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for order in shuffled_rounds(list(calls), _ROUNDS, seed=0):
        for name in order:
            call = calls[name]
            drain()
            start = time.perf_counter()
            for _ in range(count):
                call()
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(values) for name, values in samples.items()}


def _eager_line(shape: Shape, device: torch.device) -> dict[str, str]:
    a, b = shape.operands(torch.bfloat16, device)
    out = gemm(a, b)
    Reference(a, b).error(out)
    calls = {
        "gemm": lambda: gemm(a, b),
        "torch.mm": lambda: torch.mm(a, b),
        "gemm, out=": lambda: gemm(a, b, out=out),
        "torch.mm, out=": lambda: torch.mm(a, b, out=out),
    }
    medians = host_seconds(calls, torch.cuda.synchronize)
    return {"M x N x K": str(shape)} | {name: f"{s * 1e6:.1f}" for name, s in medians.items()}


def _layer_line(way: str, depth: int, device: torch.device) -> dict[str, str]:
    surroundings, dtype = _WAYS[way]
    stock = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(depth)))
    stock.to(device, dtype)
    layers: dict[str, Any] = {"PyTorch": stock, "bwkernels": replace_linears(copy.deepcopy(stock))}
    x, grad = torch.randn(2, 2, 8, 1024, device=device, dtype=torch.bfloat16)
    x.requires_grad_(way == "With backward")
    if way == "Compiled":
        layers = {name: torch.compile(layer, fullgraph=True) for name, layer in layers.items()}

    def step(layer: Any) -> None:
        result = layer(x)
        if x.requires_grad:
            result.backward(grad)

    with surroundings():
        torch.testing.assert_close(*(layer(x) for layer in layers.values()), atol=0.02, rtol=0.02)
        calls = {name: functools.partial(step, layer) for name, layer in layers.items()}
        medians = host_seconds(calls, torch.cuda.synchronize, _CALLS // 8)
    ratio = {"Ratio": f"{medians['bwkernels'] / medians['PyTorch']:.2f}"}
    return {"Call": way} | {name: f"{s / depth * 1e6:.1f}" for name, s in medians.items()} | ratio


def _new_shape_seconds(device: torch.device) -> float:
    """The median time of a call with an M that it has not seen. Few of them load a kernel."""
    a, b = Shape(64, 4096, 4096).operands(torch.bfloat16, device)
    times = []
    for rows in (a[:m] for m in range(17, 65)):
        start = time.perf_counter()
        gemm(rows, b)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _ranking_seconds(rows: range) -> float:
    """The median time to rank the kernels for each of these values of M, as a resized call does."""
    a, b = Shape(8, 6144, 4096).operands(torch.bfloat16, "meta")
    problem, card, request = explain(a, b, current_gpu().arch)._question
    chooser, times = heuristics.Chooser(heuristics.demands_of(problem, card, request), card), []
    for m in random.Random(0).sample(rows, len(rows)):
        new = dataclasses.replace(problem, m=m)
        start = time.perf_counter()
        chooser.rank(new)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _first_calls() -> dict[str, float]:
    answer = subprocess.run([sys.executable, "-c", _FIRST_CALLS], capture_output=True, text=True)
    if answer.returncode:
        raise RuntimeError(f"a first call failed:\n{answer.stderr}")
    return json.loads(answer.stdout.splitlines()[-1])


def run(bench: Bench, arguments: argparse.Namespace) -> int:
    print("Host time of an eager call, in µs:\n")
    print(table([_eager_line(shape, bench.device) for shape in SHAPES]), flush=True)
    for depth in _DEPTHS:
        print(f"\nFor each Linear(1024, 1024) with a bias, on 16 rows, {depth} in a call:\n")
        print(table([_layer_line(way, depth, bench.device) for way in _WAYS]), flush=True)
    print(f"\nA call with a new M takes {_new_shape_seconds(bench.device) * 1e6:.0f} µs.")
    for rows in _NEW_ROWS:
        seconds = _ranking_seconds(rows)
        print(f"Ranking for an M from {rows[0]} to {rows[-1]} takes {seconds * 1e6:.0f} µs.")
    print("\nThe first time in a new process, with CUDA started and the kernel on disk:\n")
    print(table([{"Step": step, "ms": f"{s * 1e3:.0f}"} for step, s in _first_calls().items()]))
    return 0


if __name__ == "__main__":
    sys.exit(experiment.main(argparse.ArgumentParser(description=__doc__), jobs, run))
