"""`quantize`, bit for bit against a reference that shares no code with it."""

import numpy as np
import pytest
import torch

import bwkernels
from bwkernels.quant import numbers
from tests.quant import reference
from tests.quant.recipes import every_recipe, quantize, spread

FLOATS = [numbers.E4M3, numbers.E5M2, numbers.E3M2, numbers.E2M3, numbers.E2M1, numbers.E5M3]


@pytest.mark.parametrize("number", [*FLOATS, numbers.E8M0, numbers.INT8], ids=lambda n: n.name)
def test_every_code_decodes(number):
    codes = torch.arange(2**number.bits).to(torch.uint8)
    expected = reference.values_of(codes.numpy(), number.name)
    np.testing.assert_array_equal(numbers.decode(codes, number).numpy(), expected)


@pytest.mark.parametrize("number", [*FLOATS, numbers.INT8], ids=lambda n: n.name)
def test_every_tie_and_its_neighbours_round_to_nearest_even(number):
    values = reference.values_of(np.arange(2**number.bits).astype(np.uint8), number.name)
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    inputs = np.concatenate([values, ties, *near, values * 3])
    codes = numbers.encode(torch.from_numpy(inputs), number).numpy()
    expected = reference.rounded(inputs, number.name)
    np.testing.assert_array_equal(reference.values_of(codes, number.name), expected)


@every_recipe
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((128, 256), torch.bfloat16),
        ((130, 177), torch.float32),
        ((2, 3, 5, 40), torch.float16),
        ((33,), torch.float64),
        ((1, 1), torch.float32),
    ],
    ids=str,
)
def test_bytes_and_values_are_the_specified_ones(recipe, shape, dtype):
    _, element, block_size, scale_type = recipe
    x, k = spread(*shape).to(dtype), shape[-1]
    if len(shape) > 1 and k > 1:
        x[..., 1, :] = 0
    q = quantize(x, recipe)
    elements, scales, second = reference.quantize(x, *recipe)

    stored = reference.read_elements(q.data, element)
    step = 16 if reference.bits(element) == 8 else 128
    assert stored.shape == (*shape[:-1], -(-k // step) * step)
    np.testing.assert_array_equal(stored[..., :k], elements)
    assert not stored[..., k:].any()

    if block_size is None:
        assert q.scales.dtype == torch.float32
        np.testing.assert_array_equal(q.scales.numpy(), scales, strict=True)
    else:
        check_block_scales(q, np.atleast_2d(scales), -(-stored.shape[-1] // block_size), scale_type)
        scales = scales.repeat(block_size, -1)[..., :k]
    assert (q.tensor_scale is None) if second is None else q.tensor_scale.item() == second

    values = elements * scales if second is None else elements * scales * second
    assert q.shape == shape
    np.testing.assert_array_equal(q.dequantize().numpy(), values, strict=True)


def check_block_scales(q, scales, columns, scale_type):
    *batch, rows, used = scales.shape
    codes = reference.as_bytes(q.scales).copy()
    assert codes.shape == (*batch, -(-rows // 128) * 128 * -(-columns // 4) * 4)
    offsets = reference.scale_offsets(rows, columns)[:, :used]
    np.testing.assert_array_equal(reference.values_of(codes[..., offsets], scale_type), scales)
    codes[..., offsets] = 0
    assert not codes.any()  # The padding, which as 0xFF would turn products into NaN.


@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "mxfp4"])
def test_microscaling_covers_every_binade_of_float32(format):
    binades = torch.exp2(torch.arange(-149, 128, dtype=torch.float64))[:, None]
    x = ((torch.rand(277, 32) * 3.99 - 1.995) * binades).float()
    q = bwkernels.quantize(x, format)
    elements, scales, _ = reference.quantize(x, format, q.element, 32)
    np.testing.assert_array_equal(q.dequantize().numpy(), elements * scales)
