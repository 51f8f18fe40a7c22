"""What follows a router's product: its operator `torch.ops.bwkernels.top_k`, and its gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.experts import kernels
from bwkernels.experts.spec import MAX_ROUTED, MAX_TOP_K
from bwkernels.gemm.config import check_count
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.operands import HALVES
from bwkernels.gemm.launch import memo
from bwkernels.pytorch.moe.forward import in_memory
from bwkernels.pytorch.watchers import (
    is_under_any_transform,
    is_unrecorded,
    is_unwatched,
    needs_grad,
)
from bwkernels.runtime.targets import target_for

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "top_k(Tensor logits, int k, bool over_all, bool in_float32, int? max_sms) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
_TOP_K = torch.ops.bwkernels.top_k.default


class Rule(NamedTuple):
    """How each token's logits become weights and an index. Pickles name this class."""

    k: int
    over_all: bool  # Whether the softmax is over all the experts, and not only the chosen ones.
    in_float32: bool  # Whether the weights are, and not in the dtype of the logits.
    max_sms: int | None = None

    def weight_dtype(self, logits: Tensor) -> torch.dtype:
        return torch.float32 if self.in_float32 else logits.dtype


def top_k(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The weights and the index of each token's experts, with the largest logit first."""
    if _breaks_ties_otherwise(logits) or type(logits) not in (Tensor, torch_private.FakeTensor):
        return composed(logits, rule)
    if is_unwatched(logits):
        return _record(logits, rule) if needs_grad(logits) else _launched(logits, rule)
    return composed(logits, rule) if is_under_any_transform() else _TOP_K(logits, *rule)


def _breaks_ties_otherwise(logits: Tensor) -> bool:
    """Whether PyTorch would not take the first of equal logits, as the kernel does.

    Logits of 16 bits are often equal, and an emulated model must keep its stock twin's experts.
    """
    return logits.is_cpu


def composed(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The same in PyTorch's operators."""
    chosen, index = logits.topk(rule.k)
    shares = (logits if rule.over_all else chosen).softmax(-1, dtype=torch.float32)
    weights = shares.gather(-1, index) if rule.over_all else shares
    return weights.to(rule.weight_dtype(logits)), index


def recalled(logits: Tensor, rule: Rule) -> Any:
    """The launch of an earlier call on such logits, or None."""
    return memo.recall((rule, logits.shape), (logits,))


def _launched(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    launch: Any = recalled(logits, rule)
    if launch is None:
        results = _results_like(logits, *rule)
        validation.check_storage("logits", logits)
        if (dense := in_memory(logits).contiguous()) is not logits:
            return _launched(dense, rule)
        if (target := target_for(logits.device)) is None or len(logits) == 0:
            return results
        launch = kernels.TopK(target, logits, results[0], rule.over_all, rule.max_sms)
        memo.remember((rule, logits.shape), (logits,), launch)
    return launch(logits)


def _results_like(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Check the operator's arguments, and make room for its results."""
    rule = Rule(*arguments)
    if logits.dtype not in HALVES:
        raise TypeError(f"logits must be bfloat16 or float16, got {logits.dtype}")
    if logits.dim() != 2 or logits.shape[1] > MAX_ROUTED:
        raise ValueError(
            f"logits must be a matrix of at most {MAX_ROUTED} columns, got {tuple(logits.shape)}"
        )
    most = min(MAX_TOP_K, logits.shape[1])
    if not 1 <= rule.k <= most:
        raise ValueError(f"k must be from 1 to {most}, got {rule.k}")
    check_count("max_sms", rule.max_sms)
    weights = logits.new_empty(logits.shape[0], rule.k, dtype=rule.weight_dtype(logits))
    return weights, torch.empty_like(weights, dtype=torch.int64)


def _save(ctx: Any, logits: Tensor, index: Tensor, rule: Rule) -> None:
    ctx.save_for_backward(logits, index)
    ctx.mark_non_differentiable(index)
    ctx.rule = rule


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    """In one launch, unless autograd, a compiler or a transform has to see the operators."""
    (logits, index), rule = ctx.saved_tensors, ctx.rule
    tensors = logits, index, grad
    if needs_grad(*tensors) or not is_unrecorded(*tensors) or len(grad) == 0:
        return _composed_gradient(*tensors, rule.over_all)
    if (target := target_for(grad.device)) is None:
        return torch.empty_like(logits)
    logits, index, grad = (in_memory(tensor).contiguous() for tensor in tensors)
    validation.check_storage("the weights' gradient", grad)
    return kernels.top_k_gradient(target, logits, index, grad, rule.over_all, rule.max_sms)


def _composed_gradient(logits: Tensor, index: Tensor, grad: Tensor, over_all: bool) -> Tensor:
    """That of a softmax. It starts again from the logits, since the weights may be rounded."""
    grad = grad.float()
    if over_all:
        shares = logits.softmax(-1, dtype=torch.float32)
        grad = torch.zeros_like(shares).scatter(-1, index, grad)
    else:
        shares = logits.gather(-1, index).softmax(-1, dtype=torch.float32)
    slopes = (shares * (grad - (shares * grad).sum(-1, keepdim=True))).to(logits.dtype)
    return slopes if over_all else torch.zeros_like(logits).scatter(-1, index, slopes)


class _TopK(torch.autograd.Function):
    """Eager autograd, without the dispatcher's two trips into Python."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
        weights, index = _launched(logits, rule)
        _save(ctx, logits, index, rule)
        return weights, index

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor, None]:
        return _gradient(ctx, grad), None


def _top_k(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    if isinstance(logits, torch_private.FakeTensor):  # `precompile` must see real meta tensors.
        return _results_like(logits, *arguments)
    return _launched(logits, Rule(*arguments))


_record = torch_private.bare_apply(_TopK)
_library.impl("top_k", _top_k, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(_TOP_K, _top_k, lib=_library)
torch.library.register_autograd(
    _TOP_K,
    lambda ctx, grad, _: (_gradient(ctx, grad), *[None] * len(Rule._fields)),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], output[1], Rule(*inputs[1:])),
    lib=_library,
)
