"""Gated products, from `gemm.api` down. Each program here is exact on small integers."""

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.emulator import KernelFault
from bwkernels.gemm import api
from bwkernels.gemm.backend import default_kernels
from bwkernels.gemm.choose.candidates import Demands, kernels_for
from bwkernels.gemm.describe import gating
from bwkernels.gemm.launch import call, memo
from bwkernels.gemm.spec.epilogue import Fusion
from bwkernels.gemm.spec.kernel import Signature
from bwkernels.gemm.spec.program import Program
from tests.support import ARCHS, BLACKWELL, HOPPER, exact_product, integers, operands, wide

BF16, F32 = torch.bfloat16, torch.float32
LAYOUTS = "halves", "interleaved", "gate first", "up first"
SAVING = Program.of(lambda gate, up: (gate * up - gate, gate, up), 2)


def reglu(gate, up):
    return gate.relu() * up


def config(target, kind, **fields):
    """Small kernels of each kind. Those with a cluster multicast the weight."""
    hopper = target.arch == HOPPER
    common = {"stages": 2, "split_k": 1, "cluster": (1, 1), "swap_ab": False, "use_2cta": False}
    pair = {"cluster": (2, 1), "use_2cta": True}
    kinds = {
        "wide": pair | {"tile": (64 if hopper else 256, 160, 32), "max_trim": 96},
        "swapped": {"tile": (64 if hopper else 128, 24, 128), "swap_ab": True, "split_k": 2},
        "plain": {"tile": (64 if hopper else 128, 48, 32)},
    }
    return GemmConfig(**common | kinds[kind] | fields)


def weights(target, gate, up, layout):
    """The arguments that give a call these two (..., K, N) weights."""
    if layout in ("halves", "interleaved"):
        rows = torch.stack([gate.mT, up.mT], -2 if layout == "interleaved" else -3)
        return {"b": target.put(rows.flatten(-3, -2)).mT, "interleaved": layout == "interleaved"}
    # One allocation fixes their order in memory. The rest of it must not be read.
    room = torch.full((5, *gate.mT.shape), torch.nan, dtype=gate.dtype)
    places = (1, 3) if layout == "gate first" else (3, 1)
    room[places[0]], room[places[1]] = gate.mT, up.mT
    room = target.put(room)
    return {"b": room[places[0]].mT, "b_up": room[places[1]].mT}


def joined(gate, up, layout):
    return torch.stack([gate, up], -1 if layout == "interleaved" else -2).flatten(-2)


def check(target, m, n, k, layout, batch=(), **arguments):
    a, gate, up = integers(*batch, m, k), integers(*batch, k, n), integers(*batch, k, n)
    room = target.poisoned(*batch, m + 1, n + 8, dtype=arguments.pop("out_dtype", BF16))
    out = room[..., :m, :n]
    given = weights(target, gate, up, layout)
    api.gemm(target.put(a), **given, activation="reglu", out=out, **arguments)
    expected = torch.full(room.shape, torch.nan, dtype=torch.float64)
    expected[..., :m, :n] = reglu(exact_product(a, gate), exact_product(a, up))
    target.check_equal(room, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["wide", "swapped"])
@pytest.mark.sanitize
def test_every_layout_at_any_n(target, kind, layout):
    """K takes the ring round, so that the edge is loaded into filled stages too."""
    m, k = (136, 160) if kind == "wide" else (19, 800)
    for n in (1, 8, 45, 160, 173):
        check(target, m, n, k, layout, config=config(target, kind))


@pytest.mark.parametrize("layout", ["gate first", "up first", wide("interleaved")])
def test_each_copy_of_a_wide_gate(target, layout):
    """One serves each order of the weights. A third takes alpha, and rows that TMA cannot store."""
    own = config(target, "wide", tile=(64 if target.arch == HOPPER else 256, 192, 32), max_trim=32)
    a, gate, up = integers(70, 64), integers(64, 176), integers(64, 176)
    given = weights(target, gate, up, layout) | {"activation": "reglu", "config": own}
    assert bwkernels.explain(target.put(a), arch=target.arch, **given)._spec.has_usual_gate
    check(target, 70, 176, 64, layout, config=own)
    check(target, 70, 173, 64, layout, config=own)
    out = api.gemm(target.put(a), alpha=-0.5, **given)
    target.check_equal(out, reglu(-0.5 * exact_product(a, gate), -0.5 * exact_product(a, up)))


