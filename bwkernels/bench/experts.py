"""The layers that `bwkernels sweep --experts` times, and each library's way to compute them."""

import contextlib
import csv
import functools
import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import bwkernels
from bwkernels.bench import timing
from bwkernels.bench.layers import COMPILED, EAGER, OURS, QUACK, Forward
from bwkernels.bench.precisions import LOW_PRECISIONS, twin_of, twinned

SONIC = "SonicMoE"
GROUPED, MOE = KINDS = "grouped_mm", "moe"
UNIFORM, SKEWED = ROUTINGS = "uniform", "skewed"
FEWEST_TOKENS_IN_TRAINING = 4096
FORMATS = ("fp8_block", *(name for name in LOW_PRECISIONS if name.endswith("_weights")))

_SIZES = ("tokens", "hidden", "intermediate", "experts", "top_k")
_MOST_ROUTINGS = 32


@dataclass(frozen=True)
class Experts:
    """A SwiGLU layer of experts at one size, or only its first product."""

    kind: str
    routing: str
    name: str
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    backward: bool = False
    format: str | None = None  # One of `FORMATS`. PyTorch then gets the same values in 16 bits.

    def __str__(self) -> str:
        return f"{self.kind}, {self.routing}, {self.name}, {self.tokens} tokens"

    @property
    def flops(self) -> int:
        matrices = 3 if self.kind == MOE else 2
        passes = 3 if self.backward else 1
        return 2 * self.tokens * self.top_k * self.hidden * self.intermediate * matrices * passes

    @property
    def activations(self) -> str | None:
        """The format to which our side quantizes its input, within the time that is measured."""
        kind = self.format and LOW_PRECISIONS[self.format].a
        return kind if isinstance(kind, str) else None

    def index(self, seed: int) -> Tensor:
        """Each token's experts, on the CPU. If skewed, `top_k` experts get half of all rows."""
        generator, top_k = torch.Generator().manual_seed(seed), self.top_k
        scores = torch.rand(self.tokens, self.experts, generator=generator)
        if self.routing == UNIFORM:
            return scores.topk(top_k).indices
        order = torch.randperm(self.experts, generator=generator)
        others = order[top_k:][scores[:, top_k:].topk(top_k).indices]
        return torch.where(scores[:, :top_k] < 0.5, order[:top_k], others)

    def weight_bytes(self, dtype: torch.dtype, seed: int) -> int:
        """The size of the weights that this routing uses."""
        size = LOW_PRECISIONS[self.format].sizes[1] if self.format else dtype.itemsize
        each = int((3 if self.kind == MOE else 2) * self.hidden * self.intermediate * size)
        return each * int(self.index(seed).flatten().bincount().count_nonzero())

    def seeds(self, dtype: torch.dtype, l2_bytes: int) -> range:
        """Those of enough routings that a call does not find its weights in the L2 cache."""
        count = math.ceil(timing.L2_LAPS * l2_bytes / self.weight_bytes(dtype, 0))
        return range(1 if self.backward else min(count, _MOST_ROUTINGS))

    def input_sets(self, dtype: torch.dtype, l2_bytes: int) -> list[tuple[Tensor, ...]]:
        """The sets differ only in their routing, since the weights take gigabytes."""
        first, *others = self.seeds(dtype, l2_bytes)
        inputs = self.inputs(dtype, "cuda", first)
        routings = [self._routing(seed, "cuda") for seed in others]
        return [inputs, *((*inputs[: -len(each)], *each) for each in routings)]

    def inputs(
        self, dtype: torch.dtype, device: torch.device | str, seed: int = 0
    ) -> tuple[Tensor, ...]:
        """The operands, for `moe` also the gradient of its result, and last the routing."""

        def normal(*shape: int, scale: float = 1.0) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

        def weight(n: int, k: int) -> Any:
            plain = normal(self.experts, n, k, scale=k**-0.5).requires_grad_(self.backward)
            is_b = self.kind == GROUPED  # A product takes it transposed.
            plain = plain.mT if is_b else plain
            if self.format is None:
                return plain
            return twinned(plain, str(LOW_PRECISIONS[self.format].b), transposed=is_b)

        tokens, hidden, inner = self.tokens, self.hidden, self.intermediate
        gate_up, routing = weight(2 * inner, hidden), self._routing(seed, device)
        if self.kind == GROUPED:
            return normal(tokens * self.top_k, hidden), gate_up, *routing
        x, shares = normal(tokens, hidden), normal(tokens, self.top_k).softmax(1)
        for leaf in (x, shares):
            leaf.requires_grad_(self.backward)
        return x, gate_up, weight(hidden, inner), shares, normal(tokens, hidden), *routing

    def _routing(self, seed: int, device: torch.device | str) -> tuple[Tensor, ...]:
        """The index; or for a product, the groups' ends, and the same after a 0 for QuACK."""
        index = self.index(seed)
        if self.kind == MOE:
            return (index.to(device),)
        ends = index.flatten().bincount(minlength=self.experts).cumsum(0).int()
        return ends.to(device), F.pad(ends, (1, 0)).to(device)

    def step(self, forward: Forward, *inputs: Any) -> tuple[Tensor, ...]:
        """The result, and with `backward` the gradients of x, the weights and the routing's."""
        if self.kind == GROUPED:
            return (forward(*inputs),)
        *leaves, upstream, index = inputs
        result = forward(*leaves[:3], index, leaves[3])
        if not self.backward:
            return (result,)
        return result.detach(), *torch.autograd.grad(result, leaves, upstream)

    def forward_of(self, library: str) -> Forward:
        if library == COMPILED:
            return torch.compile(self.forward_of(EAGER), dynamic=False, fullgraph=True)
        forward = (_PRODUCTS if self.kind == GROUPED else _LAYERS)[library]
        if library == EAGER and self.format:
            return lambda *inputs: forward(*map(_plain, inputs))
        if activations := self.activations:
            return lambda x, *rest: forward(bwkernels.quantize(x, activations), *rest)
        return forward


