"""A kernel that keeps whole SMs from everyone else, as a collective does in training."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

_LONGEST_HOLD_NANOSECONDS = 1_000_000_000  # It ends by itself, whatever becomes of the host.
_ABSENT = -1
_TIMED_OUT = -2

# The board is in host memory: a word that the host sets to release the SMs, then one for each CTA.
# It is polled only every half millisecond, so that the holder takes SMs and nothing else.
PTX = f"""
.version 8.0
.target sm_90
.address_size 64

.visible .entry hold(.param .u64 board_address)
{{
    .reg .pred released, early;
    .reg .b32 cta, sm, word;
    .reg .b64 board, mine, now, deadline;

    ld.param.u64 board, [board_address];
    mov.u32 cta, %ctaid.x;
    mad.wide.u32 mine, cta, 4, board;
    mov.u32 sm, %smid;
    st.volatile.global.u32 [mine+4], sm;
    fence.sc.sys;
    mov.u64 deadline, %globaltimer;
    add.u64 deadline, deadline, {_LONGEST_HOLD_NANOSECONDS};
AGAIN:
    nanosleep.u32 500000;
    ld.volatile.global.u32 word, [board];
    setp.ne.u32 released, word, 0;
    @released ret;
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, deadline;
    @early bra AGAIN;
    mov.s32 word, {_TIMED_OUT};
    st.volatile.global.u32 [mine+4], word;
    ret;
}}
"""


class HoldExpired(RuntimeError):
    """The holder gave its SMs back before it was told to, so the measurement is void."""


class Holder:
    """Each of its CTAs takes all the shared memory of an SM, so no other CTA fits beside it."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._board = torch.zeros(1 + properties.multi_processor_count, dtype=torch.int32)
        self._board = self._board.pin_memory()
        torch.cuda.synchronize(device)  # Makes the device's context current for the driver.
        (handle,) = _checked(driver.cuCtxGetDevice())
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        (self._shared_bytes,) = _checked(driver.cuDeviceGetAttribute(most, handle))
        (module,) = _checked(driver.cuModuleLoadData(PTX.encode() + b"\0"))
        (self._kernel,) = _checked(driver.cuModuleGetFunction(module, b"hold"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._kernel, limit, self._shared_bytes))

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Hold `count` SMs for the block, which must wait for its own work but not for all."""
        torch.cuda.synchronize()
        release, sms = self._board[0], self._board[1 : 1 + count]
        release.fill_(0)
        sms.fill_(_ABSENT)
        try:
            if count:
                self._launch(count)
            while (sms == _ABSENT).any() and not self._stream.query():
                time.sleep(1e-4)
            if len({sm for sm in sms.tolist() if sm >= 0}) != count:
                raise RuntimeError(f"could not hold {count} different SMs: got {sms.tolist()}")
            yield
        finally:
            release.fill_(1)
            self._stream.synchronize()
        if (sms == _TIMED_OUT).any():
            raise HoldExpired("the work did not finish while the SMs were held")

    def _launch(self, count: int) -> None:
        grid, block = (count, 1, 1), (1, 1, 1)
        stream = driver.CUstream(self._stream.cuda_stream)
        parameters = ((self._board.data_ptr(),), (ctypes.c_void_p,))
        shared = self._shared_bytes
        _checked(driver.cuLaunchKernel(self._kernel, *grid, *block, shared, stream, parameters, 0))


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver refused the holder kernel: {answer[0].name}")
    return answer[1:]
