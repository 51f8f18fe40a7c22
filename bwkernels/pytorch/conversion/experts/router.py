"""Run a router as two launches, if it is a product, a choice of the largest logits and a softmax.

transformers spells that out in up to seven operators. In eager generation they keep the host for
longer than all the experts do.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bwkernels.gemm import api
from bwkernels.gemm.launch.call import Call
from bwkernels.pytorch import shortcut
from bwkernels.pytorch.conversion import classes, fused, obstacles
from bwkernels.pytorch.conversion.bypass import names_in_forward
from bwkernels.pytorch.conversion.experts.router_form import Fusion, fusion_of
from bwkernels.pytorch.conversion.kind import Converted, Limits, Outcome, Site, StandIn
from bwkernels.pytorch.functional import linear
from bwkernels.pytorch.moe.top_k import Rule, recalled, top_k
from bwkernels.torch_private import FakeTensor, is_any_autocast_enabled

_WEIGHTS = Tensor, nn.Parameter, FakeTensor


class FusedRouter(fused.Fused, Converted):
    """What goes before the class of a router. Pickles name this class."""

    fusion_of_bwkernels: Fusion | None
    weight: Tensor
    bias: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion = self.fusion_of_bwkernels
        if fusion is None or kwargs or len(args) != 1:
            return super().forward(*args, **kwargs)
        x, weight, rule = args[0], self.weight, fusion.rule
        tensors = (x, weight, self.bias) if fusion.has_bias else (x, weight)
        is_plain = shortcut.is_plain_inference(x)
        way = "router", rule, fusion.limits.use_2cta, fusion.limits.batch_invariant, len(tensors)
        if is_plain and (results := shortcut.repeat_whole(way, tensors)) is not None:
            return fusion.results(x, *results)
        if not _suits(x, weight, fusion):
            return super().forward(x)
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        limits = fusion.limits
        logits = linear(
            rows,
            *tensors[1:],
            use_2cta=limits.use_2cta,
            batch_invariant=limits.batch_invariant,
            max_sms=limits.max_sms,
        )
        weights, index = top_k(logits, rule)
        if is_plain and rows is x:
            shortcut.remember_whole(way, tensors, _launches(tensors, logits, fusion))
        return fusion.results(x, logits, weights, index)

    def stand_ins(self, dtype: torch.dtype | None) -> Iterator[StandIn]:
        if (fusion := self.fusion_of_bwkernels) and self.weight.dtype in obstacles.HALVES:
            (experts, width), dtype = self.weight.shape, dtype or self.weight.dtype
            shapes = (experts, width), (experts,) if fusion.has_bias else None
            strides = self.weight.stride(), (1,) if fusion.has_bias else None
            yield StandIn(_Routing(fusion.rule), width, dtype, shapes, strides, fusion.limits)


def _suits(x: Any, weight: Any, fusion: Fusion) -> bool:
    """Whether the call is of the kind that the samples have shown."""
    if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "placements"):  # That is a DTensor.
        return False
    return (
        type(weight) in _WEIGHTS
        and (dtype := weight.dtype) in obstacles.HALVES
        and (x.dtype == dtype or is_any_autocast_enabled())
        and (x.dim() == 2 or (x.dim() > 2 and fusion.flattens is not None))
        and x.shape[-1] == weight.shape[1]
    )


def _launches(tensors: Sequence[Tensor], logits: Tensor, fusion: Fusion) -> Any:
    """The two prepared calls that have just run, as one. It is None if they took a longer way."""
    if (choose := recalled(logits, fusion.rule)) is None:
        return None
    bias = tensors[2] if fusion.has_bias else None
    request = api.Request(tensors[0], tensors[1].t(), bias=bias, **vars(fusion.limits))
    if not isinstance(multiply := api.call_for(request, request.tensors()), Call):
        return None

    def launch(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        logits = multiply(tensors, shortcut.ONES)  # It reads only the weight's address.
        return logits, *choose(logits)

    return launch


@dataclass(frozen=True)
class _Routing:
    rule: Rule

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, **limits: Any) -> Tensor:
        weights, _ = top_k(linear(x.flatten(0, -2), weight, bias, **limits), self.rule)
        return weights.view(len(x), -1, self.rule.k)


class RouterKind:
    """Recognises a module that has one matrix, and whose forward looks for the largest values."""

    def recognises(self, module: nn.Module) -> bool:
        held = dict(module.named_parameters())
        if held.keys() - {"bias"} != {"weight"} or nn.parameter.is_lazy(held["weight"]):
            return False
        return held["weight"].ndim == 2 and "topk" in names_in_forward(classes.own_class(module))

    def weights(self, module: Any) -> dict[Hashable, int]:
        return {id(module.weight): module.weight.numel()}

    def matrices(self, module: nn.Module) -> dict[str, bool]:
        return {}  # Quantizing it would send tokens to other experts, and save next to nothing.

    def convert(self, module: nn.Module, site: Site, limits: Limits) -> Outcome:
        self.restore(module)
        tensors = obstacles.tensors_of(module)
        found = (
            obstacles.in_parents(site)
            or obstacles.in_forward(module)
            or obstacles.in_tensors(tensors)
            or obstacles.in_device(module, site)
            or _in_types(tensors)
            or fusion_of(module, limits)
        )
        if isinstance(found, str):
            return Outcome(False, found)
        fused.install(module, FusedRouter, found)
        return Outcome(True, f"bwkernels.linear, and one launch for the top {found.rule.k}")

    def restore(self, module: nn.Module) -> None:
        fused.restore(module)


def _in_types(tensors: list[Tensor]) -> str | None:
    if any(map(obstacles.is_dtensor, tensors)):
        return "it is a router whose weight is a DTensor: convert the model before you shard it"
    if any(tensor.dtype not in obstacles.HALVES for tensor in tensors):
        return "it is a router in float32, whose precision decides the experts: cast it to 16 bits"
    return None
