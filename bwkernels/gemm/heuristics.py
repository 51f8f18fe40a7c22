"""From a problem, and whatever the caller has fixed, to one kernel."""

import dataclasses
import functools
import math
import warnings
from typing import Any, NamedTuple

import torch

from bwkernels.gemm import cost, defaults, tuned
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.partition import partition
from bwkernels.gemm.problem import Problem
from bwkernels.gemm.sm90.spec import Sm90Spec
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.gemm.spec import MAX_CLUSTER_SIZE, KernelSpec, Signature
from bwkernels.gemm.validation import Request
from bwkernels.runtime.device import Device, flagship

_FREE = GemmConfig()
_RUN_TIME = ("swizzle", "raster", "prefetch")  # Changing these compiles nothing.


class Choice(NamedTuple):
    spec: KernelSpec
    config: GemmConfig
    sms: int


class _Demands(NamedTuple):
    """All that narrows the kernels down, apart from the sizes."""

    arch: str
    signature: Signature
    fixed: GemmConfig = _FREE
    batch_invariant: bool = False
    max_sms: int | None = None


def choose(problem: Problem, device: Device, request: Request) -> Choice:
    demands = _demands(problem, device, request)
    if demands == _Demands(device.arch, problem.signature):  # The caller has fixed nothing.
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
        _overlaid(dataclasses.replace(best, swizzle=width, raster=raster), demands.fixed)
        for width in (4, 16)
        for raster in "mn"
    ]
    return list(dict.fromkeys([best, *others[:3], *orders, *others[3:]]))


def default_configs(arch: str) -> list[GemmConfig]:
    """Every kernel that a plain call can choose."""
    signature = Signature(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    kernels = _kernels(_Demands(flagship(arch).arch, signature))
    # The stages that fit depend on the types, so they stay open unless the list fixes them.
    listed = zip(kernels, _defaults(arch), strict=True)
    return [dataclasses.replace(config, stages=default.stages) for (_, config), default in listed]


def tuning_key(problem: Problem) -> str:
    """Part of the tuning file's format: a given problem's key must never change."""
    types = problem.signature
    dtypes = (
        str(t).removeprefix("torch.") for t in (types.a_dtype, types.b_dtype, types.out_dtype)
    )
    layout = "tn"[types.a_k_major] + "nt"[types.b_k_major] + "tn"[types.out_n_major]
    sizes = f"{problem.batch_count}x{problem.m}x{problem.n}x{problem.k}"
    return " ".join((sizes, layout, *dtypes))


def _demands(problem: Problem, device: Device, request: Request) -> _Demands:
    fixed = request.config or _FREE
    if request.use_2cta is not None:
        if fixed.use_2cta not in (None, request.use_2cta):
            raise ValueError(
                f"use_2cta={request.use_2cta} contradicts config.use_2cta={fixed.use_2cta}"
            )
        fixed = dataclasses.replace(fixed, use_2cta=request.use_2cta)
    return _Demands(
        device.arch, problem.signature, fixed, bool(request.batch_invariant), request.max_sms
    )


def _ranked(
    problem: Problem, device: Device, demands: _Demands
) -> list[tuple[KernelSpec, GemmConfig]]:
    sms, swapped = _sms(device, demands), problem.swapped()

    def seconds(kernel: tuple[KernelSpec, GemmConfig]) -> float:
        return cost.seconds(kernel[0], swapped if kernel[0].swap_ab else problem, device, sms)

    return sorted(_kernels(demands), key=seconds)


def _sms(device: Device, demands: _Demands) -> int:
    return min(device.sm_count, demands.max_sms or device.sm_count)


def _complete(
    kernel: tuple[KernelSpec, GemmConfig], problem: Problem, device: Device, demands: _Demands
) -> Choice:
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
        prefetch=spec.stages,
    )
    return Choice(spec, _overlaid(config, demands.fixed), sms)


def _defaults(arch: str) -> tuple[GemmConfig, ...]:
    return defaults.HOPPER if arch == "sm_90a" else defaults.BLACKWELL


@functools.lru_cache(maxsize=256)
def _kernels(demands: _Demands) -> tuple[tuple[KernelSpec, GemmConfig], ...]:
    """The default kernels, bent to the demands. If none bends, raise the reason for the first."""
    kernels, errors = {}, []
    for default in (_FREE,) if demands.fixed.tile else _defaults(demands.arch):
        try:
            config = _filled(_bent(default, demands), demands)
            spec = _spec(config, demands)
            kernels[spec] = dataclasses.replace(config, stages=spec.stages)
        except ValueError as error:
            errors.append(error)
    if not kernels:
        raise errors[0]
    return tuple(kernels.items())


