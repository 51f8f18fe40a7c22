"""`convert` and `warm_up` on layers of experts: those of transformers, and recognised ones."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bwkernels
from bwkernels.cli import main, precompile
from bwkernels.gemm import api
from bwkernels.pytorch import warm_up
from bwkernels.pytorch.conversion.experts import forms
from bwkernels.runtime import cache, targets
from bwkernels.runtime.device import flagship
from tests.pytorch.support import autocast
from tests.support import ARCHS, BLACKWELL, HOPPER, child_environment, wide

transformers = pytest.importorskip("transformers", minversion="5")

H, WIDTH, E = 32, 32, 4
COMMON = {
    "hidden_size": H,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 32,
    "initializer_range": 0.2,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
FAMILIES = {
    "mixtral": {"num_local_experts": E},
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": WIDTH},
    "olmoe": {"num_experts": E},
    "deepseek_v3": {
        "n_routed_experts": E,
        "moe_intermediate_size": WIDTH,
        "first_k_dense_replace": 0,
        **dict.fromkeys(("n_group", "topk_group"), 1),
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 16),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
    },
    # Its default leaves the attention's scores unscaled, which magnifies each rounding.
    "granitemoe": {"num_local_experts": E, "attention_multiplier": 0.25},
    "gpt_oss": {"num_local_experts": E, "head_dim": 16, "swiglu_limit": 1.0},
    "llama4_text": {"num_local_experts": E, "head_dim": 16, "intermediate_size_mlp": WIDTH},
    "jetmoe": {"num_local_experts": E, "kv_channels": 16, "num_attention_heads": 4},
}
DENSE = ("*.self_attn", "lm_head")  # Leaving these spares a test their kernels.


def build(family, device="meta", dtype=torch.bfloat16, implementation=None, **changes):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    chosen = {"experts_implementation": implementation} if implementation else {}
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **chosen)
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            nn.init.normal_(parameter, std=0.5)
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def step(model, tokens):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def skip_without_values(target):
    if target.precompiling:
        pytest.skip("the stock model's routing needs values")
    pytest.importorskip("cutlass", reason="its kernels cannot be compiled ahead")


@pytest.fixture
def layers_run(monkeypatch):
    """The options of each call of `moe` that a module makes from here on."""
    calls, original = [], forms.moe

    def record(*arguments, **options):
        calls.append(options)
        return original(*arguments, **options)

    monkeypatch.setattr(forms, "moe", record)
    return calls


DEFAULT_CASES = (HOPPER, "mixtral"), (HOPPER, "qwen3_moe")


@pytest.mark.parametrize(
    ("target", "family"),
    [
        case if case in DEFAULT_CASES else wide(*case)
        for case in ((arch, family) for arch in ARCHS for family in FAMILIES)
    ],
    indirect=["target"],
)
def test_loss_and_gradients_agree_with_the_stock_model(target, family, layers_run):
    if family == "jetmoe":  # Its attention has experts too, which stay with PyTorch.
        skip_without_values(target)
    stock = build(family, "cpu").to(target.device)
    ours = copy.deepcopy(stock)
    # With the same attention both routers get the same bits, and so choose the same experts.
    attention = ("*.self_attention", "lm_head") if family == "jetmoe" else DENSE
    report = bwkernels.convert(ours, skip=attention)
    tokens = torch.randint(1, 32, (2, 6)).to(target.device)
    found = step(ours, tokens)
    assert len(layers_run) == 1 or "bwkernels.grouped_mm" in report.converted.values()
    if not target.precompiling:
        assert max(map(distance, found, step(stock, tokens))) < 0.03


@pytest.mark.parametrize("target", [BLACKWELL, wide(HOPPER)], indirect=True)
def test_the_implementation_can_be_named_without_convert(target, layers_run):
    skip_without_values(target)
    model = build("gpt_oss", "cpu", implementation="bwkernels").to(target.device)
    (experts,), x = experts_of(model), torch.randn(5, H).to(target.device, torch.bfloat16)
    weights, index = torch.rand(5, E).to(x).topk(2)
    with torch.no_grad():
        found = experts(x, index, weights)
        model.set_experts_implementation("eager")
        assert distance(found, experts(x, index, weights)) < 0.02 and len(layers_run) == 1


@pytest.mark.wide
def test_the_name_is_registered_when_transformers_is_imported_later():
    program = (
        "import bwkernels, sys; assert 'transformers' not in sys.modules; "
        "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as all; "
        "print('bwkernels' in all)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=child_environment())
    assert output == b"True\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_convert_takes_all_but_some_routers(family):
    model = build(family)
    keys, parameters = list(model.state_dict()), list(model.parameters())
    for _ in range(2):
        report = bwkernels.convert(model)
        assert report.share > 0.95
        assert all(name.endswith((".gate", ".router")) for name in report.skipped)
        assert bool(report.skipped) == (family in ("deepseek_v3", "llama4_text"))
    assert list(model.state_dict()) == keys
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    if family not in ("jetmoe", "llama4_text"):  # transformers does not dispatch theirs.
        assert model.config._experts_implementation == "bwkernels"
        assert experts_of(model)[0].config is model.config
        assert "bwkernels" not in model.config.to_json_string()


def run_on_meta(experts, tokens=3, dtype=torch.bfloat16):
    x = torch.empty(tokens, H, dtype=dtype, device="meta")
    return experts(x, x.new_empty(tokens, 2, dtype=torch.long), x.new_empty(tokens, 2))


def test_skip_and_options_hold_for_each_layer_and_the_latest_call(layers_run):
    model = build("mixtral", implementation="batched_mm", num_hidden_layers=2)
    first, second = experts_of(model)

    def ours_after(**arguments):
        bwkernels.convert(model, **arguments)
        ran = []
        for experts in (first, second):
            layers_run.clear()
            run_on_meta(experts)
            ran.append(bool(layers_run))
        return ran, model.config._experts_implementation

    assert ours_after(skip="*.0.mlp") == ([False, True], "batched_mm")
    assert ours_after(batch_invariant=True) == ([True, True], "bwkernels")
    assert layers_run[0]["batch_invariant"] and layers_run[0]["activation"] == "swiglu"
    assert ours_after(skip="*.1.mlp") == ([True, False], "bwkernels")
    assert ours_after(skip="*.experts") == ([False, False], "batched_mm")
    assert first.config is second.config is model.config and type(first) is type(second)


def test_copies_and_pickles_stay_converted(layers_run):
    model = build("gpt_oss")
    bwkernels.convert(model, max_sms=8)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        run_on_meta(experts_of(other)[0])
    assert [call["max_sms"] for call in layers_run] == [8, 8]


def test_float32_experts_move_only_under_autocast(layers_run):
    model = build("mixtral", dtype=torch.float32, implementation="batched_mm")
    report, (experts,) = bwkernels.convert(model), experts_of(model)
    assert "float32" in report.skipped["model.layers.0.mlp.experts"]
    assert run_on_meta(experts, dtype=torch.float32).dtype == torch.float32 and not layers_run
    with torch.autocast("cpu"):
        assert run_on_meta(experts, dtype=torch.float32).dtype == torch.float32 and layers_run


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_converted_layer_compiles_whole(family, fresh_compiler):
    model, graphs = build(family), []
    bwkernels.convert(model)
    compiled = torch.compile(
        experts_of(model)[0], backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    assert run_on_meta(compiled).shape == (3, H) and "bwkernels" in graphs[0].code


@pytest.mark.wide
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "int4"), ("gpt_oss", "int8_row")])
def test_quantized_experts(target, family, format):
    skip_without_values(target)
    model = build(family, "cpu").to(target.device)
    report, (experts,) = bwkernels.convert(model, weights=format), experts_of(model)
    assert format in report.converted["model.layers.0.mlp.experts"]
    x = torch.randn(5, H).to(target.device, torch.bfloat16).requires_grad_()
    weights, index = torch.rand(5, E).to(x.detach()).topk(2)

    def result_and_gradient():
        y = experts(x, index, weights)
        return y.detach(), *torch.autograd.grad(y, x, x.detach())

    found = result_and_gradient()
    bwkernels.convert(model, skip="*.experts")  # That gives it the dequantized weights.
    assert max(map(distance, found, result_and_gradient())) < 0.02


class Looped(nn.Module):
    """Experts as a user might write them, with nothing that a library could be asked."""

    def __init__(self, gate=lambda gate, up: F.gelu(gate) * up, hidden=H, width=48):
        super().__init__()
        self.hidden, self.gate = hidden, gate
        self.gate_up_proj = nn.Parameter(torch.randn(E, 2 * width, hidden) / 6)
        self.down_proj = nn.Parameter(torch.randn(E, hidden, width) / 6)

    def forward(self, x, chosen, shares):
        x = x.reshape(-1, self.hidden)
        total = torch.zeros_like(x)
        for expert in range(len(self.down_proj)):
            rows, slots = torch.where(chosen == expert)
            hidden = self.gate(*F.linear(x[rows], self.gate_up_proj[expert]).chunk(2, -1))
            y = F.linear(hidden, self.down_proj[expert]) * shares[rows, slots, None]
            total.index_add_(0, rows, y.to(x.dtype))
        return total


class EveryoneWeighed(nn.Module):
    """gpt-oss's arithmetic, with a routing weight for each expert, as in transformers 4."""

    def __init__(self):
        super().__init__()
        self.alpha, self.limit = 1.702, 1.0
        shapes = {"gate_up_proj": (H, 2 * WIDTH), "down_proj": (WIDTH, H)}
        for name, (k, n) in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(E, k, n) / 6))
            self.register_parameter(name + "_bias", nn.Parameter(torch.randn(E, n)))

    def forward(self, x, chosen, shares):
        y = x.flatten(0, -2) @ self.gate_up_proj + self.gate_up_proj_bias[:, None]
        gate, up = y[..., ::2].clamp(max=self.limit), y[..., 1::2].clamp(-self.limit, self.limit)
        y = (gate * torch.sigmoid(gate * self.alpha) * (up + 1)) @ self.down_proj
        is_chosen = (chosen.unsqueeze(2) == torch.arange(E, device=x.device)).any(1)
        y = (y + self.down_proj_bias[:, None]) * (shares * is_chosen).t().unsqueeze(2)
        return y.sum(0).view(x.shape)


