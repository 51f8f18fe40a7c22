"""The types that a sweep can run: their operands, and PyTorch's way to multiply the same."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from bwkernels import torch_private
from bwkernels.bench.shapes import Shape
from bwkernels.gemm.describe.operands import Operand, scales_sums
from bwkernels.quant.quantize import quantize
from bwkernels.quant.tensor import QuantizedTensor

Dtype = torch.dtype | str  # bfloat16, float16, or a key of `LOW_PRECISIONS`.

# What the baseline takes in place of a quantized operand, made before the timing: the bfloat16
# weights that cuBLAS multiplies, or fp8's scales for each 128 of K in PyTorch's layout.
_twins: weakref.WeakKeyDictionary[QuantizedTensor, torch.Tensor] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Precision:
    a: torch.dtype | str  # A dtype, or a format of `quantize`.
    b: torch.dtype | str
    multiply: Callable[..., torch.Tensor]
    sizes: tuple[float, float, float]  # The bytes in an element of a, of b and of the result.
    epsilon: float = 2**-7  # What one rounding of the result, or of the operands, can do.
    fast_accum: bool = False

    @property
    def only_nt(self) -> bool:
        """`quantize` makes K contiguous, and Hopper would first copy int8 that is not."""
        return isinstance(self.b, str) or self.b == torch.int8

    def operands(
        self,
        shape: Shape,
        device: torch.device | str,
        fill: Callable[..., torch.Tensor] = torch.randn,
    ) -> tuple[Operand, Operand]:
        if isinstance(self.b, torch.dtype):
            is_random_integers = self.b == torch.int8 and fill is torch.randn
            return shape.operands(self.b, device, _random_bytes if is_random_integers else fill)
        x, w = shape.operands(torch.bfloat16, device, fill)
        if not isinstance(self.a, str):
            return x, twinned(w, self.b, transposed=True)
        a, b = quantize(x, self.a), quantize(w.t(), self.b).t()
        if scales_sums(a, b):
            _twins[a], _twins[b] = _scales_for_pytorch(a), _scales_for_pytorch(b)
        return a, b

    def baseline(self, a: Any, b: Any) -> torch.Tensor:
        if self.multiply is torch.mm:
            return torch.mm(a, _twins[b] if isinstance(b, QuantizedTensor) else b)
        try:
            return self.multiply(a, b, fast_accum=True) if self.fast_accum else self.multiply(a, b)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # That is how PyTorch refuses a size or a layout.
            raise NotImplementedError(str(error)) from None

    def tolerance(self, k: int) -> float:
        """Fast accumulation keeps about 14 bits, and cuts off the rest every 32 products."""
        return self.epsilon + (k / 32 * 2**-14 if self.fast_accum else 0)

    def traffic(self, shape: Shape) -> float:
        """The bytes of both operands and the result: the least that must cross the memory bus."""
        counts = shape.m * shape.k, shape.k * shape.n, shape.m * shape.n
        return sum(count * size for count, size in zip(counts, self.sizes, strict=True))

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Turn on TF32 if the operands need it."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if self.a == torch.float32:
            matmul.fp32_precision = "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = before


def twinned(weight: torch.Tensor, format: str, transposed: bool = False) -> QuantizedTensor:
    """Quantize one weight or a stack. It is overwritten with the rounded values, as its twin."""
    quantized = quantize(weight.mT, format).mT if transposed else quantize(weight, format)
    _twins[quantized] = weight.copy_(quantized.dequantize())
    return quantized


def twin_of(operand: QuantizedTensor) -> torch.Tensor:
    """What `Precision.operands` or `twinned` has made of an operand for other libraries."""
    return _twins[operand]


def _random_bytes(*size: int, **keywords: Any) -> torch.Tensor:
    return torch.randint(-128, 128, size, **keywords)


def _scaled_mm(a: QuantizedTensor, b: QuantizedTensor, fast_accum: bool = False) -> torch.Tensor:
    matrices = a.data[:, : a.k], b.data[: a.k]
    return torch_private.scaled_mm(
        *matrices, a.scales, b.scales, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def _block_scaled_mm(a: QuantizedTensor, b: QuantizedTensor) -> torch.Tensor:
    recipe = [ScalingType.BlockWise1x32]
    if a.format == "nvfp4":
        recipe = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    scale_a, scale_b = ([t for t in (q.scales, q.tensor_scale) if t is not None] for q in (a, b))
    swizzle = [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE][: len(recipe)]
    return torch.nn.functional.scaled_mm(
        a.data, b.data, scale_a, recipe, scale_b, recipe, swizzle, swizzle
    )


def _scales_for_pytorch(operand: QuantizedTensor) -> torch.Tensor:
    """Those of groups have their rows contiguous, and those of blocks their K, padded to fours."""
    scales = operand.stored.scales
    if operand.format == "fp8_group":
        return scales.new_empty(scales.shape[::-1]).t().copy_(scales)
    return torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4)).t()


def _group_scaled_mm(a: QuantizedTensor, b: QuantizedTensor) -> torch.Tensor:
    group, block = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
    scales = _twins[a], group, _twins[b], block if b.format == "fp8_block" else group
    return torch.nn.functional.scaled_mm(a.data[:, : a.k], b.data[: a.k], *scales)


LOW_PRECISIONS = {
    "tf32": Precision(torch.float32, torch.float32, torch.mm, (4, 4, 4), epsilon=2**-10),
    "fp8": Precision("fp8", "fp8", _scaled_mm, (1, 1, 2)),
    "fp8_fast": Precision("fp8", "fp8", _scaled_mm, (1, 1, 2), fast_accum=True),
    "fp8_row": Precision("fp8_row", "fp8_row", _scaled_mm, (1, 1, 2)),
    "fp8_row_fast": Precision("fp8_row", "fp8_row", _scaled_mm, (1, 1, 2), fast_accum=True),
    "fp8_block": Precision("fp8_group", "fp8_block", _group_scaled_mm, (1, 1, 2)),
    "fp8_group": Precision("fp8_group", "fp8_group", _group_scaled_mm, (1, 1, 2)),
    "int8": Precision(torch.int8, torch.int8, torch_private.int_mm, (1, 1, 4), epsilon=0),
    "fp8_weights": Precision(torch.bfloat16, "fp8_row", torch.mm, (2, 1, 2)),
    "int8_weights": Precision(torch.bfloat16, "int8_row", torch.mm, (2, 1, 2)),
    "fp8_block_weights": Precision(torch.bfloat16, "fp8_block", torch.mm, (2, 1, 2)),
    "int4_weights": Precision(torch.bfloat16, "int4", torch.mm, (2, 0.5, 2)),
    "mxfp4_weights": Precision(torch.bfloat16, "mxfp4", torch.mm, (2, 0.5, 2)),
    "nvfp4_weights": Precision(torch.bfloat16, "nvfp4", torch.mm, (2, 0.5, 2)),
    "mxfp8": Precision("mxfp8", "mxfp8", _block_scaled_mm, (1, 1, 2)),
    "mxfp4": Precision("mxfp4", "mxfp4", _block_scaled_mm, (0.5, 0.5, 2)),
    "nvfp4": Precision("nvfp4", "nvfp4", _block_scaled_mm, (0.5, 0.5, 2)),
}


def precision(dtype: Dtype) -> Precision:
    if isinstance(dtype, str):
        return LOW_PRECISIONS[dtype]
    return Precision(dtype, dtype, torch.mm, (2, 2, 2), torch.finfo(dtype).eps)
