"""Fuse a model's MLPs, once their linear layers are converted.

A fused MLP multiplies by its layers' weights and calls none of its inner modules. So at each call
it checks that nothing would miss those calls, and otherwise runs its own forward as before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bwkernels import torch_private
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.request import Request
from bwkernels.pytorch import compiled, shortcut
from bwkernels.pytorch.conversion import fused, obstacles, quantized_shortcut
from bwkernels.pytorch.conversion.kind import Converted, Outcome, StandIn
from bwkernels.pytorch.conversion.layer import Layer, may_be_bypassed
from bwkernels.pytorch.conversion.mlp_form import Form, form_of
from bwkernels.pytorch.conversion.quantized_product import quantizing_mlp
from bwkernels.pytorch.mlp.forward import Settings, Tensors, recalled
from bwkernels.pytorch.mlp.functional import mlp
from bwkernels.quant.quantize import quantize


class _Fusion(NamedTuple):
    form: Form
    children: tuple[nn.Module | None, ...]  # Those that the form was read from.
    ups: tuple[Layer, ...]
    down: Layer
    others: tuple[nn.Module, ...]  # The activation's modules.
    settings: frozenset[str]  # The attributes that the forward may have read.


class FusedMlp(fused.Fused, Converted):
    """What goes before the class of an MLP. Pickles name this class."""

    fusion_of_bwkernels: _Fusion | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion = self.fusion_of_bwkernels
        if fusion is None or kwargs or len(args) != 1:
            return super().forward(*args, **kwargs)
        x, form = args[0], fusion.form
        if not is_dynamo_compiling() or (y := _compiled_inference(self, fusion, x)) is None:
            if not _still_holds(self, fusion, x):
                return super().forward(x)
            y = _fused_product(fusion, x)
        return y if form.dropout is None else getattr(self, form.dropout)(y)

    def stand_ins(self, dtype: torch.dtype | None) -> Iterator[StandIn]:
        fusion = self.fusion_of_bwkernels
        if fusion is None or not all(isinstance(x, Layer) for x in (*fusion.ups, fusion.down)):
            return
        # Of a sharded layer's shapes, the whole one comes last. Only that is ever fused.
        layers = [list(layer.stand_ins(dtype))[-1] for layer in (*fusion.ups, fusion.down)]
        if layers[0].dtype == torch.float32 and any(layer.outlines for layer in layers):
            return  # The layers are called one by one then.
        activations = getattr(fusion.down.quantized(), "activations", None)
        yield layers[0]._replace(
            function=_Products(fusion.form.activation, fusion.form.gate_is_last, activations),
            shapes=tuple(shape for layer in layers for shape in layer.shapes),
            strides=tuple(strides for layer in layers for strides in layer.strides),
            outlines=tuple(x for layer in layers for x in layer.outlines or (None, None)),
        )


@dataclass(frozen=True)
class _Products:
    activation: str
    gate_is_last: bool
    activations: str | None = None

    def __call__(self, x: Tensor, *parameters: Any, **limits: Any) -> Tensor:
        if self.activations is not None:
            return quantizing_mlp(x, parameters, self.activation, self.activations, limits)
        return _product(self.activation, self.gate_is_last, x, parameters, **limits)


def _fused_product(fusion: _Fusion, x: Tensor) -> Tensor:
    form, down = fusion.form, fusion.down
    if not down.is_plain and (y := _quantized_product(fusion, x)) is not None:
        return y
    parameters = [each for layer in (*fusion.ups, down) for each in layer.weight_and_bias()]
    limits = down.use_2cta, down.batch_invariant, down.max_sms
    if form.gate_is_last or not shortcut.is_plain_inference(x):
        return _product(form.activation, form.gate_is_last, x, parameters, *limits)
    return _plain_inference(form.activation, x, parameters, limits)


def _plain_inference(activation: str, x: Tensor, parameters: list[Any], limits: Any) -> Tensor:
    """`_product` with the gate first, which is remembered whole."""
    way = "fused mlp", activation, *limits, *[each is None for each in parameters]
    given = [x, *[each for each in parameters if each is not None]]
    if results := shortcut.repeat_whole(way, given):
        return results[0]
    y = _product(activation, False, x, parameters, *limits)
    tensors = Tensors(x, *parameters[:2], *(parameters[2:-2] or (None, None)), *parameters[-2:])
    launches = recalled(tensors, Settings(activation, False, *limits), False)
    shortcut.remember_whole(way, given, launches)
    return y


def _compiled_inference(module: nn.Module, fusion: _Fusion, x: Any) -> Tensor | None:
    """The result by the short way, if the layers are plain and no gradient is wanted.

    It takes the layers by name. To compare them with those that were fused would cost a slow guard
    for each, and any plain layer will do.
    """
    form = fusion.form
    if torch.is_grad_enabled() or form.gate_is_last or torch_private.is_any_autocast_enabled():
        return None
    if not _has_same_others(module, fusion):
        return None
    layers: list[Any] = [getattr(module, name) for name in (*form.ups, form.down)]
    for layer in layers:
        if not (may_be_bypassed(layer, x) and layer.is_plain):
            return None
    # `weight_and_bias` would add several guards for each layer.
    *ups, down = [(x.weight.t() if isinstance(x, nn.Linear) else x.weight, x.bias) for x in layers]
    if (ups[0][1] is None) != (ups[-1][1] is None):
        return None
    return compiled.mlp(x, ups, down, form.activation)


def _has_same_others(module: nn.Module, fusion: _Fusion) -> bool:
    """Whether all children but the layers are still those that were fused, and have no hooks."""
    children = torch_private.children_of(module)
    places = [place for place, child in enumerate(children) if not isinstance(child, Layer)]
    if not len(children) == len(fusion.children) == len(places) + len(fusion.form.ups) + 1:
        return False
    for place in places:
        if children[place] is not fusion.children[place]:
            return False
    return not any(obstacles.is_hooked(other) for other in fusion.others)


def _quantized_product(fusion: _Fusion, x: Tensor) -> Tensor | None:
    """The result, if all weights are quantized and `mlp` is not the way to it."""
    layers: list[Any] = []
    for layer in (*fusion.ups, fusion.down):
        if (weight := layer.quantized()) is None:
            return None
        layers.append((weight, layer.bias))
    down, activation, activations = fusion.down, fusion.form.activation, layers[0][0].activations
    limits: dict[str, Any] = {"use_2cta": down.use_2cta, "batch_invariant": down.batch_invariant}
    limits["max_sms"] = down.max_sms
    y = quantized_shortcut.run(x, layers, activation, limits)
    if y is not None or activations is None:
        return y
    parameters = [each for weight, bias in layers for each in (weight.tensor(), bias)]
    return quantizing_mlp(x, parameters, activation, activations, limits)


def _product(
    activation: str,
    gate_is_last: bool,
    x: Tensor,
    parameters: Sequence[Any],
    use_2cta: bool | None,
    batch_invariant: bool,
    max_sms: int | None,
) -> Tensor:
    """`parameters` holds each layer's weight and bias."""
    up, bias = parameters[0], parameters[1]
    if len(parameters) == 6:
        up, bias = (up, parameters[2]), None if bias is None else (bias, parameters[3])
    elif gate_is_last:
        up, bias = up.chunk(2)[::-1], None if bias is None else bias.chunk(2)[::-1]
    return mlp(
        x,
        up,
        parameters[-2],
        activation=activation,
        up_bias=bias,
        down_bias=parameters[-1],
        use_2cta=use_2cta,
        batch_invariant=batch_invariant,
        max_sms=max_sms,
    )