@pytest.mark.wide
@pytest.mark.parametrize("make", [Looped, EveryoneWeighed])
def test_a_recognised_module_gives_what_it_gave(target, make, layers_run):
    skip_without_values(target)
    module, x = make().to(target.device), torch.randn(2, 3, H).to(target.device)
    scores = torch.rand(6, E).to(target.device)
    shares, chosen = scores.topk(2)
    shares = scores if make is EveryoneWeighed else shares
    with torch.no_grad():
        expected = module(x, chosen, shares)
        with autocast(target):
            assert bwkernels.convert(module).share == 1
            found = module(x, chosen, shares=shares)
    assert (found.shape, found.dtype, len(layers_run)) == (expected.shape, expected.dtype, 1)
    assert distance(found, expected) < 0.02


class Padded(nn.Module):
    """Experts with room for a fixed number of rows each."""

    def __init__(self, act_fn=F.silu, multiply=torch.bmm):
        super().__init__()
        self.act_fn, self.multiply = act_fn, multiply
        self.gate_up_proj = nn.Parameter(torch.randn(E, H, 2 * WIDTH) / 6)
        self.down_proj = nn.Parameter(torch.randn(E, WIDTH, H) / 6)

    def forward(self, x):
        gate, up = self.multiply(x, self.gate_up_proj).chunk(2, -1)
        return self.multiply(self.act_fn(gate) * up, self.down_proj)


