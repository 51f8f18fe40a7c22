"""The shared memory in which a CTA keeps what it has loaded until the tensor's peak is known."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32
from cutlass.memory import SmemAllocator

from bwkernels.dsl import ptx
from bwkernels.gemm.device.memory import load_words
from bwkernels.gemm.device.types import registers
from bwkernels.quantizer.device.job import CHUNKS, thread
from bwkernels.quantizer.device.load import Chunk
from bwkernels.quantizer.spec import THREADS, VECTOR_BYTES, QuantizeSpec


@dataclass(frozen=True)
class Shelf:
    """A place for each turn. A thread reads only what it wrote, so none waits for another."""

    spec: Constexpr[QuantizeSpec]
    first: Int32  # The address of this thread's first vector.

    @classmethod
    def allocate(cls, smem: SmemAllocator, spec: QuantizeSpec) -> "Shelf":
        """It must be allocated last, since it reaches to the end of the launch's shared memory."""
        start = Int32(smem.allocate(VECTOR_BYTES, 128).toint())
        return cls(spec, start + thread() * VECTOR_BYTES)

    def put(self, turn: Int32, chunks: list[Chunk], when: Any) -> None:
        words = [word for chunk in chunks for word in chunk]
        for i in range(0, len(words), 4):
            text = f"st.shared.v4.b32 [$0], {registers(1, 4)};"
            ptx(text, self._address(turn, i), *words[i : i + 4], when=when)

    def take(self, turn: Int32) -> list[Chunk]:
        size = self.spec.chunk_words
        addresses = [self._address(turn, i) for i in range(0, CHUNKS * size, 4)]
        words = [word for each in addresses for word in load_words("shared", each, VECTOR_BYTES)]
        return [words[i : i + size] for i in range(0, len(words), size)]

    def _address(self, turn: Int32, word: int) -> Int32:
        """Neighbouring threads have neighbouring vectors, which avoids bank conflicts."""
        return self.first + turn * self.spec.step_bytes + 4 * word * THREADS["tensor"]
