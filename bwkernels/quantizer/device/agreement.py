"""How threads come to agree on an extent, within a warp or within a CTA."""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, cute
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import divide, ptx
from bwkernels.quantizer.device.codes import from_lane
from bwkernels.quantizer.device.job import thread
from bwkernels.quantizer.device.load import Extent, merged

_WARP, _MOST_ENTRIES = 32, 3


def across_lanes(extent: Extent, lanes: Any) -> Extent:
    """Merge the extents of each aligned run of `lanes` lanes, which is a power of two."""
    for bit in (1, 2, 4, 8, 16):
        if not isinstance(lanes, int) or bit < lanes:
            extent = merged(extent, [from_lane(entry, bit & (lanes - 1)) for entry in extent])
    return extent


def in_any_lane(condition: Boolean) -> Boolean:
    return ptx("vote.sync.any.pred $0, $1, -1;", condition, returns=[Boolean])[0]


def _in_warp(value: Int32) -> Int32:
    return ptx("redux.sync.max.u32 $0, $1, -1;", value, returns=[Int32])[0]


def _write(slot: cute.Pointer, value: Int32, when: Any) -> None:
    ptx("st.shared.b32 [$0], $1;", slot, value, when=when)


def _read(slot: cute.Pointer, when: Any = True) -> Int32:
    return ptx("ld.shared.b32 $0, [$1];", slot, updates=[Int32(0)], when=when)[0]


@dataclass(frozen=True)
class Agreement:
    """The shared memory in which a CTA's threads meet. All of them must make each call."""

    of_warps: cute.Pointer  # For each entry of an extent, a slot for each warp.

    @classmethod
    def allocate(cls, smem: SmemAllocator | None = None) -> "Agreement":
        return cls((smem or SmemAllocator()).allocate_array(Int32, _MOST_ENTRIES * _WARP))

    def in_cta(self, extent: Extent) -> Extent:
        """Merge the extents of all threads. Before a second call, the CTA must meet elsewhere."""
        warp, lane = divide(thread(), _WARP)
        for i, entry in enumerate(extent):
            _write(self.of_warps + (i * _WARP + warp), _in_warp(entry), lane == 0)
        sync.sync_threads()
        is_written = lane * _WARP < Int32(cute.arch.block_dim()[0])
        slots = [self.of_warps + (i * _WARP + lane) for i in range(len(extent))]
        return [_in_warp(_read(slot, is_written)) for slot in slots]
