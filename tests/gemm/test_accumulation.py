"""`accumulates=True`, with which L2 adds the result to a float32 `out`."""

import pytest
import torch

from bwkernels import GemmConfig
from bwkernels.gemm import api
from tests.gemm.test_stacks import PAIR, SMALL, SWAPPED, meta
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands, wide

KERNELS = [
    (HOPPER, PAIR | {"tile": (64, 80, 32), "max_trim": 48, "trim": 24}),
    (BLACKWELL, PAIR | {"tile": (128, 64, 32)}),
    wide(HOPPER, SWAPPED | {"tile": (64, 8, 32)}),
    wide(HOPPER, {"tile": (128, 64, 32), "stream_k": True}),
    wide(HOPPER, {"tile": (128, 40, 32), "pingpong": True, "scheduler": "dynamic"}),
    wide(HOPPER, {"tile": (128, 40, 32), "pingpong": True, "swap_ab": True}),
    wide(BLACKWELL, SWAPPED | {"tile": (128, 24, 32)}),
    wide(
        BLACKWELL,
        {"tile": (256, 64, 32), "cluster": (2, 2), "use_2cta": True, "mixed_clusters": True},
    ),
]


@pytest.mark.parametrize(("target", "fields"), KERNELS, indirect=["target"])
@pytest.mark.sanitize
def test_each_element_gets_its_sum_once(target, fields):
    """TMA adds to the rows of 88 columns, and the lanes to those of 83."""
    for n, k in ((88, 160), (83, 40), (88, 0)):
        (a, b), before = operands(70, n, k), integers(72, 96, dtype=torch.float32)
        room, config = target.put(before), GemmConfig(**SMALL | fields)
        api.gemm(target.put(a), target.put(b), out=room[:70, :n], accumulates=True, config=config)
        before[:70, :n] += exact_product(a, b)
        target.check_equal(room, before)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs a float32 out"),
        ({"out": meta(8, 32)}, "needs a float32 out"),
        ({"out": meta(8, 16, dtype=torch.float32), "activation": "swiglu"}, "cannot go with"),
    ],
)
def test_what_cannot_be_added_to_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        api.gemm(meta(8, 64), meta(64, 32), accumulates=True, **given)
