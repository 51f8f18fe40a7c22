"""The formats once more, from their specifications, with NumPy and ml_dtypes."""

import numpy as np
import pytest
import torch

ml_dtypes = pytest.importorskip("ml_dtypes")

TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "int8": np.int8,
}
# No library has e5m3. Its codes are the top bits of a float16 whose last binade is finite too.
_HALVES = (np.arange(248, dtype=np.uint16) << 7).view(np.float16).astype(np.float32)
E5M3 = np.concatenate([_HALVES, _HALVES[-8:-1] * 2, [np.nan]]).astype(np.float32)


def largest(name):
    if name in ("int8", "e5m3"):
        return np.float32(127 if name == "int8" else E5M3[254])
    return np.float32(ml_dtypes.finfo(TYPES[name]).max)


def bits(name):
    return 8 if name == "int8" else ml_dtypes.finfo(TYPES[name]).bits


def rounded(values, name):
    values = np.clip(values, -largest(name), largest(name))
    if name == "e5m3":
        distances = np.abs(values[..., None].astype(np.float64) - E5M3[:255])
        nearest = distances == distances.min(-1, keepdims=True)
        return E5M3[np.argmax(nearest * (2 - np.arange(255) % 2), -1)]  # Ties go to even.
    return (np.rint(values) if name == "int8" else values).astype(TYPES[name]).astype(np.float32)


def quantize(x, format, element, block_size=None, scale_type=None):
    """Of finite values: elements, unswizzled scales and the second scale, all as float32."""
    x, top = x.float().numpy(), largest(element)
    if block_size is None:
        peaks = np.abs(x).max(-1, keepdims=True) if format.endswith("_row") else np.abs(x).max()
        scales = np.where(peaks > 0, peaks / top, np.float32(1))
        return rounded(x / scales, element), scales, None
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], block_size), -1)
    if format == "nvfp4":
        second = np.abs(x).max() / (top * largest(scale_type))
        scales = rounded(peaks / top / second, scale_type)
        steps = scales * second
    else:
        with np.errstate(divide="ignore"):
            exponents = np.floor(np.log2(peaks.astype(np.float64))) - np.floor(np.log2(top))
        second, scales = None, np.exp2(np.maximum(exponents, -127)).astype(np.float32)
        steps = scales
    steps = steps.repeat(block_size, -1)[..., : x.shape[-1]]
    scaled = np.divide(x, steps, out=np.zeros_like(x), where=steps > 0)
    return rounded(scaled, element), scales, second


def as_bytes(tensor):
    return tensor.cpu().view(torch.uint8).numpy()


def values_of(codes, name):
    return E5M3[codes] if name == "e5m3" else codes.view(TYPES[name]).astype(np.float32)


def read_elements(data, name):
    """Each row is a little-endian stream of bits."""
    stream = np.unpackbits(as_bytes(data), -1, bitorder="little")
    fields = stream.reshape(*stream.shape[:-1], -1, bits(name))
    return values_of(np.packbits(fields, -1, bitorder="little")[..., 0], name)


def scale_offsets(rows, columns):
    """Where cuBLAS looks for each scale of a matrix."""
    row, column = np.ogrid[:rows, :columns]
    tile = row // 128 * -(-columns // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
