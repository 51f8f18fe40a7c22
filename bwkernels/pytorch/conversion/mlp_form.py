"""Tell from a module's traced forward whether it is an MLP, and which one.

An MLP gives its input to one or two linear layers, and an activation of their results to a last
one. The activation may be spelled in any way, as GPT-2 spells out GELU. So its operators must be
pointwise ones that cannot hide a threshold, and it is then identified by its values.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bwkernels.pytorch.conversion.layer import Layer
from bwkernels.pytorch.conversion.mlp_trace import name_of, traced
from bwkernels.torch_private import without_dispatch_modes

_ACTIVATIONS: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {  # By plain and gated name.
    ("silu", "swiglu"): F.silu,
    ("gelu", "geglu"): F.gelu,
    ("gelu_tanh", "geglu_tanh"): functools.partial(F.gelu, approximate="tanh"),
    ("relu", "reglu"): F.relu,
    ("relu2", ""): lambda x: F.relu(x).square(),
}
_POINTWISE = {"add", "sub", "mul", "truediv", "div", "neg", "pow", "tanh", "erf", "sigmoid"}
_POINTWISE |= {"silu", "gelu", "relu", "square", "contiguous"}
_PARTING = {"chunk", "split", "getitem", "getattr", "size", "floordiv"}
_REMEDY = "call bwkernels.mlp, or bwkernels.linear with an activation, in its forward"


class Form(NamedTuple):
    """What an MLP computes. The layers are given by their names in the module."""

    ups: tuple[str, ...]  # One layer, or the gate and the up layer.
    activation: str
    down: str
    gate_is_last: bool = False  # Whether one layer holds both, and the gate is its second half.
    dropout: str | None = None  # A module that takes the result, as in GPT-2.


class _Layers(NamedTuple):
    ups: list[fx.Node]
    between: list[fx.Node]
    down: fx.Node


def form_of(module: nn.Module) -> Form | str | None:
    """The module's form; or what sets it apart from an MLP; or None if it is nothing like one."""
    forms = [_form_in_mode(module, training) for training in (True, False)]
    reason = next((form for form in forms if isinstance(form, str)), None)
    if reason is None and forms[0] != forms[1]:
        reason = "it computes one thing in training and another in evaluation"
    return forms[0] if reason is None else f"{reason}: {_REMEDY}"


def _form_in_mode(module: nn.Module, training: bool) -> Form | str | None:
    trace = traced(module, training=training)
    if trace is None or (layers := _layers_of(module, trace.graph)) is None:
        return None
    x, *body, output = trace.graph.nodes
    last, dropout = output.args[0], None
    if isinstance(last, fx.Node) and last.args == (layers.down,) and _is_dropout(module, last):
        body.remove(last)
        last, dropout = layers.down, str(last.target)
    for node in body:
        if node not in (*layers.ups, layers.down):
            if node not in layers.between:
                return f"it has {_described(module, node)} outside its two products"
            if not _is_harmless(node):
                return f"it has {_described(module, node)} between its products"
    if trace.keeps_state:
        return "its forward keeps state, which a fused one would not"
    if last is not layers.down or any(up.args != (x,) for up in layers.ups):
        return "it does not take one tensor and return its last product"
    with without_dispatch_modes():  # Such as the one that makes all tensors fake.
        for form in _matching_forms(module, trace.graph, layers):
            return form._replace(dropout=dropout)
    return "what lies between its products, such as a scale, is none of the named activations"


def _layers_of(module: nn.Module, graph: fx.Graph) -> _Layers | None:
    """Find the products, if they are arranged as an MLP's are."""
    calls = [node for node in graph.nodes if node.op == "call_module"]
    products = [node for node in calls if isinstance(module.get_submodule(node.target), Layer)]
    if len(products) not in (2, 3):
        return None
    *ups, down = products
    weighted = [node for node in calls if not _is_dropout(module, node)]
    after_ups = _downstream(graph, ups)
    if weighted[0] is not ups[0] or ups[-1] in after_ups:
        return None
    if ups[0] in _downstream(graph, [node for node in graph.nodes if node.op == "get_attr"]):
        return None  # Some other layer, made of bare parameters, comes first.
    if not all(down in _downstream(graph, [up]) for up in ups):
        return None
    past = down, *_downstream(graph, [down])
    between = [node for node in after_ups if node not in past]
    return _Layers(ups, between, down) if between else None


