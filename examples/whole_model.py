"""Time a model of transformers, converted against stock, and time `warm_up` from a cold cache.

    python examples/whole_model.py
    python examples/whole_model.py --layers 32 --only compiled   # All of Llama 3 8B.
    python examples/whole_model.py --model qwen3-30b-a3b
    python examples/whole_model.py --emulate sm_90a   # A tiny model, to try it without a GPU.

The model has a few layers of the shapes of Llama 3 8B or Qwen3-30B-A3B, its whole vocabulary, and
random weights. The contestants share those weights, and all that differs is `bwkernels.convert`.
They take turns in shuffled rounds, timed by the wall clock, after their results have been compared.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import bwkernels
from bwkernels.bench.console import count
from bwkernels.bench.timing import Timing, shuffled_rounds
from bwkernels.pytorch.conversion.kind import Converted
from bwkernels.pytorch.warm_up import compile_all
from bwkernels.runtime.device import flagship, gpu
from bwkernels.runtime.targets import on_meta

STOCK, OURS, FUSED = "PyTorch", "bwkernels", "bwkernels with fuse_loss"
NORMS, BOTH = "bwkernels with fuse_norms", "bwkernels with fuse_loss and fuse_norms"
UNTURNED = "bwkernels with fuse_rotary=False"
PARTS = ("warm-up", "eager", "training", "compiled", "compiled-training")
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
TINY_EXPERTS = TINY | {
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
}
# Each model: its type in transformers, its sizes, and its sizes on the emulator.
MODELS = {
    "llama-3-8b": ("llama", LLAMA_3_8B, TINY),
    "qwen3-30b-a3b": ("qwen3_moe", QWEN3_30B_A3B, TINY_EXPERTS),
}
# Each size: its flag, its default, its default on the emulator, and what it counts.
SIZES = (
    ("layers", 4, 1, "decoder layers"),
    ("batch", 8, 1, "sequences to generate"),
    ("prompt", 64, 3, "tokens in each one's prompt"),
    ("new-tokens", 64, 3, "tokens to generate for each"),
    ("train-batch", 4, 1, "sequences in a training step"),
    ("train-length", 2048, 4, "tokens in each of those"),
    ("rounds", 11, 2, "timed turns of each contestant"),
)

Models = dict[str, Any]


def build_models(arguments: argparse.Namespace) -> Models:
    model_type, sizes, tiny = MODELS[arguments.model]
    sizes = tiny if arguments.emulate else sizes
    # With no token to end on, both contestants generate the same number.
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, num_hidden_layers=arguments.layers, eos_token_id=None, pad_token_id=0
    )
    with torch.device("cpu" if arguments.emulate else "cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    models = {STOCK: stock}
    for name in (OURS, UNTURNED, FUSED, NORMS, BOTH):
        models[name] = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
        flags = {flag: flag in name for flag in ("fuse_loss", "fuse_norms")}
        report = bwkernels.convert(models[name], **flags, fuse_rotary=name != UNTURNED)
        if report.skipped:
            sys.exit(f"not all of the model was converted:\n{report}")
    return models


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)


def seconds(work: Callable[..., object], *inputs: Any, **options: Any) -> float:
    """By the wall clock, from an idle GPU to an idle GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work(*inputs, **options)
    wait()
    return time.perf_counter() - start


def race(what: str, work: Callable[[str], object], models: Models, rounds: int) -> None:
    """Print a row for each converted model. The first round records graphs, and is not counted."""
    samples: dict[str, list[float]] = {name: [] for name in models}
    for order in shuffled_rounds(list(samples), 1 + rounds, seed=0):
        for name in order:
            samples[name].append(seconds(work, name))
    timings = {name: Timing(tuple(each[1:])) for name, each in samples.items()}
    stock = timings.pop(STOCK)
    for name, ours in timings.items():
        cells = [f"{timing.median * 1e3:.4g} ±{timing.spread / 2:.1%}" for timing in (stock, ours)]
        task = what + name.removeprefix(OURS)
        print(f"| {task} | {' | '.join(cells)} | {stock.median / ours.median:.3f}× |")


def check_agreement(what: str, ours: Tensor, stock: Tensor, layers: int = 4) -> None:
    """Rounding errors add up with depth: at 32 layers, stock's two paths differ by 6%."""
    error = float((ours.float() - stock.float()).norm() / stock.float().norm())
    if not error < 0.025 * max(layers, 4) ** 0.5:
        sys.exit(f"{what}: the results differ by {error:.1%}")


@torch.no_grad()
def time_generation(models: Models, arguments: argparse.Namespace, compiled: bool) -> None:
    """Greedy `generate`, prompt included. Given a static cache, it compiles the decoding step."""
    batch, length, new = arguments.batch, arguments.prompt, arguments.new_tokens
    prompt = random_tokens(models[STOCK], batch, length)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "do_sample": False}
    config = models[STOCK].config
    caches = {name: transformers.StaticCache(config, max_cache_len=length + new) for name in models}
    if compiled and arguments.emulate:  # Trace as on a GPU, but spare the CPU its code generation.
        options["compile_config"] = transformers.CompileConfig(backend="aot_eager", mode=None)
        options["compile_config"]._compile_all_devices = True

    def generate(name: str, **more: Any) -> Any:
        if compiled:
            caches[name].reset()
            more["past_key_values"] = caches[name]
        return models[name].generate(prompt, **options, **more)

    what = f"Generation, {'compiled static cache' if compiled else 'eager'}"
    for name, model in models.items():
        # A near tie may send the two down different paths, so stock checks the path that was taken.
        result = generate(name, return_dict_in_generate=True, output_logits=True)
        expected = models[STOCK](result.sequences[:, :-1]).logits[:, length - 1 :]
        check_agreement(what, torch.stack(result.logits, 1), expected, arguments.layers)
        if compiled and not hasattr(model, "_compiled_call"):
            sys.exit(f"{what}: transformers did not compile the model")
    race(f"{what}, {batch}×({length}+{new}) tokens", generate, models, arguments.rounds)