@pytest.mark.wide
def test_rows_of_zeros_in_a_stack_go_to_no_expert(target):
    stock = Padded().to(target.device, torch.bfloat16)
    ours, x = copy.deepcopy(stock), torch.randn(E, 5, H).to(target.device, torch.bfloat16)
    x[0, 3:], x[2], x[3, :, 1:] = 0, 0, 0
    ours.gate_up_proj.data[2] = torch.nan  # It would spoil the result if it were multiplied.
    assert bwkernels.convert(ours).converted[""] == "bwkernels.moe(swiglu)"

    def result_and_gradients(module):
        y = module(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], torch.ones_like(y))

    found, expected = map(result_and_gradients, (ours, stock))
    assert [y.shape for y in found] == [y.shape for y in expected]
    assert target.precompiling or all(
        distance(*pair) < 0.02 for pair in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_llama_4_compiles_whole_and_is_warmed_up(dynamic, fresh_compiler, monkeypatch):
    monkeypatch.setattr(cache, "holds", lambda recipe: False)
    model, used, card = build("llama4_text"), set(), flagship(HOPPER)
    bwkernels.convert(model, skip=DENSE)
    layer = model.model.layers[0].feed_forward
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with targets.on_meta(card, used.add), torch.no_grad():
        for tokens in (3, 40):
            x = torch.empty(1, tokens, H, dtype=torch.bfloat16, device="meta")
            assert compiled(x)[0].shape == (tokens, H)
    assert any("gathered" in str(each) for each in used)
    assert used <= warm_up.needed_kernels(model, 40, False, card)


def with_attribute(name, value):
    module = Looped()
    setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (Looped, "bwkernels.moe(geglu)"),
        (lambda: Looped(hidden=4096, width=14336), "bwkernels.moe(geglu)"),
        (EveryoneWeighed, "bwkernels.moe(its own activation)"),
        (lambda: Looped(lambda gate, up: F.silu(gate) * up.clamp(max=50)), "forward is not that"),
        (lambda: Looped(lambda gate, up: F.silu(up) * gate), "forward is not that"),
        (lambda: Padded(torch.sigmoid), "forward is not that"),  # A row of zeros has a gradient.
        (lambda: Padded(multiply=torch.matmul), "forward is not that"),  # It broadcasts a matrix.
        (lambda: with_attribute("scale", nn.Parameter(torch.ones(E))), "the tensor scale"),
        (lambda: with_attribute("drop", nn.Dropout(0.0)), "a dropout"),
        (lambda: with_attribute("forward", print), "replaced on the instance"),
    ],
)
def test_only_what_moe_computes_is_recognised(make, outcome):
    with torch.device("meta"):
        module = make().bfloat16()
    report = bwkernels.convert(module)
    assert outcome in (report.converted if "bwkernels" in outcome else report.skipped)[""]


