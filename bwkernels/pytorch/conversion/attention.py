"""Make an attention module's call of `apply_rotary_pos_emb` a single launch of ours.

That function takes ten small kernels, and more for its gradient, which together can take longer
than the projections before it. It is a global of the model's file, and replacing it there would
change every model of the process. So a fused module runs a copy of its own forward that differs in
one name: that of a substitute, which is added to the file's globals.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from bwkernels.pytorch.conversion import classes, fused, obstacles, rotary_form
from bwkernels.pytorch.conversion.kind import Converted, Limits, StandIn
from bwkernels.pytorch.conversion.layer import Layer
from bwkernels.pytorch.rotary import eager, operators
from bwkernels.pytorch.rotary.plan import Angles, Form

_FUNCTION = "apply_rotary_pos_emb"
_SUBSTITUTE = "_rotary_of_bwkernels"


class _Fusion(NamedTuple):
    form: Form
    settings: frozenset[str] = frozenset()  # The module's own forward runs, and sees any change.


class FusedAttention(fused.Fused, Converted):
    """What goes before the class of an attention module. Pickles name this class."""

    fusion_of_bwkernels: _Fusion | None
    stock_class: Any
    forwards_of_bwkernels: tuple[Any, Any]  # That class's own forward, and the copy of it.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "stock_class" in vars(cls):
            _copy_forward(cls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        copied, copy = self.forwards_of_bwkernels
        if self.fusion_of_bwkernels and copied is self.stock_class.forward:
            return copy(self, *args, **kwargs)
        return super().forward(*args, **kwargs)

    def stand_ins(self, dtype: torch.dtype | None) -> Iterator[StandIn]:
        if fusion := self.fusion_of_bwkernels:
            for own in {x.dtype for layer in _layers_in(self) for x in layer.stand_ins(dtype)}:
                yield StandIn(_Rotations(fusion.form), 16, own, (), (), Limits())


@dataclass(frozen=True)
class _Rotations:
    """Whether a model makes its angles, or its normalised heads, in float32 shows only in a run."""

    form: Form

    def __call__(self, x: Tensor, **limits: Any) -> Tensor:
        count = x.shape[-1] // (2 if self.form.angles is Angles.HALF else 1)
        total = x
        for own, wide in (x.dtype, x.dtype), (x.dtype, torch.float32), (torch.float32,) * 2:
            q, cos = x[:, None].to(own), x.new_empty((*x.shape[:2], count), dtype=wide)
            if results := eager.turned(self.form, q, q, cos, cos):
                total = total + results[0][:, 0].to(x.dtype)
        return total


class _Substitute:
    """Takes the place of one file's function, as long as nobody else has replaced that."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._functions = rotary_form.functions_behind(_FUNCTION, namespace) or {}
        self.form = rotary_form.form_of(namespace[_FUNCTION]) if self._functions else None

    def is_current(self) -> bool:
        return all(self._namespace.get(name) is old for name, old in self._functions.items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        turned = operators.turned if is_compiling() else eager.turned
        is_usual = len(args) == 4 and not kwargs and self.is_current()
        results = turned(self.form, *args) if is_usual and self.form else None
        return results or self._namespace[_FUNCTION](*args, **kwargs)


def _substitute_in(namespace: dict[str, Any]) -> _Substitute:
    old = namespace.get(_SUBSTITUTE)
    if old is None or old.form is None or not old.is_current():
        namespace[_SUBSTITUTE] = _Substitute(namespace)
    return namespace[_SUBSTITUTE]


def _copy_forward(overlaid: Any) -> None:
    """This is done ahead of any call, since the compiler could not trace it."""
    own = overlaid.stock_class.forward
    overlaid.forwards_of_bwkernels = own, _redirected(own) or own


@functools.cache
def _redirected(function: Any) -> FunctionType | None:
    """A copy that calls the substitute, inside copies of its decorators. None if there is none."""
    if not isinstance(function, FunctionType):
        return None
    code, cells = function.__code__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        if (new := _redirected(inner)) is None or not any(_holds(x, inner) for x in cells):
            return None
        cells = tuple(CellType(new) if _holds(cell, inner) else cell for cell in cells)
    elif _calls_the_function(code):
        _substitute_in(function.__globals__)
        names = (_SUBSTITUTE if name == _FUNCTION else name for name in code.co_names)
        code = code.replace(co_names=tuple(names))
    else:
        return None
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _calls_the_function(code: CodeType) -> bool:
    """Whether it names that global and nothing like it. DeepSeek's config picks one of two."""
    named = ((x.opname, x.argval) for x in dis.get_instructions(code) if x.opcode in dis.hasname)
    return {x for x in named if x[1].startswith("apply_rotary")} == {("LOAD_GLOBAL", _FUNCTION)}


def fuse_all(model: nn.Module) -> tuple[str, ...]:
    """Fuse each module that holds a converted layer and calls the function, and name them."""
    return tuple(name for name, module in model.named_modules() if _fuse(module))


def _fuse(module: nn.Module) -> bool:
    if isinstance(module, Converted) or obstacles.in_forward(module):
        return False
    forward = classes.own_class(module).forward
    if _redirected(forward) is None or not _layers_in(module):
        return False
    if (form := _substitute_in(inspect.unwrap(forward).__globals__).form) is None:
        return False
    fused.install(module, FusedAttention, _Fusion(form))
    _copy_forward(classes.own_class(module))  # The class may be older than its forward.
    return True


def _layers_in(module: nn.Module) -> list[Layer]:
    return [each for each in module.modules() if isinstance(each, Layer)]
