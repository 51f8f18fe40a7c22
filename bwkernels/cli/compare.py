"""Compare two sweeps; the exit status is 1 if a shape has become slower or wrong."""

import argparse
from pathlib import Path

from bwkernels.bench.compare import DEFAULT_TOLERANCE, changes, changes_table
from bwkernels.bench.console import say
from bwkernels.bench.results import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="a sweep.json, or its folder")
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=100 * DEFAULT_TOLERANCE,
        metavar="PERCENT",
        help="the loss of speed relative to cuBLAS that is still noise (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.tolerance < 100:
        raise ValueError(f"--tolerance is a percentage from 0 to 100, got {arguments.tolerance}")
    tolerance = arguments.tolerance / 100
    old, new = load(arguments.old), load(arguments.new)
    found = changes(old, new)
    for fact in ("card", "torch"):
        if (before := old.environment.get(fact)) != (after := new.environment.get(fact)):
            say(f"Note: {fact} was {before} and is now {after}, so the baseline differs too.")
    print(changes_table(found, tolerance))
    regressions = sum(change.regressed(tolerance) for change in found)
    compared = sum(change.new is not None for change in found)
    print(f"\n{regressions} of {compared} regressed, at a tolerance of {arguments.tolerance:g}%.")
    return int(regressions > 0)
