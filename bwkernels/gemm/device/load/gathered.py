"""An operand whose lines are picked by an index, as a mixture of experts picks its tokens.

Position i of the ragged dimension is line `index[i]` of the tensor. Loading a stage takes an
instruction for every few lines, which is too many for the load warp. So further warps, the gather
warps, each take a share of the lines, and fill the same slots beside it. Blackwell's TMA gathers
four lines at a time. Hopper's cannot, so there the lanes copy 16 bytes each with `cp.async`.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32, Int64, Uint32, Uint64, cute

from bwkernels import sync
from bwkernels.dsl import TensorMap, divide, jit, ptx
from bwkernels.gemm.device.arguments import Arguments, Tensor
from bwkernels.gemm.device.epilogue.buffers import swizzled
from bwkernels.gemm.device.load.operand import Destination, Side, operand_map
from bwkernels.gemm.device.load.ragged import k_window
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import GATHERED_LINES, TMA_CHUNK, TileLayout

_NO_LINE = -1  # It is outside the tensor, and so is loaded as zeros.

# What a lane knows of a stage's lines, and the element at which the stage starts within them. For
# TMA that is their numbers. Otherwise it is a bit for each line that exists, and their addresses.
Lines = tuple[list[Any], Int32]


@dataclass(frozen=True)
class GatheredOperand:
    """Takes the place of an `Operand`, but leaves the load warp nothing to load."""

    layout: Constexpr[TileLayout]
    warps: Constexpr[int]
    prefers_whole_lines: Constexpr[bool]  # Whether a copy should take 128 bytes of each line.
    map: TensorMap | None  # Only where TMA gathers.
    address: Int64
    line_bytes: Uint32  # From one line of the tensor to the next.
    length: Int32  # Of a line. The host has made sure that a last chunk is whole, or padded.
    lines: Int32  # In the tensor.
    index: Int64
    index_bytes: Int64  # From one entry to the next.
    # The bytes of a line in one stage. Were it a constant, the assembler would fold it into each
    # copy, and move every address through the same two registers.
    stage_step: Int64

    @classmethod
    def build(
        cls, spec: KernelSpec, layout: TileLayout, arguments: Arguments, tensor: Tensor, side: Side
    ) -> "GatheredOperand":
        sizes, index, tensor_map = arguments.sizes, arguments.tensors[spec.index_name], None
        length, stride = (
            (sizes.k, side.row_stride) if layout.k_major else (side.rows, tensor.strides.k)
        )
        if spec.gathers_by_tma:
            extents, box = (length, sizes.source_lines), (layout.panel_width, 8)
            tensor_map = operand_map(layout, tensor.address, extents, (stride,), box)
            tensor_map = tensor_map.with_lines(Int32(1))
        source = tensor.address, Uint32(stride * (layout.bits // 8)), Int32(length)
        indices = Int32(sizes.source_lines), index.address, 4 * index.strides.k
        # Along a ragged K that was timed to help ping-pong, but to cost other tiles up to 4%.
        form = layout, spec.gather_warps, spec.pingpong and layout.ragged == "depth"
        return cls(*form, tensor_map, *source, *indices, Int64(layout.row_bytes))

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        return () if self.map is None else (self.map,)

    @property
    def tile_rows(self) -> int:
        return self.layout.rows

    @property
    def share(self) -> int:
        """The lines of a stage that one gather warp loads."""
        return self.layout.lines // self.warps

    def bytes(self, row: Int32, ctas: int, filled: bool) -> int:
        """What TMA counts for one stage in `ctas` CTAs. The lanes' copies are not counted."""
        return 0 if self.map is None else ctas * self.layout.rows * self.layout.row_bytes

    def load(
        self, work: Work, row: Int32, k_block: Int32, to: Destination, barrier: Int32, filled: bool
    ) -> None:
        """Do nothing in the load warp, since the gather warps load this operand."""

    def fetch(self, work: Work, row: Int32, k_block: Int32, warp: Int32) -> list[Int32]:
        """Start to load the index for a warp's share of a stage. A lane takes one line in 32."""
        first, start = work.begin, row
        if self.layout.ragged == "depth":
            first, zeros = k_window(work, k_block, self.layout.depth)
            start = first + zeros
        lane, held = Int32(cute.arch.lane_idx()), []
        for line in range(0, self.share, 32):
            at = start + warp * self.share + line + lane
            wanted = (first <= at) & (at < work.end) & (line + lane < self.share)
            address = self.index + self.index_bytes * at
            held += ptx("ld.global.b32 $0, [$1];", address, updates=[Int32(_NO_LINE)], when=wanted)
        return held

    def lines_of(self, held: list[Int32], start: Int32) -> Lines:
        """Give each lane what it needs of the fetched entries, to load from element `start` on."""
        if self.map is not None:
            return [_of_lane(held[line // 32], line % 32) for line in range(self.share)], start
        (own, byte), addresses, exist = self._place(), [], Int32(0)
        source = self.address + Int64(start) * (self.layout.bits // 8) + byte
        for number, first in enumerate(self._firsts):
            line = Uint32(_of_lane(held[first // 32], first % 32 + own))
            addresses.append(source + Int64(Uint64(line) * Uint64(self.line_bytes)))
            exist |= Int32(line < Uint32(self.lines)) << number
        if self.layout.k_major:  # Else the compiler would keep the lines' numbers in its place.
            (exist,) = ptx("mov.b32 $0, $1;", exist, returns=[Int32])
        return [exist, *addresses], start

    def advanced(self, lines: Lines) -> Lines:
        """The same lines in the next K block, if K runs along them."""
        values, start = lines
        if self.map is None:
            values = [values[0], *(address + self.stage_step for address in values[1:])]
        return values, start + self.layout.depth

    @jit
    def gather_by_tma(self, lines: Lines, warp: Int32, to: Destination, barrier: Int32) -> None:
        """Load a warp's share of a stage. The load warp has announced the bytes, or soon will."""
        if sync.elect_one():
            self._issue(*lines, to.stage + warp * self.share * self.layout.swizzle, to, barrier)

    def _issue(
        self, lines: list[Int32], start: Int32, target: Int32, to: Destination, barrier: Int32
    ) -> None:
        assert self.map is not None
        layout, address = self.layout, self.map.address()
        text = "cp.async.bulk.tensor.2d.shared::cluster.global.tile::gather4"
        text += ".mbarrier::complete_tx::bytes" + ".cta_group::2" * to.pair
        text += f" [$0], [$2, {registers(3, 1 + GATHERED_LINES)}], [$1];"
        for first in range(0, self.share, GATHERED_LINES):
            for panel in range(layout.panels):
                into = target + panel * layout.panel_bytes + first * layout.swizzle
                along = start + panel * layout.panel_width
                ptx(text, into, barrier, address, along, *lines[first : first + GATHERED_LINES])

    def gather_by_lanes(self, lines: Lines, warp: Int32, stage: Int32) -> None:
        """Start to copy a warp's share of a stage."""
        layout, size = self.layout, self.layout.bits // 8
        ((exist, *addresses), start), (own, own_byte) = lines, self._place()
        line, left = warp * self.share + own, self.length - start - divide(own_byte, size)[0]
        for number, (first, address) in enumerate(zip(self._firsts, addresses, strict=True)):
            wanted = first + self._firsts.step <= self.share or first + own < self.share
            for byte in range(0, layout.panels * layout.swizzle, TMA_CHUNK * self._line_lanes):
                panel, within = divmod(byte, layout.swizzle)
                target = swizzled(line + first % 8, own_byte + within, layout.swizzle)
                # The swizzle repeats after eight lines, so the rest is a constant offset.
                offset = panel * layout.panel_bytes + (first & -8) * layout.swizzle
                is_absent = (exist & 1 << number == 0) | (left <= byte // size)
                # If the last operand is true, the copy reads nothing and writes zeros.
                text = f"cp.async.cg.shared.global [$0+{offset}], [$1+{byte}], 16, $2;"
                ptx(text, stage + target, address, is_absent, when=wanted)

    @property
    def _line_lanes(self) -> int:
        """The lanes that share a line. The fewer they are, the fewer addresses each needs.

        A copy holds on to its address's registers while it waits in a queue, which beside the MMAs
        takes about 100 cycles. So each address has registers of its own, and a lane has few.
        """
        most = 8 if self.prefers_whole_lines and self.share <= 32 else 4
        return min(most if self.share <= 64 else 2, self.layout.swizzle // TMA_CHUNK)

    @property
    def _firsts(self) -> range:
        """The first of the lines that the warp copies with each address of its lanes."""
        return range(0, self.share, 32 // self._line_lanes)

    def _place(self) -> tuple[Int32, Int32]:
        """This lane's line among those, and its first byte in it.

        Eight lanes in a row take lines that the swizzle puts in different banks.
        """
        own, chunk = divide(cute.arch.lane_idx(), self._line_lanes)
        rest, apart = divide(own & 7, 8 // self._line_lanes)
        return (own & -8) + apart * self._line_lanes + rest, chunk * TMA_CHUNK


def _of_lane(value: Int32, lane: Any) -> Int32:
    return Int32(cute.arch.shuffle_sync(value, lane))
