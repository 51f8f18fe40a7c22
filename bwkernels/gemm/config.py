"""The choices that a caller may make in place of the library."""

import dataclasses
import operator
import re
from dataclasses import dataclass
from typing import Any

import torch

# These fields are run-time values of a kernel, so changing them compiles nothing.
RUN_TIME_FIELDS = ("swizzle", "raster", "prefetch", "gpc_order", "trim", "taper", "serpentine")


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Choices of kernel, made by the caller. The library fills in each field that is `None`.

    docs/gemm.md describes the fields. With `swap_ab` the kernel computes the transposed product,
    and `tile`, `cluster` and `raster` speak of that: their m runs along the columns of `b`.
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
    mixed_clusters: bool | None = None
    taper: int | None = None
    serpentine: bool | None = None

    def __post_init__(self) -> None:
        for name, parts in (("tile", ("m", "n", "k")), ("cluster", ("m", "n"))):
            object.__setattr__(self, name, _shape(name, getattr(self, name), parts))
        for name in ("stages", "swizzle", "split_k"):
            check_count(name, getattr(self, name))
        for name in ("prefetch", "trim", "max_trim", "taper"):
            check_count(name, getattr(self, name), least=0)
        for name in (
            "weight_stationary",
            "use_2cta",
            "swap_ab",
            "pingpong",
            "stream_k",
            "fast_accum",
            "gpc_order",
            "mixed_clusters",
            "serpentine",
        ):
            check_flag(name, getattr(self, name))
        check_choice("scheduler", self.scheduler, ("static", "dynamic"))
        check_choice("raster", self.raster, ("m", "n"))
        if not isinstance(self.acc_dtype, torch.dtype | None):
            raise TypeError(f"acc_dtype must be a torch.dtype, got {self.acc_dtype!r}")

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as JSON values. Every stored form of a config is this one."""
        values = [(name, getattr(self, name)) for name in _FIELDS]
        return {name: _plain(value) for name, value in values if value is not None}

    @classmethod
    def from_dict(cls, fields: object) -> "GemmConfig":
        """The inverse of `to_dict`. It raises a TypeError or a ValueError for anything else."""
        if not isinstance(fields, dict):
            raise TypeError(f"expected the fields of a GemmConfig, got {fields!r}")
        if isinstance(name := fields.get("acc_dtype"), str):
            fields = fields | {"acc_dtype": getattr(torch, name.removeprefix("torch."), name)}
            if not isinstance(fields["acc_dtype"], torch.dtype):
                raise ValueError(f"acc_dtype {name!r} is no torch dtype")
        return cls(**fields)

    def to_text(self) -> str:
        """`to_dict` on one line, as in `tile=256x256x64 stages=6`. `torch.compile` traces this."""
        return " ".join([f"{name}={_word(value)}" for name, value in self.to_dict().items()])

    @classmethod
    def from_text(cls, text: str) -> "GemmConfig":
        """The inverse of `to_text`. Programs exported by version 0.1.0 have commas for the x."""
        fields = (field.partition("=") for field in text.split())
        return cls.from_dict({name: _value(word) for name, _, word in fields})


_FIELDS = tuple(field.name for field in dataclasses.fields(GemmConfig))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    # `index` pins an integer that `torch.compile` took for dynamic.
    return value if isinstance(value, (bool, str)) else operator.index(value)


def _word(value: Any) -> str:
    return "x".join([str(part) for part in value]) if isinstance(value, list) else str(value)


def _value(word: str) -> Any:
    if re.fullmatch(r"\d+([x,]\d+)+", word):
        return [int(part) for part in re.split("[x,]", word)]
    return int(word) if word.isdigit() else {"True": True, "False": False}.get(word, word)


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
