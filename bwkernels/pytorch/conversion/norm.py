"""Give an RMS norm that is spelled out in small operators to PyTorch's single kernel for it.

transformers' norms take eight operators, most of them in float32. Outside `torch.compile` they are
the largest cost between a model's products, for the GPU in training and for the host in generation.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from bwkernels.pytorch.conversion import classes, fused, obstacles
from bwkernels.pytorch.conversion.kind import Outcome
from bwkernels.pytorch.conversion.mlp_trace import name_of, traced
from bwkernels.torch_private import without_autocast, without_dispatch_modes

_DTYPES = (*obstacles.HALVES, torch.float32)
# None of these has a threshold that sample values may miss, or changes a gradient alone.
_HARMLESS = {"pow", "square", "mean", "add", "sqrt", "rsqrt", "mul", "truediv", "div"}
_HARMLESS |= {"to", "float", "type", "type_as"}


class _Fusion(NamedTuple):
    epsilon: float
    adds_one: bool  # Whether the factor is 1 + weight, as in Gemma.
    settings: frozenset[str]

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        with without_autocast():  # It would make the result float32.
            if not self.adds_one:
                return torch.rms_norm(x, weight.shape, weight, self.epsilon)
            y = torch.rms_norm(x, weight.shape, None, self.epsilon)
            return torch.addcmul(y, y, weight)  # 1 + weight would lose the weight's low bits.


class FusedNorm(fused.Fused):
    """What goes before the class of a norm. Pickles name this class."""

    fusion_of_bwkernels: _Fusion | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the norm's own operators, and with their neighbours too.
        if not is_dynamo_compiling() and (fusion := self.fusion_of_bwkernels) and len(args) == 1:
            weight: Any = self.weight
            if not kwargs and _suits(args[0], weight):
                return fusion.apply(args[0], weight)
        return super().forward(*args, **kwargs)


def _suits(x: Any, weight: Any) -> bool:
    """Whether the result would have the class, dtype, shape and strides of the module's own."""
    if type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter) or x.is_nested:
        return False
    is_alike = x.dtype == weight.dtype and x.shape[-1:] == weight.shape
    return is_alike and x.dtype in _DTYPES and x.is_contiguous()


def fuse(module: nn.Module) -> Outcome | None:
    """Fuse the module if it is an RMS norm. The result is None if it is nothing like one."""
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or nn.parameter.is_lazy(parameters["weight"]):
        return None
    is_pytorchs = classes.own_class(module).forward.__module__.startswith("torch.")
    if is_pytorchs or parameters["weight"].ndim != 1:
        return None
    if obstacles.in_forward(module):
        return Outcome(False, "not fused, since its forward was replaced on the instance")
    width = len(parameters["weight"])
    with without_dispatch_modes():  # Such as the one that makes all tensors fake.
        fusion, *others = {_fusion_in_mode(module, width, training) for training in (True, False)}
    if fusion is None or others:
        return Outcome(False, "not fused, since its forward does not trace to a plain RMS norm")
    fused.install(module, FusedNorm, fusion)
    return Outcome(True, "torch.rms_norm")


def _fusion_in_mode(module: nn.Module, width: int, training: bool) -> _Fusion | None:
    trace = traced(module, training=training)
    if trace is None or trace.keeps_state or not all(map(_is_harmless, trace.graph.nodes)):
        return None
    addends = [x for node in trace.graph.nodes if name_of(node) == "add" for x in node.args]
    epsilons = [float(x) for x in addends if isinstance(x, int | float)]
    for epsilon, adds_one in itertools.product(epsilons, (False, True)):
        fusion = _Fusion(epsilon, adds_one, fused.settings_of(module))
        if all(_agrees(fusion, trace.graph, width, dtype) for dtype in _DTYPES):
            return fusion
    return None


def _is_harmless(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "get_attr":
        return node.target == "weight"
    return node.args[1] == "dtype" if name_of(node) == "getattr" else name_of(node) in _HARMLESS


def _agrees(fusion: _Fusion, graph: fx.Graph, width: int, dtype: torch.dtype) -> bool:
    """Compare the two on rows of many sizes, down to those where epsilon is all that counts."""
    generator, holder = torch.Generator().manual_seed(0), nn.Module()
    normal = torch.randn(13, width, generator=generator, dtype=torch.float32, device="cpu")
    sizes = torch.logspace(-9, 2, 12, dtype=torch.float32, device="cpu")
    holder.weight = weight = normal[0].to(dtype)
    rows = (normal[1:] * sizes[:, None]).to(dtype)
    for x in (rows, rows.view(2, 3, 2, width)):
        try:
            with without_autocast():
                theirs = fx.Interpreter(holder, graph=graph).run(x.clone())
        except Exception:  # It needs shapes that these samples lack.
            return False
        ours = fusion.apply(x, weight)
        if not isinstance(theirs, Tensor) or (theirs.dtype, theirs.shape) != (dtype, ours.shape):
            return False
        if dtype == torch.float32:  # The others only show the result's dtype.
            error = (theirs - ours).norm(dim=-1)
            if not (error <= 1e-5 * ours.norm(dim=-1)).all():
                return False
    return True
