"""The layers that `bwkernels sweep --layers` times, and each library's way to compute them."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import bwkernels
from bwkernels.bench import timing

EAGER, OURS, COMPILED, QUACK = "eager", "bwkernels", "torch.compile", "QuACK"
LIGER = "Liger"

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Layer:
    """A SwiGLU MLP or a loss, at one size."""

    kind: str  # "mlp" or "loss".
    tokens: int
    hidden: int
    width: int  # The intermediate size, or the vocabulary.
    backward: bool

    def __str__(self) -> str:
        return f"{self.group}, {self.hidden}×{self.width}"

    @property
    def group(self) -> str:
        passes = "with backward" if self.backward else "forward"
        return f"{self.kind} {passes}, {self.tokens} tokens"

    def inputs(self, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        """x and the weights; and last the targets, or the gradient of an MLP's result."""

        def normal(rows: int, columns: int, scale: float = 1.0) -> Tensor:
            return torch.empty(rows, columns, dtype=dtype, device=device).normal_(std=scale)

        tokens, hidden, width = self.tokens, self.hidden, self.width
        shapes = [(width, hidden)]
        if self.kind == "mlp":
            shapes, last = [*shapes, (width, hidden), (hidden, width)], normal(tokens, hidden)
        else:
            last = torch.randint(width, (tokens,), device=device)
        leaves = normal(tokens, hidden), *(normal(*shape, shape[1] ** -0.5) for shape in shapes)
        return *(leaf.requires_grad_(self.backward) for leaf in leaves), last

    def input_sets(self, dtype: torch.dtype, l2_bytes: int) -> Sequence[tuple[Any, ...]]:
        """What the timed calls go through, on the GPU."""
        make = functools.partial(self.inputs, dtype, "cuda")
        return [make()] if self.backward else timing.rotation(make, l2_bytes)

    def step(self, forward: Forward, *inputs: Any) -> tuple[Tensor, ...]:
        """The result, and with `backward` the gradients of x and the weights."""
        *leaves, last = inputs
        result = forward(*leaves) if self.kind == "mlp" else forward(*leaves, last)
        if not self.backward:
            return (result,)
        upstream = last if self.kind == "mlp" else None
        return result.detach(), *torch.autograd.grad(result, leaves, upstream)

    def forward_of(self, library: str) -> Forward:
        if library == COMPILED:
            return torch.compile(self.forward_of(EAGER), dynamic=False, fullgraph=True)
        return (_MLPS if self.kind == "mlp" else _LOSSES)[library]


_MLP_SIZES = (4096, 14336), (2048, 8192), (1024, 3072)
SUITE = (
    *(Layer("mlp", tokens, *size, False) for tokens in (16, 2048, 16384) for size in _MLP_SIZES),
    *(Layer("mlp", tokens, *size, True) for tokens in (2048, 16384) for size in _MLP_SIZES),
    Layer("loss", 8192, 1024, 151936, True),
    Layer("loss", 8192, 4096, 128256, True),
)


def _eager_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _quack_mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """It takes the gate's and the up weight as one tensor: see `joined`."""
    mlp = importlib.import_module("quack.mlp").mlp_func
    return mlp(x, gate_up, down, "swiglu", tuned=False, concat_layout=True)


def _quack_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    module = importlib.import_module("quack.linear_cross_entropy")
    return module.chunked_linear_cross_entropy(x, weight, target, tuned=False)


def _liger_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    swiglu = importlib.import_module("liger_kernel.transformers.functional").liger_swiglu
    return F.linear(swiglu(F.linear(x, gate), F.linear(x, up)), down)


def _liger_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    module = importlib.import_module("liger_kernel.transformers.functional")
    return module.liger_fused_linear_cross_entropy(x, weight, target)


def joined(tensors: tuple[Tensor, ...], first: int) -> tuple[Tensor, ...]:
    """The tensors, with those at `first` and after it made one."""
    pair = torch.cat([tensor.detach() for tensor in tensors[first : first + 2]])
    return (
        *tensors[:first],
        pair.requires_grad_(tensors[first].requires_grad),
        *tensors[first + 2 :],
    )


@contextlib.contextmanager
def quack_under_any_dsl() -> Iterator[None]:
    """QuACK 0.6.5 cannot make cache keys of some objects of DSL 4.9, so their types stand in."""
    identity = importlib.import_module("quack.gemm_runtime.identity")

    def key_or_type(key: Any, value: Any, *rest: Any) -> Any:
        try:
            return key(value, *rest)
        except TypeError:
            return type(value).__name__

    lenient = functools.partial(key_or_type, identity.semantic_value_key)
    with mock.patch.object(identity, "semantic_value_key", lenient):
        yield


def _our_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return bwkernels.mlp(x, (gate, up), down)


_MLPS: dict[str, Forward] = {
    EAGER: _eager_mlp,
    OURS: _our_mlp,
    QUACK: _quack_mlp,
    LIGER: _liger_mlp,
}
_LOSSES: dict[str, Forward] = {
    EAGER: _eager_loss,
    OURS: bwkernels.linear_cross_entropy,
    QUACK: _quack_loss,
    LIGER: _liger_loss,
}
