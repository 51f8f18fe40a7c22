"""What a calibration times: which shapes, and which configs on each."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from bwkernels.bench.calibration.shapes import model_shapes
from bwkernels.bench.calibration.trials import Entrant, Trial, as_kept
from bwkernels.bench.measure import Bench, Outcome
from bwkernels.bench.precisions import Dtype
from bwkernels.bench.precompile import Job
from bwkernels.bench.shape_list import builtin_suite
from bwkernels.bench.shapes import Shape
from bwkernels.bench.variants import Variant
from bwkernels.gemm.choose import heuristics
from bwkernels.gemm.choose.ranking import Choice
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.describe.request import Request
from bwkernels.runtime.device import Device

DEFAULT_SHAPES, DEFAULT_CANDIDATES = 250, 24
FEWEST_SHAPES = 5  # Every fifth is held out.

# They have constants of their own.
_LOW_PRECISIONS = ("fp8", "fp8_weights", "fp8_block", "int4_weights")
_MOST_LOW_PRECISION_FLOPS = 6e11  # Of the suite's shapes. The random ones are seldom so large.
_SHAPES_FOR_EACH_LOW_PRECISION = 12  # There is one shape in each of these for so many in bfloat16.
_MOST_CHAINED_FLOPS = 3e10  # In a longer product, it hardly matters what came before.
_SLOWEST = 2.0  # A config that is predicted to take so many times longer is not timed.
_VARIETY = 0.05  # Each further config of a kernel is taken to be slower by this share.


@dataclass(frozen=True)
class Round:
    """A trial that is yet to be timed."""

    shape: Shape
    dtype: Dtype
    back_to_back: bool
    held_out: bool
    choices: tuple[Choice, ...]

    def run(self, bench: Bench) -> tuple[Trial | None, Mapping[str, Outcome]]:
        """Check and time each config. There is no trial if fewer than two could be timed."""
        configs: dict[str, GemmConfig] = {x.config.to_text(): x.config for x in self.choices}
        products = {name: Variant(config).product for name, config in configs.items()}
        outcomes = bench.measure(self.shape, products, self.dtype)
        times = {
            Entrant.of(configs[name]): as_kept(outcome.timing.median * 1e6)
            for name, outcome in outcomes.items()
            if outcome.timing
        }
        trial = Trial(self.shape, self.dtype, self.back_to_back, self.held_out, times)
        return trial if len(times) > 1 else None, outcomes


def plan(card: Device, shapes: int, candidates: int) -> list[Round]:
    """The rounds for `shapes` random shapes. With many of those, the suite's join the fit."""
    cases: list[tuple[Shape, Dtype, bool]] = [
        (shape, torch.bfloat16, place % FEWEST_SHAPES == 0)
        for place, shape in enumerate(model_shapes(shapes), start=1)
    ]
    suite = [shape for shape in builtin_suite() if shape.aligned]
    few = model_shapes(shapes // _SHAPES_FOR_EACH_LOW_PRECISION, seed=1, only_nt=True)
    if shapes > 2 * len(suite):
        cases += [(shape, torch.bfloat16, False) for shape in suite]
        few += [x for x in suite if x.layout == "nt" and x.flops <= _MOST_LOW_PRECISION_FLOPS]
    cases += [(shape, dtype, False) for dtype in _LOW_PRECISIONS for shape in few]
    return list(_rounds(card, cases, candidates))


def contenders(problem: Problem, card: Device, request: Request, count: int) -> tuple[Choice, ...]:
    """The configs that the model likes best at present, with room left for many kernels.

    They include the best that has mixed clusters and the best that has not, however they rank.
    """
    # The model needs no constant for tapering, and a trial has no word for it.
    untapered = dataclasses.replace(request.config or GemmConfig(), taper=0)
    ranking = heuristics.ranked(problem, card, request._replace(config=untapered))
    times, kernels = ranking.microseconds.ravel(), ranking.ranker.table.kernels
    is_mixed = ranking.ranker.table.traits.is_mixed
    indices, scores, kinds = ranking.in_order(), {}, set()
    taken = collections.Counter[int]()
    for index in indices:
        row, loss = index % len(kernels), times[index] / times[indices[0]]
        if loss > _SLOWEST:
            break
        scores[index] = loss + _VARIETY * taken[id(kernels[row])] if is_mixed[row] in kinds else 0
        taken[id(kernels[row])] += 1
        kinds.add(is_mixed[row])
    best = sorted(scores, key=scores.__getitem__)[:count]
    return tuple(ranking.choice(index, GemmConfig()) for index in best)


def _rounds(card: Device, cases: list[tuple[Shape, Dtype, bool]], count: int) -> Iterator[Round]:
    for place, (shape, dtype, held_out) in enumerate(cases):
        problem, _, request = Job(card.arch, shape, dtype, Variant()).plan()._question
        first = Round(shape, dtype, False, held_out, contenders(problem, card, request, count))
        yield first
        if place % 3 == 0 and shape.flops <= _MOST_CHAINED_FLOPS and not held_out:
            yield dataclasses.replace(first, back_to_back=True)
