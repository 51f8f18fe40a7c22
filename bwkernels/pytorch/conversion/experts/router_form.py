"""Find out whether a router's forward is a product, a choice of the largest logits and a softmax.

Its trace shows that it has no other operator, and samples show how it combines those.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bwkernels.experts.spec import MAX_ROUTED, MAX_TOP_K
from bwkernels.pytorch.conversion import fused, obstacles
from bwkernels.pytorch.conversion.kind import Limits
from bwkernels.pytorch.conversion.mlp_trace import name_of, traced
from bwkernels.pytorch.moe.top_k import Rule, composed
from bwkernels.torch_private import without_autocast, without_dispatch_modes

# None of these has a threshold that sample values may miss, or changes a gradient alone.
_HARMLESS = "linear", "topk", "softmax", "sum", "reshape", "view", "float", "type_as"
_REMEDY = "call bwkernels.linear in its forward"
_FLAGS = False, True


class Fusion(NamedTuple):
    """What a router computes. Pickles name this class."""

    rule: Rule
    has_bias: bool
    widens_logits: bool  # Whether it returns them in float32.
    is_reversed: bool  # Whether it returns the index first and the logits last.
    limits: Limits
    settings: frozenset[str]
    # What becomes of an input with more than two dimensions. With None, the own forward takes it.
    flattens: bool | None = None

    def results(self, x: Tensor, logits: Tensor, weights: Tensor, index: Tensor) -> Any:
        """What the module returns, from the matrices that have a row for each token of `x`."""
        results: Any = (logits.float() if self.widens_logits else logits, weights, index)
        if not self.flattens and x.dim() != 2:
            results = tuple([each.view(*x.shape[:-1], each.shape[1]) for each in results])
        return results[::-1] if self.is_reversed else results


def fusion_of(module: Any, limits: Limits) -> Fusion | str:
    """How a router is to run, or else why it cannot."""
    with without_dispatch_modes(), without_autocast():  # A mode may make all tensors fake.
        fusion, *others = {_fusion_in_mode(module, limits, training) for training in _FLAGS}
    if fusion is None or others:
        return f"it is a router that does more than a product, a top-k and a softmax: {_REMEDY}"
    if len(module.weight) > MAX_ROUTED or not 1 <= fusion.rule.k <= MAX_TOP_K:
        return f"it chooses more than {MAX_TOP_K} experts, or among over {MAX_ROUTED}: {_REMEDY}"
    return fusion


def _fusion_in_mode(module: Any, limits: Limits, training: bool) -> Fusion | None:
    trace = traced(module, training=training)
    if trace is None or trace.keeps_state or not all(map(_is_harmless, trace.graph.nodes)):
        return None
    has_bias = any(node.op == "get_attr" and node.target == "bias" for node in trace.graph.nodes)
    samples = [_Sample(trace.graph, module.weight.shape, dtype) for dtype in obstacles.HALVES]
    if (theirs := samples[0].flat.theirs) is None:
        return None
    is_reversed, settings = theirs[0].dtype == torch.int64, fused.settings_of(module)
    for over_all, in_float32, widens in itertools.product(_FLAGS, repeat=3):
        rule = Rule(theirs[1].shape[-1], over_all, in_float32, limits.max_sms)
        fusion = Fusion(rule, has_bias, widens, is_reversed, limits, settings)
        if all(sample.agrees(fusion, sample.flat) for sample in samples):
            wider = (fusion._replace(flattens=flattens) for flattens in _FLAGS)
            return next((x for x in wider if samples[0].agrees(x, samples[0].batched)), fusion)
    return None


def _is_harmless(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "get_attr":
        return node.target in ("weight", "bias")
    name, others = name_of(node), (*node.args[1:], *node.kwargs.values())
    if name == "getattr":
        return others[0] in ("dtype", "values", "indices")
    if name == "getitem":
        return name_of(node.all_input_nodes[0]) == "topk"
    if name in ("truediv", "div", "to", "type"):  # But not by a constant, or to a device.
        return all(isinstance(other, fx.Node | torch.dtype) for other in others)
    return node.op != "call_module" and name in _HARMLESS


class _Case(NamedTuple):
    x: Tensor
    theirs: tuple[Tensor, ...] | None  # It is None unless the forward gave three matrices.


class _Sample:
    """What a traced forward makes of random parameters and six tokens.

    The first tokens' logits are so small that a softmax in 16 bits could not tell them apart.
    """

    def __init__(self, graph: fx.Graph, shape: torch.Size, dtype: torch.dtype) -> None:
        (experts, width), generator = shape, torch.Generator().manual_seed(0)
        made: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
        uniform = torch.rand(experts + 6, width, generator=generator, **made) - 0.5
        self._graph, self._holder = graph, nn.Module()
        self._holder.weight = self._weight = uniform[6:].to(dtype)
        self._holder.bias = self._bias = (uniform[6:, 0] / 256).to(dtype)
        x = (uniform[:6] * torch.logspace(-2, 1.5, 6, **made)[:, None] / width**0.5).to(dtype)
        self.flat, self.batched = self._case(x), self._case(x.view(2, 3, width))

    def _case(self, x: Tensor) -> _Case:
        try:
            theirs = fx.Interpreter(self._holder, graph=self._graph).run(x.clone())
        except Exception:  # It needs another shape or dtype.
            return _Case(x, None)
        is_usual = (
            type(theirs) is tuple and [getattr(y, "ndim", 0) > 1 for y in theirs] == [True] * 3
        )
        return _Case(x, theirs if is_usual else None)

    def agrees(self, fusion: Fusion, case: _Case) -> bool:
        if case.theirs is None or fusion.rule.k > len(self._weight):
            return False
        logits = F.linear(self.flat.x, self._weight, self._bias if fusion.has_bias else None)
        ours = fusion.results(case.x, logits, *composed(logits, fusion.rule))
        if [(y.dtype, y.shape) for y in ours] != [(y.dtype, y.shape) for y in case.theirs]:
            return False
        # Only the weights may be rounded in other places. Logits that are would change the experts.
        is_close = torch.allclose(ours[1], case.theirs[1], 2 * torch.finfo(logits.dtype).eps, 1e-6)
        return is_close and all(map(torch.equal, ours[::2], case.theirs[::2]))
