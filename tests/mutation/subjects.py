"""The kernels that get mutated, each with a small problem that takes every ring round again."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import torch

import bwkernels
from bwkernels.emulator import KernelFault
from bwkernels.gemm import api
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands

SEEDS = range(3)
B300, RUBIN = "sm_103a", "sm_107a"


def bf16(m, n, k):
    """`a`, `b` and their exact product. Other types of operand need a function like this."""
    a, b = operands(m, n, k)
    return a, b, exact_product(a, b).to(a.dtype)


def fp8(m, n, k):
    a, b = operands(m, n, k, dtype=torch.float8_e4m3fn)
    return a, b, exact_product(a, b).bfloat16()


def int8_weights(m, n, k):
    a, weight = integers(m, k), integers(n, k)
    weight[:, 0] = 127  # Makes every scale 1.
    return a, bwkernels.quantize(weight, "int8_row").t(), exact_product(a, weight.t()).bfloat16()


def int4_weights(m, n, k):
    """Each group of 32 has another scale."""
    a, codes = integers(m, k), torch.randint(16, (n, k))
    scales = (1.0 + torch.arange(k // 32)).expand(n, -1).bfloat16()
    weight = bwkernels.QuantizedTensor.from_int4(codes, scales, block_size=32)
    values = (codes - 8) * scales.repeat_interleave(32, 1)
    return a, weight.t(), exact_product(a, values.t()).bfloat16()


def fp8_blocks(m, n, k):
    """Each step of K has other scales. The bias is there to be fetched early."""
    a, weight = integers(m, k, dtype=torch.float8_e4m3fn), integers(n, k, dtype=torch.float8_e4m3fn)
    scales = 1.0 + torch.arange(k // 128)
    qa = bwkernels.QuantizedTensor(a, scales.expand(m, -1), "fp8_group")
    qw = bwkernels.QuantizedTensor(weight, scales.expand(-(-n // 128), -1), "fp8_block")
    product = exact_product(a.double() * scales.repeat_interleave(128) ** 2, weight.t())
    return qa, qw.t(), product.bfloat16(), {"bias": torch.zeros(n)}


def mxfp8(m, n, k, format="mxfp8"):
    a, weight = integers(m, k), integers(n, k)
    qa, qw = (bwkernels.quantize(x, format) for x in (a, weight))
    return qa, qw.t(), exact_product(a, weight.t()).bfloat16()


def mxfp4(m, n, k):
    return mxfp8(m, n, k, "mxfp4")


def gathered(m, n, k):
    """Two groups of rows and a tail. Further arguments of the call come last."""
    a, b = operands(m, n, k, batch=(2,))
    a, index, first, last = a[0], torch.randperm(m), 21, m - 9
    expected = torch.zeros(m, n, dtype=a.dtype)
    for rows, weight in zip((slice(first), slice(first, last)), b, strict=True):
        expected[rows] = exact_product(a[index[rows]], weight)
    return a, b, expected, {"offs": torch.tensor([first, last]), "a_index": index.int()}


def with_aligned_c(m, n, k):
    """TMA can load `c`, but the result starts at an odd address, and so the lanes store it."""
    (a, b, product), c = bf16(m, n, k), integers(m, n)
    return a, b, product + c, {"c": c, "beta": 1}


def grouped_fp8_blocks(m, n, k):
    """One group, so short that the second CTA of a pair rests."""
    a, b, expected, _ = fp8_blocks(m, n, k)
    weight = b.t()
    stacked = bwkernels.QuantizedTensor(weight.data[None], weight.scales[None], "fp8_block")
    return a, stacked.mT, expected, {"offs": torch.tensor([m])}


def masked(m, n, k):
    a, b = operands(m, n, k, "nn")
    parts = [exact_product(a[:, part], b[part]) for part in (slice(21), slice(21, k - 3))]
    return a, b, torch.stack(parts).to(a.dtype), {"offs": torch.tensor([21, k - 3])}


def gathered_along_k(m, n, k):
    """A long group, one of a single block and an empty one, as in the gradient of experts."""
    (a, b), index, ends = operands(m, n, k, "tn"), torch.randperm(k), [k - 12, k - 3, k - 3]
    parts = [exact_product(a[:, index[i:j]], b[i:j]) for i, j in itertools.pairwise([0, *ends])]
    arguments = {"offs": torch.tensor(ends), "a_index": index.int()}
    return a, b, torch.stack(parts).to(a.dtype), arguments


class Mutable:
    """A kernel that can run with other PTX. A subclass has `_emulate` and `_computes_rightly`."""

    def finding(self, ptx, seeds=SEEDS):
        """How the kernel first goes wrong with this PTX in place of its own, if it does."""
        for seed in seeds:
            try:
                with self._emulate(seed, ptx):
                    if not self._is_right():
                        return "wrong result"
            except KernelFault as fault:
                return f"{fault.kind}: {fault.detail}"
        return None

    def _is_right(self):
        """On a GPU the next launch gets the same counters, so they are part of the result."""
        device = flagship(self.arch, self.sm_count)
        address, counters = targets.Emulated(device).counters()
        with (
            mock.patch.object(targets, "flagship", lambda *_: device),
            mock.patch.object(targets.Emulated, "counters", lambda _: (address, counters)),
        ):
            return self._computes_rightly() and not counters.any()


@dataclass(frozen=True, eq=False)
class Subject(Mutable):
    arch: str
    shape: tuple[int, int, int]
    sm_count: int
    config: bwkernels.GemmConfig
    free_sms: int | None = None  # Fewer than `sm_count` where another process holds the rest.
    inputs: Callable = bf16
    adds_c: bool = False  # Whether the product is added to what `out` holds.

    @cached_property
    def problem(self):
        return self.inputs(*self.shape)

    @property
    def operand_types(self):
        like = dict.fromkeys((gathered, gathered_along_k, masked, with_aligned_c), bf16)
        like[grouped_fp8_blocks] = fp8_blocks
        return like.get(self.inputs, self.inputs).__name__

    @cached_property
    def ptx(self):
        """Which must be right to begin with, or every mutant would count as caught."""
        for seed in SEEDS:
            with self._emulate(seed) as run:
                assert self._is_right(), f"{self} is wrong before any mutation"
        return run.launches[-1].ptx

    def _emulate(self, seed, ptx=None):
        sms, rewrite = self.free_sms or self.sm_count, ptx and (lambda _: ptx)
        return bwkernels.emulate(self.arch, sm_count=sms, seed=seed, strict=True, rewrite=rewrite)

    def _computes_rightly(self):
        a, b, expected, *more = self.problem
        out, addend = expected + 64, dict(*more)
        if self.inputs is with_aligned_c:
            out = torch.cat([out[:, :1], out], 1)[:, 1:]
        if self.adds_c:
            addend, expected = {"c": out, "beta": 1}, expected + out
        api.gemm(a, b, out=out, config=self.config, **addend)
        return torch.equal(out, expected)


def subject(arch, shape, sm_count, tile, cluster=(1, 1), free_sms=None, inputs=bf16, **fields):
    adds_c = fields.pop("adds_c", False)
    fields = {"stages": 2, "swap_ab": False, "split_k": 1, "scheduler": "static"} | fields
    if arch != HOPPER:
        fields.setdefault("use_2cta", False)
    config = bwkernels.GemmConfig(tile=tile, cluster=cluster, **fields)
    return Subject(arch, shape, sm_count, config, free_sms, inputs, adds_c)


_PAIR, _DYNAMIC, _STREAM_K = {"use_2cta": True}, {"scheduler": "dynamic"}, {"stream_k": True}
_MIXED = {"mixed_clusters": True, **_PAIR, **_DYNAMIC}
_WEIGHTS = {"inputs": int8_weights, "swap_ab": True}
_DECODED = {"inputs": int4_weights, "swap_ab": True}

# A mutant is tried in this order. An N that is no multiple of 8 takes the lanes' store path.
SUBJECTS = {
    "pair": subject(BLACKWELL, (128, 80, 48), 2, (128, 16, 16), (2, 1), **_PAIR, **_DYNAMIC),
    "single": subject(BLACKWELL, (64, 61, 48), 1, (64, 16, 16), **_DYNAMIC),
    "split": subject(BLACKWELL, (64, 48, 64), 2, (64, 16, 16), split_k=2),
    "multicast": subject(BLACKWELL, (256, 64, 48), 8, (128, 32, 16), (4, 2), **_PAIR),
    "scaled": subject(BLACKWELL, (512, 128, 384), 8, (256, 64, 128), (4, 2), inputs=mxfp8, **_PAIR),
    "converted": subject(BLACKWELL, (32, 256, 160), 8, (128, 16, 32), (4, 2), **_WEIGHTS, **_PAIR),
    "decoded": subject(BLACKWELL, (32, 256, 384), 8, (128, 16, 64), (4, 2), **_DECODED, **_PAIR),
    "stepping": subject(
        BLACKWELL, (256, 64, 2304), 8, (128, 32, 128), (4, 2), inputs=fp8_blocks, **_PAIR
    ),
    "mixed": subject(BLACKWELL, (256, 256, 48), 6, (128, 16, 16), (2, 2), **_MIXED),
    "halved": subject(BLACKWELL, (512, 432, 48), 2, (512, 144, 16), (2, 1), **_PAIR),
    "overlapping": subject(BLACKWELL, (128, 768, 128), 1, (128, 256, 128), inputs=mxfp8),
    "triples": subject(B300, (512, 768, 768), 8, (256, 128, 256), (4, 2), inputs=mxfp4, **_PAIR),
    "streamed": subject(BLACKWELL, (128, 336, 16), 1, (128, 176, 16), trim=64, adds_c=True),
    "streamed, unaligned": subject(
        BLACKWELL, (128, 336, 16), 1, (128, 176, 16), inputs=with_aligned_c
    ),
    "gathered": subject(
        BLACKWELL, (48, 32, 48), 2, (128, 16, 16), (2, 1), inputs=gathered, **_PAIR, **_DYNAMIC
    ),
    "gathered along K": subject(
        BLACKWELL, (64, 32, 96), 1, (64, 16, 16), inputs=gathered_along_k, **_DYNAMIC
    ),
    "masked": subject(BLACKWELL, (128, 32, 64), 4, (128, 16, 16), (2, 2), inputs=masked, **_PAIR),
    "rubin": subject(
        RUBIN, (32, 192, 128), 4, (64, 16, 32), (1, 2), split_k=2, **_WEIGHTS, **_DYNAMIC
    ),
    "hopper pair": subject(HOPPER, (128, 80, 48), 2, (64, 16, 16), (2, 1), **_DYNAMIC),
    "ping-pong": subject(HOPPER, (64, 125, 48), 2, (64, 16, 16), pingpong=True, **_DYNAMIC),
    "hopper split": subject(HOPPER, (64, 48, 64), 2, (64, 16, 16), split_k=2),
    "hopper multicast": subject(HOPPER, (128, 64, 32), 4, (64, 16, 16), (2, 2)),
    "trimmed": subject(HOPPER, (60, 120, 96), 2, (64, 48, 16), (2, 1), trim=8),
    "hopper streamed": subject(
        HOPPER, (64, 448, 16), 1, (64, 240, 16), pingpong=True, trim=128, adds_c=True
    ),
    "hopper streamed, unaligned": subject(
        HOPPER, (64, 448, 16), 1, (64, 240, 16), pingpong=True, inputs=with_aligned_c
    ),
    "hopper gathered": subject(
        HOPPER, (112, 32, 48), 2, (64, 16, 16), (2, 1), inputs=gathered, pingpong=True, **_DYNAMIC
    ),
    "hopper gathered along K": subject(
        HOPPER, (64, 32, 96), 1, (64, 16, 16), inputs=gathered_along_k, **_DYNAMIC
    ),
    "hopper masked": subject(HOPPER, (128, 16, 64), 2, (64, 16, 16), (2, 1), inputs=masked),
    "borrowing": subject(HOPPER, (256, 768, 256), 2, (256, 192, 64), (1, 2), stages=4),
    "borrowing, unaligned": subject(HOPPER, (256, 197, 256), 1, (256, 192, 64), stages=4),
    "stream-K": subject(HOPPER, (64, 32, 160), 5, (64, 16, 16), **_STREAM_K),
    "stream-K in turn": subject(HOPPER, (64, 32, 160), 5, (64, 16, 16), free_sms=1, **_STREAM_K),
    "promoting": subject(HOPPER, (64, 32, 768), 1, (64, 16, 256), inputs=fp8),
    "scaling": subject(HOPPER, (128, 32, 768), 4, (64, 16, 256), (2, 2), inputs=fp8_blocks),
    "resting": subject(HOPPER, (40, 16, 768), 2, (64, 16, 128), (2, 1), inputs=grouped_fp8_blocks),
    "widening": subject(HOPPER, (32, 64, 192), 1, (64, 16, 64), **_WEIGHTS),
    "widening multicast": subject(HOPPER, (32, 128, 192), 4, (64, 16, 64), (2, 2), **_WEIGHTS),
    "decoding": subject(HOPPER, (32, 64, 384), 1, (64, 16, 128), **_DECODED),
}
