"""The ways of calling `gemm` that a sweep sets against each other, and other libraries' GEMMs."""

import functools
import importlib
import importlib.util
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bwkernels import gemm
from bwkernels.bench.measure import Product
from bwkernels.bench.precisions import LOW_PRECISIONS, Dtype, twin_of
from bwkernels.gemm.config import GemmConfig
from bwkernels.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Variant:
    """A call of `gemm`; with no arguments, the plain one."""

    config: GemmConfig | None = None
    batch_invariant: bool = False

    @property
    def name(self) -> str:
        words = ["bwkernels", self.config.to_text() if self.config else ""]
        words.append("batch_invariant" if self.batch_invariant else "")
        return " ".join(filter(None, words))

    def with_fast_accum(self) -> "Variant":
        return replace(self, config=replace(self.config or GemmConfig(), fast_accum=True))

    @property
    def arguments(self) -> dict[str, Any]:
        return {"config": self.config, "batch_invariant": self.batch_invariant}

    @property
    def product(self) -> Product:
        return functools.partial(gemm, **self.arguments)


def variants(choices: Mapping[str, Sequence[Any]], batch_invariant: bool = False) -> list[Variant]:
    """The plain call, then each combination of `choices`, which maps config fields to values."""
    configs: list[GemmConfig | None] = [None]
    if choices:
        for values in itertools.product(*choices.values()):
            configs.append(GemmConfig(**dict(zip(choices, values, strict=True))))
    found = [Variant(), *(Variant(config, batch_invariant) for config in configs)]
    return list(dict.fromkeys(found))


def installed_peers(dtype: Dtype = torch.bfloat16) -> dict[str, Product]:
    """QuACK and DeepGEMM, where they are installed and are raced in this type."""
    peers: dict[str, Product] = {}
    for name, module, call, is_raced in (
        ("QuACK", "quack.gemm_interface", _quack, dtype not in LOW_PRECISIONS),
        ("DeepGEMM", "deep_gemm", _deep_gemm, dtype not in LOW_PRECISIONS),
        ("DeepGEMM", "deep_gemm", _deep_gemm_in_blocks, dtype == "fp8_block"),
    ):
        if not is_raced or importlib.util.find_spec(module.partition(".")[0]) is None:
            continue
        try:
            peers[name] = functools.partial(_call_peer, call, importlib.import_module(module))
        except Exception as error:  # Their imports compile and load native code.
            warnings.warn(f"leaving out {name}, which does not import: {error}", stacklevel=2)
    return peers


def _call_peer(call: Any, module: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    try:
        return call(module, a, b)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each refuses a shape with exceptions of its own.
        raise NotImplementedError(str(error) or type(error).__name__) from None


def _quack(module: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return module.gemm(a, b, tuned=False)  # Its tuner compiles for minutes on each shape.


def _deep_gemm(module: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(a.shape[0], b.shape[1])
    module.bf16_gemm_nn(a, b, out)  # It reads the layout from the strides.
    return out


def _deep_gemm_in_blocks(module: Any, a: QuantizedTensor, b: QuantizedTensor) -> torch.Tensor:
    """The scales of `a` are laid out ahead, as it wants them, so it launches only its product."""
    out = torch.empty(a.shape[0], b.shape[1], dtype=torch.bfloat16, device=a.device)
    weight = b.data[: a.k].t(), b.stored.scales
    module.fp8_gemm_nt((a.data[:, : a.k], twin_of(a)), weight, out)
    return out


describe = GemmConfig.to_text  # Its earlier name.
