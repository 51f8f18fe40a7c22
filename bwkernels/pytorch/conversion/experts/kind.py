"""The kind that converts modules of experts."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from bwkernels.gemm.spec.program import GATED, NAMED
from bwkernels.pytorch.conversion import classes, obstacles, quantized_weight
from bwkernels.pytorch.conversion.experts import forms, probe
from bwkernels.pytorch.conversion.experts.module import SETUP, Experts, Setup, restore
from bwkernels.pytorch.conversion.kind import Limits, Outcome, Site
from bwkernels.pytorch.conversion.layer import autocast_dtype
from bwkernels.pytorch.epilogue.gated import Gated
from bwkernels.pytorch.epilogue.product import resolve, trace_of

_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk")
_USUAL_TOP_KS = (1, 2, 4, 6, 8)
_FLOAT32 = (
    "it is float32, which PyTorch goes on running: its calls move to our kernels under autocast, "
    "or once its weights are 16-bit"
)


class ExpertsKind:
    """Recognises a module by its matrices, and replaces its forward if a probe finds its form."""

    def recognises(self, module: nn.Module) -> bool:
        return bool(probe.matrices_of(module))

    def weights(self, module: nn.Module) -> dict[Hashable, int]:
        matrices = [probe.stored(module, name) for name in probe.matrices_of(module)]
        return {id(matrix): math.prod(matrix.shape) for matrix in matrices}

    def matrices(self, module: nn.Module) -> dict[str, bool]:
        setup = vars(module).get(SETUP)
        return {} if setup is None else dict.fromkeys(setup.form.matrices, setup.form.is_transposed)

    def convert(self, module: nn.Module, site: Site, limits: Limits) -> Outcome:
        restore(module)
        setup = (
            obstacles.in_tensors(obstacles.tensors_of(module))
            or obstacles.in_device(module, site)
            or _in_hooks(module)
            or self.setup_for(module, _top_ks(module, site))
        )
        if isinstance(setup, Setup):
            setup = _with_activation(module, setup)
        if isinstance(setup, str):
            self.restore(module)
            return Outcome(False, setup)
        weight = probe.stored(module, setup.form.matrices[0])
        is_float32 = isinstance(weight, torch.Tensor) and weight.dtype == torch.float32
        classes.overlay(module, Experts)
        vars(module)[SETUP] = setup._replace(limits=limits, was_float32=is_float32)
        device = obstacles.device_of(module) or torch.device("meta")
        if is_float32 and autocast_dtype(device) is None:
            return Outcome(False, _FLOAT32)
        return Outcome(True, _spelled(setup))

    def setup_for(self, module: nn.Module, top_ks: tuple[int, ...]) -> Setup | str:
        """How the module is to run, or else why it cannot."""
        if obstacles.in_forward(module):
            return f"its forward was replaced on the instance: {probe.REMEDY}"
        form = probe.form_of(module, top_ks[-1])
        if isinstance(form, str):
            return form
        count = forms.INPUTS[type(form)]
        top_ks = (1,) if isinstance(form, forms.Stacked) else top_ks
        return Setup(form, top_ks=top_ks, arguments=probe.arguments_of(module)[:count])

    def restore(self, module: nn.Module) -> None:
        restore(module)
        quantized_weight.release(module)


def _in_hooks(module: nn.Module) -> str | None:
    for name, child in module.named_children():
        if obstacles.is_hooked(child) and name not in quantized_weight.held_by(module):
            return f"{name} has a hook, which would not be called: remove that"
    return None


def _top_ks(module: nn.Module, site: Site) -> tuple[int, ...]:
    """How many experts a token may have. The module does not know, but its neighbours may."""
    parents = [parent for parent, _ in site.parents]
    near: list[Any] = [module, *parents, *(x for parent in parents for x in parent.children())]
    for owner in (*near, getattr(module, "config", None)):
        for name in _TOP_K:
            if type(count := getattr(owner, name, None)) is int and count > 0:
                # Expert parallelism may send each of a token's experts a row of its own.
                is_spread = any(map(obstacles.is_dtensor, module.parameters()))
                return (1, count) if is_spread else (count,)
    return _USUAL_TOP_KS


def _with_activation(module: nn.Module, setup: Setup) -> Setup | str:
    """Check that the activation can run in an epilogue, and give it its name if it has one."""
    try:
        function, extras, is_interleaved = resolve(setup.form.activation(module), (), None)
    except (AttributeError, TypeError, ValueError) as error:
        return f"its activation cannot run in an epilogue ({error}): {probe.REMEDY}"
    if extras:
        return f"its activation has tensors of its own: {probe.REMEDY}"
    for name in (*GATED, *NAMED):
        if function is not None and trace_of(name) == trace_of(function):
            named = Gated(name, True) if is_interleaved and name in GATED else name
            return setup._replace(named=(named, getattr(module, forms.ATTRIBUTE, None)))
    return setup


def _spelled(setup: Setup) -> str:
    if isinstance(setup.form, forms.Sorted):
        return "bwkernels.grouped_mm"
    named = None if setup.named is None else setup.named[0]
    return f"bwkernels.moe({getattr(named, 'function', named) or 'its own activation'})"
