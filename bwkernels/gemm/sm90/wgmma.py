"""Hopper's warpgroup MMA: the instructions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from cutlass import Float32, Int32, Int64

from bwkernels.dsl import divide, pinned, ptx
from bwkernels.gemm.device.load.operand import Descriptor, Stages
from bwkernels.gemm.device.types import PTX_TYPES, registers
from bwkernels.gemm.sm90.spec import MMA_M, Sm90Spec
from bwkernels.gemm.spec.elements import Element, bits

_SWIZZLE_BITS = {16: 0, 128: 1 << 62, 64: 2 << 62, 32: 3 << 62}
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


def descriptor(buffers: Stages, stage: Int32, offset: Int32 | int = 0) -> Descriptor:
    return buffers.descriptor(stage, _mode_bits(buffers), offset)


def _mode_bits(buffers: Stages) -> int:
    return _SWIZZLE_BITS[buffers.layout.swizzle]


@dataclass(frozen=True)
class Trim:
    """What the loop over K needs of a trimmed tile's width, worked out once.

    The MMAs of a narrow stage are too short to hide that work.
    """

    case: Int32  # The width's place in `spec.widths`.
    b: Stages
    b_start: Int32  # The low word of the first stage's descriptor,
    b_step: Int32  # and what each further stage adds to it.

    @classmethod
    def of(cls, spec: Sm90Spec, b: Stages, width: Int32) -> "Trim | None":
        if not spec.max_trim:
            return None
        case = _case_of(spec, width)
        return cls(pinned(case), b, pinned(b.low_word()), pinned(b.stage_bytes >> 4))

    def of_tile(self, spec: Sm90Spec, width: Int32) -> "Trim":
        """A tapered tile has other MMAs, but lies in the same stages."""
        return replace(self, case=pinned(_case_of(spec, width))) if spec.tapers else self

    def describe(self, stage: Int32) -> Descriptor:
        return self.b.descriptor_from(self.b_start + stage * self.b_step, _mode_bits(self.b))


def _case_of(spec: Sm90Spec, width: Int32) -> Int32:
    step = spec.widths[0] - spec.widths[1] if spec.max_trim else spec.width_step
    return divide(spec.tile[1] - width, step)[0]


def sum_type(spec: Sm90Spec) -> Any:
    return Int32 if spec.acc_dtype == torch.int32 else Float32


def start(
    spec: Sm90Spec, a: Int64 | Sequence[Int32], b: Int64, sums: list[Any], *, accumulate: bool
) -> list[Any]:
    """Start one MMA, as wide as `sums`. `a` is a descriptor, or a fragment of four registers."""
    count = len(sums)
    sources = [*a, b] if isinstance(a, Sequence) else [a, b]
    a_text = registers(count, 4) if isinstance(a, Sequence) else f"${count}"
    text = _mma(spec, 0, 2 * count, a_text, f"${count + len(sources) - 1}", accumulate)
    # Given new registers, the assembler starts a run before the last is added, and spills.
    if accumulate or spec.promotes:
        return ptx(text, *sources, updates=sums)
    return ptx(text, *sources, returns=[sum_type(spec)] * count)


def start_stage(
    spec: Sm90Spec,
    a: Descriptor,
    b: Descriptor,
    sums: list[Any],
    width: Int32,
    *,
    accumulate: bool,
    case: Int32 | None = None,
) -> list[Any]:
    """Fence, start and commit all the MMAs of a stage, on the first `width` columns of `sums`.

    An MMA's N is part of its opcode, so there is a sequence for each width, and a jump to it.
    `case` is that sequence's number, if a `Trim` has worked it out already.
    """
    sources = [a.start, b.start]
    mmas = list(product(range(0, spec.tile[2], spec.mma_k), enumerate(spec.slab_rows)))

    def sequence(n: int) -> str:
        # Worked out before the jump, the descriptors would overflow the uniform registers.
        lines = ["{", ".reg .b64 a, b;", _FENCE]
        b_panel_bytes = spec.b.trimmed_panel_bytes(n)
        for k, (slab, row) in mmas:
            lines += [
                f"add.s64 a, ${len(sums)}, {spec.a.offset(row, k) >> 4};",
                f"add.s64 b, ${len(sums) + 1}, {spec.b.offset(0, k, b_panel_bytes) >> 4};",
                _mma(spec, slab * spec.tile[1] // 2, n, "a", "b", accumulate or k > 0),
            ]
        return "\n".join([*lines, _COMMIT, "}"])

    text = _switch(f"${len(sums) + len(sources)}", [sequence(n) for n in spec.widths])
    sources.append(_case_of(spec, width) if case is None else case)
    if accumulate:
        return ptx(text, *sources, updates=sums)
    return ptx(text, *sources, returns=[sum_type(spec)] * len(sums))


def _switch(index: str, cases: list[str]) -> str:
    if len(cases) == 1:
        return cases[0]
    labels = [f"case{i}" for i in range(len(cases))]
    lines = [f"cases: .branchtargets {', '.join(labels)};", f"brx.idx.uni {index}, cases;"]
    lines += [f"{label}:\n{case}\nbra.uni done;" for label, case in zip(labels, cases, strict=True)]
    return "\n".join(["{", *lines, "done:", "}"])


def _mma(spec: Sm90Spec, first_sum: int, n: int, a: str, b: str, accumulate: bool) -> str:
    types = spec.signature
    a_dtype = types.b_dtype if types.converts else types.a_dtype
    return (
        f"wgmma.mma_async.sync.aligned.m{MMA_M}n{n}k{spec.mma_k}"
        f".{PTX_TYPES[spec.acc_dtype]}.{_name(a_dtype)}.{_name(types.b_dtype)} "
        f"{registers(first_sum, n // 2)}, {a}, {b}, "
        f"{', '.join(map(str, [int(accumulate), *_immediates(spec)]))};"
    )


def fence(written: Sequence[Any] = ()) -> list[Any]:
    """Earlier accesses to the MMAs' registers come first, as does what computes `written`."""
    return ptx(_FENCE, updates=written)


def commit() -> None:
    ptx(_COMMIT)


def wait_for_all_but_last() -> None:
    ptx("wgmma.wait_group.sync.aligned 1;")


def wait(sums: list[Any]) -> list[Any]:
    """Wait for all MMAs. Naming the sums keeps the compiler from reading them any earlier."""
    return ptx("wgmma.wait_group.sync.aligned 0;", updates=sums)


def _name(element: Element) -> str:
    return "tf32" if element == torch.float32 else PTX_TYPES[element]


def _immediates(spec: Sm90Spec) -> list[int]:
    """Floating-point operands have signs, and 16-bit ones in shared memory can be transposed."""
    types = spec.signature
    signs = [1, 1] if spec.acc_dtype.is_floating_point else []
    operands = (types.a_dtype, types.a_k_major), (types.b_dtype, types.b_k_major)
    return signs + [int(not k_major) for element, k_major in operands if bits(element) == 16]
