"""From a problem, and whatever the caller has fixed, to one kernel.

A winner that `bwkernels tune` has saved comes first. Otherwise the cost model ranks the candidates,
by the constants that `bwkernels calibrate` has saved or else by the shipped ones.
"""

import dataclasses
import functools
import math
import warnings

import numpy as np
import torch

from bwkernels.gemm.backend import default_kernels
from bwkernels.gemm.choose import calibrated, tuned
from bwkernels.gemm.choose.candidates import Demands, kernels_for, overlaid
from bwkernels.gemm.choose.cost.figures import Figures, figures_of
from bwkernels.gemm.choose.cost.model import Launch
from bwkernels.gemm.choose.ranking import Choice, Ranker, Ranking
from bwkernels.gemm.choose.table import Extents, table_for
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.kernel import KernelSpec, Signature
from bwkernels.runtime.device import Device, flagship

__all__ = [
    "Choice",
    "Chooser",
    "alternatives",
    "choose",
    "choose_for",
    "default_configs",
    "demands_of",
    "ranked",
    "tuning_key",
]

_NOTHING_FIXED = GemmConfig()


class Chooser:
    """Chooses for calls that differ only in their sizes.

    It asks only once for the calibration, and whether anything was tuned. Whoever saves either must
    call `forget_calls`, which drops the choosers too.
    """

    def __init__(self, demands: Demands, device: Device) -> None:
        self._demands, self._device = demands, device
        self._may_be_tuned = tuned.has_entries(device.name)
        self._figures = calibrated.lookup(device.name)

    @functools.cached_property  # A call with a tuned kernel never needs it.
    def _ranker(self) -> Ranker:
        return _ranker(self._demands, self._device, self._figures)

    def choose(self, problem: Problem) -> Choice:
        if self._may_be_tuned and (saved := _tuned(problem, self._device, self._demands)):
            return saved
        is_calibrated = self._figures is not None
        return _best(Extents.of(problem), self._ranker, self._demands.fixed, is_calibrated)

    def rank(self, problem: Problem) -> Ranking:
        return self._ranker.rank(Extents.of(problem))


def choose(problem: Problem, device: Device, request: Request) -> Choice:
    """The kernel for a call. It is a ValueError if none meets the caller's demands."""
    return choose_for(demands_of(problem, device, request), problem, device)


def choose_for(demands: Demands, problem: Problem, device: Device) -> Choice:
    """The same for a caller who has kept the demands, which hold for any sizes."""
    return Chooser(demands, device).choose(problem)


def ranked(problem: Problem, device: Device, request: Request) -> Ranking:
    """The cost model's time for every kernel that could serve the call."""
    return Chooser(demands_of(problem, device, request), device).rank(problem)


def alternatives(problem: Problem, device: Device, request: Request) -> list[GemmConfig]:
    """Each kernel that could serve, at its best width; and other orders of tiles for the first.

    The most promising come first, since `bwkernels tune` times only so many.
    """
    fixed, ranking = demands_of(problem, device, request).fixed, ranked(problem, device, request)
    kernels, firsts = ranking.ranker.table.kernels, dict[tuple[int, KernelSpec], int]()
    for index in ranking.in_order():
        launch, row = divmod(index, len(kernels))
        firsts.setdefault((launch != Launch.FOR_L2, kernels[row].spec), index)
    choices = [ranking.choice(index, fixed) for index in firsts.values()]
    best, *others = (choice.config for choice in choices)
    orders = [
        overlaid(dataclasses.replace(best, swizzle=width, raster=raster), fixed)
        for width in (4, 16)
        for raster in "mn"
    ]
    if fixed.gpc_order is None:  # Timing can tell what the model does not know.
        flipped = dataclasses.replace(fixed, gpc_order=not best.gpc_order)
        orders.insert(0, choose(problem, device, request._replace(config=flipped)).config)
    # Nor does it know whether clusters of two sizes pay, so the best of each kind comes early.
    kinds = {x.spec.mixed_clusters: x.config for x in reversed(choices)}
    return list(dict.fromkeys([best, *kinds.values(), *others[:3], *orders, *others[3:]]))


