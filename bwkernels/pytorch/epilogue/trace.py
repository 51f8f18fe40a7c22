"""A pointwise function as a list of ATen operators, which can be run again and differentiated.

A trace is one line of text, such as "2: silu.default x0; mul.Tensor x2 x1 -> x3". It gives the
number of arguments, the operations and the outputs. The values x0, x1, ... are the arguments and
then the result of each operation, and "float32:0.5" is a tensor that is full of 0.5. Exported
programs hold this text, so a change to its form needs a mark that tells the two forms apart.
"""

import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from bwkernels.pytorch.epilogue import aten
from bwkernels.torch_private import UncompiledMode, constant_while_compiling, decomposition_of

_Result = TypeVar("_Result")
_VALUE = re.compile(r"x(\d+)")
_LITERALS = {"None": None, "True": True, "False": False, "()": ()}
_ACTIVATIONS = {
    "relu": "relu.default x0",
    "relu2": "relu.default x0; pow.Tensor_Scalar x1 2",
    "gelu": "gelu.default x0",
    "gelu_tanh": "gelu.default x0 approximate=tanh",
    "silu": "silu.default x0",
}


class Operation(NamedTuple):
    """One operator of a trace, with a word for each of its arguments."""

    name: str  # Such as "mul.Tensor".
    words: tuple[str, ...]
    keywords: tuple[tuple[str, str], ...]

    def apply(self, function: Callable[..., Any], read: Callable[[str], Any]) -> Any:
        keywords = {key: read(word) for key, word in self.keywords}
        return function(*[read(word) for word in self.words], **keywords)


def of_name(name: str, *, is_gated: bool = False) -> str:
    """The trace of a named activation, or of its product with an up part."""
    operations = _ACTIVATIONS[name]
    if is_gated:  # Each gate is a single operation.
        return f"2: {operations}; mul.Tensor x2 x1 -> x3"
    return f"1: {operations} -> x{operations.count(';') + 1}"


@functools.cache
def parse(trace: str) -> tuple[int, tuple[Operation, ...], tuple[str, ...]]:
    """The number of a trace's arguments, its operations, and the word for each output."""
    if (match := re.fullmatch(r"(\d+): (.*) -> (.+)", trace)) is None:
        raise ValueError(f"activation is neither a known name nor a trace: {trace!r}")
    operations = []
    for name, *words in map(str.split, filter(None, match[2].split(";"))):
        aten.check(name.partition(".")[0])
        pairs = [word.partition("=") for word in words]
        keywords = tuple((key, word) for key, equals, word in pairs if equals)
        operations.append(Operation(name, tuple(words[: len(words) - len(keywords)]), keywords))
    return int(match[1]), tuple(operations), tuple(match[3].split())


def word_for(constant: Any) -> str:
    """The word that `constant_of` turns back into a constant."""
    if isinstance(constant, str) and (not constant.isidentifier() or _VALUE.fullmatch(constant)):
        raise ValueError(f"it takes no string {constant!r}")
    return str(constant)


def read(word: str, values: Sequence[Any], full: Callable[[Any, torch.dtype], Any]) -> Any:
    """What a word stands for. `full` makes a constant tensor from its value and dtype."""
    if word[0] == "x" and word[1:].isdigit():
        return values[int(word[1:])]
    if ":" in word:
        dtype, value = word.split(":")
        return full(constant_of(value), getattr(torch, dtype))
    return constant_of(word)


def constant_of(word: str) -> Any:
    if word.startswith("torch."):
        return getattr(torch, word.removeprefix("torch."))
    if word.lstrip("-").isdigit():
        return int(word)
    if word[0] in "-0123456789" or word in ("inf", "nan"):
        return float(word)
    return _LITERALS.get(word, word)


def run(trace: str, *arguments: Tensor) -> list[Tensor]:
    """Compute a trace's outputs with PyTorch's own operators, from arguments of one shape."""
    _, operations, outputs = parse(trace)
    values = list(arguments)

    def value_of(word: str) -> Any:
        return read(word, values, lambda x, dtype: torch.full_like(values[0], x, dtype=dtype))

    for operation in operations:
        name, overload = operation.name.split(".")
        values.append(operation.apply(getattr(getattr(torch.ops.aten, name), overload), value_of))
    return [value_of(word) for word in outputs]


def record(
    function: Callable[..., Sequence[Tensor]], count: int, *, decompose: bool = False
) -> str:
    """Trace a function of `count` float32 tensors.

    With `decompose`, every operator that has no lowering of its own is replaced by PyTorch's
    definition of it in simpler ones.
    """

    def recorded() -> str:
        # No operator's result is used, but for its dtype. The odd shape shows up what reshapes.
        arguments = [torch.ones(3, 5, dtype=torch.float32) for _ in range(count)]
        with _Recorder(arguments, decompose) as recorder:
            results = function(*arguments)
        return recorder.text(results)

    return _in_isolation(recorded)


