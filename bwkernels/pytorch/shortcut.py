"""Repeats an earlier call in a third of the usual time, by looking for it before anything else.

A caller that went straight to the kernel remembers the prepared call under its *way*: a value that
stands for the caller and its options. The memo compares the dispatch keys in force too, so a hit
also shows that nothing new watches the call.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from bwkernels.gemm import api
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.launch import resizing
from bwkernels.gemm.launch.call import Call
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.gemm.spec.epilogue import NUMBERS
from bwkernels.pytorch.watchers import PLAIN, is_unwatched
from bwkernels.torch_private import is_any_autocast_enabled, is_observed

ONES = (1.0,) * len(NUMBERS)
_REALS = (float, int)


def way_of(caller: str, *options: Any) -> Hashable:
    """The types are part of it because 1, 1.0 and True are equal, but not all are valid."""
    return caller, *options, *map(type, options)


def way_of_scaled(way: Hashable, c: Any, out: Any, alpha: Any, beta: Any) -> Hashable:
    """Add to a way what `c` and the numbers decide about the kernel, or give None for no shortcut.

    It also matters whether `c` has the address of `out`, which is left to the usual way to find.
    """
    is_clear = c is None or out is None or c is out
    if is_clear and type(alpha) in _REALS and type(beta) in _REALS:
        return way, c is None, alpha == 1, beta == 0, *map(type, (alpha, beta))
    return None


def repeat(
    a: Any,
    b: Any,
    out: Any = None,
    bias: Any = None,
    way: Hashable = "gemm",
    c: Any = None,
    numbers: Sequence[float] = ONES,
) -> Tensor | None:
    """The product, or None if the call has to take the usual way.

    With `c` or `numbers`, the way must hold their `way_of_scaled`.
    """
    if type(a) not in PLAIN or type(b) not in PLAIN or is_observed():
        return None
    tensors = (a, b) if bias is None else (a, b, bias)
    if c is not None:
        tensors += (c,)
    if out is not None:
        tensors += (out,)
    try:
        key = way, b.shape, bias is None, out is None, is_grad_enabled()
        call = resizing.recall(key, tensors)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None  # The checks will say what is wrong.
    return None if call is None else call(tensors, numbers)


def remember(
    request: Request,
    way: Hashable = "gemm",
    b: Tensor | None = None,
    wrap: Callable[[Prepared], Prepared] | None = None,
) -> None:
    """Let `repeat` find a request that has just run, whose only addends can be the bias and `c`.

    `b` is the tensor that `repeat` will get, if `request.b` is a view of it. A prepared call reads
    only its address. `wrap` may put more work around the prepared call.
    """
    tensors = request.tensors()
    call = api.call_for(request, tensors)
    if isinstance(call, Call) and not is_observed():  # Any other has checks or copies around it.
        tensors["b"] = tensors["b"] if b is None else b
        key = way, tensors["b"].shape, request.bias is None, request.out is None, is_grad_enabled()
        resizing.remember(key, tuple(tensors.values()), call if wrap is None else wrap(call))


def is_plain_inference(x: Any) -> bool:
    """Whether a module's call on `x` may be remembered whole, with all its launches.

    Between two such calls a model runs so much other code that the CPU's caches are cold. Each
    function on the way to the kernel then costs several microseconds.
    """
    return not (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or is_grad_enabled()
        or is_any_autocast_enabled()
        or is_observed()
    )


def repeat_whole(way: Hashable, tensors: Sequence[Any]) -> Sequence[Tensor] | None:
    """The results of a plain inference, or None if it has to take the usual way."""
    try:
        launches: Any = resizing.recall(way, tensors)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None  # The checks will say what is wrong.
    return None if launches is None else launches(tensors)


def remember_whole(way: Hashable, tensors: Sequence[Tensor], launches: Any) -> None:
    """Let `repeat_whole` find a plain inference that has just run, if it left any `launches`."""
    if launches is not None and is_unwatched(*tensors):
        resizing.remember(way, tensors, launches)