def _still_holds(module: nn.Module, fusion: _Fusion, x: Any) -> bool:
    """Hooks and adapters may have been added since the conversion."""
    children = torch_private.children_of(module)
    if len(children) != len(fusion.children):
        return False
    for child, expected in zip(children, fusion.children, strict=True):
        if child is not expected:
            return False
    for layer in (*fusion.ups, fusion.down):
        if not may_be_bypassed(layer, x):
            return False
    return not any(obstacles.is_hooked(other) for other in fusion.others)


def restore(module: nn.Module) -> None:
    if isinstance(module, FusedMlp):
        fused.restore(module)


def fuse(module: nn.Module) -> Outcome | None:
    """Fuse the module if it is an MLP. The result is None if it is nothing like one."""
    layers = [child for child in module.children() if isinstance(child, Layer)]
    if len(layers) not in (2, 3) or (form := form_of(module)) is None:
        return None
    if isinstance(form, str):
        return Outcome(False, f"not fused, since {form}")
    *ups, down = (cast(Layer, module.get_submodule(name)) for name in (*form.ups, form.down))
    inner = [each for child in module.children() if child not in layers for each in child.modules()]
    last = None if form.dropout is None else module.get_submodule(form.dropout)
    others = tuple(each for each in inner if each is not last)
    if reason := _obstacle(module, ups, [down, *others]) or _in_formats(form, ups, down):
        return Outcome(False, f"not fused, since {reason}")
    children, settings = torch_private.children_of(module), fused.settings_of(module)
    fused.install(module, FusedMlp, _Fusion(form, children, tuple(ups), down, others, settings))
    return down.outcome_of_fusing(f"bwkernels.mlp({form.activation})")


def _obstacle(module: nn.Module, ups: list[Layer], rest: list[nn.Module]) -> str | None:
    if obstacles.in_forward(module):
        return "its forward was replaced on the instance: call bwkernels.mlp there"
    names = {id(each): name for name, each in module.named_modules()}
    for each in (*ups, *rest):
        if obstacles.is_hooked(each):
            return f"{names[id(each)]} has a hook, which would not be called: remove that"
    if len({(layer.has_bias(), layer.weight_shape(), layer.is_transposed) for layer in ups}) > 1:
        return "its gate and up layers differ in shape, or only one has a bias: make them alike"
    return None


def _in_formats(form: Form, ups: list[Layer], down: Layer) -> str | None:
    """What keeps quantized weights out of `mlp`."""
    held = [layer.quantized() for layer in (*ups, down)]
    activations, *others = {getattr(weight, "activations", None) for weight in held}
    if others:
        return "its layers do not all quantize their inputs alike"
    if form.gate_is_last and held[0] is not None:
        return "its gate is the second half of a quantized weight: put it first"
    if len(ups) == 2 and any(weight is not None for weight in held[:2]):
        if held[0] is None or held[1] is None:
            return "only one of its gate and up layers is quantized: make them alike"
        x = torch.empty(1, held[0].outline.k, dtype=torch.bfloat16, device="meta")
        gate, up = held[0].outline.on_meta().t(), held[1].outline.on_meta().t()
        try:
            a = x if activations is None else quantize(x, activations)
            validation.check(Request(a, gate, activation=form.activation, b_up=up))
        except (TypeError, ValueError):
            return f"one product cannot take its gate and up weights in {gate.format}"
    return None
