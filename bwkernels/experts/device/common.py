"""What the small kernels share: how they start, how they deal out work, and how they move rows."""

from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int16, Int32, Int64, cute

from bwkernels import sync
from bwkernels.dsl import Registers, ceil_div, divide, ptx, select
from bwkernels.experts.spec import Strip
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.epilogue.inputs import to_float
from bwkernels.gemm.device.epilogue.softmax import instruction

_THREADS, _MAX_THREADS = 128, 1024


def follow_previous_kernel() -> None:
    """Wait for the kernel before this one, and let the next one prepare itself meanwhile.

    The next one waits for this one to end, and so for the one before too.
    """
    sync.launch_dependents()
    sync.wait_for_previous_kernel()


def spread(warps: Int32, max_sms: Int32, may_overlap: Int32) -> dict[str, Any]:
    """On the host: the launch of a kernel that has work for so many independent warps.

    If `max_sms` is not 0, there are at most that many CTAs, each as large as can be.
    """
    threads = select(max_sms == 0, _THREADS, _MAX_THREADS)
    return {
        "grid": (at_most(ceil_div(warps, threads >> 5), max_sms), 1, 1),
        "block": (threads, 1, 1),
        "max_number_threads": (_MAX_THREADS, 1, 1),
        "min_blocks_per_mp": 1,  # Left to itself, the assembler would keep fewer loads in flight.
        "use_pdl": may_overlap != 0,
    }


def at_most(ctas: Int32, max_sms: Int32) -> Int32:
    return select(max_sms == 0, ctas, cutlass.min(ctas, max_sms))


def warp_and_lane() -> tuple[Int32, Int32]:
    """The warp's number comes from a shuffle, so that the assembler knows all lanes to share it."""
    warp, lane = divide(cute.arch.thread_idx()[0], 32)
    return Int32(cute.arch.make_warp_uniform(warp)), lane


def warp_in_grid() -> tuple[Int32, Int32]:
    """This warp's number among all those of the grid, and their count."""
    in_cta = Int32(cute.arch.block_dim()[0]) >> 5
    number = cute.arch.block_idx()[0] * in_cta + warp_and_lane()[0]
    return Int32(number), Int32(cute.arch.grid_dim()[0] * in_cta)


def load_word(array: Int64, index: Int32, otherwise: Any, when: Any) -> Any:
    """An Int32 or a Float32, like `otherwise`, which is the result unless `when` holds."""
    address = array + Int64(index) * 4
    return ptx("ld.global.b32 $0, [$1];", address, updates=[otherwise], when=when)[0]


def load_element(dtype: torch.dtype, address: Int64, when: Any) -> Any:
    """Its bits, which `to_float` takes. They are zero unless `when` holds."""
    bits, kind = (16, Int16) if dtype.itemsize == 2 else (32, Float32)
    return ptx(f"ld.global.b{bits} $0, [$1];", address, updates=[kind(0)], when=when)[0]


def store_word(array: Int64, index: Any, value: Any, when: Any) -> None:
    ptx("st.global.b32 [$0], $1;", array + Int64(index) * 4, value, when=when)


class Term(NamedTuple):
    """A line of a matrix, or -1 for none, and its factor."""

    line: Int32
    factor: Float32


def add_lines(
    strip: Strip, totals: Registers, start: Int64, line_bytes: Int32, own: Term, count: int
) -> None:
    """Add the terms that the warp's first `count` lanes hold, in their order.

    `start` is this lane's part of line 0, or 0 if its part lies past the line's end.
    """
    lines = [Int32(cute.arch.shuffle_sync(own.line, lane)) for lane in range(count)]
    # All the loads first, to have them in flight together.
    parts = [
        _load_part(strip, start + Int64(x) * line_bytes, (x >= 0) & (start != 0)) for x in lines
    ]
    for lane, words in enumerate(parts):
        factor = Float32(cute.arch.shuffle_sync(own.factor, lane))
        pairs = zip(_widened(strip, words), totals.get(), strict=True)
        totals.set(*(instruction("fma.rn", value, factor, total) for value, total in pairs))


def _load_part(strip: Strip, address: Int64, when: Any) -> list[Any]:
    """Zeros unless `when` holds."""
    if strip.is_aligned:
        return memory.load_vector(address, when)
    return [load_element(strip.dtype, address, when)]


def _widened(strip: Strip, words: list[Any]) -> list[Float32]:
    return (
        memory.widened(strip.dtype, words) if strip.is_aligned else [to_float(strip.dtype, *words)]
    )


def store_part(strip: Strip, address: Int64, values: list[Float32], when: Any) -> None:
    if strip.is_aligned:
        memory.store_vector(strip.dtype, address, values, when)
    else:
        memory.store_one(strip.dtype, address, values[0], when)
