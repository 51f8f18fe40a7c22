"""Has `torch.compile` make one launch of three layers that read the same few rows.

These are attention's query, key and value projections in a decoding step. Each is so short that its
start and its end count, and the last two cannot fill the GPU. Only a whole graph shows that they
are independent, which is why eager calls stay apart.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from bwkernels import torch_private
from bwkernels.gemm import api
from bwkernels.gemm.describe import stacking
from bwkernels.gemm.describe.operands import Operand, data_of
from bwkernels.gemm.spec.stack import PART_LINES
from bwkernels.pytorch import stacked
from bwkernels.pytorch.quantize import quantize
from bwkernels.pytorch.quantized import operand_of
from bwkernels.pytorch.rules.nodes import add_node, source_of, value_of, viewed_again
from bwkernels.pytorch.rules.quantize_once import share_input
from bwkernels.runtime.compiler import Recipe
from bwkernels.runtime.device import Device
from bwkernels.runtime.targets import on_meta

COUNT = 3  # Any other would need kernels of its own, which `warm_up` would have to compile.
_aten, _ours = torch.ops.aten, torch.ops.bwkernels
_DENSE = torch.contiguous_format


def register() -> None:
    for operator in (_ours.gemm.default, _ours.quantized_gemm.default):
        torch_private.add_inductor_rewrite(operator, _join_with_siblings)


def can_join(weights: Sequence[Operand]) -> bool:
    """Whether these weights, each of them (K, N), can add their columns to one product."""
    sizes = (x for weight in weights for x in (*weight.shape, *data_of(weight).stride()))
    if not all(isinstance(x, int) for x in sizes):
        return False
    return stacking.obstacle(weights) is None and stacking.joined_dim(weights[0]) == 1


def recipes(
    device: Device,
    dtype: torch.dtype,
    k: int,
    has_bias: bool,
    weight: Operand | None = None,
    activations: str | None = None,
) -> list[Recipe]:
    """What one such joined product launches, for `warm_up`. `weight` is one of its parts."""
    found: list[Recipe] = []
    empty = partial(torch.empty, dtype=dtype, device="meta")
    x, part = empty(2, k), (empty(PART_LINES, k) if weight is None else weight).t()
    bias = empty(COUNT * part.shape[1]) if has_bias else None
    with on_meta(device, found.append):
        a = x if activations is None else quantize(x, activations)
        api.gemm(*stacked.request(a, [part] * COUNT, bias)._replace(out_dtype=dtype))
    return found


class _Layer(NamedTuple):
    """A product whose weight and bias are inputs of the graph, and so are there from its start."""

    node: Node
    weight: Operand  # A fake one.
    tensors: tuple[Any, ...]  # The nodes of its elements and, if it is quantized, of its scales.
    bias: Any
    shared: tuple[Any, ...]  # The arguments that its siblings must have too.

    @classmethod
    def of(cls, node: Any) -> "_Layer | None":
        if node.target is _ours.gemm.default and len(node.args) <= 3:
            x, b, bias = (*node.args, None)[:3]
            layer = cls(node, value_of(b), (b,), bias, (x,))
        elif node.target is _ours.quantized_gemm.default and _has_no_options(node):
            x, b, bias, *_, scales, tensor_scale, format, k = node.args[:12]
            weight = operand_of(*map_arg((b, scales, tensor_scale, format, k), value_of))
            shared = x, node.args[4:8], format, k, *node.args[15:]
            layer = cls(node, weight, (b, scales, tensor_scale), bias, shared)
        else:
            return None
        given = (x for x in (*layer.tensors, bias) if x is not None)
        are_inputs = all(source_of(x).op == "placeholder" for x in given)
        return layer if are_inputs and not node.kwargs else None


def _has_no_options(product: Any) -> bool:
    """Whether a `quantized_gemm` has a quantized b, and no other option than its result's dtype."""
    c, b_format, options = product.args[3], product.args[10], product.args[12:]
    is_plain = not options or (len(options) == 4 and options[:3] == (1, 1, None))
    return c is None and b_format is not None and is_plain


def _join_with_siblings(product: Node) -> None:
    share_input(product)
    x: Any = product.args[0]
    rows = value_of(x).numel() // max(value_of(x).shape[-1], 1)
    # A symbolic size would bring new kernels in the middle of serving.
    has_few_rows = isinstance(rows, int) and 0 < rows <= stacking.FEW_ROWS
    if not has_few_rows or (own := _Layer.of(product)) is None:
        return
    near = (each for each in sorted(x.users) if torch_private.may_trade_places(each, product))
    layers = [each for each in map(_Layer.of, near) if each and each.shared == own.shared][:COUNT]
    if len(layers) == COUNT and can_join([layer.weight for layer in layers]):
        biases = [value_of(layer.bias).dtype for layer in layers if layer.bias is not None]
        if not biases or biases == [value_of(product).dtype] * COUNT:
            _join(layers)


def _join(layers: Sequence[_Layer]) -> None:
    graph, end = layers[0].node.graph, 0
    with graph.inserting_before(layers[0].node):
        whole = _add_product(graph, layers)
        for layer in layers:
            start, end = end, end + value_of(layer.node).shape[-1]
            part = add_node(graph, _aten.slice.Tensor, whole, -1, start, end)
            # Readers may rely on dense rows. The compiler folds this copy into a pointwise one.
            dense = add_node(graph, _aten.clone.default, part, memory_format=_DENSE)
            layer.node.replace_all_uses_with(dense)
    for layer in layers:
        graph.erase_node(layer.node)


def _add_product(graph: Graph, layers: Sequence[_Layer]) -> Node:
    def lists(nodes: Sequence[Any]) -> list[Node]:
        return [viewed_again(graph, node) for node in nodes if node is not None]

    biases, (x, *rest) = lists([layer.bias for layer in layers]), layers[0].shared
    bias = add_node(graph, _aten.cat.default, biases) if biases else None
    b, *scales = map(lists, zip(*(layer.tensors for layer in layers), strict=True))
    if not scales:
        return add_node(graph, stacked.GEMM, x, b, bias)
    return add_node(graph, stacked.QUANTIZED_GEMM, x, b, bias, *rest[0], *scales, *rest[1:])
