"""Makes the products of an MLP's backward pass, and repeats them with little Python.

A small MLP's backward pass is as long on the host as on the GPU. Its temporaries follow from its
inputs, so one look in the memo finds the prepared call of every product. Those read only a tensor's
address, which also spares the transposes.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from bwkernels.gemm import api
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.launch import memo
from bwkernels.gemm.launch.call import Call
from bwkernels.pytorch import routing, stacked
from bwkernels.pytorch.epilogue import calls
from bwkernels.pytorch.epilogue.product import Product
from bwkernels.pytorch.mlp.forward import Settings
from bwkernels.pytorch.options import NO_ADDENDS, Maybe, addends_of
from bwkernels.pytorch.shortcut import ONES
from bwkernels.pytorch.watchers import is_unwatched


class Products:
    """Makes each product the usual way, on which any watcher sees it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def multiply(self, a: Tensor, b: Tensor, c: Maybe = None, *, turned: bool = False) -> Tensor:
        """`a @ b + c`, with `a.t()` for `a` if it is `turned`."""
        a = a.t() if turned else a
        return routing.multiply_gradient(a, b, addends_of(c=c), self.settings.options())

    def by_stack(self, a: Tensor, b: Sequence[Tensor]) -> Tensor:
        """`a @ torch.cat(b)`."""
        return stacked.multiply(a, b, None, *self.settings.limits())

    def fused(
        self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor], count: int
    ) -> Tensor:
        """The `count` outputs of an epilogue, as (rows, count, columns)."""
        result = calls.multiply_gradient(self._product(a, b, trace, extras))
        return result.unsqueeze(1) if count == 1 else result

    def finish(self) -> None:
        """End the pass."""

    def _product(self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor]) -> Product:
        return Product(a, b, NO_ADDENDS, self.settings.options(trace, a.dtype), tuple(extras))


class _First(Products):
    """Keeps each prepared call, and enters them all in the memo at the end."""

    def __init__(self, settings: Settings, key: Hashable, inputs: Sequence[Tensor]) -> None:
        super().__init__(settings)
        self._key, self._inputs, self._calls = key, inputs, list[Any]()

    def multiply(self, a: Tensor, b: Tensor, c: Maybe = None, *, turned: bool = False) -> Tensor:
        return self._run(
            self.settings.options().request(a.t() if turned else a, b, addends_of(c=c))
        )

    def by_stack(self, a: Tensor, b: Sequence[Tensor]) -> Tensor:
        return self._run(stacked.request(a, b, None, *self.settings.limits()))

    def fused(
        self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor], count: int
    ) -> Tensor:
        stack = a.new_empty(a.shape[0], count, b.shape[1])
        first, *others = stack.unbind(1)
        self._run(self._product(a, b, trace, extras).request(first, others))
        return stack

    def finish(self) -> None:
        # Any other call has checks or copies around it, which need the tensors as they were given.
        if all(isinstance(call, Call) for call in self._calls):
            kept: Any = [call.unchecked for call in self._calls]
            memo.remember(self._key, self._inputs, kept)

    def _run(self, request: Request) -> Tensor:
        tensors = request.tensors()
        self._calls.append(api.call_for(request, tensors))
        return self._calls[-1]((*tensors.values(),), ONES)


class _Repeated(Products):
    def __init__(self, settings: Settings, prepared: Sequence[Call]) -> None:
        self.settings, self._calls = settings, iter(prepared)

    def multiply(self, a: Tensor, b: Tensor, c: Maybe = None, *, turned: bool = False) -> Tensor:
        return next(self._calls)((a, b) if c is None else (a, b, c), ONES)

    def by_stack(self, a: Tensor, b: Sequence[Tensor]) -> Tensor:
        return next(self._calls)((a, *b), ONES)

    def fused(
        self, a: Tensor, b: Tensor, trace: str, extras: Sequence[Tensor], count: int
    ) -> Tensor:
        stack = a.new_empty(a.shape[0], count, b.shape[1])
        first, *others = stack.unbind(1)
        next(self._calls)((a, b, *extras, *others, first), ONES)
        return stack


def products_for(settings: Settings, wanted: Hashable, inputs: Sequence[Tensor]) -> Products:
    """What makes the products of a pass that reads `inputs`, the result's gradient first."""
    if not is_unwatched(*inputs):
        return Products(settings)
    key = "mlp backward", settings, wanted, len(inputs), inputs[0].shape, inputs[2].shape
    prepared: Any = memo.recall(key, inputs)
    return _First(settings, key, inputs) if prepared is None else _Repeated(settings, prepared)
