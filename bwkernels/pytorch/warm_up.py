"""`warm_up`: find every kernel that a converted model can need, and compile them on all cores.

The kernel that a product runs depends on its types and layouts, which are few, and on its number
of rows, which can be anything. There are two ways to cover every number:

- Ask. Call each distinct layer on meta tensors of every size, and note the kernels chosen. This
  compiles nothing needless, but takes time in proportion to `max_tokens`.
- Take all. Call each layer at a few sizes, and compile every default kernel for the types and
  layouts that turn up. There are a few dozen for each.

It asks if that is quick, and else takes all. Neither changes what a later call chooses.
"""

import contextlib
import dataclasses
import math
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from bwkernels import emulator
from bwkernels.gemm.choose import tuned
from bwkernels.gemm.choose.candidates import Demands, kernels_for
from bwkernels.gemm.config import GemmConfig, check_count, check_flag
from bwkernels.gemm.describe.operands import Operand
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.loss.chunks import WHOLE_SPANS
from bwkernels.pytorch.conversion import obstacles
from bwkernels.pytorch.conversion.kind import Converted, Limits, StandIn
from bwkernels.pytorch.conversion.layer import autocast_dtype
from bwkernels.pytorch.conversion.quantized_product import Product
from bwkernels.pytorch.conversion.walk import check_model
from bwkernels.pytorch.functional import linear
from bwkernels.pytorch.rules import siblings
from bwkernels.runtime import cache, targets, workers
from bwkernels.runtime.compiler import Recipe
from bwkernels.runtime.device import Device, flagship, gpu

MAX_TOKENS = 16384

_Size = tuple[int, int]  # The sequences in a batch, and the tokens in each.

# Asking is paid at every start, and compiling only at the first, so asking gets a small part of the
# time of the compiles that it could spare. The cores and the cache have no say in this. Otherwise
# a later start, or another machine, could want kernels that the first one left out.
_CALLS_WORTH_A_COMPILE = 300
_CALLS_WITH_BACKWARD = 7  # One forward product, and two backward for each of three gradients.


def warm_up(
    model: nn.Module,
    max_tokens: int = MAX_TOKENS,
    *,
    backward: bool = False,
    arch: str | None = None,
) -> None:
    """Compile every kernel that a converted model can need, and return when all are cached.

    Afterwards no call with 1 to `max_tokens` rows compiles, in this process or in any other that
    shares the cache. The model is neither run nor changed, and results keep the same bits. Call
    it under the autocast that the model will run under. It shows a progress bar on stderr.

    Args:
        model: A module that `convert` or `replace_linears` has been called on.
        max_tokens: The most rows in one call, over all the sequences of a batch.
        backward: Compile the gradients' kernels too.
        arch: Compile for this architecture, such as "sm_90a". Then no GPU is needed, and the model
            may be on the meta device. By default it is that of the GPU or emulator at hand.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.
        RuntimeError: There is no GPU and no `arch`, or a kernel cannot be compiled or kept.
    """
    check_model(model)
    check_count("max_tokens", max_tokens)
    if max_tokens is None:
        raise TypeError("max_tokens must be a positive integer, got None")
    check_flag("backward", backward)
    assumed = None if arch is None else flagship(arch)
    compile_all(needed_kernels(model, max_tokens, backward, assumed))


def needed_kernels(
    model: nn.Module, max_tokens: int, backward: bool, assumed: Device | None
) -> set[Recipe]:
    """A set that holds every kernel that the model can need, on its own GPU or an assumed one."""
    layers = _distinct_layers(model, assumed)
    if not layers:
        warnings.warn("model has no converted layer: call bwkernels.convert first", stacklevel=3)
    everything, joined = set[Recipe](), _when_joined(layers)
    for layer, device in layers:
        everything |= _all_that_could_serve(layer, device, max_tokens, backward)
    calls = max_tokens * (1 + math.log(max_tokens)) * len(layers)  # About as many as `_all_sizes`.
    calls *= _CALLS_WITH_BACKWARD if backward else 1
    if calls > _CALLS_WORTH_A_COMPILE * len(everything) or all(map(cache.holds, everything)):
        return everything | joined
    chosen = (_chosen(*layer, _all_sizes(max_tokens), backward) for layer in layers)
    return joined.union(*chosen)


