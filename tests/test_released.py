"""What version 0.1.0 offered, and what it wrote, still works. tests/data holds its own output."""

import dataclasses
import importlib
import pickle
from pathlib import Path

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig, quantize
from bwkernels.gemm import api
from bwkernels.gemm.choose.candidates import Kernel
from bwkernels.gemm.choose.cost.figures import figures_of
from bwkernels.gemm.choose.cost.kernel import costs_of
from bwkernels.gemm.choose.ranking import Ranker
from bwkernels.gemm.choose.table import Table
from bwkernels.gemm.sm90.spec import Sm90Spec
from bwkernels.pytorch.modules import Linear
from bwkernels.runtime.device import flagship
from tests.pytorch.support import SMALL, draw, reference
from tests.support import HOPPER

DATA = Path(__file__).parent / "data"


def lines(name):
    return (DATA / name).read_text().splitlines()


@pytest.mark.needs_dsl
def test_every_public_name_imports_from_its_old_path():
    missing = [
        f"{path}.{name}"
        for path, *names in map(str.split, lines("names-0.1.0.txt"))
        for module in [importlib.import_module(path)]
        for name in names
        if not hasattr(module, name)
    ]
    assert missing == []


def test_an_old_path_is_the_same_module_under_another_name(monkeypatch):
    from bwkernels.gemm import tuned as old
    from bwkernels.gemm.choose import tuned as new

    monkeypatch.setattr(old, "FORMAT", 99)
    assert new.FORMAT == 99 and old.lookup is new.lookup
    assert not hasattr(old, "no_such_name")


def test_pickles_open():
    saved = torch.load(DATA / "pickles-0.1.0.pt", weights_only=False)
    assert saved["config"] == GemmConfig(tile=(128, 128, 64), swap_ab=True, acc_dtype=torch.float32)
    assert saved["config"].to_text() == "tile=128x128x64 acc_dtype=float32 swap_ab=True"
    assert type(saved["layer"]) is Linear
    x = torch.empty(3, 8, dtype=torch.bfloat16, device="meta")
    assert saved["layer"].to("meta")(x).shape == (3, 2)


@pytest.mark.parametrize("text", lines("schemas-0.1.0.txt"), ids=lambda text: text.split("(")[0])
def test_an_operator_still_takes_its_old_arguments(text):
    old = torch._C.parse_schema(text)
    new = getattr(torch.ops.bwkernels, old.name.partition("::")[2]).default._schema
    assert new.is_backward_compatible_with(old)


def test_a_config_is_read_as_exported_programs_spell_it():
    config = GemmConfig(tile=(64, 32, 64), scheduler="static", acc_dtype=torch.int32, trim=0)
    assert (
        GemmConfig.from_text("tile=64,32,64 scheduler=static acc_dtype=torch.int32 trim=0")
        == config
    )
    assert (
        GemmConfig.from_text(config.to_text()) == GemmConfig.from_dict(config.to_dict()) == config
    )


def meta(*shape, format=None):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    return x if format is None else quantize(x, format)


@pytest.mark.parametrize(
    ("a", "b", "key"),
    [
        (meta(3, 5, 64), meta(64, 32), "1x15x32x64 nnn bfloat16 bfloat16 bfloat16"),
        (meta(64, 5).t(), meta(2, 32, 64).mT, "2x5x32x64 ttn bfloat16 bfloat16 bfloat16"),
        (
            meta(5, 64, format="fp8_row"),
            meta(32, 64, format="fp8").t(),
            "1x5x32x64 ntn float8_e4m3fn float8_e4m3fn bfloat16 row/tensor",
        ),
        (
            meta(5, 64),
            meta(32, 64, format="int8_row").t(),
            "1x5x32x64 ntn bfloat16 int8 bfloat16 None/row",
        ),
        (
            meta(5, 128, format="nvfp4"),
            meta(32, 128, format="nvfp4").t(),
            "1x5x32x128 ntn e2m1 e2m1 bfloat16 e4m3/16 tensor/tensor",
        ),
    ],
)
def test_tuning_keys_stay(a, b, key):
    assert bwkernels.explain(a, b, "sm_100a").tuning_key == key


def scaled_plan(**fields):
    a, b = meta(512, 512, format="fp8_group"), meta(512, 512, format="fp8_block").t()
    return bwkernels.explain(a, b, HOPPER, config=GemmConfig(**fields))


def test_a_spec_that_is_built_by_hand_is_the_one_that_the_library_compiles():
    plan = scaled_plan(tile=(128, 128, 128))
    made = Sm90Spec.of(HOPPER, plan._spec.signature, plan.config)
    assert (
        made == plan._spec == Sm90Spec(**dataclasses.asdict(made) | {"signature": made.signature})
    )
    assert pickle.loads(pickle.dumps(made)) == made


def test_the_costs_of_one_kernel_are_those_that_rank_it():
    spec = scaled_plan(tile=(128, 256, 128))._spec
    ranker = Ranker(
        Table([(Kernel(spec, GemmConfig()), [256])]), flagship(HOPPER), figures_of(HOPPER)
    )
    assert spec.uncalibrated_promotions > 0
    assert costs_of(spec, 256).block_limits == pytest.approx(ranker._costs.block_limits.item())


@pytest.mark.parametrize("target", [HOPPER], indirect=True)
def test_a_prepared_call_takes_its_old_arguments(target):
    call = api.prepared(draw(target, 8, 24), draw(target, 24, 16), config=SMALL)
    a, b = draw(target, 8, 24), draw(target, 24, 16)
    target.check_equal(call(a, b, None, None, 1.0, 1.0, None), reference(a, b))
