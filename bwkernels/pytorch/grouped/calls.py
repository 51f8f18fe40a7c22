"""Takes a grouped `Product` to the kernel: directly, through autograd, or through its operator.

`torch.ops.bwkernels.grouped_gemm` is that operator. `routing` says who has to see a call.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bwkernels import torch_private
from bwkernels.gemm.describe import validation
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.pytorch import derivatives, shortcut
from bwkernels.pytorch.epilogue.product import SCHEMA, Product
from bwkernels.pytorch.grouped import gradients, unfused
from bwkernels.pytorch.options import Maybe, Options, addends_of
from bwkernels.pytorch.watchers import is_unwatched, needs_grad

_library = torch.library.Library("bwkernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(f"grouped_gemm(Tensor offs, {SCHEMA}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
_GEMM = torch.ops.bwkernels.grouped_gemm.default
# The names of a product's tensors, if they are all that the shortcut passes beside the offsets.
_SIMPLE = {"a b": 2, "a b bias": 3}

way_of: Callable[..., Hashable] = functools.partial(shortcut.way_of, "grouped_mm")


def multiply(product: Product, offs: Tensor, way: Hashable = None) -> Tensor:
    """The result. If the call can be repeated without any checks, it is remembered under `way`."""
    inputs = *product.inputs(), offs
    if not is_unwatched(*inputs):
        return _watched(product, offs)
    wrap = None
    if needs_grad(*inputs):
        tensors, *rest = product.pack()
        wrap = functools.partial(_recording, rest)
        result = wrap(lambda *_: _launch(product, offs))((*tensors, offs), shortcut.ONES)
    else:
        result = _launch(product, offs)
    if way is not None and _is_simple(product) and _is_one_launch(product):
        shortcut.remember(product.request(offs=offs), way, wrap=wrap)
    return result


def times(a: Tensor, b: Tensor, offs: Tensor, options: Options, bias: Maybe = None) -> Tensor:
    """`multiply` for plain tensors and no activation, as derivatives need it."""
    way = None
    if not is_dynamo_compiling():
        limits = options.use_2cta, options.batch_invariant, options.max_sms
        way = way_of(None, options.out_dtype, *limits, None)
        if (result := shortcut.repeat(a, b, None, bias, way, offs)) is not None:
            return result
    return multiply(Product(a, b, addends_of(bias=bias), options), offs, way)


def _is_one_launch(product: Product) -> bool:
    """Not if the offsets cut the columns of a gated product, and so may part a gate from its up."""
    return product.options.activation is None or product.a.dim() == 2 or product.sums == 1


def _launch(product: Product, offs: Tensor) -> Tensor:
    """The result, unseen by autograd."""
    if _is_one_launch(product):
        return product.launch(offs)
    with torch.no_grad():
        checked = product if product.outputs > 1 else _with_out_dtype(product, offs)
        return unfused.multiply(Product.launch, checked, offs).contiguous()  # As traced.


def _with_out_dtype(product: Product, offs: Tensor) -> Product:
    """Check a product, and fill in the type of its result."""
    dtype = validation.check(product.request(offs=offs))[1]
    return product._replace(options=dataclasses.replace(product.options, out_dtype=dtype))


def _derivative(product: Product, offs: Tensor) -> Tensor:
    if is_unwatched(*product.inputs(), offs):
        return _launch(product, offs)
    return _GEMM(offs, *product.pack())


def _is_simple(product: Product) -> bool:
    is_plain = isinstance(product.a, Tensor) and isinstance(product.b, Tensor)
    return is_plain and product.b_up is None and product.bias_up is None and not product.extras


def _watched(product: Product, offs: Tensor) -> Tensor:
    if not is_dynamo_compiling():
        validation.check_types(product.request(offs=offs))  # The schema's errors would say less.
        if torch_private.is_transformed():
            return unfused.multiply(_transformed, _with_out_dtype(product, offs), offs)
    return _GEMM(offs, *product.pack())


def _save(ctx: Any, tensors: Sequence[Tensor], rest: Sequence[Any], wanted: Sequence[bool]) -> None:
    """Keep the tensors, whose last is `offs`. A frozen weight lets a plain product's input go."""
    ctx.rest, ctx.forms = rest, derivatives.forms_of(tensors[:-1])
    kept: list[Maybe] = list(tensors)
    if rest[0] in _SIMPLE and Options.from_schema(*rest[5:]).activation is None:
        kept[:2] = tensors[0] if wanted[1] else None, tensors[1] if wanted[0] else None
    ctx.save_for_backward(*kept)


