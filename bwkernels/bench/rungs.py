"""The products that the ladder runs, from the simplest kernel to the fullest.

A rung is one product that uses one feature more than an earlier rung. On a GPU that has never run
these kernels, the lowest rung that fails therefore names the feature that is at fault.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from bwkernels import GemmConfig, QuantizedTensor, gemm, moe, quantize
from bwkernels.bench.precisions import Dtype, precision
from bwkernels.bench.shapes import Shape
from bwkernels.gemm import api
from bwkernels.gemm.describe.operands import is_decoded

# Takes `a`, `b` and a config. Gives what the kernel computed, and the same in float64.
Calculation = Callable[[Any, Any, GemmConfig | None], tuple[torch.Tensor, torch.Tensor]]

_TOLERANCE = 2**-7  # Twice the error of rounding the result to bfloat16.


def _product(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    # A weight that is decoded on chip is rounded to the other operand's type.
    expected = _float64(a) @ _float64(b.dequantize().to(a.dtype) if is_decoded(b, a) else b)
    return gemm(a, b, out=_poisoned(expected), config=config), expected


def _fused(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    product = a.double() @ b.double()
    c, bias = (torch.randn_like(x, dtype=a.dtype) * 8 for x in (product, product[0]))
    out = _poisoned(product)
    gemm(a, b, bias=bias, c=c, alpha=0.5, activation="relu", out=out, config=config)
    return out, torch.relu(0.5 * product + c + bias)


def _chained(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Two launches back to back. The second reads poison if it does not wait for the first."""
    first, second = _poisoned(a), _poisoned(a.new_empty(a.shape[0], b.shape[1]))
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device).t()
    gemm(a, identity, out=first, config=config)
    gemm(first, b, out=second, config=config)
    return second, a.double() @ b.double()


