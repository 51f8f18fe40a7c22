"""Matrix inputs that reach the epilogue by TMA, and those that cannot."""

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.choose.candidates import Demands, kernels_for
from bwkernels.gemm.spec.epilogue import Fusion, Input
from bwkernels.gemm.spec.kernel import Signature
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands, wide

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def config_for(target, **fields):
    """A warp has more pieces than buffers, and on Hopper it stores them at once."""
    if target.arch == HOPPER:
        fields = {"tile": (64, 176, 32), "pingpong": True, "scheduler": "static"} | fields
    else:
        fields = {"tile": (128, 176, 32), "use_2cta": False} | fields
    return GemmConfig(**{"stages": 2, "swap_ab": False, "cluster": (1, 1), "split_k": 1} | fields)


def run(target, a, b, c, out, config, *, streams):
    """Check `2 a @ b - 3 c`, and on the emulator how `c` and `out` travelled."""
    expected = 2 * exact_product(a, b) - 3 * c.double().cpu() if not target.precompiling else out
    bwkernels.gemm(target.put(a), target.put(b), c=c, alpha=2, beta=-3, out=out, config=config)
    target.check_equal(out, expected)
    if target.emulated:
        ran = target.run.launches[-1].opcodes
        assert any(opcode.startswith("ld.global") for opcode in ran) != streams
        return not any(opcode.startswith("st.global") for opcode in ran)
    return None


@pytest.mark.parametrize(
    ("c_dtype", "out_dtype", "fields"),
    [
        (BF16, BF16, {}),
        (F16, F32, {"swap_ab": True, "trim": 24, "max_trim": 24}),
        wide(BF16, BF16, {"trim": 72, "max_trim": 72}),
        wide(F32, F32, {}),
        wide(F32, F32, {"swap_ab": True}),
    ],
)
@pytest.mark.sanitize
def test_c_comes_by_tma(target, c_dtype, out_dtype, fields):
    """Ragged both ways, with two batches and more tiles than SMs."""
    a, b = operands(392, 376, 64, batch=(2,))
    c, out = target.put(integers(2, 392, 376, dtype=c_dtype)), target.poisoned(2, 392, 376)
    config = config_for(target, **fields)
    assert run(target, a, b, c, out.to(out_dtype), config, streams=True) is not False


@pytest.mark.parametrize("fields", [{}, wide({"trim": 72, "max_trim": 72})])
def test_a_streamed_c_may_be_out_itself_and_tma_still_stores(target, fields):
    a, b = operands(200, 376, 64)
    out = target.put(integers(200, 376))
    assert run(target, a, b, out, out, config_for(target, **fields), streams=True) is not False


def test_a_streamed_c_serves_a_result_that_tma_cannot_store(target):
    a, b = operands(70, 184, 32)
    c, out = target.put(integers(70, 184)), target.poisoned(70, 185)[:, 1:]
    assert run(target, a, b, c, out, config_for(target), streams=True) is not True


@pytest.mark.parametrize("kind", ["row", "column", "batch", "unaligned", "transposed", "in place"])
def test_a_c_that_tma_cannot_read_is_loaded_by_the_lanes(target, kind):
    a, b = operands(72, 184, 32, batch=(2,))
    whole = target.put(integers(2, 72, 185))
    c = {
        "row": lambda: target.put(integers(184)),
        "column": lambda: target.put(integers(72, 1)),
        "batch": lambda: target.put(integers(72, 184)),
        "transposed": lambda: target.put(integers(2, 184, 72)).mT,
    }.get(kind, lambda: whole[..., 1:])()
    out = c if kind == "in place" else target.poisoned(2, 72, 184)
    run(target, a, b, c, out, config_for(target), streams=False)


@pytest.mark.parametrize("target", [BLACKWELL], indirect=True)
@pytest.mark.parametrize(
    ("tile", "c_dtype"),
    [((512, 256, 64), BF16), wide((256, 128, 64), F32), wide((128, 64, 64), F16)],
)
def test_pairs_stream_c(target, tile, c_dtype):
    """The largest tile holds pieces in registers, and float32 narrows them."""
    a, b = operands(tile[0] - 8, 3 * tile[1] - 8, 64)
    c, out = (
        target.put(integers(len(a), b.shape[1], dtype=c_dtype)),
        target.poisoned(len(a), b.shape[1]),
    )
    config = GemmConfig(tile=tile, use_2cta=True, swap_ab=False)
    assert run(target, a, b, c, out, config, streams=True) is not False


