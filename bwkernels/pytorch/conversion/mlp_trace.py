"""Record what a module's forward computes, as a `torch.fx` graph, without changing the module."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from bwkernels.pytorch.conversion import classes
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight


class Trace(NamedTuple):
    graph: fx.Graph
    keeps_state: bool  # Whether the forward also assigns to an attribute, or adds to one.


def traced(module: nn.Module, *, training: bool) -> Trace | None:
    """The graph of a forward that takes one argument. It is None if that cannot be traced."""
    tracer = _Tracer(training)
    try:
        root = tracer.stand_in(module)
        if len(inspect.signature(root.forward).parameters) != 1:
            return None
        graph = tracer.trace(root)
    except Exception:  # A user's code can fail in any way when it is given no real tensor.
        return None
    return Trace(graph, any(_differs(vars(each), before) for each, before in tracer.copies))


def name_of(node: fx.Node) -> str:
    """The name of a node's function, method or attribute."""
    return str(getattr(node.target, "__name__", node.target))


class _Tracer(fx.Tracer):
    """Looks inside every module that has no weights and is no dropout. It calls no hook."""

    def __init__(self, training: bool) -> None:
        super().__init__()
        self.training = training
        self.copies: list[tuple[nn.Module, dict[str, Any]]] = []  # With their first attributes.

    def stand_in(self, module: nn.Module) -> nn.Module:
        """A shallow copy, for the forward to leave its traces on."""
        stand_in = object.__new__(classes.own_class(module))
        attributes = {**vars(module), "training": self.training}
        attributes.pop("forward", None)
        for name, value in attributes.items():
            vars(stand_in)[name] = copy.copy(value) if _is_container(value) else value
        self.copies.append((stand_in, attributes))
        return stand_in

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        is_quantized = any(isinstance(each, QuantizedWeight) for each in m.modules())
        if isinstance(m, nn.Dropout) or is_quantized or next(m.parameters(), None) is not None:
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        return self.stand_in(m).forward(*args, **kwargs)


def _is_container(value: object) -> bool:
    return isinstance(value, list | dict | set)


def _differs(now: dict[str, Any], before: dict[str, Any]) -> bool:
    def is_same(new: Any, old: Any) -> bool:
        if _is_container(new) and _is_container(old):
            parts = [x.values() if isinstance(x, dict) else x for x in (new, old)]
            return sorted(map(id, parts[0])) == sorted(map(id, parts[1]))
        return new is old

    return now.keys() != before.keys() or not all(is_same(now[key], before[key]) for key in now)
