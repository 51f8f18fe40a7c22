import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from bwkernels.bench import soak
from bwkernels.bench.expect_gpu import mismatch
from bwkernels.bench.host_cost import host_seconds
from bwkernels.bench.precompile import Job
from bwkernels.bench.shapes import Shape
from bwkernels.bench.variants import Variant
from bwkernels.runtime.device import Device

GPU_CHECK = Path(__file__).parents[2] / "scripts" / "gpu-check"


@pytest.mark.parametrize("fault", [None, "one bit", "no write"])
def test_the_soak_notices_one_bad_launch_among_many(monkeypatch, fault):
    job = Job("sm_90a", Shape(8, 8, 8), torch.bfloat16, Variant())
    a, b = job.shape.operands(job.dtype, "cpu")
    lane = soak.Lane([soak.Case(job, a, b, a @ b)], seed=0)

    def gemm(a, b, out, **arguments):
        if (fault, lane.launches) != ("no write", 3):
            out.copy_(a @ b)
        if (fault, lane.launches) == ("one bit", 3):
            out.view(torch.int16)[7, 7] ^= 1

    monkeypatch.setattr(soak, "gemm", gemm)
    for _ in range(6):
        lane.burst()
    assert (lane.launches, lane.failures()) == (6, [job] if fault else [])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_every_call_of_the_soak_can_be_made(arch):
    configs = [job.plan().config for job in soak.jobs(arch, None)]
    assert [config.scheduler for config in configs] == ["dynamic", "static"] * len(soak.SHAPES)


def test_host_time_leaves_out_the_wait_for_the_gpu():
    medians = host_seconds({"nothing": lambda: None}, drain=lambda: time.sleep(0.01))
    assert medians["nothing"] < 0.01 / 200 / 2


def test_only_a_blackwell_will_do_unless_another_is_named():
    hopper, blackwell = (Device("GPU", arch, 4, 1e12, 1) for arch in ("sm_90a", "sm_100a"))
    assert mismatch(blackwell, None) is None
    assert mismatch(hopper, "sm_90a") is None
    assert "expected a Blackwell GPU" in mismatch(hopper, None)
    assert "expected sm_90a" in mismatch(blackwell, "sm_90a")


def gpu_check(*arguments, **environment):
    env = os.environ | environment
    return subprocess.run([GPU_CHECK, *arguments], env=env, capture_output=True, text=True)


def test_the_gpu_check_fails_without_a_gpu(tmp_path):
    done = gpu_check("--python", sys.executable, "--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "expected a Blackwell GPU" in done.stderr


@pytest.mark.parametrize("failing", ["nothing", "junitxml", "-m sanitize", "bench.soak", "s sweep"])
def test_the_gpu_check_runs_every_step_and_fails_if_one_does(tmp_path, failing):
    stand_in = f'#!/bin/sh\ncase "$*" in *"{failing}"*) exit 1 ;; esac\necho "$*"\n'
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text(stand_in)
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    done = gpu_check("--python", "python", "--out", tmp_path / "out", PATH=path)
    summary = (tmp_path / "out" / "summary.txt").read_text()
    failures = int(failing != "nothing")
    assert (summary.count("passed"), summary.count("FAILED")) == (4 - failures, failures)
    assert done.returncode == failures
    assert "is not empty" in gpu_check("--python", "python", "--out", tmp_path / "out").stderr
