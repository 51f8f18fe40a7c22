"""The converter warps, which widen a narrow A to B's 16 bits and put it in tensor memory.

No MMA multiplies 4 or 8 bits by 16. Going through tensor memory spares shared memory a second copy
of A.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx
from bwkernels.gemm.device.decode import Decoder, Scale
from bwkernels.gemm.device.epilogue.buffers import swizzled
from bwkernels.gemm.device.load.operand import Stages
from bwkernels.gemm.device.load.weight_scales import RowScales
from bwkernels.gemm.device.memory import load_words
from bwkernels.gemm.device.plan import Plan, Shared
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Place
from bwkernels.gemm.sm100.accumulator import part_of_warp
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.gemm.spec.elements import bits

_CHUNK_BYTES = 16  # Of one load.
_STORED = 32  # The elements in one store, and the least that a tile's k can be.


class _Part(NamedTuple):
    """Where one thread's part of each stage begins."""

    row: Int32
    k: Int32


@dataclass(frozen=True)
class Converted:
    """One stage of A in tensor memory: a row in each lane, as in the accumulator."""

    spec: Constexpr[Sm100Spec]
    address: Int32

    @classmethod
    def of_stage(cls, spec: Sm100Spec, first: Int32, stage: Int32) -> "Converted":
        return cls(spec, first + stage * spec.converted_columns)

    def at(self, row: int, k: int) -> Int32:
        return self.address + (row // self.spec.mma_rows * self.spec.tile[2] + k) // 2


@jit
def converter_warps(
    plan: Plan, shared: Shared, converted: sync.Ring, tmem: Int32, warp: Int32
) -> None:
    """Convert each slot's A into a free buffer. A thread takes the row of its own lane."""
    spec, place = plan.spec, Place.here(plan.spec)
    share, quarter = divide(warp, 4) if spec.converter_warps > 4 else (Int32(0), warp)
    lanes, first_row, _ = part_of_warp(spec, quarter)
    # With 16 rows in a warp, its other lanes store a copy that the MMA ignores.
    part = _Part(first_row + (cute.arch.lane_idx() & (spec.warp_rows - 1)), share * _depth(spec))
    tiles, operands = shared.scheduler.tiles(), shared.operands.consumer()
    buffers, first_column = converted.producer(), tmem + lanes + spec.operand_column + (part.k >> 1)
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        for k_block in cutlass.range(work.k_begin, work.k_end, unroll=1):
            with operands.next() as slot, buffers.next() as buffer:
                sync.fence_acquire_shared()  # The reads come after the loads,
                sync.tcgen05_fence_after_thread_sync()  # and the stores after the buffer's MMAs.
                target = Converted.of_stage(spec, first_column, buffer.stage)
                _convert(shared, slot.stage, k_block, part, target)
                _hand_over(place, slot, buffer)
        tiles.advance()
    buffers.drain()


def _depth(spec: Sm100Spec) -> int:
    """The elements that one thread converts of a row in a stage."""
    return 4 * spec.tile[2] // spec.converter_warps


def _convert(shared: Shared, stage: Int32, k_block: Int32, part: _Part, target: Converted) -> None:
    spec, decoder = target.spec, Decoder.of(target.spec.signature, on_blackwell=True)
    depth, size = _depth(spec), bits(decoder.element)
    per_chunk = 8 * _CHUNK_BYTES // size
    for first in range(0, spec.cta_rows, spec.mma_rows):
        # All loads come first: a load cannot be moved past an earlier store to tensor memory.
        row, starts = first + part.row, range(0, depth, per_chunk)
        chunks = [_load(shared.a, stage, row, (part.k + k) * size >> 3) for k in starts]
        scales: list[Scale | None] = [None] * (depth // 8)
        if (stages := shared.weight_scales) is not None:
            address = stages.find(stage, row, k_block * spec.tile[2] + part.k)
            of_row = RowScales(stages.layout, decoder, address, depth)
            scales = [of_row.at(k) for k in range(0, depth, 8)]
        wide = [
            decoder.pair(*decoder.find(words, k), scales[(start + k) // 8])
            for start, words in zip(starts, chunks, strict=True)
            for k in range(0, per_chunk, 2)
        ]
        count = _STORED // 2
        for i in range(0, len(wide), count):
            store = f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [$0], {registers(1, count)};"
            ptx(store, target.at(first, 2 * i), *wide[i : i + count])


def _load(a: Stages, stage: Int32, row: Int32, byte: Int32) -> list[Int32]:
    layout = a.layout
    panel, within = divide(byte, layout.swizzle)
    place = panel * layout.panel_bytes + swizzled(row, within, layout.swizzle)
    return load_words("shared", a.address(stage) + place, _CHUNK_BYTES)


def _hand_over(place: Place, slot: sync.Slot, buffer: sync.Slot) -> None:
    # The stores are complete, and ordered before the signal that lets MMAs read them.
    sync.tmem_wait_store()
    sync.tcgen05_fence_before_thread_sync()
    # Every lane's reads come before the loads that overwrite A. The fence also passes on to the
    # leader that this CTA's B has landed.
    sync.sync_warp()
    sync.fence_proxy_async_release()
    sync.mbarrier_arrive(buffer.full, order="relaxed", rank=place.leader(), when=sync.elect_one())
    sync.mbarrier_arrive_mask(slot.empty, place.a_suppliers())
