"""Which calls of `apply_rotary_pos_emb` the kernel can take, and how it is set for them."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels.gemm.describe.operands import HALVES
from bwkernels.pytorch.watchers import needs_grad
from bwkernels.rotary.call import Rotation, Strides
from bwkernels.rotary.spec import Sizes

Shape = tuple[int, ...]
DTYPES = *HALVES, torch.float32


class Angles(enum.Enum):
    """What a head's elements the last dimension of `cos` and `sin` is for. Pickles name this."""

    ALL = enum.auto()  # As in Llama.
    LEADING = enum.auto()  # As in Phi-3: the others are not turned.
    HALF = enum.auto()  # As in gpt-oss: each half uses all of them.


class Form(NamedTuple):
    """One of the ways in which models spell the function. Pickles name this class."""

    angles: Angles
    keeps_dtype: bool  # Whether the results are cast back after float32 angles, as in OLMo.


class Plan(NamedTuple):
    forward: Rotation
    backward: Rotation


class Outline(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    device: torch.device


def is_plain(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    are_tensors = type(q) is type(k) is type(cos) is type(sin) is Tensor
    return are_tensors and not q.is_nested and not needs_grad(cos, sin)


def outlines_of(tensors: Sequence[Tensor]) -> list[Outline]:
    return [Outline(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def plan_for(form: Form, *tensors: Tensor) -> Plan | None:
    return _known_plan(form, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])


@functools.lru_cache(maxsize=1024)
def _known_plan(form: Form, *outlines: tuple[Any, ...]) -> Plan | None:
    return new_plan(form, *(Outline(*each) for each in outlines))


def new_plan(form: Form, q: Outline, k: Outline, cos: Outline, sin: Outline) -> Plan | None:
    """The sizes may be symbolic."""
    sizes = fitting_sizes(form.angles, q, k, cos, sin)
    if sizes is None or not (has_an_order(q) and has_an_order(k)):
        return None
    own = _dense_like(q), _dense_like(k)
    # The other forms end in `torch.cat`, whose result is contiguous.
    strides = own if form.angles is Angles.ALL else (dense(q.shape), dense(k.shape))
    forward = Rotation(sizes, cos.dtype, q.dtype if form.keeps_dtype else cos.dtype, strides)
    # In the order of `q`, its gradient is what the projection's backward pass reads without a copy.
    return Plan(forward, gradient(sizes, q.dtype, own))


def gradient(sizes: Sizes, dtype: torch.dtype, strides: tuple[Strides, Strides]) -> Rotation:
    """Autograd casts the gradient from each product to the `dtype` of `q` before it adds them."""
    return Rotation(sizes._replace(is_backward=1), dtype, dtype, strides)


def fitting_sizes(angles: Angles, *outlines: Outline) -> Sizes | None:
    """They are None unless the kernel can take these `q, k, cos, sin`. The compiler traces this."""
    q, k, cos, sin = outlines
    if not (_are_heads(q, k) and _are_angles(cos, sin, q)):
        return None
    sizes = sizes_of(angles, q.shape, k.shape, cos.shape)
    span = cos.shape[-1] * (2 if angles is Angles.HALF else 1)
    fits = span <= sizes.width if angles is Angles.LEADING else span == sizes.width
    return sizes if fits and span % 2 == 0 and sizes.fits_kernel() else None


def sizes_of(angles: Angles, q: Shape, k: Shape, cos: Shape) -> Sizes:
    batch, q_heads, tokens, width = q
    half, angles_half = (cos[-1], 0) if angles is Angles.HALF else (cos[-1] // 2, cos[-1] // 2)
    return Sizes(batch, tokens, q_heads, k[1], width, half, angles_half, 0)


def has_an_order(x: Outline) -> bool:
    """Whether a result can take the order of these heads: they are whole, and not expanded."""
    return x.strides[3] == 1 and all(x.shape[dim] == 1 or x.strides[dim] != 0 for dim in range(3))


def _are_heads(q: Outline, k: Outline) -> bool:
    if len(q.shape) != 4 or len(k.shape) != 4 or 0 in q.shape or 0 in k.shape:
        return False
    is_alike = (q.shape[0], *q.shape[2:], q.dtype) == (k.shape[0], *k.shape[2:], k.dtype)
    return is_alike and q.device == k.device and q.dtype in DTYPES


def _are_angles(cos: Outline, sin: Outline, q: Outline) -> bool:
    is_alike = (cos.shape, cos.dtype, cos.device) == (sin.shape, sin.dtype, sin.device)
    if len(cos.shape) != 3 or 0 in cos.shape or not is_alike:
        return False
    fits = cos.shape[0] in (1, q.shape[0]) and cos.shape[1] == q.shape[2]
    return fits and cos.device == q.device and cos.dtype in (q.dtype, torch.float32)


def _dense_like(x: Outline) -> Strides:
    return dense(x.shape, *sorted(range(3), key=lambda dim: -x.strides[dim]))


def dense(shape: Shape, outer: int = 0, middle: int = 1, inner: int = 2) -> Strides:
    """The strides of a tensor whose first three dimensions lie in this order."""
    line = shape[3]
    strides = {inner: line, middle: line * shape[inner], outer: line * shape[inner] * shape[middle]}
    return strides[0], strides[1], strides[2], 1
