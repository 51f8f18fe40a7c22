"""Record a GPU's answers to the probes, for CI to hold the emulator to.

python -m tests.probes.record tests/probes/data/sm_90a.json
python -m tests.probes.record --precompile sm_90a    # First, if that machine has no DSL.
"""

import argparse
import base64
import datetime
import json
import lzma
import multiprocessing
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import bwkernels
from bwkernels.runtime.compiler import dsl_version
from bwkernels.runtime.device import gpu
from tests.probes.catalogue import probes_for

FORMAT = 1
_SECONDS_TO_START, _SECONDS_FOR_ONE = 60, 2


@dataclass
class Record:
    arch: str
    card: str
    driver: str
    date: str
    answers: dict  # By name: the probe's digest and the packed bytes, with a space between.

    @classmethod
    def load(cls, path):
        content = json.loads(Path(path).read_text())
        if (version := content.pop("format", None)) != FORMAT:
            raise ValueError(f"{path} has format {version}, and this version reads {FORMAT}")
        return cls(**content)

    def save(self, path):
        Path(path).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")

    def add(self, probe, answer):
        packed = base64.b64encode(lzma.compress(answer, lzma.FORMAT_ALONE)).decode()
        self.answers[probe.name] = f"{probe.digest} {packed}"

    def answer(self, probe):
        digest, _, packed = self.answers.get(probe.name, "").partition(" ")
        if digest != probe.digest:
            raise LookupError(
                f"{probe.name} is new or has changed since the {self.card} answered on "
                f"{self.date}: record again with `python -m tests.probes.record`"
            )
        return lzma.decompress(base64.b64decode(packed))


def ask_each(probes, ask, start):
    """Yield each probe with its answer or its error.

    A fault or a hang spoils a CUDA context for good, so the probes run in a process that can be
    replaced. That calls `start` first.
    """
    remaining, context = list(probes), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.probes.catalogue"])  # Not tvm_ffi: it starts CUDA.
    while remaining:
        with context.Pool(1) as pool:
            pool.apply_async(start).get(_SECONDS_TO_START)
            while remaining:
                probe = remaining.pop(0)
                try:
                    yield probe, pool.apply_async(ask, (probe,)).get(_SECONDS_FOR_ONE)
                except Exception as error:
                    yield probe, error
                    break


def _start_gpu():
    """A probe that cannot hang pays for starting CUDA and for everything that loads lazily."""
    _ask_gpu(probes_for(gpu(0).arch)["lanes"])


def _ask_gpu(probe):
    try:
        return probe.run(torch.device("cuda", 0))
    except Exception as error:
        raise RuntimeError(repr(error)) from None  # Not every error can be sent to the parent.


def _driver():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _precompile(arch):
    with bwkernels.precompile(arch):
        for probe in probes_for(arch).values():
            probe.run(torch.device("meta"))


def _record(path):
    today = datetime.date.today().isoformat()
    record = Record(gpu(0).arch, torch.cuda.get_device_name(0), _driver(), today, {})
    probes = probes_for(record.arch)
    if dsl_version():  # A probe's time limit leaves no room for compiling it.
        _precompile(record.arch)
    for probe, outcome in ask_each(probes.values(), _ask_gpu, _start_gpu):
        if isinstance(outcome, Exception):
            print(f"{probe.name} failed: {outcome!r}", file=sys.stderr)
        else:
            record.add(probe, outcome)
            record.save(path)
    print(f"{record.card}: {len(record.answers)} of {len(probes)} answers are in {path}")
    return len(record.answers) < len(probes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("path", nargs="?", type=Path, help="the file to write")
    task.add_argument("--precompile", metavar="ARCH", help="only fill the kernel cache")
    options = parser.parse_args()
    if options.precompile:
        _precompile(options.precompile)
    elif not torch.cuda.is_available():
        parser.error("recording needs a GPU")
    else:
        sys.exit(_record(options.path))


if __name__ == "__main__":
    main()
