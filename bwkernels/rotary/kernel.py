"""Turn each head of a query and a key by its token's angles.

Element `i` of a head and element `i + half` are a point in the plane. A thread turns `RUN` such
points. It rounds each product as PyTorch's separate operators do, and so gives their very bits.
"""

from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels import sync
from bwkernels.dsl import ceil_div, divide, jit, kernel, select
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.epilogue.softmax import instruction
from bwkernels.rotary.spec import RUN, RotarySpec, Sizes
from bwkernels.schedulers.divisor import Divisor

_THREADS = 128


@dataclass(frozen=True)
class Heads:
    """A tensor of (batch, heads, tokens, elements). Its strides are in bytes."""

    address: Int64
    batch_stride: Int64
    head_stride: Int64
    token_stride: Int64

    def start(self, batch: Int32, head: Int32, token: Int32) -> Int64:
        offset = batch * self.batch_stride + head * self.head_stride + token * self.token_stride
        return self.address + offset


@dataclass(frozen=True)
class Job:
    q_heads: Int32  # These four are as in `Sizes`.
    half: Int32
    angles_half: Int32
    is_backward: Int32
    q: Heads
    k: Heads
    cos: Heads  # All heads have the same angles.
    sin: Heads
    turned_q: Heads
    turned_k: Heads


def _load(dtype: torch.dtype, start: Int64, column: Int32) -> list[Float32]:
    address = start + column * dtype.itemsize
    offsets = range(0, RUN * dtype.itemsize, memory.VECTOR_BYTES)
    return [x for at in offsets for x in memory.widened(dtype, memory.load_vector(address + at))]


def _store(dtype: torch.dtype, start: Int64, column: Int32, values: list[Float32]) -> None:
    step = memory.VECTOR_BYTES // dtype.itemsize
    for first in range(0, RUN, step):
        address = start + (column + first) * dtype.itemsize
        memory.store_vector(dtype, address, values[first : first + step])


def _products(dtype: torch.dtype, xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    """With its rounding named, a product is not merged into the sum that follows it."""
    products = [instruction("mul.rn", x, y) for x, y in zip(xs, ys, strict=True)]
    return memory.widened(dtype, memory.packed(dtype, products))


def _turn(
    spec: RotarySpec, job: Job, source: Int64, result: Int64, cos: Int64, sin: Int64, column: Int32
) -> None:
    """The gradient takes the transposed matrix, whose two sines have changed places and signs."""
    places, angles = (column, column + job.half), (column, column + job.angles_half)
    is_backward = job.is_backward != 0
    xs = [_load(spec.source, source, place) for place in places]
    cosines = [_load(spec.angles, cos, place) for place in angles]
    sines = [_load(spec.angles, sin, select(is_backward, angles[1 - i], angles[i])) for i in (0, 1)]
    for i, sign in enumerate((-1.0, 1.0)):
        own = _products(spec.products, xs[i], cosines[i])
        other = _products(spec.products, xs[1 - i], sines[i])
        factor = select(is_backward, -sign, sign, Float32)
        sums = [instruction("fma.rn", factor, y, x) for x, y in zip(own, other, strict=True)]
        _store(spec.result, result, places[i], sums)


def _copy(spec: RotarySpec, source: Int64, result: Int64, column: Int32) -> None:
    runs = [_load(spec.source, source, column + offset) for offset in (0, RUN)]
    _store(spec.result, result, column, runs[0])
    _store(spec.result, result, column + RUN, runs[1])


def _head_of(job: Job, q: Heads, k: Heads, batch: Int32, head: Int32, token: Int32) -> Int64:
    """The key's heads are counted after the query's."""
    starts = q.start(batch, head, token), k.start(batch, head - job.q_heads, token)
    return select(head < job.q_heads, *starts, Int64)


@kernel
def bwkernels_rotary(
    spec: Constexpr[RotarySpec], job: Job, tokens: Int32, per_token: Divisor, per_head: Divisor
) -> None:
    block, batch, _ = map(Int32, cute.arch.block_idx())
    token, place = per_token.divmod(block * _THREADS + cute.arch.thread_idx()[0])
    head, run = per_head.divmod(place)
    source = _head_of(job, job.q, job.k, batch, head, token)
    result = _head_of(job, job.turned_q, job.turned_k, batch, head, token)
    cos, sin = job.cos.start(batch, Int32(0), token), job.sin.start(batch, Int32(0), token)
    sync.launch_dependents()  # The next kernel still waits for this one to end before it reads.
    sync.wait_for_previous_kernel()
    if token < tokens:
        if RUN * run < job.half:
            _turn(spec, job, source, result, cos, sin, RUN * run)
        else:
            _copy(spec, source, result, 2 * RUN * run)


@jit
def launch(
    spec: Constexpr[RotarySpec],
    stream: CUstream,
    may_overlap: Int32,
    q: Int64,
    k: Int64,
    cos: Int64,
    sin: Int64,
    turned_q: Int64,
    turned_k: Int64,
    words: Int64,
) -> None:
    """`words` is on the host. It holds three strides for each of the tensors, and then `Sizes`."""
    tensors, sizes = _read((q, k, cos, sin, turned_q, turned_k), words)
    job = Job(sizes.q_heads, sizes.half, sizes.angles_half, sizes.is_backward, *tensors)
    per_head = divide(sizes.width, 2 * RUN)[0]
    per_token = (sizes.q_heads + sizes.k_heads) * per_head
    blocks = ceil_div(sizes.tokens * per_token, _THREADS)
    bwkernels_rotary(spec, job, sizes.tokens, Divisor.of(per_token), Divisor.of(per_head)).launch(
        grid=(blocks, sizes.batch, 1),
        block=(_THREADS, 1, 1),
        stream=stream,
        use_pdl=may_overlap != 0,
    )


def _read(addresses: tuple[Int64, ...], words: Int64) -> tuple[list[Heads], Any]:
    values = (cute.make_tensor(cute.make_ptr(Int64, words + at), 1)[0] for at in count(0, 8))
    tensors = [Heads(address, *islice(values, 3)) for address in addresses]
    return tensors, Sizes(*map(Int32, islice(values, len(Sizes._fields))))


def compile_arguments(spec: RotarySpec) -> tuple[Any, ...]:
    return launch, spec, make_fake_stream(), Int32(0), *(Int64(0) for _ in range(7))
