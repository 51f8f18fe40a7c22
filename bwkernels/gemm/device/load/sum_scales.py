"""The scale warp, which copies the scales of `fp8_group` and `fp8_block` into their ring.

Each lane copies single floats with `cp.async`, as in CUTLASS. So, unlike with TMA, the scales may
have any strides, and a tile may start at any row.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, ptx, select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.load.gated import up_comes_first
from bwkernels.gemm.device.stack import Parts, for_each_part
from bwkernels.gemm.device.sum_scales import ScaleRing
from bwkernels.gemm.device.work import Place, Work
from bwkernels.gemm.spec.epilogue import up_name
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import GATE_ROWS, GROUP_ROWS
from bwkernels.gemm.spec.sum_scales import SCALE_BYTES, STEP_K, Table

if TYPE_CHECKING:
    from bwkernels.gemm.device.plan import Plan, Shared


@dataclass(frozen=True)
class _Lane:
    """One lane's entries of a tile's table, which are every 32nd.

    A copy holds on to its address's registers while it waits in a queue, which is slow beside the
    MMAs. So each entry has registers of its own: if the copies wait for each other, the tensor
    cores wait for the scales.
    """

    entries: Constexpr[int]  # Of the whole table.
    addresses: Registers  # For the next step.
    step_bytes: Int64
    exist: tuple[Any, ...]  # A gathering index may pick no row.

    def copy(self, exists: Boolean, to: Int32) -> None:
        """Start to copy a step's table. A step past the end of K gets zeros, and reads nothing."""
        lane = Int32(cute.arch.lane_idx())
        for done, address, has_row in zip(count(0, 32), self.addresses.get(), self.exist):
            size = select(exists & has_row, SCALE_BYTES, 0)
            text = f"cp.async.ca.shared.global [$0+{done * SCALE_BYTES}], [$1], {SCALE_BYTES}, $2;"
            wanted = done + 32 <= self.entries or lane < self.entries - done
            ptx(text, to + lane * SCALE_BYTES, address, size, when=wanted)

    def advance(self) -> None:
        self.addresses.set(*(address + self.step_bytes for address in self.addresses.get()))


@dataclass(frozen=True)
class _Index:
    """The index by which an operand's rows are gathered."""

    address: Int64
    entry_bytes: Int64
    choices: Int32

    def pick(self, work: Work, row: Int32) -> tuple[Int32, Boolean]:
        """Give the stored row, and whether there is one. Other groups' entries are not read."""
        address, wanted = self.address + self.entry_bytes * row, work.is_in_group(row)
        (picked,) = ptx("ld.global.b32 $0, [$1];", address, updates=[Int32(-1)], when=wanted)
        exists = Uint32(picked) < Uint32(self.choices)
        return select(exists, picked, 0), exists


