import pytest

from bwkernels.gemm import api
from bwkernels.pytorch import shortcut


@pytest.fixture
def products(monkeypatch):
    """The arguments of each product from here on."""
    calls, original = [], api.gemm

    def record(*arguments):
        calls.append(api.Request(*arguments))
        return original(*arguments)

    monkeypatch.setattr(api, "gemm", record)
    monkeypatch.setattr(shortcut, "repeat", lambda *tensors: None)
    return calls
