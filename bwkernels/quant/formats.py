"""The quantized formats, and the choices that each one leaves open.

A format, such as "mxfp8", fixes which elements share a scale. It may leave open the type of the
elements, the size of a block or the type of the scales. A `Recipe` settles those too.
"""

import operator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from bwkernels.quant import numbers
from bwkernels.quant.numbers import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E5M3,
    E8M0,
    INT4,
    INT8,
    UINT4,
    Number,
)

# "block" and "group" both have a scale for each run of elements along K. Block scales are bytes in
# the order in which Blackwell's MMA reads them. Group scales are floats, which the kernel applies.
Scaling = Literal["tensor", "row", "block", "group"]

WHOLE_ROW = -1  # The `block_size` of int4 with one group in each row, as GPTQ spells it.
INT4_MIDDLE = 8  # The zero point of a tensor that stores none.


class _Choices(NamedTuple):
    """What one format allows. The first entry of each tuple is the default."""

    scaling: Scaling
    elements: tuple[Number, ...]
    block_sizes: tuple[int, ...] = ()
    scale_types: tuple[Number, ...] = ()
    block_rows: int = 1


_FORMATS = {
    "fp8": _Choices("tensor", (E4M3, E5M2)),
    "fp6": _Choices("tensor", (E3M2, E2M3)),
    "fp4": _Choices("tensor", (E2M1,)),
    "fp8_row": _Choices("row", (E4M3, E5M2)),
    "int8_row": _Choices("row", (INT8,)),
    "mxfp8": _Choices("block", (E4M3, E5M2), (32,), (E8M0,)),
    "mxfp6": _Choices("block", (E3M2, E2M3), (32,), (E8M0,)),
    "mxfp4": _Choices("block", (E2M1,), (32,), (E8M0,)),
    "nvfp4": _Choices("block", (E2M1,), (16, 32), (E4M3, E5M3)),
    "fp8_group": _Choices("group", (E4M3, E5M2), (128,)),
    "fp8_block": _Choices("group", (E4M3, E5M2), (128,), block_rows=128),
    "int8_group": _Choices("group", (INT8,), (128,)),
    "int4": _Choices(
        "group",
        (INT4, UINT4),
        (128, 64, 32, WHOLE_ROW),
        (numbers.FLOAT32, numbers.BFLOAT16, numbers.FLOAT16),
    ),
}


@dataclass(frozen=True)
class Recipe:
    """A format with every choice made, which is all that it takes to read a tensor's bytes."""

    format: str
    scaling: Scaling
    element: Number
    block_size: int | None = None
    scale_type: Number | None = None  # None if the format's scales are always float32.
    block_rows: int = 1  # The rows that share one scale of a group.

    @property
    def zero_point(self) -> bool:
        """Whether each group has a zero point beside its scale."""
        return self.element.name == "uint4"

    def groups(self, k: int) -> int:
        """The number of scales that a row of `k` elements has, if they run along it."""
        if self.block_size is None or self.block_size == WHOLE_ROW:
            return 1
        return (k + self.block_size - 1) // self.block_size

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one more scale, for the whole tensor, multiplies all the block scales."""
        return self.format == "nvfp4"

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.scale_type is None else self.scale_type.dtype

    def spelled(self) -> tuple[str, str, int | None, str | None]:
        """The arguments of `choose` that give this recipe."""
        scale_type = None if self.scale_type is None else self.scale_type.name
        # With dynamic shapes, the compiler takes every integer for a symbol until it is an index.
        block_size = None if self.block_size is None else operator.index(self.block_size)
        return self.format, self.element.name, block_size, scale_type


def choose(
    format: str,
    element: str | torch.dtype | None = None,
    block_size: int | None = None,
    scale_type: str | torch.dtype | None = None,
    zero_point: bool = False,
) -> Recipe:
    """The recipe for a format, with the default for each choice that is None."""
    if not isinstance(format, str) or format not in _FORMATS:
        error = ValueError if isinstance(format, str) else TypeError
        raise error(f"format must be one of {', '.join(map(repr, _FORMATS))}, got {format!r}")
    choices = _FORMATS[format]
    elements = _with_zero_points(format) if _is_set(zero_point) else choices.elements
    number = _number("element", element, elements, format)
    if choices.block_sizes:
        size, scale = _block_size(block_size, choices.block_sizes, format), None
        if choices.scale_types:
            scale = _number("scale_type", scale_type, choices.scale_types, format)
        elif scale_type is not None:
            raise ValueError(
                f"scale_type must be None for {format}, whose scales are float32: got {scale_type}"
            )
        return Recipe(format, choices.scaling, number, size, scale, choices.block_rows)
    for name, value in (("block_size", block_size), ("scale_type", scale_type)):
        if value is not None:
            raise ValueError(f"{name} must be None for {format}, which has no blocks: got {value}")
    return Recipe(format, choices.scaling, number)


def _is_set(zero_point: Any) -> bool:
    if not isinstance(zero_point, bool):
        raise TypeError(f"zero_point must be True or False, got {type(zero_point).__name__}")
    return zero_point


def _with_zero_points(format: str) -> tuple[Number, ...]:
    if format != "int4":
        raise ValueError(f"zero_point must be False for {format}: only int4 can have zero points")
    return (UINT4,)


def _number(name: str, given: Any, allowed: tuple[Number, ...], format: str) -> Number:
    for number in allowed:
        if given is None or given == number.name or given == number.dtype != torch.uint8:
            return number
    error = ValueError if isinstance(given, (str, torch.dtype)) else TypeError
    names = " or ".join([repr(number.name) for number in allowed])
    raise error(f"{name} must be {names} for {format}, got {given!r}")


def _block_size(given: Any, allowed: tuple[int, ...], format: str) -> int:
    for size in allowed:
        if given is None or (isinstance(given, int) and given == size):
            return size
    error = ValueError if isinstance(given, int) else TypeError
    sizes = " or ".join([str(size) for size in allowed])
    meaning = " (a whole row)" if WHOLE_ROW in allowed else ""
    raise error(f"block_size must be {sizes}{meaning} for {format}, got {given!r}")
