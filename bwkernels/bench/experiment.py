"""The command line that the experiments beside this file share."""

import argparse
from collections.abc import Callable, Iterable

from bwkernels.bench.console import guarded
from bwkernels.bench.environment import environment
from bwkernels.bench.measure import Bench, gpu_bench
from bwkernels.bench.precompile import Job, build_all, can_compile
from bwkernels.bench.report import caption

Jobs = Callable[[str, int | None], Iterable[Job]]


def main(
    parser: argparse.ArgumentParser,
    jobs: Jobs,
    experiment: Callable[[Bench, argparse.Namespace], int],
) -> int:
    """Compile `jobs(arch, sm_count)` and run the experiment, or with --precompile only compile."""
    parser.add_argument("--precompile", metavar="ARCH", help="only compile, which needs no GPU")
    arguments = parser.parse_args()

    def build(arch: str, sm_count: int | None, device: str) -> None:
        if refused := build_all(jobs(arch, sm_count), device=device):
            raise ValueError(next(iter(refused.values())))

    def run() -> int:
        if arguments.precompile:
            build(arguments.precompile, None, "meta")
            return 0
        bench = gpu_bench()
        if can_compile():
            build(bench.card.arch, bench.card.sm_count, "cuda")
        exit_status = experiment(bench, arguments)
        print(f"\n{caption(environment(bench))}")
        return exit_status

    return guarded(run)
