"""Which low-precision kernels Hopper has, and what their machine code looks like."""

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm import api
from bwkernels.gemm.backend import default_kernels
from bwkernels.gemm.choose.candidates import Demands, kernels_for
from bwkernels.gemm.spec.kernel import Signature
from bwkernels.runtime.device import flagship
from bwkernels.runtime.targets import on_meta
from tests.support import wide

BF16, F32, E4M3, INT8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8


def plan(a_format, w_format, **config):
    def operand(format):
        x = torch.zeros(256, 256, dtype=BF16)
        return x.to(format) if isinstance(format, torch.dtype) else bwkernels.quantize(x, format)

    a, w = operand(a_format), operand(w_format)
    return bwkernels.explain(a, w.t(), "sm_90a", config=GemmConfig(**config))


@pytest.mark.parametrize("config", [{}, {"tile": (128, 128, 128)}], ids=["default", "fixed"])
@pytest.mark.parametrize("format", ["fp6", "fp4", "mxfp8", "mxfp6", "mxfp4", "nvfp4"])
def test_blackwells_formats_are_refused(format, config):
    with pytest.raises(ValueError, match="Blackwell"):
        plan(format, format, **config)


@pytest.mark.parametrize(
    ("formats", "config", "reason"),
    [
        ((E4M3, E4M3), {"weight_stationary": True}, "weight_stationary"),
        ((E4M3, E4M3), {"acc_dtype": torch.float16}, "acc_dtype"),
        ((E4M3, E4M3), {"tile": (256, 208, 128)}, "registers"),
        ((E4M3, E4M3), {"tile": (128, 128, 48)}, "multiple of 32"),
        ((INT8, INT8), {"tile": (128, 40, 128)}, "multiple of 16"),
        ((BF16, "int8_row"), {"tile": (64, 16, 16)}, "at least 32"),
        ((BF16, "fp8_row"), {"swap_ab": False}, "swap_ab=True"),
    ],
)
def test_a_kernel_that_cannot_exist_is_refused(formats, config, reason):
    with pytest.raises(ValueError, match=reason):
        plan(*formats, **config)


@pytest.mark.parametrize(
    ("signature", "fast_accum"),
    [
        (Signature(E4M3, E4M3, BF16), False),
        (Signature(E4M3, E4M3, BF16), True),
        (Signature(INT8, INT8, torch.int32), False),
        (Signature(F32, F32, F32), False),
        (Signature(BF16, INT8, BF16), False),
    ],
    ids=["fp8", "fast fp8", "int8", "tf32", "weights"],
)
def test_every_default_kernel_can_exist(signature, fast_accum):
    listed = default_kernels("sm_90a", signature, fast_accum)
    demands = Demands("sm_90a", signature, GemmConfig(fast_accum=fast_accum))
    assert len(kernels_for(demands)) == len(listed) <= 40


@pytest.mark.parametrize(
    ("a_dtype", "sizes", "tile"),
    [
        (E4M3, (8192, 28672, 4096), (128, 256, 128)),
        (E4M3, (1332, 4096, 4096), (128, 168, 128)),
        (BF16, (4096, 4096, 4096), (128, 256, 64)),
    ],
)
def test_the_choice_knows_the_cost_of_promoting_and_widening(a_dtype, sizes, tile):
    """These tiles were the fastest of those timed on an H100."""
    m, n, k = sizes
    a = torch.empty(m, k, dtype=a_dtype, device="meta")
    w = torch.empty(n, k, dtype=BF16, device="meta")
    w = bwkernels.quantize(w, "fp8_row") if a_dtype == BF16 else w.to(a_dtype)
    assert bwkernels.explain(a, w.t(), "sm_90a").config.tile == tile


@pytest.mark.parametrize("is_last_sum", [False, True])
def test_a_weights_gradient_in_float32_hides_its_stores_and_pads_no_hidden_size(is_last_sum):
    """The product is short of the power limit, at which a wider tile can pay."""
    slopes, x = (torch.empty(4096, n, dtype=BF16, device="meta") for n in (21632, 1024))
    sums = torch.empty(21632, 1024, device="meta")
    epilogue = {"c": sums} if is_last_sum else {"out": sums}
    config = bwkernels.explain(slopes.t(), x, "sm_90a", **epilogue).config
    assert config.pingpong and config.swap_ab and config.tile[:2] == (128, 192)


@pytest.mark.needs_dsl
@pytest.mark.parametrize(
    ("formats", "tile", "mmas", "waits"),
    [(("fp8_row", "fp8_row"), (128, 256, 128), 8, 2), ((BF16, "int8_row"), (128, 256, 64), 4, 2)],
    ids=["promoting", "widening"],
)
def test_the_largest_tiles_neither_spill_nor_wait_for_each_mma(formats, tile, mmas, waits):
    machine_code = pytest.importorskip("bwkernels.machine_code")
    listing = machine_code.disassemble(plan(*formats, tile=tile).cubin)
    code = machine_code.analyse(listing)
    assert code.failures() == []
    assert code.issue_loop.mmas == mmas
    # A tile's first stage is a copy of the loop, and one more wait ends the tile.
    assert listing.count("WARPGROUP.DEPBAR") <= 2 * waits + 1


@pytest.mark.needs_dsl
@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (128, 256, 64)},
        wide({"tile": (128, 256, 64), "swap_ab": True, "max_trim": 56}),
        wide({"tile": (128, 256, 64), "stream_k": True}),
        wide({"tile": (128, 192, 64)}),
        wide({"tile": (192, 192, 64), "max_trim": 56}),
    ],
    ids=str,
)
def test_a_kernel_with_c_that_its_spec_clears_does_not_spill(fields):
    machine_code = pytest.importorskip("bwkernels.machine_code")
    a = torch.empty(4096, 4096, dtype=BF16, device="meta")
    plan = bwkernels.explain(a, a.t(), "sm_90a", c=a, config=GemmConfig(**fields))
    assert not plan._spec.spills
    assert machine_code.inspect(plan.cubin).local_bytes == 0


@pytest.mark.parametrize(
    ("format", "rows", "least"),
    [(None, 192, 256), ("fp8_block", 192, 256), ("fp8_block", 64, 128), ("int4", 96, 128)],
)
def test_an_expert_with_a_large_weight_and_some_rows_gets_one_line_of_tiles(format, rows, least):
    """A second line would read the weight from memory again, or decode it again."""

    def empty(*shape, format=None):
        x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return bwkernels.quantize(x, format) if format else x

    tokens = empty(4 * rows, 4096, format="fp8_group" if format == "fp8_block" else None)
    weights, specs = empty(8, 28672, 4096, format=format), []
    index = torch.empty(8 * rows, dtype=torch.int32, device="meta")
    with on_meta(flagship("sm_90a"), specs.append):
        api.gemm(tokens, weights.mT, offs=index[:8], a_index=index, activation="swiglu")
    assert specs[-1].ragged_extent >= least
