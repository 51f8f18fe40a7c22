"""Reads and adds the nodes of a graph that `torch.compile` is about to make code of."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

_aten = torch.ops.aten
_VIEWS = _aten.permute.default, _aten.view.dtype, _aten.reshape.default


def source_of(node: Any) -> Any:
    """The node that this one is a view of, or else itself."""
    return source_of(node.args[0]) if node.target in _VIEWS else node


def views_of(node: Any) -> list[Any]:
    """The steps that lead to a node from its source."""
    return [*views_of(node.args[0]), (node.target, node.args[1:])] if node.target in _VIEWS else []


def viewed_again(graph: Graph, node: Any) -> Node:
    """The same view of an input, made here. The graph may make it only after the first layer."""
    view = source_of(node)
    for operator, arguments in views_of(node):
        view = add_node(graph, operator, view, *arguments)
    return view


def add_node(graph: Graph, operator: Any, *arguments: Any, **keywords: Any) -> Node:
    node = graph.call_function(operator, arguments, keywords)
    node.meta["val"] = operator(*map_arg(arguments, value_of), **keywords)
    return node


def value_of(node: Any) -> Tensor:
    """The fake tensor that stands for a node's result."""
    return node.meta["val"]
