"""The thin layer between our kernels and the CuTe DSL: the only module that touches MLIR."""

import ast
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar
from unittest import mock

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint8, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import builtin, cute_nvgpu, llvm
from cutlass._mlir_helpers import op
from cutlass.base_dsl.ast_preprocessor import DSLPreprocessor
from cutlass.cute.nvgpu import cpasync
from cutlass.cutlass_dsl import BaseDSL

if TYPE_CHECKING:  # The DSL's decorators lose the signature of what they decorate.
    F = TypeVar("F")

    def jit(function: F) -> F: ...
    def kernel(function: Any) -> Any: ...
else:
    from cutlass.cute import jit, kernel

__all__ = [
    "Registers",
    "TensorMap",
    "bit_length",
    "ceil_div",
    "divide",
    "jit",
    "kernel",
    "own_locations",
    "pinned",
    "ptx",
    "select",
    "target_arch",
    "wide",
]

_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def _accept_bare_decorators() -> None:
    """Make version 4.8 of the DSL recognise `@jit` and `@kernel`, as later versions do.

    The DSL parses a decorated function's source again, and 4.8 finds its decorator there only in
    the form `@something.jit`. It then deletes that decorator, so the "something" is never read.
    """
    find = DSLPreprocessor.get_dsl_decorator_index

    def find_any_form(preprocessor: Any, decorators: list[ast.expr]) -> Any:
        for i, node in enumerate(decorators):
            if isinstance(node, ast.Name) and node.id in ("jit", "kernel"):
                decorators[i] = ast.copy_location(ast.Attribute(node, node.id, ast.Load()), node)
        return find(preprocessor, decorators)

    DSLPreprocessor.get_dsl_decorator_index = find_any_form


if cutlass.__version__.startswith("4.8."):
    _accept_bare_decorators()


