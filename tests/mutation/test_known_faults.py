"""Faults that public GEMM and attention kernels have shipped, put into ours one at a time."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import bwkernels
from bwkernels.runtime import cache, compiler
from tests.mutation.changes import cta_scope, only_where, operand, plus, removed, to_own_cta
from tests.mutation.sites import find, instructions, rewritten
from tests.mutation.subjects import SUBJECTS, subject
from tests.support import BLACKWELL, HOPPER

pytestmark = pytest.mark.needs_dsl

PAIR, SINGLE, HOPPER_PAIR = SUBJECTS["pair"], SUBJECTS["single"], SUBJECTS["hopper pair"]
MULTICAST = SUBJECTS["hopper multicast"]
WAIT, ARRIVE = r"mbarrier\.try_wait", r"mbarrier\.arrive"


def edited(kernel, function, opcode, change):
    return rewritten(kernel.ptx, find(kernel.ptx, function, opcode), change)


def recompiled(kernel, target, replacement):
    """The kernel's PTX with a function of its source replaced, which stays out of the cache."""
    assert kernel.ptx
    with mock.patch(target, replacement), mock.patch.object(cache, "fetch", compiler.build):
        return bwkernels.explain(*kernel.problem[:2], arch=kernel.arch, config=kernel.config).ptx


def check(kernel, ptx, expected):
    assert ptx != kernel.ptx
    finding = kernel.finding(ptx, range(8))
    assert finding and re.search(expected, finding, re.DOTALL)


def test_k1_slot_released_before_it_is_read():
    """The first read's value is kept, so the output stays right."""
    loads = find(PAIR.ptx, "advance", r"ld\.shared")

    def read_again(arrive):
        address = max((i for i in loads if i.index < arrive.index), key=lambda i: i.index).operands
        return f"{arrive} ld.shared.b32 mutant_r, {address[1]};"

    check(PAIR, edited(PAIR, "advance", ARRIVE, read_again), "^race.*try_cancel")


def test_k1_reader_left_out_of_the_count():
    empty = [i for i in find(PAIR.ptx, "init", r"mbarrier\.init") if "mailbox" in i.file][1:4:2]
    check(PAIR, rewritten(PAIR.ptx, empty, plus(-1)), "^race|^deadlock|too many arrivals")


@pytest.mark.parametrize(
    ("function", "left"),
    [("_copy", ""), ("next", ""), ("advance", "fence.release.sync_restrict::shared::cta.cluster;")],
    ids=["before a TMA store", "before a response", "after reading a response"],
)
def test_k2_no_proxy_fence(function, left):
    ptx = edited(PAIR, function, r"fence\.proxy", lambda _: left)
    check(PAIR, ptx, "^race.*no fence.proxy.async")


def test_k3_peer_not_armed_for_the_response():
    leader_only = only_where("eq", "%laneid", 0)
    check(PAIR, edited(PAIR, "expect_in_every_cta", ARRIVE, leader_only), "^deadlock")


@pytest.mark.wide
def test_k4_failure_taken_for_no_work_left():
    """Such a kernel counts on the first wave to cancel all the rest, which it does not always."""
    start = "mov.u32 mutant_r, %ctaid.x; setp.ne.u32 mutant_p, mutant_r, 0; @mutant_p ret;"
    ptx = rewritten(SINGLE.ptx, instructions(SINGLE.ptx)[:1], lambda i: f"{start} {i}")
    findings = {SINGLE.finding(ptx, [seed]) for seed in range(12)}
    assert findings == {None, "wrong result"}


def test_k4_request_after_a_failure():
    (request,) = find(PAIR.ptx, "serve", "clusterlaunchcontrol")
    again = replace(request, guard="@mutant_p ")
    edit = "drain", WAIT, lambda i: f"elect.sync _|mutant_p, -1; {again} {i}"
    check(PAIR, edited(PAIR, *edit), "follows one that is known to have failed")


