"""Hopper's warpgroup MMA: the instructions."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Float32, Int32, Int64

from bwkernels.dsl import ptx
from bwkernels.gemm.elements import Element, bits
from bwkernels.gemm.parts.operand import Descriptor, Stages
from bwkernels.gemm.parts.types import PTX_TYPES, registers
from bwkernels.gemm.sm90.spec import MMA_M, Sm90Spec

_SWIZZLE_BITS = {16: 0, 128: 1 << 62, 64: 2 << 62, 32: 3 << 62}


def descriptor(buffers: Stages, stage: Int32, offset: Int32 | int = 0) -> Descriptor:
    return buffers.descriptor(stage, _SWIZZLE_BITS[buffers.layout.swizzle], offset)


def sum_type(spec: Sm90Spec) -> Any:
    return Int32 if spec.acc_dtype == torch.int32 else Float32


def start(
    spec: Sm90Spec, a: Int64 | Sequence[Int32], b: Int64, sums: list[Any], *, accumulate: bool
) -> list[Any]:
    """Start one MMA, as wide as `sums`. `a` is a descriptor, or a fragment of four registers."""
    count, types = len(sums), spec.signature
    sources = [*a, b] if isinstance(a, Sequence) else [a, b]
    a_text = registers(count, 4) if types.converts else f"${count}"
    a_dtype = types.b_dtype if types.converts else types.a_dtype
    text = (
        f"wgmma.mma_async.sync.aligned.m{MMA_M}n{2 * count}k{spec.mma_k}"
        f".{PTX_TYPES[spec.acc_dtype]}.{_name(a_dtype)}.{_name(types.b_dtype)} "
        f"{registers(0, count)}, {a_text}, ${count + len(sources) - 1}, "
        f"{', '.join(map(str, [int(accumulate), *_immediates(spec)]))};"
    )
    # Given new registers, the assembler starts a run before the last is added, and spills.
    if accumulate or spec.promotes:
        return ptx(text, *sources, updates=sums)
    return ptx(text, *sources, returns=[sum_type(spec)] * count)


def fence(written: Sequence[Any] = ()) -> list[Any]:
    """Earlier accesses to the MMAs' registers come first, as does what computes `written`."""
    return ptx("wgmma.fence.sync.aligned;", updates=written)


def commit() -> None:
    ptx("wgmma.commit_group.sync.aligned;")


def wait_for_all_but_last() -> None:
    ptx("wgmma.wait_group.sync.aligned 1;")


def wait(sums: list[Any]) -> list[Any]:
    """Naming the registers keeps the compiler from moving their readers above the wait."""
    return ptx("wgmma.wait_group.sync.aligned 0;", updates=sums)


def _name(element: Element) -> str:
    return "tf32" if element == torch.float32 else PTX_TYPES[element]


def _immediates(spec: Sm90Spec) -> list[int]:
    """Floating-point operands have signs, and 16-bit ones in shared memory can be transposed."""
    types = spec.signature
    signs = [1, 1] if spec.acc_dtype.is_floating_point else []
    operands = (types.a_dtype, types.a_k_major), (types.b_dtype, types.b_k_major)
    return signs + [int(not k_major) for element, k_major in operands if bits(element) == 16]
