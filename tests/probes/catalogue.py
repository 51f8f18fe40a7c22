"""Every probe that an architecture can run."""

from functools import cache

from tests.probes import conversions, tcgen05, tma, warps, wgmma


@cache
def probes_for(arch):
    modules = tma, warps, conversions, wgmma if arch == "sm_90a" else tcgen05
    return {probe.name: probe for module in modules for probe in module.probes()}
