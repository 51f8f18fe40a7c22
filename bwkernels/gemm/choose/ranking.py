"""Rank the rows of a table on a problem, and make a complete choice of any of them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose import gpcs
from bwkernels.gemm.choose.cost import model, power
from bwkernels.gemm.choose.cost.figures import Figures
from bwkernels.gemm.choose.cost.kernel import priced
from bwkernels.gemm.choose.cost.model import Launch
from bwkernels.gemm.choose.order import (
    Order,
    Sharing,
    Swizzle,
    for_gpcs,
    for_l2,
    has_waves,
    outgrows_l2,
)
from bwkernels.gemm.choose.partition import Partition, for_any_offsets, partition
from bwkernels.gemm.choose.table import M_STEP, Column, Extents, Table
from bwkernels.gemm.choose.tapering import Tapering, stays_in_step, tapered
from bwkernels.gemm.config import RUN_TIME_FIELDS, GemmConfig
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.runtime.device import Device

# Most products in a model follow a kernel of PyTorch's. This share is taken to follow one of ours.
CHAINED = 0.25
# A fixed schedule of several waves takes nearly twice as long while another kernel holds a few
# SMs. So beyond the first microseconds of a product, it has to be this much quicker to be chosen.
_FIXED_SCHEDULE_FREE, _FIXED_SCHEDULE_MARGIN = np.array(60.0), 0.03
_LATE_RESORT = 1e8  # Microseconds. Only a kernel that spills is worse.
# Below this K, one warpgroup's MMAs are too short to hide the other's wait for each piece of its
# matrices. Ping-pong through single buffers then takes so much longer than the model says.
_LEAST_HIDING_K, _UNHIDDEN_WAITS = 1400, 0.15
_PREFETCH_BYTES = 64 * 1024  # For each SM.
_LARGEST_ORDERED_CLUSTER = 4
_NO_CONFIG = frozenset(GemmConfig(use_2cta=x) for x in (None, False, True))


class Choice(NamedTuple):
    """A kernel, its config with every field filled in, and how it cuts up the problem."""

    spec: KernelSpec
    config: GemmConfig
    parts: Partition


class _Filling(NamedTuple):
    """What follows from how much of each row's tile lies inside the result."""

    block: model.Block
    # Infinite for each row whose kernel has a narrower width that would do. It is None if none has.
    too_wide: Column | None


