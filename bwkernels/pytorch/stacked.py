"""A product with a stack of weights, and its operator `torch.ops.bwkernels.stacked_gemm`.

`gemm.describe.stacking` says which weights make a stack. It serves where nothing is differentiated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.gemm import api
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.request import Request
from bwkernels.pytorch.options import Maybe
from bwkernels.pytorch.watchers import is_unwatched

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "stacked_gemm(Tensor a, Tensor[] b, Tensor? bias=None, bool? use_2cta=None, "
    "bool batch_invariant=False, int? max_sms=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
GEMM = torch.ops.bwkernels.stacked_gemm.default


def multiply(a: Tensor, b: Sequence[Tensor], *rest: Any) -> Tensor:
    """The arguments are those of `request`."""
    return _gemm(a, b, *rest) if is_unwatched(a, *b) else GEMM(a, list(b), *rest)


def request(
    a: Tensor,
    b: Sequence[Tensor],
    bias: Maybe = None,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Request:
    if not b:
        raise ValueError("b must hold at least one weight")
    limits: dict[str, Any] = {"batch_invariant": batch_invariant, "max_sms": max_sms}
    return Request(a, b[0], use_2cta, bias, b_rest=tuple(b[1:]), **limits)


def _gemm(*arguments: Any) -> Tensor:
    return api.gemm(*request(*arguments))


def _fake_gemm(a: Tensor, *rest: Any) -> Tensor:
    if not isinstance(a, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _gemm(a, *rest)
    shape, dtype = validation.check(request(a, *rest))
    return a.new_empty(shape, dtype=dtype)


_library.impl("stacked_gemm", _gemm, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(GEMM, _fake_gemm, lib=_library)
