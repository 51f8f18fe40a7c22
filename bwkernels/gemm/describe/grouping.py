"""What `offs` and a gathering index change in a call: its checks, its shape and its operands.

A grouped product is described as a batched one, with a batch for each group. The tensors that have
the ragged dimension are shared by all groups, so their stride from batch to batch is 0.
"""

import dataclasses
from typing import NamedTuple

import torch

from bwkernels.gemm.backend import must_be_k_major
from bwkernels.gemm.config import check_flag
from bwkernels.gemm.describe import operands
from bwkernels.gemm.describe.copies import Matrix
from bwkernels.gemm.describe.placement import Placed, place, place_lines
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.spec.signature import Ragged, Signature
from bwkernels.quant.stored import check_dense
from bwkernels.quant.tensor import QuantizedTensor

# By the numbers of dimensions of a and b.
_FORMS: dict[tuple[int, int], Ragged] = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}
# The dimension of each operand that is ragged in each form, and so may be gathered.
_RAGGED_AXES = {"m": {"a": -2}, "n": {"b": -1}, "k": {"a": -1, "b": -2}}


class Grouping(NamedTuple):
    """The run-time values that only a grouped launch has."""

    offset_bytes: int = 0
    zeroes_tail: bool = False
    source_lines: int = 0  # Those that a gathered operand has to pick from.


def ragged_of(request: Request) -> Ragged:
    """The dimension that `offs` cuts into groups, or "" without it."""
    return "" if request.offs is None else _FORMS[request.a.dim(), request.b.dim()]


def check_tensors(request: Request) -> None:
    if request.offs is not None:
        _check_vector("offs", request.offs, (torch.int32, torch.int64))
    for name, index in _indices(request).items():
        _check_vector(f"{name}_index", index, (torch.int32,))


def check_form(request: Request) -> None:
    """Raise what is wrong with the way the arguments go together, whatever the sizes are."""
    check_flag("zero_tail", request.zero_tail)
    indices = _indices(request)
    if request.offs is None:
        if indices:
            raise ValueError(f"{next(iter(indices))}_index needs offs")
        return
    if (request.a.dim(), request.b.dim()) not in _FORMS:
        raise ValueError(
            "with offs, one of a and b must have two dimensions and the other two or three, "
            f"got {tuple(request.a.shape)} and {tuple(request.b.shape)}"
        )
    ragged = ragged_of(request)
    if request.is_gated and indices and ragged != "m":
        raise ValueError(f"a gated product cannot gather along {ragged.upper()}")
    if len(indices) > 1:
        raise ValueError("a_index and b_index cannot both be given")
    for name in indices:
        if name not in _RAGGED_AXES[ragged]:
            raise ValueError(f"{name}_index gathers along {ragged.upper()}, which {name} lacks")
    gathers_scales = ragged != "k" and operands.scales_sums(request.a, request.b)
    for name in _RAGGED_AXES[ragged] if ragged == "k" else indices:
        if isinstance(getattr(request, name), QuantizedTensor) and not gathers_scales:
            raise TypeError(f"{name} cannot be quantized if it is gathered, or if offs cuts K")


def operand_shapes(request: Request) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a and b, once gathered."""
    shapes = {"a": list(request.a.shape), "b": list(request.b.shape)}
    for name, index in _indices(request).items():
        axis = _RAGGED_AXES[ragged_of(request)][name]
        if index.shape[0] and not shapes[name][axis]:
            raise ValueError(f"{name}_index has entries, but {name} has nothing for them to pick")
        shapes[name][axis] = index.shape[0]
    return tuple(shapes["a"]), tuple(shapes["b"])


def result_shape(request: Request, ungrouped: tuple[int, ...]) -> tuple[int, ...]:
    """From the shape of `a @ b`, give that of the grouped product."""
    if request.offs is None:
        return ungrouped
    groups = request.offs.shape[0]
    if len(ungrouped) == 2:
        return groups, *ungrouped
    if groups != ungrouped[0]:
        raise ValueError(f"offs must have an end for each of {ungrouped[0]} groups, got {groups}")
    if not groups and all(ungrouped[1:]):
        raise ValueError("offs must have at least one group")
    return ungrouped[1:]


def without_empty_sums(request: Request) -> Request:
    """A ragged K of 0 has only empty groups, which are the batches of an ordinary product."""
    if ragged_of(request) != "k" or operand_shapes(request)[0][-1]:
        return request
    assert isinstance(request.a, torch.Tensor) and isinstance(request.b, torch.Tensor)
    return request._replace(
        a=request.a[:, :0], b=request.b[:0], offs=None, a_index=None, b_index=None
    )


def place_operands(request: Request, arch: str) -> tuple[Placed, Placed]:
    """Place a and b. An index picks lines, so those must run across the ragged dimension."""
    given, indices = {"a": request.a, "b": request.b}, _indices(request)
    if indices and ragged_of(request) == "k":
        types = operands.element_of(request.a), operands.element_of(request.b)
        if must_be_k_major(arch, *types):
            raise TypeError(f"on {arch}, an index cannot gather along the K of {types[0]}")
        a, b = (place_lines(x, given[x], k_major=False, gathered=x in indices) for x in given)
        return a, b
    placed = dict(zip(given, place(request.a, request.b, arch), strict=True))
    for name in indices if request.a.shape[-1] else ():
        placed[name] = place_lines(name, given[name], k_major=True, gathered=True)
    return placed["a"], placed["b"]


def matrices(request: Request) -> dict[str, tuple[Matrix, str, int]]:
    """The offsets and the index, as vectors along K, which a swap leaves alone."""
    given = {"offs": request.offs} | {f"{name}_index": x for name, x in _indices(request).items()}
    return {
        name: (Matrix.of(vector).with_unit_dimension(1), "k", 8 * vector.itemsize)
        for name, vector in given.items()
        if vector is not None
    }


def grouped(request: Request, signature: Signature) -> tuple[Signature, Grouping]:
    """Add to a call's signature what its groups fix, and give their run-time values."""
    if request.offs is None:
        return signature, Grouping()
    ragged, gathered = ragged_of(request), next(iter(_indices(request)), "")
    if signature.gated == ragged:  # `grouped_mm` applies such a gate after a plain product.
        raise ValueError("no kernel gates columns that offs cuts: gate and up may be in two groups")
    lines = getattr(request, gathered).shape[_RAGGED_AXES[ragged][gathered]] if gathered else 0
    signature = dataclasses.replace(signature, ragged=ragged, gathered=gathered)
    return signature, Grouping(request.offs.itemsize, request.zero_tail is not False, lines)


def _indices(request: Request) -> dict[str, torch.Tensor]:
    return {k: x for k, x in (("a", request.a_index), ("b", request.b_index)) if x is not None}


def _check_vector(name: str, vector: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_dense(name, vector)
    if vector.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {vector.dtype}")
    if vector.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got shape {tuple(vector.shape)}")
