"""The kernels that could serve a call, given its types and whatever the caller has fixed.

Each starts as one of the back end's default kernels. It is bent to the caller's demands, its open
fields are settled, and it stays a candidate if the back end can make a spec of it.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from bwkernels.gemm.backend import backend_for
from bwkernels.gemm.choose.fitting import fitted_to_epilogue
from bwkernels.gemm.config import RUN_TIME_FIELDS, GemmConfig
from bwkernels.gemm.describe.stacking import FEW_ROWS
from bwkernels.gemm.spec.demands import Demands
from bwkernels.gemm.spec.kernel import KernelSpec

__all__ = ["Demands", "Kernel", "kernels_for", "overlaid"]

_SETTLED_BY_THE_SPEC = ("stages", "max_trim", "mixed_clusters")


class Kernel(NamedTuple):
    spec: KernelSpec
    config: GemmConfig  # Complete but for the run-time fields.


@functools.lru_cache(maxsize=256)
def kernels_for(demands: Demands) -> tuple[Kernel, ...]:
    """The candidates for a call. If there is none, raise a ValueError that says why."""
    kernels, errors = {}, {}
    for default in _defaults(demands):
        try:
            config = _settled(_bent(default, demands), demands)
            spec = _spec(config, demands)
            if spec.mixed_clusters or not default.mixed_clusters:
                found = {name: getattr(spec, name) for name in _SETTLED_BY_THE_SPEC}
                kernels[spec] = dataclasses.replace(config, **found)
        except ValueError as error:
            errors[default] = error
    if not kernels:
        raise errors[min(errors, key=lambda default: _needs(default, demands))]
    if demands.fixed.mixed_clusters:  # It is a wish: where no kernel can grant it, any will do.
        kernels = {spec: x for spec, x in kernels.items() if spec.mixed_clusters} or kernels
    # Some of Rubin's tiles have an MMA with a longer K, which may round in other places.
    mma_k = max(spec.mma_k for spec in kernels) if demands.batch_invariant else None
    return tuple(Kernel(*item) for item in kernels.items() if mma_k in (None, item[0].mma_k))


def overlaid(config: GemmConfig, fixed: GemmConfig) -> GemmConfig:
    """`config`, with each field that is set in `fixed` taken from there."""
    values = {name: value for name, value in vars(fixed).items() if value is not None}
    return dataclasses.replace(config, **values)


def _defaults(demands: Demands) -> tuple[GemmConfig, ...]:
    if demands.fixed.tile:
        return (GemmConfig(),)
    listed = backend_for(demands.arch).default_kernels(demands)
    if demands.signature.stacked and demands.signature.b_k_major:
        listed = tuple(x for x in listed if _is_for_few_rows(x, demands))
    if demands.batch_invariant and (demands.fixed.split_k or 1) > 1:
        # K is split between whole blocks, so their depth must not follow M.
        tiles = [default.tile for default in listed if default.tile]
        return tuple(
            dataclasses.replace(default, tile=(m, n, tiles[0][2]))
            for default, (m, n, _) in zip(listed, tiles, strict=True)
        )
    return listed


def _is_for_few_rows(default: GemmConfig, demands: Demands) -> bool:
    assert default.tile is not None
    swaps = default.swap_ab or demands.signature.swaps_by_default
    return swaps and default.tile[1] <= FEW_ROWS and default.cluster == (1, 1)


def _needs(default: GemmConfig, demands: Demands) -> tuple[int, ...]:
    """Rank a refused default by how much it asks of the GPU.

    If even the most modest one is refused, the cause lies in the caller's demands and not in a
    tile of ours. So its error is the one to report.
    """
    if default.tile is None or default.cluster is None:
        return ()
    (m, n, k), ctas = default.tile, math.prod(default.cluster)
    other_mma = backend_for(demands.arch).HAS_2SM_MMA and bool(demands.fixed.use_2cta) != (ctas > 1)
    return other_mma, ctas * (default.split_k or 1), (m + n) * k


def _bent(default: GemmConfig, demands: Demands) -> GemmConfig:
    """Apply the caller's fields to a default, and reopen those of its own that they rule out."""
    fixed, changes = demands.fixed, dict[str, Any]()
    if demands.batch_invariant or fixed.cluster is not None:
        changes.update(split_k=None, stream_k=None)
    if fixed.cluster is not None:
        changes.update(mixed_clusters=None)
    if fixed.scheduler == "dynamic" or fixed.pingpong or (fixed.split_k or 1) > 1:
        changes.update(stream_k=None)
    if default.cluster is not None and fixed.use_2cta not in (None, default.cluster != (1, 1)):
        changes.update(cluster=None)
    if demands.signature.ragged:
        changes.update(stream_k=None)
    if demands.signature.ragged == "k" and not demands.max_sms:  # Its tiles differ in length.
        changes.update(scheduler="dynamic")
    bent = overlaid(dataclasses.replace(default, **changes), fixed)
    return bent if fixed.tile else overlaid(fitted_to_epilogue(bent, demands), fixed)


def _settled(config: GemmConfig, demands: Demands) -> GemmConfig:
    """Fill in what is still open, but for the stages. Sizes have no say in this."""
    backend, types = backend_for(demands.arch), demands.signature
    two = backend.uses_2cta(config, demands) if config.use_2cta is None else config.use_2cta
    pairs = 2 if config.mixed_clusters and backend.HAS_2SM_MMA else 1
    cluster = (2, pairs) if two else (1, 1)
    swaps = types.swaps_by_default if config.swap_ab is None else config.swap_ab
    if types.gathered == "ba"[swaps] and not backend.HAS_2SM_MMA:
        cluster = cluster[::-1]  # The MMA's B is gathered, so the two CTAs share its A instead.
    plain = GemmConfig(
        cluster=cluster,
        scheduler=backend.default_scheduler(demands),
        split_k=1,
        weight_stationary=False,
        acc_dtype=types.sum_dtype,
        use_2cta=two,
        swap_ab=types.swaps_by_default,
        fast_accum=False,
        pingpong=False,
        stream_k=False,
        max_trim=(config.trim or 0) + (config.taper or 0),
    )
    return dataclasses.replace(overlaid(plain, config), **dict.fromkeys(RUN_TIME_FIELDS))


def _spec(config: GemmConfig, demands: Demands) -> KernelSpec:
    if config.weight_stationary and demands.fixed.use_2cta:
        raise ValueError("use_2cta=True contradicts weight_stationary=True, which has no 2-SM form")
    spec = backend_for(demands.arch).spec_of(config, demands)
    _check_limits(spec, demands)
    spec.check_shape()
    spec = dataclasses.replace(spec, max_trim=spec.tile[1] - spec.widths[-1])
    if config.stages is None:
        spec = dataclasses.replace(spec, stages=spec.default_stages())
    spec.check_stages()
    return spec


def _check_limits(spec: KernelSpec, demands: Demands) -> None:
    if demands.batch_invariant and spec.stream_k:
        raise ValueError("batch_invariant=True contradicts stream_k=True, whose sums depend on M")
    if demands.max_sms is not None and spec.cluster_size > demands.max_sms:
        raise ValueError(
            f"max_sms={demands.max_sms} is less than one cluster of {spec.cluster_size} CTAs: "
            "raise it, or use a smaller cluster with use_2cta=False"
        )
