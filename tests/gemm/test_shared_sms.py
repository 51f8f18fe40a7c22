"""Kernels for few rows that take half an SM, and so run two CTAs on each."""

import dataclasses

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.emulator.machine.tensor_memory import TensorMemory
from bwkernels.gemm.choose.heuristics import choose, default_configs
from bwkernels.machine_code import inspect
from bwkernels.runtime.device import flagship
from tests.gemm.test_heuristics import explain
from tests.gemm.test_kernels import check
from tests.support import BLACKWELL, HOPPER, exact_product, operands, wide

HALF = GemmConfig(tile=(64, 32, 128), cluster=(1, 1), swap_ab=True, max_trim=24, stages=4)
BOTH = [HOPPER, BLACKWELL]


def running_ctas(plan):
    spec, _, parts = choose(*plan._question)
    return parts.clusters * spec.cluster_size


@pytest.mark.parametrize("arch", BOTH)
def test_twice_as_many_ctas_run_only_if_two_fit(arch):
    sms = flagship(arch).sm_count
    assert running_ctas(explain(arch, 8, 65536, config=HALF)) == 2 * sms
    deeper = dataclasses.replace(HALF, stages=5)
    assert running_ctas(explain(arch, 8, 65536, config=deeper)) == sms


@pytest.mark.parametrize("arch", BOTH)
def test_max_sms_still_bounds_the_ctas(arch):
    sms = flagship(arch).sm_count
    for limit in (7, sms, sms + 1):
        assert running_ctas(explain(arch, 8, 65536, config=HALF, max_sms=limit)) == min(limit, sms)


def test_stream_k_launches_no_cta_that_might_have_to_wait_for_an_sm():
    config = dataclasses.replace(HALF, stream_k=True)
    assert running_ctas(explain(HOPPER, 8, 65536, config=config)) == 132


@pytest.mark.parametrize("arch", BOTH)
def test_a_plain_call_shares_sms_where_whole_ones_would_need_a_second_wave(arch):
    rows = 64 * (flagship(arch).sm_count + 8)
    assert running_ctas(explain(arch, 8, rows, 1024)) == rows // 64


def test_a_gated_product_on_hopper_takes_whole_sms():
    for activation, ctas_per_sm in ((None, 2), ("swiglu", 1)):
        plan = explain(HOPPER, 16, 6144, 1024, activation=activation)
        assert plan._spec.ctas_per_sm == ctas_per_sm


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", BOTH)
@pytest.mark.parametrize("options", [{}, wide({"activation": "swiglu"})], ids=["plain", "gated"])
def test_two_ctas_of_each_such_default_fit_in_every_respect(arch, options):
    small = [x for x in default_configs(arch) if x.stages and x.tile[1] <= 32]
    assert small
    for config in small:
        plan = explain(arch, 8, config=config, **options)
        assert plan._spec.ctas_per_sm == 2
        assert 2 * (plan.shared_bytes + 1024) <= 228 * 1024
        # An SM has four files of registers, and deals its warps to them.
        assert -(-2 * plan._spec.warps // 4) * 32 * inspect(plan.cubin).registers <= 16384
        assert arch == HOPPER or 2 * plan._spec.tmem_columns <= 512


@pytest.mark.sanitize
@pytest.mark.parametrize("gpc_order", [False, True])
def test_more_ctas_than_sms_go_through_several_tiles_each(target, gpc_order):
    config = dataclasses.replace(HALF, split_k=2, scheduler="static", gpc_order=gpc_order)
    sms = target.run.sm_count if target.emulated else flagship(target.arch).sm_count
    check(target, 13, 64 * (2 * sms + 1) - 5, 1400, config=config)
    if target.emulated:
        assert target.run.launches[-1].grid == (2 * sms, 1, 1)


@pytest.mark.needs_dsl
def test_a_second_cta_uses_the_tensor_memory_that_it_is_given(monkeypatch):
    """The emulator gives each CTA an SM of its own, where an allocation starts at column 0."""
    allocate, columns = TensorMemory.allocate, []

    def behind_a_neighbour(memory, count):
        del memory.allocations[allocate(memory, count)]
        columns.append(allocate(memory, count))
        return columns[-1]

    monkeypatch.setattr(TensorMemory, "allocate", behind_a_neighbour)
    a, b = operands(13, 200, 600)
    with bwkernels.emulate(BLACKWELL, sm_count=2, strict=True):
        y = bwkernels.gemm(a, b, config=dataclasses.replace(HALF, split_k=2))
    assert torch.equal(y, exact_product(a, b).bfloat16())
    assert columns and all(columns)
