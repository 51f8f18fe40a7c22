"""Tell what a module of experts computes, by running its forward on a miniature of it.

The loops over experts in such a forward cannot be traced. So the miniature gets small random
weights on the CPU, and its results are compared with those of each form that it could have.
"""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bwkernels.gemm.spec.program import GATED, NAMED
from bwkernels.pytorch.conversion import classes
from bwkernels.pytorch.conversion.experts import forms
from bwkernels.pytorch.conversion.experts.forms import DOWN, GATE_UP, UP, WEIGHT, Form, Routed
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.pytorch.epilogue import trace
from bwkernels.pytorch.epilogue.product import resolve, trace_of
from bwkernels.torch_private import without_dispatch_modes

REMEDY = "call bwkernels.moe or bwkernels.grouped_mm in its forward"
_SMALLEST = 8  # What the greatest common divisor of the matrices' sizes shrinks to.
_MOST_ELEMENTS = 2**24
_FEWEST_TOKENS = 16


def stored(module: nn.Module, name: str) -> Any:
    """A tensor or a quantized weight, or else None. It does not compute a parametrized one."""
    owner: Any = module
    if parametrize.is_parametrized(module, name):
        owner, name = owner.parametrizations[name], "original"
    value = getattr(owner, name, None)
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return value if is_tensor or isinstance(value, QuantizedWeight) else None


def matrices_of(module: nn.Module) -> tuple[str, ...]:
    """The names of a module's matrices if they look like those of experts, and else none."""
    choices: list[tuple[str, ...]] = [(GATE_UP, DOWN), (UP, DOWN)]
    if "expert" in type(module).__name__.lower():  # A convolution has such a `weight` too.
        choices.append((WEIGHT,))
    for names in choices:
        if all(len(getattr(stored(module, name), "shape", ())) == 3 for name in names):
            return names
    return ()


def form_of(module: nn.Module, top_k: int) -> Form | str:
    """The module's form, or else why it has none."""
    matrices = matrices_of(module)
    known = [*matrices, *(name + "_bias" for name in matrices if name != WEIGHT)]
    for name, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
        if name.removeprefix("parametrizations.").split(".")[0] not in known:
            return f"it has the tensor {name} beside its matrices and biases: {REMEDY}"
    if any(isinstance(each, nn.Dropout) for each in module.modules()):
        return f"it has a dropout: {REMEDY}"
    with without_dispatch_modes(), torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        miniature = _miniature(module, known, generator)
        if miniature is not None:
            search = _sorted_forms if matrices == (WEIGHT,) else _routed_forms
            found = search(miniature, top_k, generator), _stacked_forms(miniature, generator)
            for form in itertools.chain(*found):
                return form
    return f"its forward is not that of the experts that convert knows: {REMEDY}"


def arguments_of(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(classes.own_class(module).forward).parameters)[1:]


