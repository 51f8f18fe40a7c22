"""The one memo of prepared calls. A call like an earlier one skips every check and every choice.

An entry has two parts. Its key, which the caller makes, holds the options and the operands' shapes.
Its patterns, one for each tensor, hold all else that preparing a call reads of that tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from bwkernels import torch_private
from bwkernels.gemm.describe.overlap import span
from bwkernels.runtime.targets import Target, target_for

# Takes the tensors, in the order of `Request.tensors`, and the epilogue's numbers.
Prepared = Callable[[Sequence[torch.Tensor], Sequence[float]], torch.Tensor]

MAX_ENTRIES = 4096
_ALIGNMENT_MASK = 31  # No decision depends on more than an address's last five bits.
# Looking a method up on a tensor costs as much as calling it.
_address, _storage = torch.Tensor.data_ptr, torch.Tensor.untyped_storage
_offset: Callable[[torch.Tensor], Any] = torch.Tensor.storage_offset


class _Pattern(NamedTuple):
    is_alike: Callable[[Any], bool]
    misalignment: int
    itemsize: int
    span: int


class _Entry(NamedTuple):
    patterns: tuple[_Pattern, ...]
    target: Target | bool | None  # True on a GPU, whose target never changes.
    call: Prepared


entries: dict[Hashable, tuple[_Entry, ...]] = {}
_count = 0


def recall(key: Hashable, tensors: Sequence[Any]) -> Prepared | None:
    """The call that was remembered under this key for tensors like these, if there is one."""
    for patterns, target, call in entries.get(key, ()):
        for tensor, (is_alike, misalignment, itemsize, size) in zip(tensors, patterns):  # noqa: B905
            if not (
                is_alike(tensor)
                and _address(tensor) & _ALIGNMENT_MASK == misalignment
                # Sharded training frees and shrinks storages under views that keep their shapes.
                and len(_storage(tensor)) >= _offset(tensor) * itemsize + size
            ):
                break
        else:
            if target is True or target == target_for(tensors[0].device):
                return call
    return None


def remember(
    key: Hashable, tensors: Sequence[torch.Tensor], call: Prepared, *, any_rows: bool = False
) -> None:
    """Add a call. Its key must tell how many tensors it has.

    With `any_rows`, the caller checks the first tensor's strides, storage and leading sizes.
    """
    global _count
    if _count >= MAX_ENTRIES:
        forget()
    target = tensors[0].is_cuda or target_for(tensors[0].device)
    first, *others = map(_pattern, tensors)
    if any_rows:
        first = first._replace(is_alike=torch_private.guard_of(tensors[0], any_rows=True), span=0)
    entries[key] = _Entry((first, *others), target, call), *entries.get(key, ())
    _count += 1


def forget() -> None:
    """Make the next calls choose their kernels anew, as they must after a tuning run."""
    global _count
    entries.clear()
    _count = 0


def _pattern(tensor: torch.Tensor) -> _Pattern:
    misalignment = tensor.data_ptr() & _ALIGNMENT_MASK
    return _Pattern(torch_private.guard_of(tensor), misalignment, tensor.itemsize, span(tensor))
