"""The host's time for an eager call beside torch.mm's, and for a process's first call."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch

from bwkernels import gemm
from bwkernels.bench import experiment
from bwkernels.bench.accuracy import Reference
from bwkernels.bench.measure import Bench
from bwkernels.bench.precompile import Job
from bwkernels.bench.report import table
from bwkernels.bench.shapes import Shape
from bwkernels.bench.timing import shuffled_rounds
from bwkernels.bench.variants import Variant

# Small, so that the GPU keeps up and the host never waits for room in the launch queue.
SHAPES = (Shape(256, 256, 256), Shape(16, 4096, 4096))
_CALLS, _ROUNDS = 200, 25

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
    calls: Mapping[str, Callable[[], object]], drain: Callable[[], object]
) -> dict[str, float]:
    """The median time until each call returns. `drain` waits for the GPU, off the clock."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for order in shuffled_rounds(list(calls), _ROUNDS, seed=0):
        for name in order:
            call = calls[name]
            drain()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / _CALLS)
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


def _first_calls() -> dict[str, float]:
    answer = subprocess.run([sys.executable, "-c", _FIRST_CALLS], capture_output=True, text=True)
    if answer.returncode:
        raise RuntimeError(f"a first call failed:\n{answer.stderr}")
    return json.loads(answer.stdout.splitlines()[-1])


def run(bench: Bench, arguments: argparse.Namespace) -> int:
    print("Host time of an eager call, in µs:\n")
    print(table([_eager_line(shape, bench.device) for shape in SHAPES]), flush=True)
    print("\nThe first time in a new process, with CUDA started and the kernel on disk:\n")
    print(table([{"Step": step, "ms": f"{s * 1e3:.0f}"} for step, s in _first_calls().items()]))
    return 0


if __name__ == "__main__":
    sys.exit(experiment.main(argparse.ArgumentParser(description=__doc__), jobs, run))