def default_configs(arch: str) -> list[GemmConfig]:
    """Every kernel that a plain call can choose."""
    signature = Signature(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    kernels = kernels_for(Demands(flagship(arch).arch, signature))
    # The stages that fit depend on the types, so they stay open unless the list fixes them.
    listed = zip(kernels, default_kernels(arch, signature), strict=True)
    return [dataclasses.replace(config, stages=default.stages) for (_, config), default in listed]


def tuning_key(problem: Problem) -> str:
    """Part of the tuning file's format: a given problem's key must never change."""
    types = problem.signature
    dtypes = (
        str(t).removeprefix("torch.") for t in (types.a_dtype, types.b_dtype, types.out_dtype)
    )
    layout = "tn"[types.a_k_major] + "nt"[types.b_k_major] + "tn"[types.out_n_major]
    sizes = f"{problem.batch_count}x{problem.m}x{problem.n}x{problem.k}"
    words = [sizes, layout, *dtypes]
    if types.block_scale:
        words.append(f"{types.block_scale.element}/{types.block_scale.block}")
    if types.sum_scales:
        words.append("/".join(f"{scale.rows}x128" for scale in types.sum_scales))
    if types.weight_scale:
        words.append(str(types.weight_scale))
    if types.fusion and (types.fusion.a_scale or types.fusion.b_scale):
        words.append(f"{types.fusion.a_scale}/{types.fusion.b_scale}")
    matrices = sum(each.is_extra and each.along == "mn" for each in types.inputs)
    if matrices or types.outputs > 1:  # Their traffic changes which kernel is best.
        words.append(f"{matrices}in{types.outputs}out")
    if types.ragged:
        words += [f"ragged_{types.ragged}", *[f"gathered_{types.gathered}"] * bool(types.gathered)]
    flags = {"gated": types.gated, "halves": types.paneled, "to_fp8_group": types.quantizes}
    flags |= {"stacked": bool(types.stacked), "accumulates": types.accumulates}
    return " ".join(words + [word for word, holds in flags.items() if holds])


def demands_of(problem: Problem, device: Device, request: Request) -> Demands:
    fixed = request.config or _NOTHING_FIXED
    if request.use_2cta is not None:
        if fixed.use_2cta not in (None, request.use_2cta):
            raise ValueError(
                f"use_2cta={request.use_2cta} contradicts config.use_2cta={fixed.use_2cta}"
            )
        fixed = dataclasses.replace(fixed, use_2cta=request.use_2cta)
    if request.batch_invariant:
        if fixed.serpentine:
            raise ValueError(
                "batch_invariant=True contradicts serpentine=True, whose sums depend on the row"
            )
        fixed = dataclasses.replace(fixed, serpentine=False)
    return Demands(
        device.arch, problem.signature, fixed, bool(request.batch_invariant), request.max_sms
    )


# A server's M changes at every step, but its extents recur: some 2,000 for each shape of weight.
@functools.lru_cache(maxsize=2**15)
def _best(extents: Extents, ranker: Ranker, fixed: GemmConfig, is_calibrated: bool) -> Choice:
    ranking = ranker.rank(extents)
    times, table = ranking.microseconds, ranker.table
    # Large products get mixed clusters, as in CUTLASS, until a calibration can tell what pays.
    if table.has_mixed and not is_calibrated and _is_large(extents, ranker.device):
        times = np.where(table.traits.is_mixed, times, np.inf)
    return ranking.choice(int(times.argmin()), fixed)


def _is_large(problem: Extents, device: Device) -> bool:
    """Whether every size is at least 4096 or, on a small GPU, enough for as many tiles an SM."""
    least = min(4096.0, 4096 * math.sqrt(device.sm_count / 160))
    return min(problem.m, problem.n, problem.k) >= least


def _tuned(problem: Problem, device: Device, demands: Demands) -> Choice | None:
    """The saved winner, if the caller has fixed nothing and the winner suits this call."""
    if demands != Demands(device.arch, problem.signature):
        return None
    saved = tuned.lookup(device.name, tuning_key(problem))
    if saved is None or saved == _NOTHING_FIXED:
        return None
    try:
        choice = choose_for(demands._replace(fixed=saved), problem, device)
    except ValueError as error:
        warnings.warn(f"ignoring the tuned {saved}: {error}", stacklevel=5)
        return None
    # The key leaves out most of the epilogue, so this call may need more registers than the one
    # that was timed.
    return None if choice.spec.spills else choice


@functools.lru_cache(maxsize=256)
def _ranker(demands: Demands, device: Device, figures: Figures | None) -> Ranker:
    fixed = demands.fixed
    # A caller's own swizzle is meant for the usual order.
    gpc_order = False if fixed.gpc_order is None and fixed.swizzle else fixed.gpc_order
    if demands.signature.ragged:  # The order by GPC needs the number of tiles.
        gpc_order = False
    figures = figures or figures_of(device.arch)
    return _shared_ranker(table_for(demands), device, figures, demands.max_sms, gpc_order)


# Calls that differ only in run-time fields share a table, and so a ranker.
_shared_ranker = functools.lru_cache(maxsize=1024)(Ranker)
