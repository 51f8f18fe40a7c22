"""Decodes a weight into global memory, to the same values that the GEMM's decoders give.

A warp takes 256 elements of each of a few rows, so that its loads and stores are whole lines.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from bwkernels import sync
from bwkernels.dsl import ceil_div, jit, kernel, ptx
from bwkernels.gemm.dequantize.spec import THREAD_ELEMENTS, DequantizeSpec
from bwkernels.gemm.device import memory
from bwkernels.gemm.device.decode import Decoder
from bwkernels.gemm.device.load.weight_scales import Records
from bwkernels.gemm.device.types import registers
from bwkernels.gemm.spec.elements import INT4, bits
from bwkernels.schedulers.divisor import Divisor

_WARPS, _WARP_ROWS, _WARP_ELEMENTS = 8, 4, 32 * THREAD_ELEMENTS
_Loaded = tuple[list[Int32], list[Int32], Float32 | None]  # Elements, a scale, and a second scale.


@dataclass(frozen=True)
class Job:
    """The kernel's one parameter. The data and the result are dense batches of matrices."""

    spec: Constexpr[DequantizeSpec]
    data: Int64
    row_bytes: Int64
    records: Records
    tensor_scales: tuple[
        Int64, Int64, Int64
    ]  # An address, and the bytes to the next batch and row.
    result: Int64
    batches: Int32
    rows: Int32
    length: Int32  # Of the result's rows: K, rounded up to what a thread stores.
    along_k: Divisor  # The warps that share a row,
    along_rows: Divisor  # and the sets of those in a matrix.

    def __str__(self) -> str:
        return str(self.spec)  # The DSL names a kernel after its arguments.


@kernel
def bwkernels_dequantize(job: Job) -> None:
    warp = cute.arch.block_idx()[0] * _WARPS + Int32(cute.arch.warp_idx())
    rest, span = job.along_k.divmod(warp)
    batch, step = job.along_rows.divmod(rest)
    k = span * _WARP_ELEMENTS + cute.arch.lane_idx() * THREAD_ELEMENTS
    sync.wait_for_previous_kernel()
    if (batch < job.batches) & (k < job.length):
        _decode_rows(job, batch, step * _WARP_ROWS, k)


def _decode_rows(job: Job, batch: Int32, first: Int32, k: Int32) -> None:
    rows = [cutlass.min(first + i, job.rows - 1) for i in range(_WARP_ROWS)]
    loaded = [_load(job, batch, row, k) for row in rows]  # All first, to be in flight together.
    for i, (row, each) in enumerate(zip(rows, loaded, strict=True)):
        address = job.result + 2 * (_line(job, batch, row) * job.length + k)
        _store(job.spec, address, each, k, when=first + i < job.rows)


def _line(job: Job, batch: Int32, row: Int32) -> Int64:
    return Int64(batch) * job.rows + row


def _load(job: Job, batch: Int32, row: Int32, k: Int32) -> _Loaded:
    spec, scale, size = job.spec, job.spec.scale, bits(job.spec.element)
    # Each word of a run of int4 holds a pair of each eight, so four lanes load the whole run.
    count = 32 if spec.element == INT4 else THREAD_ELEMENTS
    start = job.data + _line(job, batch, row) * job.row_bytes + ((k & -count) >> 3) * size
    record, byte = scale.place_of(scale.group_of(k))
    address = job.records.of_row(scale, batch, Int32(0), row) + job.records.record_stride * record
    second = None
    if spec.has_tensor_scale:
        first, batch_bytes, row_bytes = job.tensor_scales
        (second,) = memory.load_floats(first + batch_bytes * batch + row_bytes * row, 1)
    words = memory.load_words("global", start, count * size // 8)
    return words, memory.load_words("global", address + byte, scale.group_bytes), second


def _store(spec: DequantizeSpec, address: Int64, loaded: _Loaded, k: Int32, when: Any) -> None:
    decoder = Decoder(spec.element, spec.scale, spec.dtype, on_blackwell=False)
    words, record, second = loaded
    (scale,) = decoder.scales(record, 1)
    if spec.element == INT4:  # This brings the thread's eight to where the run's first eight were.
        words = [word >> ((k & 24) >> 1) for word in words]
    pairs = [decoder.pair(*decoder.find(words, i), scale) for i in range(0, THREAD_ELEMENTS, 2)]
    if second is None:
        ptx(f"st.global.v4.b32 [$0], {registers(1, 4)};", address, *pairs, when=when)
    else:
        values = [value * second for value in memory.widened(spec.dtype, pairs)]
        memory.store_vector(spec.dtype, address, values, when)


@jit
def launch(
    spec: Constexpr[DequantizeSpec],
    stream: CUstream,
    may_overlap: Int32,
    data: Int64,
    scales: Int64,
    tensor_scale: Int64,
    result: Int64,
    row_bytes: Int64,
    scale_batch_bytes: Int64,
    scale_row_bytes: Int64,
    record_bytes: Int64,
    tensor_scale_batch_bytes: Int64,
    tensor_scale_row_bytes: Int64,
    batches: Int32,
    rows: Int32,
    length: Int32,
) -> None:
    records = Records(scales, scale_row_bytes, record_bytes, scale_batch_bytes, Int64(0))
    seconds = tensor_scale, tensor_scale_batch_bytes, tensor_scale_row_bytes
    along_k, along_rows = ceil_div(length, _WARP_ELEMENTS), ceil_div(rows, _WARP_ROWS)
    sizes = batches, rows, length, Divisor.of(along_k), Divisor.of(along_rows)
    blocks = ceil_div(batches * along_rows * along_k, _WARPS)
    bwkernels_dequantize(Job(spec, data, row_bytes, records, seconds, result, *sizes)).launch(
        grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), use_pdl=may_overlap != 0, stream=stream
    )


def compile_arguments(spec: DequantizeSpec) -> tuple[Any, ...]:
    return launch, spec, make_fake_stream(), Int32(0), *[Int64(0)] * 10, *[Int32(0)] * 3
