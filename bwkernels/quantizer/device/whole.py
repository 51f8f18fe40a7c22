"""The walk for a scale over the whole tensor, which can round nothing until it has seen it all.

A *step* is as many spans as a CTA loads at once. The steps are dealt in turn to the CTAs, of which
each SM has one, and those of one CTA are its *part*. A CTA keeps its first steps on a `Shelf` while
the peak is sought, so that only the rest is read twice.
"""

from collections.abc import Iterator
from typing import Any

from cutlass import Boolean, Int32, const_expr, cute
from cutlass.memory import SmemAllocator

from bwkernels.dsl import jit, select
from bwkernels.gemm.device.memory import cache_policy
from bwkernels.quantizer.device import load, rounding, scales
from bwkernels.quantizer.device.agreement import Agreement, in_any_lane
from bwkernels.quantizer.device.arithmetic import bits_of
from bwkernels.quantizer.device.board import Board
from bwkernels.quantizer.device.job import CHUNKS, Job, Place, cta, own_span, thread
from bwkernels.quantizer.device.load import Chunk, Extent, Loaded
from bwkernels.quantizer.device.shelf import Shelf
from bwkernels.quantizer.spec import SMALL_PART_SPANS, STEP_SPANS, TILE_ROWS, QuantizeSpec


@jit
def walk_tensor(job: Job) -> None:
    smem = SmemAllocator()
    agreement = Agreement.allocate(smem)
    board = Board(job.counters, job.parts.value, Agreement.allocate(smem))
    shelf = Shelf.allocate(smem, job.spec)
    if const_expr(job.spec.is_swizzled):
        _pad_scales(job)
    if cta() < job.parts.value:
        if job.counters == 0:
            _quantize_small(job, agreement)
        else:
            _quantize_part(job, agreement, board, shelf)


@jit
def _quantize_small(job: Job, agreement: Agreement) -> None:
    """Each CTA reads all of a small tensor, which is quicker than an exchange of peaks.

    Only its first four warps then round, since those have one of the SM's schedulers each.
    """
    extent = _no_extent(job.spec)
    for loaded in _load_steps(job, [Int32(i) for i in range(job.spec.steps_at_once)]):
        extent = _including(extent, loaded)
    extent = agreement.in_cta(extent)
    if own_span() < SMALL_PART_SPANS:
        place = job.nth_place(cta() * SMALL_PART_SPANS + own_span(), job.rows)
        _round(job, place, load.load(job, place), _choose_scale(job, extent))


@jit
def _quantize_part(job: Job, agreement: Agreement, board: Board, shelf: Shelf) -> None:
    """Find the peak with the other CTAs, and round this one's part.

    That goes from the last step to the first, since L2 may still hold the last ones.
    """
    extent, shelved = _no_extent(job.spec), job.shelved
    turn = job.parts.divmod(job.steps - 1 - cta())[0]
    part, place, started = cta(), _place(job, cta()), load.nothing(job.spec).chunks
    while part >= 0:  # It goes round again only for the part of a CTA that has not begun.
        board.begin(part)
        extent, had_specials = _read_part(job, shelf, part, extent)
        board.post(part, agreement.in_cta(extent))
        shelved = select(in_any_lane(had_specials), 0, shelved)  # The shelf has zeros for those.
        place, started = _start_again(job, turn, shelved)  # These loads land during the wait.
        extent, part = board.collect(len(extent))
    is_last, scale = board.leave(), _choose_scale(job, extent)
    while turn >= shelved:
        following = _start_again(job, turn - 1, shelved)
        _round(job, place, load.finish_loading(job, place, started), scale)
        place, started = following
        turn -= 1
    while turn >= 0:
        place = _place(job, cta() + turn * job.parts.value)
        _round(job, place, load.of_finite(job.spec, shelf.take(turn)), scale)
        turn -= 1
    if is_last:
        board.clear()


@jit
def _read_part(job: Job, shelf: Shelf, part: Int32, extent: Extent) -> tuple[Extent, Boolean]:
    """Merge a part into `extent`, and tell whether this thread met an infinity or a NaN."""
    at_once, shelved = job.spec.steps_at_once, select(part == cta(), job.shelved, 0)
    turn, had_specials = Int32(0), Boolean(False)
    while part + turn * job.parts.value < job.steps:
        steps = [part + (turn + i) * job.parts.value for i in range(at_once)]
        kept = [turn + i < shelved for i in range(at_once)]
        for i, loaded in enumerate(_load_steps(job, steps, kept)):
            shelf.put(turn + i, loaded.chunks, kept[i])
            extent = _including(extent, loaded)
            had_specials |= loaded.had_specials
        turn += at_once
    return extent, had_specials


def _load_steps(job: Job, steps: list[Int32], kept: Any = None) -> Iterator[Loaded]:
    """Start all the loads before any is awaited. L2 need not hold on to the `kept` steps."""
    places = [_place(job, step) for step in steps]
    policies = [cache_policy(evict_first=each) for each in kept] if kept else [None] * len(steps)
    started = [load.start_loading(job, *each) for each in zip(places, policies, strict=True)]
    return (load.finish_loading(job, *each) for each in zip(places, started, strict=True))


def _start_again(job: Job, turn: Int32, shelved: Int32) -> tuple[Place, list[Chunk]]:
    """Start to load a step of this CTA's own part, unless the shelf has it."""
    place = _place(job, select(turn >= shelved, cta() + turn * job.parts.value, job.steps))
    return place, load.start_loading(job, place, cache_policy(evict_first=True))


def _place(job: Job, step: Int32) -> Place:
    return job.nth_place(step * STEP_SPANS + own_span(), job.rows)


def _no_extent(spec: QuantizeSpec) -> Extent:
    """Under block scales only the peak counts, since a NaN spoils only its own block's scale."""
    return load.no_extent(spec)[: 1 if spec.recipe.has_tensor_scale else None]


def _including(extent: Extent, loaded: Loaded) -> Extent:
    return load.merged(extent, load.merged(*loaded.extents)[: len(extent)])


def _choose_scale(job: Job, extent: Extent) -> Any:
    """Choose the tensor's scale, which one thread of the launch also stores."""
    recipe, is_first = job.spec.recipe, (cta() == 0) & (thread() == 0)
    if recipe.has_tensor_scale:
        over = scales.float_scale(extent, recipe.element.largest * recipe.scale_type.largest)
        scales.put(4, job.tensor_scale, bits_of(over), is_first)
        return over
    scale = scales.choose(job.spec, extent)
    scales.put(4, job.scales, scale.stored, is_first)
    return scale


def _round(job: Job, place: Place, loaded: Loaded, scale: Any) -> None:
    if job.spec.recipe.has_tensor_scale:
        rounding.round_span(job, place, loaded, scale)
    else:
        rounding.store_codes(job, place, loaded, [scale] * CHUNKS)


@jit
def _pad_scales(job: Job) -> None:
    """Fill up each matrix's last tile of scales, one span of all its rows at a time.

    The last CTAs take the first spans, since they may have no part.
    """
    assert STEP_SPANS == TILE_ROWS
    ctas, covered = Int32(cute.arch.grid_dim()[0]), job.covered_rows
    number = ctas - 1 - cta()
    while (number < job.batches * job.spans.value) & (covered.value != job.rows.value):
        batch, span = job.spans.divmod(number)
        place = job.place((batch + 1) * covered.value - TILE_ROWS + own_span(), span, covered)
        if ~place.is_real:
            rounding.store_padding(job, place)
        number += ctas
