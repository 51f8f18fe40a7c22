"""The problems that a sweep runs, and their operands."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

LAYOUTS = ("nt", "nn", "tn", "tt")


@dataclass(frozen=True)
class Shape:
    """`a` is (m, k) and `b` is (k, n); a `t` in `layout` makes that operand a transposed view."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    group: str = ""
    source: str = ""

    def __post_init__(self) -> None:
        for name, size in (("m", self.m), ("n", self.n), ("k", self.k)):
            if not 0 < size < 2**31:
                raise ValueError(f"{name} must be from 1 to {2**31 - 1}, got {size}")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {self.layout!r}")

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.layout}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def aligned(self) -> bool:
        """Whether every row of the 16-bit operands and result starts on a 16-byte boundary."""
        a_row = self.m if self.layout[0] == "t" else self.k
        b_row = self.k if self.layout[1] == "t" else self.n
        return a_row % 8 == b_row % 8 == self.n % 8 == 0

    def operands(
        self,
        dtype: torch.dtype,
        device: torch.device | str,
        fill: Callable[..., torch.Tensor] = torch.randn,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Fresh operands, by default random: zeros would draw less power, and so run faster."""

        def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
            if order == "t":
                return fill(columns, rows, dtype=dtype, device=device).t()
            return fill(rows, columns, dtype=dtype, device=device)

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])


def grid(
    m: Sequence[int], n: Sequence[int], k: Sequence[int], layouts: Sequence[str]
) -> list[Shape]:
    """Every combination, with M changing fastest."""
    combinations = itertools.product(layouts, n, k, m)
    return [Shape(rows, columns, depth, layout) for layout, columns, depth, rows in combinations]


def parse_sizes(text: str) -> list[int]:
    """Sizes from `1,8,64`, `256:1024:256` (a step) or `1:4096:x2` (a factor); ends are included."""
    sizes = [size for part in text.split(",") for size in _parse_range(part.strip())]
    return list(dict.fromkeys(sizes))


def _parse_range(text: str) -> Sequence[int]:
    match = re.fullmatch(r"(\d+)(?::(\d+):([x*]?)(\d+))?", text, re.IGNORECASE)
    if match is None:
        raise ValueError(
            f"{text!r} is no size or range: write 4096, 256:1024:256 (in steps) "
            "or 1:4096:x2 (doubling)"
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    if not 0 < first <= last or step < (2 if match[3] else 1):
        raise ValueError(f"{text!r} must start at 1 or more and grow towards its end")
    if not match[3]:
        return range(first, last + 1, step)
    powers = (first * step**power for power in itertools.count())
    return list(itertools.takewhile(lambda size: size <= last, powers))
