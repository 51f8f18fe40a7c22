"""Changes a default kernel's tile into the nearest one that suits a gated or quantized result."""

import dataclasses

from bwkernels.gemm.backend import backend_for
from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.spec.demands import Demands
from bwkernels.gemm.spec.elements import bits
from bwkernels.gemm.spec.layout import GROUP_ROWS, PANEL_ROWS

_LOWEST_MMA = 64
_LINE_BYTES = 128


def fitted_to_epilogue(config: GemmConfig, demands: Demands) -> GemmConfig:
    """Give the config with another tile, if a warp would not hold the sums that belong together."""
    assert config.tile is not None
    types, (m, n, k) = demands.signature, config.tile
    swaps = types.swaps_by_default if config.swap_ab is None else config.swap_ab
    if types.quantizes:
        return _with_whole_scale_groups(config, demands, swaps)
    if not types.gated:
        return config
    if types.paneled and swaps:
        return _with_two_mmas(config, demands)
    if types.paneled:
        step = 2 * PANEL_ROWS
        return dataclasses.replace(config, tile=(m, max(step, n - n % step), k), max_trim=None)
    # Two CTAs must each be able to load whole groups.
    cut = 0 if swaps or n < 2 * GROUP_ROWS else n % (2 * GROUP_ROWS)
    max_trim = config.max_trim and max(0, config.max_trim - cut)
    return dataclasses.replace(config, tile=(m, n - cut, k), max_trim=max_trim)


def _with_whole_scale_groups(config: GemmConfig, demands: Demands, swaps: bool) -> GemmConfig:
    """Make the tile as wide as a group at least. One for a few swapped rows gets the lowest MMA."""
    assert config.tile is not None
    types, (m, n, k) = demands.signature, config.tile
    m = _LOWEST_MMA if swaps and n <= _LOWEST_MMA and config.cluster == (1, 1) else m
    n = max(types.group_width, n - n % types.group_width)
    k = min(k, 8 * _LINE_BYTES // bits(types.b_dtype))  # So that there are still enough stages.
    stages = None if swaps else config.stages  # This tile is too wide for two CTAs on an SM.
    return dataclasses.replace(config, tile=(m, n, k), swap_ab=False, max_trim=None, stages=stages)


def _with_two_mmas(config: GemmConfig, demands: Demands) -> GemmConfig:
    """Give a swapped tile one MMA for the gate's rows and one for the up projection's."""
    assert config.tile is not None
    backend, (_, n, k) = backend_for(demands.arch), config.tile
    rows = 2 * backend.MMA_ROWS
    if backend.HAS_2SM_MMA:
        pair = backend.uses_2cta(config, demands) if config.use_2cta is None else config.use_2cta
        config, rows = dataclasses.replace(config, use_2cta=pair), rows * (1 + pair)
    # A taller tile has a shorter K, so that there are still enough stages.
    return dataclasses.replace(config, tile=(rows, n, min(k, _LINE_BYTES // 2)), max_trim=None)
