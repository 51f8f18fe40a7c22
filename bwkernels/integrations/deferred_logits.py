"""Logits that are not computed until something other than the loss needs them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bwkernels.loss.chunks import Settings
from bwkernels.pytorch.conversion.layer import Layer
from bwkernels.pytorch.loss import cross_entropy
from bwkernels.torch_private import pytree


class DeferredLogits:
    """Stands for `head(hidden)`, and follows a model's scaling and soft-capping of that.

    Its value is `scale * logits`, or `cap * tanh(scale * logits)` once there is a cap. Any other
    use computes that tensor, so a model that does something else with its logits stays correct.
    """

    def __init__(
        self, head: Layer, hidden: Tensor, scale: float = 1.0, cap: float | None = None
    ) -> None:
        self.head, self.hidden, self.scale, self.cap = head, hidden, scale, cap
        self.tensor: Tensor | None = None  # Once it is computed, and may have been written to.

    def loss(self, target: Tensor, ignore_index: int, divisor: Tensor | None) -> Tensor:
        """The mean cross entropy, or with a `divisor` the sum over that."""
        head, (weight, bias) = self.head, self.head.weight_and_bias()
        x, scale = self.hidden.reshape(-1, weight.shape[1]), self.scale * (self.cap or 1)
        if not math.isclose(scale, 1):
            x, bias = x * scale, None if bias is None else bias * scale
        limits = head.use_2cta, head.batch_invariant, head.max_sms
        settings = Settings(ignore_index, 0.0, self.cap, *limits)
        reduction = "mean" if divisor is None else "sum"
        return cross_entropy(x, weight, target.reshape(-1), bias, reduction, settings, divisor)

    def computed(self) -> Tensor:
        if self.tensor is None:
            logits = self.head(self.hidden)
            logits = logits if self.scale == 1 else logits * self.scale
            self.tensor = logits if self.cap is None else torch.tanh(logits) * self.cap
        return self.tensor

    def __mul__(self, factor: Any) -> Any:
        if not self._can_take(factor):
            return self.computed() * factor
        if self.cap is None:
            return DeferredLogits(self.head, self.hidden, self.scale * factor)
        return DeferredLogits(self.head, self.hidden, self.scale, self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if self._can_take(divisor) else self.computed() / divisor

    def tanh(self) -> Any:
        if self.cap is not None or self.tensor is not None:
            return self.computed().tanh()
        return DeferredLogits(self.head, self.hidden, self.scale, 1.0)

    def float(self) -> Any:
        return self if self.tensor is None else self.tensor.float()

    def contiguous(self) -> Any:
        return self if self.tensor is None else self.tensor.contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for their own marks.
            raise AttributeError(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = pytree.tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _can_take(self, factor: Any) -> bool:
        return self.tensor is None and isinstance(factor, _NUMBERS) and factor > 0


_NUMBERS = (int, float)


def _computing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda logits, *others: function(logits.computed(), *others)


# Python looks these up on the class, and so never asks `__getattr__` for them.
for _name in "add radd sub rsub rtruediv pow neg matmul getitem setitem len lt le gt ge".split():  # noqa: SIM905
    setattr(DeferredLogits, f"__{_name}__", _computing(getattr(Tensor, f"__{_name}__")))
