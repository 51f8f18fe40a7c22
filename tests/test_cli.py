"""The commands, with the emulator in the GPU's place and a made-up timer."""

import argparse
import json
import os
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch

import bwkernels
from bwkernels.bench import measure, variants
from bwkernels.bench.precisions import precision
from bwkernels.bench.results import load
from bwkernels.bench.shapes import Shape
from bwkernels.bench.timing import Timing
from bwkernels.cli import demo, main, options
from bwkernels.gemm.api import forget_calls
from bwkernels.gemm.choose import tuned
from bwkernels.runtime.device import flagship
from tests.support import child_environment

ROOT = Path(__file__).parents[1]
EMULATED = flagship("sm_100a", 4)
SMALL = ["--m", "16", "--n", "128", "--k", "128", "-j", "1"]

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("BWKERNELS_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.chdir(tmp_path)
    yield
    forget_calls()


@pytest.fixture
def emulated(monkeypatch):
    """Commands run on the emulator, and `.times` makes up the seconds of each contestant."""
    pytest.importorskip("cutlass")

    def timer(contestants, inputs):
        times = timer.times(list(contestants))
        return {name: Timing((time, time)) for name, time in zip(contestants, times, strict=True)}

    timer.times = lambda names: [3e-6 if name == "cuBLAS" else 2e-6 for name in names]
    with bwkernels.emulate("sm_100a", sm_count=4) as timer.run:
        bench = measure.Bench(EMULATED, torch.device("cpu"), timer)
        monkeypatch.setattr(measure, "gpu_bench", lambda *arguments: bench)
        yield timer


@pytest.mark.needs_dsl
def test_the_demo_shows_what_the_emulator_ran(capsys):
    assert main(["demo", "--emulate"]) == 0
    printed = capsys.readouterr().out
    assert "emulator" in printed
    assert "The result is exact." in printed
    for fact in ("2-SM MMAs", "Multicast TMA loads", "Tiles stolen"):
        assert int(printed.split(fact)[1].split()[0].rstrip(",")) > 0
    assert " of 4 CTAs, " in printed and " of 2 CTAs" in printed


def test_the_demo_reports_a_speed_only_for_a_right_result(emulated, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_GPU_SHAPE", Shape(256, 256, 64))
    monkeypatch.setattr(demo, "gemm", lambda a, b, use_2cta: a @ b)
    assert main(["demo"]) == 0
    assert "1.50x the speed of cuBLAS" in capsys.readouterr().out
    monkeypatch.setattr(demo, "gemm", lambda a, b, use_2cta: -(a @ b))
    assert main(["demo"]) == 1
    assert "speed" not in capsys.readouterr().out


def test_a_sweep_checks_times_and_saves_each_configuration(emulated):
    assert main(["sweep", *SMALL, "--no-peers", "--swizzle", "3", "--stages", "2,99"]) == 0
    (folder,) = Path("results").iterdir()
    results = load(folder)
    assert [(row.contestant, row.status, row.speed) for row in results.rows] == [
        ("cuBLAS", "ok", 1),
        ("bwkernels", "ok", pytest.approx(1.5)),
        ("bwkernels stages=2 swizzle=3", "ok", pytest.approx(1.5)),
        ("bwkernels stages=99 swizzle=3", "unsupported", None),
    ]
    assert "stages=2" in results.rows[2].config
    assert 0 < results.rows[1].error < 2**-8
    assert results.environment["card"] == EMULATED.name
    assert len(emulated.run.launches) == 2


@pytest.mark.parametrize(
    ("flags", "method"), [([], "between kernels"), (["--back-to-back"], "back to back")]
)
def test_a_sweep_times_as_it_says_that_it_does(emulated, monkeypatch, flags, method):
    bench, asked = measure.gpu_bench(), []
    monkeypatch.setattr(measure, "gpu_bench", lambda *arguments: asked.append(arguments) or bench)
    assert main(["sweep", *SMALL, "--no-peers", "--out", "out", *flags]) == 0
    assert load(Path("out")).environment["method"] == method
    assert asked == [(0.7, False, method == "back to back")]


def test_the_newer_fields_have_options():
    parser = argparse.ArgumentParser()
    options.add_configurations(parser)
    line = "--trim 0,8 --max-trim 16 --gpc-order yes --mixed-clusters true --prefetch 0"
    rest = "mixed_clusters=True prefetch=0 gpc_order=True max_trim=16"
    found = variants.variants(options.choices(parser.parse_args(line.split())))
    assert [x.config for x in found[1:]] == [
        bwkernels.GemmConfig.from_text(f"{rest} trim={trim}") for trim in (0, 8)
    ]


def test_a_wrong_result_fails_the_sweep_and_is_not_timed(emulated, monkeypatch):
    monkeypatch.setattr(variants, "gemm", lambda a, b, **arguments: -(a @ b))
    assert main(["sweep", *SMALL, "--no-peers", "--out", "out"]) == 1
    assert [(row.status, row.speed) for row in load(Path("out")).rows] == [
        ("ok", 1),
        ("wrong", None),
    ]


@pytest.mark.parametrize(
    ("trouble", "status", "rows"),
    [
        (torch.OutOfMemoryError, 0, ["ok"] * 2 + ["out of memory"] * 2 + ["ok"] * 2),
        (KeyboardInterrupt, 130, ["ok"] * 2),
    ],
)
def test_trouble_with_one_shape_does_not_lose_the_others(emulated, trouble, status, rows):
    seen = []

    def times(names):
        seen.append(names)
        if len(seen) == 2:
            raise trouble
        return [1e-6] * len(names)

    emulated.times = times
    Path("shapes.csv").write_text("M;N;K\n16;128;128\n15;128;128\n14;128;128\n")
    assert main(["sweep", "shapes.csv", "-j", "1", "--no-peers", "--out", "out"]) == status
    assert [row.status for row in load(Path("out")).rows] == rows


def test_installed_peers_take_part_and_may_refuse(emulated, tmp_path, monkeypatch):
    (tmp_path / "quack").mkdir()
    (tmp_path / "quack" / "__init__.py").touch()
    (tmp_path / "quack" / "gemm_interface.py").write_text("def gemm(a, b, tuned): assert False")
    (tmp_path / "deep_gemm.py").write_text("def bf16_gemm_nn(a, b, d): d.copy_(a @ b)")
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("quack", "quack.gemm_interface", "deep_gemm"):
        monkeypatch.setitem(sys.modules, module, None)  # So that the stand-ins are forgotten.
        del sys.modules[module]
    assert main(["sweep", *SMALL, "--out", "out"]) == 0
    peers = [(row.contestant, row.status) for row in load(Path("out")).rows[2:]]
    assert peers == [("QuACK", "unsupported"), ("DeepGEMM", "ok")]


def test_deepgemm_is_given_block_scales_by_row(monkeypatch):
    def fp8_gemm_nt(a, b, out):
        x = a[0].float() * a[1].repeat_interleave(128, 1)
        weight = b[0].float() * b[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
        out.copy_(x @ weight.t())

    stand_in = types.ModuleType("deep_gemm")
    stand_in.__spec__, stand_in.fp8_gemm_nt = ModuleSpec("deep_gemm", None), fp8_gemm_nt
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    a, b = precision("fp8_block").operands(Shape(8, 256, 384), "cpu")
    (product,) = variants.installed_peers("fp8_block").values()
    torch.testing.assert_close(product(a, b), (a.dequantize() @ b.dequantize()).bfloat16())
    assert variants.installed_peers("fp8_row") == {}


@pytest.mark.parametrize(("rival", "winner"), [(1e-6, 0), (1.995e-6, 1)])
def test_gemm_uses_the_winner_of_a_tuning_run(emulated, rival, winner):
    emulated.times = lambda names: [3e-6, 2e-6, rival]
    assert main(["tune", *SMALL, "--candidates", "2"]) == 0
    incumbent, challenger = emulated.run.launches
    bwkernels.gemm(*Shape(16, 128, 128).operands(torch.bfloat16, "cpu"))
    assert incumbent.ptx != challenger.ptx
    assert emulated.run.launches[-1].ptx == (challenger, incumbent)[winner].ptx


def test_tuning_does_not_start_if_it_could_not_save(capsys):
    tuned.path().parent.mkdir()
    tuned.path().write_text(json.dumps({"format": 2}))
    assert main(["tune", *SMALL]) == 2
    assert "has format 2" in capsys.readouterr().err


@pytest.mark.needs_dsl
def test_precompiled_kernels_are_not_compiled_again(tmp_path):
    env = child_environment(BWKERNELS_CACHE_DIR=str(tmp_path / "cache"))
    command = [sys.executable, "-m", "bwkernels", "precompile", "--arch", "sm_90a", *SMALL]
    command += ["--m", "15,16", "--stages", "99"]
    built = subprocess.run([*command, "-j", "2"], env=env, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "Skipped bwkernels stages=99" in built.stderr
    without_compiler = (
        "import sys; sys.modules['cutlass'] = None; from bwkernels.cli import main; "
        "sys.exit(main(sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", without_compiler, *command[3:]], env=env, check=True)


@pytest.mark.needs_dsl
def test_info_prints_the_figures_of_the_machine_code(capsys):
    assert main(["info", "--arch", "sm_100a", "--tile", "256x256x64", "--cluster", "2x1"]) == 0
    facts = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if line)
    assert (facts["Stages"], facts["Local bytes"], facts["Gates"]) == ("6", "0", "passed")
    assert 6 * 32768 < int(facts["Shared bytes"]) <= 232448
    assert 0 < int(facts["Registers"]) < 256
    assert facts["MMA issue loop"].endswith("for 4 MMAs")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "missing.csv"], "missing.csv"),
        (["sweep", "--m", "8"], "go together"),
        (["sweep", "--suite", *SMALL], "give one of"),
        (["sweep", "--group", "decod"], "there are: square, prefill, decode"),
        (["sweep", "--load", "missing.json"], "missing.json"),
        (["tune"], "name the shapes"),
        (["precompile", "--arch", "sm_80"], "sm_80"),
        (["info", "--stages", "99"], "stages"),
        pytest.param(["sweep"], "needs a Hopper or Blackwell GPU", marks=needs_no_gpu),
        pytest.param(["tune", "--suite"], "needs a Hopper or Blackwell GPU", marks=needs_no_gpu),
    ],
)
def test_what_cannot_run_gets_a_message_and_leaves_no_file(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.parametrize(
    "option", ["--tile=256x256", "--stages=0", "--use-2cta=maybe", "--m=8:1:1", "--seconds=nan"]
)
def test_a_bad_value_names_its_option(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bwkernels {bwkernels.__version__}\n"


def test_the_sweep_script_runs_from_anywhere():
    saved = ROOT / "tests" / "bench" / "data" / "sweep-format-1.json"
    command = [sys.executable, ROOT / "scripts" / "sweep.py", "--load", saved]
    assert "1000x1001x1000 nn" in subprocess.check_output(command, text=True)
