"""`bwkernels sweep --experts`: time `grouped_mm` and `moe` in place of single products."""

import argparse
import contextlib
import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence

import torch

from bwkernels.bench import experts, experts_report, layers
from bwkernels.bench.console import say
from bwkernels.cli import layers as layer_sweep
from bwkernels.cli import options
from bwkernels.runtime.device import Device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("experts")
    group.add_argument(
        "--experts",
        nargs="*",
        metavar="WORD",
        help="time layers of experts, and no products; words choose among the kinds (grouped_mm, "
        "moe), the routings (uniform, skewed) and the models (such as mixtral-8x7b)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.layers is not None or arguments.beside:
        raise ValueError("--experts has rivals of its own: leave out --layers and --beside")
    layer_sweep.check_flags(arguments, "--experts")
    if arguments.dtype not in (torch.bfloat16, *experts.FORMATS):
        raise ValueError(
            "--experts takes only --dtype bf16, as PyTorch's grouped kernel does, or beside that "
            f"one of {', '.join(experts.FORMATS)}"
        )
    chosen, card = chosen_layers(arguments.experts), options.bench(arguments).card
    if arguments.dtype in experts.FORMATS:
        chosen = [dataclasses.replace(x, format=arguments.dtype, backward=False) for x in chosen]
        return _race(dict.fromkeys(chosen, (layers.OURS,)), card, arguments)
    rivals = {experts.GROUPED: [layers.OURS], experts.MOE: [layers.OURS, layers.COMPILED]}
    with contextlib.ExitStack() as stack:
        for kind, name, package, adapt in (
            (experts.GROUPED, layers.QUACK, "quack", layers.quack_under_any_dsl),
            (experts.MOE, experts.SONIC, "sonicmoe", experts.sonic_untuned),
        ):
            if not arguments.no_peers and importlib.util.find_spec(package) is not None:
                try:
                    stack.enter_context(adapt())
                    rivals[kind].append(name)
                except Exception as error:  # Their imports compile and load native code.
                    say(f"Leaving out {name}, which does not import: {error}")
        return _race({layer: rivals[layer.kind] for layer in chosen}, card, arguments)


def _race(
    entrants: Mapping[experts.Experts, Sequence[str]], card: Device, arguments: argparse.Namespace
) -> int:
    def report(results: experts_report.Results) -> str:
        return experts_report.report(results, torch.bfloat16, card, arguments.markdown)

    return layer_sweep.race(entrants, report, card, arguments)


def chosen_layers(words: list[str]) -> list[experts.Experts]:
    """The suite's layers that have, of each sort of word that is given, one."""
    chosen = suite = experts.suite()
    known: list[str] = []
    for field in ("kind", "routing", "name"):
        values = list(dict.fromkeys(getattr(layer, field) for layer in suite))
        wanted, known = set(words) & set(values) or values, known + values
        chosen = [layer for layer in chosen if getattr(layer, field) in wanted]
    if unknown := [word for word in words if word not in known]:
        raise ValueError(f"--experts takes any of {', '.join(known)}; got {unknown[0]!r}")
    return chosen