class Ranker:
    """All that is known of a table on a GPU before the problem is. It is made once, and kept."""

    def __init__(
        self,
        table: Table,
        device: Device,
        figures: Figures,
        max_sms: int | None = None,
        gpc_order: bool | None = None,
    ) -> None:
        """`gpc_order` is what the caller demands, and None leaves it open."""
        self.table, self.device, self._figures = table, device, figures
        self._costs = priced(table.traits, figures, table.uncalibrated_promotions)
        self._room = gpcs.room_for(table, device, max_sms)
        # Unasked, order by GPC only small clusters whose tiles follow from their indices.
        foreseeable = ~table.dynamic & ~table.stream_k & (table.traits.is_mixed == 0)
        foreseeable &= table.traits.ctas_per_sm == 1
        foreseeable &= (table.cluster_size <= _LARGEST_ORDERED_CLUSTER) & gpcs.are_known(device)
        # The most tiles for which each row may take that order. Unasked, it has one wave.
        most_tiles = np.where(foreseeable, self._room.resident, 0)
        if gpc_order is not None:
            most_tiles = np.full_like(most_tiles, np.inf if gpc_order else 0)
        self._sharing, self._only_by_gpc = Sharing(table, device, most_tiles), bool(gpc_order)
        self._largest_by_gpc = float((most_tiles * table.cluster_area).max())
        self.tapering = Tapering(table, self._room.resident)
        self._ends = self._ends_at_limit = model.ends_of(figures, self._costs, CHAINED)
        # Power was timed only beside the tiles that borrow their staging buffers. Those gain
        # nothing short of its limit, so there their launch is priced out of the choice.
        self._slowdowns = None
        if table.borrows_staging.any() and not table.borrows_staging.all():
            self._slowdowns = power.slowdowns(table.traits)
            of_launch = self._ends.of_launch + _LATE_RESORT * table.borrows_staging
            self._ends = self._ends._replace(of_launch=of_launch)
        # A model's N fills every tile, and only M changes while it serves.
        side = table.longest_side
        self._fillings = {(m, side): self._filled(m, side) for m in range(M_STEP, side + 1, M_STEP)}
        awaits = table.awaits_inputs
        self._unhidden = 1 + _UNHIDDEN_WAITS * awaits if awaits.any() else None
        has_both = table.dynamic.any() and not table.dynamic.all()
        self._margin = _FIXED_SCHEDULE_MARGIN * ~table.dynamic if has_both else None

    def resident(self, row: int) -> int:
        """The most clusters of a row's kernel that may run at once."""
        return int(self._room.resident.item(row))

    def _filled(self, m: int, n: int) -> _Filling:
        real_rows = self.table.real_rows(m, n)
        is_too_wide = real_rows[1] <= self.table.narrower_share
        # A row for each `Launch`, since NumPy takes a microsecond to broadcast.
        too_wide = np.where([is_too_wide] * len(Launch), np.inf, 0) if is_too_wide.any() else None
        return _Filling(model.block_of(self._figures, self._costs, real_rows), too_wide)

    def workload(
        self, problem: Extents, by_gpc: bool = True
    ) -> tuple[Partition, model.Load, Order]:
        """What the problem asks of each row, whatever the constants are."""
        table, room = self.table, self._room
        parts = partition(table, problem, room)
        run = gpcs.clusters_in_one(room, parts.clusters)
        load = model.load_of(table, problem, parts, self.device, room, run)
        if self.tapering.may_pay(problem):
            load = self.tapering.lightened(load, problem, parts)
        return parts, load, self._sharing.order(parts, run, by_gpc)

    def rank(self, problem: Extents) -> "Ranking":
        by_gpc = problem.m * problem.n * problem.batch_count <= self._largest_by_gpc
        sides = self.table.within_tiles(problem)
        block, too_wide = self._fillings.get(sides) or self._filled(*sides)
        parts, load, order = self.workload(problem, by_gpc)
        is_at_limit = self._slowdowns is not None and power.is_at_limit(problem)
        is_near_limit = self._slowdowns is not None and power.is_near_limit(problem)
        ends = self._ends_at_limit if is_at_limit or is_near_limit else self._ends
        times = model.microseconds(self._figures, self._costs, load, order, block, ends)
        if is_at_limit:
            times *= self._slowdowns
        elif is_near_limit:
            times = self._near_limit(times)
        if self._unhidden is not None and problem.k < _LEAST_HIDING_K:
            times *= self._unhidden
        if self._margin is not None and times.item(0) > _FIXED_SCHEDULE_FREE.item():
            usual, margin = times[0], self._margin * np.sign(load.changes)  # Of several waves.
            usual += margin * (np.maximum(usual, _FIXED_SCHEDULE_FREE) - _FIXED_SCHEDULE_FREE)
        if too_wide is not None:
            times += too_wide[: len(times)]
        if self._only_by_gpc:
            times[Launch.FOR_L2] = np.inf
        return Ranking(self, problem, parts, times)

    def _near_limit(self, times: Column) -> Column:
        """Count the power only if that makes a tile win which borrows its staging buffers."""
        counted, borrows = times * self._slowdowns, self.table.borrows_staging
        return (
            counted if borrows[counted.argmin() % len(borrows)] else times + _LATE_RESORT * borrows
        )


