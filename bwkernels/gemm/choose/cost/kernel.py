"""The part of a kernel's cost that does not depend on the problem.

It is worked out in two steps, so that a fit can try other constants cheaply: `Traits` are what a
kernel does, counted without any constant, and `Costs` are the times that follow from them. Both
hold numbers for one kernel at one width, or the columns of a table.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose.cost.figures import Figures, figures_of
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import PIECE_ROWS, TileLayout

_LAST_RESORT = 1e9
_LANE_LOAD_COST = 2  # Of a byte of a matrix that is not streamed, over that of a stored byte.
# What a tile loses by streaming through single buffers, in stored bytes.
_AWAITED_INPUTS_COST = 8192
_EXPOSED_WAITS = 6  # A factor on that if the tensor cores wait for the epilogue.
# These two were fitted on the products of experts. What lanes gather is counted in bytes by TMA.
# It costs more if its lines change with every block, as they do along a ragged K.
_GATHERED_ROWS_COST, _GATHERED_DEPTH_COST = 4 / 3, 5 / 3
# A gate reads two sums for each result, and was timed to take as long as storing both. The two
# costs above were fitted without this, so it is left out for experts.
_GATE_COST = 2
# An epilogue is straight-line code. If it outgrows the instruction cache, every tile fetches it
# anew, which was timed to hold the tensor cores as long as storing so many bytes an instruction.
_CACHED_INSTRUCTIONS, _UNCACHED_INSTRUCTION_COST = 8192, 160
_MATRIX_INSTRUCTIONS = 4  # To load or to store one element.


class Traits(NamedTuple):
    """What one CTA does. The fields up to `stages` are for one K block, and then for one tile."""

    width: Any
    column_steps: Any  # The steps that one column of the tile takes the time of.
    steps: Any  # The steps that are really made.
    converts: Any  # The work of widening an element of A, where an unscaled byte is 1.
    promotions: Any
    is_lone_group: Any
    is_mixed: Any
    a_bytes: Any  # These two are weighted by `_byte_cost`.
    b_bytes: Any
    b_split_lines: Any  # The bytes of B that may start inside one of L2's lines,
    b_split_sectors: Any  # and inside one of its sectors.
    a_loaders: Any
    b_loaders: Any
    row_shortness: Any  # 128 over the bytes of one row.
    stages: Any
    result_bytes: Any
    result_split_lines: Any
    result_split_sectors: Any
    transposed_bytes: Any
    exposed_bytes: Any
    unstreamed_bytes: Any
    deferred_bytes: Any
    jump_columns: Any
    sum_bytes: Any
    split_k: Any
    storing_groups: Any
    cluster_size: Any
    ctas_per_sm: Any
    draws_tiles: Any
    spills: Any


class Costs(NamedTuple):
    """Times in microseconds. The first three are for one K block."""

    block_limits: Any  # All limits of one SM but its loads, as the sum inside their norm.
    # For A and for B, four times: to enter shared memory, at the power limit, on the link to L2
    # even if other SMs ask for the same lines, and the further time on it if they do not.
    loads: Any
    power: Any  # The MMAs' time at the power limit.
    memory: Any  # A factor on the time that the operands take at full bandwidth,
    busy: Any  # and what it falls by as more of the SMs load them, until all do.
    tile: Any  # Between two tiles.
    once: Any  # In each launch.
    stream: Any  # In a launch in which stream-K shares out tiles.


def traits_of(spec: KernelSpec, width: int) -> Traits:
    """Count what the kernel does when its tiles are trimmed to `width`."""
    types, rows, depth = spec.signature, spec.cta_rows, spec.tile[2] / spec.mma_k
    b_rows, size = width // spec.group, types.out_dtype.itemsize
    b_bytes, b_pitch = _loaded_bytes(spec.b, b_rows), b_rows * spec.b.bits // 8
    elements = math.prod(spec.halved_place(rows, width))
    result = elements * size * types.outputs
    ragged = result * (types.out_n_major and width < spec.tile[1])
    # An activation other than ReLU takes about as long as the stores.
    activates = types.fusion is not None and types.fusion.activation not in (None, "relu")
    activates |= types.fusion is not None and types.fusion.softmax is not None
    waits = types.outputs * (spec.stores == "exposed")
    if activates and spec.stores != "overlapped":
        waits += _GATE_COST if types.gated and not types.ragged else 1
    unstreamed = (x for x in types.inputs if x.is_tiled and x not in spec.streamed_inputs)
    fetches = _UNCACHED_INSTRUCTION_COST * _uncached_instructions(spec)
    awaits = spec.waits_for_inputs * (1 if spec.stores == "overlapped" else _EXPOSED_WAITS)
    return Traits(
        width=width,
        column_steps=spec.paid_rows * depth,
        steps=rows * width * depth,
        converts=spec.widening_work,
        promotions=spec.exposed_promotions,
        is_lone_group=spec.paid_rows * spec.group == 64,
        is_mixed=spec.mixed_clusters,
        a_bytes=_loaded_bytes(spec.a, rows) * _byte_cost(spec, "a"),
        b_bytes=b_bytes * _byte_cost(spec, "b"),
        b_split_lines=b_bytes * (not spec.b.k_major and b_pitch % 128 > 0),
        b_split_sectors=b_bytes * (not spec.b.k_major and b_pitch % 32 > 0),
        a_loaders=spec.a.loaders,
        b_loaders=spec.b.loaders,
        row_shortness=128 / spec.a.row_bytes,
        stages=spec.allotment(width).stages,
        result_bytes=result,
        result_split_lines=ragged * (width * size % 128 > 0),
        result_split_sectors=ragged * (width * size % 32 > 0),
        # Gating may halve those pieces' lines, which then fill only half a sector of L2.
        transposed_bytes=result * (not types.out_n_major) * (PIECE_ROWS / spec.piece_height) ** 2,
        exposed_bytes=elements * size * waits + fetches + _AWAITED_INPUTS_COST * awaits,
        unstreamed_bytes=elements * sum(x.dtype.itemsize for x in unstreamed) / spec.split_k,
        deferred_bytes=result * (spec.stores == "deferred"),
        jump_columns=spec.tile[1] * (spec.max_trim > 0 and not spec.pingpong),
        sum_bytes=rows * width * 4,
        split_k=spec.split_k,
        storing_groups=1 if spec.pingpong else spec.epilogue_warps // 4,
        cluster_size=spec.cluster_size,
        ctas_per_sm=spec.ctas_per_sm,
        draws_tiles=spec.draws_tiles,
        spills=spec.spills,
    )


def priced(traits: Traits, figures: Figures, uncalibrated_promotions: Any = 0) -> Costs:
    """Turn counts into times. A fit of the constants leaves the last argument out."""
    traits = traits._replace(promotions=traits.promotions + uncalibrated_promotions)
    b_extra = _split_bytes(traits.b_split_lines, traits.b_split_sectors, figures)
    delivered = np.array([traits.a_bytes, traits.b_bytes + b_extra])
    requested = delivered / np.array([traits.a_loaders, traits.b_loaders])
    power = requested * (figures.feed_power / figures.sustained)
    repeats = (figures.repeats * requested + figures.multicast * delivered) / figures.l2
    repeats[1] += figures.split_repeats * traits.b_split_lines / traits.b_loaders / figures.l2
    limits = _mmas(traits, figures), figures.quickest_block, figures.latency / (traits.stages - 1)
    ending = _ending(traits, figures)
    waiting = traits.exposed_bytes / figures.exposed + traits.deferred_bytes / figures.deferred
    last_store = traits.result_bytes / traits.split_k / np.sqrt(traits.storing_groups)
    start = figures.cluster * np.log2(traits.cluster_size) + figures.first_draw * traits.draws_tiles
    return Costs(
        block_limits=sum([limit**figures.sm_blend for limit in limits]),
        loads=np.array([delivered / figures.feed, power, repeats, requested / figures.l2]),
        power=traits.steps / figures.sustained,
        memory=figures.memory * (1 + figures.short_rows * traits.row_shortness) + figures.idle,
        busy=np.array(figures.idle),
        tile=figures.tile + ending + waiting,
        once=start + ending + last_store / figures.last_store + _LAST_RESORT * traits.spills,
        stream=figures.stream + traits.sum_bytes / figures.stream_rate,
    )


def costs_of(spec: KernelSpec, width: int) -> Costs:
    """The costs of one kernel at one width, by the shipped constants."""
    return priced(traits_of(spec, width), figures_of(spec.arch), spec.uncalibrated_promotions)


def norm(order: float, *limits: Any) -> Any:
    """A maximum that is rounded off, since limits that nearly tie cost extra."""
    return sum([limit**order for limit in limits]) ** (1 / order)


def _uncached_instructions(spec: KernelSpec) -> int:
    """The instructions of a thread's epilogue if they are too many for the cache, and else 0."""
    if (fusion := spec.signature.fusion) is None:
        return 0
    matrices = fusion.outputs + sum(each.along == "mn" for each in fusion.inputs)
    elements = sum(piece.registers for piece in spec.result_pieces)
    count = elements * (fusion.program.cost + _MATRIX_INSTRUCTIONS * matrices)
    if spec.has_packed_math:  # Most of its instructions then take two elements.
        count //= 2
    return count if count > _CACHED_INSTRUCTIONS else 0


