"""Stores the result: from a warp's registers, through shared memory, to global memory.

Each warp stages and stores its own pieces, so the epilogue has no barrier between warps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, cute

from bwkernels import sync
from bwkernels.dsl import Registers, divide, jit, ptx, select, wide
from bwkernels.gemm.device.arguments import Tensor
from bwkernels.gemm.device.epilogue.buffers import memory_order, packed, put, swizzled
from bwkernels.gemm.device.epilogue.maps import PieceMaps
from bwkernels.gemm.device.epilogue.streamed import Where
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.arguments import Strides
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import Piece

_COMMIT = "cp.async.bulk.commit_group;"


@dataclass(frozen=True)
class Strided:
    """A tensor of the result's shape, with any strides."""

    base: Int64
    m_stride: Int64  # These four count bytes.
    n_stride: Int64
    inner_stride: Int64
    outer_stride: Int64

    @classmethod
    def build(cls, tensor: Tensor, itemsize: int) -> "Strided":
        m, n, _, inner, outer = tensor.strides
        return cls(tensor.address, *(stride * itemsize for stride in (m, n, inner, outer)))

    def address(self, work: Work, row: Int32, column: Int32) -> Int64:
        inner, outer = wide(work.inner_batch), wide(work.outer_batch)
        batch = self.inner_stride * inner + self.outer_stride * outer
        return self.base + batch + self.m_stride * row + self.n_stride * column


@dataclass(frozen=True)
class Result:
    """The result in global memory, as TMA sees it and as the lanes do."""

    maps: PieceMaps
    by_tma: Int32
    tensor: Strided
    m: Int32
    n: Int32

    @classmethod
    def build(cls, spec: KernelSpec, out: Tensor, sizes: Any) -> "Result":
        dtype = spec.signature.out_dtype
        # Where TMA cannot store, the maps go unused, but they must still be well formed.
        base, *strides = [
            select(sizes.tma_store != 0, value, 0, Int64) for value in (out.address, *out.strides)
        ]
        maps = PieceMaps.build(spec, Tensor(base, Strides(*strides)), dtype, sizes)
        tensor = Strided.build(out, dtype.itemsize)
        return cls(maps, Int32(sizes.tma_store), tensor, Int32(sizes.m), Int32(sizes.n))

    def prefetch_maps(self) -> None:
        for tensor_map in self.maps.maps:
            ptx("prefetch.tensormap [$0];", tensor_map.address(), when=self.by_tma != 0)


@dataclass(frozen=True)
class Staging:
    """The buffers in shared memory in which pieces wait for TMA to store them."""

    base: Int32
    buffers: Int32  # For each warp: as many as the spec says or, to make room for a stage, one.


