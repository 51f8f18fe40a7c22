"""`Program`: what an epilogue computes from each sum, as a list of operators. Plain Python.

A program's arguments are the sum, or its gate and its up part, and then the extras. It has one
output for each tensor that the kernel writes. It is nothing but its text, so equal programs share
a kernel wherever they came from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bwkernels.gemm.spec.activations import FORMULAS
from bwkernels.gemm.spec.operators import OPERATORS
from bwkernels.gemm.spec.steps import Spelling, Step, constant


class Term:
    """A value in a program that is being built: an operator, applied to terms and numbers."""

    def __init__(self, operator: str, *operands: "Term | float") -> None:
        self.operator, self.operands = operator, operands

    def __add__(self, other: "Term | float") -> "Term":
        return Term("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return Term("sub", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return Term("mul", self, other)


def call(operator: str, *operands: Term | float) -> Term:
    """Apply one of `OPERATORS`."""
    if operator not in OPERATORS:
        raise ValueError(f"a program has no operator {operator!r}")
    return Term(operator, *operands)


@dataclass(frozen=True)
class Program:
    """A pointwise function on float32, such as SwiGLU's "2: silu x0; mul x2 x1 -> x3".

    The text gives the number of arguments, the operations and the outputs. The values x0, x1, ...
    are the arguments and then the result of each operation.
    """

    text: str

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: int) -> "Program":
        """Call `function` on `Term`s, and keep what its result, or each of its results, needs."""
        given = [Term("an argument") for _ in range(arguments)]
        results = function(*given)
        results = results if isinstance(results, Sequence) else (results,)
        names = {term: f"x{i}" for i, term in enumerate(given)}
        operations: dict[str, str] = {}  # From an operation's text to its result's name.

        def name_of(value: Term | float) -> str:
            return names[value] if isinstance(value, Term) else repr(float(value))

        waiting = [result for result in reversed(results) if isinstance(result, Term)]
        while waiting:
            term = waiting[-1]
            if missing := [x for x in term.operands if isinstance(x, Term) and x not in names]:
                waiting += reversed(missing)
            elif waiting.pop() not in names:
                text = " ".join([term.operator, *map(name_of, term.operands)])
                names[term] = operations.setdefault(text, f"x{arguments + len(operations)}")
        return cls(f"{arguments}: {'; '.join(operations)} -> {' '.join(map(name_of, results))}")

    @cached_property
    def arguments(self) -> int:
        return int(self.text.partition(":")[0])

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.text.rpartition("->")[2].split())

    @cached_property
    def cost(self) -> int:
        """How many PTX instructions it takes for one element."""
        return Spelling(self.formula, self.arguments, 1).instructions

    def formula(self, *arguments: Step) -> tuple[Step, ...]:
        """The instructions that compute each output."""
        return self._interpreted(arguments, lambda name, *x: OPERATORS[name](*x), constant)

    def applied_to(self, *arguments: Term | float) -> tuple[Term | float, ...]:
        """Apply it within a larger program that is being built."""
        return self._interpreted(arguments, Term, float)

    def _interpreted(
        self, arguments: Sequence[Any], apply: Callable[..., Any], number: Callable[[float], Any]
    ) -> tuple[Any, ...]:
        values = list(arguments)

        def value_of(word: str) -> Any:
            return values[int(word[1:])] if word[0] == "x" else number(float(word))

        for operation in self.text.partition(":")[2].rpartition("->")[0].split(";"):
            if words := operation.split():
                values.append(apply(words[0], *map(value_of, words[1:])))
        return tuple(map(value_of, self.outputs))


NAMED = {name: Program(f"1: {name} x0 -> x1") for name in FORMULAS}
NAMED["relu2"] = Program("1: relu x0; pow x1 2.0 -> x2")
# Each gated activation is one of those, applied to the gate, times the up part.
GATE_OF = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
GATED = {name: Program(f"2: {gate} x0; mul x2 x1 -> x3") for name, gate in GATE_OF.items()}


def as_program(activation: str | Program) -> Program:
    return (NAMED | GATED)[activation] if isinstance(activation, str) else activation
