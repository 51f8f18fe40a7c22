"""`from_pretrained` on tiny models, beside the same weights dequantized in stock transformers."""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bwkernels
from bwkernels.pytorch.conversion.quantized_weight import QuantizedWeight
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.quant import checkpoints
from tests.quant.checkpoints import AWQ, FP8, GPTQ, MODELOPT, MXFP4
from tests.support import child_environment, wide

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1,
    "bos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"n_inner": 128},
    "qwen3_moe": EXPERTS | {"num_experts": 11},
    "mixtral": {"num_local_experts": 3},
    "deepseek_v3": EXPERTS | {
        "n_routed_experts": 4, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1,
        "q_lora_rank": 64, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64},
    "llama4_text": {"num_local_experts": 3, "head_dim": 64, "intermediate_size_mlp": 128},
    "falcon": {},
}  # fmt: skip
WRITERS = {
    "fp8": (checkpoints.fp8, FP8),
    "gptq": (checkpoints.gptq, GPTQ),
    "desc_act": (checkpoints.desc_act, GPTQ | {"desc_act": True}),
    "awq": (checkpoints.awq, AWQ),
    "modelopt": (checkpoints.modelopt, MODELOPT),
    "mxfp4": (checkpoints.mxfp4, MXFP4),
}
# The output projection of the attention stays as it is, like the routers and the head.
LINEAR = re.compile(r"(.*(?<!o_)(proj|proj_with_mqa|\.w\d|c_attn|c_fc))\.weight")
DOWN = "model.layers.0.mlp.down_proj"


def stock(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **(SIZES | MODELS[kind] | changes))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def write(folder, kind, method, edit=lambda tensors, config: None, **changes):
    """Write a checkpoint in three shards, and return a stock model that has its values."""
    stock(kind, **changes).save_pretrained(folder / "plain")
    plain, tensors = safetensors.load_file(folder / "plain/model.safetensors"), {}
    writer, quantization = WRITERS[method]
    for key, value in plain.items():
        if method == "mxfp4" and key.endswith("_proj"):
            parts, weight = writer(*value.mT.shape)
            tensors |= {f"{key}_{part}": x for part, x in parts.items()}
            plain[key] = weight.mT.contiguous()
        elif method != "mxfp4" and (layer := LINEAR.fullmatch(key)):
            parts, weight = writer(*(value.t() if kind == "gpt2" else value).shape)
            tensors |= {f"{layer[1]}.{part}": x for part, x in parts.items()}
            plain[key] = (weight.t() if kind == "gpt2" else weight).contiguous()
        else:
            tensors[key] = value
    config = json.loads((folder / "plain/config.json").read_text())
    config["quantization_config"] = dict(quantization)
    edit(tensors, config)
    (folder / "config.json").write_text(json.dumps(config))
    files = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        own = {key: x for key, x in tensors.items() if files[key] == file}
        safetensors.save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    safetensors.save_file(plain, folder / "plain/dequantized", {"format": "pt"})
    (folder / "plain/dequantized").replace(folder / "plain/model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")


def quantized_weights(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, QuantizedWeight)}


def check_weights(model, expected):
    held = quantized_weights(model)
    for key, value in expected.state_dict().items():
        ours = held[key].dequantize() if key in held else model.state_dict()[key]
        assert torch.equal(ours.to(value.dtype), value), key
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))
    assert set(dict(model.named_buffers())) >= set(dict(expected.named_buffers()))
    return held


