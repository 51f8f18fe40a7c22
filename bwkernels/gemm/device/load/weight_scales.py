"""A decoded weight's scales, from global memory to the threads that decode it.

They travel in the same slot as the weight. TMA cannot start at just any row of them, nor interleave
a gated weight's, so the load warp's lanes copy them, a record at a time. Each CTA copies its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import ptx, select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.decode import Decoder, Scale
from bwkernels.gemm.device.load.gated import up_comes_first
from bwkernels.gemm.device.memory import load_words
from bwkernels.gemm.device.stack import Parts, for_each_part
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import GATE_ROWS, TileLayout
from bwkernels.gemm.spec.weight_scales import BAND_ROWS, RecordLayout, WeightScale


def as_loaded(spec: KernelSpec, layout: TileLayout, arguments: Arguments) -> Arguments:
    """Give the arguments with K as an operand's tensor map counts it: for 4 bits, in bytes.

    The codes of int4 change places within each 32, so the last 32 are loaded whole.
    """
    if layout.depth == spec.tile[2]:
        return arguments
    return replace(arguments, sizes=arguments.sizes._replace(k=(arguments.sizes.k + 31) >> 5 << 4))


@dataclass(frozen=True)
class Records:
    """One tensor of scales in global memory. Its strides count bytes."""

    address: Int64
    row_stride: Int64  # Or that of bands, as its `Order` says.
    record_stride: Int64
    inner_stride: Int64
    outer_stride: Int64

    def of_row(self, scale: WeightScale, inner: Int32, outer: Int32, row: Int32) -> Int64:
        """The address of a row's first record."""
        batch = self.inner_stride * Int64(inner) + self.outer_stride * Int64(outer)
        step = row if scale.order == "rows" else row >> (BAND_ROWS.bit_length() - 1)
        within = (row & 31) * 16 + ((row >> 5) & 3) * 4 if scale.order == "swizzled" else 0
        return self.address + batch + self.row_stride * Int64(step) + Int64(within)


@dataclass(frozen=True)
class WeightScales:
    """The scales of the MMA's A, in global memory."""

    layout: Constexpr[RecordLayout]
    tensors: tuple[Records, ...]  # Two for a pair of weights, in the order of a stage's rows.
    rows: Int32  # Of the weight or, if it is gated, of each of its parts.
    row_bytes: Int32  # What belongs to elements. A last record may end in any bytes.

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments) -> "WeightScales | None":
        if spec.weight_scales is None:
            return None
        return for_each_part(_OfStack, partial(cls._of_weight, spec), arguments)

    @classmethod
    def _of_weight(cls, spec: KernelSpec, arguments: Arguments) -> "WeightScales":
        layout = spec.weight_scales
        assert layout is not None
        scale, words = layout.scale, []
        for name in spec.weight_scale_names:
            address, strides = arguments.tensors[name]
            down = strides.m if spec.swap_ab else strides.n
            words.append((address, down, strides.k, strides.inner, strides.outer))
        if scale.parts == "pair":
            turns = up_comes_first(arguments)
            words = [
                tuple(select(turns, y, x, Int64) for x, y in zip(*order, strict=True))
                for order in (words, words[::-1])
            ]
        groups = scale.group_of(Int32(arguments.sizes.k) - 1) + 1
        rows = Int32(arguments.result_sizes.m)
        return cls(
            layout, tuple(Records(*x) for x in words), rows, Int32(groups * scale.group_bytes)
        )

    def of_lane(self, work: Work) -> tuple[Int64, ...]:
        """Find the first record of each of this lane's rows of a tile, and then their stride.

        A row beyond the weight takes the last one's scales. Its results are never stored.
        """
        lane, scale = Int32(cute.arch.lane_idx()), self.layout.scale
        part = (lane >> (GATE_ROWS.bit_length() - 1)) & 1  # The same in all of a lane's rows.
        fields = [vars(tensor).values() for tensor in self.tensors]
        mine = [select(part == 0, x[0], x[-1], Int64) for x in zip(*fields, strict=True)]
        records, starts = Records(*mine), []
        for first in range(0, self.layout.rows, 32):
            row = work.row + first + lane
            if scale.parts:
                row = ((row >> 1) & -GATE_ROWS) + (row & (GATE_ROWS - 1))
            row = cutlass.min(row, self.rows - 1)
            if scale.parts in ("halves", "interleaved"):
                row = row + part * self.rows if scale.parts == "halves" else 2 * row + part
            starts.append(records.of_row(scale, work.inner_batch, work.outer_batch, row))
        return *starts, records.record_stride

    def load(
        self, of_lane: tuple[Int64, ...], k_block: Int32, stage: Int32, full: cute.Pointer
    ) -> None:
        """The whole warp copies one stage's records, and has `full` wait for them too."""
        size = self.layout.scale.record_bytes
        target = stage + Int32(cute.arch.lane_idx()) * size
        for to, source, real in self._copies(of_lane, k_block):
            ptx(f"cp.async.ca.shared.global [$0+{to}], [$1], {size}, $2;", target, source, real)
        # Each lane adds an arrival that its copies will make. All must be added before the
        # warp's own arrival, or that could end the phase.
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", full)
        sync.sync_warp()

    def prefetch(self, of_lane: tuple[Int64, ...], k_block: Int32) -> None:
        """The whole warp brings into L2 what `load` would fetch."""
        for _, source, _ in self._copies(of_lane, k_block):
            ptx("prefetch.global.L2 [$0];", source)

    def _copies(
        self, of_lane: tuple[Int64, ...], k_block: Int32
    ) -> Iterator[tuple[int, Int64, Int32]]:
        """For each of a lane's records in a stage: its place there, its address, and its size.

        The size leaves out what lies past the end of K, which a copy then fills with zeros. A stray
        NaN there would spoil the sums.
        """
        layout, scale, (*starts, stride) = self.layout, self.layout.scale, of_lane
        size, first = scale.record_bytes, scale.place_of(scale.group_of(k_block * layout.depth))[0]
        for number in range(layout.records):
            record = Int32(first + number)
            real = cutlass.max(cutlass.min(self.row_bytes - record * size, size), 0)
            offset = stride * Int64(select(real > 0, record, 0))
            for i, start in enumerate(starts):
                yield number * layout.plane_bytes + 32 * i * size, start + offset, real