def compile_all(recipes: Iterable[Recipe], cores: int | None = None) -> None:
    """Compile those of the kernels that the cache lacks, with a progress bar."""
    from tqdm import tqdm

    missing = sorted((recipe for recipe in recipes if not cache.holds(recipe)), key=_longest_first)
    if not missing:
        return
    missing.insert(0, missing.pop())  # The first is compiled alone, so it must be a quick one.
    with (
        tqdm(total=len(missing), desc="Compiling bwkernels", unit="kernel") as bar,
        contextlib.closing(workers.in_parallel(_compile, missing, cores)) as finished,
    ):
        for _ in finished:
            bar.update()


def _longest_first(recipe: Recipe) -> tuple[int, str]:
    """Large tiles take the longest to compile, so they must not be left for the end."""
    return -math.prod(recipe.tile[:2]) if isinstance(recipe, KernelSpec) else 0, repr(recipe)


def _compile(recipe: Recipe) -> None:
    cache.fetch(recipe)
    if not cache.holds(recipe):
        raise RuntimeError(
            f"kernels cannot be kept in {cache.directory()}, so compiling them ahead is of no use: "
            "set BWKERNELS_CACHE_DIR to a folder that can be written"
        )


def _distinct_layers(model: nn.Module, assumed: Device | None) -> Counter[tuple[StandIn, Device]]:
    layers = Counter[tuple[StandIn, Device]]()
    for module in model.modules():
        if isinstance(module, Converted):
            place = obstacles.device_of(module) or torch.device("meta")
            device = _device_for(place, assumed)
            dtype = autocast_dtype(torch.device("meta"))  # The model may yet move to another place.
            layers.update({(stand_in, device) for stand_in in module.stand_ins(dtype)})
    return layers


def _device_for(place: torch.device, assumed: Device | None) -> Device:
    """The GPU, real or emulated, on which a layer that lies at `place` is going to run."""
    found = None
    if place.type == "cuda":
        found = gpu(place.index or 0)
    elif (run := emulator.active()) is not None:
        found = flagship(run.arch, run.sm_count)
    elif assumed is None and torch.cuda.is_available():
        found = gpu(torch.cuda.current_device())
    if assumed is not None:
        return found if found is not None and found.arch == assumed.arch else assumed
    if found is None:
        raise RuntimeError(
            "there is no GPU to warm up for: name its architecture, as in arch='sm_90a'"
        )
    return found


def _all_that_could_serve(
    layer: StandIn, device: Device, max_tokens: int, backward: bool
) -> set[Recipe]:
    """The default kernels for the layer's types and layouts, and those that only some sizes use."""
    # The kernel that pads an unaligned operand serves a range of sizes, wider than a factor of two.
    tokens = {1, max_tokens, *(2**power for power in range(max_tokens.bit_length()))}
    sizes = {(1, count) for count in tokens} | _tuned_sizes(device, max_tokens)
    # Each number of chunks has products of its own, and so has a last chunk of a single row.
    starts = range(layer.chunk_step, max_tokens, layer.chunk_step) if layer.chunk_step else ()
    recipes = _chosen(layer, device, sizes | {(1, start + 1) for start in starts}, backward)
    # These sizes show every layout. A single row may have others, but needs only the kernels that
    # were just chosen for it.
    several = [size for size in ((1, 2), (1, 8), (2, 1), (2, 2)) if math.prod(size) <= max_tokens]
    several += [(1, start + 2) for start in starts if start + 2 <= max_tokens]
    return recipes | _defaults_like(_chosen(layer, device, several, backward), device, layer.limits)


def _defaults_like(recipes: Iterable[Recipe], device: Device, limits: Limits) -> set[Recipe]:
    """All default kernels for the types and layouts of the products among these."""
    found = set[Recipe]()
    for spec in recipes:
        if isinstance(spec, KernelSpec):
            signature = spec.signature.swapped() if spec.swap_ab else spec.signature
            fixed = WHOLE_SPANS if signature.fusion and signature.fusion.softmax else GemmConfig()
            fixed = dataclasses.replace(fixed, use_2cta=limits.use_2cta)
            demands = Demands(device.arch, signature, fixed, limits.batch_invariant, limits.max_sms)
            found |= {kernel.spec for kernel in kernels_for(demands)}
    return found