@pytest.mark.filterwarnings("error:.*dequantized")
@pytest.mark.parametrize(
    ("kind", "method", "count"),
    [
        *[("llama", method, 6) for method in ("fp8", "desc_act", "awq", "modelopt")],
        ("gpt2", "gptq", 4),
        *[("qwen3_moe", method, 5) for method in ("fp8", "desc_act", "modelopt")],
        ("mixtral", "awq", 5),
        ("deepseek_v3", "fp8", 9),
        ("gpt_oss", "mxfp4", 2),
    ],
)
def test_every_weight_arrives(kind, method, count, tmp_path):
    expected = write(tmp_path, kind, method)
    model, info = bwkernels.from_pretrained(tmp_path, output_loading_info=True)
    assert type(model) is type(expected) and not model.training
    assert len(check_weights(model, expected)) == count
    assert not info["unexpected_keys"]
    model.save_pretrained(tmp_path / "again")
    assert len(check_weights(bwkernels.from_pretrained(tmp_path / "again"), expected)) == count


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("llama", "awq"),
        wide("llama", "desc_act"),
        wide("gpt2", "gptq"),
        wide("deepseek_v3", "fp8"),
        wide("qwen3_moe", "modelopt"),
        wide("qwen3_moe", "desc_act"),
        wide("gpt_oss", "mxfp4"),
    ],
)
def test_the_logits_are_those_of_the_dequantized_model(target, kind, method, tmp_path):
    expected, tokens = write(tmp_path, kind, method).float(), torch.randint(64, (1, 5))
    model = bwkernels.from_pretrained(tmp_path).to(target.device)
    with torch.no_grad():
        logits = model(tokens.to(target.device)).logits.float()
        target.check_close(logits, expected(tokens).logits, rtol=0, atol=0.03)


def test_experts_whose_rows_end_inside_a_block_keep_their_scales(tmp_path):
    expected = write(tmp_path, "qwen3_moe", "fp8", moe_intermediate_size=192)
    held = check_weights(bwkernels.from_pretrained(tmp_path), expected)
    assert held["model.layers.0.mlp.experts.gate_up_proj"].tensor().format == "fp8_group"