class Ranking(NamedTuple):
    """An index into it counts all rows for the first `Launch`, then all for the next, and so on."""

    ranker: Ranker
    problem: Extents
    parts: Partition
    # By launch and row. It is infinite for what is not to be chosen, and leaves out the launches
    # by GPC if no row can take them.
    microseconds: Column

    def in_order(self) -> list[int]:
        """The indices of all that could be chosen, the best first: one for each row and order."""
        times = self.microseconds.copy()
        if len(by_gpc := times[Launch.FOR_GPCS :]):
            by_gpc[1 - by_gpc.argmin(axis=0), np.arange(times.shape[1])] = np.inf
        return np.argsort(times, axis=None, kind="stable")[: np.isfinite(times).sum()].tolist()

    def choice(self, index: int, fixed: GemmConfig) -> Choice:
        """Fill in the kernel's run-time fields, except for those that the caller has `fixed`."""
        table = self.ranker.table
        launch, row = divmod(index, len(table.kernels))
        by_gpc = launch != Launch.FOR_L2
        (spec, config), parts = table.kernels[row], self.parts.row(row)
        parts, taper = self._tapered(row, parts, is_demanded=bool(fixed.taper))
        if spec.signature.cuts_result:  # The bands run along the dimension that is not ragged.
            across = spec.along_ragged("n", "m")
            raster, swizzle = for_l2(table, row, self.problem, parts, across)
            parts = for_any_offsets(parts, spec, self.problem, self.ranker.resident(row))
        elif by_gpc:
            raster, swizzle = for_gpcs(table, row, self.ranker.device, parts, fixed.raster)
        else:
            # Memory delivers an epilogue's matrices best in whole rows. For other products, so wide
            # a band was timed to cost more power than it saves time.
            kept = model.kept_bytes(self.ranker.device) * (len(spec.streamed_inputs) > 1)
            raster, swizzle = for_l2(table, row, self.problem, parts, fixed.raster, kept)
        prefetch = _prefetch(spec, parts, launch) if fixed.prefetch is None else fixed.prefetch
        trim = spec.tile[1] - parts.width
        swizzle = fixed.swizzle or swizzle
        serpentine = self._is_serpentine(spec, parts, Swizzle(raster, swizzle), fixed)
        run_time = swizzle, raster, prefetch, by_gpc, trim, taper, serpentine
        return Choice(spec, _completed(config, *run_time), parts)

    def _is_serpentine(
        self, spec: KernelSpec, parts: Partition, swizzle: Swizzle, fixed: GemmConfig
    ) -> bool:
        if not spec.can_reverse_k or fixed.serpentine is not None:
            return spec.can_reverse_k and bool(fixed.serpentine)
        # It changes the order of the sums, which a caller with a config may be counting on.
        if not (has_waves(spec, parts, self.problem.batch_count) and fixed in _NO_CONFIG):
            return False
        return outgrows_l2(spec, parts, swizzle, self.ranker.device)

    def _tapered(self, row: int, parts: Partition, *, is_demanded: bool) -> tuple[Partition, int]:
        """The row's partition as it is launched, and the columns that its narrow tiles lack."""
        ranker, problem = self.ranker, self.problem
        spec, taper = ranker.table.kernels[row].spec, int(ranker.table.taper.item(row))
        may_pay = ranker.tapering.may_pay(problem) and stays_in_step(taper, problem.k)
        if taper and (is_demanded or may_pay):
            n = problem.m if spec.swap_ab else problem.n
            found = tapered(parts, n, spec.cluster[1], taper, ranker.resident(row))
            if found is not None and (is_demanded or found.pays):
                return found.parts, taper
        return parts, 0


@functools.lru_cache(maxsize=4096)  # A config checks all its fields, which takes a while.
def _completed(config: GemmConfig, *run_time: Any) -> GemmConfig:
    return dataclasses.replace(config, **dict(zip(RUN_TIME_FIELDS, run_time, strict=True)))


def _prefetch(spec: KernelSpec, parts: Partition, launch: int) -> int:
    """The K blocks to bring into L2 in an early start, while the previous kernel finishes.

    If memory is the limit, that is as many as it delivers meanwhile. With `gpc_order`, a prefetch
    of none is also what forbids an early start.
    """
    if launch == Launch.FOR_GPCS:
        return 0
    if min(parts.tiles_m, parts.tiles_n) > 2:
        return 2
    return max(2, _PREFETCH_BYTES // spec.ctas_per_sm // max(spec.a.bytes, spec.b.bytes))
