"""Blackwell's MMA, for one CTA and for a pair."""

from typing import TYPE_CHECKING

import numpy as np

from bwkernels.emulator import floats, matrices, mma_shape
from bwkernels.emulator.decoder import Decoder, Registers, instruction
from bwkernels.emulator.faults import require
from bwkernels.emulator.instructions.tcgen05 import TensorCore, group_ctas, take_group
from bwkernels.emulator.matrices import Operand
from bwkernels.emulator.mma_shape import Form, MmaShape
from bwkernels.emulator.ordering import Access, Proxy
from bwkernels.emulator.tensor_memory import ALL_128_LANES
from bwkernels.emulator.values import Array, distinct
from bwkernels.emulator.warp import Warp

if TYPE_CHECKING:
    from bwkernels.emulator.cluster import Cta

_FIRST_16_OF_EACH_32 = sum(0xFFFF << 32 * quarter for quarter in range(4))


def _take_form(d: Decoder) -> Form:
    group, kind = take_group(d), d.take_matching(r"kind::\w+").removeprefix("kind::")
    if kind not in mma_shape.KINDS:
        raise d.unknown("the kind of ")
    if kind == "i8":
        d.needs(100)
    d.ignore(r"collector::\w+::\w+")
    block = 0
    if d.take("block_scale"):
        size = d.take("block16", "block32", "scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
        block = 16 if size in ("block16", "scale_vec::4X") else 32
    return Form(kind, group, bool(d.take("ws")), block, d.symbols.chip.capability)


def _from_shared(cta: "Cta", encoded: int, operand: Operand, access: Access) -> Array:
    descriptor = matrices.tcgen05_descriptor(encoded, cta.cluster.grid.chip.capability)
    require(
        (descriptor.atom == 32) == (operand.mn_major and operand.bits == 32),
        "transposed 32-bit operands, and only those, take the swizzle with 32-byte atoms",
    )
    return matrices.read_operand(cta.shared, descriptor, operand, access)


def _cells(
    cta: "Cta", shape: MmaShape, address: int, count: int, access: Access
) -> tuple[Array | slice, slice]:
    """The index of `count` columns of tensor memory, in the lanes that this shape uses."""
    lane, column = address >> 16, address & 0xFFFF
    whole = len(shape.lanes) == 128
    require(lane in ((0,) if whole else (0, 16)), f"this MMA cannot start at lane {lane}")
    cta.tensor.touch(
        ALL_128_LANES if whole else _FIRST_16_OF_EACH_32 << lane, column, count, access
    )
    return slice(None) if whole else shape.lanes + lane, slice(column, column + count)


def _from_tensor(cta: "Cta", shape: MmaShape, address: int, access: Access) -> Array:
    """A, with a copy of its rows for each fold."""
    a = shape.a
    require(not a.mn_major, "A in tensor memory cannot be transposed")
    words = cta.tensor.data[_cells(cta, shape, address, a.k * a.bits // 32, access)]
    raw = np.ascontiguousarray(words).view(np.uint8)
    # A padded e2m1 sits in bits 2 to 5 of its byte.
    return matrices.decode_elements(raw >> 2 if a.type_name == "e2m1" else raw, a.type_name)


def _scales(cta: "Cta", shape: MmaShape, side: int, address: int, access: Access) -> Array:
    """By quarter of the lanes, row and k. Row r is in lane r % 32 and column r // 32 of each."""
    rows = shape.a.rows if side == 0 else shape.b.rows * shape.form.group // shape.folds
    per_row, first = shape.a.k // shape.form.scale_block, shape.scale_bytes[side]
    require(first % per_row == 0, f"{per_row} scales a row cannot start at byte {first}")
    columns = -(-rows // 32)
    words = cta.tensor.data[_cells(cta, shape, address, columns, access)]
    codes = np.ascontiguousarray(words).view(np.uint8).reshape(4, 32, columns, 4)
    codes = codes.swapaxes(1, 2).reshape(4, -1, 4)[:, :rows, first : first + per_row]
    return floats.decode(codes, shape.scale_type).repeat(shape.form.scale_block, axis=2)


def _product(
    cta: "Cta", shape: MmaShape, a: Array, b: Array, scales: list[int], access: Access
) -> Array:
    """One CTA's share of the product, indexed as the accumulator is: by lane and column."""
    b_folds = np.split(b, shape.folds)
    if not scales:
        a_folds = np.split(a, shape.folds) if len(a) > shape.a.rows else [a] * shape.folds
        parts = list(map(matrices.multiply, a_folds, b_folds))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    a_scales, b_scales = (_scales(cta, shape, i, at, access) for i, at in enumerate(scales))
    parts = []
    for quarter in range(4):
        fold, row = divmod(32 * quarter, shape.a.rows)
        scaled = a[32 * quarter % len(a) :][:32] * a_scales[quarter, row : row + 32]
        parts.append(matrices.multiply(scaled, b_folds[fold] * b_scales[quarter]))
    return np.concatenate(parts)


@instruction("tcgen05.mma")
def mma(d: Decoder) -> None:
    form, a_in_tensor = _take_form(d), d.operands[1].startswith("[")
    addresses = [d.address(0), d.address(1 if a_in_tensor else f"[{d.operands[1]}]")]
    addresses += [d.address(i) for i in (4, 5) if form.scale_block]
    b_slot, bits_slot = d.source(2, "b64"), d.source(3)
    rest = d.operands[6 if form.scale_block else 4 :]
    disabled = d.sources(rest.pop(0)) if rest[0].startswith("{") else []
    keep = d.source(rest.pop(0), "pred")
    disabled += [d.source(operand, "b64") for operand in rest]

    def issue(
        warp: Warp, keeps: bool, bits: int, b_at: int, d_at: int, a_at: int, *scales: int
    ) -> None:
        shape, ctas = mma_shape.decode(form, bits), group_ctas(warp, form.group)
        event = warp.unit(TensorCore).pipelined()
        read, write = (Access(warp, d.site, event, Proxy.TENSOR, w) for w in (False, True))
        for cta in ctas:
            cta.must_outlive(read)
        b = np.concatenate([_from_shared(cta, b_at, shape.b, read) for cta in ctas])
        for cta in ctas:
            if a_in_tensor:
                a = _from_tensor(cta, shape, a_at, read)
            else:
                a = _from_shared(cta, a_at, shape.a, read)
            product = _product(cta, shape, -a if shape.negated else a, b, list(scales), read)
            if keeps:
                _cells(cta, shape, d_at, product.shape[1], read)
            cells = _cells(cta, shape, d_at, product.shape[1], write)
            previous = cta.tensor.data[cells] if keeps else None
            cta.tensor.data[cells] = matrices.accumulate(
                product, previous, shape.d_type, shape.saturates
            )

    def run(warp: Warp, r: Registers) -> None:
        if any(np.any(r[slot]) for slot in set(disabled)):
            raise d.unknown("output masks or a scaled accumulator, as in ")
        operands = [r[bits_slot], r[b_slot], *[address(r) for address in addresses]]
        for values, lanes in distinct(operands, warp.mask):
            issue(warp, bool(r[keep] & lanes), *values)

    d.emit(run)
