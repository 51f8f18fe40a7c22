"""The gather warps, which load a gathered operand beside the load warp."""

import cutlass
from cutlass import Int32, const_expr

from bwkernels import sync
from bwkernels.dsl import jit, ptx
from bwkernels.gemm.device.load.gathered import GatheredOperand, Lines
from bwkernels.gemm.device.load.operand import Destination
from bwkernels.gemm.device.load.warp import b_row, full_barrier
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.spec.layout import ceil_div

_INDEX_REGISTERS = 4


@jit
def gather_warps(plan: Plan, shared: Shared, warp: Int32) -> None:
    """Fill this warp's lines of every slot. No slot gets full without them, so none is missed."""
    place = Place.here(plan.spec)
    tiles, operands = shared.scheduler.tiles(), shared.operands.producer()
    gather_tile = _gather_along_k if const_expr(plan.spec.signature.ragged == "k") else _gather_rows
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        if plan.grid.has_sums(work):
            gather_tile(plan, shared, operands, work, warp)
        tiles.advance()
    if const_expr(not plan.spec.gathers_by_tma):
        ptx("cp.async.wait_all;")  # A thread must outlive the arrivals that its copies owe.


@jit
def _gather_rows(
    plan: Plan, shared: Shared, operands: sync.Cursor, work: Work, warp: Int32
) -> None:
    """All K blocks have the same lines."""
    operand, row = _gathered(plan, work)
    held = operand.fetch(work, row, work.k_begin, warp)
    lines = operand.lines_of(held, (work.k_begin - 1) * operand.layout.depth)
    for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
        lines = operand.advanced(lines)  # Not after the copies, which still hold the addresses.
        _gather_slot(plan, shared, operands, lines, warp)


@jit
def _gather_along_k(
    plan: Plan, shared: Shared, operands: sync.Cursor, work: Work, warp: Int32
) -> None:
    """Each block has other lines, whose index is loaded for several blocks at a time.

    A warp's loads return in order, so waiting for the index waits for all the copies before it.
    """
    operand, row = _gathered(plan, work)
    each = ceil_div(operand.share, 32)
    blocks = max(1, _INDEX_REGISTERS // each)
    for first in cutlass.range(work.k_begin, work.k_end, blocks, unroll=1):
        held = [x for i in range(blocks) for x in operand.fetch(work, row, first + i, warp)]
        for _ in cutlass.range(cutlass.min(work.k_end - first, blocks), unroll=1):
            _gather_slot(plan, shared, operands, operand.lines_of(held[:each], row), warp)
            held = held[each:] + held[:each]


def _gather_slot(
    plan: Plan, shared: Shared, operands: sync.Cursor, lines: Lines, warp: Int32
) -> None:
    spec, side = plan.spec, plan.spec.signature.gathered
    operand, stages = getattr(plan, side), getattr(shared, side)
    with operands.next() as slot:  # Only completed MMAs have read these lines: no fence is needed.
        stage = stages.address(slot.stage)
        if spec.gathers_by_tma:
            to = Destination(
                stage, stages.panel_bytes, Int32(0), Int32(0), spec.leader_awaits_loads
            )
            operand.gather_by_tma(lines, warp, to, full_barrier(Place.here(spec), slot))
        else:
            # This orders the lane's copies after its last ones into this slot. Those have long
            # landed, but the relaxed arrivals that freed the slot do not say so.
            ptx(f"cp.async.wait_group {spec.stages - 1};")
            operand.gather_by_lanes(lines, warp, stage)
            ptx("cp.async.commit_group;")
            # Each lane arrives when its copies have landed. `Shared.init` counts these arrivals.
            ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", slot.full)


def _gathered(plan: Plan, work: Work) -> tuple[GatheredOperand, Int32]:
    """Give the gathered operand, and the first of its rows in this CTA."""
    side = plan.spec.signature.gathered
    return getattr(plan, side), work.row if side == "a" else b_row(
        plan, Place.here(plan.spec), work
    )
