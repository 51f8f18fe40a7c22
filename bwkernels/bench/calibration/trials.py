"""The timings that a calibration takes, and the file that keeps them for another fit.

Format 1 is JSON with one line for each trial. Its "kernels" are configs as text, without their
run-time fields. A trial is

    [m, n, k, layout, dtype, back_to_back, held_out, [kernel, trim, launch, microseconds, ...]]

The last list has those four numbers for each contestant. `kernel` is an index into the kernels, and
`launch` is the value of a `Launch`.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bwkernels.bench.precisions import LOW_PRECISIONS, Dtype
from bwkernels.bench.shapes import Shape
from bwkernels.gemm.choose.cost.model import Launch
from bwkernels.gemm.config import RUN_TIME_FIELDS, GemmConfig
from bwkernels.runtime.device import Device

FORMAT = 1
_DTYPES: dict[str, Dtype] = {"bfloat16": torch.bfloat16, **{name: name for name in LOW_PRECISIONS}}


class Entrant(NamedTuple):
    """All that the cost model knows of a config."""

    kernel: GemmConfig  # Its run-time fields are open.
    trim: int
    launch: Launch

    @classmethod
    def of(cls, config: GemmConfig) -> "Entrant":
        kernel = dataclasses.replace(config, **dict.fromkeys(RUN_TIME_FIELDS))
        by_gpc = Launch.FOR_GPCS_OR_EARLY if config.prefetch else Launch.FOR_GPCS
        return cls(kernel, config.trim or 0, by_gpc if config.gpc_order else Launch.FOR_L2)


@dataclass(frozen=True)
class Trial:
    """Several configs, timed against each other on one shape."""

    shape: Shape
    dtype: Dtype
    back_to_back: bool
    held_out: bool  # Whether it is kept out of the fit, to judge it.
    microseconds: Mapping[Entrant, float]


@dataclass(frozen=True)
class Timings:
    card: Device
    environment: Mapping[str, Any]
    trials: Sequence[Trial]


def as_kept(microseconds: float) -> float:
    """A time as a file holds it. The first fit gets these too, so that a later one agrees."""
    return float(f"{microseconds:.4g}")


def write(timings: Timings, file: Path) -> None:
    """Write a new file. One that exists is never overwritten."""
    kernels: dict[GemmConfig, int] = {}
    trials = [_to_line(trial, kernels) for trial in timings.trials]
    head = {
        "format": FORMAT,
        "card": dataclasses.asdict(timings.card),
        "environment": dict(timings.environment),
    }
    lists: dict[str, list[Any]] = {
        "kernels": [kernel.to_text() for kernel in kernels],
        "trials": trials,
    }
    parts = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
    for name, items in lists.items():
        lines = ",\n".join(json.dumps(item, separators=(",", ":")) for item in items)
        parts.append(f'"{name}": [\n{lines}\n]')
    with file.open("x", encoding="utf-8") as stream:
        stream.write("{" + ",\n".join(parts) + "}\n")


def load(file: Path) -> Timings:
    """Read what `write` wrote. Anything else is a ValueError."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] == FORMAT:
            facts = content["card"] | {x: tuple(content["card"][x]) for x in ("clusters", "gpcs")}
            kernels = [GemmConfig.from_text(text) for text in content["kernels"]]
            trials = [_from_line(line, kernels) for line in content["trials"]]
            return Timings(Device(**facts), dict(content["environment"]), trials)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{file} does not hold the timings of a calibration ({error!r})") from None
    raise ValueError(
        f"{file} has format {content['format']}, and this version of bwkernels reads "
        f"format {FORMAT}"
    )


def _to_line(trial: Trial, kernels: dict[GemmConfig, int]) -> list[Any]:
    flat: list[float] = []
    for (kernel, trim, launch), time in trial.microseconds.items():
        index = kernels.setdefault(kernel, len(kernels))
        flat += [index, trim, int(launch), as_kept(time)]
    shape, dtype = trial.shape, str(trial.dtype).removeprefix("torch.")
    flags = int(trial.back_to_back), int(trial.held_out)
    return [shape.m, shape.n, shape.k, shape.layout, dtype, *flags, flat]


def _from_line(line: list[Any], kernels: Sequence[GemmConfig]) -> Trial:
    m, n, k, layout, dtype, back_to_back, held_out, flat = line
    times = {
        Entrant(kernels[index], int(trim), Launch(launch)): float(time)
        for index, trim, launch, time in zip(*[iter(flat)] * 4, strict=True)
    }
    if not times or not all(0 < time < math.inf for time in times.values()):
        raise ValueError(f"{m}x{n}x{k} lacks a time")
    return Trial(Shape(m, n, k, layout), _DTYPES[dtype], bool(back_to_back), bool(held_out), times)
