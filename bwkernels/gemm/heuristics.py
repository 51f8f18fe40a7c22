"""From a problem, and whatever the caller has fixed, to one kernel."""

import dataclasses
import math
import warnings
from typing import NamedTuple

import torch

from bwkernels.gemm import cost, defaults, tuned
from bwkernels.gemm.candidates import Demands, Kernel, kernels_for, overlaid
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.partition import Partition, partition
from bwkernels.gemm.problem import Problem
from bwkernels.gemm.spec import KernelSpec, Signature
from bwkernels.gemm.validation import Request
from bwkernels.runtime.device import Device, flagship

_PREFETCH_BYTES = 64 * 1024  # For each CTA.


class Choice(NamedTuple):
    spec: KernelSpec
    config: GemmConfig
    sms: int


def choose(problem: Problem, device: Device, request: Request) -> Choice:
    demands = _demands(problem, device, request)
    if demands == Demands(device.arch, problem.signature):  # The caller has fixed nothing.
        saved = tuned.lookup(device.name, tuning_key(problem))
        try:
            if saved is not None:
                return choose(problem, device, request._replace(config=saved))
        except ValueError as error:
            warnings.warn(f"ignoring the tuned {saved}: {error}", stacklevel=2)
    return _complete(_ranked(problem, device, demands)[0], problem, device, demands)


def alternatives(problem: Problem, device: Device, request: Request) -> list[GemmConfig]:
    """Every kernel that could serve, with other orders of tiles for the first."""
    demands = _demands(problem, device, request)
    ranked = _ranked(problem, device, demands)
    best, *others = (_complete(kernel, problem, device, demands).config for kernel in ranked)
    orders = [
        overlaid(dataclasses.replace(best, swizzle=width, raster=raster), demands.fixed)
        for width in (4, 16)
        for raster in "mn"
    ]
    return list(dict.fromkeys([best, *others[:3], *orders, *others[3:]]))


def default_configs(arch: str) -> list[GemmConfig]:
    """Every kernel that a plain call can choose."""
    signature = Signature(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    kernels = kernels_for(Demands(flagship(arch).arch, signature))
    # The stages that fit depend on the types, so they stay open unless the list fixes them.
    listed = zip(kernels, defaults.kernels(arch, signature), strict=True)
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
    if types.fusion and (types.fusion.a_scale or types.fusion.b_scale):
        words.append(f"{types.fusion.a_scale}/{types.fusion.b_scale}")
    return " ".join(words)


def _demands(problem: Problem, device: Device, request: Request) -> Demands:
    fixed = request.config or GemmConfig()
    if request.use_2cta is not None:
        if fixed.use_2cta not in (None, request.use_2cta):
            raise ValueError(
                f"use_2cta={request.use_2cta} contradicts config.use_2cta={fixed.use_2cta}"
            )
        fixed = dataclasses.replace(fixed, use_2cta=request.use_2cta)
    return Demands(
        device.arch, problem.signature, fixed, bool(request.batch_invariant), request.max_sms
    )


def _ranked(problem: Problem, device: Device, demands: Demands) -> list[Kernel]:
    sms, swapped = _sms(device, demands), problem.swapped()

    def time(kernel: Kernel) -> float:
        return cost.microseconds(
            kernel.spec, swapped if kernel.spec.swap_ab else problem, device, sms
        )

    return sorted(kernels_for(demands), key=time)


def _sms(device: Device, demands: Demands) -> int:
    return min(device.sm_count, demands.max_sms or device.sm_count)


def _complete(kernel: Kernel, problem: Problem, device: Device, demands: Demands) -> Choice:
    """Fill in the fields that are run-time values of the kernel."""
    (spec, config), sms = kernel, _sms(device, demands)
    problem = problem.swapped() if spec.swap_ab else problem
    parts = partition(spec, problem, sms)
    # Bands run along the longer side, and are so wide that one wave covers a square.
    along_m = (demands.fixed.raster or ("m" if problem.m >= problem.n else "n")) == "m"
    along, across = spec.cluster_tile if along_m else spec.cluster_tile[::-1]
    config = dataclasses.replace(
        config,
        raster="m" if along_m else "n",
        swizzle=max(1, round(math.sqrt(parts.clusters * along / across))),
        prefetch=_prefetch(spec, parts),
    )
    return Choice(spec, overlaid(config, demands.fixed), sms)


def _prefetch(spec: KernelSpec, parts: Partition) -> int:
    """As many K blocks as memory delivers between two kernels, if memory is the limit."""
    if min(parts.tiles_m, parts.tiles_n) > 2:
        return 2
    return max(2, _PREFETCH_BYTES // max(spec.a.bytes, spec.b.bytes))
