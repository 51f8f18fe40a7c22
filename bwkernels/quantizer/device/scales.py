"""Choose a scale from an extent, step for step as `bwkernels.quant` does, and store it."""

from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int16, Int32, Int64

from bwkernels.dsl import ceil_div, divide, ptx, select
from bwkernels.gemm.device.types import PTX_TYPES
from bwkernels.quant.formats import INT4_MIDDLE
from bwkernels.quantizer.device.arithmetic import (
    BIAS,
    MANTISSA_BITS,
    bits_of,
    f32,
    float_of,
    narrow_code,
)
from bwkernels.quantizer.device.job import Job, Place, wide
from bwkernels.quantizer.device.load import Extent
from bwkernels.quantizer.spec import SPAN, TILE_ROWS, QuantizeSpec

_LEAST_SCALE = 2.0**-126
_NANS = {torch.float32: 0x7FC00000, torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}  # PyTorch's.
_TILE_COLUMNS = 4


class Scale(NamedTuple):
    """One scale, as it is stored and as the elements are brought into range by it."""

    stored: Int32  # Its bits.
    divisor: Any = None  # The elements are divided by this,
    factor: Any = None  # or multiplied by this, which is a power of two.
    zero: Any = None  # The code of int4 that stands for 0, as a float.
    is_usable: Any = True  # If it is not, every code is 0.


def choose(spec: QuantizeSpec, extent: Extent, tensor_scale: Any = None) -> Scale:
    recipe = spec.recipe
    is_lost = False if recipe.element.has_nan else extent[-1] != 0
    if recipe.format == "int4":
        return _for_int4(recipe, [float_of(each) for each in extent[:-1]], is_lost)
    if recipe.has_tensor_scale:
        return _under(tensor_scale, recipe, float_of(extent[0]), is_lost)
    if spec.is_swizzled:
        return _power_of_two(recipe, extent[0], is_lost)
    scale = float_scale(extent, recipe.element.largest)
    return Scale(select(is_lost, _NANS[torch.float32], bits_of(scale)), scale)


def float_scale(extent: Extent, largest: float) -> Float32:
    """The scale that takes the peak to `largest`, and never takes that back to infinity."""
    scale = f32("max", f32("div.rn", float_of(extent[0]), largest), _LEAST_SCALE)
    overflows = f32("mul.rn", scale, largest) > torch.finfo(torch.float32).max
    scale = select(overflows, f32("mul.rn", scale, 1 - 2.0**-23), scale, Float32)
    return select(extent[0] != 0, scale, 1.0, Float32)


def _power_of_two(recipe: Any, peak: Int32, is_lost: Any) -> Scale:
    code = (peak >> MANTISSA_BITS) - recipe.element.greatest_exponent
    code = select(code < 0, 0, code)
    return Scale(select(is_lost, 0xFF, code), factor=float_of((2 * BIAS - code) << MANTISSA_BITS))


def _under(tensor_scale: Float32, recipe: Any, peak: Float32, is_lost: Any) -> Scale:
    """A narrow block scale, which `tensor_scale` multiplies."""
    kind = recipe.scale_type
    wanted = f32("div.rn", f32("div.rn", peak, recipe.element.largest), tensor_scale)
    if kind.name == "e4m3":
        (pair,) = ptx(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", 0.0, wanted, returns=[Int16], pure=True
        )
        code, nan = Int32(pair), 0x7F
    else:
        code, nan = narrow_code(wanted, kind, is_signed=False), 0xFF
    # Shifted into a float32's fields, a code has its value but for the difference of the biases.
    shifted = float_of(code << (MANTISSA_BITS - kind.mantissa_bits))
    step = f32(
        "mul.rn", f32("mul.rn", shifted, 2.0 ** (BIAS - 1 + kind.least_exponent)), tensor_scale
    )
    is_usable = (code != 0) & ~is_lost
    return Scale(
        select(is_lost, nan, code), select(is_usable, step, 1.0, Float32), is_usable=is_usable
    )


