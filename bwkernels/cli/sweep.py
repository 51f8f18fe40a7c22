"""Check and time shapes beside cuBLAS; the built-in suite unless others are given."""

import argparse
import time
from pathlib import Path

from bwkernels.bench import measure
from bwkernels.bench.console import say
from bwkernels.bench.environment import environment
from bwkernels.bench.precompile import build_all, can_compile
from bwkernels.bench.report import report
from bwkernels.bench.results import BACK_TO_BACK, BETWEEN_KERNELS, Results, Row, load
from bwkernels.bench.sweep import Sweep, claim_folder, write_files
from bwkernels.bench.timing import DEFAULT_SECONDS
from bwkernels.bench.variants import installed_peers, variants
from bwkernels.cli import experts, layers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser)
    options.add_configurations(parser)
    options.add_workers(parser)
    options.add_method(parser, DEFAULT_SECONDS)
    layers.add_arguments(parser)
    experts.add_arguments(parser)
    parser.add_argument("--no-peers", action="store_true", help="leave out other kernel libraries")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="for the files (default: results/sweep-TIME)"
    )
    parser.add_argument(
        "--load",
        type=Path,
        metavar="JSON",
        help="measure nothing: print a saved sweep, and with --out write its files and plots again",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.experts is not None:
        return experts.run(arguments)
    if arguments.layers is not None or arguments.beside:
        return layers.run(arguments)
    if arguments.load:
        return _show_saved(arguments)
    shapes = options.shapes(arguments)
    entrants = variants(options.choices(arguments), arguments.batch_invariant)
    bench = options.bench(arguments)
    folder = arguments.out or Path("results", time.strftime("sweep-%Y%m%d-%H%M%S"))
    claim_folder(folder)
    peers = {} if arguments.no_peers else installed_peers(arguments.dtype)
    sweep = Sweep(shapes, entrants, arguments.dtype, peers)
    if can_compile():
        say("Compiling the kernels that the cache lacks.")
        build_all(sweep.jobs(bench.card.arch, bench.card.sm_count), arguments.jobs, bench.device)
    rows: list[Row] = []
    try:
        for done, latest in enumerate(sweep.run(bench), start=1):
            rows += latest
            say(f"[{done}/{len(shapes)}] {latest[0].shape}: {_progress(latest)}")
    finally:
        if rows:  # An interrupted sweep keeps what it has.
            _publish(Results(environment(bench) | _settings(arguments), rows), folder, arguments)
    ours = {row.status for row in rows if row.ours}
    return int(measure.OK not in ours or bool(ours & {measure.WRONG, measure.FAILED}))


def _settings(arguments: argparse.Namespace) -> dict[str, object]:
    return {
        "dtype": str(arguments.dtype).removeprefix("torch."),
        "mode": "sustained" if arguments.sustained else "burst",
        "method": BACK_TO_BACK if arguments.back_to_back else BETWEEN_KERNELS,
        "seconds": arguments.seconds,
    }


def _progress(rows: list[Row]) -> str:
    ours = [row for row in rows if row.ours]
    speeds = [f"{row.speed:.3f}x" if row.speed else row.status for row in ours]
    return ", ".join(speeds)


def _publish(results: Results, folder: Path | None, arguments: argparse.Namespace) -> None:
    if folder:
        write_files(results, folder)
    print(report(results, arguments.markdown), flush=True)
    if folder:
        say(f"The files are in {folder}.")


def _show_saved(arguments: argparse.Namespace) -> int:
    if options.names_shapes(arguments) or options.choices(arguments):
        raise ValueError("--load shows a saved sweep whole: leave out shapes and configurations")
    results = load(arguments.load)
    if arguments.out:
        claim_folder(arguments.out)
    _publish(results, arguments.out, arguments)
    return 0
