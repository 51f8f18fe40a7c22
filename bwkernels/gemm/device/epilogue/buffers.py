"""Moves a piece between a warp's registers and a buffer in shared memory that TMA can copy.

In registers a piece is in the order of an MMA's fragment: value i of lane t is at row
t // 4 + 8 (i // 2 % 2) and column 8 (i // 4) + 2 (t % 4) + i % 2. Narrower values are packed two or
four to a word. A piece of only 8 rows leaves out the values of the other 8. In a buffer the piece
lies as in the result, line after line, with TMA's swizzle.
"""

from collections.abc import Iterator
from typing import Any

import torch
from cutlass import Float32, Int32, cute

from bwkernels.dsl import ptx
from bwkernels.gemm.device.types import PTX_TYPES, registers
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import PIECE_ROWS, Piece


def memory_order(spec: KernelSpec, of_m: Any, of_n: Any) -> tuple[Any, Any]:
    """Put first the one of two values that belongs to the result's contiguous dimension."""
    return (of_n, of_m) if spec.signature.out_n_major else (of_m, of_n)


def swizzled(line: Int32, byte: Int32, line_bytes: int) -> Int32:
    """Apply TMA's swizzle, which XORs the number of a 128-byte row into that of a 16-byte chunk."""
    start = line * line_bytes
    return start + (byte ^ (((start >> 7) & max(line_bytes // 16 - 1, 0)) << 4))


def packed(dtype: torch.dtype, values: list[Any]) -> list[Any]:
    """Round a piece's values, and pack them into the 32-bit words that are stored.

    A value that is too large for fp8 becomes the largest that it has.
    """
    if dtype.itemsize == 4:
        return values
    count, text = 2, f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    if dtype.itemsize == 1:
        opcode = f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32"
        halves = f"{opcode} a, $2, $1; {opcode} b, $4, $3;"
        count, text = 4, f"{{ .reg .b16 a, b; {halves} mov.b32 $0, {{a, b}}; }}"
        values = values + values[: len(values) % 4]  # The smallest piece has only two.
    groups = (values[i : i + count] for i in range(0, len(values), count))
    return [ptx(text, *group, returns=[Int32], pure=True)[0] for group in groups]


def put(spec: KernelSpec, buffer: Int32, width: int, size: int, words: list[Any]) -> None:
    """Write a piece of this width, whose elements have `size` bytes."""
    if size == 1:
        _put_bytes(spec, buffer, width, words)
        return
    first = 0
    for offset, count in _accesses(spec, width, size):
        opcode = _opcode(spec, "st", size, count)
        ptx(
            f"{opcode} [$0], {registers(1, count)};", buffer + offset, *words[first : first + count]
        )
        first += count


def get(spec: KernelSpec, buffer: Int32, width: int, size: int) -> list[Any]:
    """Read a piece: as float32 values if `size` is 4, and otherwise as packed words."""
    kind, words = Float32 if size == 4 else Int32, []
    for offset, count in _accesses(spec, width, size):
        text = f"{_opcode(spec, 'ld', size, count)} {registers(0, count)}, [${count}];"
        words += ptx(text, buffer + offset, returns=[kind] * count)
    return words


def _put_bytes(spec: KernelSpec, buffer: Int32, width: int, words: list[Any]) -> None:
    """`stmatrix` would want four neighbouring bytes from each lane, which holds only two."""
    count = 2 if spec.signature.out_n_major else 1
    for number, address in enumerate(_byte_addresses(spec, buffer, width)):
        word, byte = divmod(number * count, 4)
        ptx(f"st.shared.b{8 * count} [$0], $1;", address, words[word] >> 8 * byte)


def _byte_addresses(spec: KernelSpec, buffer: Int32, width: int) -> list[Int32]:
    offsets = [offset for offset, _ in _accesses(spec, width, 1)]
    if not spec.signature.out_n_major:
        return [buffer + offset for offset in offsets]
    # Within a line, the swizzle makes each address the first one XOR a constant. So one register
    # serves a line, where the compiler would otherwise keep one for each store.
    piece, lines = Piece(0, 0, 0, width, spec.piece_height), dict[int, Int32]()
    places = [piece.place(i) for i in range(0, piece.registers, 2)]
    for (down, _), offset in zip(places, offsets, strict=True):
        lines.setdefault(down, buffer + offset)
    return [lines[down] ^ right for down, right in places]


def _opcode(spec: KernelSpec, action: str, size: int, count: int) -> str:
    if size == 4:
        return f"{action}.shared.v2.b32" if count == 2 else f"{action}.shared.b32"
    transposed = "" if spec.signature.out_n_major else ".trans"
    return f"{action}matrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16"


def _accesses(spec: KernelSpec, width: int, size: int) -> Iterator[tuple[Int32, int]]:
    """Give this lane's offset for each instruction that moves a piece, and its words or bytes."""
    piece = Piece(0, 0, 0, width, spec.piece_height)
    lane, words = Int32(cute.arch.lane_idx()), piece.registers * size // 4
    line_bytes = memory_order(spec, piece.height, width)[0] * size
    if size == 2:
        # Each word is an 8 × 8 matrix. Lanes 8i to 8i + 7 point at the lines of the i-th.
        count = min(words, 4)
        for i in range(0, words, count):
            if piece.height == PIECE_ROWS:
                column, row = 4 * i + ((lane >> 4) * 8 if count == 4 else 0), lane & 8
            else:
                column, row = 8 * i + (lane & 8 * (count - 1)), 0
            along, line = memory_order(spec, row, column)
            yield swizzled(line + (lane & 7), along * 2, line_bytes), count
        return
    count = 2 if spec.signature.out_n_major else 1
    for i in range(0, piece.registers, count):
        down, right = piece.place(i)
        row, column = (lane >> 2) + down, right + 2 * (lane & 3)
        along, line = memory_order(spec, row, column)
        yield swizzled(line, along * size, line_bytes), count