def test_the_emulator_would_catch_a_load_of_a_row_too_many(target, monkeypatch):
    """A box spans two tensors here, and each of its rows must still lie inside one."""
    if not target.emulated:
        pytest.skip("only the emulator knows where a tensor ends")
    words = call.gated_words
    monkeypatch.setattr(call, "gated_words", lambda *given: [48, *words(*given)[1:]])
    monkeypatch.setattr(memo, "remember", lambda *_: None)
    with pytest.raises(KernelFault, match=r"a read of .* not within the elements of any tensor"):
        check(target, 8, 47, 32, "gate first", config=config(target, "wide"))


@pytest.mark.parametrize("n", [200, 203])
@pytest.mark.parametrize("trim", [32, 96])
def test_trimmed_tiles(target, n, trim):
    check(target, 70, n, 96, "up first", config=config(target, "wide", trim=trim))


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
def test_batches_of_weights(target, batch):
    check(target, 20, 45, 32, "halves", batch, config=config(target, "wide"))
    a, b = integers(2, 3, 20, 32), integers(2, 1, 90, 32).mT
    out = api.gemm(target.put(a), target.put(b), activation="reglu", config=config(target, "wide"))
    target.check_equal(out, reglu(*exact_product(a, b).chunk(2, -1)))


def test_weights_in_two_allocations_and_those_that_must_be_copied(target, monkeypatch):
    a, gate, up = integers(20, 32), integers(45, 32), integers(45, 32)
    ours = [target.put(x) for x in (a, gate, up)]
    spaced = target.put(torch.cat([up, up], 1))[:, :32]
    turned = target.put(up.t().contiguous()).t()

    def run(second, expected_up):
        arguments = {"activation": "reglu", "b_up": second.t(), "config": config(target, "wide")}
        out = api.gemm(ours[0], ours[1].t(), **arguments)
        target.check_equal(
            out, reglu(exact_product(a, gate.t()), exact_product(a, expected_up.t()))
        )
        return api.explain(ours[0], ours[1].t(), target.arch, **arguments).copies

    assert run(ours[2], up) == []
    assert "different strides" in run(spaced, up)[0]
    assert "b_up is copied" in run(turned, up)[0]
    run(ours[1], gate)
    monkeypatch.setattr(gating, "MAX_STRIDE_BYTES", 16)  # As if they lay a terabyte apart.
    run(ours[2], up)


@pytest.mark.parametrize("k", [0, 40])
def test_a_weight_that_is_copied_along_k(target, k):
    a, b = integers(20, k), integers(k, 88)
    arguments = {"activation": "reglu", "config": config(target, "wide")}
    out = api.gemm(target.put(a), target.put(b), **arguments)
    target.check_equal(out, reglu(*exact_product(a, b).chunk(2, -1)))
    (line,) = api.explain(a, b, target.arch, **arguments).copies[-1:]
    assert ("up half" if k else "K is 0") in line


@pytest.mark.parametrize(
    ("kind", "layout", "n"),
    [
        ("plain", "halves", 56),
        ("swapped", "interleaved", 45),
        wide("plain", "interleaved", 45),
        wide("wide", "up first", 173),
        wide("swapped", "up first", 72),
    ],
)
def test_addends_extras_and_further_outputs(target, kind, layout, n):
    """The outputs lie side by side in one buffer."""
    m, k = 72, 256
    a, gate, up = integers(m, k), integers(k, n), integers(k, n)
    biases, cs, rows, columns = integers(2, n), integers(2, m, n), integers(m, 1), integers(n)
    program = Program.of(lambda g, u, r, x, c: (g * r + u * c + x, g, u), 5)
    given = weights(target, gate, up, layout)
    if "b_up" in given:
        given |= {"bias": target.put(biases[0]), "bias_up": target.put(biases[1])}
    else:
        given["bias"] = target.put(joined(*biases, layout))
    outs = target.poisoned(m, 3, n, dtype=F32).unbind(1)
    api.gemm(
        target.put(a), **given, c=target.put(joined(*cs, layout)), alpha=2, beta=-3,
        activation=program, extras=(target.put(rows), 7, target.put(columns)),
        out=outs[0], more_outs=outs[1:], config=config(target, kind),
    )  # fmt: skip
    g, u = (2 * exact_product(a, w) - 3 * cs[i] + biases[i] for i, w in enumerate((gate, up)))
    for out, expected in zip(outs, (g * rows + u * columns + 7, g, u), strict=True):
        target.check_equal(out, expected)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("kind", ["plain", "swapped"])
