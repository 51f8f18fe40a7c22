"""The kernels that a gated MLP chooses keep to the gates, and none of them spills."""

import pytest
import torch

import bwkernels
from bwkernels.gemm import api
from bwkernels.gemm.spec.program import Program, call
from bwkernels.machine_code import disassemble, inspect
from bwkernels.machine_code.listing import parse
from bwkernels.pytorch.epilogue import trace
from bwkernels.pytorch.epilogue.lowering import program_of
from bwkernels.pytorch.mlp.backward import _epilogue
from tests.support import ARCHS, BLACKWELL, HOPPER, wide

pytestmark = pytest.mark.needs_dsl

HIDDEN, WIDTH = 4096, 14336


def _gradients(grad, gate, up):
    sigmoid = call("sigmoid", gate)
    silu = gate * sigmoid
    return grad * up * (sigmoid + silu - silu * sigmoid), grad * silu, silu * up


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def plan(arch, step, tokens):
    x, pair = meta(tokens, HIDDEN), meta(tokens, 2, WIDTH).unbind(1)
    if step == "backward":
        given = {"activation": Program.of(_gradients, 3), "extras": pair, "more_outs": pair}
        return api.explain(x, meta(HIDDEN, WIDTH), arch, **given)
    given = {"activation": "swiglu"}
    if step == "saving":
        program = Program.of(lambda gate, up: (call("gelu", gate) * up, gate, up), 2)
        given = {"activation": program, "more_outs": pair, "bias": meta(2 * WIDTH)}
    return api.explain(x, meta(2 * WIDTH, HIDDEN).t(), arch, **given)


@pytest.mark.parametrize("arch", [BLACKWELL, wide(HOPPER)])
@pytest.mark.parametrize("tokens", [wide(16), wide(2048), 16384])
@pytest.mark.parametrize("step", ["forward", wide("saving"), wide("backward")])
def test_no_gate_fails(arch, step, tokens):
    chosen = plan(arch, step, tokens)
    code = inspect(chosen.cubin)
    assert code.local_bytes == code.local_accesses == 0
    if arch == BLACKWELL:
        assert code.failures(chosen.config.tile) == []


def backward_plan(activation):
    x, (gate, up, *outs) = meta(16384, HIDDEN), meta(16384, 4, WIDTH).unbind(1)
    given = {"extras": (gate, up), "more_outs": tuple(outs)}
    program = program_of(_epilogue(activation, True))
    return api.explain(x, meta(HIDDEN, WIDTH), HOPPER, activation=program, **given)


def long_gate():
    return trace.record(lambda gate, up: [torch.nn.functional.mish(gate) * up], 2)


@pytest.mark.parametrize(("name", "most"), [("swiglu", 11), ("geglu_tanh", 15), ("geglu", 22)])
def test_a_gates_gradient_shares_the_work_of_its_value(name, most):
    assert program_of(_epilogue(name, True)).cost <= most


def test_a_long_epilogue_gets_a_tile_with_fewer_elements_in_a_thread():
    short, long = (backward_plan(x).config for x in ("swiglu", long_gate()))
    assert short.pingpong and short.tile[:2] == (128, 192)
    assert not long.pingpong


@pytest.mark.wide
@pytest.mark.parametrize("name", ["swiglu", "geglu_tanh", "geglu", "reglu"])
def test_hoppers_backward_fits_the_registers_and_the_instruction_cache(name):
    cubin = backward_plan(name).cubin
    assert inspect(cubin).local_bytes == 0
    assert len(parse(disassemble(cubin))[0]) * 16 <= 128 * 1024


@pytest.mark.wide
@pytest.mark.parametrize("arch", ARCHS)
def test_a_large_backward_streams_both_matrices(arch):
    assert "ld.global" not in plan(arch, "backward", 16384).ptx


@pytest.mark.wide
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "function", [lambda y, s: 30 * torch.tanh(y / 30) * s, lambda y, s: torch.sin(y * s)]
)
def test_a_users_function_passes_the_gates(arch, function):
    a = meta(HIDDEN, HIDDEN)
    chosen = bwkernels.explain(a, a.t(), arch, activation=function, extras=(a[0],))
    assert inspect(chosen.cubin).failures(chosen.config.tile) == []
