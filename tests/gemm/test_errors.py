"""Bad input gets the right kind of error, which names the argument, before anything is written."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm.describe.validation import MAX_DIMENSION
from bwkernels.runtime import device
from tests.pytorch.support import SMALL, small_gemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.fixture(autouse=True)
def _nothing_launches(request):
    if DEVICE == "cuda" or "target" in request.fixturenames:
        yield
        return
    with bwkernels.emulate("sm_90a") as run:
        yield
    assert not run.launches


# The error, a part of its message, and what replaces the arguments of a valid 16×24×32 call.
BAD = [
    (TypeError, "a must be a torch.Tensor, got list", lambda: dict(a=[[1.0]])),
    (TypeError, "b must be a torch.Tensor, got NoneType", lambda: dict(b=None)),
    (TypeError, "bias must be a torch.Tensor", lambda: dict(bias=1.0)),
    (TypeError, "c must be a torch.Tensor", lambda: dict(c=0)),
    (TypeError, "out must be a torch.Tensor", lambda: dict(out="out")),
    (TypeError, "a must be a dense", lambda: dict(a=ones(16, 32).to_sparse())),
    (TypeError, "c must be a dense", lambda: dict(c=ones(16, 24).to_sparse())),
    (
        TypeError,
        "a must be a dense .* nested",
        lambda: dict(a=torch.nested.nested_tensor([ones(2, 32)], layout=torch.jagged)),
    ),
    (TypeError, "a must be .* got torch.float64", lambda: dict(a=ones(16, 32).double())),
    (TypeError, "b must be .* got torch.complex64", lambda: dict(b=ones(32, 24).cfloat())),
    (TypeError, "a must be .* got torch.int64", lambda: dict(a=ones(16, 32).long())),
    (TypeError, "fp32_precision", lambda: dict(a=ones(16, 32).float(), b=ones(32, 24).float())),
    (TypeError, "same dtype.*bfloat16 and torch.float16", lambda: dict(b=ones(32, 24).half())),
    (TypeError, "bias must be .* got torch.float64", lambda: dict(bias=ones(24).double())),
    (TypeError, "out must be .* got torch.int64", lambda: dict(out=ones(16, 24).long())),
    (TypeError, "out_dtype must be .* got torch.float64", lambda: dict(out_dtype=torch.float64)),
    (TypeError, "out_dtype must be .* got 'float32'", lambda: dict(out_dtype="float32")),
    (
        TypeError,
        "out has dtype .* out_dtype",
        lambda: dict(out=ones(16, 24), out_dtype=torch.float32),
    ),
    (TypeError, "alpha must be a real number, got complex", lambda: dict(alpha=1j)),
    (TypeError, "beta must be a real number, got Tensor", lambda: dict(beta=ones())),
    (TypeError, "activation must be", lambda: dict(activation=3)),
    (TypeError, "use_2cta must be", lambda: dict(use_2cta=1)),
    (TypeError, "batch_invariant must be", lambda: dict(batch_invariant="yes")),
    (TypeError, "max_sms must be an integer", lambda: dict(max_sms=2.0)),
    (TypeError, "config must be a GemmConfig, got dict", lambda: dict(config={})),
    (
        ValueError,
        "activation must be .*'silu', 'relu2', got 'swish'",
        lambda: dict(activation="swish"),
    ),
    (ValueError, "max_sms must be at least 1", lambda: dict(max_sms=0)),
    (ValueError, "at least one dimension", lambda: dict(a=ones())),
    (ValueError, r"\(16, 32\) .* \(24, 32\) .* 32 and 24", lambda: dict(b=ones(24, 32))),
    (ValueError, "do not broadcast", lambda: dict(a=ones(2, 16, 32), b=ones(3, 32, 24))),
    (ValueError, r"bias must have shape \(24,\), got \(16,\)", lambda: dict(bias=ones(16))),
    (ValueError, "bias must have shape", lambda: dict(bias=ones(1, 24))),
    (ValueError, "c of shape .* does not broadcast", lambda: dict(c=ones(16))),
    (ValueError, "c of shape .* does not broadcast", lambda: dict(c=ones(1, 16, 24))),
    (ValueError, r"out must have shape \(16, 24\)", lambda: dict(out=ones(0))),
    (ValueError, "b is on meta", lambda: dict(b=ones(32, 24).to("meta"))),
    (ValueError, "bias is on meta", lambda: dict(bias=ones(24).to("meta"))),
    (ValueError, "b has shape .* no memory", lambda: dict(b=freed(ones(32, 24)))),
    (ValueError, "may overlap itself", lambda: dict(out=ones(24).expand(16, 24))),
    (ValueError, "may overlap itself", lambda: dict(out=ones(999).as_strided((16, 24), (16, 1)))),
    (
        ValueError,
        f"K = {2**31}, but it can be at most {MAX_DIMENSION}",
        lambda: dict(a=ones(1).expand(16, 2**31), b=ones(1).expand(2**31, 24)),
    ),
    (
        ValueError,
        "use_2cta=True contradicts",
        lambda: dict(use_2cta=True, config=GemmConfig(use_2cta=False)),
    ),
]


@pytest.mark.parametrize("way", ["plain", "out", "autograd", "operator"])
@pytest.mark.parametrize(("error", "message", "changes"), BAD, ids=[case[1] for case in BAD])
def test_bad_arguments(error, message, changes, way):
    out, a = ones(16, 24), ones(16, 32).requires_grad_(way == "autograd")
    arguments = dict(a=a, b=ones(32, 24), out=out if way == "out" else None) | changes()
    if way == "autograd" and arguments["out"] is not None:
        a.requires_grad_(False)
    # Any torch function mode sends the call through the registered operator.
    mode = torch.device(DEVICE) if way == "operator" else contextlib.nullcontext()
    with mode, pytest.raises(error, match=message):
        bwkernels.gemm(**arguments)
    assert out.eq(1).all()


@pytest.mark.parametrize("name", ["a", "b", "bias", "c"])
def test_out_must_not_overlap_an_input(target, name):
    """Even if a call with the same shapes and strides has passed before."""
    shapes = {"a": (16, 16), "b": (16, 16), name: (16,) if name == "bias" else (16, 16)}
    memory = torch.ones(1024, dtype=torch.bfloat16, device=target.device)
    inputs = {key: memory.new_ones(shape) for key, shape in shapes.items()}
    small_gemm(**inputs, out=memory.new_ones(16, 16))
    if target.precompiling:
        return
    inputs[name] = memory[248 : 248 + inputs[name].numel()].view(shapes[name])
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        small_gemm(**inputs, out=memory[:256].view(16, 16))
    assert memory.eq(1).all()


def test_out_must_not_be_an_operand_or_a_transposed_c(target):
    x, y = (torch.ones(16, 16, dtype=torch.bfloat16, device=target.device) for _ in range(2))
    if target.precompiling:
        return  # The test above compiles these kernels.
    with pytest.raises(ValueError, match="out overlaps a"):
        small_gemm(x, y, out=x)
    with pytest.raises(ValueError, match="out may be c itself"):
        small_gemm(y, y, c=x.t(), out=x)
    assert x.eq(1).all()


@pytest.mark.parametrize(
    ("name", "valid", "equal_but_invalid"),
    [
        ("use_2cta", False, 0),
        ("batch_invariant", False, 0),
        ("max_sms", 1, True),
        ("alpha", 1, 1 + 0j),
    ],
)
def test_a_remembered_call_skips_no_check(name, valid, equal_but_invalid):
    a = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")
    bwkernels.gemm(a, a, **{name: valid})
    with pytest.raises(TypeError, match=name):
        bwkernels.gemm(a, a, **{name: equal_but_invalid})


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        bwkernels.gemm(ones(8, 8), ones(8, 8), True)


def test_cpu_tensors_point_to_the_emulator(monkeypatch):
    monkeypatch.setattr(bwkernels.emulator, "active", lambda: None)
    a = torch.ones(8, 8, dtype=torch.bfloat16)
    for operand in (a, a[:0], a.clone().requires_grad_()):
        with pytest.raises(ValueError, match=r"on cpu.*bwkernels\.emulate"):
            bwkernels.gemm(operand, a)


def test_an_unsupported_gpu_is_named(monkeypatch):
    facts = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: facts)
    with pytest.raises(RuntimeError, match=r"NVIDIA A100-SXM4-80GB.*sm_90a"):
        device.gpu.__wrapped__(0)


def test_too_many_tiles():
    a = torch.empty(2**30, 8, dtype=torch.bfloat16, device="meta")
    with bwkernels.precompile("sm_100a"), pytest.raises(ValueError, match="tiles"):
        bwkernels.gemm(a, a[: 2**20].t(), config=SMALL)


def test_explain_checks_as_gemm_does():
    with pytest.raises(ValueError, match="32 and 24"):
        bwkernels.explain(ones(16, 32), ones(24, 32))
    with pytest.raises(TypeError, match="no argument 'activaton'"):
        bwkernels.explain(ones(16, 32), ones(32, 24), activaton="relu")
    x, y = ones(16, 16), ones(16, 16)
    with pytest.raises(ValueError, match="out overlaps b"):
        bwkernels.explain(y, x.t(), out=x)
    assert bwkernels.explain(y, y, c=x, out=x).copies == []


@pytest.mark.parametrize(
    ("error", "device"),
    [
        (TypeError, {"arch": 100}),
        (TypeError, {"arch": ["sm_90a"]}),
        (ValueError, {"arch": ""}),
        (TypeError, {"sm_count": True}),
        (TypeError, {"sm_count": 148.0}),
        (ValueError, {"sm_count": 0}),
    ],
)
def test_a_bad_assumed_device_is_named(error, device):
    message, device = f"{next(iter(device))} must be", {"arch": "sm_100a"} | device
    with pytest.raises(error, match=message):
        bwkernels.explain(ones(16, 32), ones(32, 24), **device)
    with pytest.raises(error, match=message), bwkernels.precompile(**device):
        pass


def test_linear_speaks_of_its_own_arguments():
    with pytest.raises(TypeError, match="weight must be a torch"):
        bwkernels.linear(ones(16, 32), None)
    with pytest.raises(ValueError, match=r"weight must have shape \(N, K\)"):
        bwkernels.linear(ones(16, 32), ones(2, 24, 32))
    with pytest.raises(ValueError, match=r"32 and 24.*a is x and b is weight\.t"):
        bwkernels.linear(ones(16, 32), ones(32, 24))
    with pytest.raises(TypeError, match="model must be"):
        bwkernels.replace_linears([torch.nn.Linear(8, 8)])
