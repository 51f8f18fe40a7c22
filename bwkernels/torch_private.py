"""Every private name of PyTorch that bwkernels uses, so that an upgrade has one file to check.

Most are here because their public forms cost microseconds, which a small product cannot spare.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import _C
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "TorchDispatchMode", "pytree"]

_guards: Any = _C._dynamo.guards
_Function = TypeVar("_Function", bound=Callable[..., Any])

backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
einsum: Callable[..., torch.Tensor] = _C._VariableFunctions.einsum  # type: ignore[attr-defined]
increment_version = _C._increment_version
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_function_mode_enabled = _C._is_torch_function_mode_enabled
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
is_under_torch_func = _C._are_functorch_transforms_active
# A view by shape, strides and a further offset, of which autograd and the dispatcher know nothing.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
is_zero_tensor = torch.Tensor._is_zerotensor
int_mm, scaled_mm = torch._int_mm, torch._scaled_mm  # The benchmarks' baselines.
without_autocast = _C._DisableAutocast
without_dispatch_modes: Callable[[], Any] = _disable_current_modes
without_function_modes = _C.DisableTorchFunction
_dispatch_modes = _C._len_torch_dispatch_stack
_is_profiling = _C._autograd._profiler_enabled
_ORDINARY = "CPU CUDA ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA"
_ORDINARY_KEYS = functools.reduce(
    _C.DispatchKeySet.__or__,
    (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in _ORDINARY.split()),
)

# A build without CUDA lacks the first three, and never gets to call them.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", int)
current_raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", bool)
empty_on_current_device: Callable[..., torch.Tensor] = _guards._empty_strided_cuda


def guard_of(tensor: torch.Tensor, *, any_rows: bool = False) -> Callable[[Any], bool]:
    """The test that `torch.compile` puts on an input, as one C++ call.

    It compares the type, dtype, device, shape, strides and `requires_grad`. It also compares the
    dispatch keys in force, which differ under autocast, `torch.func` and tracing, and for the
    negative bit. With `any_rows`, it compares no stride, and of the sizes only the last.
    """
    sizes = strides = None
    if any_rows:
        sizes, strides = [[*[None] * (tensor.dim() - 1), tensor.shape[-1]]], [[None] * tensor.dim()]
    guards = _guards.TensorGuards(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check


def is_observed() -> bool:
    """Whether a watcher is active that a guard may miss: forward mode, a mode or the profiler."""
    return (
        forward_ad._current_level >= 0
        or (_dispatch_modes() > 0 and not _modes_ignore_us())
        or is_function_mode_enabled()
        or _is_profiling()
    )


def is_dispatch_observed() -> bool:
    """Whether a dispatch mode is active that has to see our operators."""
    return not _modes_ignore_us()


def _modes_ignore_us() -> bool:
    modes = map(_C._get_dispatch_stack_at, range(_dispatch_modes()))
    return all(getattr(mode, "ignores_bwkernels", False) for mode in modes)


def is_intercepted() -> bool:
    """Whether `torch.func` or the tracer has to see every operator. Guards notice these."""
    return _C._are_functorch_transforms_active() or _C._is_tracing()


def is_transformed() -> bool:
    """Whether forward mode is active, or a transform of `torch.func` that can run a Function."""
    if not _C._are_functorch_transforms_active():
        return forward_ad._current_level >= 0
    kinds = [level.key() for level in _C._functorch.get_interpreter_stack()]
    return _C._functorch.TransformType.Functionalize not in kinds


def modes_only_set_a_device() -> bool:
    """Whether the function modes in force all come from `with torch.device(...)` or its like."""
    levels = range(_C._len_torch_function_stack())
    return all(type(_C._get_function_stack_at(level)) is DeviceContext for level in levels)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the dispatcher has nothing to unwrap or resolve in it, which its type cannot tell."""
    return (_C._dispatch_keys(tensor) | _ORDINARY_KEYS).raw_repr() == _ORDINARY_KEYS.raw_repr()


def put_before_dispatcher(operator: Any, function: Callable[..., Any]) -> None:
    """Send Python's calls of an overload to `function`, with the usual way as its first argument.

    This changes the overload's hash, so it must come before anything is registered for it.
    """
    operator._op = functools.partial(function, operator._op)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module would run a hook: one of its own, or one for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def children_of(module: torch.nn.Module) -> tuple[torch.nn.Module | None, ...]:
    """`module.children()`, but quicker, and with any that occurs twice."""
    return tuple(module._modules.values())