def _gradients(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Maybe]:
    names, (*tensors, offs) = ctx.rest[0].split(), ctx.saved_tensors
    product, forms = Product.unpack(tensors, *ctx.rest), dict(zip(names, ctx.forms, strict=True))
    # Scales are constants, as they are for `gemm`.
    chosen = [name for name, wants in zip(names, wanted, strict=True) if wants and "." not in name]
    grads = gradients.backward(_WAYS, product, offs, forms, grad, chosen) if chosen else {}
    return [grads.get(name) for name in names]


class _Grouped(torch.autograd.Function):
    """Eager autograd, without the dispatcher's two trips into Python."""

    @staticmethod
    def forward(ctx: Any, call: Prepared, rest: list[Any], *tensors: Tensor) -> Tensor:
        _save(ctx, tensors, rest, ctx.needs_input_grad[2:])
        return call(tensors, shortcut.ONES)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        return None, None, *_gradients(ctx, grad, ctx.needs_input_grad[2:-1]), None


def _recording(rest: list[Any], call: Prepared) -> Prepared:
    return lambda tensors, _: _record(call, rest, *tensors)


class _Transformed(torch.autograd.Function):
    """A plain product for `torch.func` and forward mode, which cannot use the operator's rule."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, offs: Tensor, options: Options, bias: Maybe) -> Tensor:
        return _GEMM(offs, *Product(a, b, addends_of(bias=bias), options).pack())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, offs, ctx.options, bias = inputs
        ctx.save_for_backward(a, b, offs, bias)
        ctx.save_for_forward(a, b, offs, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        (a, b, offs, bias), names = ctx.saved_tensors, ("a", "b", "offs", "options", "bias")
        forms = dict(zip(("a", "b", "bias"), derivatives.forms_of((a, b, bias)), strict=True))
        wanted = [name for name, wants in zip(names, ctx.needs_input_grad, strict=True) if wants]
        product = Product(a, b, addends_of(bias=bias), ctx.options)
        grads = gradients.backward(_WAYS, product, offs, forms, grad, wanted)
        return tuple(grads.get(name) for name in names)

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, _: None, __: None, dbias: Maybe) -> Tensor:
        a, b, offs, _bias = ctx.saved_tensors
        return times(da, b, offs, ctx.options, dbias) + times(a, db, offs, ctx.options)


def _transformed(product: Product, offs: Tensor) -> Tensor:
    if not _is_simple(product):
        raise RuntimeError(
            "grouped_mm takes no quantized operand under torch.func or in forward mode: "
            "use torch.autograd, or dequantize the operand"
        )
    return _Transformed.apply(product.a, product.b, offs, product.options, product.addends[0])  # type: ignore[no-untyped-call]


def _gemm(offs: Tensor, tensors: list[Tensor], names: str, *rest: Any) -> Tensor:
    way = None
    if names in _SIMPLE and not rest[0]:  # It has no numbers.
        way, bias = ("grouped operator", *rest[3:]), tensors[2] if len(tensors) == 3 else None
        if (result := shortcut.repeat(tensors[0], tensors[1], None, bias, way, offs)) is not None:
            return result
    product = Product.unpack(tensors, names, *rest)
    result = _launch(product, offs)
    if way is not None and _is_one_launch(product):
        shortcut.remember(product.request(offs=offs), way)
    return result


def _fake_gemm(offs: Tensor, tensors: list[Tensor], *rest: Any) -> Tensor:
    product = Product.unpack(tensors, *rest)
    if not isinstance(tensors[0], torch_private.FakeTensor):  # `precompile` must see these.
        return _launch(product, offs)
    if (new := product.new_outputs()) is not None:
        return new[0]
    shape, dtype = validation.check(product.request(offs=offs))
    return tensors[0].new_empty(shape, dtype=dtype)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    offs, tensors, *rest = inputs
    _save(ctx, (*tensors, offs), rest, [tensor.requires_grad for tensor in tensors])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    _, wanted, *others = ctx.needs_input_grad
    # PyTorch takes an empty list of numbers for one of tensors, and wants one back.
    return None, _gradients(ctx, grad, wanted), *([] if x == [] else None for x in others)


def _batched_gemm(info: Any, dims: Any, offs: Tensor, *inputs: Any) -> tuple[Tensor, int]:
    """One launch for each index of a `vmap`."""
    pairs, results = list(zip((offs, *inputs[0]), (dims[0], *dims[1]), strict=True)), []
    for index in range(info.batch_size):
        ends, *tensors = (x if at is None else x.select(at, index) for x, at in pairs)
        results.append(_GEMM(ends, tensors, *inputs[1:]))
    return torch.stack(results), 0


_WAYS = gradients.Ways(multiply, times, _derivative)
_record = torch_private.bare_apply(_Grouped)
_library.impl("grouped_gemm", _gemm, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(_GEMM, _fake_gemm, lib=_library)
torch.library.register_autograd(_GEMM, _backward, setup_context=_setup_context, lib=_library)
torch.library.register_vmap(_GEMM, _batched_gemm, lib=_library)
