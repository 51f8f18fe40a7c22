"""The ring that holds the scales of `fp8_group` and `fp8_block`, and how sums are scaled by them.

Each slot has the tables of one step, which `bwkernels.gemm.spec.sum_scales` describes. The ring
belongs to one CTA: its scale warp fills it, and the warps that hold its sums read it. Where those
wait for the operands too, that one wait covers the scales.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import Registers, divide
from bwkernels.gemm.device.epilogue.activations import elementwise
from bwkernels.gemm.device.memory import load_floats
from bwkernels.gemm.spec.activations import FMA, PRODUCT
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import Piece
from bwkernels.gemm.spec.sum_scales import SCALE_BYTES, Table, Tables


@dataclass(frozen=True)
class ScaleRing:
    """The slots in shared memory, and their barriers."""

    tables: Constexpr[Tables]
    packed: Constexpr[bool]  # Whether the arithmetic takes two values at a time.
    readers: Constexpr[int]  # The warps that read each slot.
    is_awaited: Constexpr[bool]  # If not, a slot is full when the operands' of the same K is.
    base: Int32
    ring: sync.Ring

    @classmethod
    def allocate(cls, smem: SmemAllocator, spec: KernelSpec) -> "ScaleRing | None":
        if (tables := spec.sum_scales) is None:
            return None
        slots = spec.sum_scale_slots(spec.stages)
        base = Int32(smem.allocate(slots * tables.bytes, 16).toint())
        ring = sync.Ring.allocate(smem, slots, name="scales")
        readers = spec.epilogue_warps // (2 if spec.pingpong else 1)
        return cls(tables, spec.has_packed_math, readers, not spec.scales_fill_operands, base, ring)

    def init(self) -> None:
        if self.is_awaited:  # Each lane of the scale warp arrives when its own copies have landed.
            self.ring.init(producers=32, consumers=self.readers)
            return
        for stage in range(self.ring.stages):
            sync.mbarrier_init(self.ring.empty + stage, self.readers)

    def address(self, stage: Int32) -> Int32:
        return self.base + stage * self.tables.bytes

    def reader(self, row: Int32, column: Int32) -> "ScaleReader":
        """Give the side of the warp whose part of each tile starts at this place."""
        (a, b), lane = self.tables, Int32(cute.arch.lane_idx())
        offsets = _offset(a, row, lane >> 2), a.bytes + _offset(b, column, b.entry(2) * (lane & 3))
        return ScaleReader(self, self.ring.consumer(), *offsets, Registers.holding(0))


def _offset(table: Table, of_warp: Int32, of_lane: Int32) -> Int32:
    if table.span == 1:
        return (of_warp + of_lane) * SCALE_BYTES
    return divide(of_warp, table.span)[0] * (table.parts * SCALE_BYTES)


@dataclass(frozen=True)
class ScaleReader:
    """One warp's side of the ring. For each step it calls `wait`, then `read`, then `release`."""

    slots: ScaleRing
    cursor: sync.Cursor
    a_offset: Int32  # Of this lane's first entry in each table.
    b_offset: Int32
    stage: Registers  # Of the step that it has last waited for.

    def wait(self) -> None:
        if self.slots.is_awaited:
            self.cursor.wait()
            sync.fence_acquire_shared()  # The wait is relaxed.
        self.stage.set(self.cursor.current().stage)
        self.cursor.advance()

    def read(self, *pieces: Piece) -> list[Float32]:
        """Load what this lane needs for these pieces: its rows' scales, and then its columns'."""
        start, rows = self._start() + self.a_offset, self.slots.tables.needed(*pieces)[0]
        return [_load(start, entry, 1)[0] for entry in rows] + self.read_columns(*pieces)

    def read_columns(self, *pieces: Piece) -> list[Float32]:
        tables, start = self.slots.tables, self._start() + self.b_offset
        loads = tables.column_loads(*pieces)
        return [value for entry, count in loads for value in _load(start, entry, count)]

    def _start(self) -> Int32:
        return self.slots.address(self.stage.get()[0])

    def release(self) -> None:
        sync.sync_warp()  # One lane's releasing arrive then covers the loads of all.
        slot = self.slots.ring.slot(self.stage.get()[0])
        sync.mbarrier_arrive(slot.empty, when=sync.elect_one())

    def add(
        self, piece: Piece, sums: list[Float32], partial: list[Float32], scales: list[Float32]
    ) -> list[Float32]:
        """Add a piece's partial sums, times the `scales` that `read` gave.

        The two scales are multiplied first, so swapping the operands changes no bit.
        """
        tables, packed = self.slots.tables, self.slots.packed
        rows, columns = tables.needed(piece)
        wanted = [tables.entries(piece, register) for register in range(piece.registers)]
        distinct = list(dict.fromkeys(wanted))
        of_rows = [scales[rows.index(row)] for row, _ in distinct]
        of_columns = [scales[len(rows) + columns.index(column)] for _, column in distinct]
        products = elementwise(PRODUCT, of_rows, of_columns, packed=packed and tables.b.span == 1)
        factors = dict(zip(distinct, products, strict=True))
        return elementwise(FMA, partial, [factors[x] for x in wanted], sums, packed=packed)


def _load(address: Int32, entry: int, count: int) -> list[Float32]:
    return load_floats(address + entry * SCALE_BYTES, count, "shared")