@dataclass(frozen=True)
class Source:
    """One operand's scales in global memory."""

    table: Constexpr[Table]
    # An address, and the bytes to the next row of scales, step, inner batch and outer batch.
    own: tuple[Int64, ...]
    up: tuple[Int64, ...]  # The same, if the up projection's scales are another tensor.
    up_first: Int32 | None
    rows: Int32  # Of the operand, or of each part of a gated weight.
    index: _Index | None

    @classmethod
    def build(cls, table: Table, name: str, along: str, arguments: Arguments) -> "Source":
        def geometry(name: str) -> tuple[Int64, ...]:
            address, strides = arguments.tensors[f"{name}.scales"]
            steps = getattr(strides, along), strides.k, strides.inner, strides.outer
            return address, *(step * SCALE_BYTES for step in steps)

        rows, index = Int32(getattr(arguments.result_sizes, along)), None
        if (given := arguments.tensors.get(f"{name}_index")) is not None:
            index = _Index(given.address, 4 * given.strides.k, Int32(arguments.sizes.source_lines))
        if table.scale.parts != "pair":
            return cls(table, geometry(name), (), None, rows, index)
        up_first = Int32(up_comes_first(arguments))
        return cls(table, geometry(name), geometry(up_name(name)), up_first, rows, index)

    def of_tile(self, work: Work, first: Int32, step: Int32) -> _Lane:
        """Find this lane's entries from `step` on, for the tile whose rows start at `first`."""
        table, lane, geometry = self.table, Int32(cute.arch.lane_idx()), self.own
        # All of a lane's entries belong to the same part of a gated weight.
        is_up = divide(table.first_row(lane), GATE_ROWS)[0] & 1
        if self.up_first is not None:
            both = zip(self.up, self.own, strict=True)
            geometry = tuple(select(is_up != self.up_first, *each, Int64) for each in both)
        address, row_bytes, step_bytes, inner, outer = geometry
        rows = [first + table.first_row(lane + done) for done in range(0, table.entries, 32)]
        stored, exist = zip(*(self._stored_row(work, row, is_up) for row in rows), strict=True)
        start = address + inner * work.inner_batch + outer * work.outer_batch + step_bytes * step
        addresses = [start + row_bytes * divide(row, table.scale.rows)[0] for row in stored]
        return _Lane(table.entries, Registers.holding(*addresses, kind=Int64), step_bytes, exist)

    def _stored_row(self, work: Work, row: Int32, is_up: Int32) -> tuple[Int32, Any]:
        """Turn a row of the MMA into one of the tensor. Those past its end take its last one."""
        if self.index is not None:
            return self.index.pick(work, row)
        parts = self.table.scale.parts
        if parts:
            row = divide(row, GROUP_ROWS)[0] * GATE_ROWS + (row & (GATE_ROWS - 1))
        row = cutlass.min(row, self.rows - 1)
        if parts == "interleaved":
            return 2 * row + is_up, True
        return row + is_up * self.rows if parts == "halves" else row, True


@dataclass(frozen=True)
class _OfStack(Source):
    parts: Parts

    def of_tile(self, work: Work, first: Int32, step: Int32) -> _Lane:
        part, row = self.parts.at(first)
        return part.of_tile(work, row, step)


@dataclass(frozen=True)
class SumScales:
    """Both operands' scales in global memory."""

    a: Source
    b: Source
    steps: Int32  # In all of K.

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments) -> "SumScales | None":
        if spec.sum_scales is None:
            return None
        sides = zip(spec.sum_scales, spec.operand_names, "mn", strict=True)
        a, b = (partial(Source.build, *side) for side in sides)
        sources = for_each_part(_OfStack, a, arguments), b(arguments)
        return cls(*sources, divide(arguments.sizes.k + STEP_K - 1, STEP_K)[0])


@jit
def scale_warp(plan: "Plan", shared: "Shared") -> None:
    """Keep the ring of scales full, running ahead of the sums and on into the next tile."""
    scales, slots, steps = plan.sum_scales, shared.sum_scales, plan.spec.stage_steps
    assert scales is not None and slots is not None
    place, tiles, cursor = Place.here(plan.spec), shared.scheduler.tiles(), slots.ring.producer()
    sync.wait_for_previous_kernel()
    while tiles.valid():
        work = plan.grid.work(tiles.current(), place)
        first = work.k_begin * steps
        a, b = scales.a.of_tile(work, work.row, first), scales.b.of_tile(work, work.column, first)
        for step in cutlass.range(first, work.k_end * steps, unroll=1):
            with cursor.next() as slot:
                _copy_step(a, b, step < scales.steps, slots.address(slot.stage), slots)
                # The operands' barrier is in the right phase: this slot's readers had passed it.
                filled = shared.operands.slot(divide(slot.stage, steps)[0])
                full = slot.full if cutlass.const_expr(slots.is_awaited) else filled.full
                ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full)
            a.advance()
            b.advance()
        tiles.advance()
    cursor.drain()  # Its copies and their arrivals are then complete.


def _copy_step(a: _Lane, b: _Lane, exists: Boolean, address: Int32, slots: ScaleRing) -> None:
    sync.fence_acquire_shared()  # The last reads of this slot come first.
    # A copy by only some lanes costs a branch unless it is the first.
    copies = (a, address), (b, address + slots.tables.a.bytes)
    for mine, to in sorted(copies, key=lambda copy: copy[0].entries):
        mine.copy(exists, to)
