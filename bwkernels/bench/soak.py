"""Many launches across shapes and schedulers on a contested GPU: the same bits, and no hang."""

import argparse
import faulthandler
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Event

import torch

from bwkernels import GemmConfig, gemm
from bwkernels.bench import experiment
from bwkernels.bench.accuracy import Reference
from bwkernels.bench.console import count
from bwkernels.bench.measure import Bench
from bwkernels.bench.precompile import Job
from bwkernels.bench.shapes import Shape
from bwkernels.bench.variants import Variant

SHAPES = (
    Shape(1, 1280, 8192),  # Decode: swapped operands and split K.
    Shape(16, 4096, 4096),
    Shape(129, 264, 72),  # Half a pair idle, and every edge ragged.
    Shape(1332, 4096, 1024),
    Shape(2048, 2048, 2048),
    Shape(4096, 3072, 192, "nn"),  # Many waves of short tiles, so the rings wrap often.
    Shape(768, 768, 8192, "tn"),
    Shape(520, 1001, 333),  # Unaligned operands and result.
)
_VARIANTS = [Variant(GemmConfig(scheduler=name)) for name in ("dynamic", "static")]
_BURST = 8
_BURSTS_BETWEEN_CHECKS = 128
_PATIENCE_SECONDS = 60


def jobs(arch: str, sm_count: int | None) -> list[Job]:
    return [Job(arch, s, torch.bfloat16, v, sm_count) for s in SHAPES for v in _VARIANTS]


@dataclass(frozen=True)
class Case:
    """A call, and the bits that it gave on a quiet GPU."""

    job: Job
    a: torch.Tensor
    b: torch.Tensor
    expected: torch.Tensor

    @classmethod
    def prepare(cls, job: Job, device: torch.device) -> "Case":
        a, b = job.shape.operands(torch.bfloat16, device)
        expected = job.variant.product(a, b)
        Reference(a, b).error(expected)
        return cls(job, a, b, expected)


class Lane:
    """The launches of one stream. Results are compared on the device, without waiting."""

    def __init__(self, cases: Sequence[Case], seed: int) -> None:
        self._cases = cases
        self._random = random.Random(seed)
        self._outputs = [torch.empty_like(case.expected) for case in cases]
        self._differed = [case.a.new_zeros((), dtype=torch.bool) for case in cases]
        self.launches = 0

    def burst(self) -> None:
        """Some of the cases back to back, so that one kernel's start overlaps another's end."""
        chosen = self._random.sample(range(len(self._cases)), min(_BURST, len(self._cases)))
        for index in chosen:
            self._outputs[index].fill_(math.nan)
        for index in chosen:
            case = self._cases[index]
            gemm(case.a, case.b, out=self._outputs[index], **case.job.variant.arguments)
        for index in chosen:
            got, expected = self._outputs[index], self._cases[index].expected
            self._differed[index] |= (got.view(torch.int16) != expected.view(torch.int16)).any()
        self.launches += len(chosen)

    def failures(self) -> list[Job]:
        return [case.job for case, bad in zip(self._cases, self._differed, strict=True) if bad]


def _compete(started: Event, stop: Event) -> None:
    a, b = Shape(4096, 4096, 4096).operands(torch.bfloat16, "cuda")
    parent = multiprocessing.parent_process()
    while not stop.is_set() and parent and parent.is_alive():
        for _ in range(8):
            torch.mm(a, b)
        torch.cuda.synchronize()
        started.set()


@contextmanager
def _competing_process() -> Iterator[None]:
    """Another process on the GPU, so that the driver preempts our kernels in mid-flight."""
    context = multiprocessing.get_context("spawn")
    started, stop = context.Event(), context.Event()
    process = context.Process(target=_compete, args=(started, stop), daemon=True)
    process.start()
    try:
        while process.is_alive() and not started.wait(0.1):
            pass
        if not process.is_alive():
            raise RuntimeError("the competing process could not use the GPU")
        yield
        if not process.is_alive():
            raise RuntimeError("the competing process ended early")
    finally:
        stop.set()
        process.join(10)


def _feed_watchdog() -> None:
    # A hung kernel blocks inside the driver, where only faulthandler's own thread can still act.
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)


def _soak(lanes: dict[torch.cuda.Stream, Lane], launches: int) -> list[Job]:
    while (done := sum(lane.launches for lane in lanes.values())) < launches:
        _feed_watchdog()
        for _ in range(min(_BURSTS_BETWEEN_CHECKS, math.ceil((launches - done) / _BURST / 2))):
            for stream, lane in lanes.items():
                with torch.cuda.stream(stream):
                    lane.burst()
        torch.cuda.synchronize()
        if failures := [job for lane in lanes.values() for job in lane.failures()]:
            return failures
    return []


def run(bench: Bench, arguments: argparse.Namespace) -> int:
    print(f"A traceback after {_PATIENCE_SECONDS} s without progress means a hang.", flush=True)
    _feed_watchdog()
    try:
        cases = [Case.prepare(j, bench.device) for j in jobs(bench.card.arch, bench.card.sm_count)]
        lanes = {torch.cuda.Stream(): Lane(cases, seed) for seed in range(2)}  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        _feed_watchdog()
        with _competing_process():
            start = time.perf_counter()
            failures = _soak(lanes, arguments.launches)
            seconds = time.perf_counter() - start
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(
        f"{sum(lane.launches for lane in lanes.values())} launches of {len(SHAPES)} shapes and "
        f"both schedulers in {seconds:.0f} s, on two streams beside another process."
    )
    for job in dict.fromkeys(failures):
        print(f"DIFFERENT BITS: {job.shape}, {job.variant.name}")
    if not failures:
        print("Every result had identical bits, and nothing hung.")
    return int(bool(failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=count, default=100_000, help="(default: %(default)s)")
    sys.exit(experiment.main(parser, jobs, run))
