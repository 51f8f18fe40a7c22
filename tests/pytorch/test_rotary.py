"""The rotary kernel gives the bits of transformers' functions, in results and in gradients."""

import importlib
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from bwkernels.pytorch.conversion.rotary_form import form_of
from bwkernels.pytorch.rotary import eager, operators
from bwkernels.rotary.call import Rotation
from bwkernels.torch_private import TorchDispatchMode

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def stock(family):
    file = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return file.apply_rotary_pos_emb


def ours(family):
    form = form_of(stock(family))
    return lambda *tensors: eager.turned(form, *tensors)


def compiled(family, backend="aot_eager", **options):
    form = form_of(stock(family))
    function = lambda *tensors: operators.turned(form, *tensors)  # noqa: E731
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def inputs(target, width=32, count=32, dtypes=(BF16, BF16), batch=2, tokens=5, heads=(5, 2)):
    """As a model has them: the heads are slices of one projection, with a value's NaN between."""
    joined = torch.randn(batch, tokens, sum(heads) + 1, width).to(target.device, dtypes[0])
    joined[:, :, -1] = math.nan
    q, k, _ = joined.transpose(1, 2).split([*heads, 1], 1)
    cos, sin = torch.randn(2, batch, tokens, count).to(target.device, dtypes[1])
    return [q.requires_grad_(), k.requires_grad_(), cos, sin]


@pytest.fixture
def kernel_only(monkeypatch):
    """From here on, PyTorch's operators may not stand in for the kernel."""
    return lambda: monkeypatch.delattr(Rotation, "composed")


def check_same(target, mine, theirs):
    for one, other in zip(mine, theirs, strict=True):
        assert (one.dtype, one.requires_grad) == (other.dtype, other.requires_grad)
        target.check_equal(one, other)


def check_with_gradients(target, function, family, tensors, upstream=torch.randn_like):
    mine, theirs = function(*tensors), stock(family)(*tensors)
    check_same(target, mine, theirs)
    grads = [upstream(x) for x in theirs]
    check_same(target, *(torch.autograd.grad(x, tensors[:2], grads) for x in (mine, theirs)))
    return mine, theirs


@pytest.mark.parametrize(
    ("family", "width", "count", "dtypes"),
    [
        ("llama", 128, 128, (BF16, BF16)),
        ("llama", 48, 48, (FP16, FP16)),
        ("llama", 32, 32, (BF16, FP32)),
        ("llama", 32, 32, (FP32, FP32)),
        ("olmo2", 32, 32, (BF16, FP32)),
        ("phi3", 96, 96, (BF16, BF16)),
        ("phi3", 80, 32, (BF16, BF16)),
        ("phi3", 64, 48, (BF16, FP32)),
        ("gpt_oss", 64, 32, (BF16, BF16)),
    ],
    ids=str,
)
def test_results_strides_and_gradients_are_the_functions_own(
    target, kernel_only, family, width, count, dtypes
):
    function, tensors = ours(family), inputs(target, width, count, dtypes)
    kernel_only()
    mine, theirs = check_with_gradients(target, function, family, tensors)
    assert [x.stride() for x in mine] == [x.stride() for x in theirs]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_any_bits_come_out_as_in_pytorch(target, kernel_only, dtype):
    """Among them are subnormal numbers, infinities and NaN."""
    function = ours("llama")
    kernel_only()
    shapes = (1, 3, 40, 64), (1, 1, 40, 64), (1, 40, 64), (1, 40, 64)
    bits = [torch.randint(-(2**15), 2**15, shape, dtype=torch.int16) for shape in shapes]
    tensors = [x.view(dtype).to(target.device) for x in bits]
    check_same(target, function(*tensors), stock("llama")(*tensors))


def _shifted(x):
    return torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view(x.shape)


