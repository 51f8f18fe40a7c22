"""Records a run of products once, and then repeats it with hardly any Python.

A model's other code leaves the CPU's caches cold. Each view or allocation that goes through
PyTorch's dispatcher then takes tens of microseconds, for which the GPU may be waiting. A replay
uses the dispatcher for nothing: every tensor is an input, a new tensor, or a view of one of those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from bwkernels.gemm import api
from bwkernels.gemm.describe.overlap import span
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.launch.call import Call
from bwkernels.pytorch.shortcut import ONES
from bwkernels.runtime.targets import target_for
from bwkernels.torch_private import reinterpret


class _Source(NamedTuple):
    """Where a replay finds a tensor."""

    number: int  # Among the inputs, and after them the result of each step.
    view: tuple[Any, ...]  # A shape, strides and a further offset, or nothing for that very tensor.


_Step = tuple[Callable[[Sequence[Tensor], Sequence[float]], Tensor], Sequence[_Source]]


class Replay(NamedTuple):
    """Repeats a recording, on inputs that have the recorded shapes, strides and alignment."""

    steps: Sequence[_Step]
    results: Sequence[_Source | None]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        made = list(inputs)
        for step, sources in self.steps:
            operands = [reinterpret(made[i], *view) if view else made[i] for i, view in sources]
            made.append(step(operands, ONES))
        return [
            x and (reinterpret(made[x.number], *x.view) if x.view else made[x.number])
            for x in self.results
        ]


class Recording:
    """Runs products and notes them. Between them, its user may only take views."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        # A launch that writes into given tensors makes none, and has None here.
        self._made: list[Tensor | None] = list(inputs)
        self._first, self._steps = inputs[0], list[Any]()
        self._can_repeat = True

    def empty(self, *shape: int) -> Tensor:
        """A new tensor like the first input."""
        result, target = self._first.new_empty(shape), target_for(self._first.device)
        if target is not None:
            allocate = target.allocator(result)
            self._steps.append((lambda tensors, _: allocate(*tensors), [_Source(0, ())]))
        self._can_repeat &= target is not None
        self._made.append(result)
        return result

    def run(self, request: Request) -> Tensor:
        """Make a product whose `alpha` and `beta` are 1."""
        tensors = request.tensors()
        call = api.call_for(request, tensors)
        # Any other call has checks or copies around it, which need the tensors as they were given.
        if isinstance(call, Call):
            sources = [self._source(x, by_address=True) for x in tensors.values()]
            self._steps.append((call.unchecked, sources))
        self._can_repeat &= isinstance(call, Call)
        result = call((*tensors.values(),), ONES)
        self._made.append(result if request.out is None else None)
        return result

    def replay(self, results: Sequence[Tensor | None]) -> Replay | None:
        """What gives these results again, or None if that cannot be told."""
        sources = [None if x is None else self._source(x, by_address=False) for x in results]
        return Replay(self._steps, sources) if self._can_repeat else None

    def _source(self, tensor: Tensor, *, by_address: bool) -> _Source:
        """A prepared call reads only a tensor's address, so most of its views need not be made.

        A tensor that two inputs could have given spoils the recording: next time they may differ.
        """
        made = [(number, x) for number, x in enumerate(self._made) if x is not None]
        found = [x for x in made if x[1] is tensor] or [x for x in made if _holds(x[1], tensor)]
        if len(found) != 1:
            self._can_repeat = False
            return _Source(0, ())
        ((number, base),) = found
        offset = (tensor.data_ptr() - base.data_ptr()) // tensor.itemsize
        if base is tensor or (by_address and offset == 0):
            return _Source(number, ())
        return _Source(number, (tuple(tensor.shape), tensor.stride(), offset))


def _holds(base: Tensor, view: Tensor) -> bool:
    return 0 <= view.data_ptr() - base.data_ptr() < span(base)
