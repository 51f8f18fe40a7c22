"""`convert` gives an attention module's rotary embedding to our kernel, and changes no bit."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import bwkernels
from bwkernels.pytorch.warm_up import needed_kernels
from bwkernels.rotary.spec import RotarySpec
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from bwkernels.runtime.meta_values import Pretend
from tests.pytorch.test_fused_modules import VOCABULARY, H, language_model
from tests.support import HOPPER, child_environment

ATTENTION = "model.layers.0.self_attn"
OWN = """
import torch
from torch import nn

SEEN = []

def swapped(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)

def one(x, cos, sin):
    {}

def apply_rotary_pos_emb(q, k, cos, sin):
    return one(q, cos.unsqueeze(1), sin.unsqueeze(1)), one(k, cos[:, None], sin[:, None])

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32).bfloat16()

    def forward(self, x, cos, sin, *, scale=2):
        heads = self.layer(x).view(*x.shape[:2], 2, 16).transpose(1, 2)
        return scale * sum(apply_rotary_pos_emb(heads, heads, cos, sin))
"""
USUAL = "return x * cos + swapped(x) * sin"
LOOK_ALIKES = {
    "the other way round": "return x * cos - swapped(x) * sin",
    "one rounding": "return (x.to(torch.float32) * cos + swapped(x) * sin).to(x.dtype)",
    "clamped": "return (x * cos + swapped(x) * sin).clamp(max=1e4)",
    "a threshold": "return (x * cos + swapped(x) * sin) * (x < 1e4)",
    "detached": "return x * cos + swapped(x).detach() * sin",
    "a branch": "return x * cos + swapped(x) * sin if x.shape[2] - 4096 else x",
    "an effect": "SEEN.append(x); " + USUAL,
    "in place": "y = swapped(x) * sin; x *= cos; return x + y",
    "a write": "y = x * cos + swapped(x) * sin; x[4096:] = 0; return y",
}


def own_file(body=USUAL, source=OWN):
    namespace = {}
    exec(source.format(body), namespace)
    return namespace


def own_inputs(length=4):
    return [torch.empty(1, length, n, dtype=torch.bfloat16, device="meta") for n in (32, 16, 16)]


def rotations(function, *arguments):
    """The rotary kernels that a call on meta tensors launches."""
    found = []
    with targets.on_meta(flagship(HOPPER), found.append), Pretend():
        function(*arguments)
    return [recipe for recipe in found if isinstance(recipe, RotarySpec)]


def tokens(device="meta"):
    return (torch.arange(10).view(2, 5) * 7 % VOCABULARY).to(device)


def converted(family="llama", device="meta", **options):
    model = language_model(family, device)
    return model, bwkernels.convert(model, **options)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "gemma2", "granite", "olmo2", "phi3", "gpt_oss"],
)
def test_the_usual_models_take_one_launch_each_way(family):
    model, report = converted(family)
    assert report.rotary == (ATTENTION,) and f"one launch in {ATTENTION}." in str(report)
    assert len(rotations(lambda: model(tokens()).logits.sum().backward())) == 2


def test_nothing_else_changes_and_a_later_call_undoes_it():
    model, twin = language_model("llama"), language_model("llama")
    keys, stock = list(model.state_dict()), type(model.get_submodule(ATTENTION))
    report = bwkernels.convert(model)
    module = model.get_submodule(ATTENTION)
    assert list(model.state_dict()) == keys and isinstance(module, stock)
    assert inspect.signature(type(module).forward) == inspect.signature(stock.forward)
    assert not rotations(twin, tokens())
    plain = bwkernels.convert(model, fuse_rotary=False)
    assert vars(plain) == vars(report) | {"rotary": ()}
    assert type(module) is stock and not rotations(model, tokens())


@pytest.mark.parametrize("family", ["gpt2", "cohere", "glm4", "deepseek_v3"])
def test_a_model_with_another_rotation_or_none_is_left(family):
    assert converted(family)[1].rotary == ()


def test_skip_leaves_it():
    assert converted(skip=["*.self_attn"])[1].rotary == ()


def test_a_training_step_and_generation_keep_their_bits(target):
    stock = language_model("llama", target.device, num_key_value_heads=1)
    found = []
    for flag in (True, False):
        model = copy.deepcopy(stock)
        bwkernels.convert(model, fuse_rotary=flag, skip=["*.mlp", "lm_head", "*.[qvo]_proj"])
        ids = tokens(target.device)
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True}
        with torch.inference_mode():
            steps = model.eval().generate(ids, return_dict_in_generate=True, **options).logits
        found.append([*steps, *(each.grad for each in model.parameters())])
    for mine, theirs in zip(*found, strict=True):
        target.check_equal(mine, theirs)
    assert not target.emulated or sum("rotary" in x.ptx for x in target.run.launches) == 4


def test_a_float32_model_still_runs_on_the_cpu():
    stock = language_model("llama", "cpu").float()
    model = copy.deepcopy(stock)
    assert bwkernels.convert(model).rotary
    assert torch.equal(model(tokens("cpu")).logits, stock(tokens("cpu")).logits)


def test_a_module_of_ones_own_is_taken():
    module = own_file()["Attention"]().to("meta")
    assert bwkernels.convert(module).rotary == ("",)
    assert len(rotations(module, *own_inputs())) == 1


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_is_left(case):
    file = own_file(LOOK_ALIKES[case])
    module = file["Attention"]()
    assert bwkernels.convert(module).rotary == ()
    assert type(module) is file["Attention"] and file["SEEN"] == []


def test_a_forward_with_an_attribute_of_the_same_name_is_left():
    source = OWN.replace("scale * sum", "self.apply_rotary_pos_emb * sum")
    assert bwkernels.convert(own_file(source=source)["Attention"]()).rotary == ()


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_a_function_that_someone_has_replaced_is_called(monkeypatch, name, is_before):
    model, calls, original = converted()[0], [], getattr(modeling_llama, name)

    @functools.wraps(original)
    def spy(*arguments):
        calls.append(arguments)
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, name, spy)
        if is_before:
            assert bwkernels.convert(model).rotary == () and not calls
        assert not rotations(model, tokens()) and calls
    assert bwkernels.convert(model).rotary and rotations(model, tokens())


def test_a_forward_that_someone_has_replaced_is_called(monkeypatch):
    file = own_file()
    module = file["Attention"]()
    bwkernels.convert(module)
    monkeypatch.setattr(file["Attention"], "forward", lambda self: "replaced")
    assert module() == "replaced"


def test_copies_stay_fused(tmp_path):
    model, _ = converted()
    assert len(rotations(copy.deepcopy(model), tokens())) == 1
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    program = f"""
        import pickle, pathlib
        from {__name__} import rotations, tokens
        model = pickle.loads(pathlib.Path({str(tmp_path / "model")!r}).read_bytes())
        assert len(rotations(model, tokens())) == 1
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, env=child_environment(), check=True)


