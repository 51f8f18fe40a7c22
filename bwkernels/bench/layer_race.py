"""Check and time whole layers beside eager PyTorch.

A forward pass is timed as a product is: in a CUDA graph, between other kernels. A layer with its
backward is timed by the wall clock, so that the host's work counts.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bwkernels.bench import timing
from bwkernels.bench.console import say
from bwkernels.bench.experts import Experts
from bwkernels.bench.layers import COMPILED, EAGER, OURS, QUACK, Layer, joined
from bwkernels.bench.measure import FAILED, OK, WRONG
from bwkernels.bench.report import table
from bwkernels.runtime import targets
from bwkernels.runtime.compiler import Recipe
from bwkernels.runtime.device import Device

Step = Callable[[], Sequence[Tensor]]
Subject = Layer | Experts

_TOLERANCE = 0.02  # Of each result's norm. Eager bfloat16 itself is about 0.005 from the truth.
_FP8_TOLERANCE = 0.08  # Each rounding of the activations to fp8 is about 0.03 from the truth.
_TURN_SECONDS = 0.02
_FEWEST_ROUNDS = 5


class Entry(NamedTuple):
    """How one library did on one layer."""

    status: str
    seconds: float | None = None
    peak_bytes: int | None = None  # Beyond the inputs, and with the gradients.


def kernels_of(layers: Iterable[Subject], dtype: torch.dtype, card: Device) -> set[Recipe]:
    recipes = set[Recipe]()
    with targets.on_meta(card, recipes.add):
        for layer in layers:
            layer.step(layer.forward_of(OURS), *layer.inputs(dtype, "meta"))
    return recipes


def tolerance_of(layer: Subject) -> float:
    return _FP8_TOLERANCE if isinstance(layer, Experts) and layer.activations else _TOLERANCE


def agrees(
    results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = _TOLERANCE
) -> bool:
    return all(
        bool((result.float() - truth).norm() <= tolerance * truth.float().norm())
        for result, truth in zip(results, expected, strict=True)
    )


def measure(
    layer: Subject, libraries: Sequence[str], dtype: torch.dtype, card: Device, seconds: float
) -> dict[str, Entry]:
    """Time eager PyTorch, and each of the other libraries whose results agree with it."""
    if COMPILED in libraries:
        torch.compiler.reset()  # It would stop compiling a function that has met many sizes.
    sets = layer.input_sets(dtype, card.l2_bytes)
    expected = layer.step(layer.forward_of(EAGER), *sets[0])
    entries, steps = dict[str, Entry](), dict[str, Callable[[int], Sequence[Tensor]]]()
    for name in (EAGER, *libraries):
        joins = name == QUACK and layer.kind == "mlp"
        own = [joined(each, 1) for each in sets] if joins else sets
        step = functools.partial(_step, layer, layer.forward_of(name), own)
        try:
            truth = joined(expected, 2) if joins and layer.backward else expected
            is_right = agrees(step(0), truth, tolerance_of(layer))
        except Exception as error:  # Each library fails with exceptions of its own.
            say(f"{name} fails on {layer}: {error}")
            entries[name] = Entry(FAILED)
            continue
        entries[name] = Entry(OK, None, _peak_bytes(step)) if is_right else Entry(WRONG)
        steps |= {name: step} if is_right else {}
    if layer.backward:
        times = _by_the_clock(steps, seconds)
    else:
        indices = [(index,) for index in range(len(sets))]
        times = timing.race(timing.between_kernels(steps), indices, seconds=seconds)  # type: ignore[arg-type]
    return entries | {name: entries[name]._replace(seconds=x.median) for name, x in times.items()}


def _step(
    layer: Subject, forward: Callable[..., Tensor], sets: Sequence[Sequence[object]], index: int
) -> Sequence[Tensor]:
    return layer.step(forward, *sets[index])


def _peak_bytes(step: Callable[[int], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(0)
    return torch.cuda.max_memory_allocated() - before


def _by_the_clock(
    steps: Mapping[str, Callable[[int], object]], seconds: float
) -> dict[str, timing.Timing]:
    def turn(name: str, calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            steps[name](0)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    once = turn(EAGER, 1)
    calls = max(3, round(_TURN_SECONDS / once))
    rounds = max(_FEWEST_ROUNDS, round(seconds / (once * calls * len(steps))))
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for order in timing.shuffled_rounds(list(steps), rounds, seed=0):
        for name in order:
            samples[name].append(turn(name, calls))
    return {name: timing.Timing(tuple(values)) for name, values in samples.items()}


def report(results: Mapping[Layer, Mapping[str, Entry]], markdown: bool) -> str:
    """Each layer's speeds, their geometric means, and the loss's memory."""
    libraries = [name for name in next(iter(results.values())) if name != EAGER]
    groups: dict[str, list[Layer]] = {}
    for layer in results:
        if layer.kind == "mlp":
            groups.setdefault(layer.group if layer.backward else "mlp forward", []).append(layer)

    def speeds(layers: list[Layer]) -> dict[str, str]:
        return {name: speed([results[layer] for layer in layers], name) for name in libraries}

    each = [
        {"layer": str(layer), "eager µs": f"{(x[EAGER].seconds or 0) * 1e6:.0f}"} | speeds([layer])
        for layer, x in results.items()
    ]
    means = [{"geometric mean": group} | speeds(layers) for group, layers in groups.items()]
    memory = [
        {"peak GB": str(layer)}
        | {
            name: f"{x.peak_bytes / 1e9:.2f}" if x.peak_bytes else x.status
            for name, x in row.items()
        }
        for layer, row in results.items()
        if layer.kind == "loss"
    ]
    tables = (table(rows, markdown) for rows in (each, means, memory) if rows)
    return "\n\n".join(["Speed ÷ eager PyTorch:", *tables])


def speed(rows: list[Mapping[str, Entry]], name: str) -> str:
    """A library's mean speed relative to eager PyTorch's, or why it has none."""
    ratios = []
    for row in rows:
        own, eager = row[name].seconds, row[EAGER].seconds
        if own is None or eager is None:
            return row[name].status
        ratios.append(eager / own)
    return f"{statistics.geometric_mean(ratios):.3f}"