def suite() -> list[Experts]:
    """Layers of public models, from one token to a training batch, in each kind and routing."""
    with Path(__file__).with_name("experts.csv").open(newline="") as file:
        rows = [(row["name"], [int(row[size]) for size in _SIZES]) for row in csv.DictReader(file)]
    layers = []
    for kind in KINDS:
        for name, (tokens, hidden, inner, experts, top_k) in rows:
            backward = kind == MOE and tokens >= FEWEST_TOKENS_IN_TRAINING
            sizes = tokens, hidden, inner, experts, top_k
            layers += [Experts(kind, routing, name, *sizes, backward) for routing in ROUTINGS]
    return layers


def _plain(operand: Any) -> Tensor:
    return twin_of(operand) if isinstance(operand, bwkernels.QuantizedTensor) else operand


def _eager_moe(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """A sort, a gather, two grouped products and a weighted sum. It never waits for the GPU."""
    experts, order = index.flatten().sort(stable=True)
    every = torch.arange(len(down), device=x.device)
    offs = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // index.shape[1]], gate_up.mT, offs=offs).chunk(2, 1)
    rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offs)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(*index.shape, -1) * weights.unsqueeze(2)).sum(1)


def _sonic_moe(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    sonic, (tokens, top_k) = importlib.import_module("sonicmoe"), index.shape
    token_of_row = torch.arange(tokens * top_k, dtype=torch.int32, device=x.device) // top_k
    return sonic.moe_general_routing_inputs(
        x=x,
        router_scores=weights.flatten(),
        token_indices=token_of_row,
        expert_indices=index.flatten().int(),
        w1=gate_up.permute(1, 2, 0),
        b1=None,
        w2=down.permute(1, 2, 0),
        b2=None,
        E=len(down),
        stream_id=None,
        activation_type=sonic.enums.ActivationType.SWIGLU,
        is_inference_mode_enabled=not x.requires_grad,
        concat_layout=True,
    )[0]


@contextlib.contextmanager
def sonic_untuned() -> Iterator[None]:
    """SonicMoE calls QuACK's products with their tuner on, which takes minutes for each shape."""
    with contextlib.ExitStack() as stack:
        for part in ("forward", "backward"):
            module = importlib.import_module(f"sonicmoe.functional.{part}")
            for name in vars(module).keys() & {"gemm", "gemm_gated", "gemm_dgated"}:
                untuned = functools.partial(getattr(module, name), tuned=False)
                stack.enter_context(mock.patch.object(module, name, untuned))
        yield


def _quack_product(a: Tensor, b: Tensor, ends: Tensor, bounds: Tensor) -> Tensor:
    gemm = importlib.import_module("quack.gemm_interface").gemm
    return gemm(a, b, cu_seqlens_m=bounds, tuned=False)


_PRODUCTS: dict[str, Forward] = {
    EAGER: lambda a, b, ends, _: F.grouped_mm(a, b, offs=ends),
    OURS: lambda a, b, ends, _: bwkernels.grouped_mm(a, b, offs=ends),
    QUACK: _quack_product,
}
_LAYERS: dict[str, Forward] = {EAGER: _eager_moe, OURS: bwkernels.moe, SONIC: _sonic_moe}
