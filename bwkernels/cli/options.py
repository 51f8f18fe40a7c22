"""The options that several commands share: shapes, dtype, configurations and the target."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from bwkernels.bench import measure
from bwkernels.bench.console import count
from bwkernels.bench.precisions import LOW_PRECISIONS, Dtype, precision
from bwkernels.bench.shape_list import builtin_suite, read_shapes
from bwkernels.bench.shapes import LAYOUTS, Shape, grid, parse_sizes

_Value = TypeVar("_Value")

_DTYPES: dict[str, Dtype] = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    **{name: name for name in LOW_PRECISIONS},
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time above 0, got {text!r}")
    return float(text)


def _count_from_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, got {text!r}")
    return int(text)


def _sizes(text: str) -> list[int]:
    try:
        return parse_sizes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _one_of(values: dict[str, _Value]) -> Callable[[str], _Value]:
    def parse(text: str) -> _Value:
        if text.lower() not in values:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(values)}, got {text!r}")
        return values[text.lower()]

    return parse


def _word(*words: str) -> Callable[[str], str]:
    return _one_of({word: word for word in words})


def _extents(example: str) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        parts = re.split("[x×]", text.lower())
        if len(parts) != example.count("x") + 1:
            raise argparse.ArgumentTypeError(f"expected the form {example}, got {text!r}")
        return tuple(map(count, parts))

    return parse


def _several(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


_FIELDS: dict[str, tuple[Callable[[str], Any], str]] = {
    "use_2cta": (_one_of(_BOOLEANS), "true,false"),
    "tile": (_extents("256x256x64"), "MxNxK,..."),
    "cluster": (_extents("2x1"), "MxN,..."),
    "stages": (count, "N,..."),
    "scheduler": (_word("static", "dynamic"), "static,dynamic"),
    "swizzle": (count, "N,..."),
    "raster": (_word("m", "n"), "m,n"),
    "split_k": (count, "N,..."),
    "swap_ab": (_one_of(_BOOLEANS), "true,false"),
    "pingpong": (_one_of(_BOOLEANS), "true,false"),
    "stream_k": (_one_of(_BOOLEANS), "true,false"),
    "mixed_clusters": (_one_of(_BOOLEANS), "true,false"),
    "gpc_order": (_one_of(_BOOLEANS), "true,false"),
    "prefetch": (_count_from_zero, "N,..."),
    "trim": (_count_from_zero, "N,..."),
    "max_trim": (_count_from_zero, "N,..."),
    "taper": (_count_from_zero, "N,..."),
    "serpentine": (_one_of(_BOOLEANS), "true,false"),
}


def add_shapes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "shapes", "Sizes are lists (1,8,64), steps (256:1024:256) or factors (1:4096:x2)."
    )
    group.add_argument("shapes", nargs="?", type=Path, help="a CSV file with columns m, n and k")
    group.add_argument("--suite", action="store_true", help="the built-in shapes of real models")
    for name in "mnk":
        group.add_argument(f"--{name}", f"-{name}", type=_sizes, metavar="SIZES")
    group.add_argument(
        "--layout",
        type=_several(_word(*LAYOUTS)),
        metavar="nt,nn,tn,tt",
        help="a t makes that operand a transposed view (default: nt, as in a linear layer)",
    )
    group.add_argument("--group", type=_several(str), help="only these groups of the file or suite")
    group.add_argument("--max-m", type=count, metavar="M", help="only shapes with at most this M")
    group.add_argument(
        "--dtype",
        type=_one_of(_DTYPES),
        default="bf16",
        help=f"bf16 (default), fp16, {', '.join(LOW_PRECISIONS)}",
    )


def names_shapes(arguments: argparse.Namespace) -> bool:
    return any(
        getattr(arguments, name) for name in ("shapes", "suite", "m", "n", "k", "group", "max_m")
    )


def shapes(arguments: argparse.Namespace) -> list[Shape]:
    """The shapes that the options name; the built-in suite if they name none."""
    sizes = [arguments.m, arguments.n, arguments.k]
    layouts = chosen_layouts(arguments)
    if bool(arguments.shapes) + arguments.suite + any(sizes) > 1:
        raise ValueError("give one of a CSV file, --suite, or --m, --n and --k")
    if any(sizes) and not all(sizes):
        raise ValueError("--m, --n and --k go together, as in --m 1:256:x2 --n 4096 --k 4096")
    if any(sizes):
        found = grid(arguments.m, arguments.n, arguments.k, layouts)
    elif arguments.shapes:
        found = [shape for layout in layouts for shape in read_shapes(arguments.shapes, layout)]
    else:
        found = [s for s in builtin_suite() if s.layout in (arguments.layout or LAYOUTS)]
    if not found:
        raise ValueError(f"the suite has no shape of layout {','.join(layouts)}")
    return _runnable(_in_groups(list(dict.fromkeys(found)), arguments.group), arguments)


def chosen_layouts(arguments: argparse.Namespace) -> list[str]:
    layouts: list[str] = arguments.layout or ["nt"]
    if precision(arguments.dtype).only_nt and set(layouts) != {"nt"}:
        raise ValueError(f"--layout must be nt for {arguments.dtype}, which needs K contiguous")
    return layouts


def _runnable(found: list[Shape], arguments: argparse.Namespace) -> list[Shape]:
    if precision(arguments.dtype).only_nt:
        found = [shape for shape in found if shape.layout == "nt"]
        if not found:
            raise ValueError(f"{arguments.dtype} needs shapes of layout nt, and there are none")
    least = min(shape.m for shape in found)
    if least > (arguments.max_m or least):
        raise ValueError(f"--max-m {arguments.max_m} leaves no shape: the least M is {least}")
    return [shape for shape in found if shape.m <= (arguments.max_m or shape.m)]


def _in_groups(found: list[Shape], wanted: list[str] | None) -> list[Shape]:
    if wanted is None:
        return found
    known = dict.fromkeys(shape.group.lower() for shape in found if shape.group)
    if unknown := [name for name in wanted if name.lower() not in known]:
        raise ValueError(
            f"no group is named {unknown[0]!r}; there are: {', '.join(known) or 'none'}"
        )
    return [shape for shape in found if shape.group.lower() in map(str.lower, wanted)]


def add_configurations(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "configurations", "Fields of GemmConfig. Every combination of the values given is taken."
    )
    for name, (parse, metavar) in _FIELDS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=_several(parse), metavar=metavar)
    group.add_argument("--batch-invariant", action="store_true", help="with batch_invariant=True")


def choices(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    return {name: values for name in _FIELDS if (values := getattr(arguments, name))}


def add_method(parser: argparse.ArgumentParser, seconds_for_a_shape: float) -> None:
    group = parser.add_argument_group("timing")
    group.add_argument(
        "--seconds",
        type=seconds,
        default=seconds_for_a_shape,
        help="time spent on timing each shape (default: %(default)s)",
    )
    group.add_argument("--sustained", action="store_true", help="long turns at the power limit")
    group.add_argument(
        "--back-to-back",
        action="store_true",
        help="put no PyTorch kernel before each call, so that one call can overlap the next",
    )


def bench(arguments: argparse.Namespace) -> measure.Bench:
    """A bench on the current GPU that times as the options of `add_method` say."""
    return measure.gpu_bench(arguments.seconds, arguments.sustained, arguments.back_to_back)


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", "-j", type=count, help="parallel compiles (default: each core)")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="such as sm_90a (default: this GPU's, else sm_100a)")
    parser.add_argument("--sm-count", type=count, help="(default: this GPU's, else the flagship's)")


def target(arguments: argparse.Namespace) -> tuple[str, int | None]:
    """The architecture and the SM count to plan for."""
    try:
        card = measure.current_gpu()
    except RuntimeError:
        return arguments.arch or "sm_100a", arguments.sm_count
    if arguments.arch not in (None, card.arch):
        return arguments.arch, arguments.sm_count
    return card.arch, arguments.sm_count or card.sm_count


def planning_device() -> str:
    """Where to put operands, so that a plan for this GPU's architecture is this GPU's own."""
    return "cuda" if torch.cuda.is_available() else "meta"
