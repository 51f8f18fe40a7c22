"""Copy matrices that are contiguous across their lines to lines that are contiguous and aligned.

A CTA turns one tile in shared memory. Its lanes run across the lines while it reads, and along
them while it writes, so both touch consecutive addresses. As in the padding copy, a thread gathers
each 4-byte word element by element, which lets the source start anywhere.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import ceil_div, divide, jit, kernel, ptx
from bwkernels.gemm.pad.spec import TransposeSpec
from bwkernels.schedulers.divisor import Divisor

_WARPS = 8
_LINES, _WORDS = 64, 32  # A tile. A warp writes one line of it at a time, a word from each lane.
_PITCH = _WORDS + 1  # In shared memory. It puts the same word of 32 lines in 32 different banks.


@dataclass(frozen=True)
class Side:
    """The source or the target. Its strides count bytes."""

    address: Int64
    batch_stride: Int64
    stride: Int64  # In the source, from one element of a line to the next. Else from line to line.
    length: Int32  # A line's elements in the source, and its words in the target.


class Tile(NamedTuple):
    batch: Int32
    first_line: Int32
    first_word: Int32
    lines_left: Int32  # From the first line to the end of the matrix.
    shared: Int32


def _read_tile(size: int, source: Side, tile: Tile) -> None:
    """Elements past the end of a line become zeros."""
    warp, lane = divide(cute.arch.thread_idx()[0], 32)
    element = (tile.first_word + warp) * (4 // size)
    start = source.address + source.batch_stride * tile.batch + source.stride * element
    start += Int64(tile.first_line + lane) * size
    gathered: dict[int, list[Int32]] = {}
    # All the loads first, to have them in flight together.
    for word, line in itertools.product(range(0, _WORDS, _WARPS), range(0, _LINES, 32)):
        parts = gathered[line * _PITCH + word] = []
        for step in range(word * 4 // size, (word + 1) * 4 // size):
            inside = (line < tile.lines_left - lane) & (step < source.length - element)
            load = f"ld.global.u{8 * size} $0, [$1+{line * size}];"
            parts += ptx(load, start + source.stride * step, updates=[Int32(0)], when=inside)
    own = tile.shared + 4 * (lane * _PITCH + warp)
    for offset, parts in gathered.items():
        joined = sum(part << (8 * size * i) for i, part in enumerate(parts))
        ptx(f"st.shared.b32 [$0+{4 * offset}], $1;", own, joined)


def _write_tile(target: Side, tile: Tile) -> None:
    warp, lane = divide(cute.arch.thread_idx()[0], 32)
    word, lines = tile.first_word + lane, range(0, _LINES, _WARPS)
    start = target.address + target.batch_stride * tile.batch + Int64(word) * 4
    start += target.stride * (tile.first_line + warp)
    own = tile.shared + 4 * (warp * _PITCH + lane)
    loads = (f"ld.shared.b32 $0, [$1+{4 * line * _PITCH}];" for line in lines)
    values = [ptx(load, own, returns=[Int32])[0] for load in loads]
    for line, value in zip(lines, values, strict=True):
        inside = (line < tile.lines_left - warp) & (word < target.length)
        ptx("st.global.b32 [$0], $1;", start + target.stride * line, value, when=inside)


@kernel
def bwkernels_transpose(
    size: Constexpr[int],
    source: Side,
    target: Side,
    lines: Int32,
    tiles_across: Divisor,
    tiles_along: Divisor,
) -> None:
    shared = Int32(SmemAllocator().allocate_array(Int32, _LINES * _PITCH).toint())
    rest, across = tiles_across.divmod(Int32(cute.arch.block_idx()[0]))
    batch, along = tiles_along.divmod(rest)
    tile = Tile(batch, across * _LINES, along * _WORDS, lines - across * _LINES, shared)
    sync.wait_for_previous_kernel()
    _read_tile(size, source, tile)
    sync.sync_threads()  # Each line that a warp writes has words that every other warp has read.
    _write_tile(target, tile)


@jit
def launch(
    size: Constexpr[int],
    stream: CUstream,
    may_overlap: Int32,
    source: Int64,
    target: Int64,
    batches: Int32,
    lines: Int32,
    length: Int32,
    batch_stride: Int64,
    stride: Int64,
    padded_length: Int32,
) -> None:
    words, line_bytes = divide(padded_length, 4 // size)[0], Int64(padded_length) * size
    across, along = ceil_div(lines, _LINES), ceil_div(words, _WORDS)
    bwkernels_transpose(
        size,
        Side(source, batch_stride * size, stride * size, length),
        Side(target, line_bytes * lines, line_bytes, words),
        lines,
        Divisor.of(across),
        Divisor.of(along),
    ).launch(
        grid=(batches * across * along, 1, 1),
        block=(32 * _WARPS, 1, 1),
        use_pdl=may_overlap != 0,
        stream=stream,
    )


def compile_arguments(spec: TransposeSpec) -> tuple[Any, ...]:
    numbers = Int64(0), Int64(0), Int32(0), Int32(0), Int32(0), Int64(0), Int64(0), Int32(0)
    return launch, spec.itemsize, make_fake_stream(), Int32(0), *numbers
