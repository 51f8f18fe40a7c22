"""Blackwell's MMA (`tcgen05.mma`), whose accumulators are in tensor memory."""

from dataclasses import dataclass

import torch
from cutlass import Boolean, Constexpr, Float32, Int32

from bwkernels.dsl import ptx
from bwkernels.gemm.layout import Piece
from bwkernels.gemm.parts.operand import Stages
from bwkernels.gemm.parts.types import registers
from bwkernels.gemm.sm100.spec import Sm100Spec
from bwkernels.sync.tensor_memory import cta_group

LANE = 1 << 16  # A tensor-memory address is lane << 16 | column.
_SWIZZLE_CODES = {16: 0, 128: 2, 64: 4, 32: 6}
_TYPE_CODES = {torch.float16: 0, torch.bfloat16: 1}


def multiply(
    spec: Sm100Spec, accumulator: Int32, a: Stages, b: Stages, stage: Int32, accumulate: Boolean
) -> None:
    """One thread issues a stage's MMAs. A pair's read the same addresses in both of its CTAs."""
    text = f"tcgen05.mma.{cta_group(spec.pair)}.kind::f16 [$0], $1, $2, $3, $4;"
    a_tile = a.descriptor(stage, _mode(spec.a.swizzle))
    b_tile = b.descriptor(stage, _mode(spec.b.swizzle))
    for k in range(0, spec.tile[2], spec.mma_k):
        for mma in range(spec.mmas):
            ptx(
                text,
                accumulator + mma * spec.warp_columns,
                a_tile.at(mma * spec.mma_rows, k),
                b_tile.at(0, k),
                _instruction_descriptor(spec),
                accumulate if k == 0 else True,
            )


def _mode(swizzle: int) -> int:
    return _SWIZZLE_CODES[swizzle] << 61 | 1 << 46  # Bit 46 is the descriptor's version.


def _instruction_descriptor(spec: Sm100Spec) -> int:
    types = spec.signature
    fields = {  # By their first bit.
        4: 1,  # Accumulate in float32.
        7: _TYPE_CODES[types.a_dtype],
        10: _TYPE_CODES[types.b_dtype],
        15: not types.a_k_major,
        16: not types.b_k_major,
        17: spec.tile[1] // 8,
        24: spec.mma_rows * spec.group // 16,
    }
    return sum(value << bit for bit, value in fields.items())


@dataclass(frozen=True)
class Accumulator:
    """A warp's lanes and columns of one accumulator."""

    spec: Constexpr[Sm100Spec]
    address: Int32

    def read(self, piece: Piece) -> list[Float32]:
        # The 16x256b shape gives each lane the elements that it would hold of a Hopper MMA.
        return ptx(
            f"tcgen05.ld.sync.aligned.16x256b.x{piece.width // 8}.b32"
            f" {registers(0, piece.registers)}, [${piece.registers}];",
            self.address + piece.row * LANE + piece.column,
            returns=[Float32] * piece.registers,
        )
