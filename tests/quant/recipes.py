"""Every format with every choice that it leaves open."""

import pytest
import torch

import bwkernels

# format, element, block_size, scale_type
RECIPES = [
    *[(name, e, None, None) for name in ("fp8", "fp8_row") for e in ("e4m3", "e5m2")],
    *[("fp6", e, None, None) for e in ("e3m2", "e2m3")],
    ("fp4", "e2m1", None, None),
    ("int8_row", "int8", None, None),
    *[("mxfp8", e, 32, "e8m0") for e in ("e4m3", "e5m2")],
    *[("mxfp6", e, 32, "e8m0") for e in ("e3m2", "e2m3")],
    ("mxfp4", "e2m1", 32, "e8m0"),
    *[("nvfp4", "e2m1", size, scale) for size in (16, 32) for scale in ("e4m3", "e5m3")],
]
every_recipe = pytest.mark.parametrize(
    "recipe", RECIPES, ids=lambda recipe: "-".join(str(part) for part in recipe if part)
)


def quantize(x, recipe):
    format, element, block_size, scale_type = recipe
    return bwkernels.quantize(x, format, element, block_size=block_size, scale_type=scale_type)


def spread(*shape):
    """Magnitudes over some 20 binades, which drift along a row so that its blocks differ."""
    return torch.randn(shape) * torch.exp2((torch.randn(shape) / 3).cumsum(-1).clamp(-10, 10))


def check_same(actual, expected):
    for name in ("format", "element", "block_size", "scale_type", "shape"):
        assert getattr(actual, name) == getattr(expected, name)
    for name in ("data", "scales", "tensor_scale"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        if theirs is None:
            assert ours is None
            continue
        assert ours.dtype == theirs.dtype
        raw = torch.uint8 if ours.element_size() == 1 else torch.int32
        assert torch.equal(ours.view(raw).cpu(), theirs.view(raw).cpu()), name
