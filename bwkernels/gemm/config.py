"""The choices that a caller may make in place of the library."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """A field left `None` is chosen by the library. docs/gemm.md describes each one.

    With `swap_ab`, the kernel computes the transposed product, and `tile`, `cluster` and `raster`
    speak of that: their m runs along the columns of `b`.
    """

    tile: tuple[int, int, int] | None = None
    cluster: tuple[int, int] | None = None
    stages: int | None = None
    scheduler: str | None = None
    swizzle: int | None = None
    raster: str | None = None
    split_k: int | None = None
    weight_stationary: bool | None = None
    acc_dtype: torch.dtype | None = None
    use_2cta: bool | None = None
    swap_ab: bool | None = None
    pingpong: bool | None = None
    stream_k: bool | None = None
    fast_accum: bool | None = None
    prefetch: int | None = None
    gpc_order: bool | None = None
    trim: int | None = None
    max_trim: int | None = None

    def __post_init__(self) -> None:
        for name, parts in (("tile", ("m", "n", "k")), ("cluster", ("m", "n"))):
            object.__setattr__(self, name, _shape(name, getattr(self, name), parts))
        for name in ("stages", "swizzle", "split_k"):
            check_count(name, getattr(self, name))
        for name in ("prefetch", "trim", "max_trim"):
            check_count(name, getattr(self, name), least=0)
        for name in (
            "weight_stationary",
            "use_2cta",
            "swap_ab",
            "pingpong",
            "stream_k",
            "fast_accum",
            "gpc_order",
        ):
            check_flag(name, getattr(self, name))
        check_choice("scheduler", self.scheduler, ("static", "dynamic"))
        check_choice("raster", self.raster, ("m", "n"))
        if not isinstance(self.acc_dtype, torch.dtype | None):
            raise TypeError(f"acc_dtype must be a torch.dtype, got {self.acc_dtype!r}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if value is None:
        return
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True, False or None, got {value!r}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be None or one of {', '.join(map(repr, choices))}, got {value!r}")


def _shape(name: str, value: Any, parts: tuple[str, ...]) -> tuple[int, ...] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or None in value:
        raise TypeError(f"{name} must be a tuple of integers ({', '.join(parts)}), got {value!r}")
    if len(value) != len(parts):
        raise ValueError(f"{name} must be ({', '.join(parts)}), got {value!r}")
    for part, size in zip(parts, value, strict=True):
        check_count(f"the {part} of {name}", size)
    return tuple(value)
