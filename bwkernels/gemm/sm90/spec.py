"""The shape of a Hopper kernel. Plain Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, Literal

import torch

from bwkernels import switches
from bwkernels.gemm.spec.elements import E2M1, INT4, Element, name
from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.kernel import KernelSpec, Signature
from bwkernels.gemm.spec.layout import SWIZZLE_PERIOD, Piece, ceil_div

MMA_M = 64
PROMOTION_K = 128  # The most fp8 products that the tensor core sums, unless `fast_accum`.

# In a thread, by the number of consumer warpgroups: the sums alone, and with all that is held
# beside them through the loop over K. The rest is for addresses and for the epilogue.
_MAX_ACCUMULATORS = {1: 208, 2: 208, 3: 96, 4: 16}
_MAX_HELD = {1: 208, 2: 208, 3: 128, 4: 64}
_FEW_COLUMNS = 32  # Up to here, four warpgroups have registers for their sums and for decoding.
_HIDDEN_DECODING = {3: 0.1, 4: 0.14}  # By warpgroups, beside two. Timed with 8 columns.
_GROUPED_DECODING = {64: 1.3}  # By columns. Such a tile of experts saves less than its width says.
_SM_REGISTERS = 65536
_BOOKKEEPING_REGISTERS = 32  # For addresses, counters and a formula's temporaries.
_GROUP_REGISTERS = 8  # For a window on the groups, and the bounds of two tiles' groups.
_FREE_SCALES = 4  # So many of a run's scales fit among the bookkeeping registers.
_WIDEST_UNDEFERRED = 64  # Columns of a promoting kernel.
# Elements. A smaller tile waits for its loads, and cannot make up for a warpgroup's delay.
_LEAST_STAGGERED = 128 * 128
_MOST_HELD_IN_TWO_EPILOGUES = 200  # Registers, with the inputs.
_MOST_HELD_IN_GROUPS = 196  # Registers, with the inputs. With 200, a grouped kernel spills four.
_MOST_SUMS_WITH_STREAM_K = 184  # Registers. With 192, adding up the partial sums spills.
_MOST_HELD_STAGGERED = 196  # Registers. The lead takes two more through the loop over K.

_HALVES = (torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_INTEGERS = (torch.int8, torch.uint8)
_WIDENED: tuple[Element, ...] = (*FP8, torch.int8, INT4, E2M1)
_PAIRS: frozenset[tuple[Element, Element]] = frozenset(
    (
        *((dtype, dtype) for dtype in (*_HALVES, torch.float32)),
        *product(FP8, FP8),
        *product(_INTEGERS, _INTEGERS),
        *product(_WIDENED, _HALVES),
    )
)


@dataclass(frozen=True)
class Sm90Spec(KernelSpec):
    """Consumer warpgroups split a tile by rows or, with `pingpong`, take whole tiles in turn."""

    entry = "bwkernels.gemm.sm90.kernel"
    decoding_work: ClassVar[dict[Element, float]] = {INT4: 0.6, E2M1: 0.85}
    scaled_kind: ClassVar[type["Sm90Spec"]]  # `ScaledSpec`, whose module sets this.

    def __new__(cls, arch: str = "", signature: Any = None, *rest: Any, **more: Any) -> "Sm90Spec":
        """Make a `ScaledSpec` instead if the sums are scaled, so that this class serves all."""
        is_scaled = cls is Sm90Spec and signature is not None and signature.sum_scales
        return object.__new__(cls.scaled_kind if is_scaled else cls)

    @property
    def groups_per_tile(self) -> int:
        if self.pingpong or self.tile[0] == MMA_M:
            return 1
        if self.signature.paneled == "m":  # One MMA is for the gate, and one for the up projection.
            return ceil_div(self.tile[0], 2 * MMA_M)
        # Where decoding sets the pace, more warps hide more of each other's waits. But stream-K has
        # too few counters for sixteen warps on every SM.
        decodes = self.signature.converts and self.tile[1] <= _FEW_COLUMNS
        if self.tile[0] == 4 * MMA_M and decodes and not self.stream_k:
            return 4
        return 3 if self.tile[0] == 3 * MMA_M else 2

    @property
    def consumer_groups(self) -> int:
        return 2 if self.pingpong else self.groups_per_tile

    @property
    def group_rows(self) -> int:
        return self.tile[0] // self.groups_per_tile

    @property
    def epilogue_warps(self) -> int:
        return 4 * self.consumer_groups

    @property
    def slab_rows(self) -> tuple[int, ...]:
        return tuple(range(0, self.group_rows, MMA_M))

    @property
    def mma_rows(self) -> int:
        return MMA_M

    @property
    def has_two_mmas_in_a_warp(self) -> bool:
        return self.group_rows == 2 * MMA_M

    @property
    def mma_widths(self) -> Sequence[int]:
        step, n = self.width_step, self.tile[1]
        return () if self.promotes or self.signature.converts or n % step else range(step, n, step)

    @property
    def width_step(self) -> int:
        return 16 if self.acc_dtype == torch.int32 else 8

    @property
    def rests(self) -> bool:
        """Whether a warpgroup skips its MMAs if its rows lie beyond the end of a group."""
        is_shared = self.groups_per_tile * self.cluster[0] > 1  # Else no tile would start there.
        return self.signature.ragged == "m" and is_shared and self.split_k == 1

    @property
    def group_padding(self) -> float:
        # Resting spares half of the wasted MMAs but no load, and so about a quarter of the waste.
        return 0.375 if self.rests else super().group_padding

    @property
    def accumulators(self) -> int:
        return self.group_rows * self.tile[1] // 128

    @property
    def promotes(self) -> bool:
        return self.signature.b_dtype in FP8 and not self.fast_accum

    @cached_property
    def run_columns(self) -> int:
        """The width of a promoting kernel's MMAs: the widest whose partial sums have room."""
        n, room = self.tile[1], _MAX_HELD[self.consumer_groups] - self.accumulators
        widths = (w for w in range(8, n + 1, 8) if n % w == 0)
        return max((w for w in widths if self._run_registers(w) <= room), default=8)

    def _run_registers(self, width: int) -> int:
        return width // 2 + max(0, self.scale_registers(width) - _FREE_SCALES)

    def run_piece(self, slab: int, column: int) -> Piece:
        return Piece(slab, self.slab_rows[slab], column, self.run_columns)

    def scale_registers(self, width: int) -> int:
        """The most scales that a thread holds while the MMAs of a run of this width are at work."""
        return 0

    @property
    def step_pieces(self) -> list[Piece]:
        """The runs of each 128 of K."""
        return [self.run_piece(slab, column) for k, slab, column in self.runs if k == 0]

    @property
    def reads_scales_ahead(self) -> bool:
        """Whether a thread loads all of a stage's scales during the stage before."""
        return False

    @property
    def runs(self) -> tuple[tuple[int, int, int], ...]:
        """What a promoting kernel sums at a time within a stage, as (first k, slab, column)."""
        slabs, columns = range(len(self.slab_rows)), range(0, self.tile[1], self.run_columns)
        return tuple(product(range(0, self.tile[2], PROMOTION_K), slabs, columns))

    @property
    def batches(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        """A widening kernel's MMAs in a stage, as (k, slab), in the groups that start together.

        There are at least two, so that no batch overwrites its own registers in the next stage.
        """
        mmas = tuple(product(range(0, self.tile[2], self.mma_k), range(len(self.slab_rows))))
        size = min(4 if self.accumulators <= 64 else 2, ceil_div(len(mmas), 2))
        return tuple(mmas[first : first + size] for first in range(0, len(mmas), size))

    @property
    def working_registers(self) -> int:
        """What the MMAs need beside the sums: a run's partial sums, or three batches of A."""
        if self.signature.converts:
            return 3 * 4 * len(self.batches[0])
        return self._run_registers(self.run_columns) if self.promotes else 0

    @property
    def defers_stores(self) -> bool:
        """Whether a finished tile can wait in registers, rounded, beside the next one's sums."""
        # Narrow fp8 tiles mostly run in one wave, and their loop is too short to hide the check.
        if self.promotes and self.tile[1] <= _WIDEST_UNDEFERRED and not self.signature.ragged:
            return False
        needed = self.accumulators + self._words + self.working_registers + self.matrix_registers
        fits = self.consumer_groups < 3 and self.accumulators <= 128 and needed <= 200
        halves = self.signature.out_dtype.itemsize <= 2
        # A deferring warp computes all its pieces at once, far quicker than a stream could refill.
        return fits and halves and not (self.pingpong or self.split_k > 1 or self.inputs_to_stream)

    @property
    def lendable_bytes(self) -> int:
        """A quarter of its warpgroup's rows of A, which no other warpgroup reads."""
        types = self.signature
        is_plain = not (types.converts or self.promotes or types.ragged or self.inputs_to_stream)
        is_shared_out = self.split_k > 1 or self.stream_k
        # Those rows must lie in one piece, and each share must start a period of the swizzle.
        share = self.a.bytes // self.epilogue_warps
        suits = (self.a.panels == 1 or not self.a.k_major) and share % SWIZZLE_PERIOD == 0
        return share if self.stores == "exposed" and is_plain and suits and not is_shared_out else 0

    @property
    def has_cheap_epilogue(self) -> bool:
        # The assembler prepares the inputs ahead of both copies, which takes a few more registers.
        needed = self.held_registers + self.fetched_registers + self.matrix_registers
        has_room = needed <= _MOST_HELD_IN_TWO_EPILOGUES and not self.stream_k
        return super().has_cheap_epilogue and (has_room or not self.signature.inputs)

    @property
    def stores_last_at_once(self) -> bool:
        """Whether a kernel that defers can tell its last tile, which has nothing to hide behind."""
        is_foreseeable = not (self.dynamic or self.stream_k or self.signature.ragged)
        return self.defers_stores and is_foreseeable and self.has_cheap_epilogue

    @property
    def looks_ahead(self) -> bool:
        """Whether a warpgroup finds its next tile before it stores this one.

        Only the largest tiles were timed to gain by it.
        """
        return self.dynamic and self.borrows_staging

    @property
    def staggers(self) -> bool:
        """Whether the warpgroups that share a tile can finish it one after another."""
        if self.groups_per_tile == 1 or self.stream_k:  # Stream-K's tiles are too long to gain.
            return False
        if self.extra_registers + self.held_registers > _MOST_HELD_STAGGERED:
            return False
        return self._gains_by_staggering

    @property
    def _gains_by_staggering(self) -> bool:
        # These have other work between their MMAs, so one alone leaves the tensor cores idle.
        if self.signature.converts or self.promotes:
            return False
        return self.tile[0] * self.tile[1] >= _LEAST_STAGGERED

    def lead(self, width: int, *, is_one_wave: bool) -> int:
        if not self.staggers or self.tile[0] * width < _LEAST_STAGGERED:
            return 0
        # A warpgroup that waits holds its slots, which delays the loads for a next tile. The
        # largest tiles' stores take so long that it pays all the same.
        blocks = 3 if (is_one_wave or self.accumulators > 128) and not self.promotes else 2
        return min(blocks, self.allotment(width).stages - 1)

    @property
    def _words(self) -> int:
        """The registers that a whole tile's outputs take, once rounded."""
        return sum(map(self.words_of, self.pieces))

    @property
    def stores(self) -> Literal["overlapped", "deferred", "exposed"]:
        return "overlapped" if self.pingpong else "deferred" if self.defers_stores else "exposed"

    @property
    def widening_work(self) -> float:
        """Further warpgroups hide some of it, unless the MMAs are long enough to do that."""
        hidden = _HIDDEN_DECODING.get(self.groups_per_tile, 0.0) * 8 / self.tile[1]
        decodes_groups = self.signature.ragged and self.signature.narrowest_bits == 4
        factor = _GROUPED_DECODING.get(self.tile[1], 1.0) if decodes_groups else 1.0
        return super().widening_work * (1 - hidden) * factor

    @property
    def exposed_promotions(self) -> int:
        # Two warpgroups hide each other's promotions, but not if a stage is a single run.
        hidden = self.groups_per_tile == 3 or (self.groups_per_tile == 2 and len(self.runs) > 1)
        return len(self.runs) * self.run_columns if self.promotes and not hidden else 0

    @property
    def matrix_registers(self) -> int:
        """What the epilogue holds at a time of its matrix inputs: one piece of each."""
        matrices = sum(each.along == "mn" for each in self.signature.inputs)
        return matrices * self.result_pieces[0].registers

    @property
    def consumer_registers(self) -> int:
        """The most that a consumer thread can have. Registers are dealt in steps of 8."""
        even_share = min(255, _SM_REGISTERS // (32 * self.warps) // 8 * 8)
        return self.register_split[0] if self.register_split else even_share

    @property
    def spills(self) -> bool:
        if self.stream_k and self.accumulators > _MOST_SUMS_WITH_STREAM_K:
            return True
        others = _BOOKKEEPING_REGISTERS + _GROUP_REGISTERS * bool(self.signature.ragged)
        return self._peak_registers + self.extra_registers + others > self.consumer_registers

    @property
    def _peak_registers(self) -> int:
        halves = sum(each.dtype.itemsize == 2 for each in self.streamed_inputs)
        spared = halves * self.result_pieces[0].registers // 2  # They stay packed until needed.
        return self.held_registers + self.matrix_registers - spared

    @property
    def held_registers(self) -> int:
        waiting = self._words if self.defers_stores else 0
        return self.accumulators + self.working_registers + waiting

    @property
    def fetched_registers(self) -> int:
        """What a thread holds of the scalars and vectors that the epilogue reads for a tile."""
        return sum(map(self._fetched_registers, self.signature.inputs))

    @property
    def extra_registers(self) -> int:
        """The part of those that is for extras, of which there may be any number."""
        return sum(self._fetched_registers(each) for each in self.signature.inputs if each.is_extra)

    def _fetched_registers(self, input: Input) -> int:
        rows, columns = self.halved_place(2 * len(self.slab_rows), self.tile[1])
        return {"": 1, "m": rows, "n": ceil_div(columns, 32), "mn": 0}[input.along]

    @property
    def fetches_early(self) -> bool:
        """Whether those are loaded ahead of the MMAs, which hide the wait as ping-pong does."""
        held = self.held_registers + self.fetched_registers
        fit = held <= _MAX_HELD[self.consumer_groups]
        fit &= held <= _MOST_HELD_IN_GROUPS or not self.signature.ragged
        # Streamed inputs make the epilogue too long for ping-pong to hide their first loads too.
        return fit and (bool(self.inputs_to_stream) or not self.pingpong)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for a (consumer, producer) thread, where an even split would be too few."""
        if self.consumer_groups == 4:
            return 104, 56
        if self.consumer_groups == 1 or self.accumulators + self.working_registers <= 64:
            return None
        if self.consumer_groups == 3:
            return 160, 32
        # Vectors that are fetched late still count beside several outputs, which leave no slack.
        counts_vectors = self.fetches_early or self.signature.outputs > 1
        vectors = self.fetched_registers if counts_vectors else 0
        # A debug kernel's producer may have to print, which takes 32 registers.
        extras = self.extra_registers + self.matrix_registers * bool(self.inputs_to_stream)
        is_tight = self.held_registers + vectors + extras > 194 and not switches.debug()
        # A producer that follows groups, or loads scales, needs its 40 too.
        is_busy = self.signature.ragged or self.scale_warps or self.weight_scales
        return (240, 24) if is_tight and not is_busy else (232, 40)

    @property
    def scales_fill_operands(self) -> bool:
        return self.scale_warps > 0

    @property
    def load_warp_fences_reads(self) -> bool:
        # It stalls the warp that executes it, but covers only the shared memory of that warp's CTA.
        return self.signature.converts and self.a.sharers == self.b.sharers == 1

    @property
    def gather_warps(self) -> int:
        """They make up a warpgroup with the load and the scheduler warp."""
        return 2 if self.signature.gathered else 0

    @property
    def warps(self) -> int:
        # setmaxnreg works on whole warpgroups; otherwise a load and a scheduler warp are enough.
        others = 2 + self.side_warps + self.scale_warps * self.dynamic
        return self.epilogue_warps + (4 if self.register_split else others)

    def check_shape(self) -> None:
        check_types(self.signature)
        if self.weight_stationary:
            raise ValueError("weight_stationary=True needs Blackwell; sm_90a has no such MMA")
        super().check_shape()
        m, n, _ = self.tile
        if m not in (64, 128, 192, 256) or n % 8 or n > 256:
            raise ValueError(
                f"tile={self.tile}: on {self.arch}, m must be 64, 128, 192 or 256, "
                "and n a multiple of 8 up to 256"
            )
        self._check_mma()
        self._check_registers()
        if self.dynamic and self.scale_warps and self.gather_warps:
            raise ValueError(
                f"scheduler='dynamic' leaves no warp for the scales that {self.index_name} "
                "gathers: use 'static'"
            )
        if self.pingpong and self.split_k > 1:
            raise ValueError("pingpong=True needs split_k=1")
        if self.stream_k and (self.pingpong or self.dynamic or self.split_k > 1):
            raise ValueError("stream_k=True needs scheduler='static', split_k=1 and pingpong=False")

    def _check_mma(self) -> None:
        types, (_, n, k) = self.signature, self.tile
        if (types.a_dtype, types.b_dtype) not in _PAIRS:
            raise ValueError(
                f"swap_ab={self.swap_ab} makes the narrow operand the MMA's B, but only A can be "
                f"widened: use swap_ab={not self.swap_ab}"
            )
        if self.acc_dtype == torch.int32 and n > 32 and n % 16:
            raise ValueError(f"tile={self.tile}: for integers, n above 32 must be a multiple of 16")
        if types.converts and k < 2 * self.mma_k:
            raise ValueError(f"tile={self.tile}: with 8-bit weights, k must be at least 32")

    def _check_registers(self) -> None:
        groups = self.consumer_groups
        most = min(_MAX_ACCUMULATORS[groups], _MAX_HELD[groups] - self.working_registers)
        if self.accumulators > most:
            raise ValueError(
                f"tile={self.tile} with pingpong={self.pingpong} needs {self.accumulators} "
                f"accumulator registers in a thread, but only {most} fit: use a smaller tile"
            )


def check_types(types: Signature) -> None:
    """Raise a ValueError unless Hopper can multiply these operands, one way round or the other."""
    if types.block_scale is not None:
        raise ValueError(
            "block-scaled formats need Blackwell; on sm_90a use 'fp8', 'fp8_row' or 'int8_row'"
        )
    if not _PAIRS & {(types.a_dtype, types.b_dtype), (types.b_dtype, types.a_dtype)}:
        raise ValueError(
            f"sm_90a cannot multiply {name(types.a_dtype)} by {name(types.b_dtype)}: it takes "
            "bfloat16, float16, float32, fp8 by fp8, 8-bit integers by 8-bit integers, and 16 bits "
            "by fp8 or int8. Fp6 and fp4 need Blackwell"
        )
