"""Under `torch.compile`, three layers that read the same few rows take one launch."""

import pytest
import torch
import torch._inductor.config
from torch import nn

import bwkernels
from bwkernels.gemm import api
from bwkernels.pytorch.warm_up import needed_kernels
from bwkernels.runtime.device import flagship
from tests.support import ARCHS, HOPPER, exact_product, integers, wide

K = 128
pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Projections(nn.Module):
    def __init__(self, widths=(256, 128, 128), biases=(False,) * 3, **options):
        super().__init__()
        pairs = zip(widths, biases, strict=True)
        self.layers = nn.ModuleList(nn.Linear(K, n, x, dtype=torch.bfloat16) for n, x in pairs)
        for parameter in self.parameters():
            parameter.detach().copy_(integers(*parameter.shape))
        bwkernels.convert(self, **options)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Rewritten(Exception):
    """Ends a compile once the graph is final, since generating its code takes long."""


def operators(function, *inputs, **options):
    seen = []

    def note(graph):
        names = (str(node.target).split(".") for node in graph.nodes)
        seen.extend(name[1] for name in names if name[0] == "bwkernels")
        raise Rewritten

    patch = torch._inductor.config.patch(post_grad_custom_post_pass=note, fx_graph_cache=False)
    with patch, torch.no_grad(), pytest.raises(Exception, match="Rewritten"):
        torch.compile(function, fullgraph=True, **options)(*inputs)
    return seen


@pytest.mark.parametrize(
    ("target", "has_bias"),
    [(HOPPER, True), wide(HOPPER, False), wide(ARCHS[0], True)],
    indirect=["target"],
)
def test_the_results_are_those_of_the_layers(target, has_bias):
    if target.precompiling:
        return bwkernels.warm_up(Projections(biases=(has_bias,) * 3), 1, arch=target.arch)
    model, x = Projections(biases=(has_bias,) * 3).to(target.device), target.put(integers(2, 3, K))
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        results = torch.compile(model, fullgraph=True)(x)
    for found, layer in zip(results, model.layers, strict=True):
        assert found.is_contiguous()
        target.check_equal(
            found, exact_product(x, layer.weight.t()) + (layer.bias if has_bias else 0)
        )
    assert not target.emulated or len(target.run.launches) == 1


@pytest.mark.parametrize(
    ("layers", "rows", "expected"),
    [
        ({}, 64, ["stacked_gemm"]),
        ({"widths": (128,) * 4, "biases": (False,) * 4}, 1, ["stacked_gemm", "gemm"]),
        ({}, 65, ["gemm"] * 3),
        ({"widths": (256, 128, 64)}, 8, ["gemm"] * 3),
        ({"widths": (128, 128), "biases": (False,) * 2}, 8, ["gemm"] * 2),
        ({"biases": (True, False, True)}, 8, ["gemm"] * 3),
        ({"batch_invariant": True}, 8, ["gemm"] * 3),
    ],
)
def test_which_layers_are_joined(layers, rows, expected):
    assert operators(Projections(**layers), integers(rows, K)) == expected


def test_a_symbolic_size_and_a_weight_that_the_graph_changes_keep_them_apart():
    model = Projections()
    assert operators(model, integers(8, K), dynamic=True) == ["gemm"] * 3

    def with_an_update(x):
        q, k, v = model.layers
        v.weight.add_(q(x).sum())
        return k(x), v(x)

    assert operators(with_an_update, integers(8, K)) == ["gemm"] * 3


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_warm_up_covers_them(arch, has_bias):
    model, used = Projections(biases=(has_bias,) * 3).to("meta"), set()
    needed = needed_kernels(model, 1, False, flagship(arch))
    empty = model.layers[0].weight.new_empty
    with bwkernels.runtime.targets.on_meta(flagship(arch), used.add), torch.no_grad():
        for rows, n, k in ((1, 128, 64), (8, 4096, 4096), (64, 1024, 16384), (33, 16384, 512)):
            bias = empty(3 * n) if has_bias else None
            torch.ops.bwkernels.stacked_gemm(empty(rows, k), [empty(n, k).t()] * 3, bias)
    assert len(used) > 1 and used <= needed
    pair = Projections((128, 128), (has_bias,) * 2)
    assert not any(x.signature.stacked for x in needed_kernels(pair, 1, False, flagship(arch)))


