"""Reads a narrow A from shared memory into the registers from which Hopper's MMA takes it.

For each 16 of K, a thread's fragment is four pairs. Lane t has elements 2 (t % 4) and the next of
each eight, in row t // 4 of its warp and in the row eight below that.
"""

from dataclasses import dataclass
from itertools import product

from cutlass import Constexpr, Int32, cute

from bwkernels.dsl import Registers, ptx
from bwkernels.gemm.device.decode import Decoder, Scale
from bwkernels.gemm.device.epilogue.buffers import swizzled
from bwkernels.gemm.device.load.weight_scales import RecordStages, RowScales
from bwkernels.gemm.device.memory import load_words
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.sm90.spec import Sm90Spec
from bwkernels.gemm.spec.elements import E2M1, INT4

Batch = tuple[tuple[int, int], ...]  # MMAs that start together, each as (k, slab).
Loaded = tuple[Int32, Int32 | int, Scale | None]  # The arguments of `Decoder.pair`.


def first_offset(spec: Sm90Spec, warp_row: Int32) -> Int32:
    """Find where a thread's loads begin in a stage. XOR with a multiple of 16 moves along K."""
    lane, element = Int32(cute.arch.lane_idx()), spec.signature.a_dtype
    if element == INT4:  # Each lane names one line of an ldmatrix.
        return swizzled(warp_row + (lane & 15), lane & 16, spec.a.swizzle)
    byte = Int32(0) if element == E2M1 else 2 * (lane & 3)
    return swizzled(warp_row + (lane >> 2), byte, spec.a.swizzle)


@dataclass(frozen=True)
class TileScales:
    """A thread's way through the weight's scales, for one tile."""

    spec: Constexpr[Sm90Spec]
    stages: RecordStages
    row: Int32
    k: Registers  # Where the next stage begins.

    @classmethod
    def of_warp(
        cls, spec: Sm90Spec, stages: RecordStages | None, warp_row: Int32, k_block: Int32
    ) -> "TileScales | None":
        if stages is None:
            return None
        row = warp_row + (Int32(cute.arch.lane_idx()) >> 2)
        return cls(spec, stages, row, Registers.holding(k_block * spec.tile[2]))

    def take(self, decoder: Decoder, stage: Int32) -> dict[int, RowScales]:
        """Give the next stage's scales, by the distance of their row from the thread's first."""
        layout, (k,) = self.stages.layout, self.k.get()
        self.k.set(k + layout.depth)
        first, size = self.stages.find(stage, self.row, k), layout.scale.record_bytes
        rows = [slab + down for slab in self.spec.slab_rows for down in (0, 8)]
        return {x: RowScales(layout, decoder, first + x * size, layout.depth) for x in rows}


class Fragments:
    """One thread's part of one stage. It lives only while that stage is traced."""

    def __init__(
        self, spec: Sm90Spec, address: Int32, scales: TileScales | None, stage: Int32
    ) -> None:
        self._spec, self._address = spec, address
        self._decoder = Decoder.of(spec.signature, on_blackwell=False)
        self._scales = None if scales is None else scales.take(self._decoder, stage)
        self._words: dict[tuple[int, int], list[Int32]] = {}

    def load(self, batch: Batch) -> list[Loaded]:
        """Start the loads for each register of each of a batch's fragments."""
        loaded = []
        for (k, slab), along, down in product(batch, (0, 8), (0, 8)):
            row = self._spec.slab_rows[slab] + down
            word, number = self._find(row, k + along)
            loaded.append((word, number, self._scales[row].at(k) if self._scales else None))
        return loaded

    def decode(self, loaded: list[Loaded]) -> list[Int32]:
        return [self._decoder.pair(*each) for each in loaded]

    def _find(self, row: int, k: int) -> tuple[Int32, Int32 | int]:
        """Give the word that holds this thread's pair of the eight elements from k on, and which.

        The swizzle puts the eight rows of one load in different banks.
        """
        element = self._spec.signature.a_dtype
        if element == INT4:
            # It is stored so that ldmatrix deals each lane its own pairs: here for 16 rows by 64.
            corner = row - row % 16, k // 64 * 32
            if corner not in self._words:
                text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(0, 4)}, [$4];"
                self._words[corner] = ptx(text, self._at(*corner), returns=[Int32] * 4)
            return self._words[corner][k % 64 // 32 * 2 + row % 16 // 8], k % 32 // 8
        if element == E2M1:
            # It is in order, so four lanes load the same 16 bytes, and each takes a byte a word.
            corner = row, k // 32 * 16
            if corner not in self._words:
                self._words[corner] = load_words("shared", self._at(*corner), 16)
            return self._words[corner][k % 32 // 8], Int32(cute.arch.lane_idx()) & 3
        # A thread needs two of every eight bytes of a row, which ldmatrix cannot deal.
        return load_words("shared", self._at(row, k - k % 16) + k % 16, 2)[0], 0

    def _at(self, row: int, byte: int) -> Int32:
        layout = self._spec.a
        within = byte % layout.swizzle
        return (self._address ^ within) + layout.offset(row, byte - within)
