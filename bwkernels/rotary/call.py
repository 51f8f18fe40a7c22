"""A rotation of queries and keys: what it computes, and its launch."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwkernels import torch_private
from bwkernels.gemm.describe import validation
from bwkernels.gemm.describe.copies import address
from bwkernels.gemm.launch import memo
from bwkernels.rotary.spec import RotarySpec, Sizes
from bwkernels.runtime.targets import Target, target_for

_ALIGNMENT = 16
_NAMES = "q", "k", "cos", "sin"
_address = Tensor.data_ptr

Strides = tuple[int, ...]


class Rotation(NamedTuple):
    """It takes `q` and `k` of (batch, heads, tokens, width), and `cos` and `sin` without heads."""

    sizes: Sizes
    products: torch.dtype  # What each product is rounded to, before two are added.
    result: torch.dtype
    strides: tuple[Strides, Strides]  # Of the two results, which are dense.

    def composed(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The values of the turned `x`, by PyTorch's operators."""
        half, starts = self.sizes.half, (0, self.sizes.angles_half)
        first, second, rest = torch.split(x, [half, half, self.sizes.width - 2 * half], -1)
        cosines, sines = ([y[:, None, :, at : at + half] for at in starts] for y in (cos, sin))
        sines = [-sines[1], -sines[0]] if self.sizes.is_backward else sines
        halves = (
            (first * cosines[0]).to(self.products) - (second * sines[0]).to(self.products),
            (second * cosines[1]).to(self.products) + (first * sines[1]).to(self.products),
        )
        return torch.cat([part.to(self.result) for part in (*halves, rest)], -1)

    def results_like(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        q, k = (
            x.new_empty_strided(x.shape, strides, dtype=self.result)
            for x, strides in zip(tensors[:2], self.strides, strict=True)
        )
        return q, k

    def composed_pair(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What `launched` gives, strides included, by PyTorch's operators."""
        (q, k, *angles), (new_q, new_k) = tensors, self.results_like(tensors)
        return new_q.copy_(self.composed(q, *angles)), new_k.copy_(self.composed(k, *angles))

    def launched(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        """The turned `q` and `k`, by the kernel. It is None where no kernel of ours can run."""
        if (target := target_of(tensors[0].device)) is None:
            return None
        call: Any = memo.recall(self, tensors)
        if call is None:
            for name, tensor in zip(_NAMES, tensors, strict=True):
                validation.check_storage(name, tensor)
            if not all(map(_is_readable, tensors)):
                return self.launched([x if _is_readable(x) else _dense(x) for x in tensors])
            call = _Call(self, tensors, target)
            memo.remember(self, tensors, call)
        return call(*tensors)


class _Call:
    """A launch that is prepared for any tensors like the first ones."""

    def __init__(self, rotation: Rotation, tensors: Sequence[Tensor], target: Target) -> None:
        q, k, cos, sin = tensors
        results = [
            torch.empty_strided(x.shape, strides, dtype=rotation.result, device="meta")
            for x, strides in zip((q, k), rotation.strides, strict=True)
        ]
        self._new_q, self._new_k = map(target.allocator, results)
        steps = [step for x in (q, k, cos[:, None], sin[:, None], *results) for step in _steps(x)]
        words = *steps, *rotation.sizes
        self._words = (ctypes.c_int64 * len(words))(*words)
        dtypes = q.dtype, cos.dtype, rotation.products, rotation.result
        self._launch = target.launcher(RotarySpec(target.device.arch, *dtypes))

    def __call__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        tensors = q, k, cos, sin, self._new_q(q), self._new_k(q)
        self._launch((*map(_address, tensors), ctypes.addressof(self._words)), tensors)
        return tensors[4:]


def target_of(device: torch.device) -> Target | None:
    """A float32 model also runs on a CPU, and on a GPU that we do not support."""
    try:
        return target_for(device)
    except (ValueError, RuntimeError):
        return None


def _steps(x: Tensor) -> list[int]:
    """The strides before the last, in bytes. That of a dimension of one is 0, to broadcast it."""
    pairs = zip(x.shape[:-1], x.stride(), strict=False)
    return [stride * x.itemsize * (size > 1) for size, stride in pairs]


def _is_readable(x: Tensor) -> bool:
    is_aligned = not any(number % _ALIGNMENT for number in (address(x), *_steps(x)))
    is_lazy = x.is_neg() or torch_private.is_zero_tensor(x)
    return is_aligned and x.stride(-1) == 1 and not is_lazy


def _dense(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