def _for_int4(recipe: Any, reaches: list[Float32], is_lost: Any) -> Scale:
    dtype, steps = recipe.scale_dtype, recipe.element.largest
    if recipe.zero_point:
        half_span = f32("add.rn", *(f32("mul.rn", reach, 0.5) for reach in reaches))
        wanted = f32("mul.rn", f32("div.rn", half_span, steps), 2.0)
    else:
        wanted = f32("div.rn", reaches[0], steps)
    least = 2.0**-24 if dtype == torch.float16 else _LEAST_SCALE
    wanted = f32("min", f32("max", wanted, least), torch.finfo(dtype).max)
    is_zero = f32("max", reaches[0], reaches[-1]) == 0.0
    bits, scale = _rounded(dtype, select(is_zero, 1.0, wanted, Float32))
    zero = Float32(INT4_MIDDLE)
    if recipe.zero_point:
        zero = f32("min", f32("cvt.rni.f32", f32("div.rn", reaches[1], scale)), steps)
    return Scale(select(is_lost, _NANS[dtype], bits), scale, zero=zero)


def _rounded(dtype: torch.dtype, value: Float32) -> tuple[Int32, Float32]:
    """The bits and the value of a positive number, once it is rounded to `dtype`."""
    if dtype == torch.float32:
        return bits_of(value), value
    kind = PTX_TYPES[dtype]
    (bits,) = ptx(f"cvt.rn.{kind}.f32 $0, $1;", value, returns=[Int16], pure=True)
    return Int32(bits), ptx(f"cvt.f32.{kind} $0, $1;", bits, returns=[Float32], pure=True)[0]


def store(job: Job, place: Place, column: Int32, scale: Scale, when: Any) -> None:
    """Store the scale that covers this column of the thread's row."""
    spec = job.spec
    group = divide(column, spec.reach)[0] if spec.reach else Int32(0)
    if spec.is_swizzled:
        put(1, job.scales + _swizzled(job, place, group), scale.stored, when & place.is_covered)
    elif spec.recipe.format == "int4":
        _store_pair(job, place, group, scale, when & place.is_real)
    else:
        put(4, job.scales + 4 * _float_index(job, place), scale.stored, when & place.is_real)


def put(size: int, address: Int64, bits: Int32, when: Any) -> None:
    ptx(f"st.global.u{8 * size} [$0], $1;", address, bits, when=when)


def _row_of_tiles(job: Job, place: Place) -> Int64:
    """The row of tiles that holds the place, counted over all matrices."""
    return wide(divide(place.batch * job.covered_rows.value + place.row, TILE_ROWS)[0])


def _swizzled(job: Job, place: Place, group: Int32) -> Int64:
    across = job.spans.value * (SPAN // job.spec.reach // _TILE_COLUMNS)
    tile = _row_of_tiles(job, place) * wide(across) + wide(group >> 2)
    within = (place.row & 31) * 16 + (place.row >> 5 & 3) * 4 + (group & 3)
    return tile * (TILE_ROWS * _TILE_COLUMNS) + wide(within)


def _float_index(job: Job, place: Place) -> Int64:
    if job.spec.walk == "tile":
        return _row_of_tiles(job, place) * wide(job.spans.value) + wide(place.span)
    if job.spec.walk == "span":  # The scales of one span lie together, over all rows.
        return wide(place.span) * wide(job.batches * job.rows.value) + job.line(place)
    return job.line(place)


def _store_pair(job: Job, place: Place, group: Int32, scale: Scale, when: Any) -> None:
    """A scale of int4 lies beside its zero point, or else beside that of the next group."""
    spec, dtype = job.spec, job.spec.recipe.scale_dtype
    groups = ceil_div(job.k, spec.reach) if spec.reach else Int32(1)
    when &= group < groups
    if spec.recipe.zero_point:
        pairs, pair, half = groups, group, Int32(0)
        second, has_second = _rounded(dtype, scale.zero)[0], when
    else:
        pairs, pair, half = (groups + 1) >> 1, group >> 1, group & 1
        second, has_second = Int32(0), when & (group + 1 == groups) & (half == 0)  # It is padding.
    matrix = wide(place.batch) * wide(pairs) + wide(pair)
    index = (matrix * wide(job.rows.value) + wide(place.row)) * 2 + wide(half)
    address = job.scales + index * dtype.itemsize
    put(dtype.itemsize, address, scale.stored, when)
    put(dtype.itemsize, address + dtype.itemsize, second, has_second)
