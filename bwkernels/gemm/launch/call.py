"""A prepared call: everything is decided that depends only on shapes, strides and options."""

import array
import copy
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from bwkernels.gemm.choose.heuristics import Choice
from bwkernels.gemm.describe import gating, overlap, quantizing
from bwkernels.gemm.describe.copies import Transfer
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.describe.reordering import Reorder
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.launch.memo import Prepared
from bwkernels.gemm.launch.sizes import batch_offsets, gated_words, launch_sizes, launch_strides
from bwkernels.gemm.spec.arguments import Scratch
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.quantizing import SCALES
from bwkernels.runtime.targets import Target
from bwkernels.torch_private import increment_version

_SCRATCH_WORDS = len(Scratch._fields)
_address = torch.Tensor.data_ptr

# The memory that `bwkernels.gemm.spec.arguments` describes: as floats, as integers from the scratch
# addresses on, and as the launcher's arguments.
_Words = tuple[Any, Any, tuple[int]]
# A tensor's place, and the distances from its start between which an output's start meets its span.
_Reach = tuple[int, int, int]


def _new_words(numbers: int, after_scratch: list[int]) -> _Words:
    words = array.array("q", [*[0] * (numbers + _SCRATCH_WORDS), *after_scratch])
    view = memoryview(words)
    return view.cast("B").cast("d"), view[numbers:], (words.buffer_info()[0],)


class EmptyCall:
    """Gives the result and launches nothing: it has no elements, or only its shape is wanted."""

    def __init__(self, request: Request, result: torch.Tensor) -> None:
        self.shape, self.dtype, self._has_out = result.shape, result.dtype, request.out is not None

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> torch.Tensor:
        if not self._has_out:
            return tensors[0].new_empty(self.shape, dtype=self.dtype)
        increment_version(tensors[-1:])
        return tensors[-1]