def _groups_of_rows(
    a: Any, b: Any, config: GemmConfig | None, *, gathers: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Three groups, the second of them empty, and a tail. The last one's weight is negated."""
    rows, first, last = len(a), len(a) // 3 + 1, len(a) - 5
    index = torch.arange(rows - 1, -1, -1, dtype=torch.int32, device=a.device) if gathers else None
    expected = (a.flip(0) if gathers else a).double() @ b.double()
    expected[first:last] *= -1
    expected[last:] = 0
    offs, weights = torch.tensor([first, first, last], device=a.device), torch.stack([b, b, -b])
    out = _poisoned(expected)
    return api.gemm(a, weights, offs=offs, a_index=index, out=out, config=config), expected


def _groups_of_k(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    first, last = len(b) // 3 + 1, len(b) - 5
    parts = slice(first), slice(0), slice(first, last)
    expected = torch.stack([a[:, part].double() @ b[part].double() for part in parts])
    offs = torch.tensor([first, first, last], device=a.device)
    return api.gemm(a, b, offs=offs, out=_poisoned(expected), config=config), expected


def _quantized(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The epilogue and the kernel of `quantize` must round alike."""
    fused = gemm(a, b, out_format="fp8_group", config=config)
    apart = quantize(gemm(a, b, config=config), "fp8_group")
    return _float64(fused), _float64(apart)


def _experts(a: Any, b: Any, config: GemmConfig | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Two experts, the second with a negated first weight. Each token takes one of them twice."""
    up, second = torch.stack([b.t(), -b.t()]), torch.arange(len(a), device=a.device) % 3 == 0
    down = torch.eye(*b.shape, dtype=b.dtype, device=b.device).repeat(2, 1, 1)
    index = second.long().unsqueeze(1).expand(-1, 2)
    result = moe(a, up, down, index, a.new_full(index.shape, 0.5), activation="relu")
    hidden = torch.relu(a.double() @ b.double() * (1 - 2 * index[:, :1]))
    return result, hidden @ down[0].double().t()


def _float64(operand: Any) -> torch.Tensor:
    return (operand.dequantize() if isinstance(operand, QuantizedTensor) else operand).double()


def _poisoned(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, math.nan, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Rung:
    name: str
    shape: Shape
    config: GemmConfig | None = None  # None leaves the choice to the library.
    dtype: Dtype = torch.bfloat16
    calculation: Calculation = _product
    dependent_launch: bool = False  # Whether a kernel may start before the previous one has ended.

    def run(self, device: str) -> None:
        """Raise an AssertionError if the result is wrong. On "meta" tensors, nothing is checked."""
        torch.manual_seed(0)
        a, b = precision(self.dtype).operands(self.shape, device)
        result, expected = self.calculation(a, b, self.config)
        if device != "meta":
            slack = _TOLERANCE * float(expected.abs().mean())
            torch.testing.assert_close(result.double(), expected, rtol=_TOLERANCE, atol=slack)


def rungs(arch: str, sm_count: int) -> list[Rung]:
    """The ladder for one GPU. Its larger problems grow with the number of SMs."""
    # Several tiles for each SM, and a number of K blocks that is no multiple of the stages.
    waves = Shape(512, 128 * sm_count, 320)
    ragged = Shape(waves.m - 127, waves.n - 3, waves.k - 8)
    long_k = Shape(128, 256, 2048)
    side = 32 * sm_count  # Over 4096 on an H100 or a B200.

    alone = GemmConfig(
        tile=(128, 128, 64),
        cluster=(1, 1),
        stages=3,
        scheduler="static",
        use_2cta=False,
        gpc_order=False,
    )
    dynamic = replace(alone, scheduler="dynamic")
    gathering = functools.partial(_groups_of_rows, gathers=True)
    formats = ["fp8", "int8_weights", "int4_weights", "mxfp4_weights", "fp8_block"]
    if arch == "sm_90a":
        own = [
            Rung("multicast", waves, replace(dynamic, cluster=(2, 2), use_2cta=None)),
            Rung("ping-pong", waves, replace(dynamic, pingpong=True)),
            Rung("stream-k", long_k, replace(alone, stream_k=True)),
        ]
    else:
        formats += ["mxfp8", "nvfp4"]
        pair = replace(dynamic, tile=(256, 128, 64), cluster=(2, 1), use_2cta=True)
        own = [
            Rung("2-sm-mma", waves, pair),
            Rung("multicast", waves, replace(pair, cluster=(2, 2))),
            Rung("mixed-clusters", waves, replace(pair, cluster=(2, 2), mixed_clusters=True)),
        ]
    return [
        Rung("one-tile", Shape(128, 128, 64), alone),
        Rung("pipeline", Shape(128, 128, 1024), alone),
        Rung("persistent", waves, alone),
        Rung("ragged-edges", ragged, alone),
        Rung("transposed", replace(waves, layout="tn"), alone),
        Rung("epilogue", waves, alone, calculation=_fused),
        Rung("trimmed", waves, replace(alone, trim=32)),
        Rung("dynamic-scheduler", waves, dynamic),
        Rung("tapered", replace(waves, n=waves.n - 40), replace(dynamic, trim=0, taper=16)),
        Rung("serpentine", waves, replace(dynamic, serpentine=True)),
        *own,
        Rung("split-k", long_k, replace(alone, split_k=2)),
        *(Rung(name.replace("_", "-"), replace(waves, k=512), dtype=name) for name in formats),
        Rung("ragged-m", waves, calculation=_groups_of_rows),
        Rung("gathered", waves, calculation=gathering),
        Rung("ragged-k", replace(waves, layout="tn"), calculation=_groups_of_k),
        Rung("masked-k", waves, calculation=_groups_of_k),
        Rung("quantized-result", waves, calculation=_quantized),
        Rung("moe", Shape(4 * sm_count, 256, 320), calculation=_experts),
        Rung("dependent-launch", waves, dynamic, calculation=_chained, dependent_launch=True),
        Rung("plain-call", Shape(side, side, side), dependent_launch=True),
    ]