def test_a_result_that_is_contiguous_along_m(target, kind, dtype):
    a, b = operands(72, 112, 256)
    out = target.poisoned(56, 72, dtype=dtype).t()
    api.gemm(target.put(a), target.put(b), activation="reglu", out=out, config=config(target, kind))
    target.check_equal(out, reglu(*exact_product(a, b).chunk(2, -1)))


OTHER_KERNELS = [
    (HOPPER, {"tile": (128, 256, 64), "cluster": (2, 1), "scheduler": "dynamic"}),
    (HOPPER, {"tile": (128, 192, 64), "cluster": (2, 1), "pingpong": True}),
    (HOPPER, {"tile": (128, 128, 64), "cluster": (1, 2), "swap_ab": True, "max_trim": 88}),
    (HOPPER, {"tile": (128, 128, 64), "cluster": (4, 1), "max_trim": 64, "trim": 64}),
    (HOPPER, {"tile": (192, 128, 64), "swap_ab": True}),
    (HOPPER, {"tile": (128, 64, 64), "split_k": 4, "max_trim": 32, "trim": 32}),
    (HOPPER, {"tile": (128, 128, 64), "stream_k": True}),
    (BLACKWELL, {"tile": (512, 256, 64), "cluster": (2, 1)}),
    (BLACKWELL, {"tile": (256, 256, 64), "cluster": (2, 2), "mixed_clusters": True}),
    (
        BLACKWELL,
        {"tile": (256, 64, 64), "cluster": (2, 2), "mixed_clusters": True, "swap_ab": True},
    ),
    (BLACKWELL, {"tile": (128, 64, 128), "cluster": (2, 1), "use_2cta": True}),
    (BLACKWELL, {"tile": (64, 16, 128), "swap_ab": True, "split_k": 4, "max_trim": 8}),
    (BLACKWELL, {"tile": (32, 64, 64), "weight_stationary": True, "swap_ab": True}),
]


@pytest.mark.wide
@pytest.mark.parametrize(("target", "fields"), OTHER_KERNELS, indirect=["target"])
def test_other_kernels(target, fields):
    for n in (328, 333):
        check(target, 264, n, 1024, "up first", config=GemmConfig(**{"swap_ab": False} | fields))


@pytest.mark.wide
@pytest.mark.parametrize("m", [1, 16, 520])
@pytest.mark.parametrize("name", ["swiglu", "saving"])
def test_the_kernels_that_a_call_chooses(target, m, name):
    a, gate, up = integers(m, 512), integers(512, 1000) / 16, integers(512, 1000)
    g, u = exact_product(a, gate), exact_product(a, up)
    given = weights(target, gate, up, "gate first")
    if name == "swiglu":
        out = api.gemm(target.put(a), **given, activation="swiglu")
        target.check_close(out, torch.nn.functional.silu(g) * u)
    else:
        saved = target.poisoned(m, 2, 1000)
        out = api.gemm(target.put(a), **given, activation=SAVING, more_outs=saved.unbind(1))
        target.check_equal(out, g * u - g)
        target.check_equal(saved, torch.stack([g, u], 1))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("format", "both", "layout"),
    [
        ("int8_row", False, "halves"),
        ("fp8", False, "pair"),
        ("fp8_row", True, "pair"),
        ("mxfp8", True, "halves"),
        ("nvfp4", True, "interleaved"),
        ("mxfp6", True, "halves"),
    ],
)
def test_quantized_weights(target, format, both, layout):
    if target.arch == HOPPER and format.startswith(("mx", "nv")):
        pytest.skip("block scales need Blackwell")
    # Rows of very different sizes show a scale that goes with the wrong one.
    x, w = torch.randn(20, 256), torch.randn(2 * 77, 256) * 2.0 ** torch.randint(-3, 4, (154, 1))
    parts = w.chunk(2) if layout == "pair" else [w]
    a = bwkernels.quantize(target.put(x), format) if both else target.put(x.bfloat16())
    quantized = [bwkernels.quantize(target.put(part), format) for part in parts]
    given = dict(zip(("b", "b_up"), (q.t() for q in quantized), strict=False))
    out = api.gemm(
        a, **given, activation="reglu", interleaved=layout == "interleaved", out_dtype=F32
    )
    rows = torch.cat([q.dequantize() for q in quantized])
    product = exact_product(a.dequantize() if both else a, rows.t())
    gate, up = (
        product.unflatten(-1, (-1, 2)).unbind(-1)
        if layout == "interleaved"
        else product.chunk(2, -1)
    )
    target.check_close(out, reglu(gate, up), rtol=1e-2, atol=20 if both else 0.1)


