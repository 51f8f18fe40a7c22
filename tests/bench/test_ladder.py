import sys

import pytest
import torch

import bwkernels
from bwkernels.bench import ladder, rungs
from bwkernels.bench.precisions import precision
from bwkernels.bench.shapes import Shape
from bwkernels.runtime.device import flagship
from tests.support import ARCHS

# Stands in for a rung's process. The rung's name says what it does.
STAND_IN = """
import os, sys, time
name, debug = sys.argv[1], os.environ.get("BWKERNELS_DEBUG")
print("dependent launch:", os.environ.get("BWKERNELS_DEPENDENT_LAUNCH"), flush=True)
if name == "hangs" and debug:
    for cta in range(3):
        print(f"bwkernels: timeout in CTA ({cta},0,0), rank 0, warp 1: load_warp waits for x")
    print("bwkernels: timeout in CTA (0,0,0), rank 0, warp 2: mma_warp waits for y")
elif name == "hangs":
    time.sleep(600)
sys.exit(name != "passes")
"""


def test_the_climb_goes_on_after_a_failure_and_asks_a_hang_for_its_reason(capsys, monkeypatch):
    for switch in ("BWKERNELS_DEBUG", "BWKERNELS_DEPENDENT_LAUNCH"):
        monkeypatch.delenv(switch, raising=False)
    shape = Shape(1, 1, 1)
    names = ("fails", "hangs", "passes")
    steps = [rungs.Rung(name, shape, dependent_launch=name == "fails") for name in names]
    assert ladder.climb(steps, [sys.executable, "-S", "-c", STAND_IN], seconds=5) == 1
    lines = [line.partition(" after ")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        "fails: FAILED (exit status 1)",
        "    dependent launch: None",
        "hangs: TIMED OUT",
        "    dependent launch: 0",
        "hangs, again with BWKERNELS_DEBUG=1: FAILED (exit status 1)",
        "    dependent launch: 0",
        "    bwkernels: timeout in CTA (0,0,0), rank 0, warp 1: load_warp waits for x"
        " (and 2 more warps)",
        "    bwkernels: timeout in CTA (0,0,0), rank 0, warp 2: mma_warp waits for y",
        "passes: passed",
        "",
        "1 of 3 rungs passed.",
        "The lowest that failed is fails. To run it alone, pass --rung fails",
    ]


@pytest.mark.needs_dsl
def test_a_rung_runs_in_a_process_of_its_own(capsys):
    assert ladder.main(["--emulate", "sm_100a", "--rung", "one-tile"]) == 0
    assert "1 of 1 rungs passed" in capsys.readouterr().out


def test_an_unknown_rung_is_refused(capsys):
    assert ladder.main(["--emulate", "sm_90a", "--rung", "nvfp4"]) == 2
    assert "sm_90a has no rung nvfp4; it has one-tile, " in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["one element", "no write"])
def test_a_rung_notices_a_wrong_result(monkeypatch, fault):
    def gemm(a, b, out, config):
        if fault == "one element":
            out.copy_(a.float() @ b.float())[5, 7] += 1
        return out

    monkeypatch.setattr(rungs, "gemm", gemm)
    with pytest.raises(AssertionError, match=r"Mismatched elements: (1|16384) /"):
        rungs.rungs("sm_100a", 4)[0].run("cpu")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_103a", "sm_107a"])
def test_every_rung_is_a_call_that_a_real_gpu_takes(arch):
    for rung in rungs.rungs(arch, flagship(arch).sm_count):
        a, b = precision(rung.dtype).operands(rung.shape, "meta", torch.empty)
        plan = bwkernels.explain(a, b, arch=arch, config=rung.config)
        assert not plan.copies, rung.name
        assert rung.name != "tapered" or plan.config.taper == 16


@pytest.mark.wide
@pytest.mark.parametrize(
    ("target", "name"),
    [(arch, rung.name) for arch in ARCHS for rung in rungs.rungs(arch, 4)],
    indirect=["target"],
)
def test_every_rung_passes(target, name):
    (rung,) = (rung for rung in rungs.rungs(target.arch, target.sm_count) if rung.name == name)
    rung.run(target.device.type)
