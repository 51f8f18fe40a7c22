"""What every walk ends with: a thread rounds the chunks that it has loaded, and stores them."""

from typing import Any

from cutlass import Int32, const_expr, range_constexpr

from bwkernels.dsl import jit
from bwkernels.quantizer.device import codes, load, scales
from bwkernels.quantizer.device.agreement import across_lanes
from bwkernels.quantizer.device.job import CHUNKS, Job, Place
from bwkernels.quantizer.device.load import Loaded
from bwkernels.quantizer.device.scales import Scale
from bwkernels.quantizer.spec import CHUNK, SPAN, SPAN_THREADS


@jit
def store_codes(job: Job, place: Place, loaded: Loaded, chosen: list[Scale]) -> None:
    """`chosen` has a scale for each chunk."""
    for chunk in range_constexpr(CHUNKS):
        codes.store(job, place, chunk, loaded.chunks[chunk], chosen[chunk])
    if const_expr(job.spec.recipe.element.has_nan):  # noqa: SIM102
        if loaded.had_specials:
            codes.mend_specials(job, place)


def round_span(job: Job, place: Place, loaded: Loaded, tensor_scale: Any = None) -> None:
    """Quantize a span whose scales reach no further than it does."""
    spec = job.spec
    extents = [load.merged(*loaded.extents)] if spec.reach == SPAN else loaded.extents
    lanes = min(spec.reach // CHUNK, SPAN_THREADS)
    chosen = [scales.choose(spec, across_lanes(each, lanes), tensor_scale) for each in extents]
    _store_span_scales(job, place, chosen)
    store_codes(job, place, loaded, [chosen[0], chosen[-1]])


def store_padding(job: Job, place: Place) -> None:
    """Write the scales of a span whose row only fills up a tile of swizzled scales."""
    _store_span_scales(job, place, [Scale(Int32(0))] * CHUNKS)


def _store_span_scales(job: Job, place: Place, chosen: list[Scale]) -> None:
    for chunk, scale in enumerate(chosen):
        column = place.column(chunk)
        scales.store(job, place, column, scale, column & (job.spec.reach - 1) == 0)
