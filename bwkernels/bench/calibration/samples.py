"""Trials as flat columns, on which the cost model can be evaluated for any constants at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from bwkernels.bench.calibration.trials import Trial
from bwkernels.bench.precompile import Job
from bwkernels.bench.variants import Variant
from bwkernels.gemm.choose.candidates import Demands, kernels_for
from bwkernels.gemm.choose.cost.figures import Figures, figures_of
from bwkernels.gemm.choose.cost.kernel import Traits, priced
from bwkernels.gemm.choose.cost.model import Load, block_of, ends_of, microseconds
from bwkernels.gemm.choose.order import Order
from bwkernels.gemm.choose.ranking import Ranker
from bwkernels.gemm.choose.table import Column, Extents, Table
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.spec.kernel import Signature
from bwkernels.runtime.device import Device

_Record = TypeVar("_Record", Traits, Load, Order)


class Samples:
    """A sample is one config in one trial. Those of a trial lie next to each other."""

    def __init__(self, trials: Sequence[Trial], card: Device) -> None:
        self.trials, traits, loads, orders, real_rows = zip(*_workloads(trials, card), strict=True)
        self._traits, self._load, self._order = _joined(traits), _joined(loads), _joined(orders)
        self._real_rows = np.concatenate(real_rows, axis=-1)
        counts = [len(trial.microseconds) for trial in self.trials]
        self._starts = np.cumsum([0, *counts[:-1]])
        self._trial = np.repeat(np.arange(len(counts)), counts)
        entrants = [item for trial in self.trials for item in trial.microseconds.items()]
        self._launch = np.array([entrant.launch for entrant, _ in entrants])
        self.measured = np.array([time for _, time in entrants])
        self.chained = self.spread(np.array([float(trial.back_to_back) for trial in self.trials]))
        self.losses = np.log(self.measured / self.spread(self.least(self.measured)))

    def predicted(self, figures: Figures, chained: Any = None) -> Column:
        """The model's time for each sample: by default, for the way in which it was timed."""
        chained = self.chained if chained is None else chained
        costs = priced(self._traits, figures)
        known = block_of(figures, costs, self._real_rows), ends_of(figures, costs, chained)
        return self._launch.choose(microseconds(figures, costs, self._load, self._order, *known))

    def regrets(self, predicted: Column) -> Column:
        """For each trial, the share by which the config predicted best is slower than the best."""
        chosen = predicted == self.spread(self.least(predicted))
        return np.expm1(self.total(self.losses * chosen) / self.total(1.0 * chosen))

    def total(self, values: Column) -> Column:
        """The sum of each trial's values."""
        return np.add.reduceat(values, self._starts)

    def least(self, values: Column) -> Column:
        return np.minimum.reduceat(values, self._starts)

    def spread(self, values: Column) -> Column:
        """Give each sample its trial's value."""
        return values[self._trial]


def _workloads(
    trials: Sequence[Trial], card: Device
) -> Iterator[tuple[Trial, Traits, Load, Order, Column]]:
    """Each trial with its samples' columns. Trials of the same types share one table."""
    groups = defaultdict[Signature, list[tuple[Trial, Problem]]](list)
    for trial in trials:
        problem = Job(card.arch, trial.shape, trial.dtype, Variant()).plan()._question[0]
        groups[problem.signature].append((trial, problem))
    for signature, group in groups.items():
        used = dict.fromkeys(entrant[:2] for trial, _ in group for entrant in trial.microseconds)
        rows = {key: row for row, key in enumerate(used)}
        kernels = [(kernels_for(Demands(card.arch, signature, x))[0], trim) for x, trim in rows]
        table = Table([(kernel, [kernel.spec.tile[1] - trim]) for kernel, trim in kernels])
        # Demanding that order gives every row a finite time for every launch.
        ranker = Ranker(table, card, figures_of(card.arch), gpc_order=True)
        for trial, problem in group:
            picks = [rows[entrant[:2]] for entrant in trial.microseconds]
            extents = Extents.of(problem)
            _, load, order = ranker.workload(extents)
            records = _picked(table.traits, picks), _picked(load, picks), _picked(order, picks)
            yield trial, *records, table.real_rows(extents.m, extents.n)[:, picks]


def _picked(record: _Record, rows: list[int]) -> _Record:
    """Those rows of each column. A field that is one number for all rows becomes a column too."""
    columns: list[Any] = [
        np.take(field, rows, axis=-1) if np.ndim(field) else np.full(len(rows), field or 0.0)
        for field in record
    ]
    return type(record)(*columns)


def _joined(records: Sequence[_Record]) -> _Record:
    columns: list[Any] = [np.concatenate(x, axis=-1) for x in zip(*records, strict=True)]
    return type(records[0])(*columns)
