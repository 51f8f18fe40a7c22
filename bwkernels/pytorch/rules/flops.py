"""The FLOPs of our operators, counted as for `torch.mm`: two for each term of each sum.

`FlopCounterMode` reports them. The compiler also weighs them when it chooses, under an activation
memory budget, what to compute again in the backward pass. But it weighs only the operators on its
list of costly ones, and takes the others to be free, so ours must be on that list too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from bwkernels import torch_private
from bwkernels.pytorch.epilogue import trace
from bwkernels.pytorch.epilogue.product import trace_of
from bwkernels.pytorch.mlp.forward import Settings
from bwkernels.pytorch.moe.layer import Layer, sums_of

_Shape = Sequence[int]


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    ours = torch.ops.bwkernels
    register_flop_formula(ours.gemm)(_gemm)
    register_flop_formula(ours.stacked_gemm)(_gemm)
    register_flop_formula(ours.gemm_out)(_gemm_out)
    register_flop_formula(ours.linear_cross_entropy)(_loss)
    register_flop_formula(ours.quantized_gemm)(_quantized_gemm)
    register_flop_formula(ours.quantized_gemm_out)(_quantized_gemm_out)
    register_flop_formula(ours.fused_gemm)(_fused_gemm)
    register_flop_formula(ours.grouped_gemm)(_grouped_gemm)
    register_flop_formula(ours.quantizing_gemm)(_quantizing_gemm)
    register_flop_formula(ours.mlp)(_mlp)
    register_flop_formula(ours.moe)(_moe)
    register_flop_formula(ours.moe_backward)(_moe_backward)


def mark_as_costly() -> None:
    ours = torch.ops.bwkernels
    torch_private.mark_compute_intensive(
        ours.gemm, ours.quantized_gemm, ours.fused_gemm, ours.grouped_gemm, ours.mlp, ours.moe
    )


def _gemm(a: _Shape, *_: Any, out_shape: _Shape, **__: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _gemm_out(out: _Shape, a: _Shape, *_: Any, **__: Any) -> int:
    return _gemm(a, out_shape=out)


def _quantized_gemm(a: _Shape, *rest: Any, out_shape: _Shape, **_: Any) -> int:
    """A quantized operand's tensor holds packed and padded bytes, so K is read from `a_k`."""
    _b, _bias, _c, _scales, _tensor_scale, a_format, a_k = rest[:7]
    if a_format is None:
        return _gemm(a, out_shape=out_shape)
    is_transposed = a_format.endswith((" t", " T"))  # Then its stored rows run along K.
    return 2 * math.prod(out_shape) * (a[-2] if is_transposed else a_k)


def _quantized_gemm_out(out: _Shape, *inputs: Any, **_: Any) -> int:
    return _quantized_gemm(*inputs, out_shape=out)


def _fused_gemm(tensors: Sequence[_Shape], *rest: Any, out_shape: _Shape, **_: Any) -> int:
    """A gated product has two sums for each element, and a derivative has several outputs."""
    names, numbers, formats, lengths = rest[:4]
    activation = rest[7] if len(rest) > 7 else None  # The dispatcher leaves out last defaults.
    sums = outputs = 1
    if activation is not None:
        arguments, _operations, words = trace.parse(trace_of(activation))
        sums, outputs = arguments - len(numbers) - names.count("extras"), len(words)
    a_format = formats.split(",")[0] or None
    details = None, None, None, None, None, a_format, lengths[0]
    return _quantized_gemm(tensors[0], *details, out_shape=out_shape) * sums // outputs


def _quantizing_gemm(_format: str, *product: Any, out_shape: Sequence[_Shape], **_: Any) -> int:
    return _fused_gemm(*product, out_shape=out_shape[0])


def _grouped_gemm(offs: _Shape, tensors: Sequence[_Shape], *rest: Any, **shapes: Any) -> int:
    """It counts the tail too, which the host cannot see. Groups that cut K share its terms."""
    cuts_k = len(tensors[0]) == len(tensors[rest[0].split().index("b")])
    return _fused_gemm(tensors, *rest, **shapes) // (max(offs[0], 1) if cuts_k else 1)


def _mlp(x: _Shape, *_: Any, out_shape: Sequence[_Shape], **__: Any) -> int:
    result, *sums = out_shape
    return _gemm(sums[0], out_shape=result) + len(sums) * _gemm(x, out_shape=sums[0])


def _moe(*arguments: Any, **_: Any) -> int:
    return sum(_moe_products(arguments))


def _moe_backward(
    grad: _Shape, kept: Any, wanted: Sequence[bool], *arguments: Any, **_: Any
) -> int:
    (first, second), wants = _moe_products(arguments), Layer(*wanted)
    has_slopes = any(wants._replace(down_bias=False))
    return first * (wants.x + wants.gate_up) + second * (wants.down + has_slopes)


def _moe_products(arguments: Sequence[Any]) -> tuple[int, int]:
    """Every pair counts, since the host cannot tell which have an index out of range.

    A quantized tensor's last dimension counts bytes, so the sizes are read from the others.
    """
    count = len(Layer._fields)
    shapes, settings = Layer(*arguments[:count]), Settings(*arguments[count : count + 5])
    first = 2 * math.prod(shapes.top_k_index) * shapes.gate_up[1] * shapes.down[1]
    return first, first // sums_of(settings)


def _loss(x: _Shape, weight: _Shape, *rest: Any, **_: Any) -> int:
    """One product for the logits, and one each for the gradients of `x` and of the weight."""
    wanted = rest[3]
    return 2 * math.prod(x) * weight[0] * (1 + wanted[0] + wanted[1])
