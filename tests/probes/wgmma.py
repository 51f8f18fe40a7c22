"""Which elements of shared memory a wgmma multiplies, and in which registers the sums land.

All of shared memory holds small random integers, put there without TMA. So any stride is valid,
every sum is exact, and a mistake about descriptors cannot cancel against one about TMA.
"""

import numpy as np
import torch

from tests.probes.probe import Code, Probe, noise
from tests.probes.snippets import SYNC, copy_in, lines, report, vector

IMAGE_BYTES, B_START = 32768, 16384
_DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.int8,  # The negative ones read as large.
}
_MODES = {16: 0, 128: 1, 64: 2, 32: 3}


def small_integers(seed, size, element):
    """`size` bytes of -1, 0 and 1. Of tf32, the bits that an MMA ignores are random."""
    dtype = _DTYPES[element]
    values = torch.tensor(noise(seed, size // dtype.itemsize).astype(np.int32) % 3 - 1).to(dtype)
    raw = values.view(torch.uint8).numpy()
    if element == "tf32":
        raw = raw.view(np.uint32) | noise(f"{seed} low", size // 4, np.uint32) & 0x1FFF
    return raw.tobytes()


def values_of(image, element):
    """The integers in what `small_integers` made."""
    return torch.frombuffer(bytearray(image), dtype=_DTYPES[element]).float().round().long().numpy()


def strides(span, mn_major):
    """A start, and leading and stride byte offsets, none of which is the dense layout's."""
    atom = 8 * span
    if mn_major:
        return atom, 3 * atom, atom
    if span == 16:
        return 16, 3 * atom, 7 * atom
    return span - 32, 16, 2 * atom  # The last 32 bytes of each line.


def _descriptor(start, span, mn_major):
    offset, leading, stride = strides(span, mn_major)
    return (start + offset) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | _MODES[span] << 62


def _probe(d, a, b, majors="kk", spans=(128, 128), *, sign=1):
    """A `majors` of "rk" takes A from registers."""
    n, size = 128 if majors[1] == "n" else 32, _DTYPES[a].itemsize
    count = n // (4 if d == "f16" else 2)
    immediates = [] if d == "s32" else [sign, 1]
    if size == 2:
        immediates += [int(major in "mn") for major in majors.lstrip("r")]
    operands = [vector(count), vector(4, 120) if majors[0] == "r" else "d0", "d1", "p0"]
    one = {"f32": "0x3F800000", "f16": "0x3C003C00", "s32": "1"}[d]
    multiply = f"""
    ld.global.v2.b64 {{d0, d1}}, [src+{IMAGE_BYTES}];
    shr.u32 r0, smem, 4; cvt.u64.u32 d2, r0; add.u64 d0, d0, d2; add.u64 d1, d1, d2;
    mad.wide.u32 d2, tid, 16, src; ld.global.v4.b32 {vector(4, 120)}, [d2];
    {lines(f"mov.b32 v{i}, {one};" for i in range(count))}
    setp.eq.u32 p0, rank, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n{n}k{32 // size}.{d}.{a}.{b}
        {", ".join(map(str, operands + immediates))};
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    """
    name = f"wgmma_{d}_{a}_{b}_{majors}_{spans[0]}_{spans[1]}"
    descriptors = [
        _descriptor(start, span, major in "mn")
        for start, span, major in zip((0, B_START), spans, majors, strict=True)
    ]
    data = small_integers(f"{name} a", B_START, a) + small_integers(f"{name} b", B_START, b)
    code = Code(copy_in(IMAGE_BYTES) + SYNC + multiply + report(count))
    return Probe(name, code, data + np.array(descriptors, np.uint64).tobytes(), count * 512)


def probes():
    for span in _MODES:
        yield _probe("f32", "bf16", "bf16", "kk", (span, span))
        yield _probe("f32", "bf16", "bf16", "mn", (span, span))
        yield _probe("f32", "e4m3", "e5m2", "kk", (span, span))
    yield _probe("f32", "f16", "f16", "mk", (64, 32), sign=-1)
    yield _probe("f16", "f16", "f16", "kk", (32, 64))
    yield _probe("f32", "tf32", "tf32", "kk", (128, 16))
    yield _probe("s32", "s8", "u8", "kk", (64, 128))
    for types in (("f32", "bf16", "bf16"), ("f32", "tf32", "tf32"), ("f32", "e4m3", "e4m3")):
        yield _probe(*types, "rk")
