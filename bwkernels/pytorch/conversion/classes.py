"""Give a module another `forward` by changing its class.

The module stays the same object, so its parameters, hooks and `state_dict` keys are untouched, and
so is every reference to it. Three things make that harder than assigning to `__class__`: classes
that PyTorch has put on top of the module's own, a user's subclass, and bound copies of the old
`forward` among the module's attributes.
"""

import functools
import sys
import types
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

Class = type[nn.Module]


def own_class(module: nn.Module) -> Class:
    """The module's class, less those that parametrizations and `fully_shard` put on top of it."""
    return _stack(module)[-1]


def set_own_class(module: nn.Module, new: Class) -> None:
    """Replace `own_class(module)`, and rebuild the classes on top of it."""
    *wrappers, old = _stack(module)
    if new is old:
        return
    for name, value in list(vars(module).items()):
        if is_bound_forward(value, module):  # As accelerate keeps one, and leaves one behind.
            vars(module)[name] = types.MethodType(new.forward, module)
    for wrapper in reversed(wrappers):
        # Both features find the wrapped class by its position, so that must stay the same.
        new = type(wrapper.__name__, (*wrapper.__bases__[:-1], new), dict(vars(wrapper)))
    module.__class__ = new


def is_bound_forward(value: object, module: nn.Module) -> bool:
    """Whether `value` is the `forward` of the module's class, bound to the module."""
    return (
        isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


@functools.cache
def blend(theirs: type, ours: Any) -> Class:
    """A class with all that a user's subclass defines, and with the `forward` of `ours`."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        # No import path leads to the blend, so a pickle says how to make it again.
        return _new_blend, (theirs, ours), module.__getstate__()  # type: ignore[no-untyped-call]

    members = {"__reduce_ex__": reduce, "__module__": __name__, "stock_class": theirs}
    return type(theirs.__name__, (theirs, ours), members | {"forward": ours.forward})


def _new_blend(theirs: type, ours: type) -> nn.Module:
    """Saved models name this function, so it must keep its path."""
    return object.__new__(blend(theirs, ours))


def overlay(module: nn.Module, ours: type) -> None:
    """Put `ours` before the module's class, so that its `forward` can fall back on the old one."""
    theirs: type = own_class(module)
    if not isinstance(module, ours):
        set_own_class(module, _overlaid(theirs, ours))


def remove_overlay(module: nn.Module) -> None:
    """Undo `overlay`, unless some library has derived a class of its own from the result."""
    if (theirs := vars(own_class(module)).get("stock_class")) is not None:
        set_own_class(module, theirs)


@functools.cache
def _overlaid(theirs: Any, ours: Any) -> Class:
    """The class has the name and the forward's signature of `theirs`, which transformers reads."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_overlaid, (theirs, ours), module.__getstate__()  # type: ignore[no-untyped-call]

    @functools.wraps(theirs.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return ours.forward(self, *args, **kwargs)

    members = {"__reduce_ex__": reduce, "forward": forward, "stock_class": theirs}
    names = {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__}
    return type(theirs)(theirs.__name__, (ours, theirs), members | names)


def _new_overlaid(theirs: type, ours: type) -> nn.Module:
    """Saved models name this function, so it must keep its path."""
    return object.__new__(_overlaid(theirs, ours))


def _stack(module: nn.Module) -> list[Class]:
    """The module's class, then the class that it wraps, and so on down to the module's own."""
    stack = [type(module)]
    while _is_wrapper(stack[-1], module):
        stack.append(stack[-1].__bases__[-1])
    return stack


def _is_wrapper(candidate: Class, module: nn.Module) -> bool:
    if parametrize.is_parametrized(module) and candidate.__module__ == parametrize.__name__:
        return True
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import, and rarely in use.
    return fsdp is not None and issubclass(candidate.__bases__[0], fsdp.FSDPModule)