def _mmas(traits: Traits, figures: Figures) -> Any:
    """The time for which one K block keeps the tensor cores."""
    when_widening = figures.narrowest_widening * traits.converts
    narrowest = np.where(traits.converts, when_widening, figures.narrowest)
    columns = norm(figures.sm_blend, traits.width + figures.widening * traits.converts, narrowest)
    factor = (1 + figures.lone_group * traits.is_lone_group) * figures.mixed**traits.is_mixed
    time = traits.column_steps * columns / figures.steps
    return factor * (time + figures.promotion * traits.promotions)


def _ending(traits: Traits, figures: Figures) -> Any:
    """The time that every tile takes after its MMAs, whether it is a CTA's last or not."""
    ragged = _split_bytes(traits.result_split_lines, traits.result_split_sectors, figures)
    stores = ragged / figures.ragged + traits.transposed_bytes / figures.transposed
    sent = traits.sum_bytes * (1 - 1 / traits.split_k)
    summing = figures.split * traits.split_k * (traits.split_k > 1) + sent / figures.split_rate
    loads = _LANE_LOAD_COST * traits.unstreamed_bytes / figures.exposed
    return loads + stores + summing + figures.jump * traits.jump_columns


def _split_bytes(in_lines: Any, in_sectors: Any, figures: Figures) -> Any:
    return figures.split_line * in_lines + figures.split_sector * in_sectors


def _byte_cost(spec: KernelSpec, operand: str) -> float:
    """Lines count for more than they hold if they are shorter than L2's, or gathered by lanes."""
    cost = math.sqrt(128 / getattr(spec, operand).swizzle)
    if spec.signature.gathered != operand or spec.gathers_by_tma:
        return cost
    return cost * (_GATHERED_DEPTH_COST if spec.signature.ragged == "k" else _GATHERED_ROWS_COST)


def _loaded_bytes(layout: TileLayout, rows: int) -> float:
    return layout.bytes * layout.loaded_rows(rows) / layout.rows