def _bent(default: GemmConfig, demands: _Demands) -> GemmConfig:
    fixed, changes = demands.fixed, dict[str, Any]()
    if demands.batch_invariant or fixed.cluster is not None:
        changes.update(split_k=None, stream_k=None)
    if fixed.scheduler == "dynamic" or fixed.pingpong or (fixed.split_k or 1) > 1:
        changes.update(stream_k=None)
    if default.cluster is not None and fixed.use_2cta not in (None, default.cluster != (1, 1)):
        changes.update(cluster=None)
    return _overlaid(dataclasses.replace(default, **changes), fixed)


def _overlaid(config: GemmConfig, fixed: GemmConfig) -> GemmConfig:
    values = {name: value for name, value in vars(fixed).items() if value is not None}
    return dataclasses.replace(config, **values)


def _filled(config: GemmConfig, demands: _Demands) -> GemmConfig:
    """Settle what is still open, but for the stages. Sizes have no say in this."""
    assert config.tile is not None
    hopper, split_k = demands.arch == "sm_90a", config.split_k or 1
    two = config.use_2cta
    if two is None and not hopper:
        two = config.tile[0] > 128 or (config.cluster == (2, 1) and config.tile[1] % 16 == 0)
    elif two is None and config.cluster is not None:
        two = math.prod(config.cluster) % 2 == 0
    elif two is None:
        room = min(MAX_CLUSTER_SIZE, demands.max_sms or MAX_CLUSTER_SIZE)
        two = config.tile[0] >= 128 and 2 * split_k <= room
    plain = GemmConfig(
        cluster=(2, 1) if two else (1, 1),
        scheduler="static" if hopper or demands.max_sms else "dynamic",
        split_k=1,
        weight_stationary=False,
        acc_dtype=torch.float32,
        use_2cta=two,
        swap_ab=False,
        pingpong=False,
        stream_k=False,
    )
    return dataclasses.replace(_overlaid(plain, config), **dict.fromkeys(_RUN_TIME))


def _spec(config: GemmConfig, demands: _Demands) -> KernelSpec:
    assert config.tile is not None and config.cluster is not None
    hopper = demands.arch == "sm_90a"
    spec = (Sm90Spec if hopper else Sm100Spec)(
        demands.arch,
        demands.signature.swapped() if config.swap_ab else demands.signature,
        config.tile,
        config.cluster,
        config.stages or 2,
        config.split_k or 1,
        pair=bool(config.use_2cta) and not hopper,
        dynamic=config.scheduler == "dynamic",
        swap_ab=bool(config.swap_ab),
        pingpong=bool(config.pingpong),
        stream_k=bool(config.stream_k),
    )
    _check_demands(spec, config, demands)
    spec.check_shape()
    if config.stages is None:
        spec = dataclasses.replace(spec, stages=max(2, spec.most_stages()))
    spec.check_stages()
    return spec


def _check_demands(spec: KernelSpec, config: GemmConfig, demands: _Demands) -> None:
    hopper = spec.arch == "sm_90a"
    if config.weight_stationary and config.use_2cta and demands.fixed.use_2cta:
        raise ValueError("use_2cta=True contradicts weight_stationary=True, which has no 2-SM form")
    if config.weight_stationary:
        raise ValueError("weight_stationary=True is not supported; leave it None or False")
    if config.acc_dtype != torch.float32:
        raise ValueError(f"acc_dtype must be torch.float32, got {config.acc_dtype}")
    if hopper and config.use_2cta and math.prod(spec.cluster) % 2:
        raise ValueError(
            f"use_2cta=True contradicts cluster={spec.cluster}, which holds no pair: "
            "use (2, 1) or (1, 2)"
        )
    if demands.batch_invariant and spec.stream_k:
        raise ValueError("batch_invariant=True contradicts stream_k=True, whose sums depend on M")
    if demands.max_sms is None:
        return
    if spec.cluster_size > demands.max_sms:
        raise ValueError(
            f"max_sms={demands.max_sms} is less than one cluster of {spec.cluster_size} CTAs: "
            "raise it, or use a smaller cluster with use_2cta=False"
        )
    if spec.dynamic and not hopper:
        raise ValueError(
            "max_sms needs scheduler='static' on Blackwell: cluster launch control takes any free SM"
        )
