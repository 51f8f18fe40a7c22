import math

import pytest
import torch

from bwkernels.bench import accuracy, timing
from bwkernels.bench.accuracy import Reference, WrongResult
from bwkernels.bench.measure import Bench
from bwkernels.bench.shapes import Shape
from bwkernels.runtime.device import Device

CARD = Device("Test card", "sm_100a", 4, 1e12, 4096)


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def raising(error):
    def contestant(a, b):
        raise error

    return contestant


def bench(timed):
    def timer(contestants, inputs):
        timed.extend(contestants)
        return {name: timing.Timing((1.0, 2.0, 9.0)) for name in contestants}

    return Bench(CARD, torch.device("cpu"), timer)


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def operands(request):
    torch.manual_seed(0)
    return Shape(96, 80, 4096).operands(request.param, "cpu")


def test_the_error_is_that_of_one_rounding_whatever_the_chunks(operands, monkeypatch):
    a, b = operands
    exact = a.double() @ b.double()
    expected = float((product(a, b) - exact).norm() / exact.norm())
    monkeypatch.setattr(accuracy, "_CHUNK_ELEMENTS", 1000)
    assert Reference(a, b).error(product(a, b)) == pytest.approx(expected)


@pytest.mark.parametrize("fault", [math.nan, math.inf, 32.0])
def test_one_bad_element_is_noticed(operands, fault):
    result = product(*operands)
    result[-1, -1] += fault
    with pytest.raises(WrongResult):
        Reference(*operands).error(result)


def test_a_missing_slice_of_k_is_noticed(operands):
    a, b = operands
    with pytest.raises(WrongResult):
        Reference(a, b).error(product(a[:, 2:], b[2:]))


def test_only_right_results_are_timed():
    timed = []
    contestants = {
        "right": product,
        "wrong": lambda a, b: 2 * product(a, b),
        "picky": raising(ValueError("no such tile")),
        "broken": raising(RuntimeError("no compiler")),
    }
    outcomes = bench(timed).measure(Shape(8, 8, 8), contestants)
    assert timed == ["right"]
    assert [o.status for o in outcomes.values()] == ["ok", "wrong", "unsupported", "failed"]
    assert (outcomes["right"].timing.median, outcomes["picky"].note) == (2.0, "no such tile")


def test_a_contestant_that_writes_nothing_does_not_inherit_the_answer():
    memory = torch.empty(8, 8, dtype=torch.bfloat16)
    contestants = {"first": lambda a, b: memory.copy_(product(a, b)), "idle": lambda a, b: memory}
    assert bench([]).measure(Shape(8, 8, 8), contestants)["idle"].status == "wrong"


def test_running_out_of_memory_is_an_outcome():
    outcomes = bench([]).measure(Shape(8, 8, 8), {"greedy": raising(torch.OutOfMemoryError())})
    assert outcomes["greedy"].status == "out of memory"
