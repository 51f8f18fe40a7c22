"""Zeroes the part of a grouped result that lies past the last offset.

Tiles there have no sums, and the operand's rows there may hold anything, so nothing is read.
"""

import cutlass
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, cute

from bwkernels.dsl import divide, jit, ptx
from bwkernels.gemm.device.epilogue.buffers import memory_order
from bwkernels.gemm.device.epilogue.store import Result
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec


@jit
def zero_tail(
    spec: Constexpr[KernelSpec], result: Result, work: Work, row: Int32, column: Int32
) -> None:
    """Zero the part of one warp, from (row, column) of the result on, that lies in the tail."""
    height, width = spec.piece_height, spec.halved_place(0, spec.warp_columns)[1]
    if spec.along_ragged(row, column) < work.end:
        for first in cutlass.range(0, height * width, 32, unroll=1):
            element = first + Int32(cute.arch.lane_idx())
            line, along = divide(element, memory_order(spec, height, width)[0])
            down, right = memory_order(spec, along, line)
            for slab in spec.result_slab_rows:
                at = row + slab + down, column + right
                inside = (element < height * width) & (at[0] < result.m) & (at[1] < result.n)
                inside &= work.is_in_group(spec.along_ragged(*at))
                _zero(result.tensor.address(work, *at), spec.signature.out_dtype.itemsize, inside)


def _zero(address: Int64, size: int, when: Boolean) -> None:
    zero = Int32(0) if size == 4 else Int16(0)
    ptx(f"st.global.b{8 * size} [$0], $1;", address, zero, when=when)