def test_k4_failed_response_decoded():
    def always(query):
        return f"setp.eq.u32 {query.operands[0]}, 0, 0;"

    ptx = edited(PAIR, "_decode", ".*is_canceled", always)
    check(PAIR, ptx, "follows one that is known to have failed")


def test_k4_exit_with_a_request_in_flight():
    """One request, made ahead of time into a place of its own, whose answer nobody waits for."""
    (request,) = find(SINGLE.ptx, "serve", "clusterlaunchcontrol")
    ahead = "{ .shared .align 16 .b8 spare[32]; elect.sync _|mutant_p, -1;"
    ahead += "@mutant_p mbarrier.init.shared::cta.b64 [spare+16], 1;"
    ahead += f"{replace(request, guard='@mutant_p ', operands=('[spare]', '[spare+16]'))} }}"
    ptx = edited(SINGLE, "bwkernels_sm100", r"tcgen05\.alloc", lambda i: f"{i} {ahead}")
    check(SINGLE, ptx, "still in flight.*try_cancel")


@pytest.mark.wide
def test_k5_exit_while_a_peer_still_signals():
    drain = find(MULTICAST.ptx, "load_warp", WAIT)
    last = max(wait.line for wait in drain)
    ptx = rewritten(MULTICAST.ptx, [wait for wait in drain if wait.line == last], removed)
    check(MULTICAST, ptx, "has already exited|still in flight")


def test_k5_pair_exits_without_a_cluster_sync():
    ptx = rewritten(PAIR.ptx, find(PAIR.ptx, "meet_cluster", "barrier"), removed)
    check(PAIR, ptx, "tensor memory|has already exited|still in flight")


def test_k6_allocation_before_the_peer_is_there():
    """The cluster's wait comes after the allocation, and still before any use of a barrier."""
    (wait,) = find(PAIR.ptx, "start", r"barrier\.cluster\.wait")
    ptx = edited(PAIR, "bwkernels_sm100", r"bar\.sync", lambda i: f"{wait} {i}")
    check(PAIR, rewritten(ptx, [wait], removed), "may not have started.*tcgen05.alloc")


def test_k6_only_the_leader_frees():
    edit = "bwkernels_sm100", r"tcgen05\.dealloc", only_where("eq", "%cluster_ctarank", 0)
    check(PAIR, edited(PAIR, *edit), "still allocated|the same tcgen05.dealloc")


@pytest.mark.parametrize(
    ("function", "opcode"),
    [
        ("hand_back", "tcgen05.fence::before"),
        ("next", "tcgen05.fence::after"),
        ("hand_back", "tcgen05.wait::ld"),
        ("_multiply_block", "tcgen05.fence::after"),
    ],
)
def test_k7_tensor_work_not_ordered_with_a_barrier(function, opcode):
    check(PAIR, edited(PAIR, function, opcode, removed), "^race.*tensor memory.*tcgen05")


def test_k8_remote_arrive_with_cta_scope():
    check(PAIR, edited(PAIR, "hand_back", ARRIVE, cta_scope), "^race.*has CTA scope")


@pytest.mark.wide
@pytest.mark.parametrize("kernel", [PAIR, HOPPER_PAIR], ids=[BLACKWELL, HOPPER])
def test_k9_idle_half_of_a_pair_stays_away(kernel):
    one_row = replace(kernel, shape=(1, *kernel.shape[1:]))
    function = "hand_back" if kernel is PAIR else "release"
    edit = function, ARRIVE, only_where("eq", "%cluster_ctarank", 0)
    check(one_row, edited(one_row, *edit), "^deadlock")


@pytest.mark.wide
def test_k10_swizzle_splits_a_cluster():
    """The order runs over CTAs, so those that share an operand are given unrelated tiles."""
    from bwkernels.gemm.device.work import Grid

    work = Grid.work

    def by_cta(grid, index, place):
        return work(grid, index ^ place.n, place)

    kernel = replace(MULTICAST, shape=(256, 32, 32))
    check(kernel, recompiled(kernel, f"{Grid.__module__}.Grid.work", by_cta), "wrong result")


