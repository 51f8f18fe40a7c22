"""How the CTAs of a launch tell each other the extents of their parts of a tensor.

Each part has one word among the launch's counters. It is 0 at first, 1 once a CTA has begun to read
the part, and in the end it holds the extent. No other data depends on it, so it needs no fence.

A CTA waits only for parts that have been begun, and those are read without any waiting. It reads
the others itself. So the launch ends even if the GPU has no room for all its CTAs at once.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from bwkernels.dsl import jit, ptx, select
from bwkernels.quantizer.device.agreement import Agreement
from bwkernels.quantizer.device.job import cta, thread, wide
from bwkernels.quantizer.device.load import Extent

_BEGUN, _DONE = 1, 2  # A finite peak's bits are added to the second, and stay below the top bit.
_FLAG_BIT = 31  # It is set if the extent has a second entry, and that is 1.


@dataclass(frozen=True)
class Board:
    """The first counter counts the CTAs that have left. The parts' words follow it."""

    counters: Int64
    parts: Int32  # They are no more than a CTA has threads.
    agreement: Agreement

    def begin(self, part: Int32) -> None:
        self._raise(part, Int32(_BEGUN))

    def post(self, part: Int32, extent: Extent) -> None:
        peak, *flags = extent
        self._raise(part, peak + _DONE + sum(flag << _FLAG_BIT for flag in flags))

    @jit
    def collect(self, entries: Constexpr[int]) -> tuple[Extent, Int32]:
        """Wait for the parts that have been begun. Give their extent, and another part or -1."""
        word = Int32(_DONE)
        if thread() < self.parts:
            word = self._look(thread())
            while word == _BEGUN:
                word = self._look(thread())
        # Each CTA ranks the parts in an order of its own, so that they do not all take the same.
        missing = select(word == 0, (thread() ^ cta()) + 1, 0)
        peak = select(word == 0, 0, (word & 0x7FFFFFFF) - _DONE)
        found = [peak, Int32(Uint32(word) >> _FLAG_BIT)][:entries]
        *extent, missing = self.agreement.in_cta([*found, missing])
        return extent, select(missing == 0, -1, (missing - 1) ^ cta())

    def leave(self) -> Boolean:
        """Count this CTA out. One thread of the last CTA gets True, and must `clear` the board."""
        # The release follows this CTA's looks, and the acquire puts the zeros after everyone's.
        text, is_first = "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;", thread() == 0
        return ptx(text, self.counters, updates=[Int32(-1)], when=is_first)[0] == self.parts - 1

    @jit
    def clear(self) -> None:
        """The next launch must find zeros."""
        for first in cutlass.range(0, self.parts + 1, 4, unroll=1):
            text = "st.relaxed.gpu.global.v4.u32 [$0], {$1, $1, $1, $1};"
            ptx(text, self.counters + 4 * wide(first), 0)

    def _raise(self, part: Int32, word: Int32) -> None:
        """Two CTAs may read the same part, and the later one must not hide the other's extent."""
        text = "red.relaxed.gpu.global.max.u32 [$0], $1;"
        ptx(text, self._address(part), word, when=thread() == 0)

    def _look(self, part: Int32) -> Int32:
        return ptx("ld.relaxed.gpu.global.u32 $0, [$1];", self._address(part), returns=[Int32])[0]

    def _address(self, part: Int32) -> Int64:
        return self.counters + 4 * wide(part + 1)