@dataclass(frozen=True)
class _OfStack(WeightScales):
    parts: Parts

    def of_lane(self, work: Work) -> tuple[Int64, ...]:
        part, row = self.parts.at(work.row)
        return part.of_lane(replace(work, row=row))


@dataclass(frozen=True)
class RecordStages:
    """The stages of a weight's scales, in shared memory."""

    layout: Constexpr[RecordLayout]
    base: Int32

    @classmethod
    def allocate(cls, smem: SmemAllocator, spec: KernelSpec) -> "RecordStages | None":
        if (layout := spec.weight_scales) is None:
            return None
        return cls(layout, Int32(smem.allocate(spec.stages * layout.bytes, 16).toint()))

    def address(self, stage: Int32) -> Int32:
        return self.base + stage * self.layout.bytes

    def find(self, stage: Int32, row: Int32, k: Int32) -> Int32:
        """The address of a row's scale for element `k` of the whole weight, in its stage."""
        layout, scale = self.layout, self.layout.scale
        record, byte = scale.place_of(scale.group_of(k))
        plane = (record & (layout.records - 1)) * layout.plane_bytes
        return self.address(stage) + plane + row * scale.record_bytes + byte


class RowScales:
    """One row's scales for an aligned run of K, each loaded when it is first asked for.

    It lives only while one stage is traced.
    """

    def __init__(self, layout: RecordLayout, decoder: Decoder, address: Int32, depth: int) -> None:
        self._layout, self._decoder, self._address = layout, decoder, address
        scale = layout.scale
        self._size = min(scale.groups_in(depth) * scale.group_bytes, scale.record_bytes)
        self._records: dict[int, list[Scale]] = {}

    def at(self, k: int) -> Scale:
        scale = self._layout.scale
        record, byte = scale.place_of(scale.group_of(k))
        if record not in self._records:
            words = load_words(
                "shared", self._address + record * self._layout.plane_bytes, self._size
            )
            self._records[record] = self._decoder.scales(words, self._size // scale.group_bytes)
        return self._records[record][byte // scale.group_bytes]