QUANTIZED = [
    {"weights": "int4"},
    {"weights": "nvfp4"},
    {"weights": "fp8_row", "activations": "fp8_row"},
    {"weights": "fp8_block", "activations": "fp8_group"},
]


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
@pytest.mark.parametrize("options", [QUANTIZED[-1], *map(wide, QUANTIZED[:-1])])
def test_quantized_layers_give_the_results_that_they_give_apart(target, options):
    model = Projections(biases=(True,) * 3, **options).to(target.device)
    if target.precompiling:
        return bwkernels.warm_up(model, 6, arch=target.arch)
    x = target.put(integers(2, 3, K))
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        results = torch.compile(model, fullgraph=True)(x)
        assert not target.emulated or len(target.run.launches) == 1  # A CPU quantizes by itself.
        for found, expected in zip(results, model(x), strict=True):
            target.check_close(found, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(
    ("layers", "rows", "expected"),
    [
        (QUANTIZED[0], 64, ["stacked_quantized_gemm"]),
        (QUANTIZED[1], 1, ["stacked_quantized_gemm"]),
        (QUANTIZED[2], 8, ["quantize", "stacked_quantized_gemm"]),
        (QUANTIZED[3], 65, ["quantize", *["quantized_gemm"] * 3]),
        (QUANTIZED[0] | {"widths": (256, 128, 64)}, 8, ["quantized_gemm"] * 3),
        (QUANTIZED[0] | {"max_sms": 8}, 8, ["quantized_gemm"] * 3),
    ],
)
def test_which_quantized_layers_are_joined(layers, rows, expected):
    assert operators(Projections(**layers), integers(1, rows, K)) == expected


def test_layers_in_different_formats_stay_apart():
    model = Projections(**QUANTIZED[0])
    model.layers[1] = Projections(weights="mxfp4").layers[1]
    assert operators(model, integers(8, K)) == ["quantized_gemm"] * 3


def test_an_input_is_quantized_again_if_it_differs_or_if_the_caller_gets_the_result():
    weight = bwkernels.quantize(integers(128, K), "fp8_row")

    def product(x, format="fp8_row"):
        return bwkernels.linear(bwkernels.quantize(x, format), weight)

    def returned(x):
        return product(x), bwkernels.quantize(x, "fp8_row").stored.data

    x = integers(K, K)
    assert operators(lambda x: (product(x), product(x)), x).count("quantize") == 1
    assert operators(lambda x: (product(x), product(x.t())), x).count("quantize") == 2
    assert operators(lambda x: (product(x), product(x, "fp8")), x).count("quantize") == 2
    assert operators(lambda x: (product(x), product(x.add_(1))), x).count("quantize") == 2
    assert operators(returned, x).count("quantize") == 2


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("options", QUANTIZED)
def test_warm_up_covers_quantized_ones(arch, options):
    needed, used = (
        needed_kernels(Projections(**options).to("meta"), 1, False, flagship(arch)),
        set(),
    )
    for rows, n, k in ((1, 128, 128), (8, 4096, 4096), (64, 1024, 16384), (33, 16384, 512)):
        x, w = (torch.empty(count, k, dtype=torch.bfloat16, device="meta") for count in (rows, n))
        a = bwkernels.quantize(x, options["activations"]) if "activations" in options else x
        b = bwkernels.quantize(w, options["weights"]).t()
        used.add(api.explain(a, b, arch, b_rest=(b, b), out_dtype=x.dtype)._spec)
    assert len(used) > 1 and used <= needed