LAYOUTS = {
    "one token": lambda q, k, cos, sin: (q[:, :, :1], k[:, :, :1], cos[:, :1], sin[:, :1]),
    "shared angles": lambda q, k, cos, sin: (q, k, cos[:1], sin[:1]),
    "transposed angles": lambda q, k, cos, sin: (q, k, cos.mT.contiguous().mT, sin),
    "contiguous": lambda q, k, cos, sin: (q.contiguous(), k.contiguous(), cos, sin),
    "unaligned": lambda q, k, cos, sin: (_shifted(q).requires_grad_(), k, cos, _shifted(sin)),
    "negative view": lambda q, k, cos, sin: (q, k, torch._neg_view(cos), sin),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_reaches_the_kernel(target, kernel_only, layout):
    function = ours("llama")
    kernel_only()
    for _ in range(2):  # The second call is a prepared one.
        check_with_gradients(target, function, "llama", LAYOUTS[layout](*inputs(target)))


@pytest.mark.parametrize(
    "upstream",
    [lambda y: y.new_ones(()).expand_as(y), lambda y: torch.randn_like(y).mT.contiguous().mT],
    ids=["of a sum", "transposed"],
)
def test_a_gradient_may_have_any_layout(target, kernel_only, upstream):
    function = ours("llama")
    kernel_only()
    check_with_gradients(target, function, "llama", inputs(target), upstream)


def test_the_gradient_lies_as_the_projection_wants_it(target):
    tensors = inputs(target)
    results = ours("phi3")(*tensors)
    grads = torch.autograd.grad(results, tensors[:2], [torch.ones_like(x) for x in results])
    assert all(x.transpose(1, 2).is_contiguous() for x in grads)


def test_a_frozen_key_stays_frozen(target):
    q, k, cos, sin = inputs(target)
    results = [function(q, k.detach(), cos, sin) for function in (ours("llama"), stock("llama"))]
    check_same(target, *results)
    check_same(target, *(torch.autograd.grad(x[0].sum(), q) for x in results))


@pytest.mark.parametrize(
    ("family", "count", "dtypes"),
    [("llama", 32, (BF16, BF16)), ("phi3", 16, (BF16, FP32)), ("gpt_oss", 16, (FP16, FP16))],
)
def test_a_dispatch_mode_sees_operators_with_the_same_results(target, family, count, dtypes):
    function, tensors = ours(family), inputs(target, 32, count, dtypes)
    with Watcher():
        mine, theirs = check_with_gradients(target, function, family, tensors)
    assert [x.stride() for x in mine] == [x.stride() for x in theirs]
    assert not target.emulated or not target.run.launches


def test_a_checkpoint_may_be_recomputed_outside_the_mode_of_its_forward(target):
    function = ours("llama")

    def watched(*tensors):
        with Watcher():
            return checkpoint(function, *tensors, use_reentrant=False)

    check_with_gradients(target, watched, "llama", inputs(target))


def test_second_derivatives_and_batched_gradients(target):
    tensors, found = inputs(target, dtypes=(FP32, FP32)), []
    upstream = torch.randn(3, *tensors[0].shape, device=target.device)
    for function in (ours("llama"), stock("llama")):
        y = function(*tensors)[0]
        (first,) = torch.autograd.grad(y.square().sum(), tensors[0], create_graph=True)
        batched = torch.autograd.grad(y, tensors[0], upstream, True, is_grads_batched=True)
        found.append([*batched, *torch.autograd.grad(first.square().sum(), tensors[0])])
    check_same(target, *found)


LEFT = {
    "learned angles": lambda q, k, cos, sin: (q, k, cos.clone().requires_grad_(), sin),
    "float64": lambda *tensors: [x.double() for x in tensors],
    "two kinds of half": lambda q, k, cos, sin: (q, k, cos.half(), sin.half()),
    "a key of another length": lambda q, k, cos, sin: (q[:, :, :1], k, cos[:, :1], sin[:, :1]),
    "angles without a batch": lambda q, k, cos, sin: (q, k, cos[0], sin[0]),
    "angles for more sequences": lambda q, k, cos, sin: (q[:1], k[:1], cos, sin),
    "too few angles": lambda q, k, cos, sin: (q, k, cos[..., :16], sin[..., :16]),
    "narrow heads": lambda *tensors: [x[..., :8] for x in tensors],
    "no tokens": lambda *tensors: [x[..., :0, :] for x in tensors],
    "expanded heads": lambda q, k, cos, sin: (q[:, :1].expand_as(q), k, cos, sin),
    "no key": lambda q, k, cos, sin: (q, None, cos, sin),
}


@pytest.mark.parametrize("case", LEFT)
def test_an_unusual_call_is_left_to_the_models_function(target, case):
    assert ours("llama")(*LEFT[case](*inputs(target))) is None


@pytest.mark.parametrize("case", [*LEFT, "decoding"])
def test_the_compiler_leaves_those_calls_too_and_decoding(target, fresh_compiler, case):
    tensors = LEFT[case](*inputs(target, tokens=17)) if case in LEFT else inputs(target, tokens=16)
    assert compiled("llama")(*tensors) is None


@pytest.mark.parametrize(
    ("family", "count", "dtypes", "backend", "dynamic"),
    [
        ("llama", 32, (BF16, BF16), "inductor", False),
        ("llama", 32, (BF16, BF16), "aot_eager", True),
        ("olmo2", 32, (BF16, FP32), "aot_eager", False),
        ("phi3", 16, (BF16, BF16), "aot_eager", True),
        ("gpt_oss", 16, (BF16, BF16), "eager", False),
    ],
    ids=str,
)
def test_a_compiled_graph_has_the_kernel_and_the_eager_bits(
    target, fresh_compiler, kernel_only, family, count, dtypes, backend, dynamic
):
    function = compiled(family, backend, dynamic=dynamic)
    kernel_only()
    for batch, tokens in (4, 17), (3, 20), (1, 19):
        tensors = inputs(target, 32, count, dtypes, batch, tokens)
        with torch.compiler.set_stance(
            "fail_on_recompile" if dynamic and batch == 3 else "default"
        ):
            mine, theirs = check_with_gradients(target, function, family, tensors)
        assert [x.stride()[1:] for x in mine] == [x.stride()[1:] for x in theirs]


def test_the_operator_has_a_second_derivative_and_keeps_a_frozen_key(target, fresh_compiler):
    (q, k, *angles), found = inputs(target, dtypes=(FP32, FP32), tokens=17), []
    for function in (compiled("llama", "eager"), stock("llama")):
        y, key = function(q, k.detach(), *angles)
        (first,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
        found.append([key, *torch.autograd.grad(first.square().sum(), q)])
    check_same(target, *found)


def test_the_operators_check_their_arguments(target):
    q, k, cos, sin = (x.detach() for x in inputs(target))
    forward, backward = torch.ops.bwkernels.rotary, torch.ops.bwkernels.rotary_gradient
    for operator, last in (forward, False), (backward, BF16):
        with pytest.raises(ValueError, match=r"cannot take .* \(2, 4, 32\) of torch.bfloat16"):
            operator(q, k, cos[:, :4], sin[:, :4], "ALL", last)
    with pytest.raises(TypeError, match="dtype must be bfloat16, float16 or float32"):
        backward(q, k, cos, sin, "ALL", torch.int8)
    assert not target.emulated or not target.run.launches
    with pytest.raises(ValueError, match="no gradient for cos and sin"):
        forward(q, k, cos.requires_grad_(), sin, "ALL", False)


def test_forward_mode_is_left_to_the_models_function(target):
    function, (q, *others) = ours("llama"), inputs(target)
    with forward_ad.dual_level():
        assert function(forward_ad.make_dual(q, q.detach()), *others) is None


def test_a_freed_tensor_is_an_error_and_not_a_launch(target):
    if target.precompiling:
        pytest.skip("a meta tensor has no memory to free")
    function, tensors = ours("llama"), inputs(target)
    function(*tensors)
    tensors[2].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"cos has shape .* but no memory"):
        function(*tensors)