def ptx(
    text: str,
    *operands: Any,
    returns: Sequence[Any] = (),
    updates: Sequence[Any] = (),
    when: Boolean | bool | None = None,
    pure: bool = False,
) -> list[Any]:
    """Emit inline PTX and return its results.

    `$0`, `$1`, ... name the results first, one for each type in `returns` or each value in
    `updates` (which the instruction reads and rewrites in place), and then `operands`. A pointer
    stands for its address and a Python int for an Int32. `when` predicates the instruction.
    Unless it is `pure`, it keeps its place among memory accesses and other inline PTX.
    """
    inputs = [_scalar(operand) for operand in operands]
    types = [*returns, *(type(value) for value in updates)]
    if when is not None and when is not True:
        text = f"@${len(types) + len(inputs)} {text}"
        inputs.append(Boolean(when))
    constraints = ["=" + _constraint(kind) for kind in types]
    constraints += [_constraint(type(value)) for value in inputs]
    constraints += [str(len(returns) + tied) for tied in range(len(updates))]
    if not pure:
        constraints.append("~{memory}")

    members = [kind.mlir_type for kind in types]
    many = len(members) > 1
    result = llvm.inline_asm(
        llvm.StructType.get_literal(members) if many else next(iter(members), None),
        [_ir_value(value) for value in (*inputs, *updates)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
        loc=_caller(),
    )
    if many:
        return [
            kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(types)
        ]
    return [kind(result) for kind in types]


def pinned(value: Int32) -> Int32:
    """Keep a value that all lanes share in a uniform register. A whole warp calls this.

    The assembler would rather derive it from the kernel's parameters in every turn of a loop, but
    it does not repeat a shuffle.
    """
    return Int32(cute.arch.shuffle_sync(value, 0))


def _scalar(operand: Any) -> Any:
    if isinstance(operand, cute.Pointer):
        return operand.toint()
    if isinstance(operand, bool):
        return Boolean(operand)
    if isinstance(operand, int):
        return Int32(operand)
    return Float32(operand) if isinstance(operand, float) else operand


def _ir_value(scalar: Any) -> ir.Value:
    """`ir_value` is slow even for what is a value already, and an epilogue has ten thousand."""
    return scalar.value if isinstance(scalar.value, ir.Value) else scalar.ir_value()


def _constraint(kind: Any) -> str:
    return "f" if kind is Float32 else _CONSTRAINTS[kind.width]


def _caller() -> ir.Location:
    """The line to blame in a fault report: the kernel's own, not that of a wrapper it called."""
    frame: FrameType = sys._getframe(1)
    wrappers = (__name__, "bwkernels.sync", "cutlass", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(wrappers):
        frame = frame.f_back
    return ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)


@contextlib.contextmanager
def own_locations() -> Iterator[None]:
    """Give the DSL's operations the line that `ptx` gives its own.

    The DSL would look up each one's column and source text too, which takes a fifth of a compile.
    """

    def located(given: ir.Location | None) -> ir.Location | None:
        return _caller() if given is None and ir.Context.current is not None else given

    with mock.patch.object(op, "_get_caller_frame_info", lambda: None), op.loc_transform(located):
        yield


def target_arch() -> str:
    """What the kernel being traced is compiled for, such as "sm_100a"."""
    return str(BaseDSL._get_dsl().get_arch_enum().name)


def select(condition: Any, if_true: Any, if_false: Any, kind: Any = Int32) -> Any:
    """`if_true if condition else if_false`, without a branch."""
    if isinstance(condition, bool):
        return kind(if_true if condition else if_false)
    return kind(cutlass.select_(condition, kind(if_true), kind(if_false)))


def divide(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """`divmod` of non-negative numbers. The DSL's signed `%` varies with its version."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, Int32(value) - quotient * divisor


def ceil_div(value: Int32, divisor: Any) -> Int32:
    """For a positive value."""
    return divide(value - 1, divisor)[0] + 1


def wide(index: Int32) -> Int64:
    """An index in 64 bits. It is not negative, so no instruction is spent on its sign."""
    return Int64(Uint32(index))


def bit_length(value: Int32) -> Int32:
    """As Python's, for a non-negative number. It works on the host too."""
    return 32 - Int32(llvm.intr_ctlz(value.ir_value(), is_zero_poison=False))


@dataclass(frozen=True)
class Registers:
    """Values that change inside a loop.

    The DSL silently drops an assignment to an attribute made in a dynamic loop. A register tensor
    is safe there, and compiles to the same code as loop-carried values.
    """

    tensor: cute.Tensor

    @classmethod
    def holding(cls, *values: Any, kind: Any = Int32) -> "Registers":
        registers = cls(cute.make_rmem_tensor(len(values), kind))
        registers.set(*values)
        return registers

    def get(self, span: slice = slice(None)) -> list[Any]:
        kind = self.tensor.element_type
        return [kind(self.tensor[i]) for i in range(cute.size(self.tensor))[span]]

    def set(self, *values: Any) -> None:
        for i, value in enumerate(values):
            self.tensor[i] = self.tensor.element_type(value)


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor: encoded on the host, and handed to the kernel as a grid constant."""

    atom: cute.CopyAtom

    @classmethod
    def tiled(
        cls,
        address: Int64,
        element: Any,
        extents: Sequence[Any],
        strides: Sequence[Int64],
        box: tuple[int, int],
        *,
        swizzle_chunk: int | None = 16,
        padded: bool = False,
    ) -> "TensorMap":
        """Dimensions run from the contiguous one outwards; `strides` are those of the others.

        The box covers the first two. Its lines are swizzled over their whole width, in chunks of
        `swizzle_chunk` bytes. If `padded`, each 16 narrow elements are spread over 16 bytes.
        """
        pointer = cute.make_ptr(element, address, cutlass.AddressSpace.gmem, assumed_align=16)
        shape = tuple(Int32(extent) for extent in extents)
        tensor = cute.make_tensor(pointer, cute.make_layout(shape, stride=(1, *strides)))
        line_bytes = box[0] * (8 if padded else element.width) // 8
        chunks = line_bytes // swizzle_chunk if swizzle_chunk else 1
        # The bits that number a chunk are XORed with those that number a row of 128 bytes.
        first_bit = (swizzle_chunk or 16).bit_length() - 1
        swizzle = cute.make_swizzle(chunks.bit_length() - 1, first_bit, 7 - first_bit)
        staged = cute.make_composed_layout(swizzle, 0, cute.make_layout(box))
        # The descriptor is the same for loads, multicast loads and stores.
        load = cpasync.CopyBulkTensorTileG2SOp()
        container = Uint8 if padded else None
        atom, _ = cpasync.make_tiled_tma_atom(load, tensor, staged, box, internal_type=container)
        return cls(atom)

    def with_lines(self, lines: Int32) -> "TensorMap":
        """On the host: the same map, with a box of this many lines.

        The DSL takes a box only at compile time, so this rewrites the byte that holds it, the 57th.
        """
        return self._edited(7, lambda word: word & ~0xFF | Int64(lines - 1))

    def with_planes(self, third: int, fourth: Int32 | int) -> "TensorMap":
        """On the host: the same map, with a box of this extent in two more dimensions."""
        extents = Int64(fourth - 1) << 16 | (third - 1) << 8
        return self._edited(7, lambda word: word & ~0xFFFF00 | extents)

    def with_gaps(self) -> "TensorMap":
        """On the host: the same map, for a tensor with unmapped memory between its parts.

        CUTLASS clears one bit of the map for tensors under 128 KiB, to avoid illegal accesses. The
        parts may be that small although the whole seems large, so this always clears it.
        """
        return self._edited(1, lambda word: word & ~(1 << 21))

    def _edited(self, index: int, change: Callable[[Int64], Int64]) -> "TensorMap":
        (atom,) = cutlass.extract_mlir_values(self.atom)
        words = ir.Type.parse("!llvm.struct<(struct<(array<16 x i64>)>)>")
        encoded = builtin.unrealized_conversion_cast([words], [atom])
        word = Int64(llvm.extractvalue(Int64.mlir_type, encoded, [0, 0, index]))
        encoded = llvm.insertvalue(encoded, change(word).ir_value(), [0, 0, index])
        atom = builtin.unrealized_conversion_cast([atom.type], [encoded])
        return TensorMap(cutlass.new_from_mlir_values(self.atom, [atom]))

    def address(self) -> Int64:
        kind = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<128>>")
        executable = cute_nvgpu.atom_make_exec_tma(self.atom._trait.value)
        return cute_nvgpu.get_tma_desc_addr(kind, executable).toint()