def time_training(models: Models, arguments: argparse.Namespace, compiled: bool) -> None:
    """Forward with the loss, backward and fused AdamW."""
    batch, length = arguments.train_batch, arguments.train_length
    tokens = random_tokens(models[STOCK], batch, length)
    # The step does all its work, and leaves the weights the same for both contestants.
    optimizer = torch.optim.AdamW(models[STOCK].parameters(), lr=0.0, fused=True)
    backend = "aot_eager" if arguments.emulate else "inductor"
    forwards = {
        name: torch.compile(model, backend=backend) if compiled else model
        for name, model in models.items()
    }

    def step(name: str) -> Tensor:
        optimizer.zero_grad()
        forwards[name].train()(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        return models[name].model.layers[0].self_attn.v_proj.weight.grad

    what = "Training step, compiled" if compiled else "Training step"
    for name in list(models)[1:]:
        check_agreement(f"{what}, {name}", step(name), step(STOCK), arguments.layers)
    race(f"{what}, {batch}×{length} tokens", step, models, arguments.rounds)
    optimizer.zero_grad()


def time_warm_up(model: Any, arguments: argparse.Namespace) -> None:
    elapsed = seconds(bwkernels.warm_up, model, 4 if arguments.emulate else 16384)
    print(f"warm_up from a cold cache, {len(os.sched_getaffinity(0))} cores: {elapsed:.1f} s.")


def compile_kernels(model: Any, arguments: argparse.Namespace) -> None:
    """Compile, on all cores, only the kernels that the races need. `warm_up` would take longer."""
    calls = []  # The rows of each product, and whether it has a backward pass.
    if {"training", "compiled-training"} & set(arguments.only):
        calls.append((arguments.train_batch * arguments.train_length, True))
    if {"eager", "compiled"} & set(arguments.only):
        calls += [(arguments.batch * arguments.prompt, False), (arguments.batch, False)]
    fused = (x for x in model.modules() if isinstance(x, Converted))
    layers = {stand_in for module in fused for stand_in in module.stand_ins(None)}
    run, recipes = bwkernels.emulator.active(), set()
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    with on_meta(gpu(0) if run is None else flagship(run.arch, run.sm_count), recipes.add):
        for layer, (rows, backward) in itertools.product(layers, calls):
            shapes = (rows, layer.in_features), *layer.shapes
            tensors = [shape and empty(shape, requires_grad=backward) for shape in shapes]
            y = layer.function(*tensors, **vars(layer.limits))
            if backward:
                y.backward(torch.empty_like(y))
    compile_all(recipes)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b", help="whose shapes")
    for flag, default, _, meaning in SIZES:
        parser.add_argument(f"--{flag}", type=count, help=f"{meaning} (default: {default})")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--emulate", metavar="ARCH", help="run a tiny model on the emulator")
    arguments = parser.parse_args()
    for flag, default, tiny, _ in SIZES:
        name = flag.replace("-", "_")
        vars(arguments)[name] = vars(arguments)[name] or (tiny if arguments.emulate else default)
    if arguments.rounds < 2 or arguments.new_tokens < 2:
        parser.error("--rounds and --new-tokens must be at least 2")
    if not arguments.emulate and not torch.cuda.is_available():
        parser.error("timing needs a GPU; without one, only --emulate works")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)  # A run that is cut short keeps its rows so far.
    torch.manual_seed(0)
    # The argument's new name is unknown to the older releases of transformers.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    with contextlib.ExitStack() as stack:
        if "warm-up" in arguments.only:
            os.environ["BWKERNELS_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        if arguments.emulate:
            stack.enter_context(bwkernels.emulate(arguments.emulate))
        where = (
            "Emulated, so the times mean nothing"
            if arguments.emulate
            else torch.cuda.get_device_name()
        )
        print(f"{where}; PyTorch {torch.__version__}, transformers {transformers.__version__}.")
        models = build_models(arguments)
        if "warm-up" in arguments.only:
            time_warm_up(models[OURS], arguments)
        compile_kernels(models[FUSED], arguments)
        print(f"Layers of {arguments.model}: {arguments.layers}, in bfloat16.", end=" ")
        print("Median ms, ± half the quartiles' range.")
        print(f"\n| Task | {STOCK} | {OURS} | Speed-up |\n|---|---|---|---|")
        if "training" in arguments.only:
            time_training(models, arguments, compiled=False)
        pair = {name: models[name] for name in (STOCK, OURS)}
        if "compiled-training" in arguments.only:  # The compiler fuses the norms by itself.
            others = {name: models[name] for name in (UNTURNED, FUSED)}
            time_training(pair | others, arguments, compiled=True)
        for model in models.values():
            model.eval()
        if "eager" in arguments.only:
            others = {name: models[name] for name in (UNTURNED, NORMS)}
            time_generation(pair | others, arguments, compiled=False)
        if "compiled" in arguments.only:
            time_generation(pair, arguments, compiled=True)


if __name__ == "__main__":
    main()
