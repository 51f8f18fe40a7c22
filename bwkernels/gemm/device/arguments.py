"""A launch's arguments, as the compiled launcher reads them on the host."""

from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int64, cute

from bwkernels.gemm.spec.arguments import Scratch, Sizes, Strides
from bwkernels.gemm.spec.kernel import KernelSpec


class Tensor(NamedTuple):
    """One tensor of a launch: where it starts, and how to step through it."""

    address: Int64
    strides: Strides


@dataclass(frozen=True)
class Arguments:
    """All the run-time values of a launch. Numbers and tensors are known by their names."""

    numbers: dict[str, Float32]
    scratch: Scratch
    tensors: dict[str, Tensor]
    sizes: Any  # `Sizes`, with an Int64 in each field.
    result_sizes: Any  # The same, but that lengths are the result's: gating halves some.
    stack_lines: tuple[Int64, ...] = ()  # Of each part, if the weight is a stack.

    @classmethod
    def read(cls, spec: KernelSpec, address: Int64) -> "Arguments":
        """Read the words in the order that `bwkernels.gemm.spec.arguments` describes."""
        places = count(0, 8)

        def word(kind: Any = Int64) -> Any:
            return cute.make_tensor(cute.make_ptr(kind, address + next(places)), 1)[0]

        def record(kind: Any) -> Any:
            return kind(*(word() for _ in kind._fields))

        numbers = {name: Float32(word(Float64)) for name in spec.number_names}
        scratch = record(Scratch)
        addresses = {name: word() for name in spec.tensor_names}
        tensors = {name: Tensor(start, record(Strides)) for name, start in addresses.items()}
        sizes = record(Sizes)
        if not (gated := spec.signature.gated):
            lines = tuple(word() for _ in range(spec.signature.stacked))
            return cls(numbers, scratch, tensors, sizes, sizes, lines)
        halved = {x: spec.halved_place(0, getattr(sizes, x))[1] for x in ("width", "taper")}
        halved[gated] = word()
        tensors = {name: x._replace(address=x.address + word()) for name, x in tensors.items()}
        return cls(numbers, scratch, tensors, sizes, sizes._replace(**halved))
