"""What the epilogue computes, and from which tensors. Plain Python.

    activation(alpha * scales * sums + addends, *extras)

A gated activation takes two such values, from the gate's columns of the product and from the up
projection's. An activation may have several outputs, each of which is stored. The whole formula
becomes one `Program`, and the device code only fetches that program's arguments and runs it.

`ADDENDS` lists the tensors that a caller can have added. The checks, the launch, the device code,
autocast and the gradients all work from that table, and know no addend by its name.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from bwkernels.gemm.spec import elements
from bwkernels.gemm.spec.program import Program, Term, as_program, call
from bwkernels.gemm.spec.softmax import Softmax

# The dimensions of the result along which a tensor varies: it holds one value for the whole
# result, one for each row, one for each column, or one for each element.
Along = Literal["", "m", "n", "mn"]

# How a gated product's weight lies in a tile. One that is contiguous along K comes in "groups" of 8
# gate rows and 8 up rows. Otherwise gate and up are "alternating" if they are so in memory, or else
# each fills whole "panels".
GateOrder = Literal["groups", "alternating", "panels"]

NUMBERS = ("alpha", "beta")  # The arguments of `gemm` that reach the epilogue as run-time floats.


def extra_name(number: int) -> str:
    return f"extras[{number}]"


def output_name(number: int) -> str:
    return f"more_outs[{number - 1}]" if number else "out"


def up_name(name: str) -> str:
    """Name the up projection's counterpart of a tensor: "b.scales" gives "b_up.scales"."""
    argument, dot, rest = name.partition(".")
    return f"{argument}_up{dot}{rest}"


class Addend(NamedTuple):
    """An argument of `gemm` that is added to the product."""

    name: str
    along: Along  # A vector has the shape (M,) or (N,). A matrix broadcasts to the result.
    factor: str | None = None  # The number that multiplies it. If that is 0, it is not read.


# Exported programs hold this order, so a new addend goes at the end.
ADDENDS = (
    Addend("bias", "n"),
    Addend("c", "mn", factor="beta"),
)


@dataclass(frozen=True)
class Input:
    """A tensor that one kernel's epilogue reads: an addend, an operand's scales, or an extra."""

    name: str  # As in `Request.tensors`.
    dtype: torch.dtype
    along: Along
    is_scale: bool = False
    factor: str | None = None
    # Whether it is a matrix that TMA can read, contiguous along the same dimension as the result.
    is_tiled: bool = False
    is_extra: bool = False  # Whether it is an argument of the activation.
    part: Literal["", "gate", "up"] = ""  # The half of a gated product that it is for, if only one.

    def swapped(self) -> "Input":
        return dataclasses.replace(self, along=_turned(self.along))


@dataclass(frozen=True)
class Fusion:
    """What an epilogue does beyond rounding. Every fusion includes `alpha`, which is free.

    The inputs are applied in their order, which a swap keeps, so that it changes no bits.
    """

    inputs: tuple[Input, ...] = ()
    activation: str | Program | None = None
    softmax: Softmax | None = None  # It comes last, and its records are the last input.
    extras: tuple[str, ...] = ()  # Each names an input, or else a number.
    outputs: int = 1
    gated: Along = ""  # The dimension of the MMA along which gate and up alternate, if any.
    gate_order: GateOrder = "groups"
    # If the result is stored as `fp8_group`, the type that it is rounded to first.
    quantized_from: torch.dtype | None = None
    has_factor: bool = True  # Not in a copy of the epilogue that knows the sums' factor to be 1.

    @property
    def number_names(self) -> tuple[str, ...]:
        """The run-time floats, in the order of `Request.numbers`."""
        tensors = {each.name for each in self.inputs}
        return *NUMBERS, *(name for name in self.extras if name not in tensors)

    @property
    def parts(self) -> tuple[str, ...]:
        """The values of `Input.part` for which the product has a sum."""
        return ("gate", "up") if self.gated else ("",)

    def folded_scales(self, part: str) -> tuple[Input, ...]:
        """The scales that make one factor with alpha: the single ones, and then the last vector.

        That factor is worked out before a vector is spread over a piece, while it has few values.
        """
        scales = [each for each in self._inputs_of(part) if each.is_scale]
        vectors = [each for each in scales if each.along]
        return *(each for each in scales if not each.along), *vectors[-1:]

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """The inputs and numbers that `program` takes, after each part's sum and its factor."""
        inputs = (x.name for part in self.parts for x in self._unfolded(part))
        factors = (each.factor for each in self.inputs if each.factor)
        return tuple(dict.fromkeys([*inputs, *factors, *self.extras]))

    @cached_property
    def program(self) -> Program:
        """The whole formula, from the sums to the value of each output."""
        count = len(self.parts)

        def formula(*terms: Term) -> Sequence[Term | float]:
            named = dict(zip(self.arguments, terms[2 * count :], strict=True))
            values: Sequence[Term | float] = [
                self._linear(part, terms[i], terms[count + i], named)
                for i, part in enumerate(self.parts)
            ]
            if self.activation is not None:
                extras = [named[name] for name in self.extras]
                values = as_program(self.activation).applied_to(*values, *extras)
            if self.quantized_from in (torch.bfloat16, torch.float16):
                return [call(f"nearest_{elements.name(self.quantized_from)}", values[0])]
            return values

        return Program.of(formula, 2 * count + len(self.arguments))

    def _linear(self, part: str, value: Term, factor: Term, named: dict[str, Term]) -> Term:
        """What the activation receives of one sum."""
        inputs = self._unfolded(part)
        while inputs and inputs[0].is_scale:
            value *= named[inputs.pop(0).name]
        if inputs and inputs[0].factor is None:  # One fma scales the sum and adds this.
            value = call("fma", value, factor, named[inputs.pop(0).name])
        elif self.has_factor:
            value *= factor
        for each in inputs:
            term = named[each.name]
            value = call("fma", term, named[each.factor], value) if each.factor else value + term
        return value

    def _inputs_of(self, part: str) -> list[Input]:
        read = self.inputs[:-1] if self.softmax else self.inputs
        return [each for each in read if each.part in ("", part) and not each.is_extra]

    def _unfolded(self, part: str) -> list[Input]:
        return [each for each in self._inputs_of(part) if each not in self.folded_scales(part)]

    @property
    def a_scale(self) -> str | None:
        """Whether the caller's a has a scale for the "tensor", one for each "row", or none."""
        return self._scale_of("a.")

    @property
    def b_scale(self) -> str | None:
        return self._scale_of("b.")

    def swapped(self) -> "Fusion":
        inputs = tuple(each.swapped() for each in self.inputs)
        return dataclasses.replace(self, inputs=inputs, gated=_turned(self.gated))

    def _scale_of(self, prefix: str) -> str | None:
        scales = (each for each in self.inputs if each.name.startswith(prefix))
        return next(("row" if each.along else "tensor" for each in scales), None)


def _turned(along: Along) -> Along:
    return "n" if along == "m" else "m" if along == "n" else along