class Call:
    """Launches one kernel on any tensors that are like those it was prepared for."""

    def __init__(
        self,
        request: Request,
        result: torch.Tensor,
        problem: Problem,
        copies: dict[str, Transfer],
        choice: Choice,
        target: Target,
    ) -> None:
        given, types = request.tensors(), problem.signature
        self.copies, self._target = copies, target
        made = [SCALES] * types.quantizes + ["out"] * (request.out is None)
        self._names, self._allocates = [*given, *made], made == ["out"]
        self._pair = None if request.b_up is None else tuple(map(self._names.index, ("b", "b_up")))
        self._transfers = [(i, copies[x]) for i, x in enumerate(self._names) if x in copies]
        self._moves = bool(copies or self._pair)
        # The given outputs are the last of the given tensors.
        self._written = range(len(given) - len(request.outputs()), len(given))
        self._rivals = _rivals(list(given.values()), self._written)
        self._has_numbers = types.fusion is not None
        self._set_kernel(problem, choice.spec)
        self._set_sizes(problem.m, choice, result)
        self.resize: Any = None  # See `resizing`.

    def with_kernel(self, problem: Problem, spec: KernelSpec) -> "Call":
        """A copy for another kernel. It can be launched only after `with_sizes`."""
        call = copy.copy(self)
        vars(call).pop("unchecked", None)  # That is a copy with the old kernel.
        call._set_kernel(problem, spec)
        return call

    def with_sizes(self, m: int, choice: Choice, result: torch.Tensor) -> "Call":
        """A copy for the same kernel and strides, but for another number of rows."""
        call = copy.copy(self)
        call._set_sizes(m, choice, result)
        return call

    def _set_kernel(self, problem: Problem, spec: KernelSpec) -> None:
        """Prepare all that follows from the kernel and from the tensors' strides."""
        self._seen = problem = problem.swapped() if spec.swap_ab else problem
        sources = (problem.views[name].source or name for name in spec.tensor_names)
        self._launched = operator.itemgetter(*map(self._names.index, sources))
        self._offsets = list(batch_offsets(problem, spec.tensor_names))[1:]
        strides = [x for name in spec.tensor_names for x in launch_strides(problem, name)]
        self._first_words = [*[0] * len(spec.tensor_names), *strides]
        self._last_words = [*gated_words(problem, spec.tensor_names), *problem.stack_lines]
        self._numbers = len(spec.number_names)

    def _set_sizes(self, m: int, choice: Choice, result: torch.Tensor) -> None:
        """Prepare all that follows from the number of rows."""
        spec, target = choice.spec, self._target
        rows: dict[str, Any] = {"n" if spec.swap_ab else "m": m}
        sizes = launch_sizes(dataclasses.replace(self._seen, **rows), choice, target.device)
        self._allocate = target.allocator(result) if self._allocates else None
        # Each cluster may leave two partial tiles.
        tile = spec.cluster_size * spec.tile[0] * spec.tile[1]
        self._partials = 2 * choice.parts.clusters * tile if sizes.stream_blocks else 0
        self._counts = self._partials > 0 or spec.draws_tiles
        self._fixed_words = [*self._first_words, *sizes, *self._last_words]
        self._spare_words: list[_Words] = []
        self._launch = target.launcher(spec)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> torch.Tensor:
        if self._written:
            self._check_overlap(tensors)
            increment_version(tensors[self._written.start :])  # Autograd may have saved them.
        if self._allocate is not None:
            tensors = *tensors, self._allocate(tensors[0])
        memory = launched = self._launched(self._copied(tensors) if self._moves else tensors)
        # Another thread may be in the middle of this very call, so each takes words of its own.
        try:
            floats, addresses, arguments = words = self._spare_words.pop()
        except IndexError:
            floats, addresses, arguments = words = _new_words(self._numbers, self._fixed_words)
        if self._has_numbers:
            for place, number in enumerate(numbers):
                floats[place] = number
        place = _SCRATCH_WORDS
        for tensor in launched:
            addresses[place] = _address(tensor)
            place += 1
        if self._counts:
            (addresses[0], addresses[1]), memory = self._scratch(launched)
        self._launch(arguments, memory)
        for offsets in self._offsets:
            for place, (tensor, offset) in enumerate(zip(launched, offsets, strict=True)):
                addresses[_SCRATCH_WORDS + place] = tensor.data_ptr() + offset
            self._launch(arguments, memory)
        self._spare_words.append(words)
        return tensors[-1]

    @functools.cached_property
    def unchecked(self) -> "Call":
        """The same call for outputs that were allocated for it, and so cannot overlap anything."""
        call = copy.copy(self)
        call._written = range(0)
        return call

    def _copied(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        moved = list(tensors)
        for place, transfer in self._transfers:
            if isinstance(transfer, Reorder):
                transfer = transfer.given(dict(zip(self._names, tensors, strict=True)))
            moved[place] = transfer(tensors[place], self._target)
        if self._pair is not None:
            gate, up = self._pair
            moved[gate], moved[up] = gating.within_reach(moved[gate], moved[up])
        return moved

    def _scratch(self, launched: Sequence[torch.Tensor]) -> tuple[Scratch, tuple[Any, ...]]:
        """The scratch memory's addresses, and all tensors that the launch touches."""
        counters, zeros = self._target.counters()
        if not self._partials:
            return Scratch(counters, 0), (*launched, zeros)
        partials = launched[0].new_empty(self._partials, dtype=torch.float32)
        return Scratch(counters, partials.data_ptr()), (*launched, zeros, partials)

    def _check_overlap(self, tensors: Sequence[torch.Tensor]) -> None:
        """Addresses change with each call. The exact test is slow, so spans are compared first."""
        for written, others in self._rivals:
            start = _address(out := tensors[written])
            for i, before, after in others:
                if before < start - _address(tensors[i]) < after:
                    overlap.check_apart(self._names[i], tensors[i], out, self._names[written])


def with_scales(call: Prepared, request: Request, result: torch.Tensor) -> Prepared:
    """Wrap a call that has an `out_format`, with what allocates its `QuantizedTensor`."""
    shape, has_tail = result.shape, request.offs is not None and request.zero_tail

    def quantized(tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> Any:
        stored = quantizing.new_stored(tensors[0], shape)
        if has_tail:  # The kernel zeroes only its elements.
            stored.scales.fill_(1)
        call((*tensors, stored.scales, stored.data), numbers)
        return quantizing.assembled(stored, shape[-1])

    return quantized


def _rivals(tensors: list[torch.Tensor], written: range) -> list[tuple[int, list[_Reach]]]:
    """For each output, the tensors before it, which it must not overlap."""
    spans = [0 if x.is_meta else overlap.span(x) for x in tensors] if written else []
    return [(out, [(i, -spans[out], spans[i]) for i in range(out)]) for out in written]
