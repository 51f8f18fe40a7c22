"""Finds the scales of a quantized stack, in which each part has tensors of its own.

Such a stack is the MMA's A, and no CTA's rows reach from one part into the next. So whatever reads
the scales is built once for each part, and a tile takes the one that holds its rows.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

from cutlass import Boolean, Int32, Int64

from bwkernels.dsl import select
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.spec.stack import part_name

_Reader = TypeVar("_Reader")


@dataclass(frozen=True)
class Parts:
    """A value for each part of a stack."""

    values: tuple[Any, ...]
    starts: tuple[Int32, ...]  # The first line of each part but the first.

    @classmethod
    def of(cls, arguments: Arguments, values: tuple[Any, ...]) -> "Parts":
        return cls(values, tuple(map(Int32, accumulate(arguments.stack_lines[:-1]))))

    def at(self, line: Int32) -> tuple[Any, Int32]:
        """Give the value of the part that holds a line of the stack, and the line's place in it."""
        found, before = self.values[0], Int32(0)
        for value, start in zip(self.values[1:], self.starts, strict=True):
            found, before = _either(line >= start, (value, start), (found, before))
        return found, line - before


def for_each_part(
    stacked: Callable[..., _Reader], build: Callable[[Arguments], _Reader], arguments: Arguments
) -> _Reader:
    """Build a reader of b's scales. A stack gets the subclass `stacked`, which adds `parts`."""
    if not arguments.stack_lines:
        return build(arguments)
    readers = tuple(build(_alone(arguments, *each)) for each in enumerate(arguments.stack_lines))
    return stacked(**vars(readers[0]), parts=Parts.of(arguments, readers))


def _alone(arguments: Arguments, number: int, lines: Int64) -> Arguments:
    """The arguments of a launch in which this part is all of b."""
    own = part_name(number)
    renamed = {name.replace(own, "b"): x for name, x in arguments.tensors.items() if own in name}
    sizes = arguments.sizes._replace(m=lines)
    tensors = arguments.tensors | renamed
    return Arguments(arguments.numbers, arguments.scratch, tensors, sizes, sizes)


def _either(condition: Boolean, one: Any, other: Any) -> Any:
    """`select` for records of run-time integers. Their constants are the same in both."""
    if isinstance(one, Int32 | Int64):
        return select(condition, one, other, type(one))
    if type(one) is tuple:
        return tuple(_either(condition, *pair) for pair in zip(one, other, strict=True))
    if not dataclasses.is_dataclass(one) or isinstance(one, type):
        return one
    names = [field.name for field in dataclasses.fields(one)]
    return type(one)(*(_either(condition, getattr(one, x), getattr(other, x)) for x in names))
