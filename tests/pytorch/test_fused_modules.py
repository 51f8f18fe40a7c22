"""`convert` on MLPs, and on a language model's loss."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bwkernels
from bwkernels.pytorch.warm_up import needed_kernels
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.support import HOPPER, wide

transformers = pytest.importorskip("transformers")
hopper = pytest.mark.parametrize("target", [HOPPER], indirect=True)
H, WIDTH, VOCABULARY = 32, 64, 96


class Own(nn.Module):
    def __init__(self, formula="swiglu"):
        super().__init__()
        self.formula, self.scale, self.seen = formula, 1.0, []
        self.a, self.b = (nn.Linear(H, WIDTH, bias=False) for _ in range(2))
        self.out, self.act, self.drop = nn.Linear(WIDTH, H, bias=False), nn.SiLU(), nn.Dropout(0.1)

    def forward(self, x):
        return FORMULAS[self.formula](self, x)


def _halves(m, x, gate):
    parts = m.a(x).chunk(2, dim=-1)
    return m.half_out(F.relu(parts[gate]) * parts[1 - gate])


def _remembering(m, x):
    m.seen.append(h := m.act(m.a(x)))
    return m.out(h)


FORMULAS = {
    "swiglu": lambda m, x: m.out(m.act(m.a(x)) * m.b(x) * m.scale),
    "up first": lambda m, x: m.out(m.a(x) * ((g := m.b(x)) * torch.sigmoid(g))),
    "gelu": lambda m, x: m.drop(m.out(F.gelu(m.a(x)))),
    "relu2": lambda m, x: m.out(F.relu(m.a(x)) ** 2),
    "gate first": lambda m, x: _halves(m, x, 0),
    "gate last": lambda m, x: _halves(m, x, 1),
    "dropout": lambda m, x: m.out(m.drop(m.act(m.a(x)) * m.b(x))),
    "dropout in training": lambda m, x: m.out(m.drop(m.a(x)) if m.training else m.act(m.a(x))),
    "scale": lambda m, x: m.out(m.act(m.a(x)) * m.b(x) * 1.001),
    "scale after": lambda m, x: m.out(m.act(m.a(x))) * 2,
    "scale before": lambda m, x: m.out(m.act(m.a(x / 2))),
    "residual": lambda m, x: x + m.out(m.act(m.a(x))),
    "clamp": lambda m, x: m.out(m.act(m.a(x)).clamp(max=1e30)),
    "some rows": lambda m, x: m.out(m.act(m.a(x))[:100000]),
    "state": _remembering,
}


def own(formula="swiglu", device="meta"):
    module = Own(formula)
    if formula.startswith("gate"):
        module.half_out = nn.Linear(WIDTH // 2, H, bias=False)
        del module.out
    return module.to(device, torch.bfloat16)


def language_model(family, device="meta", **changes):
    sizes = {"hidden_size": H, "intermediate_size": WIDTH, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device, torch.bfloat16).eval()


def launches(function, *arguments, **keywords):
    found = []
    with targets.on_meta(flagship(HOPPER), found.append), torch.no_grad():
        function(*arguments, **keywords)
    return found


def rows():
    return torch.empty(8, H, dtype=torch.bfloat16, device="meta")


def check_alike(target, ours, stock):
    if not target.precompiling:
        assert (ours.float() - stock.float()).norm() <= 0.03 * stock.float().norm()


@pytest.mark.parametrize(
    ("family", "activation"),
    [
        ("llama", "swiglu"),
        ("qwen3", "swiglu"),
        ("gemma2", "geglu_tanh"),
        ("phi3", "swiglu"),
        ("gpt2", "gelu_tanh"),
        ("arcee", "relu2"),
    ],
)
def test_the_usual_models_are_fused(family, activation):
    model = language_model(family)
    keys, stock = list(model.state_dict()), type(model)
    report = bwkernels.convert(model, fuse_loss=True)
    (name,) = (name for name in report.converted if name.endswith("mlp"))
    assert report.converted[name] == f"bwkernels.mlp({activation})"
    assert "linear_cross_entropy" in report.converted[""] and not report.skipped
    assert len(launches(model.get_submodule(name), rows())) == 2
    assert list(model.state_dict()) == keys and isinstance(model, stock)
    assert inspect.signature(type(model).forward) == inspect.signature(stock.forward)
    assert "" not in bwkernels.convert(model).converted and type(model) is stock


@hopper
@pytest.mark.parametrize(
    "formula", ["swiglu", "up first", *map(wide, ["gelu", "relu2", "gate first", "gate last"])]
)
def test_a_users_own_mlp_gives_the_same_results_and_gradients(target, formula):
    stock = own(formula, target.device).eval()
    fused = copy.deepcopy(stock)
    assert "bwkernels.mlp" in bwkernels.convert(fused).converted[""]
    x = torch.randn(8, H).to(target.device, torch.bfloat16)
    results = [module(x) for module in (fused, stock)]
    check_alike(target, *results)
    for result in results:
        result.backward(x)
    check_alike(target, fused.a.weight.grad, stock.a.weight.grad)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("dropout", "a dropout between"),
        ("dropout in training", "a dropout between"),
        ("scale", "a scale"),
        ("scale after", "a scale outside"),
        ("scale before", "a scale outside"),
        ("residual", "add outside"),
        ("clamp", "clamp between"),
        ("some rows", "getitem between"),
        ("state", "keeps state"),
    ],
)
def test_a_look_alike_is_left_with_the_reason(formula, reason):
    module = own(formula)
    report = bwkernels.convert(module)
    assert reason in report.skipped[""] and report.share == 1
    assert type(module) is Own and module.seen == []


@pytest.mark.parametrize("inner", ["a", "act", "out"])
def test_a_hook_inside_is_called_whenever_it_was_added(inner):
    module, calls = own(), []
    bwkernels.convert(module)
    hook = getattr(module, inner).register_forward_hook(lambda *_: calls.append(inner))
    assert len(launches(module, rows())) == 3 and calls == [inner]
    hook.remove()
    assert len(launches(module, rows())) == 2
    getattr(module, inner).register_forward_pre_hook(lambda *_: None)
    assert f"{inner} has a hook" in bwkernels.convert(module).skipped[""]
    assert type(module) is Own


@pytest.mark.parametrize(("name", "value"), [("scale", 2.0), ("act", nn.Tanh())])
def test_a_later_change_ends_the_fusion(name, value):
    module = own()
    bwkernels.convert(module)
    setattr(module.train(False), name, value)
    assert len(launches(module, rows())) == 3


def test_adapters_added_later_get_their_gradients():
    peft = pytest.importorskip("peft")
    model = language_model("llama")
    bwkernels.convert(model, fuse_loss=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj", "lm_head"]))
    tokens = torch.ones(1, 4, dtype=torch.long, device="meta")
    with targets.on_meta(flagship(HOPPER), lambda _: None), targets.Pretend():
        model(input_ids=tokens, labels=tokens).loss.backward()
    adapters = [x for name, x in model.named_parameters() if "lora" in name]
    assert len(adapters) == 4 and all(x.grad is not None for x in adapters)


def test_a_float32_model_of_fake_tensors_is_recognised_but_not_claimed():
    with torch._subclasses.FakeTensorMode():
        assert "mlp(swiglu) once its layers' calls move" in bwkernels.convert(Own()).skipped[""]


def test_skip_copies_and_tracers():
    module = own()
    bwkernels.convert(module)
    for twin in (copy.deepcopy(module), copy.copy(module)):
        assert len(launches(twin, rows())) == 2
    sequence = nn.Sequential(nn.Linear(H, WIDTH), nn.ReLU(), nn.Linear(WIDTH, H))
    assert bwkernels.convert(sequence.bfloat16()).converted[""] == "bwkernels.mlp(relu)"
    twin = pickle.loads(pickle.dumps(sequence)).to("meta")
    assert [x.signature.fusion.activation is None for x in launches(twin, rows())] == [False, True]
    assert len(launches(twin[:2], rows())) == 1
    assert len(launches(torch.fx.symbolic_trace(twin), rows())) == 2
    assert "" not in bwkernels.convert(module, skip=["b"]).converted and type(module) is Own


@hopper
@pytest.mark.parametrize(
    ("family", "changes", "keywords"),
    [
        ("llama", {}, {"num_items_in_batch": 3}),
        wide("gpt2", {}, {}),
        wide("opt", {"ffn_dim": WIDTH, "word_embed_proj_dim": H, "enable_bias": False}, {}),
        wide("gemma2", {"final_logit_softcapping": 0.2}, {}),
        wide("granite", {"logits_scaling": 0.125}, {"ignore_index": 5}),
    ],
)
def test_the_fused_loss_is_the_models_own(target, family, changes, keywords):
    stock = language_model(family, target.device, **changes)
    fused = copy.deepcopy(stock)
    head = fused.get_output_embeddings()
    others = [name for name, child in fused.named_children() if child is not head]
    bwkernels.convert(fused, fuse_loss=True, skip=others)
    tokens = torch.tensor([[3, 5, 7, 90], [11, 5, 4, 8]], device=target.device)
    ours, theirs = (model(tokens, labels=tokens, **keywords) for model in (fused, stock))
    assert ours.logits is None and "logits" not in ours
    target.check_close(ours.loss, theirs.loss, rtol=1e-3, atol=0)
    (ours.loss + theirs.loss).backward()
    for our, their in zip(fused.parameters(), stock.parameters(), strict=True):
        check_alike(target, our.grad, their.grad)


def fused_losses(found):
    return sum(str(recipe).startswith("loss_rows") for recipe in found)


def test_logits_are_made_where_something_needs_them():
    class Regularised(transformers.LlamaForCausalLM):
        def forward(self, tokens, labels=None):
            logits = self.lm_head(self.model(tokens).last_hidden_state)
            logits[..., 0] = torch.logsumexp(logits[:, :], -1)
            return self.loss_function(logits, labels, VOCABULARY)

    class Delegating(transformers.LlamaForCausalLM):
        def forward(self, tokens, labels=None):
            return super().forward(tokens, labels=labels).loss

    model = language_model("llama")
    tokens = torch.ones(1, 4, dtype=torch.long, device="meta")
    with targets.Pretend():
        for kind, count in ((Regularised, 0), (Delegating, 1)):
            other = kind(model.config).to("meta", torch.bfloat16)
            bwkernels.convert(other, fuse_loss=True)
            assert fused_losses(launches(other, tokens, tokens)) == count
        bwkernels.convert(model, fuse_loss=True)
        assert model(tokens).logits.shape == (1, 4, VOCABULARY)
        model.lm_head.register_forward_hook(lambda *_: None)
        assert model(tokens, labels=tokens).logits is not None
    assert "lm_head has a hook" in bwkernels.convert(model, fuse_loss=True).skipped[""]


def test_the_compiler_takes_a_fused_model_whole():
    model, graphs = language_model("gemma2", "cpu"), []
    bwkernels.convert(model, fuse_loss=True)

    class Traced(Exception):
        pass

    def backend(graph, inputs):
        graphs.append("".join(x.code for x in graph.modules() if hasattr(x, "code")))
        raise Traced

    tokens = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(Exception, match="Traced"):
        torch.compile(model, backend=backend, fullgraph=True)(tokens, labels=tokens)
    assert "linear_cross_entropy" in graphs[0] and "gelu(" not in graphs[0]


def compiled_graph(module, x):
    """The operators that `torch.compile` finds with no gradients, and its result."""
    targets = []

    def backend(graph, _):
        targets[:] = [str(node.target) for node in graph.graph.nodes if "call" in node.op]
        return graph

    with torch.no_grad():
        result = torch.compile(module, backend=backend, fullgraph=True)(x)
    return [name.split(".")[1] for name in targets if name.startswith("bwkernels.")], result


def with_biases(module):
    for layer in (module.a, module.b, module.out):
        layer.bias = nn.Parameter(torch.randn_like(layer.weight[:, 0]))
    return module


@hopper
@pytest.mark.parametrize(
    "make",
    [
        lambda device: with_biases(own("swiglu", device)),
        lambda device: language_model("gpt2", device).transformer.h[0].mlp,
        *(wide(functools.partial(own, x)) for x in ("up first", "gate first", "gate last")),
    ],
)
def test_compiled_inference_gives_the_eager_bits(target, fresh_compiler, make):
    module, x = make(target.device).eval(), torch.randn(8, H).to(target.device, torch.bfloat16)
    bwkernels.convert(module)
    operators, result = compiled_graph(module, x)
    assert operators == ["fused_gemm", "gemm"]
    with torch.no_grad():
        target.check_equal(result, module(x))


@pytest.mark.parametrize(
    ("change", "products"),
    [
        (lambda m: m._modules.update(act=nn.SiLU(inplace=True)), 3),
        (lambda m: setattr(m, "b", nn.Sequential(m.b)), 3),
        (lambda m: setattr(m, "b", bwkernels.replace_linears(with_biases(own()).b)), 3),
        (lambda m: setattr(m, "scale", 2.0), 3),
        (lambda m: setattr(m.a, "forward", lambda x: x.repeat(1, 2)), 2),
    ],
)
def test_a_compiled_mlp_follows_a_later_change(fresh_compiler, change, products):
    module = own()
    bwkernels.convert(module)
    assert compiled_graph(module, rows())[0] == ["fused_gemm", "gemm"]
    change(module)
    assert compiled_graph(module, rows())[0] == ["gemm"] * products


def test_compiled_inference_reads_few_of_our_globals(fresh_compiler):
    """Each becomes a guard, which every step of a decoding loop checks."""
    model = nn.Sequential(own(), own().a)
    bwkernels.convert(model)
    with torch.no_grad():
        found = torch._dynamo.explain(model)(rows())
    assert 0 < sum("bwkernels_dot" in guard.name for guard in found.out_guards) < 70


@pytest.mark.wide
def test_warm_up_covers_the_fused_modules():
    model, card = language_model("gemma2"), flagship(HOPPER)
    bwkernels.convert(model, fuse_loss=True)
    needed, found = needed_kernels(model, 1100, True, card), []
    with targets.on_meta(card, found.append), targets.Pretend():
        for count in (1, 3, 32, 33, 129, 257, 300, 513, 1025, 1100):
            tokens = torch.ones(1, count, dtype=torch.long, device="meta")
            model(tokens, labels=tokens).loss.backward()
            with torch.no_grad():
                model(tokens, labels=tokens)
    assert fused_losses(found) and set(found) <= needed
