import argparse
import gc
import importlib.util
import re

import pytest
import torch

import bwkernels
from bwkernels.runtime.device import flagship, gpu
from tests.support import ARCHS, Target


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `wide`")
    parser.addoption(
        "--shard",
        metavar="I/N",
        type=_shard,
        default=(1, 1),
        help="run only the I-th of N shares of the tests, such as 2/4",
    )
    parser.addoption(
        "--precompile",
        metavar="ARCH",
        help="only compile the kernels that the suite needs on a GPU of this architecture",
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # Tracing makes so many objects that collecting took 6% of the time.
    config.addinivalue_line("markers", "needs_dsl: skipped where the CuTe DSL is not installed")
    config.addinivalue_line("markers", "wide: a further case or a mutant, run only with --all")
    config.addinivalue_line("markers", "quantize_kernel: the emulator runs `quantize` too")


@pytest.hookimpl(trylast=True)  # After -k and -m, so that the shards share out what those leave.
def pytest_collection_modifyitems(config, items):
    chosen = list(items)
    if config.getoption("--precompile"):  # With the wide tests, since scripts/gpu-check runs them.
        chosen = [item for item in chosen if "target" in item.fixturenames]
    elif not config.getoption("--all"):
        chosen = [item for item in chosen if not item.get_closest_marker("wide")]
    shard, shards = config.getoption("--shard")
    chosen = chosen[shard - 1 :: shards]
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_dsl") and not importlib.util.find_spec("cutlass"):
        pytest.skip("needs the CuTe DSL")


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    """The same random inputs in every run, and no tuning file of the user's."""
    torch.manual_seed(0)
    monkeypatch.setenv("BWKERNELS_TUNING_DIR", str(tmp_path_factory.getbasetemp() / "tuning"))


@pytest.fixture(params=ARCHS)
def target(request, monkeypatch):
    """The GPU if there is one, and else each architecture on the strict emulator.

    `parametrize("target", [arch], indirect=True)` narrows a test to one architecture.
    """
    arch, compile_for = request.param, request.config.getoption("--precompile")
    if compile_for:
        if arch != _family(compile_for):
            pytest.skip(f"compiling for {compile_for}")
        with bwkernels.precompile(compile_for):
            yield Target(compile_for, torch.device("meta"), flagship(compile_for).sm_count)
    elif torch.cuda.is_available():
        card = gpu(0)
        if arch != _family(card.arch):
            pytest.skip(f"the GPU is {card.arch}")
        yield Target(card.arch, torch.device("cuda", 0), card.sm_count)
    else:
        # Most tests quantize only to make their operands, which needs no compile and no emulation.
        if not request.node.get_closest_marker("quantize_kernel"):
            monkeypatch.setattr("bwkernels.pytorch.quantize.kernel_target", lambda device: None)
        with bwkernels.emulate(arch, strict=True) as run:
            yield Target(arch, torch.device("cpu"), run.sm_count, run)


def _family(arch):
    return arch if arch == "sm_90a" else "sm_100a"


def _shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 1 to N, such as 2/4; got {text}")
    return int(match[1]), int(match[2])


@pytest.fixture
def tf32():
    """Allows float32 operands. PyTorch's switch is no attribute that `monkeypatch` can restore."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before
