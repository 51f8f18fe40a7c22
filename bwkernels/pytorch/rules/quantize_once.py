"""Has `torch.compile` quantize an input once, however many layers quantize it in the same way."""

import operator
from typing import Any

import torch
from torch.fx import Node

from bwkernels import torch_private
from bwkernels.pytorch.rules.nodes import source_of, views_of


def share_input(product: Any) -> None:
    """Give a product, and all that quantize the same input, the first one's quantized tensors."""
    part = product.args[0]
    if part.target is not operator.getitem or not _is_for_products(part.args[0]):
        return
    first, *others = _twins_of(part.args[0])
    kept = {part.args[1]: part for part in first.users}
    for twin in others:
        if all(kept.get(part.args[1], part) < part for part in twin.users):
            for part in list(twin.users):
                part.replace_all_uses_with(kept[part.args[1]])
                twin.graph.erase_node(part)
            twin.graph.erase_node(twin)


def _twins_of(node: Any) -> list[Any]:
    """The nodes that quantize the same values in the same way, this one among them, in order."""
    source, views = source_of(node.args[0]), views_of(node.args[0])
    inputs = [
        x for x in {node.args[0], *source.users} if (source_of(x), views_of(x)) == (source, views)
    ]
    alike = (each for x in inputs for each in x.users if each.args[1:] == node.args[1:])
    return sorted(
        x for x in alike if _is_for_products(x) and torch_private.may_trade_places(x, node)
    )


def _is_for_products(node: Node) -> bool:
    """Whether it is a `quantize` that only products read. Others might change what it gave."""
    ours = torch.ops.bwkernels
    products = ours.quantized_gemm.default, ours.stacked_quantized_gemm.default
    readers = (reader.target for part in node.users for reader in part.users)
    return node.target is ours.quantize.default and all(each in products for each in readers)