@dataclass(frozen=True)
class Store:
    """One warp's staging buffers."""

    spec: Constexpr[KernelSpec]
    results: tuple[Result, ...]  # One for each output. They differ only in addresses and strides.
    staging: Staging
    # The next buffer's offset. It runs on across tiles: the last one's stores may still be reading.
    turn: Registers
    by_tma: Constexpr[bool | None] = None  # `result.by_tma`, in code that has branched on it.

    @classmethod
    def of_warp(
        cls, spec: KernelSpec, results: tuple[Result, ...], staging: Staging, warp: Int32
    ) -> "Store":
        if not _may_have_one_buffer(spec):  # Then the count is a constant.
            staging = Staging(staging.base, Int32(spec.staging_buffers))
        base = staging.base + warp * staging.buffers * spec.staging_buffer_bytes
        return cls(spec, results, Staging(base, staging.buffers), Registers.holding(0))

    def staging_at(self, base: Int32) -> "Store":
        """Give the same store, with this warp's buffers at another address."""
        return replace(self, staging=Staging(base, self.staging.buffers))

    @property
    def result(self) -> Result:
        return self.results[0]

    def rounded(self, values: list[Any]) -> list[Any]:
        """Round a piece's values, and pack them into the 32-bit words that are stored."""
        return packed(self.spec.signature.out_dtype, values)

    def write(self, outputs: list[list[Any]], where: Where) -> None:
        """Store a piece, given the rounded words of each output."""
        # Outputs that are staged together share one fence, which takes longer than their stores.
        count = 1 if _may_have_one_buffer(self.spec) else self.spec.staging_buffers
        for first in range(0, len(outputs), count):
            some = slice(first, first + count)
            self._write_some(self.results[some], outputs[some], where)

    def _write_some(
        self, results: Sequence[Result], outputs: list[list[Any]], where: Where
    ) -> None:
        spec, buffers = self.spec, [self._next_buffer() for _ in outputs]
        # The stores that used these buffers last must have read them; later ones may still run.
        ptx(f"cp.async.bulk.wait_group.read {spec.staging_buffers - len(buffers)};")
        if _may_have_one_buffer(spec):
            ptx("cp.async.bulk.wait_group.read 0;", when=self.staging.buffers == 1)
        sync.sync_warp()
        for buffer, words in zip(buffers, outputs, strict=True):
            put(spec, buffer, where.piece.width, spec.signature.out_dtype.itemsize, words)
        self._copy(results, buffers, where.piece, where.work, *where[2:])

    @jit
    def _copy(
        self,
        results: Sequence[Result],
        buffers: list[Int32],
        piece: Constexpr[Piece],
        work: Work,
        row: Int32,
        column: Int32,
        end: Int32,
    ) -> None:
        """Each buffer gets a group of stores, even an empty one: the wait counts one for each."""
        if self._uses_tma(piece, work, row, column):
            sync.fence_proxy_async()  # TMA is about to read what these lanes wrote.
            sync.sync_warp()
            for i in cutlass.range_constexpr(len(buffers)):
                # Outside the branch, so that later pieces can reuse the window that this works out.
                box = results[i].maps.box(piece, work, row, column)
                if sync.elect_one():
                    self._copy_by_tma(buffers[i], box)
                if cutlass.const_expr(i + 1 < len(buffers)):
                    ptx(_COMMIT)
        else:
            sync.sync_warp()
            for i in cutlass.range_constexpr(len(buffers)):
                self._copy_by_lanes(results[i], buffers[i], piece.width, work, row, column, end)
                if cutlass.const_expr(i + 1 < len(buffers)):
                    ptx(_COMMIT)
        ptx(_COMMIT)

    def _uses_tma(self, piece: Piece, work: Work, row: Int32, column: Int32) -> Boolean | bool:
        uses = self.result.by_tma != 0 if self.by_tma is None else self.by_tma
        if self.spec.signature.cuts_result:
            return uses & self.result.maps.stays_in_group(piece, work, row, column)
        return uses

    def _next_buffer(self) -> Int32:
        if self.spec.staging_buffers == 1:
            return self.staging.base
        (offset,), size = self.turn.get(), self.spec.staging_buffer_bytes
        following, end = offset + size, self.staging.buffers * size
        if self.spec.staging_buffers.bit_count() == 1:  # A mask takes fewer instructions.
            self.turn.set(following & (end - 1))
        else:
            self.turn.set(select(following == end, 0, following))
        return self.staging.base + offset

    def _copy_by_tma(self, buffer: Int32, box: list[Any]) -> None:
        maps = self.result.maps
        reduce, add = (".reduce", ".add") if self.spec.signature.accumulates else ("", "")
        text = f"cp{reduce}.async.bulk.tensor.{maps.rank}d.global.shared::cta{add}.tile.bulk_group"
        ptx(f"{text} [$1, {registers(2, maps.rank)}], [$0];", buffer, *box)

    @jit
    def _copy_by_lanes(
        self,
        result: Result,
        buffer: Int32,
        width: Constexpr[int],
        work: Work,
        row: Int32,
        column: Int32,
        end: Int32,
    ) -> None:
        """Store one element at a time, neighbouring lanes to neighbouring addresses.

        TMA writes whole aligned 16-byte chunks, so it cannot serve a result whose lines start or
        end inside one.
        """
        spec = self.spec
        size = spec.signature.out_dtype.itemsize
        length, lines = memory_order(spec, spec.piece_height, width)
        length_left, lines_left = memory_order(spec, result.m - row, end - column)
        step, line_step = memory_order(spec, result.tensor.m_stride, result.tensor.n_stride)
        first_line, first = divide(cute.arch.lane_idx(), length)
        first_line = divide(first_line, lines)[1]  # In a tiny piece, spare lanes repeat the others.
        corner = result.tensor.address(work, row, column) + step * first
        unroll = max(1, 4 // len(self.results))  # This rare path must not crowd out the usual one.
        for group in cutlass.range(0, lines, max(1, 32 // length), unroll=unroll):
            line = first_line + group
            for along in cutlass.range_constexpr(0, length, 32):
                source = buffer + swizzled(line, (first + along) * size, length * size)
                inside = (line < lines_left) & (first + along < length_left)
                if cutlass.const_expr(spec.signature.cuts_result):
                    down, right = memory_order(spec, first + along, line)
                    inside &= work.is_in_group(spec.along_ragged(row + down, column + right))
                _copy_element(spec, source, corner + step * along + line_step * line, inside)

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it. Their writes need no waiting for."""
        ptx("cp.async.bulk.wait_group.read 0;")


def _may_have_one_buffer(spec: KernelSpec) -> bool:
    """Tell whether some width of tile gives up all but one staging buffer for another stage."""
    return any(spec.allotment(x).staging_buffers < spec.staging_buffers for x in spec.widths)


def _copy_element(spec: KernelSpec, source: Int32, target: Int64, when: Boolean) -> None:
    """Copy one element from shared to global memory, or add it there."""
    size = spec.signature.out_dtype.itemsize
    kind = Int32 if size == 4 else Int16
    store = "red.global.add.f32" if spec.signature.accumulates else f"st.global.b{8 * size}"
    # The load is not predicated, because then the kernel would spill.
    (value,) = ptx(f"ld.shared.b{8 * size} $0, [$1];", source, returns=[kind])
    ptx(f"{store} [$0], $1;", target, value, when=when)
