"""Hopper's warpgroup MMA, whose accumulators are registers."""

from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32

from bwkernels.dsl import Registers, ptx
from bwkernels.gemm.layout import Piece
from bwkernels.gemm.parts.operand import Stages
from bwkernels.gemm.parts.types import PTX_TYPES, registers
from bwkernels.gemm.sm90.spec import MMA_M, Sm90Spec

_SWIZZLE_BITS = {16: 0, 128: 1 << 62, 64: 2 << 62, 32: 3 << 62}


@dataclass(frozen=True)
class Accumulator:
    """A warpgroup's rows of a tile: one wgmma's registers after another's."""

    spec: Constexpr[Sm90Spec]
    registers: Registers
    a_offset: Int32  # Of the warpgroup's rows in a stage.

    @classmethod
    def of_group(cls, spec: Sm90Spec, group: Int32) -> "Accumulator":
        zeros = Registers.holding(*[0.0] * spec.accumulators, kind=Float32)
        return cls(spec, zeros, group * spec.a.offset(spec.group_rows, 0))

    def multiply(self, a: Stages, b: Stages, stage: Int32, *, accumulate: bool) -> None:
        """Start one stage's MMAs, as one group."""
        spec, count = self.spec, self.spec.tile[1] // 2
        values = self.registers.get()
        a_tile = a.descriptor(stage, _SWIZZLE_BITS[spec.a.swizzle], self.a_offset)
        b_tile = b.descriptor(stage, _SWIZZLE_BITS[spec.b.swizzle])
        ptx("wgmma.fence.sync.aligned;")  # Earlier accesses to the registers come first.
        for k in range(0, spec.tile[2], spec.mma_k):
            for slab, row in enumerate(spec.slab_rows):
                operands = a_tile.at(row, k), b_tile.at(0, k)
                mine = slice(slab * count, (slab + 1) * count)
                if accumulate or k > 0:
                    values[mine] = ptx(_wgmma(spec, True), *operands, updates=values[mine])
                else:
                    values[mine] = ptx(_wgmma(spec, False), *operands, returns=[Float32] * count)
        ptx("wgmma.commit_group.sync.aligned;")
        self.registers.set(*values)

    def wait_for_all_but_last(self) -> None:
        ptx("wgmma.wait_group.sync.aligned 1;")

    def wait(self) -> None:
        # Naming the registers keeps the compiler from moving their readers above the wait.
        self.registers.set(*ptx("wgmma.wait_group.sync.aligned 0;", updates=self.registers.get()))

    def read(self, piece: Piece) -> list[Float32]:
        first = (piece.slab * self.spec.tile[1] + piece.column) // 2
        return [self.registers.tensor[first + i] for i in range(piece.registers)]


def _wgmma(spec: Sm90Spec, accumulate: bool) -> str:
    types, count = spec.signature, spec.tile[1] // 2
    return (
        f"wgmma.mma_async.sync.aligned.m{MMA_M}n{spec.tile[1]}k{spec.mma_k}"
        f".f32.{PTX_TYPES[types.a_dtype]}.{PTX_TYPES[types.b_dtype]} "
        f"{registers(0, count)}, ${count}, ${count + 1}, {int(accumulate)}, 1, 1, "
        f"{int(not types.a_k_major)}, {int(not types.b_k_major)};"
    )
