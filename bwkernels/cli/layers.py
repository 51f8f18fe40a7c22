"""`bwkernels sweep --layers`: time MLPs and the loss in place of single products."""

import argparse
import contextlib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bwkernels.bench import layer_race, layers
from bwkernels.bench.console import say
from bwkernels.bench.measure import OK
from bwkernels.cli import options
from bwkernels.pytorch.warm_up import compile_all
from bwkernels.runtime.device import Device

_KINDS = ("mlp", "loss")
_RIVALS = {"compile": layers.COMPILED, "quack": layers.QUACK, "liger": layers.LIGER}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("layers")
    group.add_argument(
        "--layers", nargs="*", choices=_KINDS, help="time these layers, or both, and no products"
    )
    group.add_argument(
        "--beside", nargs="+", choices=_RIVALS, default=[], help="whom to time beside eager PyTorch"
    )


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    card = options.bench(arguments).card
    chosen = [layer for layer in layers.SUITE if layer.kind in (arguments.layers or _KINDS)]
    libraries = [layers.OURS, *dict.fromkeys(_RIVALS[name] for name in arguments.beside)]
    with contextlib.ExitStack() as stack:
        if layers.QUACK in libraries:
            try:
                stack.enter_context(layers.quack_under_any_dsl())
            except ImportError as error:
                raise RuntimeError(f"--beside quack needs quack-kernels: {error}") from None
        report = functools.partial(layer_race.report, markdown=arguments.markdown)
        return race(dict.fromkeys(chosen, libraries), report, card, arguments)


def race(
    entrants: Mapping[Any, Sequence[str]],
    report: Callable[[Any], str],
    card: Device,
    arguments: argparse.Namespace,
) -> int:
    """Time each layer's libraries beside eager PyTorch, print the report, and give the status."""
    results, named = dict[Any, dict[str, layer_race.Entry]](), arguments.dtype
    dtype = torch.bfloat16 if isinstance(named, str) else named  # The layers know their formats.
    compile_all(layer_race.kernels_of(entrants, dtype, card), arguments.jobs)
    try:
        for layer, libraries in entrants.items():
            results[layer] = layer_race.measure(layer, libraries, dtype, card, arguments.seconds)
            speed = layer_race.speed([results[layer]], layers.OURS)
            say(f"[{len(results)}/{len(entrants)}] {layer}: {speed}")
    finally:
        if results:  # An interrupted sweep shows what it has.
            print(f"{card.name}, {str(named).removeprefix('torch.')}.", report(results), flush=True)
    return int(any(entries[layers.OURS].status != OK for entries in results.values()))


def _check(arguments: argparse.Namespace) -> None:
    if arguments.layers is None:
        raise ValueError("--beside is for layers: add --layers")
    check_flags(arguments, "--layers")
    if arguments.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError("--layers takes --dtype bf16 or fp16")
    if "liger" in arguments.beside and importlib.util.find_spec("liger_kernel") is None:
        raise RuntimeError("--beside liger needs liger-kernel: install it")


def check_flags(arguments: argparse.Namespace, chooser: str) -> None:
    """Refuse the flags that are only for single products."""
    if options.names_shapes(arguments) or options.choices(arguments):
        raise ValueError(f"{chooser} has shapes of its own: leave out shapes and configurations")
    for flag in ("layout", "load", "out", "sustained", "back_to_back", "batch_invariant"):
        if getattr(arguments, flag):
            raise ValueError(f"--{flag.replace('_', '-')} does not go with {chooser}")
