"""How a CTA's shared memory is divided. Plain Python."""

import dataclasses
import itertools
from functools import cached_property

from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.layout import (
    PIECE_ROWS,
    SWIZZLE_PERIOD,
    Allotment,
    ceil_div,
    round_up,
)
from bwkernels.gemm.spec.pieces import Pieces
from bwkernels.gemm.spec.sum_scales import STEP_K, Tables

SHARED_CAPACITY = 227 * 1024
SHARED_CAPACITY_OF_TWO = 113 * 1024  # Each, since the GPU keeps a kilobyte for every CTA.
_MAX_STAGING_BUFFERS = 4
_ENOUGH_INPUT_BUFFERS, _MAX_INPUT_BUFFERS = 2, 4
_MAX_TRIMMED_STAGES = 16
_ENOUGH_STAGES = 4  # With fewer, the MMAs of even the largest tile wait for their loads.


class Budget(Pieces):
    """The operands' stages come first. Streamed inputs and staged stores share what is left."""

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.stages, self._own_staging_buffers, self.input_buffers)

    def _shared_bytes(self, stages: int, staging_buffers: int, input_buffers: int = 0) -> int:
        slot = self.a.stage_bytes + self.b.stage_bytes + self.scale_bytes + 16  # and two barriers
        slot += self.weight_scales.bytes if self.weight_scales else 0
        slot += 8 if self.mask_warps else 0  # They wait on a third.
        staging = self.epilogue_warps * staging_buffers * self.staging_buffer_bytes
        rest = self.input_bytes(input_buffers) + (8 * self.input_barriers if input_buffers else 0)
        rest += round_up(self.inbox_bytes, 16) + self.bookkeeping_bytes
        if self.sum_scales is not None:
            rest += self.sum_scale_slots(stages) * (self.sum_scales.bytes + 16)
        return stages * slot + staging + rest + (16 * _MAX_TRIMMED_STAGES if self.max_trim else 0)

    @property
    def bookkeeping_bytes(self) -> int:
        """Every barrier and message but the operand ring's. It has room for four `tile_slots`."""
        return 192

    @property
    def tile_slots(self) -> int:
        """The length of a dynamic scheduler's ring, which limits how many tiles ahead loads run.

        Along a ragged K a tile may have a single block, and gather warps look one tile further.
        """
        return 4 if self.signature.ragged == "k" else 2

    @cached_property
    def sum_scales(self) -> Tables | None:
        """A slot of the ring that holds the scales of `fp8_group` and `fp8_block`."""
        scales = self.signature.sum_scales
        return scales and Tables.of(scales, self.cta_rows, self.tile[1], self.warp_columns)

    @property
    def stage_steps(self) -> int:
        return self.tile[2] // STEP_K

    def sum_scale_slots(self, stages: int) -> int:
        """The length of that ring, which runs as far ahead as the operands'."""
        return stages * self.stage_steps

    def most_stages(self) -> int:
        """The deepest pipeline that leaves each epilogue warp a staging buffer, or lends it one."""
        most = self._stages_beside(staging_buffers=1)
        if self.lendable_bytes < self.staging_buffer_bytes:
            return most
        return max(most, min(self._stages_beside(staging_buffers=0), _ENOUGH_STAGES))

    def _stages_beside(self, staging_buffers: int) -> int:
        rest = self._shared_bytes(0, staging_buffers)
        return (SHARED_CAPACITY - rest) // (self._shared_bytes(1, staging_buffers) - rest)

    @property
    def lendable_bytes(self) -> int:
        """How much of a tile's last stage an epilogue warp could take for its staging buffers."""
        return 0

    @cached_property
    def borrows_staging(self) -> bool:
        """Whether the stages leave no room for staging buffers, so that a stage has to serve."""
        return self._stages_beside(staging_buffers=1) < self.stages <= self.most_stages()

    def default_stages(self) -> int:
        """The most stages, or one fewer where that gives streamed inputs enough buffers, or any."""
        most = max(2, self.most_stages())
        if self._streamable_inputs and most > _ENOUGH_STAGES:
            for buffers, stages in itertools.product((self._enough_inputs, 1), (most, most - 1)):
                if dataclasses.replace(self, stages=stages).input_buffers >= buffers:
                    return stages
        return most

    def check_stages(self) -> None:
        if self.stages < 2:
            raise ValueError(f"stages must be at least 2 to overlap anything, got {self.stages}")
        if self.shared_bytes > SHARED_CAPACITY:
            most = self.most_stages()
            remedy = f"at most {most} stages" if most >= 2 else "a smaller tile or split_k"
            raise ValueError(
                f"tile={self.tile} with stages={self.stages} and split_k={self.split_k} needs "
                f"{self.shared_bytes} bytes of shared memory, but a CTA has {SHARED_CAPACITY}: "
                f"use {remedy}"
            )

    @property
    def buffer_bytes(self) -> int:
        """The size of the operands' stages and the staging buffers together."""
        staging = self.epilogue_warps * self._own_staging_buffers * self.staging_buffer_bytes
        return self.stages * (self.a.stage_bytes + self.b.stage_bytes) + staging

    def allotment(self, width: int) -> Allotment:
        """Divide that memory for a tile that is trimmed to `width`.

        Stages come first: they must cover a load's latency, and narrow ones pass quickly.
        """
        if width == self.tile[1]:
            return Allotment(self.stages, self.b.stage_bytes, self.staging_buffers)
        rows = self.b.loaded_rows(width // self.group)
        b = round_up(self.b.bytes * rows // self.b.rows, SWIZZLE_PERIOD)
        slot, staging = self.a.stage_bytes + b, self.epilogue_warps * self.staging_buffer_bytes
        staging *= not self.borrows_staging
        stages = min((self.buffer_bytes - staging) // slot, max(self.stages, _MAX_TRIMMED_STAGES))
        all_fit = stages * slot + self.staging_buffers * staging <= self.buffer_bytes
        return Allotment(stages, b, self.staging_buffers if all_fit else 1)

    @property
    def ring_slots(self) -> int:
        """The operand ring has barriers for this many stages."""
        return self.allotment(self.widths[-1]).stages

    @property
    def staging_buffer_bytes(self) -> int:
        return self.piece_bytes(self.signature.out_dtype)

    @cached_property
    def staging_buffers(self) -> int:
        """The buffers in which an epilogue warp stages its stores: as many as there is room for."""
        spare = SHARED_CAPACITY - self._shared_bytes(self.stages, 0, self.input_buffers)
        fitting = spare // (self.epilogue_warps * self.staging_buffer_bytes)
        if self.borrows_staging:
            fitting = self.lendable_bytes // self.staging_buffer_bytes
        stores = len(self.pieces) * self.signature.outputs
        return max(1, min(fitting, stores, _MAX_STAGING_BUFFERS))

    @property
    def _own_staging_buffers(self) -> int:
        return 0 if self.borrows_staging else self.staging_buffers

    @cached_property
    def _streamable_inputs(self) -> tuple[Input, ...]:
        """A line of a piece must fit the widest swizzle."""
        width = self.result_pieces[0].width
        return tuple(each for each in self.inputs_to_stream if width * each.dtype.itemsize <= 128)

    @property
    def streamed_inputs(self) -> tuple[Input, ...]:
        """The matrices that reach the epilogue by TMA. The lanes load the others themselves."""
        return self._streamable_inputs if self.input_buffers else ()

    @cached_property
    def input_buffers(self) -> int:
        """For each streamed input and warp. It is 0 if the stages leave no room for one."""
        if not self._streamable_inputs:
            return 0
        fewest, most = self._enough_inputs, min(_MAX_INPUT_BUFFERS, len(self.pieces))
        # A staging buffer for each output comes first, or a piece's stores wait for each other.
        # These come before any further one: a load takes longer than a store's read.
        outputs = min(self.signature.outputs, _MAX_STAGING_BUFFERS)
        for staging, count in itertools.product(range(outputs, 0, -1), range(most, fewest - 1, -1)):
            if self._shared_bytes(self.stages, staging, count) <= SHARED_CAPACITY:
                return count
        return int(self._shared_bytes(self.stages, 1, 1) <= SHARED_CAPACITY)

    @property
    def _enough_inputs(self) -> int:
        return min(_ENOUGH_INPUT_BUFFERS, len(self.pieces))

    @property
    def waits_for_inputs(self) -> bool:
        """Whether a stream has so few buffers that every piece waits for its load."""
        return 0 < self.input_buffers < self._enough_inputs

    @property
    def input_barriers(self) -> int:
        """One for each piece of each streamed input, if there is room to stream them."""
        return len(self._streamable_inputs) * self.epilogue_warps * len(self.pieces)

    def input_region_bytes(self, input: Input, buffers: int) -> int:
        """The size of all warps' buffers for one input."""
        size = self.epilogue_warps * buffers * self.piece_bytes(input.dtype)
        return round_up(size, SWIZZLE_PERIOD)

    def input_bytes(self, buffers: int) -> int:
        return sum(self.input_region_bytes(each, buffers) for each in self._streamable_inputs)

    @property
    def inbox_slot_bytes(self) -> int:
        return PIECE_ROWS * self.pieces[0].width * 4

    @property
    def inbox_bytes(self) -> int:
        """Room for the other CTAs' partial sums of each piece that this one finishes."""
        owned = ceil_div(self.epilogue_warps * len(self.pieces), self.split_k)
        return owned * (self.split_k - 1) * self.inbox_slot_bytes
