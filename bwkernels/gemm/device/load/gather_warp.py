"""The gather warps, which load a gathered operand beside the load warp."""

import cutlass
from cutlass import Int32

from bwkernels import sync
from bwkernels.dsl import jit, ptx
from bwkernels.gemm.device.load.gathered import GatheredOperand, Lines
from bwkernels.gemm.device.load.operand import Destination
from bwkernels.gemm.device.load.warp import b_row, full_barrier
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import ceil_div
from bwkernels.schedulers import Tiles

_INDEX_REGISTERS = 2  # For one batch of blocks, which must fit the shortest ring.


def gather_warps(plan: Plan, shared: Shared, warp: Int32) -> None:
    """Fill this warp's lines of every slot. No slot gets full without them, so none is missed."""
    gather = _gather_along_k if plan.spec.signature.ragged == "k" else _gather_rows
    gather(plan, shared, shared.scheduler.tiles(), shared.operands.producer(), warp)
    if not plan.spec.gathers_by_tma:
        ptx("cp.async.wait_all;")  # A thread must outlive the arrivals that its copies owe.


@jit
def _gather_rows(
    plan: Plan, shared: Shared, tiles: Tiles, operands: sync.Cursor, warp: Int32
) -> None:
    """All K blocks of a tile have the same lines."""
    operand, place = _gathered(plan), Place.here(plan.spec)
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        if plan.grid.has_sums(work):
            held = operand.fetch(work, _first_row(plan, work), work.k_begin, warp)
            lines = operand.lines_of(held, (work.k_begin - 1) * operand.layout.depth)
            for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
                lines = operand.advanced(lines)  # Not after the copies, which hold the addresses.
                _follow_own_copies(plan.spec, 1)
                _gather_slot(plan, shared, operands, lines, warp)
        tiles.advance()


@jit
def _gather_along_k(
    plan: Plan, shared: Shared, tiles: Tiles, operands: sync.Cursor, warp: Int32
) -> None:
    """Each block has other lines. Their index is loaded one batch of blocks ahead, across tiles.

    A warp's loads return in order, so an index that was asked for after a batch's copies would
    wait for all of them. The load warp asks for the next tile a whole ring before this one's end,
    and so needs none of the slots that the last batch has yet to fill.
    """
    operand, place = _gathered(plan), Place.here(plan.spec)
    each = ceil_div(operand.share, 32)
    blocks = max(1, _INDEX_REGISTERS // each)
    work = plan.grid.work(cutlass.max(tiles.current(), 0), place)  # The first tile may be none.
    first = work.k_begin
    following = _fetch_batch(plan, work, first, blocks, warp)
    while tiles.valid():
        held, row, count = following, _first_row(plan, work), work.k_end - first
        first += blocks
        if first >= work.k_end:
            tiles.advance()
            if tiles.valid():
                work = plan.grid.work(tiles.current(), place)
                first = work.k_begin
        following = _fetch_batch(plan, work, first, blocks, warp)
        _follow_own_copies(plan.spec, blocks)
        for _ in cutlass.range(cutlass.min(count, blocks), unroll=1):
            _gather_slot(plan, shared, operands, operand.lines_of(held[:each], row), warp)
            held = held[each:] + held[:each]


def _fetch_batch(plan: Plan, work: Work, first: Int32, blocks: int, warp: Int32) -> list[Int32]:
    operand, row = _gathered(plan), _first_row(plan, work)
    return [entry for i in range(blocks) for entry in operand.fetch(work, row, first + i, warp)]


def _follow_own_copies(spec: KernelSpec, blocks: int) -> None:
    """Order a lane's copies into the next `blocks` slots after its last ones into the same slots.

    Those have long landed, but the relaxed arrivals that free a slot do not say so. A batch is
    committed only when the next begins, because the acquire fence between two tiles waits for
    every committed copy.
    """
    if not spec.gathers_by_tma:
        ptx("cp.async.commit_group;")
        ptx(f"cp.async.wait_group {spec.stages // blocks - 1};")


def _gather_slot(
    plan: Plan, shared: Shared, operands: sync.Cursor, lines: Lines, warp: Int32
) -> None:
    spec, operand = plan.spec, _gathered(plan)
    stages = getattr(shared, spec.signature.gathered)
    with operands.next() as slot:  # Only completed MMAs have read these lines: no fence is needed.
        stage = stages.address(slot.stage)
        if spec.gathers_by_tma:
            to = Destination(
                stage, stages.panel_bytes, Int32(0), Int32(0), spec.leader_awaits_loads
            )
            operand.gather_by_tma(lines, warp, to, full_barrier(Place.here(spec), slot))
        else:
            operand.gather_by_lanes(lines, warp, stage)
            # Each lane arrives when its copies have landed. `Shared.init` counts these arrivals.
            ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", slot.full)


def _gathered(plan: Plan) -> GatheredOperand:
    return getattr(plan, plan.spec.signature.gathered)


def _first_row(plan: Plan, work: Work) -> Int32:
    """The first of the gathered operand's rows in this CTA."""
    is_a = plan.spec.signature.gathered == "a"
    return work.row if is_a else b_row(plan, Place.here(plan.spec), work)