def compiled_attention():
    module, graphs = converted()[0].get_submodule(ATTENTION), []
    return torch.compile(module, backend=lambda x, _: graphs.append(x) or x, fullgraph=True), graphs


@pytest.mark.parametrize(("length", "launches"), [(1, 0), (17, 1)])
def test_a_compiled_graph_has_the_launch_unless_it_decodes(fresh_compiler, length, launches):
    (module, graphs), (x, *angles) = compiled_attention(), own_inputs(length)
    assert len(rotations(module, x, angles, None)) == launches
    assert ("torch.cat" in graphs[0].code) == (launches == 0)


def test_a_compiled_graph_follows_a_replaced_function(fresh_compiler, monkeypatch):
    (module, graphs), (x, *angles) = compiled_attention(), own_inputs(17)
    assert rotations(module, x, angles, None)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert not rotations(module, x, angles, None) and "flip" in graphs[1].code


def test_a_compiled_float32_model_on_the_cpu_keeps_its_own_operators(fresh_compiler):
    module, graphs = own_file()["Attention"]().float(), []
    assert bwkernels.convert(module).rotary
    compiled = torch.compile(module, backend=lambda x, _: graphs.append(x) or x, fullgraph=True)
    compiled(*(torch.ones(x.shape) for x in own_inputs(17)))
    assert "torch.cat" in graphs[0].code


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_models_own_operators(fresh_compiler, strict):
    module = own_file()["Attention"]().to("meta")
    assert bwkernels.convert(module).rotary
    with targets.on_meta(flagship(HOPPER), lambda _: None):
        program = torch.export.export(module, tuple(own_inputs(17)), strict=strict)
    assert "aten.cat" in program.graph_module.code


@pytest.mark.parametrize(
    "body", [USUAL, f"return ({USUAL[7:]}).to(x.dtype)"], ids=["llama", "olmo"]
)
@pytest.mark.parametrize("wide", ["nothing", "angles", "angles and heads"])
def test_warm_up_covers_whatever_a_model_makes_in_float32(body, wide):
    module, (x, *angles) = own_file(body)["Attention"]().to("meta"), own_inputs()
    bwkernels.convert(module)
    angles = [each.float() if "angles" in wide else each for each in angles]
    module.layer.register_forward_hook(lambda _, x, y: y.float() if "heads" in wide else y)
    used = rotations(lambda: module(x, *angles).sum().backward())
    assert len(used) == 2 and set(used) <= needed_kernels(module, 4, True, flagship(HOPPER))


def test_the_flag_is_checked_first():
    layer = nn.Linear(H, H).bfloat16()
    with pytest.raises(TypeError, match="fuse_rotary must be True or False, got None"):
        bwkernels.convert(layer, fuse_rotary=None)
    assert type(layer) is nn.Linear