def test_a_model_that_compressed_tensors_wrote(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = stock("llama").float()
    expected = copy.deepcopy(model)
    schemes = {"W4A16_ASYM": ["Linear"], "FP8": ["re:.*[qk]_proj"], "NVFP4": [DOWN]}
    compressor, weights = checkpoints.compress(model, schemes, ["lm_head", "re:.*o_proj"])
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    compressor.update_config(tmp_path)
    loaded = bwkernels.from_pretrained(tmp_path, dtype=torch.float16, device_map="auto").cpu()
    held = quantized_weights(loaded)
    formats = sorted(weight.tensor().format for weight in held.values())
    assert formats == ["fp8", "fp8", "int4", "int4", "int4", "nvfp4"]
    for name, weight in weights.items():
        torch.testing.assert_close(held[f"{name}.weight"].dequantize(), weight, rtol=4e-7, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, expected.lm_head.weight.half())


def test_modelopts_own_file_pickled_weights_and_arguments(tmp_path):
    def edit(tensors, config):
        del config["quantization_config"]
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
        tensors[f"{DOWN}.bias"] = torch.zeros(128)
        torch.save(tensors, tmp_path / "pytorch_model.bin")

    expected = write(tmp_path, "llama", "modelopt", edit)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    model = bwkernels.from_pretrained(
        str(tmp_path), use_safetensors=False, attn_implementation="eager", use_cache=False
    )
    check_weights(model, expected)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_a_quantized_head_is_not_tied(tmp_path):
    parts, weight = checkpoints.awq(64, 128)
    head = {f"lm_head.{part}": x for part, x in parts.items()}
    write(tmp_path, "llama", "awq", lambda tensors, _: tensors.update(head))
    assert torch.equal(bwkernels.from_pretrained(tmp_path).lm_head.weight.dequantize(), weight)


def test_a_layer_that_stays_with_pytorch_is_dequantized_with_a_warning(tmp_path):
    (parts, weight), router = checkpoints.fp8(11, 128), "model.layers.0.mlp.gate"
    quantized = {f"{router}.{part}": x for part, x in parts.items()}
    write(tmp_path, "qwen3_moe", "fp8", lambda tensors, _: tensors.update(quantized))
    with pytest.warns(UserWarning, match=f"1 of 5 quantized layers were dequantized.*{router}"):
        model = bwkernels.from_pretrained(tmp_path)
    assert torch.equal(model.get_parameter(f"{router}.weight").float(), weight)


@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_that_is_not_quantized_and_one_that_convert_quantized(kind, tmp_path):
    expected = stock(kind)
    expected.save_pretrained(tmp_path)
    model = bwkernels.from_pretrained(tmp_path)
    assert not check_weights(model, expected) and type(model.lm_head) is not torch.nn.Linear
    bwkernels.convert(model, weights="int4")
    model.save_pretrained(tmp_path / "int4")
    again = bwkernels.from_pretrained(tmp_path / "int4").state_dict()
    assert all(torch.equal(again[key], value) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("kind", "left"),
    [("falcon", ["*.dense*", "*.query*"]), ("llama4_text", ["*.experts"])],
)
def test_a_state_loads_whole_though_convert_now_quantizes_more(kind, left):
    saved, model = stock(kind), stock(kind)
    bwkernels.convert(saved, weights="int4", skip=left)  # Earlier releases left just these.
    bwkernels.convert(model, weights="int4")
    model.load_state_dict(model.state_dict())
    assert len(quantized_weights(model)) > len(quantized_weights(saved))
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(saved.state_dict())
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with targets.on_meta(flagship("sm_90a"), lambda _: None), targets.Pretend():
        tokens = torch.ones(1, 3, dtype=torch.long, device="meta")
        assert model.to("meta")(tokens).logits.shape == (1, 3, 64)


def without(pattern):
    return lambda tensors, _: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def with_tensors(new):
    return lambda tensors, _: tensors.update(new)


SMALLER = {f"{DOWN}.{part}": x for part, x in checkpoints.fp8(64, 128)[0].items()}


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("llama", without("down_proj.weight_s"), f"{DOWN}: weight_scale_inv is missing"),
        ("llama", without("down_proj.weight$"), f"{DOWN}: weight is missing"),
        ("llama", without("down_proj"), f"{DOWN}.weight: it is missing"),
        ("llama", with_tensors(SMALLER), rf"{DOWN}: .* \(64, 128\), but .* needs \(128, 128\)"),
        (
            "llama",
            with_tensors({"model.norm.weight": torch.ones(3)}),
            r"model.norm.weight: .*\(3,\)",
        ),
        ("llama", with_tensors({f"{DOWN}.bias": torch.ones(128)}), "layer has no bias"),
        ("llama", with_tensors({"model.layers.0.mlp.act_fn.scales": torch.ones(1)}), "act_fn: it"),
        ("llama", lambda _, config: config.pop("quantization_config"), "no quantization_config"),
        ("llama", lambda _, x: x["quantization_config"].update(quant_method="hqq"), "got 'hqq'"),
        ("qwen3_moe", without(r"\.10\.up_proj"), "gate_up_proj: .* expert 10 is missing"),
        ("qwen3_moe", without(r"\.3\.up_proj.weight_s"), r"experts\.3\.up_proj: weight_scale_inv"),
    ],
)
def test_errors_name_the_layer_and_the_cause(kind, edit, message, tmp_path):
    write(tmp_path, kind, "fp8", edit)
    with pytest.raises(ValueError, match=message):
        bwkernels.from_pretrained(tmp_path)


def test_arguments_that_are_refused(tmp_path):
    write(tmp_path, "llama", "fp8")
    with pytest.raises(ValueError, match=r"device_map must not offload model\.layers\.0"):
        bwkernels.from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})
    with pytest.raises(ValueError, match="quantization_config must be None"):
        bwkernels.from_pretrained(tmp_path, quantization_config={})
    with pytest.raises(TypeError, match="name_or_folder must be a string or a path"):
        bwkernels.from_pretrained(None)


PEAK = """
import re, sys, bwkernels
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
bwkernels.from_pretrained(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")  # This resets the peak.
before = kilobytes("VmRSS")
bwkernels.from_pretrained(sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.wide
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_peak_memory_stays_near_the_quantized_size(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    write(small, "llama", "awq")
    write(large, "llama", "awq", hidden_size=256, intermediate_size=4096, num_hidden_layers=32)
    size = sum(file.stat().st_size for file in large.glob("*.safetensors"))
    command = [sys.executable, "-c", PEAK, small, large]
    peak = int(subprocess.check_output(command, env=child_environment()).split()[-1])
    assert peak < 1.5 * size  # In 16 bits, the weights would take three times the size.
