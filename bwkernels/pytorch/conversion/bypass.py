"""Find the layers that their parent never calls.

`nn.MultiheadAttention`, Mamba's mixer and some routers keep an `nn.Linear` only for its weight,
which they multiply by themselves. Converting such a layer would change nothing. The parent's
bytecode shows this without running the model, and without needing its source.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_FACTS = ("dtype", "device", "shape", "size", "requires_grad")  # Reading these is no product.


def is_bypassed(parent: nn.Module, attribute: str) -> bool:
    """Whether the parent's forward uses `attribute.weight`, and has no way to call `attribute`."""
    owner: type = type(parent)
    if _only_reads_weight(_attribute_loads(owner, None), attribute):
        return True
    # Libraries that fuse a block often put their own forward on the instance.
    forward: object = vars(parent).get("forward")
    function = getattr(forward, "__func__", None) or getattr(forward, "func", forward)
    code = getattr(function, "__code__", None)
    return code is not None and _only_reads_weight(_attribute_loads(owner, code), attribute)


def reads_weight(owner: nn.Module, attribute: str) -> bool:
    """Whether the owner's forward uses the values of some `attribute.weight`."""
    if isinstance(owner, (nn.TransformerEncoderLayer, nn.TransformerEncoder)):
        return False  # They read the weights only for a fast path, which the conversion turns off.
    kind: type = type(owner)
    return any(
        (name, member) == (attribute, "weight") and detail not in _FACTS
        for names in _attribute_loads(kind, None)
        for name, member, detail in zip(names, names[1:], [*names[2:], None], strict=False)
    )


def names_in_forward(owner: type) -> set[str]:
    """The attributes that a class's forward may read."""
    return {name for code in _forward_code(owner, None) for name in code.co_names}


def _only_reads_weight(functions: list[list[str | None]], attribute: str) -> bool:
    uses_weight = False
    for names in functions:
        for name, member, detail in zip(names, names[1:], [*names[2:], None], strict=False):
            if name != attribute:
                continue
            if member in (None, "forward"):  # The layer itself is called, or handed on.
                return False
            uses_weight |= member == "weight" and detail not in _FACTS
    return uses_weight


@functools.lru_cache(maxsize=256)
def _attribute_loads(parent: type, start: CodeType | None) -> list[list[str | None]]:
    """For each instruction of each function of the forward: the attribute that it loads, if any."""
    functions = [dis.get_instructions(code) for code in _forward_code(parent, start)]
    return [
        [x.argval if x.opname in _LOADS else None for x in function if x.opname != "EXTENDED_ARG"]
        for function in functions
    ]


def _forward_code(parent: type, start: CodeType | None) -> list[CodeType]:
    """`start`, or else the class's `forward`, and each method that it names, even indirectly."""
    owners = [owner for owner in parent.__mro__ if owner not in nn.Module.__mro__]
    found = [] if start is None else list(_with_nested(start))
    names = [name for code in found for name in code.co_names] if found else ["forward"]
    seen = set()
    while names:
        if (name := names.pop()) in seen:
            continue
        seen.add(name)
        for method in (vars(owner).get(name) for owner in owners):
            if inspect.isfunction(method) and inspect.isfunction(inner := inspect.unwrap(method)):
                for code in _with_nested(inner.__code__):
                    found.append(code)
                    names += code.co_names
    return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
