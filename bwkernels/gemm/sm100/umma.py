"""Issues Blackwell's MMA instruction, `tcgen05.mma`, and describes its operands to it."""

from collections.abc import Iterable
from typing import Any, Protocol

from cutlass import Boolean, Int32, Int64, Uint32

from bwkernels.dsl import ptx
from bwkernels.gemm.device.load.operand import Descriptor, Stages, encode_descriptor
from bwkernels.gemm.sm100.accumulator import LANE, Accumulator, part_of_warp
from bwkernels.gemm.sm100.instructions import Instruction
from bwkernels.gemm.sm100.spec import Sm100Spec

__all__ = [
    "DESCRIPTOR_VERSION",
    "LANE",
    "Accumulator",
    "Matrix",
    "describe",
    "describe_across",
    "issue",
    "multiply",
    "part_of_warp",
]

DESCRIPTOR_VERSION = 1 << 46
_CONTINUES_AT_ADDRESS = 1 << 52  # The descriptor's "leading" field is then an address.
_SWIZZLE_CODES = {(16, 16): 0, (128, 32): 1, (128, 16): 2, (64, 16): 4, (32, 16): 6}


class Matrix(Protocol):
    def at(self, row: int, k: int) -> Any:
        """Give the MMA's operand that starts here: a descriptor, or a tensor-memory address."""


def multiply(
    spec: Sm100Spec,
    accumulator: Int32,
    a: Matrix,
    b: Descriptor,
    width: Int32 | int,
    accumulate: Boolean,
    scales: tuple[Matrix, Matrix] | None = None,
    mmas: Iterable[int] | None = None,
) -> None:
    """Issue a stage's MMAs from one thread. A pair's read the same addresses in both CTAs.

    A CTA with 256 rows has two MMAs for each step of K, and `mmas` can pick one of them.
    """
    trim = spec.tile[1] - width if spec.max_trim or spec.narrowing_step else 0
    for k in range(0, spec.tile[2], spec.mma_k):
        for mma in range(spec.mmas) if mmas is None else mmas:
            row = mma * spec.mma_rows
            issue(
                spec.instruction,
                spec.instruction.descriptor(k, trim),
                accumulator + mma * spec.warp_columns,
                (a.at(row, k), b.at(0, k)),
                accumulate if k == 0 else True,
                () if scales is None else (scales[0].at(row, k), scales[1].at(0, k)),
            )


def issue(
    instruction: Instruction,
    descriptor: Any,
    accumulator: Int32,
    operands: tuple[Int64 | Int32, Int64],
    accumulate: Boolean | bool,
    scales: tuple[Int32, ...],
) -> None:
    """Issue one MMA. An A of 32 bits is an address in tensor memory, and one of 64 a descriptor."""
    a = "$1" if isinstance(operands[0], Int64) else "[$1]"
    text = f"{instruction.opcode} [$0], {a}, $2, $3, {'[$5], [$6], ' if scales else ''}$4;"
    ptx(text, accumulator, *operands, Uint32(descriptor), accumulate, *scales)


def describe(operand: Stages, stage: Int32) -> Descriptor:
    """Describe one stage of an operand in shared memory."""
    return operand.descriptor(stage, _mode_bits(operand))


def describe_across(operand: Stages, stage: Int32, k: int, next_stage: Int32) -> Int64:
    """Describe rows that start `k` elements into `stage`, and go on in `next_stage` if it ends.

    B300's MMA with K = 96 reads 48 bytes of a row, which do not divide a stage's 128.
    """
    layout, pitch = operand.layout, operand.stage_bytes >> 4
    rest = ((operand.base & 0x3FFFF) >> 4) + next_stage * pitch
    steps = stage * pitch + (layout.offset(0, k) >> 4) + (rest << 16)
    mode_bits = _mode_bits(operand) | _CONTINUES_AT_ADDRESS
    return encode_descriptor(operand.base, steps, 0, layout.descriptor_strides()[1], mode_bits)


def _mode_bits(operand: Stages) -> int:
    code = _SWIZZLE_CODES[operand.layout.swizzle, operand.layout.swizzle_chunk]
    return code << 61 | DESCRIPTOR_VERSION
