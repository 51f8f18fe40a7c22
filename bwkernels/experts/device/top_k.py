"""Choose each token's experts by their logits, and give each choice its share of a softmax.

A warp serves one token, and holds all its logits in registers. Lane j ends up with choice j.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels.dsl import jit, kernel, ptx, select
from bwkernels.experts.device import common
from bwkernels.experts.spec import MAX_ROUTED, TopKSpec
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.epilogue.inputs import to_float
from bwkernels.gemm.device.epilogue.softmax import across_lanes, add, exp, instruction

_EXPERT_BITS = MAX_ROUTED - 1
_ABOVE_ALL, _BELOW_ALL = 2**31 - 1, -(2**31)
_NAN = 0x7FC00000  # As a key, it lies above infinity.


@dataclass(frozen=True)
class Job:
    logits: Int64  # All three are dense, with a row for each token.
    weights: Int64
    index: Int64
    tokens: Int32
    experts: Int32
    top_k: Int32


def load_logit(spec: TopKSpec, job: Job, token: Int32, expert: Int32) -> Float32:
    address = job.logits + (Int64(token) * job.experts + expert) * spec.dtype.itemsize
    return to_float(spec.dtype, common.load_element(spec.dtype, address, expert < job.experts))


def _key(logit: Float32, expert: Int32) -> Int32:
    """An integer that orders the experts by their logits, and equal ones by their numbers.

    A logit of 16 bits leaves the low bits of a float32 free for the number. So no two keys are
    equal, and one maximum finds both the logit and its expert.
    """
    (bits,) = ptx("mov.b32 $0, $1;", logit, returns=[Int32], pure=True)
    size = bits & _ABOVE_ALL
    ordered = select(size > 0x7F800000, _NAN, select(bits < 0, -size, size))
    return ordered + (_EXPERT_BITS - expert)


def _largest_below(keys: list[Int32], bound: Int32) -> Int32:
    own = reduce(cutlass.max, [select(key < bound, key, _BELOW_ALL) for key in keys])
    return ptx("redux.sync.max.s32 $0, $1, -1;", own, returns=[Int32])[0]


class Shares(NamedTuple):
    """A token's softmax."""

    top: Float32
    total: Float32

    @classmethod
    def of(cls, spec: TopKSpec, job: Job, logits: list[Float32], own: Float32) -> "Shares":
        """`own` is the logit of this lane's choice. Lane 0 has the largest."""
        lane, top = Int32(cute.arch.lane_idx()), Float32(cute.arch.shuffle_sync(own, 0))
        terms = [(own, lane < job.top_k)]
        if spec.over_all:
            terms = [(logit, 32 * i + lane < job.experts) for i, logit in enumerate(logits)]
        total = reduce(add, [select(counts, exp(x - top), 0.0, Float32) for x, counts in terms])
        return cls(top, across_lanes(add, total, 32))

    def at(self, logit: Float32) -> Float32:
        return instruction("div.rn", exp(logit - self.top), self.total)


@kernel
def bwkernels_experts_top_k(spec: Constexpr[TopKSpec], job: Job) -> None:
    lane, (first, warps) = Int32(cute.arch.lane_idx()), common.warp_in_grid()
    experts = [32 * i + lane for i in range(spec.per_lane)]
    common.follow_previous_kernel()
    for token in cutlass.range(first, job.tokens, warps, unroll=1):
        logits = [load_logit(spec, job, token, expert) for expert in experts]
        pairs = zip(logits, experts, strict=True)
        keys = [select(e < job.experts, _key(logit, e), _BELOW_ALL) for logit, e in pairs]
        last, choice = Int32(_ABOVE_ALL), Int32(0)
        for slot in cutlass.range(job.top_k, unroll=1):
            last = _largest_below(keys, last)
            choice = select(lane == slot, ~last & _EXPERT_BITS, choice)
        own = load_logit(spec, job, token, choice)
        weight = Shares.of(spec, job, logits, own).at(own)
        place, is_chosen = Int64(token) * job.top_k + lane, lane < job.top_k
        address = job.weights + place * spec.weight_dtype.itemsize
        memory.store_one(spec.weight_dtype, address, weight, is_chosen)
        ptx("st.global.b64 [$0], $1;", job.index + place * 8, Int64(choice), when=is_chosen)


@jit
def launch(
    spec: Constexpr[TopKSpec],
    stream: CUstream,
    may_overlap: Int32,
    logits: Int64,
    weights: Int64,
    index: Int64,
    tokens: Int32,
    experts: Int32,
    top_k: Int32,
    max_sms: Int32,
) -> None:
    bwkernels_experts_top_k(spec, Job(logits, weights, index, tokens, experts, top_k)).launch(
        **common.spread(tokens, max_sms, may_overlap), stream=stream
    )


def compile_arguments(spec: TopKSpec) -> tuple[Any, ...]:
    kinds = Int32, *[Int64] * 3, *[Int32] * 4
    return launch, spec, make_fake_stream(), *(kind(0) for kind in kinds)
