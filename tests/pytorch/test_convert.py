"""`convert` and its report. It must claim only what reaches our kernels, and break nothing."""

import copy
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import bwkernels
from bwkernels.pytorch.modules import Linear
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.pytorch.support import autocast, draw
from tests.support import HOPPER


def layer(target, k=16, n=16, kind=nn.Linear, **options):
    module = kind(k, n, **options).to(target.device, torch.bfloat16)
    for parameter in module.parameters():
        parameter.data = draw(target, *parameter.shape)
    return module


def on_meta(*modules):
    return nn.Sequential(*modules).to("meta", torch.bfloat16)


def meta_input(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(function, *inputs):
    """The kernels that a call on meta tensors launches."""
    specs = []
    with targets.on_meta(flagship(HOPPER), specs.append):
        function(*inputs)
    return specs


def count_launches(target, function, *inputs):
    """The result of a real call, and the number of our kernels that it launched."""
    if target.precompiling:
        function(*inputs)
        pytest.skip("only compiling")
    if target.emulated:
        before = len(target.run.launches)
        return function(*inputs), len(target.run.launches) - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = function(*inputs)
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    return result, sum("bwkernels_sm" in event.name for event in on_gpu)


def tiny_llama(transformers, **changes):
    sizes = dict(vocab_size=104, hidden_size=32, intermediate_size=48, num_hidden_layers=3)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, **changes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def test_the_report_of_a_llama():
    model = tiny_llama(pytest.importorskip("transformers"))
    report = bwkernels.convert(model, skip=["lm_head", "*.layers.1.mlp"], max_sms=100)

    mlp = [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    assert list(report.skipped) == [*mlp, "lm_head"] and len(report.converted) == 3 * 8 - 4
    assert report.converted["model.layers.2.mlp.up_proj"] == "bwkernels.Linear(max_sms=100)"
    attention, feed_forward, head = 4 * 32 * 32, 3 * 32 * 48, 104 * 32
    whole = 3 * attention + 3 * feed_forward + head
    assert report.share == (whole - feed_forward - head) / whole
    rows = [line.split()[:2] for line in str(report).splitlines() if line.startswith("model")]
    assert ["model.layers.*.self_attn.q_proj", "3"] in rows and len(rows) == 8 + 3
    assert ["model.layers.*.mlp.up_proj", "2"] in rows and [
        "model.layers.1.mlp.up_proj",
        "1",
    ] in rows


def test_the_latest_call_holds():
    model = on_meta(nn.Linear(16, 16), nn.Linear(16, 16))
    assert bwkernels.convert(model, use_2cta=True) == bwkernels.convert(model, use_2cta=True)
    assert [spec.cluster_size % 2 for spec in launches(model, meta_input(8, 16))] == [0, 0]
    report = bwkernels.convert(model, skip="1", use_2cta=False)
    assert list(report.skipped) == ["1"] and type(model[1]) is nn.Linear
    assert [spec.cluster for spec in launches(model, meta_input(8, 16))] == [(1, 1)]


@pytest.mark.parametrize("convert", [bwkernels.convert, bwkernels.replace_linears])
def test_the_options_reach_each_product(convert):
    model, x = on_meta(nn.Linear(8192, 64, bias=False)), meta_input(8, 8192)
    convert(model)
    assert launches(model, x)[0].split_k > 1
    for options in ({"batch_invariant": True}, {"max_sms": 1}):
        convert(model, **options)
        for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert launches(clone, x)[0].split_k == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": "int5"}, ValueError, "weights must name a format"),
        ({"fuse_loss": True}, ValueError, "fuse_loss must be False"),
        ({"skip": [3]}, TypeError, "skip must hold patterns"),
        ({"skip": None}, TypeError, "skip must hold patterns"),
        ({"max_sms": 0}, ValueError, "max_sms"),
        ({"use_2cta": "yes"}, TypeError, "use_2cta"),
        ({"use_2cta": True, "max_sms": 1}, ValueError, "max_sms=1 contradicts"),
        ({"tile": 3}, TypeError, "tile"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    model = on_meta(nn.Linear(16, 16))
    with pytest.raises(error, match=message):
        bwkernels.convert(model, **arguments)
    assert type(model[0]) is nn.Linear


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'q_proj' in skip matches no module"):
        bwkernels.convert(on_meta(nn.Linear(16, 16)), skip=["q_proj"])


def test_tied_weights_count_once_and_other_matrices_count_against_the_share():
    model = on_meta(nn.Embedding(8, 16), *(nn.Linear(16, 8) for _ in "ab"), nn.RNN(8, 8))
    model[1].weight = model[2].weight = model[0].weight
    report = bwkernels.convert(model)
    assert report.share == 8 * 16 / (8 * 16 + 2 * 8 * 8) and list(report.skipped) == ["3"]
    assert bwkernels.convert(model, skip="2").share == 0 == bwkernels.convert(nn.ReLU()).share


def test_gpt2_is_reached_in_full(target):
    transformers = pytest.importorskip("transformers")
    from transformers.pytorch_utils import Conv1D

    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config).bfloat16()
    report = bwkernels.convert(model)
    assert report.share == 1 and not report.skipped
    assert report.converted["transformer.h.1.mlp.c_fc"] == "bwkernels.Conv1D"
    assert model.lm_head.weight is model.transformer.wte.weight

    stock, x = layer(target, 24, 16, Conv1D), draw(target, 2, 4, 16)
    ours = copy.deepcopy(stock)
    for options in ({}, {"max_sms": 64}):
        bwkernels.convert(ours, **options)
        y, count = count_launches(target, pickle.loads(pickle.dumps(ours)), x)
        target.check_equal(y, stock(x))
        assert count == 1


class Seeded(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_is_taken_unless_it_has_its_own_forward():
    model = on_meta(Seeded(16, 16), Doubled(16, 16))
    report = bwkernels.convert(model)
    assert list(report.converted) == ["0"] and "forward of its own" in report.skipped["1"]
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(clone[0], Seeded) and len(launches(clone, meta_input(8, 16))) == 1
    bwkernels.convert(model, skip="0")
    assert type(model[0]) is Seeded


class Respelled(nn.Linear):
    """As Falcon's layers are."""

    def forward(self, input):
        y = input @ self.weight.T
        return y if self.bias is None else y + self.bias


@pytest.mark.parametrize("bias", [True, False])
def test_a_subclass_that_only_respells_the_product_is_taken(target, bias):
    model, x = layer(target, kind=Respelled, bias=bias), draw(target, 8, 16)
    expected = model(x)
    assert type(bwkernels.replace_linears(model)) is Respelled
    assert bwkernels.convert(model).share == bwkernels.convert(model).share == 1
    y, count = count_launches(target, pickle.loads(pickle.dumps(model)), x)
    target.check_equal(y, expected)
    assert count == 1
    bwkernels.convert(model, skip="*")
    assert type(model) is Respelled


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, input: input @ self.weight + self.bias,
        lambda self, input: input @ self.weight.T,
        lambda self, input: input @ self.weight.T - self.bias,
        lambda self, input: F.linear(input, 2 * self.weight, self.bias),
        lambda self, input: F.linear(input, self.weight, self.bias if self.in_features else None),
        lambda self, x: F.linear(x, self.weight, self.bias),  # A caller may write `layer(x=...)`.
    ],
)
def test_a_subclass_that_may_compute_something_else_is_left(forward):
    model = on_meta(type("Other", (nn.Linear,), {"forward": forward})(16, 16))
    assert "forward of its own" in bwkernels.convert(model).skipped["0"]


def test_parametrized_and_pruned_layers():
    model = nn.Sequential(parametrizations.spectral_norm(nn.Linear(16, 16)), nn.Linear(16, 16))
    prune.identity(model[1], "weight")
    state = copy.deepcopy(model.bfloat16().state_dict())
    model[1].weight = model[1].weight.bfloat16()  # Pruning leaves this copy out of a cast.
    assert bwkernels.convert(model).share == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    parametrize.remove_parametrizations(model[0], "weight")
    assert len(launches(model.to("meta"), meta_input(8, 16))) == 2


@pytest.mark.parametrize("convert", [bwkernels.convert, bwkernels.replace_linears])
def test_a_forward_on_the_instance_is_left(convert):
    model = on_meta(nn.Linear(16, 16))
    model[0].forward = lambda x: F.linear(x, model[0].weight)
    convert(model)
    assert type(model[0]) is nn.Linear
    assert "replaced on the instance" in bwkernels.convert(model).skipped["0"]


@pytest.mark.parametrize("hooks", ["offloading", "removed", "added later"])
def test_layers_under_accelerates_hooks_reach_us(target, hooks):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(layer(target)), draw(target, 8, 16)
    expected = model(x)
    if hooks == "added later":
        bwkernels.convert(model)
    if not target.precompiling:
        accelerate.cpu_offload(model, target.device)
    if hooks == "removed":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert list(bwkernels.convert(model).converted) == ["0"]
    y, count = count_launches(target, model, x)
    target.check_equal(y, expected)
    assert count == 1


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.checked, self.both = (nn.Linear(16, 16) for _ in "abc")

    def forward(self, x):
        x = self.both(self.score(x)) @ self.both.weight
        return self.get_submodule("checked")(x.to(self.checked.weight.dtype))

    def score(self, x):
        return F.linear(x, self.gate.weight, self.gate.bias)


def test_a_layer_that_its_parent_never_calls_is_left():
    model = on_meta(Router(), nn.MultiheadAttention(16, 2))
    report = bwkernels.convert(model)
    assert list(report.skipped) == ["0.gate", "1", "1.out_proj"]
    assert "Router multiplies by its weight" in report.skipped["0.gate"]
    assert len(launches(model[0], meta_input(8, 16))) == len(report.converted) == 2
    assert "not where Router uses its weight" in report.converted["0.both"]
    assert report.converted["0.checked"] == "bwkernels.Linear"

    model[0].forward = types.MethodType(
        lambda self, x: self.checked(x @ self.both.weight), model[0]
    )
    assert list(bwkernels.convert(model).converted) == ["0.checked"]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_in_inference_reaches_us(target, padded):
    if target.precompiling:
        pytest.skip("needs no kernel of its own")
    block = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(block, 1).to(target.device, torch.bfloat16).eval()
    x = torch.randn(2, 4, 16).to(target.device, torch.bfloat16)
    lengths = torch.tensor([[4], [2]], device=target.device)
    mask = torch.arange(4, device=target.device) >= lengths if padded else None
    with torch.no_grad():
        expected, report = model(x, None, mask), bwkernels.convert(model)
        y, count = count_launches(target, model, x, None, mask)
    assert count == len(report.converted) == 2
    target.check_close(y, expected, rtol=0, atol=0.06)


def test_a_jagged_input(target):
    if target.precompiling:
        pytest.skip("needs no kernel of its own")
    model = layer(target)
    x = torch.nested.nested_tensor([draw(target, 3, 16), draw(target, 5, 16)], layout=torch.jagged)
    expected = model(x)
    y, count = count_launches(target, bwkernels.replace_linears(model), x)
    assert count == 1 and y.shape == expected.shape
    target.check_equal(y.values(), expected.values())


@pytest.mark.parametrize("order", ["quantize first", "convert first"])
def test_torchao_weights_stay_with_torchao(order):
    quantization = pytest.importorskip("torchao.quantization")
    stock, x = nn.Sequential(nn.Linear(32, 32)).bfloat16(), torch.randn(4, 32).bfloat16()
    model = copy.deepcopy(stock)
    quantization.quantize_(stock, quantization.Int8WeightOnlyConfig())
    if order == "convert first":
        bwkernels.convert(model)
        with pytest.warns(UserWarning, match="goes back to PyTorch"):
            quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    else:
        model = bwkernels.replace_linears(copy.deepcopy(stock))
    assert torch.equal(model(x), stock(x))
    assert "tensor subclass" in bwkernels.convert(model).skipped["0"]


def test_pefts_float32_adapters_stay_with_pytorch(target):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(layer(target)), config), draw(target, 8, 16)
    expected, report = model(x), bwkernels.convert(model)
    assert list(report.converted) == ["base_model.model.0.base_layer"]
    assert ["float32" in reason for reason in report.skipped.values()] == [True, True]
    y, count = count_launches(target, model, x)
    target.check_equal(y, expected)
    assert count == 1