def specs(arch, inputs, **fields):
    signature = Signature(BF16, BF16, BF16, fusion=Fusion(inputs))
    return [spec for spec, _ in kernels_for(Demands(arch, signature, GemmConfig(**fields)))]


C = Input("c", BF16, "mn", factor="beta", is_tiled=True)


def test_streaming_costs_at_most_one_stage():
    for arch in (HOPPER, BLACKWELL):
        for plain, spec in zip(specs(arch, ()), specs(arch, (C,)), strict=True):
            if plain.borrows_staging:  # With a matrix, another tile takes that one's place.
                like = {name: getattr(spec, name) for name in ("tile", "cluster", "max_trim")}
                (plain,) = specs(arch, (), **like)
            assert 0 <= plain.stages - spec.stages <= bool(spec.streamed_inputs)
            assert not plain.input_buffers
    (spec,) = specs(BLACKWELL, (C,), tile=(256, 256, 64))
    assert (spec.stages, spec.streamed_inputs) == (6, (C,))
    assert all(spec.streamed_inputs for spec in specs(BLACKWELL, (C,)) if spec.split_k == 1)


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(("m", "n", "k"), [(8192, 8192, 1024), (2048, 2048, 2048)])
def test_a_large_c_is_streamed_by_default(arch, dtype, m, n, k):
    a, b = (
        torch.empty(m, k, dtype=BF16, device="meta"),
        torch.empty(k, n, dtype=BF16, device="meta"),
    )
    plan = bwkernels.explain(a, b, arch, c=a.new_empty(m, n, dtype=dtype), out_dtype=dtype)
    assert [each.name for each in plan._spec.streamed_inputs] == ["c"]


def test_groups_have_a_wide_shared_tile_that_streams_a_gates_two_matrices():
    both = C, Input("d", BF16, "mn", is_tiled=True)
    signature = Signature(BF16, BF16, BF16, fusion=Fusion(both), ragged="m")
    found = [spec for spec, _ in kernels_for(Demands(HOPPER, signature))]
    assert any(x.tile[1] > 128 and not x.pingpong and x.streamed_inputs == both for x in found)


@pytest.mark.sanitize
def test_two_matrices_stream_through_a_single_buffer_each(target):
    """These stages leave no more room, and a narrower last piece announces fewer bytes."""
    config = config_for(target, tile=(128, 176, 64), stages=5)
    a, b = operands(392, 376, 128)
    first, second = integers(392, 376), integers(392, 376).flip(0)
    out, options = target.poisoned(392, 376), {"activation": lambda x, y, z: x + 2 * y - z}
    options |= {"extras": (target.put(first), target.put(second)), "out": out, "config": config}
    a, b, product = target.put(a), target.put(b), exact_product(a, b)
    assert bwkernels.explain(a, b, target.arch, **options)._spec.input_buffers == 1
    bwkernels.gemm(a, b, **options)
    target.check_equal(out, product + 2 * first - second)


@pytest.mark.parametrize(
    ("k", "columns", "buffers"), [(768, 128, 3), (1280, 128, 3), (2048, 192, 1), (8192, 192, 1)]
)
def test_beside_two_matrices_only_a_long_k_makes_do_with_single_buffers(k, columns, buffers):
    a, b, *matrices = (
        torch.empty(shape, dtype=BF16, device="meta")
        for shape in ((16384, k), (k, 8192), (16384, 8192), (16384, 8192))
    )
    plan = bwkernels.explain(a, b, HOPPER, activation=lambda x, y, z: x * y + z, extras=matrices)
    assert (plan._spec.tile, plan._spec.input_buffers) == ((128, columns, 64), buffers)
    assert plan._spec.stages == 5
    assert len(plan._spec.streamed_inputs) == 2


def test_stages_that_leave_no_room_are_still_accepted():
    (spec,) = specs(BLACKWELL, (C,), tile=(256, 240, 64), stages=7)
    assert spec.streamed_inputs == ()