class GuardedModule(torch.nn.Module):
    """A module that has a say in how its tensors are moved, cast and loaded."""

    def conversion(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
        """What to apply to each tensor in place of `function`, which `.to()` or its like gives."""
        raise NotImplementedError

    def refusal(self, state: Mapping[str, Any], prefix: str) -> str | None:
        """Why nothing is to be loaded from this `state_dict`, or None if all is well."""
        raise NotImplementedError

    def own_buffers(self) -> Mapping[str, Any]:
        """The buffers by name, without the slow path of reading each as an attribute."""
        return self._buffers

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        return super()._apply(self.conversion(fn), recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        if (reason := self.refusal(state, prefix)) is not None:
            others[-1].append(reason)  # The list of errors.
        else:
            super()._load_from_state_dict(state, prefix, *others)


def child_of(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """The child of this name, if there is one. Unlike `getattr`, it computes no property."""
    return module._modules.get(name)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """What `function.apply` calls once it has prepared for `torch.func`, for use outside that."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, less its import of the compiler, which is slow."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def named_arguments(operator: Any, values: Sequence[Any]) -> dict[str, Any]:
    """An operator's arguments by name. The dispatcher leaves out trailing defaults."""
    arguments = operator._schema.arguments
    defaults = [argument.default_value for argument in arguments[len(values) :]]
    return dict(zip((argument.name for argument in arguments), (*values, *defaults), strict=True))


def register_sharding_rule(operator: Any, rule: Callable[..., Iterable[tuple[Any, Any]]]) -> None:
    """Tell `DTensor` how to split an operator with one result.

    `rule` takes `named_arguments`, and yields pairs of the result's placement and a dict of those
    of the tensor arguments. The public `register_sharding` will not do: it caches a decision
    without regard to strings and absent tensors, so one made without an activation would be reused
    with one.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def spec_of(value: Any) -> Any:
        if isinstance(value, TupleStrategy):
            return [spec_of(each) for each in value.children]
        return value.strategies[0].output_spec if isinstance(value, OpStrategy) else value

    def strategy(call: Any) -> Any:
        arguments = named_arguments(operator, [spec_of(value) for value in call.args_schema])
        ways = [
            [result, *pytree.tree_leaves([inputs[name] for name in arguments if name in inputs])]
            for result, inputs in rule(arguments)
        ]
        return expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, ways)

    propagator = DTensor._op_dispatcher.sharding_propagator
    has_list = isinstance(operator._schema.arguments[0].type, torch.ListType)
    info = RuntimeSchemaInfo(static_argnum=int(has_list), needs_pytree=has_list)
    propagator.register_op_strategy(operator, strategy, info)


def register_dtensor_handler(operator: Any, handler: Callable[..., Any]) -> None:
    """Make `handler` run in place of an operator that is called with `DTensor`s."""
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[operator] = lambda _, args, kwargs: handler(*args)


PARTITIONER = "torch._functorch.partitioners"  # Splits a graph into its forward and its backward.


def mark_compute_intensive(*operators: Any) -> None:
    """Add operators to those that the partitioner is reluctant to compute again, as `mm` is."""
    partitioner: Any = sys.modules[PARTITIONER]
    default_lists = partitioner.get_default_op_list  # It makes new lists for each graph.

    def lists_with_ours() -> Any:
        lists = default_lists()
        lists.compute_intensive_ops.update(operators)
        return lists

    partitioner.get_default_op_list = lists_with_ours


INDUCTOR_PASSES = "torch._inductor.fx_passes.post_grad"  # They see the graphs after autograd.


def add_inductor_rewrite(operator: Any, rewrite: Callable[[Any], None]) -> None:
    """Have the compiler hand each node of an operator to `rewrite`, which may change the graph."""
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    patterns = sys.modules[INDUCTOR_PASSES].pass_patterns[-1]
    register = register_graph_pattern(CallFunctionVarArgs(operator), pass_dict=patterns)
    register(lambda match, *_, **__: rewrite(match.output_node()))


def may_trade_places(first: Any, second: Any) -> bool:
    """Whether two nodes of such a graph run on one stream, with no write between them."""
    from torch._inductor.pattern_matcher import get_mutation_region_id

    regions = {get_mutation_region_id(node.graph, node) for node in (first, second)}
    return len(regions) == 1 and first.meta.get("custom") == second.meta.get("custom")


def keep_gpu_waiting(cycles: int) -> None:
    """Queue a kernel of one thread that does nothing for this many clock cycles."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """PyTorch's definition of an ATen operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[operator]


class UncompiledMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode that never runs under `torch.compile`, and so need not import it, which is slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
