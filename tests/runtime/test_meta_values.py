"""Under `precompile`, code that reads the values of meta tensors runs on made-up ones."""

import pytest
import torch

import bwkernels
from bwkernels.rotary.spec import RotarySpec
from bwkernels.runtime import targets
from bwkernels.runtime.device import flagship
from tests.support import HOPPER


def test_integers_keep_their_values_through_views_and_writes():
    with bwkernels.precompile(HOPPER):
        positions = torch.arange(6, device="meta")
        positions.view(2, 3)[1] += 10
        assert positions.tolist() == [0, 1, 2, 13, 14, 15] and int(positions.sum()) == 45
        assert torch.tensor([4, 7]).to("meta")[1].item() == 7
        assert torch.empty(6, 8, device="meta")[positions > 1].shape == (4, 8)
        assert (found := positions.nonzero()).is_meta and found.shape == (5, 1)
    with pytest.raises(RuntimeError, match="meta"):
        positions[0].item()


def test_what_is_unknown_is_made_up():
    mask, x = torch.empty(4, dtype=torch.long, device="meta"), torch.empty(4, device="meta")
    with bwkernels.precompile(HOPPER):
        assert mask.all() and not x.isnan().any() and x.argmax() == 0 and x.sum().item() == 1


def test_a_real_error_is_not_hidden():
    with bwkernels.precompile(HOPPER), pytest.raises((RuntimeError, IndexError)):
        torch.empty(4, 4, device="meta")[torch.ones(5, dtype=torch.bool, device="meta")]


def test_torch_compile_still_compiles():
    graphs = []
    compiled = torch.compile(
        lambda x: x + 1, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    with bwkernels.precompile(HOPPER):
        assert compiled(torch.arange(3, device="meta")).tolist() == [1, 2, 3]
    assert len(graphs) == 1


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"cache_implementation": "static"}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_generate_runs_its_prompt_and_every_step(options):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=104, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_attention_heads=2)
        )
        prompt = torch.ones(2, 5, dtype=torch.long)
    bwkernels.convert(model.bfloat16())
    shapes, recipes = [], []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[:2]))
    with bwkernels.precompile(HOPPER), targets.on_meta(flagship(HOPPER), recipes.append):
        result = model.generate(prompt, attention_mask=prompt, max_new_tokens=4, **options)
    assert result.shape == (2, 9) and shapes == [(2, 5), *[(2, 1)] * 3]
    products = [recipe for recipe in recipes if not isinstance(recipe, RotarySpec)]
    assert len(products) == 4 * 7  # Four of attention, two of the MLP, and the head.
    assert len(recipes) - len(products) == 4