def test_an_activation_that_no_epilogue_can_run_is_left():
    model = build("mixtral", implementation="batched_mm")
    experts_of(model)[0].act_fn = nn.Softmax(-1)
    assert (
        "cannot run in an epilogue"
        in bwkernels.convert(model).skipped["model.layers.0.mlp.experts"]
    )
    assert model.config._experts_implementation == "batched_mm"


def kernels_in_use(model, arch, sizes, backward):
    used, (experts,) = set(), experts_of(model)
    api.forget_calls()
    with targets.on_meta(flagship(arch), used.add), torch.set_grad_enabled(backward):
        for tokens in sizes:
            x = torch.empty(tokens, model.config.hidden_size, dtype=torch.bfloat16, device="meta")
            index, weights = x.new_empty(tokens, 2, dtype=torch.long), x.new_empty(tokens, 2)
            y = experts(x.requires_grad_(), index, weights.float().requires_grad_())
            if backward:
                y.backward(torch.empty_like(y))
    return used


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("family", "backward", "options"),
    [
        ("mixtral", False, {}),
        wide("mixtral", True, {}),
        wide("gpt_oss", True, {"batch_invariant": True}),
        wide("mixtral", False, {"weights": "int4"}),
    ],
)
def test_warm_up_covers_every_number_of_tokens(arch, family, backward, options, monkeypatch):
    monkeypatch.setattr(cache, "holds", lambda recipe: False)
    model = build(family, hidden_size=1024, intermediate_size=1536, num_local_experts=16)
    bwkernels.convert(model, skip=DENSE, **options)
    needed = warm_up.needed_kernels(model, 6000, backward, flagship(arch))
    used = kernels_in_use(model, arch, (1, 3, 23, 100, 333, 777, 1500, 3333, 6000), backward)
    assert len(used) > 4 and used <= needed


def test_precompile_covers_the_experts_of_a_config(tmp_path, monkeypatch):
    compiled, config = set(), {"model_type": "mixtral"} | COMMON | FAMILIES["mixtral"]
    monkeypatch.setattr(precompile, "compile_all", lambda wanted, cores: compiled.update(wanted))
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = "--model", str(tmp_path), "--arch", BLACKWELL, "--max-tokens", "3"
    assert main(["precompile", *arguments]) == 0
    model = build("mixtral")
    bwkernels.convert(model)
    used = kernels_in_use(model, BLACKWELL, (1, 2, 3), False)
    assert used and used <= compiled
