"""Fit the cost model's constants to timings, by least squares on their logarithms.

The model only has to find a quick kernel, so three kinds of residual are minimised together:

- Each sample's error, which counts the more the closer that config came to winning. Most of a
  trial's common error is taken off, since the clock differs from one trial to the next.
- Each trial's regret: the time lost by choosing as the model says. The choice is softened into a
  weighted mean, which makes it a smooth function of the constants.
- Each constant's distance from where the fit starts. That holds a constant on which the timings
  say little, and makes the answer the same on every machine.
"""

import dataclasses

import numpy as np

from bwkernels.bench.calibration.samples import Samples
from bwkernels.gemm.choose.cost.figures import (
    HOPPER,
    QUICK_ORDER,
    QUICK_SM_ORDER,
    Figures,
    bounds,
    figures_of,
)
from bwkernels.gemm.choose.table import Column

_NEAR = 0.08  # A config that loses by this share has 1/e of a winner's say.
_LEAST_SAY = 0.05
_COMMON_SHARE = 0.85
_SOFTNESS = 0.02  # A config that is predicted to lose by this share is chosen 1/e as often.
_REGRET_WEIGHT = 0.3
_LEAST_REGRET = 1e-3  # Keeps the square root smooth.
_ANCHOR = 0.04
_MOST_STEPS = 60

# Round numbers from an H100's data sheet and from the length of its kernels' loops. Every fit for
# Hopper starts here, so that its answer depends on the timings alone.
HOPPER_GUESS = Figures(
    steps=220e3,
    narrowest=64,
    narrowest_widening=100,
    widening=16,
    promotion=0.0005,
    lone_group=0.1,
    mixed=1,
    sustained=250e3,
    feed_power=0.1,
    feed=100e3,
    split_line=0.2,
    split_sector=0.5,
    latency=1,
    quickest_block=0.15,
    l2=50e3,
    chance=1,
    repeats=0.1,
    split_repeats=0.2,
    multicast=0.1,
    memory=1.1,
    short_rows=0.05,
    idle=0.1,
    writes=1,
    tile=0.5,
    jump=0.001,
    exposed=30e3,
    deferred=50e3,
    ragged=50e3,
    transposed=200e3,
    split=0.1,
    split_rate=30e3,
    stream=3,
    stream_rate=15e3,
    start=3,
    dependent=0.1,
    chained_start=1,
    late_start=1,
    crowded=0.5,
    cluster=0.1,
    first_draw=0.5,
    last_store=30e3,
    blend=QUICK_ORDER,
    sm_blend=QUICK_SM_ORDER,
)


def starting_point(arch: str) -> Figures:
    """Constants that were never fitted are themselves a guess, and the best that there is."""
    shipped = figures_of(arch)
    return HOPPER_GUESS if shipped is HOPPER else shipped


def fit(samples: Samples, start: Figures) -> Figures:
    """The constants that suit the samples best, to three digits. The norms keep their orders."""
    from scipy.optimize import least_squares

    names = [name for name in vars(start) if not name.endswith("blend")]
    origin = np.log([getattr(start, name) for name in names])
    say = np.exp(-samples.losses / _NEAR) + _LEAST_SAY
    say /= samples.spread(samples.total(say))
    weights = np.sqrt(say)

    def figures_of_values(values: list[float]) -> Figures:
        return dataclasses.replace(start, **dict(zip(names, values, strict=True)))

    def residuals(point: Column) -> Column:
        predicted = samples.predicted(figures_of_values(np.exp(point).tolist()))
        errors = np.log(predicted / samples.measured)
        errors -= _COMMON_SHARE * samples.spread(samples.total(say * errors))
        regrets = np.sqrt(_soft_regrets(samples, predicted) + _LEAST_REGRET)
        return np.concatenate(
            [weights * errors, _REGRET_WEIGHT * regrets, _ANCHOR * (point - origin)]
        )

    lowest, highest = np.log([bounds(name) for name in names]).T
    limits = lowest + 1e-9, highest - 1e-9  # Rounding must not take a constant beyond them.
    found = least_squares(
        residuals, np.clip(origin, *limits), bounds=limits, ftol=1e-6, max_nfev=_MOST_STEPS
    )
    return figures_of_values([float(f"{value:.3g}") for value in np.exp(found.x)])


def _soft_regrets(samples: Samples, predicted: Column) -> Column:
    chances = (samples.spread(samples.least(predicted)) / predicted) ** (1 / _SOFTNESS)
    return samples.total(chances * samples.losses) / samples.total(chances)
