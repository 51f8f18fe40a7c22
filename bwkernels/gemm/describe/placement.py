"""Where a kernel finds each operand and its scales, once whatever must be copied is."""

import dataclasses
import math
from dataclasses import dataclass, field

import torch

from bwkernels.gemm.backend import must_be_k_major
from bwkernels.gemm.describe.block_scales import place_blocks, regrouping
from bwkernels.gemm.describe.copies import (
    Matrix,
    Transfer,
    address,
    misalignment,
    place_across_k,
    place_along_k,
    place_operand,
    place_zeros,
)
from bwkernels.gemm.describe.operands import (
    Operand,
    block_scale_of,
    data_of,
    element_of,
    is_decoded,
    scales_sums,
)
from bwkernels.gemm.describe.weight_scales import realignment, records_of, weight_scale_of
from bwkernels.gemm.spec.elements import BlockScale, Element, Narrow, bits
from bwkernels.gemm.spec.epilogue import Input
from bwkernels.gemm.spec.layout import round_up
from bwkernels.gemm.spec.weight_scales import WeightScale
from bwkernels.quant import storage
from bwkernels.quant.tensor import QuantizedTensor
from bwkernels.runtime.targets import Target

_NOTHING = Matrix((1, 1), (0, 0), torch.uint8)
SPREAD_ALIGNMENT = 32  # What TMA needs to spread fp6 or fp4 to one element in a byte.


@dataclass(frozen=True)
class Placed:
    """One operand as the kernel will find it.

    Each matrix has the shape (..., rows, K) or broadcasts to it, and its strides count elements.
    """

    element: Element
    data: Matrix
    k_major: bool
    copies: dict[str, Transfer] = field(default_factory=dict)  # By `Request.tensors`' names.
    scale: tuple[Input, Matrix] | None = None  # The float32 scales, which the epilogue applies.
    block_scale: BlockScale | None = None
    blocks: Matrix = _NOTHING  # Only the strides of its batch dimensions mean anything.
    regroup: Transfer | None = None  # What lets its batches become rows, if that is worth it.
    can_fold: bool = True  # Whether they may, which they may not if rows share their scales.
    # If it is decoded on chip, its data is described in bytes, and `blocks` are its records.
    weight_scale: WeightScale | None = None

    @property
    def bits(self) -> int:
        """The size of what its data's strides count."""
        return 8 if self.weight_scale else bits(self.element)


def place(a: Operand, b: Operand, arch: str) -> tuple[Placed, Placed]:
    k, types = a.shape[-1], (element_of(a), element_of(b))
    narrowest = min(map(bits, types))
    decodes = is_decoded(a, b) or is_decoded(b, a)
    # These have no form of depth 1.
    if k == 0 and (narrowest < 8 or block_scale_of(a) or scales_sums(a, b) or decodes):
        return _as_zeros("a", a), _as_zeros("b", b)
    if is_decoded(b, a):
        return _place("a", a, k, False), _place_decoded("b", b)
    if is_decoded(a, b):
        return _place_decoded("a", a), _place("b", b, k, False)
    depth = storage.padded_depth(k, narrowest) if narrowest < 8 else k
    return (
        _place("a", a, depth, must_be_k_major(arch, *types)),
        _place("b", b, depth, must_be_k_major(arch, types[1], types[0])),
    )


def copied_along_k(b: Operand, placed: Placed, reason: str, *, dense: bool = False) -> Placed:
    """Place `b` anew, in a K-major copy."""
    matrix = _in_bytes(data_of(b)) if placed.weight_scale else geometry("b", b)
    copy = place_along_k(matrix, placed.data.shape[-1], reason, dense=dense)
    copies = placed.copies | {"b": copy}
    return dataclasses.replace(placed, data=copy.padded, k_major=True, copies=copies)


