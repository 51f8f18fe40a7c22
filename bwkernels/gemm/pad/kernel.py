"""Copy lines that start anywhere to lines that start aligned, at the speed of memory.

A thread gathers each 4-byte word element by element. The lanes of a warp read neighbouring
elements, so L1 merges those narrow loads, and nothing outside the source is touched.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, cute, range_constexpr
from cutlass.cute.runtime import make_fake_stream

from bwkernels import sync
from bwkernels.dsl import ceil_div, divide, jit, kernel, ptx
from bwkernels.gemm.pad.spec import PadSpec
from bwkernels.schedulers.divisor import Divisor

_THREADS, _WORDS_PER_THREAD = 256, 8


@kernel
def bwkernels_pad(
    size: Constexpr[int],
    source: Int64,
    target: Int64,
    words: Int32,
    length: Int32,
    stride: Int64,
    words_per_line: Divisor,
) -> None:
    sync.wait_for_previous_kernel()
    first = cute.arch.block_idx()[0] * (_THREADS * _WORDS_PER_THREAD) + cute.arch.thread_idx()[0]
    indices = [first + i * _THREADS for i in range(_WORDS_PER_THREAD)]
    gathered = []
    # All the loads first, to have them in flight together.
    for step in range_constexpr(_WORDS_PER_THREAD):
        index = indices[step]
        line, word = words_per_line.divmod(index)
        start = word * (4 // size)
        address = source + (stride * line + start) * size
        parts = []
        for i in range_constexpr(4 // size):
            inside = (index < words) & (start + i < length)
            load = f"ld.global.u{8 * size} $0, [$1+{i * size}];"
            parts += ptx(load, address, updates=[Int32(0)], when=inside)
        gathered.append(parts)
    for step in range_constexpr(_WORDS_PER_THREAD):
        index, parts = indices[step], gathered[step]
        word = sum(part << (8 * size * i) for i, part in enumerate(parts))
        ptx("st.global.b32 [$0], $1;", target + Int64(index) * 4, word, when=index < words)


@jit
def launch(
    size: Constexpr[int],
    stream: CUstream,
    may_overlap: Int32,
    source: Int64,
    target: Int64,
    lines: Int32,
    length: Int32,
    stride: Int64,
    padded_length: Int32,
) -> None:
    words_per_line = divide(padded_length, 4 // size)[0]
    words = lines * words_per_line
    blocks = ceil_div(words, _THREADS * _WORDS_PER_THREAD)
    bwkernels_pad(size, source, target, words, length, stride, Divisor.of(words_per_line)).launch(
        grid=(blocks, 1, 1), block=(_THREADS, 1, 1), use_pdl=may_overlap != 0, stream=stream
    )


def compile_arguments(spec: PadSpec) -> tuple[Any, ...]:
    numbers = Int64(0), Int64(0), Int32(0), Int32(0), Int64(0), Int32(0)
    return launch, spec.itemsize, make_fake_stream(), Int32(0), *numbers
