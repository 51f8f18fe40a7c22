"""What conversion needs to know about one sort of module."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bwkernels.gemm.config import check_count, check_flag
from bwkernels.pytorch.conversion.quantized_weight import Outline


@dataclass(frozen=True)
class Limits:
    """The options that a converted module passes to each of its products."""

    use_2cta: bool | None = None
    batch_invariant: bool = False
    max_sms: int | None = None

    def __post_init__(self) -> None:
        check_flag("use_2cta", self.use_2cta)
        check_flag("batch_invariant", self.batch_invariant)
        check_count("max_sms", self.max_sms)
        if self.use_2cta and self.max_sms == 1:
            raise ValueError("max_sms=1 contradicts use_2cta=True, which needs a pair of SMs")


class Site(NamedTuple):
    """Where a module sits, and what the rest of its model is like."""

    parents: Sequence[tuple[nn.Module, str]]  # Each with the attribute that holds the module.
    has_16_bit_layers: bool
    has_gpu_layers: bool


class Outcome(NamedTuple):
    """What became of a module."""

    is_converted: bool
    text: str  # What runs it now, or else why it was left and what would help.


class Kind(Protocol):
    """One sort of module that can be moved onto our kernels."""

    def recognises(self, module: nn.Module) -> bool:
        """Whether the module is of this sort, converted already or not."""

    def weights(self, module: nn.Module) -> dict[Hashable, int]:
        """The elements in each of its matrices, under a key that tied weights have in common."""

    def matrices(self, module: nn.Module) -> dict[str, bool]:
        """The attributes that may become quantized weights. It has none unless it is converted.

        With each comes whether it is (..., K, N), and not (..., N, K).
        """

    def convert(self, module: nn.Module, site: Site, limits: Limits) -> Outcome:
        """Convert the module in place. If it cannot be, leave it running on PyTorch."""

    def restore(self, module: nn.Module) -> None:
        """Undo an earlier conversion, if there was one."""


class Fuser(NamedTuple):
    """Fuses the steps of a module's forward, once the model's layers have been converted."""

    fuse: Callable[[nn.Module], Outcome | None]  # None if the module is not of its sort.
    restore: Callable[[nn.Module], None]


class StandIn(NamedTuple):
    """A function that makes a module's products, for `warm_up` to call on meta tensors.

    Equal layers give equal stand-ins, so a stack of them is examined only once.
    """

    function: Callable[..., Tensor]  # Takes the input, then the parameters, then the limits.
    in_features: int
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...] | None, ...]  # Of the parameters. None stands for an absent one.
    strides: tuple[tuple[int, ...] | None, ...]
    limits: Limits
    chunk_step: int = 0  # If it cuts the rows into chunks, what their size is a multiple of.
    outlines: tuple[Outline | None, ...] = ()  # For each parameter, if any is quantized.


class Converted(nn.Module):
    """The base of every module whose forward calls our kernels."""

    def stand_ins(self, dtype: torch.dtype | None) -> Iterable[StandIn]:
        """Describe the module's products, under autocast to `dtype` if that is given."""
        raise NotImplementedError
