"""Counters in device memory that kernels find at zero and leave at zero.

Launches that may overlap must not share them, so each stream has its own, and each stream of each
graph capture has others. They come from the CUDA runtime directly: memory from PyTorch's allocator
could be zeroed during a capture only by a node that every replay would pay for.
"""

import ctypes
import threading
from collections import defaultdict

import torch

from bwkernels.runtime import cudart

COUNT = 2048  # Of int32s in one set.
_SETS_PER_ALLOCATION = 64
_RELAXED_CAPTURE, _NON_BLOCKING, _HOST_TO_DEVICE = 2, 1, 1

_lock = threading.Lock()
_owned: dict[tuple[int, int, int], int] = {}
_spare: defaultdict[int, list[int]] = defaultdict(list)


def for_stream(device: int, stream: int) -> int:
    """The address of the set of `stream`, which is current on the current device."""
    key = device, stream, _capture_id(stream) if torch.cuda.is_current_stream_capturing() else -1
    if key not in _owned:
        with _lock:
            if not _spare[device]:
                _spare[device] = _allocate()
            _owned.setdefault(key, _spare[device].pop())
    return _owned[key]


def _capture_id(stream: int) -> int:
    status, number = ctypes.c_int(), ctypes.c_uint64()
    answers = ctypes.byref(status), ctypes.byref(number), None, None, None, None
    cudart.call("cudaStreamGetCaptureInfo", ctypes.c_void_p(stream), *answers)
    return number.value


def _allocate() -> list[int]:
    """Zeroed on a stream of its own, which neither joins a capture nor waits for any kernel."""
    size = ctypes.c_size_t(4 * COUNT * _SETS_PER_ALLOCATION)
    memory, stream, mode = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int(_RELAXED_CAPTURE)
    cudart.call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        cudart.call("cudaMalloc", ctypes.byref(memory), size)
        cudart.call("cudaStreamCreateWithFlags", ctypes.byref(stream), _NON_BLOCKING)
        cudart.call("cudaMemcpyAsync", memory, bytes(size.value), size, _HOST_TO_DEVICE, stream)
        cudart.call("cudaStreamSynchronize", stream)
        cudart.call("cudaStreamDestroy", stream)
    finally:
        cudart.call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    first = memory.value or 0
    return list(range(first, first + size.value, 4 * COUNT))
