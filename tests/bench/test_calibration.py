"""`bwkernels calibrate`, on an H100's kept timings and on made-up GPUs. Nothing here compiles."""

import dataclasses
import json
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.bench import measure
from bwkernels.bench.calibration import trials
from bwkernels.bench.calibration.fit import HOPPER_GUESS, fit, starting_point
from bwkernels.bench.calibration.samples import Samples
from bwkernels.bench.calibration.shapes import model_shapes
from bwkernels.bench.shapes import Shape
from bwkernels.bench.timing import Timing
from bwkernels.cli import calibrate, main
from bwkernels.gemm.api import forget_calls
from bwkernels.gemm.choose import calibrated
from bwkernels.gemm.choose.cost.figures import BLACKWELL, HOPPER
from bwkernels.gemm.choose.ranking import CHAINED
from bwkernels.runtime.device import flagship

pytest.importorskip("scipy")

H100_TIMINGS = Path(__file__).parent / "data" / "h100-timings.json"
B200 = flagship("sm_100a")
BRIEF = ["calibrate", "--shapes", "10", "--candidates", "6"]


@dataclass
class MadeUpGpu:
    """A bench with timing rules of its own, which share no code or constant with the cost model."""

    mixed: float = 1.0  # The factor on a kernel with mixed clusters.
    fault: str = measure.OK
    card = B200
    device = torch.device("cpu")

    def microseconds(self, shape, config):
        m, n = (shape.n, shape.m) if config.swap_ab else (shape.m, shape.n)
        (height, width, depth), pair = config.tile, 1 + config.use_2cta
        rows, width = height // pair, width - config.trim
        size = math.prod(config.cluster) * config.split_k
        at_once = 37 if config.mixed_clusters else (148, 74, 45, 33, 26, 22, 15, 15)[size - 1]
        tiles = math.ceil(m / rows / config.cluster[0]) * math.ceil(n / width / config.cluster[1])
        k = math.ceil(shape.k / depth / config.split_k) * depth
        mma = max(rows, 128 // pair) * max(width, 48) * k / 3.5e6
        loads = (min(rows, m) + width / pair) * k * 2 / 400e3
        tile = max(mma, loads) + 0.2 + 1.2 * (config.split_k - 1)
        work = math.ceil(tiles / at_once) * tile * (self.mixed if config.mixed_clusters else 1)
        return 2.5 + max(work, 2 * (shape.m + shape.n) * shape.k / 7e6) + rows * width / 2e4

    def measure(self, shape, contestants, dtype):
        if self.fault != measure.OK:
            return dict.fromkeys(contestants, measure.Outcome(self.fault, note="made up"))
        noise = random.Random(str(shape))
        times = {x: self.microseconds(shape, GemmConfig.from_text(x)) for x in contestants}
        return {
            name: measure.Outcome(measure.OK, Timing((1e-6 * time * noise.gauss(1, 0.003),)))
            for name, time in times.items()
        }


@pytest.fixture(autouse=True)
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("BWKERNELS_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(calibrate, "can_compile", lambda: False)
    made_up = MadeUpGpu()
    monkeypatch.setattr(measure, "gpu_bench", lambda *arguments: made_up)
    yield made_up
    forget_calls()


def plan(shape, arch="sm_100a"):
    return bwkernels.explain(*shape.operands(torch.bfloat16, "meta", torch.empty), arch)


def test_refitting_the_h100s_timings_gives_the_shipped_constants():
    """After a change to the model or to the kernels' specs, `calibrate --load` prints new ones."""
    timings = trials.load(H100_TIMINGS)
    seen, unseen = (
        Samples([trial for trial in timings.trials if trial.held_out == out], timings.card)
        for out in (False, True)
    )
    shipped, start = vars(HOPPER), starting_point("sm_90a")
    assert sum(abs(value / shipped[name] - 1) > 0.1 for name, value in vars(start).items()) > 15
    assert vars(fit(seen, start)) == pytest.approx(shipped, rel=0.03)
    regret, guessed = (
        unseen.regrets(unseen.predicted(figures, CHAINED)).mean() for figures in (HOPPER, start)
    )
    assert regret < min(0.025, guessed)
    assert H100_TIMINGS.stat().st_size < 230_000


def test_the_shipped_constants_choose_well_on_timings_that_they_were_not_fitted_to():
    timings = trials.load(H100_TIMINGS.with_name("h100-second-timings.json"))
    unseen = Samples([trial for trial in timings.trials if trial.held_out], timings.card)
    assert unseen.regrets(unseen.predicted(HOPPER, CHAINED)).mean() < 0.016


@pytest.mark.parametrize("mixed", [0.85, 1.15])
def test_calibrating_finds_the_choices_of_a_gpu_that_the_model_misjudges(gpu, mixed, capsys):
    def regret():
        losses = []
        for shape in model_shapes(40, seed=7):
            found = plan(shape)
            best = min(gpu.microseconds(shape, config) for config in found.alternatives)
            losses.append(gpu.microseconds(shape, found.config) / best - 1)
        return statistics.mean(losses)

    gpu.mixed, large = mixed, Shape(8192, 8192, 8192)
    before, hopper = regret(), plan(large, "sm_90a")
    assert plan(large).config.mixed_clusters
    assert main(["calibrate", "--shapes", "60", "--candidates", "14"]) == 0
    assert "outside the fit" in capsys.readouterr().out
    assert regret() < min(0.02, before / 3)
    assert plan(large).config.mixed_clusters == (mixed < 1)
    assert plan(large, "sm_90a") == hopper


def test_kept_timings_give_the_same_constants_and_save_nothing(tmp_path, capsys):
    kept = tmp_path / "timings.json"
    assert main(["calibrate", "--shapes", "60", "--candidates", "6", "--out", str(kept)]) == 0
    saved = calibrated.lookup(B200.name)
    calibrated.path().unlink()
    assert main(["calibrate", "--load", str(kept)]) == 0
    lines = [line.rstrip(",").split("=") for line in capsys.readouterr().out.splitlines()]
    printed = {line[0]: float(line[1]) for line in lines if len(line) == 2}
    assert printed == vars(saved)
    assert not calibrated.path().exists()
    assert main([*BRIEF, "--out", str(kept)]) == 2
    assert "must name a new file" in capsys.readouterr().err


@pytest.mark.parametrize("fault", [measure.WRONG, measure.FAILED])
def test_a_faulty_kernel_leaves_no_calibration(gpu, fault, capsys):
    gpu.fault = fault
    assert main(BRIEF) == 1
    assert f"{fault}: made up" in capsys.readouterr().err
    assert not calibrated.path().exists()


def test_a_fit_that_chooses_worse_is_not_saved(monkeypatch, capsys):
    absurd = dataclasses.replace(BLACKWELL, last_store=1)  # The smallest tile always wins.
    monkeypatch.setattr(calibrate, "fit", lambda samples, start: absurd)
    assert main(["calibrate", "--shapes", "60"]) == 1
    assert "chooses worse" in capsys.readouterr().out
    assert not calibrated.path().exists()


def test_each_gpu_model_keeps_its_own_constants():
    calibrated.save("one", HOPPER, {})
    calibrated.save("two", BLACKWELL, {})
    calibrated.save("one", HOPPER_GUESS, {})
    assert [calibrated.lookup(x) for x in ("one", "two", "three")] == [
        HOPPER_GUESS,
        BLACKWELL,
        None,
    ]


def test_a_calibration_from_before_idle_sms_counted_keeps_its_constants():
    earlier = {name: value for name, value in vars(BLACKWELL).items() if name != "idle"}
    content = {"format": 1, "devices": {B200.name: {"figures": earlier}}}
    calibrated.path().write_text(json.dumps(content))
    assert vars(calibrated.lookup(B200.name)) == earlier | {"idle": pytest.approx(0, abs=1e-6)}


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 1, "dev', "cannot be read"), ("[]", "damaged"), ('{"format": 2}', "format 2")],
)
def test_an_unreadable_file_warns_and_is_never_overwritten(content, message, capsys):
    calibrated.path().write_text(content)
    with pytest.warns(UserWarning, match=f"calibration file.*{message}"):
        assert plan(Shape(8192, 8192, 8192)).config.mixed_clusters
    assert main(BRIEF) == 2
    assert message in capsys.readouterr().err
    assert calibrated.path().read_text() == content


@pytest.mark.parametrize(
    "change", [{"l2": 0}, {"l2": math.nan}, {"l2": "fast"}, {"blend": 1e3}, {"unknown": 1}]
)
def test_a_damaged_constant_warns_and_is_not_used(change):
    entry = {"figures": vars(BLACKWELL) | change}
    calibrated.path().write_text(json.dumps({"format": 1, "devices": {B200.name: entry}}))
    with pytest.warns(UserWarning, match=f"damaged calibration.*{next(iter(change))}"):
        assert calibrated.lookup(B200.name) is None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(format=2), "has format 2"),
        (lambda content: content.pop("kernels"), "does not hold the timings"),
        (lambda content: content["trials"][0][-1].pop(), "does not hold the timings"),
        (lambda content: content["trials"][0][-1].__setitem__(3, 0), "lacks a time"),
        (lambda content: content["trials"].clear(), "too few shapes"),
    ],
)
def test_bad_timings_are_refused(tmp_path, capsys, edit, message):
    content = json.loads(H100_TIMINGS.read_text())
    edit(content)
    (tmp_path / "bad.json").write_text(json.dumps(content))
    assert main(["calibrate", "--load", str(tmp_path / "bad.json")]) == 2
    assert message in capsys.readouterr().err
