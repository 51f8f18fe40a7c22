"""Streams a matrix input of the epilogue, such as `c`, through shared memory by TMA.

Each warp loads its own pieces into a few buffers of its own, so no warp waits for another. While
the tile's MMAs still run, it fills every buffer. After that it refills a buffer as soon as its
piece is in registers, so that even a single buffer keeps a load under way while the warp computes
and stores. Prefetching the later pieces into L2 was timed to lose.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import Registers, jit, ptx, select
from bwkernels.gemm.device.epilogue import buffers
from bwkernels.gemm.device.epilogue.maps import PieceMaps
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import SWIZZLE_PERIOD, Piece


class Where(NamedTuple):
    """A piece and its place in the result."""

    piece: Piece
    work: Work
    row: Int32
    column: Int32
    end: Int32  # The first column that is not this piece's to touch.


@dataclass(frozen=True)
class InputBuffers:
    """The shared memory of all streamed inputs: for each input and warp, a few buffers."""

    spec: Constexpr[KernelSpec]
    base: Int32
    full: cute.Pointer  # A barrier for each piece of a tile, which counts its bytes as they land.

    @staticmethod
    def reserve(smem: SmemAllocator, spec: KernelSpec) -> Int32 | None:
        """Allocate the buffers. They need the widest alignment, so do this before all else."""
        size = spec.input_bytes(spec.input_buffers)
        return Int32(smem.allocate(size, SWIZZLE_PERIOD).toint()) if size else None

    @classmethod
    def allocate(cls, smem: SmemAllocator, spec: KernelSpec, base: Int32) -> "InputBuffers":
        return cls(spec, base, smem.allocate_array(Int64, spec.input_barriers, byte_alignment=8))

    def stream(self, input: Input, maps: PieceMaps, warp: Int32) -> "Stream":
        """Set up one warp's stream. Nobody else uses its barriers, so it initialises them too."""
        spec, count = self.spec, self.spec.input_buffers
        before = spec.streamed_inputs[: spec.streamed_inputs.index(input)]
        base = self.base + sum(spec.input_region_bytes(each, count) for each in before)
        base += warp * count * spec.piece_bytes(input.dtype)
        full = self.full + (len(before) * spec.epilogue_warps + warp) * len(spec.result_pieces)
        _init_barriers(full, len(spec.result_pieces))
        return Stream(input.dtype, maps, base, full, Registers.holding(1))


@dataclass(frozen=True)
class Stream:
    """One warp's reader of one input. The warp must take every piece of a fetched tile, in order.

    Piece i of each tile goes through buffer i % count. No barrier says that a buffer is empty,
    because the warp that reads it is the one that refills it.
    """

    dtype: Constexpr[torch.dtype]
    maps: PieceMaps
    base: Int32
    full: cute.Pointer
    parity: Registers  # Of the barriers' phase, which is the same for all: one for each tile.

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> list[Any]:
        self.parity.set(self.parity.get()[0] ^ 1)
        self._expect_tile()
        _fill((self,), range(spec.input_buffers), work, row, column)
        return []

    def take(self, piece: Piece) -> list[Any]:
        """Wait for a piece, and read its words. They stay packed, which spares registers."""
        spec = self.maps.spec
        number = spec.result_pieces.index(piece)
        sync.mbarrier_wait(self.full + number, self.parity.get()[0], name="inputs", index=number)
        return buffers.get(spec, self._buffer(number), piece.width, self.dtype.itemsize)

    def values(self, taken: list[Any], where: Where) -> list[Float32]:
        if self.dtype == torch.float32:
            return taken
        return [value for word in taken for value in _unpack(self.dtype, word)]

    def load(self, number: int, work: Work, row: Int32, column: Int32) -> None:
        """One thread loads a piece of the warp's part of a tile, which starts at this place."""
        spec, rank = self.maps.spec, self.maps.rank
        piece = spec.result_pieces[number]
        ptx(
            f"cp.async.bulk.tensor.{rank}d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
            f" [$0], [$2, {registers(3, rank)}], [$1];",
            self._buffer(number),
            self.full + number,
            *self.maps.box(piece, work, row + piece.row, column + piece.column),
        )

    def _expect_tile(self) -> None:
        """Each lane announces one piece. TMA counts a whole box, even beyond the tensor."""
        lane = Int32(cute.arch.lane_idx())
        sizes = [x.height * x.width * self.dtype.itemsize for x in self.maps.spec.result_pieces]
        size, has_piece = Int32(sizes[0]), lane < len(sizes)
        for number, own in enumerate(sizes):
            size = size if own == sizes[0] else select(lane == number, own, size)
        sync.mbarrier_arrive(self.full + lane, order="relaxed", expect_tx=size, when=has_piece)

    def _buffer(self, number: int) -> Int32:
        spec = self.maps.spec
        return self.base + number % spec.input_buffers * spec.piece_bytes(self.dtype)


def take_pieces(streams: dict[str, Stream], where: Where) -> dict[str, list[Any]]:
    """Give each stream's words for a piece, and load later pieces into the buffers they leave."""
    if not streams:
        return {}
    piece, spec = where.piece, next(iter(streams.values())).maps.spec
    taken = {name: stream.take(piece) for name, stream in streams.items()}
    if (later := spec.result_pieces.index(piece) + spec.input_buffers) < len(spec.result_pieces):
        corner = where.row - piece.row, where.column - piece.column
        _fill(tuple(streams.values()), range(later, later + 1), where.work, *corner)
    return taken


@jit
def _fill(
    streams: tuple[Stream, ...], numbers: Constexpr[range], work: Work, row: Int32, column: Int32
) -> None:
    finish_reads()
    if sync.elect_one():
        _load_each(streams, numbers, work, row, column)


def _load_each(streams: tuple[Stream, ...], numbers: range, *place: Any) -> None:
    for number, stream in product(numbers, streams):
        stream.load(number, *place)


@jit
def _init_barriers(barriers: cute.Pointer, count: Constexpr[int]) -> None:
    """The fence before a tile's first load also shows TMA that they are initialised."""
    lane = Int32(cute.arch.lane_idx())
    if lane < count:
        sync.mbarrier_init(barriers + lane, 1)


def finish_reads() -> None:
    """Order every lane's reads of the buffers before the loads that overwrite them."""
    sync.fence_proxy_async()
    sync.sync_warp()


def _unpack(dtype: torch.dtype, word: Int32) -> list[Float32]:
    """Widen two 16-bit values. A bfloat16 is the upper half of a float32."""
    if dtype == torch.bfloat16:
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    else:
        text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return ptx(text, word, returns=[Float32] * 2, pure=True)
