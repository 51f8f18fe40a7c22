"""The small kernels that get mutated. Both architectures compile them from the same source."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import torch

import bwkernels
from bwkernels.experts import kernels
from bwkernels.gemm.describe import copies
from bwkernels.gemm.launch import memo
from bwkernels.pytorch import quantized
from bwkernels.pytorch.rotary import eager
from bwkernels.pytorch.rotary.plan import Angles, Form
from bwkernels.runtime.targets import target_for
from tests.mutation.subjects import Mutable
from tests.support import HOPPER, integers


@dataclass(frozen=True, eq=False)
class SmallKernel(Mutable):
    """Other tests check its results, so here they only have to stay what they are."""

    source: str  # The file that tells its PTX from that of the other launches.
    compute: Callable  # Gives a sequence of tensors.

    arch, sm_count, operand_types = HOPPER, 4, ""

    @cached_property
    def _unchanged(self):
        with self._emulate(0) as run:
            results = self._results()
        return results, next(x.ptx for x in run.launches if f'/{self.source}"' in x.ptx)

    @property
    def ptx(self):
        return self._unchanged[1]

    def _emulate(self, seed, ptx=None):
        rewrite = ptx and (lambda own: ptx if own == self.ptx else own)
        return bwkernels.emulate(
            self.arch, sm_count=self.sm_count, seed=seed, strict=True, rewrite=rewrite
        )

    def _results(self):
        memo.forget()  # A prepared call would keep the counters of an earlier run.
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.compute()

    def _computes_rightly(self):
        return all(map(torch.equal, self._results(), self._unchanged[0]))


def _routing():
    index, weights, target = torch.randint(5, (300, 2)), torch.rand(300, 2), _target()
    return kernels.Sort(target, index, weights, 5, None)(index, weights)


def _expert_sums():
    """One CTA takes several strips in turn."""
    return [kernels.expert_sums(_target(), integers(600, 264), _routing(), 1, of_tokens=False)]


def _target():
    return target_for(torch.device("cpu"))


def _loss(**options):
    x, weight = (integers(4, 16) / 4).requires_grad_(), integers(600, 16)
    loss = bwkernels.linear_cross_entropy(x, weight, torch.tensor([1, 200, 390, 599]), **options)
    return loss, *torch.autograd.grad(loss, x)


def _quantized():
    """The CTAs share the search for the peak."""
    return bwkernels.quantize(torch.randn(200, 1024, dtype=torch.bfloat16), "fp8").stored[:2]


def _widened():
    return [quantized.widened(bwkernels.quantize(integers(16, 128), "int4"), torch.bfloat16)]


def _copied(operand):
    copy = copies.place_along_k(copies.Matrix.of(operand), operand.shape[-1], "a test", dense=False)
    with mock.patch.object(copies, "_OWN_KERNEL_FROM", 0):
        return [copy(operand, _target())]


def _turned():
    q, k, cos, sin = integers(1, 2, 3, 32), integers(1, 1, 3, 32), *integers(2, 1, 3, 32)
    return eager.turned(Form(Angles.ALL, False), q, k, cos, sin)


SMALL_KERNELS = {
    "sort": SmallKernel("experts/device/sort.py", _routing),
    "expert sums": SmallKernel("experts/device/expert_sums.py", _expert_sums),
    "loss": SmallKernel("loss/device/rows.py", _loss),
    "smoothed loss": SmallKernel("loss/device/rows.py", lambda: _loss(label_smoothing=0.25)),
    "quantize": SmallKernel("quantizer/device/agreement.py", _quantized),
    "dequantize": SmallKernel("gemm/dequantize/kernel.py", _widened),
    "pad": SmallKernel("gemm/pad/kernel.py", lambda: _copied(integers(70, 41))),
    "transpose": SmallKernel("gemm/pad/transpose.py", lambda: _copied(integers(40, 70).t())),
    "rotary": SmallKernel("rotary/kernel.py", _turned),
}
