"""The mask warps, which clear a stage of whatever belongs to other groups of a ragged K.

They exist where an operand is contiguous along K. TMA then moves only whole chunks of 16 bytes, so
it cannot begin or end where a group does. Loads are therefore counted on barriers of their own,
and these warps pass each slot on to the MMAs:

    load -> [loads] -> mask -> [operands] -> MMA
"""

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx, select
from bwkernels.gemm.device.load.operand import Stages
from bwkernels.gemm.device.load.ragged import masked_k
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.spec.layout import SWIZZLE_PERIOD, TileLayout

_WORDS = 4  # In a chunk. The two warps' lanes take one each, and so span the swizzle's period.


@jit
def mask_warps(plan: Plan, shared: Shared, warp: Int32) -> None:
    """Pass each slot on once it has landed, after clearing the first and the last of a group."""
    place, thread = Place.here(plan.spec), 32 * warp + Int32(cute.arch.lane_idx())
    tiles, loads = shared.scheduler.tiles(), shared.loads.consumer()
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        for k_block in cutlass.range(work.k_begin, work.k_end, unroll=1):
            with loads.next() as slot:
                sync.fence_acquire_shared()  # What follows comes after the loads.
                _clear_slot(plan, shared, work, k_block, slot.stage, thread)
                _pass_on(place, shared.operands.slot(slot.stage))
        tiles.advance()


@jit
def _clear_slot(
    plan: Plan, shared: Shared, work: Work, k_block: Int32, stage: Int32, thread: Int32
) -> None:
    depth = plan.spec.tile[2]
    start = masked_k(work, k_block, depth, plan.spec.masked_step)
    begin, end = work.begin - start, work.end - start
    if (begin > 0) | (end < depth):
        _clear_operand(shared.a, stage, begin, end, thread)
        _clear_operand(shared.b, stage, begin, end, thread)
        sync.fence_proxy_async()  # The MMAs are about to read these zeros.


@jit
def _clear_operand(stages: Stages, stage: Int32, begin: Int32, end: Int32, thread: Int32) -> None:
    """Zero the elements of a stage whose k, counted from the stage's first, is outside a range."""
    layout = stages.layout
    for panel in cutlass.range(layout.panels, unroll=1):
        first = stages.address(stage) + panel * layout.panel_bytes
        if const_expr(layout.k_major):
            # Throughout a panel, the swizzle gives this thread the same chunk of its lines.
            chunk = (thread ^ (thread >> 3)) & (layout.swizzle // 16 - 1)
            k = panel * layout.panel_width + chunk * (128 // layout.bits)
            _clear_chunks(layout, first, thread, begin - k, end - k)
        else:
            for offset in cutlass.range(16 * thread, layout.panel_bytes, SWIZZLE_PERIOD, unroll=4):
                k = divide(offset, layout.swizzle)[0]
                text = f"st.shared.v4.b32 [$0], {registers(1, _WORDS)};"
                ptx(text, first + offset, *[0] * _WORDS, when=(k < begin) | (k >= end))


@jit
def _clear_chunks(
    layout: Constexpr[TileLayout], panel: Int32, thread: Int32, begin: Int32, end: Int32
) -> None:
    """In each of a thread's chunks of a panel, keep only the elements from `begin` to `end`."""
    if (begin > 0) | (end < 128 // layout.bits):
        masks = _masks(layout.bits, begin, end)
        for offset in cutlass.range(16 * thread, layout.panel_bytes, SWIZZLE_PERIOD, unroll=2):
            _keep(panel + offset, masks)


def _masks(bits: int, begin: Int32, end: Int32) -> list[Int32]:
    """For each word of a chunk, the bits of the elements from `begin` to `end`."""

    def from_element(element: Int32, word: int) -> Int32:
        shift = cutlass.max(cutlass.min(element, 128 // bits), 0) * bits - 32 * word
        return select(shift >= 32, 0, Int32(-1) << (cutlass.max(shift, 0) & 31))

    return [from_element(begin, word) & ~from_element(end, word) for word in range(_WORDS)]


def _keep(address: Int32, masks: list[Int32]) -> None:
    load = f"ld.shared.v4.b32 {registers(0, _WORDS)}, [${_WORDS}];"
    words = ptx(load, address, returns=[Int32] * _WORDS)
    kept = [word & mask for word, mask in zip(words, masks, strict=True)]
    ptx(f"st.shared.v4.b32 [$0], {registers(1, _WORDS)};", address, *kept)


def _pass_on(place: Place, slot: sync.Slot) -> None:
    # Every lane's accesses come before the MMAs, and before the loads that refill the slot. The
    # fence also passes on to the MMA warps that this CTA's loads have landed.
    sync.sync_warp()
    sync.fence_proxy_async_release()
    leader = place.leader() if place.spec.pair else None
    sync.mbarrier_arrive(slot.full, order="relaxed", rank=leader, when=sync.elect_one())
    sync.mbarrier_arrive_mask(slot.empty, place.own_suppliers())
