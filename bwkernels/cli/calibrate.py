"""Fit the cost model to this GPU, so that `gemm` chooses well for every shape."""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
import torch

from bwkernels.bench import measure
from bwkernels.bench.calibration import rounds, trials
from bwkernels.bench.calibration.fit import fit, starting_point
from bwkernels.bench.calibration.samples import Samples
from bwkernels.bench.console import count, say, status
from bwkernels.bench.environment import environment
from bwkernels.bench.precompile import can_compile
from bwkernels.bench.report import caption, table
from bwkernels.cli import options
from bwkernels.gemm.api import forget_calls
from bwkernels.gemm.choose import calibrated
from bwkernels.gemm.choose.cost.figures import Figures, figures_of
from bwkernels.gemm.choose.ranking import CHAINED
from bwkernels.pytorch.warm_up import compile_all

_NOISE = 0.005  # Two equally good fits differ by up to this much in their mean regret.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        type=count,
        default=rounds.DEFAULT_SHAPES,
        metavar="N",
        help="how many random shapes to time (default: %(default)s)",
    )
    parser.add_argument(
        "--candidates",
        type=count,
        default=rounds.DEFAULT_CANDIDATES,
        metavar="N",
        help="how many configurations to time on each (default: %(default)s)",
    )
    options.add_workers(parser)
    parser.add_argument("--out", type=Path, metavar="JSON", help="also keep the timings here")
    parser.add_argument(
        "--load",
        type=Path,
        metavar="JSON",
        help="measure and save nothing: fit timings that were kept, and print the constants",
    )


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("scipy") is None:
        raise RuntimeError('the fit needs SciPy, which comes with: pip install "bwkernels[tools]"')
    if arguments.load:
        if arguments.out:
            raise ValueError("--load measures nothing, so there is nothing for --out to keep")
        figures, _ = _fit_and_report(trials.load(arguments.load))
        print("", *(f"{name}={value:g}," for name, value in vars(figures).items()), sep="\n")
        return 0
    _check_before_measuring(arguments)
    timings, all_right = _measure(arguments)
    if arguments.out:
        trials.write(timings, arguments.out)
    if not all_right:
        print("Nothing was saved, since some kernels failed or gave wrong results.")
        return 1
    figures, is_worse = _fit_and_report(timings)
    if is_worse:
        print("\nNothing was saved, since the fit chooses worse. Was the GPU busy with other work?")
        return 1
    file = calibrated.save(timings.card.name, figures, timings.environment)
    forget_calls()
    print(f"\nSaved the constants for {timings.card.name} in {file}.")
    return 0


def _check_before_measuring(arguments: argparse.Namespace) -> None:
    if arguments.shapes < rounds.FEWEST_SHAPES or arguments.candidates < 2:
        raise ValueError(f"a fit needs at least --shapes {rounds.FEWEST_SHAPES} and --candidates 2")
    if arguments.out and (arguments.out.exists() or not arguments.out.parent.is_dir()):
        raise ValueError(f"--out must name a new file in a folder that exists, not {arguments.out}")
    calibrated.read(calibrated.path())


def _measure(arguments: argparse.Namespace) -> tuple[trials.Timings, bool]:
    """The timings, and whether every kernel that ran gave the right result."""
    benches = [measure.gpu_bench(None, False, back_to_back) for back_to_back in (False, True)]
    planned = rounds.plan(benches[0].card, arguments.shapes, arguments.candidates)
    if can_compile():
        compile_all({choice.spec for each in planned for choice in each.choices}, arguments.jobs)
    say(f"Timing {sum(len(each.choices) for each in planned)} calls.")
    done, all_right = [], True
    for place, each in enumerate(planned, start=1):
        status(f"[{place}/{len(planned)}] {each.shape}")
        trial, outcomes = each.run(benches[each.back_to_back])
        done += [trial] if trial else []
        for name, outcome in outcomes.items():
            if outcome.status in (measure.WRONG, measure.FAILED):
                say(f"{each.shape}, {name}: {outcome.status}: {outcome.note}")
                all_right = False
    return trials.Timings(benches[0].card, environment(benches[0]), done), all_right


def _fit_and_report(timings: trials.Timings) -> tuple[Figures, bool]:
    """The fitted constants, and whether they choose worse than the present ones."""
    card = timings.card
    seen, unseen = ([x for x in timings.trials if x.held_out == out] for out in (False, True))
    if not seen or not unseen:
        raise ValueError("too few shapes were timed to make a fit and to judge it")
    fitted = fit(Samples(seen, card), starting_point(card.arch))
    present = calibrated.lookup(card.name) or figures_of(card.arch)
    spaced = [trial for trial in seen if not trial.back_to_back]
    groups = {
        "outside the fit": unseen,
        "in the fit": [trial for trial in spaced if trial.dtype == torch.bfloat16],
        "in the fit, low precision": [trial for trial in spaced if trial.dtype != torch.bfloat16],
    }
    lines, means = [], {}
    for group in filter(groups.get, groups):
        samples = Samples(groups[group], card)
        for label, figures in (("present", present), ("fitted", fitted)):
            regrets = samples.regrets(samples.predicted(figures, CHAINED))
            means[group, label] = regrets.mean()
            summary = regrets.mean(), np.percentile(regrets, 90), regrets.max()
            cells = [group, str(len(regrets)), label, *(f"{value:.1%}" for value in summary)]
            names = "Shapes", "Count", "Constants", "Mean regret", "90th percentile", "Worst"
            lines.append(dict(zip(names, cells, strict=True)))
    print(f"{caption(timings.environment)}\n\n{table(lines)}")
    return fitted, means["outside the fit", "fitted"] > means["outside the fit", "present"] + _NOISE
