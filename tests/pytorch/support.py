"""What the tests of the host code share."""

import functools

import torch
import torch.nn.functional as F

import bwkernels
from tests.support import integers

# The host code is the same for every kernel, so its tests share the one that compiles fastest.
SMALL = bwkernels.GemmConfig(tile=(64, 32, 64), cluster=(1, 1))
small_gemm = functools.partial(bwkernels.gemm, config=SMALL)

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def reference(a, b, *, bias=None, c=None, alpha=1.0, beta=1.0, activation=None):
    """What `gemm` should give, by PyTorch in float64. It is differentiable."""
    result = alpha * torch.matmul(a.double(), b.double())
    if c is not None and beta != 0:
        result = result + beta * c.double()
    if bias is not None:
        result = result + (bias.double() if b.dim() > 1 else bias.double()[0])
    return ACTIVATIONS[activation](result)


def draw(target, *shape, dtype=torch.bfloat16):
    """Small integers on the target."""
    return integers(*shape, dtype=dtype).to(target.device)


def leaves(target, *shapes, dtype=torch.bfloat16):
    return [draw(target, *shape, dtype=dtype).requires_grad_() for shape in shapes]


def check_gradients(target, ours, theirs, inputs, **tolerances):
    """Compare two functions' results, and their gradients for one random upstream gradient.

    `theirs` gets float64 copies of the inputs. With no tolerances, all must be exact.
    """
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = ours(*inputs), theirs(*wide)
    upstream = draw(target, *actual.shape, dtype=actual.dtype)
    found = actual, *torch.autograd.grad(actual, inputs, upstream)
    wanted = expected, *torch.autograd.grad(expected, wide, upstream.double())
    for one, other in zip(found, wanted, strict=True):
        target.check_close(one, other, **(tolerances or {"rtol": 0, "atol": 0}))


def autocast(target, dtype=torch.bfloat16, **options):
    return torch.autocast("cuda" if target.on_gpu else "cpu", dtype, **options)