def _downstream(graph: fx.Graph, sources: list[fx.Node]) -> list[fx.Node]:
    found: list[fx.Node] = []
    for node in graph.nodes:
        if any(each in sources or each in found for each in node.all_input_nodes):
            found.append(node)
    return found


def _is_dropout(module: nn.Module, node: fx.Node) -> bool:
    is_module = node.op == "call_module"
    return is_module and isinstance(module.get_submodule(str(node.target)), nn.Dropout)


def _described(module: nn.Module, node: fx.Node) -> str:
    if _is_dropout(module, node) or "dropout" in name_of(node):
        return "a dropout"
    if node.op == "call_module":
        return f"a {type(module.get_submodule(str(node.target))).__name__}"
    if node.op == "get_attr":
        return f"the tensor {node.target}, a scale or the like,"
    return "a scale" if name_of(node) in ("mul", "truediv", "div") else f"a call of {name_of(node)}"


def _is_harmless(node: fx.Node) -> bool:
    """Whether the node treats all rows alike, and has no threshold that sample values may miss."""
    name = name_of(node)
    if node.op == "call_module" or name not in _POINTWISE | _PARTING:
        return False
    if name in ("getitem", "getattr"):
        index: Any = node.args[1]
        return type(index) is int or index == "shape" or _is_last_slice(index)
    return True


def _is_last_slice(index: Any) -> bool:
    return isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis


def _matching_forms(module: nn.Module, graph: fx.Graph, layers: _Layers) -> Iterator[Form]:
    names, down = tuple(str(up.target) for up in layers.ups), str(layers.down.target)
    ups: list[Any] = [module.get_submodule(name) for name in names]
    widths = [up.weight_shape()[up.is_transposed] for up in ups]
    samples = [_samples(widths, batch) for batch in ((), (1,))]
    try:
        results = [_evaluated(graph, layers, each) for each in samples]
    except Exception:  # It needs the module's input too, or shapes that these samples lack.
        return
    forms = [Form(names, plain, down) for plain, _ in _ACTIVATIONS if len(names) == 1]
    for gated in (gated for _, gated in _ACTIVATIONS if gated):
        turned = Form(names[::-1], gated, down, gate_is_last=len(names) == 1)
        forms += [Form(names, gated, down), turned]
    for form in forms:
        given = (dict(zip(names, each, strict=True)) for each in samples)
        if all(_agrees(form, *pair) for pair in zip(given, results, strict=True)):
            yield form


def _samples(widths: list[int], batch: tuple[int, ...]) -> list[Tensor]:
    """Results for the first layers: mostly near 0, and of every size up to a billion."""
    generator, samples = torch.Generator().manual_seed(0), []
    for width in widths:
        shape = (*batch, 2 + 2048 // max(width, 1), width)
        normal = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        samples.append(normal * (1 + normal**16))
    return samples


def _evaluated(graph: fx.Graph, layers: _Layers, samples: list[Tensor]) -> Any:
    """What the last layer would be given."""
    interpreter = fx.Interpreter(nn.Module(), graph=graph)
    interpreter.env = {up: x.clone() for up, x in zip(layers.ups, samples, strict=True)}
    for node in layers.between:
        interpreter.env[node] = interpreter.run_node(node)
    (given,) = layers.down.all_input_nodes
    return interpreter.env[given]


def _agrees(form: Form, samples: dict[str, Tensor], result: Any) -> bool:
    names, function = next(pair for pair in _ACTIVATIONS.items() if form.activation in pair[0])
    parts = [samples[name] for name in form.ups]
    if form.activation == names[1] and len(parts) == 1:
        if parts[0].shape[-1] % 2:
            return False
        parts = list(parts[0].chunk(2, -1))[:: -1 if form.gate_is_last else 1]
    if not isinstance(result, Tensor) or result.shape != parts[0].shape:
        return False
    factor = parts[1] if len(parts) == 2 else 1.0
    error = (result - function(parts[0]) * factor).abs()
    return bool((error <= 1e-7 * (parts[0] * factor).abs()).all())
