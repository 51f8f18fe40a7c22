"""Has `torch.compile` make one launch of three layers that read the same few rows.

These are attention's query, key and value projections in a decoding step. Each is so short that its
start and its end count, and the last two cannot fill the GPU. Only a whole graph shows that they
are independent, which is why eager calls stay apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from bwkernels import torch_private
from bwkernels.gemm.describe import stacking
from bwkernels.gemm.spec.stack import PART_LINES
from bwkernels.pytorch import stacked
from bwkernels.runtime.compiler import Recipe
from bwkernels.runtime.device import Device
from bwkernels.runtime.targets import on_meta

COUNT = 3  # Any other would need kernels of its own, which `warm_up` would have to compile.
_aten = torch.ops.aten


def register() -> None:
    torch_private.add_inductor_rewrite(torch.ops.bwkernels.gemm.default, _join_with_siblings)


def can_join(weights: Sequence[Tensor]) -> bool:
    """Whether these weights, each of them (K, N), can add their columns to one product."""
    if not all(isinstance(x, int) for weight in weights for x in (*weight.shape, *weight.stride())):
        return False
    return stacking.obstacle(weights) is None and stacking.joined_dim(weights[0]) == 1


def recipes(device: Device, dtype: torch.dtype, k: int, has_bias: bool) -> list[Recipe]:
    """What one such joined product launches, for `warm_up`."""
    found: list[Recipe] = []
    x, weight, bias = (
        torch.empty(shape, dtype=dtype, device="meta")
        for shape in ((2, k), (PART_LINES, k), (COUNT * PART_LINES,))
    )
    with on_meta(device, found.append):
        stacked.multiply(x, [weight.t()] * COUNT, bias if has_bias else None)
    return found


def _join_with_siblings(product: Node) -> None:
    x: Any = product.args[0]
    rows = _value(x).numel() // max(_value(x).shape[-1], 1)
    # A symbolic size would bring new kernels in the middle of serving.
    if not (isinstance(rows, int) and 0 < rows <= stacking.FEW_ROWS):
        return
    layers = sorted(each for each in x.users if _is_layer(each, x, like=product))[:COUNT]
    if len(layers) == COUNT and can_join([_value(layer.args[1]) for layer in layers]):
        biases = [bias for layer in layers for bias in layer.args[2:] if bias is not None]
        if not biases or [_value(bias).dtype for bias in biases] == [_value(x).dtype] * COUNT:
            _join(x, layers, biases)


def _is_layer(node: Any, x: Node, like: Node) -> bool:
    """Whether it is a plain product with inputs of the graph, which are there from its start."""
    if node.target is not like.target or node.kwargs or len(node.args) > 3 or node.args[0] is not x:
        return False
    _, b, *bias = node.args
    if b.target is not _aten.permute.default or not torch_private.may_trade_places(node, like):
        return False
    return all(each is None or each.op == "placeholder" for each in (b.args[0], *bias))


def _join(x: Node, layers: Sequence[Any], biases: Sequence[Any]) -> None:
    graph = x.graph
    with graph.inserting_before(layers[0]):
        weights = [_add(graph, _aten.permute.default, *layer.args[1].args) for layer in layers]
        bias = _add(graph, _aten.cat.default, biases) if biases else None
        whole, end = _add(graph, stacked.GEMM, x, weights, bias), 0
        for layer in layers:
            start, end = end, end + _value(layer).shape[-1]
            part = _add(graph, _aten.slice.Tensor, whole, -1, start, end)
            # Readers may rely on dense rows. The compiler folds this copy into a pointwise one.
            dense = _add(graph, _aten.clone.default, part, memory_format=torch.contiguous_format)
            layer.replace_all_uses_with(dense)
    for layer in layers:
        graph.erase_node(layer)


def _add(graph: Graph, operator: Any, *arguments: Any, **keywords: Any) -> Node:
    node = graph.call_function(operator, arguments, keywords)
    node.meta["val"] = operator(*map_arg(arguments, _value), **keywords)
    return node


def _value(node: Any) -> Tensor:
    """The fake tensor that stands for a node's result."""
    return node.meta["val"]