def place_lines(name: str, operand: Operand, *, k_major: bool, gathered: bool) -> Placed:
    """Place an operand of a product that gathers, where lines must run in the given direction."""
    matrix, element = geometry(name, operand), element_of(operand)
    lines, chunk = matrix if k_major else matrix.transposed(), 16 // matrix.dtype.itemsize
    reason = (
        misalignment(lines) and "the index must lead from one contiguous, aligned line to another"
    )
    if gathered and (lines.shape[-1] % chunk or lines.strides[-2] // chunk >= 2**28):
        reason = "gathered lines must be whole chunks of 16 bytes, less than 2**32 bytes apart"
    if reason is None:
        placed = Placed(element, matrix, k_major)
    elif k_major:
        copy = place_along_k(matrix, round_up(matrix.shape[-1], chunk), reason, dense=False)
        data = dataclasses.replace(copy.padded, shape=matrix.shape)
        placed = Placed(element, data, True, {name: copy})
    else:
        copy = place_across_k(matrix, reason)
        placed = Placed(element, copy.padded.transposed(), False, {name: copy})
    return _with_scales(name, operand, placed) if isinstance(operand, QuantizedTensor) else placed


def _place(name: str, operand: Operand, depth: int, only_k_major: bool) -> Placed:
    element = element_of(operand)
    if isinstance(element, Narrow) and isinstance(operand, QuantizedTensor):
        data, k_major, copy = _place_packed(name, operand, depth)
    else:
        data, k_major, copy = place_operand(geometry(name, operand), depth, only_k_major)
    placed = Placed(element, data, k_major, {name: copy} if copy else {})
    return _with_scales(name, operand, placed) if isinstance(operand, QuantizedTensor) else placed


def _place_decoded(name: str, weight: QuantizedTensor) -> Placed:
    matrix = _in_bytes(weight.stored.data)
    data, _, copy = place_operand(matrix, matrix.shape[-1], only_k_major=True)
    copies: dict[str, Transfer | None] = {name: copy, f"{name}.scales": realignment(weight)}
    return Placed(
        element_of(weight),
        data,
        k_major=True,
        copies={part: each for part, each in copies.items() if each is not None},
        scale=tensor_scale_of(name, weight),
        blocks=records_of(weight),
        weight_scale=weight_scale_of(weight),
    )


def _in_bytes(data: torch.Tensor) -> Matrix:
    return Matrix.of(data) if data.dim() > 1 else Matrix.of(data).with_unit_dimension(0)


def _as_zeros(name: str, operand: Operand) -> Placed:
    data, k_major, copy = place_zeros(
        dataclasses.replace(geometry(name, operand), dtype=torch.bfloat16)
    )
    return Placed(torch.bfloat16, data, k_major, {name: copy})


def geometry(name: str, operand: Operand) -> Matrix:
    """Describe an operand as (..., rows, K), with the strides of the tensor that stores it."""
    if isinstance(operand, QuantizedTensor):
        data = operand.stored.data
        matrix = Matrix.of(data, (*data.shape[:-1], operand.k))
        transposed = operand.transposed != (name == "b")
    else:
        matrix, transposed = Matrix.of(operand), name == "b"
    if operand.dim() == 1:
        return matrix.with_unit_dimension(0)
    return matrix.transposed() if transposed else matrix


def _with_scales(name: str, operand: QuantizedTensor, placed: Placed) -> Placed:
    scales = operand.stored.scales
    if scales_sums(operand):  # `sum_scales` describes these, which are never copied.
        return dataclasses.replace(placed, can_fold=operand.recipe.block_rows == 1)
    if operand.recipe.scaling == "tensor":
        return dataclasses.replace(placed, scale=_scale(f"{name}.scales"))
    if (block_scale := block_scale_of(operand)) is None:
        return dataclasses.replace(placed, scale=_row_scale(name, "scales", scales))
    blocks, copy = place_blocks(operand, placed.data, block_scale.block)
    return dataclasses.replace(
        placed,
        copies=placed.copies | ({f"{name}.scales": copy} if copy else {}),
        scale=tensor_scale_of(name, operand),
        block_scale=block_scale,
        blocks=blocks,
        regroup=regrouping(operand, placed.data, block_scale.block),
    )


def tensor_scale_of(name: str, operand: QuantizedTensor) -> tuple[Input, Matrix] | None:
    """The epilogue's input for the second scale of nvfp4, of which each row may have its own."""
    if (scale := operand.tensor_scale) is None:
        return None
    return (
        _row_scale(name, "tensor_scale", scale) if scale.dim() else _scale(f"{name}.tensor_scale")
    )


def _row_scale(name: str, part: str, scales: torch.Tensor) -> tuple[Input, Matrix]:
    rows = Matrix.of(scales) if scales.dim() > 1 else _NOTHING
    # `scaled_mm` also takes them in bfloat16.
    return Input(f"{name}.{part}", scales.dtype, "m" if name == "a" else "n", is_scale=True), rows


def _scale(name: str) -> tuple[Input, Matrix]:
    return Input(name, torch.float32, "", is_scale=True), _NOTHING


def _place_packed(
    name: str, operand: QuantizedTensor, depth: int
) -> tuple[Matrix, bool, Transfer | None]:
    width, matrix = operand.recipe.element.bits, geometry(name, operand)
    shape = (*matrix.shape[:-1], depth)
    turned = operand.dim() > 1 and operand.transposed != (name == "b")
    reason = _packed_misfit(operand.stored.data, width, depth)
    if turned:
        reason = f"it is not packed along K, and the MMA cannot transpose {operand.element}"
    if reason is None:
        strides = (*(stride * 8 // width for stride in matrix.strides[:-1]), 1)
        return Matrix(shape, strides, matrix.dtype), True, None
    repack = _Repack(reason, width, operand.k if turned else None, depth)
    return Matrix.dense(shape, torch.uint8), True, repack


def _packed_misfit(data: torch.Tensor, width: int, depth: int) -> str | None:
    if data.shape[-1] * 8 < depth * width:
        return f"its type needs K padded to {depth}"
    matrix = Matrix.of(data if data.dim() > 1 else data[None])
    step = math.lcm(SPREAD_ALIGNMENT, width)  # A stride must be whole elements, too.
    if matrix.strides[-1] != 1 or (matrix.shape[-2] > 1 and matrix.strides[-2] == 0):
        return "its bytes do not lie in separate, contiguous rows"
    if address(data) % SPREAD_ALIGNMENT:
        return f"its address is no multiple of {SPREAD_ALIGNMENT} bytes"
    if any(stride % step for stride in matrix.strides[:-1]):
        return f"a stride of it is no multiple of {step} bytes"
    return None


@dataclass(frozen=True)
class _Repack:
    """Makes fp6 or fp4 data dense, padded, and packed along K."""

    reason: str
    width: int
    turn: int | None  # If it is to be transposed, the elements in each of its present rows.
    depth: int

    def __call__(self, tensor: torch.Tensor, target: Target) -> torch.Tensor:
        packed = tensor.view(torch.uint8)
        if self.turn is None:
            return storage.padded_to(packed, self.depth * self.width // 8).contiguous()
        codes = storage.unpack(packed, self.width)[..., : self.turn].mT
        return storage.pack(storage.padded_to(codes, self.depth), self.width)
