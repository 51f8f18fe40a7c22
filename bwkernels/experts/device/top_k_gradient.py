"""The gradient of a router's logits, from that of the weights which `top_k` has made of them.

A warp serves one token. It takes the softmax again, since the weights may have been rounded.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels.dsl import Registers, jit, kernel, select
from bwkernels.experts.device import common
from bwkernels.experts.device.top_k import Job, Shares, load_logit
from bwkernels.experts.spec import TopKGradientSpec
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.epilogue.inputs import to_float
from bwkernels.gemm.device.epilogue.softmax import across_lanes, add


def _own_choice(spec: TopKGradientSpec, job: Job, token: Int32) -> tuple[Int32, Float32]:
    """This lane's expert, and its weight's gradient. Beyond the choices, both are 0."""
    lane, size = Int32(cute.arch.lane_idx()), spec.weight_dtype.itemsize
    place, exists = Int64(token) * job.top_k + lane, lane < job.top_k
    choice = common.load_word(job.index + 8 * place, Int32(0), Int32(0), exists)  # The low word.
    bits = common.load_element(spec.weight_dtype, job.weights + size * place, exists)
    return choice, to_float(spec.weight_dtype, bits)


@jit
def _finish_token(spec: Constexpr[TopKGradientSpec], job: Job, out: Int64, token: Int32) -> None:
    """A logit's gradient is its share, times how far its weight's gradient is above the mean."""
    lane = Int32(cute.arch.lane_idx())
    experts = [32 * i + lane for i in range(spec.per_lane)]
    logits = [load_logit(spec, job, token, expert) for expert in experts]
    choice, grad = _own_choice(spec, job, token)
    own = load_logit(spec, job, token, choice)
    shares = Shares.of(spec, job, logits, own)
    weight = shares.at(own)
    mean = across_lanes(add, select(lane < job.top_k, weight * grad, 0.0, Float32), 32)
    others = [shares.at(logit) * -mean if spec.over_all else 0.0 for logit in logits]
    slopes, own_slope = Registers.holding(*others, kind=Float32), weight * (grad - mean)
    for slot in cutlass.range(job.top_k, unroll=1):
        chosen, slope = (cute.arch.shuffle_sync(value, slot) for value in (choice, own_slope))
        pairs = zip(experts, slopes.get(), strict=True)
        slopes.set(*[select(expert == chosen, slope, old, Float32) for expert, old in pairs])
    for i in cutlass.range_constexpr(spec.per_lane):
        address = out + (Int64(token) * job.experts + experts[i]) * spec.dtype.itemsize
        memory.store_one(spec.dtype, address, slopes.get()[i], experts[i] < job.experts)


@kernel
def bwkernels_experts_top_k_gradient(
    spec: Constexpr[TopKGradientSpec], job: Job, out: Int64
) -> None:
    """The job's `weights` are their gradients."""
    first, warps = common.warp_in_grid()
    common.follow_previous_kernel()
    for token in cutlass.range(first, job.tokens, warps, unroll=1):
        _finish_token(spec, job, out, token)


@jit
def launch(
    spec: Constexpr[TopKGradientSpec],
    stream: CUstream,
    may_overlap: Int32,
    logits: Int64,
    grad: Int64,
    index: Int64,
    out: Int64,
    tokens: Int32,
    experts: Int32,
    top_k: Int32,
    max_sms: Int32,
) -> None:
    job = Job(logits, grad, index, tokens, experts, top_k)
    bwkernels_experts_top_k_gradient(spec, job, out).launch(
        **common.spread(tokens, max_sms, may_overlap), stream=stream
    )


def compile_arguments(spec: TopKGradientSpec) -> tuple[Any, ...]:
    kinds = Int32, *[Int64] * 4, *[Int32] * 4
    return launch, spec, make_fake_stream(), *(kind(0) for kind in kinds)
