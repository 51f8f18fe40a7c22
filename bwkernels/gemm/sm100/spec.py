"""What a Blackwell kernel's config implies: its instruction, its warps and its tensor memory.

This is plain Python, so that kernels can be compared and checked without the DSL.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from bwkernels.gemm.sm100.instructions import (
    Form,
    Instruction,
    Shapes,
    forms_for,
    legal_shapes,
    spell,
)
from bwkernels.gemm.spec.elements import E2M1, INT4, Element, bits, name
from bwkernels.gemm.spec.kernel import KernelSpec, Signature
from bwkernels.gemm.spec.layout import (
    GATHERED_LINES,
    SCALE_TILE_COLUMNS,
    Piece,
    ScaleLayout,
    ceil_div,
    round_up,
)
from bwkernels.gemm.spec.program import Program

_PADDED_BOX = 128  # The elements of a line that TMA pads at a time.
_MAX_CONVERTED_STAGES = 4
_MAX_OVERLAP = 64  # In columns. A thread keeps twice as many values in registers.
TRIPLE_SCALE_TILES = 3  # The tiles of scales, along K, that B300's longer MMAs go round.
# A user's function may have many more values alive at once than a named activation has.
_REGISTERS_FOR_A_PROGRAM = 64
# Beyond this many instructions, it may need more registers than each of eight epilogue warps has.
LONG_PROGRAM = 40


@dataclass(frozen=True)
class Sm100Spec(KernelSpec):
    """One Blackwell kernel.

    Tensor memory has 128 lanes, and warp w reaches only lanes 32 (w % 4) to 32 (w % 4) + 31. A
    CTA's rows of one MMA lie in them as follows (in brackets, the PTX ISA's name for the layout):

    - 128 rows: row m is lane m (A for a pair, D for one CTA).
    - 64 rows, of a pair or weight-stationary: the columns' second half lies in lanes 64 to 127
      (B, E).
    - 32 rows, weight-stationary: each warp has a quarter of the columns (G).
    - 64 rows, alone: each warp's 16 rows lie in the first half of its lanes (F).

    The columns hold the accumulators, and then either the block scales or the converted A.
    """

    entry = "bwkernels.gemm.sm100.kernel"
    decoding_work: ClassVar[dict[Element, float]] = {INT4: 1.0, E2M1: 0.7}

    allows_triples: bool = False  # Whether B300's MMA with K = 96 is used where it fits.

    @property
    def mma_rows(self) -> int:
        return min(self.cta_rows, 128)

    @property
    def mmas(self) -> int:
        """A tile of 256 rows in a CTA is two MMAs that share B."""
        return self.cta_rows // self.mma_rows

    @property
    def has_two_mmas_in_a_warp(self) -> bool:
        return self.mmas == 2 and not self.halved

    @property
    def mode(self) -> str:
        return "weight_stationary" if self.weight_stationary else "pair" if self.pair else "alone"

    @property
    def mma_types(self) -> Signature:
        types = self.signature
        return dataclasses.replace(types, a_dtype=types.b_dtype) if types.converts else types

    @cached_property
    def instruction(self) -> Instruction:
        """The MMA with the longest K, of those that can make up the tile."""
        forms = self._forms()
        # The last has the shortest K and the most shapes, so it is the one to complain about.
        form = next((form for form in forms if self._fits(form)), forms[-1])
        m, n = self.mma_rows * self.group, self.tile[1]
        return Instruction(form, self.mode, self.mma_types, self.acc_dtype, m, n, self.arch)

    @cached_property
    def triple_instruction(self) -> Instruction | None:
        """B300's MMA with K = 96, for the tiles that CUTLASS runs it on. See triples.py."""
        fits = self.mmas == 1 and self.tile[1] >= 128 and self.tile[2] == 256
        is_fp4 = self.instruction.form.kind.startswith("mxf4")
        return self.instruction.with_k_of_96() if self.allows_triples and fits and is_fp4 else None

    @property
    def mma_k(self) -> int:
        return self.instruction.form.k

    @property
    def mma_widths(self) -> Sequence[int]:
        """There are none where N also decides which lanes hold a column, or where scales start."""
        if self.column_groups > 1 or self.signature.block_scale or self.signature.weight_scale:
            return ()
        instruction, converts = self.instruction, self.signature.converts
        legal = self._tiles(instruction.form).n
        return [n for n in legal if instruction.is_proven(n, a_in_tensor_memory=converts)]

    @cached_property
    def narrowing_step(self) -> int:
        """The columns that are left off hold no sums, so the epilogue must never read them."""
        types, step = self.signature, max(32, self.pieces[0].width)
        reads_all = self.streamed_inputs or self.held_pieces or self.overlap or self.split_k > 1
        if types.ragged != "n" or types.sum_scales or reads_all or self.tile[1] % step:
            return 0
        widths = range(step, self.tile[1], step)
        return step if widths and set(widths) <= set(self.mma_widths) else 0

    @property
    def steals_launches(self) -> bool:
        return self.dynamic

    @property
    def has_packed_math(self) -> bool:
        return True

    @property
    def widest_gated_piece(self) -> int:
        # Otherwise some pieces wait in registers, which leaves fewer for the one being read.
        return 128 if self.accumulators > 1 and not self.overlap else 64

    @property
    def has_two_epilogues(self) -> bool:
        """Whether there is one loop over the tiles for TMA's stores, and one for the lanes' own.

        Otherwise each tile branches, or each piece. Split-K's exchange is compiled only once.
        """
        return self.has_cheap_epilogue and self.split_k == 1

    @property
    def pads(self) -> bool:
        return self.instruction.form.pads

    @property
    def column_groups(self) -> int:
        """How many parts the columns are cut into, each lying in lanes of its own."""
        return 1 if self.mode == "alone" else 128 // self.mma_rows

    @property
    def warp_columns(self) -> int:
        return self.tile[1] // self.column_groups

    @property
    def warp_rows(self) -> int:
        return self.mma_rows * self.column_groups // 4

    @property
    def slab_rows(self) -> tuple[int, ...]:
        return tuple(range(0, self.warp_rows, 16))

    @property
    def epilogue_warps(self) -> int:
        return 4 * self.mmas

    @property
    def converter_warps(self) -> int:
        """One for each quarter of the lanes, or two that each take half of a stage's K.

        Beside narrow MMAs, decoding sets the pace, and a lone warp leaves its scheduler idle
        whenever it waits. Wide tiles need the registers for the epilogue instead.
        """
        if self.signature.weight_scale and self.tile[1] <= 64 and self.mmas == 1:
            return 8
        return 4 if self.signature.converts else 0

    @property
    def gather_warps(self) -> int:
        """Up to four, each of which has at least one instruction's lines to load."""
        side = self.signature.gathered
        return math.gcd(4, getattr(self, side).lines // GATHERED_LINES) if side else 0

    @property
    def gathers_by_tma(self) -> bool:
        return True

    @property
    def working_warps(self) -> int:
        return self.epilogue_warps + self.converter_warps + self.scale_warps + 3 + self.side_warps

    @property
    def warps(self) -> int:
        # Registers move only between whole warpgroups, so idle warps may have to fill the last.
        return round_up(self.working_warps, 4 if self.register_split else 1)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for an (epilogue, other) thread, where gather warps leave the first too few."""
        fusion = self.signature.fusion
        is_demanding = fusion is not None and fusion.activation and self.warp_columns > 128
        has_room = self.epilogue_warps == 4 and self.gather_warps and not self.converter_warps
        return (240, 128) if is_demanding and has_room else None

    @property
    def accumulator_columns(self) -> int:
        return self.mmas * self.warp_columns

    @property
    def scale_buffers(self) -> tuple[ScaleLayout, ...]:
        """The room for A's and for B's block scales in tensor memory: a stage's, as a rule."""
        if self.triple_instruction is None:
            return self.scales
        depth = max(self.tile[2], TRIPLE_SCALE_TILES * SCALE_TILE_COLUMNS * self.scales[0].block)
        return tuple(dataclasses.replace(layout, depth=depth) for layout in self.scales)

    @property
    def scale_columns(self) -> int:
        """A tile of scales takes four columns."""
        return sum(4 * layout.tiles for layout in self.scale_buffers)

    @property
    def converted_columns(self) -> int:
        """The columns of one converted stage of A, at two elements a word."""
        return self.mmas * self.tile[2] // 2 if self.signature.converts else 0

    @property
    def tmem_capacity(self) -> int:
        return 576 if self.arch == "sm_107a" else 512

    @property
    def _accumulator_room(self) -> int:
        return self.tmem_capacity - self.scale_columns - 2 * self.converted_columns

    @cached_property
    def overlap(self) -> int:
        """The columns that two accumulators share, where they all but fit side by side."""
        lacking = 2 * self.accumulator_columns - self._accumulator_room
        is_possible = self.scales and self.mmas == 1 and 0 < lacking <= _MAX_OVERLAP
        # A quantized result's pieces are so wide that the two at the ends would be all there are.
        return round_up(lacking, 16) if is_possible and not self.signature.quantizes else 0

    @property
    def overlapped_pieces(self) -> tuple[Piece, ...]:
        """The pieces at both ends of an accumulator, since either end may be the shared one."""
        first, last = self.overlap, self.warp_columns - self.overlap
        return tuple(x for x in self.pieces if x.column < first or x.column + x.width > last)

    @property
    def accumulators(self) -> int:
        """With two, the epilogue of one tile runs during the MMAs of the next."""
        return min(2, (self._accumulator_room + self.overlap) // self.accumulator_columns)

    @property
    def accumulator_pitch(self) -> int:
        """The columns from the start of the first accumulator to that of the last."""
        return (self.accumulators - 1) * self.accumulator_columns - self.overlap

    @property
    def halved(self) -> bool:
        """Whether the only accumulator changes hands in two halves, one for each MMA."""
        return self.accumulators == 1 and self.mmas == 2

    @property
    def last_mmas(self) -> tuple[int, ...]:
        """The MMAs that end each stage: those of the second half, or else all."""
        return (1,) if self.halved else tuple(range(self.mmas))

    @property
    def accumulator_slots(self) -> int:
        """The length of the accumulators' ring. Two that overlap are guarded as one."""
        return 2 if self.halved else 1 if self.overlap else self.accumulators

    @property
    def accumulator_readers(self) -> int:
        """The epilogue warps of one CTA that release each slot of that ring."""
        return 4 if self.halved else self.epilogue_warps

    @property
    def even_registers(self) -> int:
        """What each thread has. They are dealt in steps of eight, to warps in groups of four."""
        return min(255, 512 // ceil_div(self.warps, 4) // 8 * 8)

    @cached_property
    def held_pieces(self) -> tuple[Piece, ...]:
        """The last pieces, which wait in registers so that an only accumulator is freed sooner."""
        if self.accumulators > 1 or self.split_k > 1:
            return ()
        fusion = self.signature.fusion
        room = self.even_registers - (40 if fusion is None else 104)
        if fusion is not None and isinstance(fusion.activation, Program):
            room -= _REGISTERS_FOR_A_PROGRAM
        return self.pieces[-max(1, room // self.words_of(self.pieces[0])) :]

    @property
    def spills(self) -> bool:
        activation = self.signature.fusion and self.signature.fusion.activation
        is_long = isinstance(activation, Program) and activation.cost > LONG_PROGRAM
        return is_long and self.epilogue_warps > 4

    @property
    def stores(self) -> Literal["overlapped", "deferred", "exposed"]:
        # Held pieces hide most of an only accumulator's stores. Nobody has timed how much, so the
        # cost model is told the worse case.
        return "overlapped" if self.accumulators > 1 else "exposed"

    @property
    def paid_rows(self) -> int:
        # One CTA's 64-row MMA leaves half of the tensor core idle.
        return max(self.cta_rows, 128) if self.mode == "alone" else self.cta_rows

    @property
    def operand_column(self) -> int:
        """Where the block scales or the converted A start."""
        return self.accumulator_pitch + self.accumulator_columns

    @property
    def converted_stages(self) -> int:
        if not self.signature.converts:
            return 0
        room = self.tmem_capacity - self.operand_column
        return min(room // self.converted_columns, _MAX_CONVERTED_STAGES)

    @property
    def tmem_columns(self) -> int:
        """An allocation is a power of two, or all there is."""
        operands = self.scale_columns + self.converted_stages * self.converted_columns
        used = self.operand_column + operands
        return min(max(32, 1 << (used - 1).bit_length()), self.tmem_capacity)

    @property
    def bookkeeping_bytes(self) -> int:
        return super().bookkeeping_bytes + 16 * self.converted_stages

    @property
    def leader_awaits_loads(self) -> bool:
        # Converter and mask warps must see their own CTA's loads land, and then tell the leader.
        return self.pair and not self.signature.converts and not self.mask_warps

    def fits_an_instruction(self) -> bool:
        """Whether the tile is legal. Types that no instruction takes are a ValueError."""
        return self._fits(self.instruction.form)

    def check_shape(self) -> None:
        form, (m, n, k) = self.instruction.form, self.tile
        if self.pair and self.cluster[0] % 2:
            raise ValueError(
                f"cluster={self.cluster} holds no pair: 2-SM MMA needs an even number of CTAs "
                "along m, as in cluster=(2, 1), or else use_2cta=False"
            )
        if max(1, self.cta_rows // 128) * n > self.tmem_capacity:
            raise ValueError(self._too_wide())
        heights, widths = self._tiles(form)
        if m not in heights or n not in widths:
            how = "weight_stationary=True" if self.weight_stationary else f"use_2cta={self.pair}"
            raise ValueError(
                f"tile={self.tile}: for {self._operands()} with {how} on {self.arch}, "
                f"m must be {spell(heights)}, and n must be {spell(widths)}"
            )
        if k % self._k_step(form):
            raise ValueError(
                f"tile={self.tile}: for {self._operands()}, "
                f"k must be a multiple of {self._k_step(form)}"
            )
        super().check_shape()
        if self.accumulators < 1:
            raise ValueError(self._too_wide())
        if self.pingpong or self.stream_k:
            raise ValueError(f"pingpong and stream_k exist on sm_90a only, not on {self.arch}")

    def _forms(self) -> list[Form]:
        types = self.signature
        if types.converts and bits(types.a_dtype) == 16:
            raise ValueError(
                f"swap_ab must be {not self.swap_ab} for these operands: the narrow one is "
                "converted into tensor memory, from where the MMA takes only its A"
            )
        if types.converts and name(types.a_dtype) == "uint8":
            raise ValueError("uint8 is not converted to 16 bits: int8 and fp8 are")
        forms = forms_for(self.arch, self.mma_types)
        if self.acc_dtype not in forms[0].accumulators:
            raise ValueError(
                f"acc_dtype must be {spell(forms[0].accumulators)} for these operands, "
                f"got {self.acc_dtype}"
            )
        if self.mode not in forms[-1].shapes:
            raise ValueError("weight_stationary=True has no block-scaled form: leave it None")
        return [form for form in forms if self.mode in form.shapes]

    def _fits(self, form: Form) -> bool:
        (heights, widths), (m, n, k) = self._tiles(form), self.tile
        return m in heights and n in widths and k % self._k_step(form) == 0

    def _tiles(self, form: Form) -> Shapes:
        """The instruction's shapes, less those that the operands cannot be laid out for."""
        types = self.mma_types
        heights, widths = legal_shapes(form, self.mode, types)
        if types.block_scale is not None:
            # Scales come in tiles of 128 rows. NVIDIA's kernels start an MMA at such a tile, or
            # for B also halfway through one; no other start is known to work.
            heights, widths = heights[-1:], [n for n in widths if n % 64 == 0]
        if not types.b_k_major and bits(types.b_dtype) == 32:  # Its only swizzle is 128 bytes wide.
            widths = [n for n in widths if n % (32 * self.group) == 0]
        if self.pair or types.block_scale is not None or self._stacks_gate_and_up:
            heights = (*heights, 2 * heights[-1])
        return Shapes(heights, widths)

    @property
    def _stacks_gate_and_up(self) -> bool:
        return self.signature.paneled == "m" and self.mode == "alone"

    def _k_step(self, form: Form) -> int:
        types, step = self.signature, form.k
        if form.pads and min(bits(types.a_dtype), bits(types.b_dtype)) < 8:
            step = _PADDED_BOX
        if types.block_scale is not None:
            step = math.lcm(step, SCALE_TILE_COLUMNS * types.block_scale.block)
        return 32 if types.converts else step  # The narrowest swizzle of the 8-bit operand.

    def _operands(self) -> str:
        types = self.signature
        scaled = "block-scaled " if types.block_scale else ""
        transposed = "" if types.b_k_major else "N-major "
        return f"{scaled}{name(types.a_dtype)} x {transposed}{name(types.b_dtype)}"

    def _too_wide(self) -> str:
        return (
            f"tile={self.tile} needs more than the {self.tmem_capacity} columns of tensor memory: "
            "use a smaller tile"
        )
