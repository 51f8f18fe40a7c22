"""Compile the default kernels, or those of the sweep described, into the cache. Needs no GPU."""

import argparse

from bwkernels.bench.console import count, say
from bwkernels.bench.precompile import Job, build_all, default_jobs
from bwkernels.bench.sweep import Sweep
from bwkernels.bench.tune import Contest
from bwkernels.bench.variants import variants
from bwkernels.cli import options
from bwkernels.runtime import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shapes(parser)
    options.add_configurations(parser)
    options.add_target(parser)
    options.add_workers(parser)
    parser.add_argument("--candidates", type=count, help="also what `tune --candidates` would time")


def run(arguments: argparse.Namespace) -> int:
    arch, sm_count = options.target(arguments)
    jobs = list(dict.fromkeys(_jobs(arguments, arch, sm_count)))
    say(f"Compiling what the cache lacks for {len(jobs)} calls on {arch}.")
    refused = build_all(jobs, arguments.jobs, options.planning_device())
    if len(refused) == len(jobs):
        raise ValueError(next(iter(refused.values())))
    for line in sorted({f"Skipped {job.variant.name}: {why}" for job, why in refused.items()}):
        say(line)
    built = len(jobs) - len(refused)
    print(f"The kernels of {built} calls on {arch} are in {cache.directory()}.")
    return 0


def _jobs(arguments: argparse.Namespace, arch: str, sm_count: int | None) -> list[Job]:
    entrants = variants(options.choices(arguments), arguments.batch_invariant)
    if not (options.names_shapes(arguments) or len(entrants) > 1 or arguments.candidates):
        layouts = options.chosen_layouts(arguments)
        return [job for layout in layouts for job in default_jobs(arch, arguments.dtype, layout)]
    shapes = options.shapes(arguments)
    jobs = Sweep(shapes, entrants, arguments.dtype).jobs(arch, sm_count)
    if arguments.candidates:
        for call in Sweep(shapes, dtype=arguments.dtype).jobs(arch, sm_count):
            jobs += Contest.plan(call, arguments.candidates, options.planning_device()).jobs
    return jobs