@constant_while_compiling
def derivative(trace: str, wanted: tuple[bool, ...], differentiable: bool = False) -> str:
    """The trace from another's arguments and its output's gradient to the `wanted` gradients.

    It is what PyTorch's autograd does with that trace. For some operators autograd has a quick
    formula, and a slower one that is `differentiable` in its turn.
    """
    return _derivative(trace, wanted, differentiable)


@functools.cache
def _derivative(trace: str, wanted: tuple[bool, ...], differentiable: bool) -> str:
    def gradients(*given: Tensor) -> Sequence[Tensor]:
        *arguments, grad = given
        leaves = [x.requires_grad_() for x, wants in zip(arguments, wanted, strict=True) if wants]
        (result,) = run(trace, *arguments)
        if not result.requires_grad:
            return [torch.zeros_like(grad)] * len(leaves)
        with torch.autograd.set_detect_anomaly(False):  # This switch is shared by all threads.
            return torch.autograd.grad(
                result, leaves, grad, create_graph=differentiable, materialize_grads=True
            )

    return record(gradients, len(wanted) + 1)


def _in_isolation(function: Callable[[], _Result]) -> _Result:
    """Call a function on a thread of its own, which has none of the caller's PyTorch state.

    The caller may be under autocast, inference mode, a checkpoint's hooks, `torch.func` or a
    compiler's modes, or inside an operator. None of them may change the trace or get to see it.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class _Recorder(UncompiledMode):
    """Notes each operator that depends on the arguments. Any other tensor is a constant."""

    def __init__(self, arguments: Sequence[Tensor], decompose: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._decompose = len(arguments), decompose
        # Tensors hash by identity, and being keys here keeps them alive.
        self._names = {tensor: f"x{i}" for i, tensor in enumerate(arguments)}
        self._operations: list[list[str]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, overload = func.__name__.split(".")
        kwargs = kwargs or {}
        if not aten.is_known(name):
            # Within a decomposition, PyTorch has not yet taken its composite operators apart.
            with self:
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        if name.endswith("_"):
            return self._in_place(name[:-1], overload, args, kwargs)
        aten.check(name)
        if self._decompose and name in aten.DECOMPOSED:
            with self:
                return decomposition_of(func)(*args, **kwargs)
        result = func(*args, **kwargs)
        if name == "_to_copy":
            kwargs = {"dtype": result.dtype}
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if name not in aten.CONSTANTS and any(x in self._names for x in inputs):
            words = [*map(self._word, args), *(f"{k}={self._word(v)}" for k, v in kwargs.items())]
            self._names[result] = f"x{self._count + len(self._operations)}"
            self._operations.append([func.__name__, *words])
        return result

    def _in_place(self, name: str, overload: str, args: Any, kwargs: Any) -> Tensor:
        """Note the operator's pure form, and let the changed tensor stand for its result."""
        target: Tensor = args[0]
        if any(x is not target and x.data_ptr() == target.data_ptr() for x in self._names):
            raise ValueError("it changes a tensor of which there is a view")
        if name in ("copy", "fill") and isinstance(args[1], Tensor):
            name, overload, args, kwargs = "clone", "default", args[1:2], {}
        aten.check(name)
        pure = getattr(torch.ops.aten, name)
        with self:
            result = getattr(pure, overload, pure)(*args, **kwargs).to(target.dtype)
        self._names.pop(target, None)
        if result in self._names:
            self._names[target] = self._names[result]
        return target.copy_(result)

    def _word(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return word_for(value)
        if value in self._names:
            return self._names[value]
        if value.numel() != 1 and value.shape != (3, 5):
            raise ValueError("it makes a tensor of another shape")
        dtype = torch.float32 if value.dtype == torch.float64 else value.dtype
        return f"{str(dtype).removeprefix('torch.')}:{value.flatten()[0].item()}"

    def text(self, results: Sequence[Tensor]) -> str:
        """The trace of what these results need."""
        outputs = [self._word(result) for result in results]
        needed, kept = set(outputs), list[tuple[str, str]]()
        for number, words in reversed(list(enumerate(self._operations, self._count))):
            if f"x{number}" in needed:
                needed.update(word.rpartition("=")[2] for word in words)
                kept.insert(0, (f"x{number}", " ".join(words)))
        new = {name: f"x{number}" for number, (name, _) in enumerate(kept, self._count)}
        text = f"{'; '.join(line for _, line in kept)} -> {' '.join(outputs)}"
        return f"{self._count}: " + re.sub(r"\bx\d+\b", lambda x: new.get(x[0], x[0]), text)
