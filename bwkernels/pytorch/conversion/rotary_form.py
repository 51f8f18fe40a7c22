"""Tell which form of rotary embedding a model's function computes, if any.

Its bytecode must show that it is plain arithmetic with no effect, so that nothing misses its call.
Only then is it run on samples, where it must give the very bits and strides of one form.
"""

import dis
import inspect
import itertools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from bwkernels.pytorch.rotary.plan import Angles, Form, plan_for
from bwkernels.torch_private import without_autocast, without_dispatch_modes

# None of these has a threshold that samples may miss, or changes a gradient alone.
_HARMLESS = {"cat", "chunk", "dtype", "shape", "size", "to", "unsqueeze"}
_DECISIONS = {*dis.hasjrel, *dis.hasjabs, *dis.hascompare}
_DTYPES = (
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
)


def functions_behind(name: str, namespace: dict[str, Any]) -> dict[str, Any] | None:
    """A global function and those that it calls, by name. It is None unless all are plain."""
    found, waiting = dict[str, Any](), [name]
    while waiting:
        name = waiting.pop()
        found[name] = namespace.get(name)
        function = _own_function(found[name])
        if not _is_straight(function) or function.__globals__ is not namespace:
            return None
        others = set(function.__code__.co_names) - _HARMLESS - set(found)
        waiting += [other for other in others if namespace.get(other) is not torch]
    return found


def _own_function(value: Any) -> Any:
    """The package `kernels` wraps a function in a module, to be able to exchange it later."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _is_straight(function: Any) -> bool:
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    code, defaults = function.__code__, function.__defaults__ or ()
    has_state = function.__kwdefaults__ or not all(isinstance(x, int | None) for x in defaults)
    if has_state or any(map(inspect.iscode, code.co_consts)):
        return False
    return not any(x.opcode in _DECISIONS or _stores(x) for x in dis.get_instructions(code))


def _stores(instruction: dis.Instruction) -> bool:
    """Whether it writes to anything but a local variable."""
    return instruction.opname.startswith("STORE_") and "FAST" not in instruction.opname


def form_of(function: Any) -> Form | None:
    # A function for the leading elements takes all of them too, so that form is tried first.
    angles = Angles.LEADING, Angles.ALL, Angles.HALF
    forms = itertools.starmap(Form, itertools.product(angles, (False, True)))
    with without_dispatch_modes(), without_autocast():
        return next((form for form in forms if _has_form(function, form)), None)


def _has_form(function: Any, form: Form) -> bool:
    counts = {Angles.ALL: (16, 48), Angles.LEADING: (16, 32), Angles.HALF: (8, 24)}[form.angles]
    cases = itertools.product(zip((16, 48), counts, strict=True), _DTYPES)
    return all(_agrees(function, form, *sizes, *dtypes) for sizes, dtypes in cases)


def _agrees(
    function: Any, form: Form, width: int, count: int, dtype: torch.dtype, angles: torch.dtype
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")

    q, k = (draw(dtype, 2, 3, heads, width).transpose(1, 2) for heads in (4, 2))
    tensors = q, k, draw(angles, 2, 3, count), draw(angles, 2, 3, count)
    plan = plan_for(form, *tensors)
    assert plan is not None
    try:
        turned_q, turned_k = results = function(*tensors)
    except Exception:  # It needs other arguments, or other shapes.
        return False
    # Made after the call, these also show whether it has changed its arguments.
    expected = [plan.forward.composed(x, *tensors[2:]) for x in (q, k)]
    if type(results) is not tuple or not type(turned_q) is type(turned_k) is Tensor:
        return False
    return all(
        (theirs.dtype, theirs.stride()) == (ours.dtype, strides) and torch.equal(theirs, ours)
        for theirs, ours, strides in zip(results, expected, plan.forward.strides, strict=True)
    )
