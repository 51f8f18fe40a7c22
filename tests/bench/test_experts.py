"""`bwkernels sweep --experts`."""

import dataclasses

import pytest
import torch

import bwkernels
from bwkernels import cli
from bwkernels.bench import experts, experts_report, layer_race
from bwkernels.bench.experts import GROUPED, MOE, SKEWED, SONIC, UNIFORM, Experts
from bwkernels.bench.layer_race import Entry
from bwkernels.bench.layers import COMPILED, EAGER, OURS
from bwkernels.cli.experts import chosen_layers
from bwkernels.runtime.device import flagship, gpu
from tests.support import HOPPER, wide

SMALL = Experts(MOE, SKEWED, "small", 12, 32, 32, 4, 2, backward=True)
PRODUCT = dataclasses.replace(SMALL, kind=GROUPED, backward=False)


def of_suite(kind, tokens, routing=UNIFORM):
    return next(x for x in chosen_layers([kind, routing, "qwen3-30b-a3b"]) if x.tokens == tokens)


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
@pytest.mark.parametrize("layer", [SMALL, wide(PRODUCT)], ids=str)
def test_ours_agrees_with_eager_and_a_wrong_result_does_not(target, layer):
    inputs = layer.inputs(torch.bfloat16, target.device)
    ours = layer.step(layer.forward_of(OURS), *inputs)
    assert len(ours) == (5 if layer.backward else 1)
    if not target.precompiling:
        eager = layer.step(layer.forward_of(EAGER), *inputs)
        assert layer_race.agrees(ours, eager)
        assert not layer_race.agrees((*ours[:-1], ours[-1] * 1.05), eager)
    if target.on_gpu:
        entries = layer_race.measure(layer, [OURS], torch.bfloat16, gpu(0), 0.01)
        assert all(entry.status == "ok" and entry.seconds > 0 for entry in entries.values())


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
@pytest.mark.parametrize(
    ("kind", "format"),
    [
        (MOE, "int4_weights"),
        *(wide(GROUPED, format) for format in experts.FORMATS),
        wide(MOE, "fp8_block"),
    ],
)
def test_quantized_experts_race_their_own_values_in_bfloat16(target, kind, format):
    layer = Experts(kind, SKEWED, "small", 4, 128, 128, 4, 2, format=format)
    inputs = layer.inputs(torch.bfloat16, target.device)
    weights = inputs[1:3] if kind == MOE else inputs[1:2]
    assert all(isinstance(weight, bwkernels.QuantizedTensor) for weight in weights)
    ours = layer.step(layer.forward_of(OURS), *inputs)
    if not target.precompiling:
        eager = layer.step(layer.forward_of(EAGER), *inputs)
        assert layer_race.agrees(ours, eager, layer_race.tolerance_of(layer))
        assert not layer_race.agrees([ours[0] * 1.1], eager, layer_race.tolerance_of(layer))


def test_the_floor_counts_the_bytes_of_the_format():
    plain = of_suite(MOE, 1)
    narrow = dataclasses.replace(plain, format="int4_weights")
    assert plain.weight_bytes(torch.bfloat16, 0) == 4 * narrow.weight_bytes(torch.bfloat16, 0)


def test_skewed_routing_gives_a_few_experts_half_of_the_rows():
    for routing, share in ((UNIFORM, 8 / 128), (SKEWED, 0.5)):
        index = of_suite(MOE, 2048, routing).index(0)
        assert all(len(set(row)) == 8 for row in index.tolist())
        busiest = index.flatten().bincount().topk(8).values.sum() / index.numel()
        assert busiest == pytest.approx(share, abs=0.02)


def test_the_kernels_are_known_before_anything_runs():
    chosen = chosen_layers(["gpt-oss-20b", UNIFORM])
    assert len(chosen) == 4 and len(experts.suite()) == 44
    assert len(layer_race.kernels_of(chosen, torch.bfloat16, flagship(HOPPER))) >= 8


def test_the_report_has_every_figure():
    product, decoding, training = of_suite(GROUPED, 1), of_suite(MOE, 1), of_suite(MOE, 16384)
    results = {
        product: {EAGER: Entry("ok", 3e-5), OURS: Entry("ok", 2e-5)},
        of_suite(GROUPED, 32): {EAGER: Entry("ok", 2e-5), OURS: Entry("ok", 3e-5)},
        decoding: {EAGER: Entry("ok", 1e-4), OURS: Entry("ok", 5e-5), SONIC: Entry("failed")},
        training: {EAGER: Entry("ok", 0.02), OURS: Entry("ok", 0.008), COMPILED: Entry("ok", 0.01)},
    }
    text = experts_report.report(results, torch.bfloat16, flagship(HOPPER), markdown=False)
    figures = [line.split(UNIFORM)[1].split() for line in text.splitlines()[-5:]]
    assert figures == [
        ["1.000", "1.000"],
        ["1.000", "0.667"],
        ["186", "464", "371"],  # 3.71 TFLOP.
        ["0.400", "1.250", "0.800"],
        ["25%", "50%", "failed"],  # 75 MB take 25 µs.
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--experts llama", "takes any of grouped_mm, moe, uniform"),
        ("--experts --layers", "leave out --layers"),
        ("--experts --suite", "shapes of its own"),
        ("--experts --dtype fp16", "only --dtype bf16"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, words, capsys):
    assert cli.main(["sweep", *flags.split()]) == 2
    assert words in capsys.readouterr().err