def test_a_float32_model_is_claimed_only_under_autocast_and_always_runs(target):
    model, x = layer(target).float(), draw(target, 8, 16, dtype=torch.float32)
    expected = model(x)
    assert "under autocast" in bwkernels.convert(model).skipped[""]
    for enabled in (True, False):
        with autocast(target, enabled=enabled):
            assert bwkernels.convert(copy.deepcopy(model)).share == enabled
            y, count = count_launches(target, model, x)
        target.check_equal(y, expected)
        assert count == enabled


@pytest.mark.parametrize("lowered", [False, True])
def test_a_float32_model_compiles_whole(lowered):
    model, graphs = bwkernels.replace_linears(nn.Linear(16, 16, device="meta")), []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=lowered):
        compiled(meta_input(8, 16, dtype=torch.float32))
    assert ("bwkernels" in graphs[0].code) == lowered


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Linear(8, 8, dtype=torch.float64), "torch.float64"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "torch.complex64"),
        (lambda: nn.LazyLinear(8), "run the model once"),
    ],
)
def test_a_layer_that_we_cannot_run_keeps_working(make, reason):
    model = make()
    assert reason in bwkernels.convert(model).skipped[""]
    assert model(torch.ones(2, 8, dtype=model.weight.dtype)).shape == (2, 8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_layer_on_the_cpu_of_a_split_model_is_left():
    model = nn.Sequential(nn.Linear(8, 8, device="cuda"), nn.Linear(8, 8)).bfloat16()
    report = bwkernels.convert(model)
    assert list(report.converted) == ["0"] and "runs on cpu" in report.skipped["1"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(target):
    model, x = nn.Sequential(layer(target)), draw(target, 8, 16)
    expected, file = model(x), io.BytesIO()
    scripted = torch.jit.script(bwkernels.replace_linears(model, max_sms=64))
    if not target.precompiling:
        torch.jit.save(scripted, file)
        scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    y, count = count_launches(target, scripted, x)
    target.check_equal(y, expected)
    assert count == 1


def test_a_layer_pickled_before_it_had_settings_still_runs():
    model = on_meta(nn.Linear(16, 16))
    model[0].__class__ = Linear
    assert b"bwkernels.pytorch.modules" in (saved := pickle.dumps(model))
    assert len(launches(pickle.loads(saved), meta_input(8, 16))) == 1