@pytest.mark.parametrize("arch", ARCHS)
def test_gating_keeps_every_default_kernel_and_its_multicast(arch):
    plain = Signature(BF16, BF16, BF16)
    gated = Signature(BF16, BF16, BF16, fusion=Fusion(activation="swiglu", gated="n"))
    listed, kernels = default_kernels(arch, gated), kernels_for(Demands(arch, gated))
    assert len(listed) == len(default_kernels(arch, plain))
    for config, (ours, _) in zip(listed, kernels, strict=True):
        ((theirs, _),) = kernels_for(Demands(arch, plain, config))
        assert (ours.a.loaders, ours.b.loaders) == (theirs.a.loaders, theirs.b.loaders)
        assert not ours.spills


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"b": meta(8, 7)}, ValueError, "must be .*2N"),
        ({"b": meta(8)}, ValueError, "must be .*2N"),
        ({"b_up": meta(8, 5)}, ValueError, "b_up must have b's shape"),
        ({"b_up": meta(8, 6, dtype=torch.float16)}, TypeError, "b and b_up must have the same"),
        ({"b_up": 1}, TypeError, "b_up"),
        ({"b_up": meta(8, 6), "interleaved": True}, ValueError, "interleaved=True needs one"),
        ({"b_up": meta(8, 6), "activation": "relu"}, ValueError, "b_up needs a gated"),
        ({"interleaved": True, "activation": None}, ValueError, "interleaved needs a gated"),
        ({"bias": meta(3)}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": meta(6), "bias_up": meta(3)}, ValueError, r"bias must have shape \(3,\)"),
        ({"bias": meta(3), "bias_up": meta(6)}, ValueError, r"bias_up must have shape \(3,\)"),
        ({"bias_up": meta(3)}, ValueError, "bias_up needs a bias"),
        ({"c": meta(4, 3)}, ValueError, "c of shape .* the product's"),
        ({"out": meta(4, 6)}, ValueError, r"out must have shape \(4, 3\)"),
        ({"extras": (1.0,)}, ValueError, "extras has 1"),
        ({"config": GemmConfig(tile=(128, 24, 64))}, ValueError, "n must be a multiple of 16"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    given = {"a": meta(4, 8), "b": meta(8, 6), "activation": "swiglu"} | arguments
    with pytest.raises(error, match=words):
        api.explain(**given, arch=HOPPER)


def test_an_empty_result_has_the_halved_shape_and_a_plan():
    arguments = {"a": meta(0, 8), "b": meta(8, 6), "activation": SAVING}
    assert api.gemm(**arguments, more_outs=(meta(0, 3),) * 2).shape == (0, 3)
    assert api.explain(**arguments, more_outs=(meta(0, 3),) * 2).config.tile


def test_a_gated_product_is_tuned_apart_from_the_plain_one():
    names = None, "silu", "swiglu"
    plain, same, gated = (
        api.explain(meta(4, 8), meta(8, 16), activation=x).tuning_key for x in names
    )
    assert plain == same != gated