def _when_joined(layers: Counter[tuple[StandIn, Device]]) -> set[Recipe]:
    """The kernels for layers that `torch.compile` may join. Only a graph tells which it will."""
    counts, arguments = Counter[Hashable](), dict[Hashable, tuple[Any, ...]]()
    for (layer, device), count in layers.items():
        if (weight := _weight_to_join(layer)) is not None:
            form = device, layer.dtype, layer.in_features, layer.shapes[1] is not None
            activations = getattr(layer.function, "activations", None)
            key: Hashable = form, getattr(weight, "recipe", None), activations
            counts[key] += count
            arguments[key] = *form, weight, activations
    found = set[Recipe]()
    for key, (device, *rest) in arguments.items():
        if counts[key] >= siblings.COUNT:
            found |= _defaults_like(siblings.recipes(device, *rest), device, Limits())
    return found


def _weight_to_join(layer: StandIn) -> Operand | None:
    """A meta weight like that of a single layer, if it could be a part of a stack."""
    weight: Any = None
    if layer.function is linear:
        weight = _leaf(cast(Any, layer.shapes[0]), cast(Any, layer.strides[0]), layer.dtype)
    elif isinstance(layer.function, Product):
        # Each such layer rounds a float32 input by itself, and so has one of its own.
        has_own_input = layer.dtype == torch.float32 and layer.function.activations is None
        weight = None if has_own_input else cast(Any, layer.outlines[0]).on_meta()
    is_plain = weight is not None and layer.limits == Limits()
    return weight if is_plain and siblings.can_join([weight.t()]) else None


def _tuned_sizes(device: Device, max_tokens: int) -> set[_Size]:
    """The sizes at which a tuned kernel may be chosen, which need not be a default one."""
    try:
        keys = tuned.read(tuned.path()).get(device.name, {})
    except ValueError:
        return set()  # The calls will ignore the file too, and warn of it.
    sizes = set()
    for found in filter(None, (re.match(r"(\d+)x(\d+)x(\d+)x(\d+) ", key) for key in keys)):
        batch, *extents = map(int, found.groups())  # A gradient has the tokens as its N or K.
        sizes |= {(batch, extent) for extent in extents if 0 < batch * extent <= max_tokens}
    return sizes


def _all_sizes(max_tokens: int) -> Iterator[_Size]:
    for batch in range(1, max_tokens + 1):
        for tokens in range(1, max_tokens // batch + 1):
            yield batch, tokens


def _chosen(layer: StandIn, device: Device, sizes: Iterable[_Size], backward: bool) -> set[Recipe]:
    """The kernels that the layer launches at these sizes."""
    recipes = set[Recipe]()
    with (
        targets.on_meta(device, recipes.add),
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
    ):
        parameters: list[Any] = [
            None if shape is None or strides is None else _leaf(shape, strides, layer.dtype)
            for shape, strides in zip(layer.shapes, layer.strides, strict=True)
        ]
        for place, outline in enumerate(layer.outlines):
            parameters[place] = parameters[place] if outline is None else outline.on_meta()
        options, k = dataclasses.asdict(layer.limits), layer.in_features
        for batch, tokens in sizes:
            # Sequences that follow each other in memory count as one, which a batch of 1 covers.
            # These have a gap between them, as a slice has, and so stay a batch in the kernel.
            x = _leaf((batch, tokens, k), ((tokens + 8) * k, k, 1), layer.dtype)
            y = layer.function(x, *parameters, **options)
            if backward and y.requires_grad:
                inputs = [x, *(p for p in parameters if isinstance(p, Tensor) and p.dim() > 1)]
                for gradient in _gradients_like(y):
                    torch.autograd.grad(y, inputs, gradient, retain_graph=True)
                if layer.function is not linear:
                    _call_with_fewer_gradients(layer, x, parameters)
    return recipes


def _call_with_fewer_gradients(layer: StandIn, x: Tensor, parameters: list[Any]) -> None:
    """A fused layer has other kernels if its weights are frozen, and if it needs no gradient."""
    frozen = [each.detach() if isinstance(each, Tensor) else each for each in parameters]
    options = dataclasses.asdict(layer.limits)
    layer.function(x.detach(), *frozen, **options)
    y = layer.function(x, *frozen, **options)
    torch.autograd.grad(y, x, torch.empty_like(y))


def _leaf(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=True)


def _gradients_like(y: Tensor) -> list[Tensor]:
    """A gradient in each usual layout: dense, from `y.sum()`, and from a product with `y.mT`."""
    if y.dim() == 0:
        return [torch.empty_like(y)]
    batch, tokens, n = y.shape
    layouts = (tokens * n, n, 1), (0, 0, 0), (tokens * n, 1, tokens)
    return [y.new_empty_strided((batch, tokens, n), strides) for strides in layouts]
