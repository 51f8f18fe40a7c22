"""Hopper's answers to the host code. `bwkernels.gemm.backend.Backend` explains each of them."""

import dataclasses
import math

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.sm90 import defaults, narrow_defaults
from bwkernels.gemm.sm90.scaled_spec import ScaledSpec
from bwkernels.gemm.sm90.spec import FP8, Sm90Spec
from bwkernels.gemm.spec.demands import Demands
from bwkernels.gemm.spec.elements import Element, bits
from bwkernels.gemm.spec.kernel import MAX_CLUSTER_SIZE

ARCHS: tuple[str, ...] = ("sm_90a",)
FAMILY = "hopper"
HAS_2SM_MMA = False
MMA_ROWS = 64
IS_GATED = False


def must_be_k_major(element: Element, other: Element) -> bool:
    return bits(element) != 16


def default_kernels(demands: Demands) -> tuple[GemmConfig, ...]:
    types = demands.signature
    if bits(types.a_dtype) == bits(types.b_dtype) == 16:
        listed = defaults.kernels(types)
    else:
        listed = narrow_defaults.kernels(types, bool(demands.fixed.fast_accum))
    # A caller who gives `max_sms` has left room for the other kernel, and stream-K cannot draw.
    if demands.max_sms or demands.fixed.stream_k:
        return tuple(_static(config, demands.max_sms or MAX_CLUSTER_SIZE) for config in listed)
    return listed


def _static(config: GemmConfig, sms: int) -> GemmConfig:
    """The same tile on a fixed schedule, with K split no more ways than there are SMs."""
    split_k = config.split_k and min(config.split_k, sms)
    return dataclasses.replace(config, scheduler=None, split_k=split_k)


def uses_2cta(config: GemmConfig, demands: Demands) -> bool:
    """Give a tall tile a second CTA to share B with, if the cluster has room for one."""
    assert config.tile is not None
    if config.cluster is not None:
        return math.prod(config.cluster) % 2 == 0
    room = min(MAX_CLUSTER_SIZE, demands.max_sms or MAX_CLUSTER_SIZE)
    return config.tile[0] >= 128 and 2 * (config.split_k or 1) <= room


def default_scheduler(demands: Demands) -> str:
    """The default kernels for products of many waves name the dynamic scheduler themselves."""
    return "static"


def spec_of(config: GemmConfig, demands: Demands) -> Sm90Spec:
    types = demands.signature
    spec = (ScaledSpec if types.sum_scales else Sm90Spec).of(demands.arch, types, config)
    if config.weight_stationary:
        raise ValueError(f"weight_stationary=True needs a Blackwell GPU, not {spec.arch}")
    if config.acc_dtype != types.sum_dtype:
        raise ValueError(
            f"acc_dtype must be {types.sum_dtype} for these operands, got {config.acc_dtype}"
        )
    if config.use_2cta and math.prod(spec.cluster) % 2:
        raise ValueError(
            f"use_2cta=True contradicts cluster={spec.cluster}, which holds no pair: "
            "use (2, 1) or (1, 2)"
        )
    # Sums that are scaled at each 128 of K leave the tensor core that often in any case.
    has_choice = types.a_dtype in FP8 and types.b_dtype in FP8 and not types.sum_scales
    return dataclasses.replace(spec, fast_accum=bool(config.fast_accum) and has_choice)