def _miniature(module: nn.Module, names: Sequence[str], generator: torch.Generator) -> Any:
    """A shallow copy with small weights. Sizes keep their ratios, so equal ones stay equal."""
    shapes = {name: x.shape for name in names if (x := stored(module, name)) is not None}
    sizes = {size for shape in shapes.values() for size in shape[1:]}
    divisor = max(math.gcd(*sizes), _SMALLEST)
    small = {size: size * _SMALLEST // divisor for size in sizes}
    miniature = object.__new__(classes.own_class(module))
    for name, value in vars(module).items():
        if name != "forward":
            vars(miniature)[name] = small.get(value, value) if type(value) is int else value
    for name, shape in shapes.items():
        shrunk = [small.get(size, size) for size in shape]
        if not 0 < math.prod(shrunk) <= _MOST_ELEMENTS:
            return None
        vars(miniature)[name] = torch.randn(shrunk, generator=generator, dtype=torch.float64)
    return miniature


def _results(miniature: Any, *inputs: Any) -> list[Tensor]:
    """What the forward gives in training and in evaluation. It is empty if the forward fails."""
    results = []
    for training in (True, False):
        vars(miniature)["training"] = training
        try:
            result = miniature.forward(*(x.clone() if isinstance(x, Tensor) else x for x in inputs))
        except Exception:  # A user's code can fail in any way on inputs that it does not expect.
            return []
        results.append(result)
    return results if all(isinstance(each, Tensor) for each in results) else []


def _tokens(count: int, width: int, generator: torch.Generator) -> Tensor:
    """Rows of very different sizes, so that no threshold can hide."""
    scales = torch.logspace(-2, 4, count, dtype=torch.float64).unsqueeze(1)
    return scales * torch.randn(count, width, generator=generator, dtype=torch.float64)


def _agree(results: Sequence[Tensor], expected: Tensor) -> bool:
    bound = 1e-4 * expected.norm(dim=1)  # The module may round to float32.
    return len(results) > 0 and all(
        result.numel() == expected.numel()
        and bool(((result.reshape(expected.shape) - expected).norm(dim=1) <= bound).all())
        for result in results
    )


def _sorted_forms(miniature: Any, top_k: int, generator: torch.Generator) -> Iterator[Form]:
    for form in (forms.Sorted(False), forms.Sorted(True)):
        weight = forms.tensors_of(miniature, form)[0]
        counts = [1 + (_FEWEST_TOKENS + expert) % 5 for expert in range(len(weight))]
        x = _tokens(sum(counts), weight.shape[2], generator)
        each = weight.repeat_interleave(torch.tensor(counts), 0)
        if _agree(_results(miniature, x, counts), (each * x.unsqueeze(1)).sum(2)):
            yield form


def _routed_forms(miniature: Any, top_k: int, generator: torch.Generator) -> Iterator[Form]:
    up = GATE_UP if GATE_UP in vars(miniature) else UP
    experts, has_bias = len(getattr(miniature, DOWN)), DOWN + "_bias" in vars(miniature)
    count = max(experts, _FEWEST_TOKENS)
    index = (torch.arange(count).unsqueeze(1) + torch.arange(min(top_k, experts))) % experts
    weights = torch.rand(index.shape, generator=generator, dtype=torch.float64) + 0.5
    everyone = weights.new_zeros(count, experts).scatter(1, index, weights)
    sources = forms.METHOD, forms.ATTRIBUTE, forms.CLAMPED, *(GATED if up == GATE_UP else NAMED)
    for is_transposed, weighs_all, rank in itertools.product((False, True), (False, True), (3, 2)):
        x = _tokens(count, getattr(miniature, up).shape[1 if is_transposed else 2], generator)
        given = x.unsqueeze(0) if rank == 3 else x, index, everyone if weighs_all else weights
        if not (results := _results(miniature, *given)):
            continue
        # Some modules give an index past their last expert a meaning, such as the identity.
        if any(each.any() for each in _results(miniature, given[0], index * 0 + experts, given[2])):
            return
        for source, is_interleaved in itertools.product(sources, (False, True)):
            flags = is_transposed, is_interleaved, has_bias, weighs_all, results[0].dim() < rank
            form = Routed(up, source, *flags)
            expected = _expected(miniature, form, x, index, weights)
            if expected is not None and _agree(results, expected):
                yield form


def _stacked_forms(miniature: Any, generator: torch.Generator) -> Iterator[Form]:
    held = vars(miniature).keys()
    if GATE_UP not in held or held & {GATE_UP + "_bias", DOWN + "_bias"}:
        return
    experts, each = len(getattr(miniature, DOWN)), 4
    index = torch.arange(experts).repeat_interleave(each).unsqueeze(1)
    for is_transposed in (False, True):
        width = getattr(miniature, GATE_UP).shape[1 if is_transposed else 2]
        x = _tokens(experts * each, width, generator)
        # Whichever of these shapes the forward accepts, it must read them all in the same way.
        shapes = (-1, width), (experts, each, width), (1, -1, width)
        calls = [(len(shape), y) for shape in shapes for y in _results(miniature, x.view(shape))]
        flattens = all(y.dim() == 2 for _, y in calls)
        if not flattens and any(y.dim() != rank for rank, y in calls):
            continue
        for source, is_interleaved in itertools.product((forms.ATTRIBUTE, *GATED), (False, True)):
            form = Routed(GATE_UP, source, is_transposed, is_interleaved, flattens=flattens)
            expected = _expected(miniature, form, x, index, torch.ones(index.shape))
            agrees = expected is not None and _agree([y for _, y in calls], expected)
            if agrees and (source in GATED or not miniature.act_fn(x.new_zeros(1)).any()):
                yield forms.Stacked(form)


def _expected(module: Any, form: Routed, x: Tensor, index: Tensor, weights: Tensor) -> Any:
    """What a form stands for, or None if the module lacks what the form needs."""

    def layer(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return (weight[index] * rows.unsqueeze(2)).sum(3) + (0 if bias is None else bias[index])

    try:
        function, extras, is_interleaved = resolve(form.activation(module), (), x)
        up, up_bias, down, down_bias = forms.tensors_of(module, form)
        sums = [layer(x.unsqueeze(1), up, up_bias)]
        if form.up == GATE_UP:
            pairs = torch.unflatten(sums[0], 2, (-1, 2) if is_interleaved else (2, -1))
            sums = list(pairs.unbind(3 if is_interleaved else 2))
        if function is None or extras:
            return None
        (hidden,) = trace.run(trace_of(function), *sums)
        return (layer(hidden, down, down_bias) * weights.unsqueeze(2)).sum(1)
    except (AttributeError, TypeError, ValueError, RuntimeError, IndexError):
        return None
