"""A product with a stack of weights, and its operators `stacked_gemm` and `stacked_quantized_gemm`.

`gemm.describe.stacking` says which weights make a stack. It serves where nothing is differentiated.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.gemm import api
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.operands import Operand
from bwkernels.gemm.describe.request import Request
from bwkernels.pytorch.options import Maybe
from bwkernels.pytorch.quantized import operand_of
from bwkernels.pytorch.watchers import is_unwatched

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "stacked_gemm(Tensor a, Tensor[] b, Tensor? bias=None, bool? use_2cta=None, "
    "bool batch_invariant=False, int? max_sms=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
# The details are those of `quantized_gemm`. `b_tensor_scales` is empty if the format has none.
_library.define(  # type: ignore[no-untyped-call]
    "stacked_quantized_gemm(Tensor a, Tensor[] b, Tensor? bias, Tensor? a_scales, "
    "Tensor? a_tensor_scale, str? a_format, SymInt a_k, Tensor[] b_scales, "
    "Tensor[] b_tensor_scales, str b_format, SymInt b_k, ScalarType? out_dtype=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
GEMM = torch.ops.bwkernels.stacked_gemm.default
QUANTIZED_GEMM = torch.ops.bwkernels.stacked_quantized_gemm.default


def multiply(a: Tensor, b: Sequence[Tensor], *rest: Any) -> Tensor:
    """The arguments are those of `request`."""
    return _gemm(request, a, b, *rest) if is_unwatched(a, *b) else GEMM(a, list(b), *rest)


def request(
    a: Operand,
    b: Sequence[Operand],
    bias: Maybe = None,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Request:
    if not b:
        raise ValueError("b must hold at least one weight")
    limits: dict[str, Any] = {"batch_invariant": batch_invariant, "max_sms": max_sms}
    return Request(a, b[0], use_2cta, bias, b_rest=tuple(b[1:]), **limits)


def _quantized_request(a: Tensor, b: Sequence[Tensor], bias: Maybe, *details: Any) -> Request:
    scales, tensor_scales, format, k, *out_dtype = details[4:]
    if len(scales) != len(b) or len(tensor_scales) not in (0, len(b)):
        raise ValueError("b_scales, and b_tensor_scales if any, must have one tensor for each of b")
    parts = [operand_of(*part, format, k) for part in zip_longest(b, scales, tensor_scales)]
    found = request(operand_of(a, *details[:4]), parts, bias)
    return found._replace(out_dtype=out_dtype[0] if out_dtype else None)


def _gemm(to_request: Callable[..., Request], *arguments: Any) -> Tensor:
    return api.gemm(*to_request(*arguments))


def _fake_gemm(to_request: Callable[..., Request], a: Tensor, *rest: Any) -> Tensor:
    if not isinstance(a, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _gemm(to_request, a, *rest)
    shape, dtype = validation.check(to_request(a, *rest))
    return a.new_empty(shape, dtype=dtype)


for _operator, _to_request in ((GEMM, request), (QUANTIZED_GEMM, _quantized_request)):
    _library.impl(_operator, partial(_gemm, _to_request), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, partial(_fake_gemm, _to_request), lib=_library)
