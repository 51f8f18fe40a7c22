"""Makes the products of an MLP's backward pass, and records them for the next one.

A small MLP's backward pass is as long on the host as on the GPU. Its temporaries follow from its
inputs, so one look in the memo finds a `Replay` of it all.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from bwkernels.gemm.launch import memo
from bwkernels.pytorch import routing, stacked
from bwkernels.pytorch.epilogue import calls
from bwkernels.pytorch.epilogue.product import Product
from bwkernels.pytorch.mlp.forward import Settings
from bwkernels.pytorch.options import NO_ADDENDS, Maybe, addends_of
from bwkernels.pytorch.replay import Recording
from bwkernels.pytorch.watchers import is_unwatched


class Products:
    """Makes each product the usual way, on which any watcher sees it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def multiply(self, a: Tensor, b: Tensor, c: Maybe = None, *, turned: bool = False) -> Tensor:
        """`a @ b + c`, with `a.t()` for `a` if it is `turned`."""
        a = a.t() if turned else a
        return routing.multiply_gradient(a, b, addends_of(c=c), self.settings.options())

    def empty(self, like: Tensor) -> Tensor:
        """A new contiguous tensor of that one's shape, for `multiply_into`."""
        return like.new_empty(like.shape)

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        routing.multiply_into(out, a, b, NO_ADDENDS, self.settings.options())

    def by_stack(self, a: Tensor, b: Sequence[Tensor]) -> Tensor:
        """`a @ torch.cat(b)`."""
        return stacked.multiply(a, b, None, *self.settings.limits())

    def fused(
        self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor], count: int
    ) -> Tensor:
        """The `count` outputs of an epilogue, as (rows, count, columns)."""
        result = calls.multiply_gradient(self._product(a, b, trace, extras))
        return result.unsqueeze(1) if count == 1 else result

    def finish(self, results: Sequence[Maybe] = ()) -> None:
        """End the pass. Its results must be products, or views of them."""

    def _product(self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor]) -> Product:
        return Product(a, b, NO_ADDENDS, self.settings.options(trace, a.dtype), tuple(extras))


class _Recorded(Products):
    """Enters the whole pass in the memo at its end."""

    def __init__(self, settings: Settings, key: Hashable, inputs: Sequence[Tensor]) -> None:
        super().__init__(settings)
        self._key, self._inputs, self._recording = key, inputs, Recording(inputs)

    def multiply(self, a: Tensor, b: Tensor, c: Maybe = None, *, turned: bool = False) -> Tensor:
        options = self.settings.options()
        return self._recording.run(options.request(a.t() if turned else a, b, addends_of(c=c)))

    def empty(self, like: Tensor) -> Tensor:
        return self._recording.empty(*like.shape)

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        self._recording.run(self.settings.options().request(a, b, NO_ADDENDS, out))

    def by_stack(self, a: Tensor, b: Sequence[Tensor]) -> Tensor:
        return self._recording.run(stacked.request(a, b, None, *self.settings.limits()))

    def fused(
        self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor], count: int
    ) -> Tensor:
        stack = self._recording.empty(a.shape[0], count, b.shape[1])
        first, *others = stack.unbind(1)
        self._recording.run(self._product(a, b, trace, extras).request(first, others))
        return stack

    def finish(self, results: Sequence[Maybe] = ()) -> None:
        replay: Any = self._recording.replay(results) if results else None
        if replay is not None:
            memo.remember(self._key, self._inputs, replay)


def products_for(settings: Settings, wanted: Hashable, inputs: Sequence[Tensor]) -> Products:
    """What makes the products of a pass that reads `inputs`, the result's gradient first."""
    if not is_unwatched(*inputs):
        return Products(settings)
    return _Recorded(settings, _key(settings, wanted, inputs), inputs)


def replayed(settings: Settings, wanted: Hashable, inputs: Sequence[Tensor]) -> list[Any] | None:
    """The results of such a pass, if one like it has been finished before."""
    if not is_unwatched(*inputs):
        return None
    replay: Any = memo.recall(_key(settings, wanted, inputs), inputs)
    return None if replay is None else replay(inputs)


def _key(settings: Settings, wanted: Hashable, inputs: Sequence[Tensor]) -> Hashable:
    return "mlp backward", settings, wanted, len(inputs), inputs[0].shape, inputs[2].shape
