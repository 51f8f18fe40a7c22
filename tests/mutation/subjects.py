"""The kernels that get mutated, each with a small problem that takes every ring round again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import torch

import bwkernels
from bwkernels.emulator import KernelFault
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.support import BLACKWELL, HOPPER, exact_product, operands

SEEDS = range(3)


def plain_inputs(m, n, k):
    """`a`, `b` and their exact product. Other types of operand need a function like this."""
    a, b = operands(m, n, k)
    return a, b, exact_product(a, b).to(a.dtype)


@dataclass(frozen=True, eq=False)
class Subject:
    arch: str
    shape: tuple[int, int, int]
    sm_count: int
    config: bwkernels.GemmConfig
    free_sms: int | None = None  # Fewer than `sm_count` where another process holds the rest.
    inputs: Callable = plain_inputs

    @cached_property
    def problem(self):
        return self.inputs(*self.shape)

    @cached_property
    def ptx(self):
        """Which must be right to begin with, or every mutant would count as caught."""
        for seed in SEEDS:
            with self._emulate(seed) as run:
                assert self._is_right(), f"{self} is wrong before any mutation"
        return run.launches[-1].ptx

    def finding(self, ptx, seeds=SEEDS):
        """How the kernel first goes wrong with this PTX in place of its own, if it does."""
        for seed in seeds:
            try:
                with self._emulate(seed, rewrite=lambda _: ptx):
                    if not self._is_right():
                        return "wrong result"
            except KernelFault as fault:
                return f"{fault.kind}: {fault.detail}"
        return None

    def _emulate(self, seed, rewrite=None):
        sms = self.free_sms or self.sm_count
        return bwkernels.emulate(self.arch, sm_count=sms, seed=seed, strict=True, rewrite=rewrite)

    def _is_right(self):
        """On a GPU the next launch gets the same counters, so they are part of the result."""
        a, b, expected = self.problem
        out, device = expected + 64, flagship(self.arch, self.sm_count)
        address, counters = targets.Emulated(device).counters()
        with (
            mock.patch.object(targets, "flagship", lambda *_: device),
            mock.patch.object(targets.Emulated, "counters", lambda _: (address, counters)),
        ):
            bwkernels.gemm(a, b, out=out, config=self.config)
        return torch.equal(out, expected) and not counters.any()


def subject(
    arch, shape, sm_count, tile, cluster=(1, 1), free_sms=None, inputs=plain_inputs, **fields
):
    fields = {"stages": 2, "swap_ab": False, "split_k": 1, "scheduler": "static"} | fields
    if arch == BLACKWELL:
        fields.setdefault("use_2cta", False)
    config = bwkernels.GemmConfig(tile=tile, cluster=cluster, **fields)
    return Subject(arch, shape, sm_count, config, free_sms, inputs)


_PAIR, _DYNAMIC, _STREAM_K = {"use_2cta": True}, {"scheduler": "dynamic"}, {"stream_k": True}

# A mutant is tried in this order. An N that is no multiple of 8 takes the lanes' store path.
SUBJECTS = {
    "pair": subject(BLACKWELL, (128, 80, 48), 2, (128, 16, 16), (2, 1), **_PAIR, **_DYNAMIC),
    "single": subject(BLACKWELL, (64, 61, 48), 1, (64, 16, 16), **_DYNAMIC),
    "split": subject(BLACKWELL, (64, 48, 64), 2, (64, 16, 16), split_k=2),
    "multicast": subject(BLACKWELL, (256, 64, 48), 8, (128, 32, 16), (4, 2), **_PAIR),
    "hopper pair": subject(HOPPER, (128, 80, 48), 2, (64, 16, 16), (2, 1), **_DYNAMIC),
    "ping-pong": subject(HOPPER, (64, 125, 48), 2, (64, 16, 16), pingpong=True, **_DYNAMIC),
    "hopper split": subject(HOPPER, (64, 48, 64), 2, (64, 16, 16), split_k=2),
    "hopper multicast": subject(HOPPER, (128, 64, 32), 4, (64, 16, 16), (2, 2)),
    "stream-K": subject(HOPPER, (64, 32, 160), 5, (64, 16, 16), **_STREAM_K),
    "stream-K in turn": subject(HOPPER, (64, 32, 160), 5, (64, 16, 16), free_sms=1, **_STREAM_K),
}
