"""Brings each gate's sum and its up projection's into one lane, whatever their `GateOrder` is.

The rest of the epilogue sees every gated product as if its weight came in groups of 8 and 8.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from bwkernels.dsl import select
from bwkernels.gemm.spec.epilogue import Fusion
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import Piece

# A lane's next eight rows are two registers on, and its next eight columns four.
_STEPS = {"m": 2, "n": 4}


def read_in_groups(spec: KernelSpec, piece: Piece, read: Callable[[Piece], list[Any]]) -> list[Any]:
    """Read a piece. If gate and up lie in panels apart, put it together from a read of each."""
    along, columns = spec.signature.paneled, spec.warp_columns
    if not along:
        return read(piece)
    if along == "n":
        gate, apart, first = spec.in_result(piece), columns // 2, 0
    else:
        # The second MMA's sums follow the first's. Their 16 rows make two pieces, of 8 rows each.
        gate, apart, first = piece._replace(slab=0, row=0), columns, 2 * piece.slab
    parts, step = (read(gate), read(gate._replace(column=gate.column + apart))), _STEPS[along]
    starts = range(first, gate.registers, 4)
    return [value for i in starts for part in parts for value in part[i : i + step]]


def parted(
    fusion: Fusion, sums: list[Float32], up_first: Int32 | bool | None
) -> tuple[list[Float32], list[Float32]]:
    """Give the gate's sums and the up projection's, for the piece of the result that these make."""
    step = _STEPS[fusion.gated]
    pairs = [(sums[i], sums[i + step]) for i in range(len(sums)) if not i & step]
    if isinstance(up_first, bool):
        pairs = [pair[::-1] if up_first else pair for pair in pairs]
    elif up_first is not None:
        pairs = [_exchanged(up_first != 0, *pair) for pair in pairs]
    elif fusion.gate_order == "alternating" and fusion.gated == "m":
        pairs = [_unzipped(*pair, lanes=8, apart=4) for pair in pairs]
    elif fusion.gate_order == "alternating":
        # A lane holds both parts already, but of the columns t and t + 4 instead of 2t and 2t + 1.
        pairs = [_unzipped(*pair, lanes=4, apart=1) for pair in pairs]
        pairs = [x for both in zip(pairs[::2], pairs[1::2], strict=True) for x in _turned(*both)]
    return [gate for gate, _ in pairs], [up for _, up in pairs]


def _unzipped(first: Float32, second: Float32, lanes: int, apart: int) -> tuple[Float32, Float32]:
    """Of a sequence in which lane t holds the values t and t + lanes, give it 2t and 2t + 1.

    The lanes that take part are `apart` from each other. The two values that a lane wants are in an
    even and an odd lane, so two shuffles do if the odd lanes send theirs in the other order.
    """
    lane, mask = Int32(cute.arch.lane_idx()), (lanes - 1) * apart
    is_late = lane & (lanes // 2 * apart) != 0
    source = lane & ~mask | (lane & mask) << 1 & mask | select(is_late, apart, 0)
    sent = _exchanged(lane & apart != 0, first, second)
    got = [Float32(cute.arch.shuffle_sync(x, source ^ i * apart)) for i, x in enumerate(sent)]
    return _exchanged(is_late, *got)


def _exchanged(condition: Any, first: Float32, second: Float32) -> tuple[Float32, Float32]:
    return select(condition, second, first, Float32), select(condition, first, second, Float32)


def _turned(gates: tuple[Any, Any], ups: tuple[Any, Any]) -> list[tuple[Float32, Float32]]:
    return list(zip(gates, ups, strict=True))