@pytest.mark.wide
def test_k11_swizzle_ignores_a_narrow_last_band():
    from bwkernels.schedulers import Swizzle

    place = Swizzle.place

    def all_full(swizzle, index):
        return place(replace(swizzle, full_bands=swizzle.full_bands + 1), index)

    even = subject(BLACKWELL, (192, 64, 16), 2, (64, 16, 16), swizzle=2, raster="m")
    ptx = recompiled(even, "bwkernels.schedulers.Swizzle.place", all_full)
    assert even.finding(ptx) is None
    check(replace(even, shape=(192, 48, 16)), ptx, "wrong result")


@pytest.mark.parametrize(
    ("file", "function"),
    [("accumulator.py", "next"), ("mma.py", "mma_warp")],
    ids=["epilogue", "MMA"],
)
def test_k12_phase_that_never_flips(file, function):
    """Right for as long as no ring comes round again."""
    consumer = [wait for wait in find(PAIR.ptx, function, WAIT) if wait.file.endswith(file)]
    ptx = rewritten(PAIR.ptx, consumer, operand(-1, "mov.u32 mutant_r, 0;"))
    assert replace(PAIR, shape=(128, 16, 32)).finding(ptx) is None
    check(PAIR, ptx, "^race|^deadlock|missing wait")


def test_k13_batches_along_grid_y():
    from bwkernels.emulator.machine import grid

    execute = grid.execute

    def along_y(program, launch, *rest):
        execute(program, replace(launch, grid=(1, launch.grid[0], 1)), *rest)

    a, b = (torch.zeros(65536, 8, 8, dtype=torch.bfloat16) for _ in range(2))
    with (
        mock.patch.object(grid, "execute", along_y),
        bwkernels.emulate(BLACKWELL),
        pytest.raises(bwkernels.emulator.KernelFault, match=r"grid \(1, 65536, 1\)"),
    ):
        bwkernels.gemm(a, b.mT, config=SINGLE.config)


@pytest.mark.parametrize(
    ("kernel", "warp_bit", "shift"),
    [
        (PAIR, 1, 8),  # Warps 2 and 3 look for the second half of N in further columns.
        (SINGLE, 0, -16 << 16),  # Odd warps look for their rows just after the even warps' 16.
    ],
    ids=["layout B", "layout F"],
)
def test_k14_wrong_accumulator_layout(kernel, warp_bit, shift):
    address = f"mov.u32 mutant_s, %tid.x; bfe.u32 mutant_s, mutant_s, {5 + warp_bit}, 1;"
    address += f"mad.lo.s32 mutant_r, mutant_s, {shift}, {{}};"
    check(kernel, edited(kernel, "_load", r"tcgen05\.ld", operand(-1, address)), "tensor memory")


@pytest.mark.parametrize(
    "edit",
    [
        ("_load_slot", ARRIVE, operand(-1, "shr.u32 mutant_r, {}, 1;")),
        (None, r"cp\.async\.bulk.*cta_group::2", to_own_cta(2)),
        ("_init_barriers", r"mbarrier\.init", operand(-1, "min.u32 mutant_r, {}, 4;")),
    ],
    ids=["one CTA's bytes", "the peer signals itself", "one CTA's arrivals"],
)
def test_k15_counts_that_forget_the_peer(edit):
    check(PAIR, edited(PAIR, *edit), "^race|^deadlock|too many")


@pytest.mark.wide
def test_k16_buffer_index_restarts_on_each_tile():
    """Five pieces in four buffers: each tile's last store is from the next one's first buffer."""
    from bwkernels.gemm.device.epilogue.warp import Epilogue

    write_tile = Epilogue.write_tile

    def restarting(epilogue, *arguments):
        epilogue.store.turn.set(0)
        write_tile(epilogue, *arguments)

    kernel = subject(BLACKWELL, (64, 432, 16), 1, (64, 216, 16))
    ptx = recompiled(kernel, f"{Epilogue.__module__}.Epilogue.write_tile", restarting)
    check(kernel, ptx, "^race.*cp.async.bulk.tensor.*stmatrix")
