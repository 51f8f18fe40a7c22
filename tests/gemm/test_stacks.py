"""Several weights in one launch, each read where it lies."""

import pytest
import torch

from bwkernels import GemmConfig, quantize
from bwkernels.gemm import api
from bwkernels.machine_code import inspect
from tests.gemm.test_gated_along_n import PAIR, SMALL, SWAPPED
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands, wide

BF16 = torch.bfloat16
KERNELS = [
    (HOPPER, "n", SWAPPED | {"tile": (64, 24, 64)}),
    (HOPPER, "k", PAIR | {"tile": (64, 80, 64), "max_trim": 48, "trim": 16}),
    (BLACKWELL, "n", PAIR | {"tile": (256, 32, 64), "swap_ab": True}),
    (BLACKWELL, "k", PAIR | {"tile": (256, 128, 64)}),
    wide(HOPPER, "n", PAIR | {"tile": (64, 256, 32), "scheduler": "dynamic"}),
    wide(HOPPER, "n", {"tile": (128, 24, 32), "swap_ab": True, "cluster": (4, 1)}),
    wide(HOPPER, "k", {"tile": (64, 24, 128), "swap_ab": True, "split_k": 4}),
    wide(HOPPER, "k", {"tile": (128, 64, 32), "stream_k": True}),
    wide(BLACKWELL, "n", PAIR | {"tile": (256, 256, 32)}),
    wide(BLACKWELL, "k", SWAPPED | {"tile": (128, 24, 128)}),
]


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("target", "along", "fields"), KERNELS, indirect=["target"])
@pytest.mark.sanitize
def test_a_stack_is_the_weights_joined(target, along, fields):
    """The lines are ragged, with NaN between them, and the last cluster reaches beyond them."""
    m, length, counts = 19, 75, (128, 256, 128) if along == "n" else (256, 128)
    if along == "n":
        a, parts = operands(m, 1, length)[0], [operands(1, n, length, "nt")[1] for n in counts]
    else:
        a, parts = integers(m, sum(counts)), [operands(1, length, k, "nn")[1] for k in counts]
    whole = torch.cat(parts, int(along == "n"))
    first, *rest = map(target.put, parts)
    out, config = target.poisoned(m, whole.shape[1]), GemmConfig(**SMALL | fields)
    given = {"b_rest": tuple(rest), "out": out, "config": config}
    assert api.explain(target.put(a), first, **given).copies == []
    api.gemm(target.put(a), first, **given)
    target.check_equal(out, exact_product(a, whole))
    assert not target.emulated or len(target.run.launches) == 1


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_a_repeated_call_follows_other_parts_and_copies_a_misaligned_one(target):
    a, config = integers(19, 64), GemmConfig(**SMALL | KERNELS[0][2])
    for counts, offset in (((128, 256, 128), 0), ((128, 128, 256), 0), ((128, 128, 256), 3)):
        parts = [integers(n * 64 + offset)[offset:].view(n, 64).t() for n in counts]
        first, *rest = map(target.put, parts)
        found = api.gemm(target.put(a), first, b_rest=tuple(rest), config=config)
        target.check_equal(found, exact_product(a, torch.cat(parts, 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b_rest": (meta(100, 64).t(),)}, "a multiple of 128 lines"),
        ({"b_rest": (meta(0, 64).t(),)}, "a multiple of 128 lines"),
        ({"b_rest": (meta(64, 128),)}, "the same dtype and strides"),
        ({"b_rest": (meta(128, 64, dtype=torch.float16).t(),)}, "the same dtype and strides"),
        ({"b_rest": (meta(2, 128, 64).mT,)}, "must be matrices"),
        ({"b": quantize(meta(128, 64), "fp8_row").t()}, "must be matrices"),
        ({"a": meta(8, 60), "b": meta(128, 60).t(), "b_rest": (meta(128, 60).t(),)}, "16 bytes"),
        ({"a": meta(8, 128)}, "K must be the same"),
        ({"bias": meta(128)}, r"bias must have shape \(256,\)"),
        ({"activation": "swiglu"}, "cannot go with"),
        ({"config": GemmConfig(tile=(192, 64, 64), swap_ab=True)}, "from one part of b into"),
    ],
)
def test_what_is_no_stack_is_refused(changes, message):
    given = {"a": meta(8, 64), "b": meta(128, 64).t(), "b_rest": (meta(128, 64).t(),)}
    with pytest.raises(ValueError, match=message):
        api.explain(**given | changes, arch=HOPPER)


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", [BLACKWELL, wide(HOPPER)])
@pytest.mark.parametrize("along", ["n", wide("k")])
def test_the_chosen_kernels_pass_the_gates(arch, along):
    if along == "n":
        a, (b, *rest) = meta(8, 4096), [meta(n, 4096).t() for n in (4096, 1024, 1024)]
    else:
        a, (b, *rest) = meta(8192, 28672), [meta(14336, 4096)] * 2
    plan = api.explain(a, b, arch, b_rest=tuple(rest))
    code = inspect(plan.cubin)
    assert code.local_bytes == code.local_accesses == 0
    assert arch == HOPPER or code.failures(plan.config.tile) == []
