"""The layers of Hugging Face's transformers that `convert` takes. It imports that library."""

import torch
import torch.fx
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]
from transformers import pytorch_utils

from bwkernels.pytorch.compiled import product
from bwkernels.pytorch.conversion.kind import Kind
from bwkernels.pytorch.conversion.layer import SETTINGS, Layer
from bwkernels.pytorch.conversion.layer_kind import LayerKind
from bwkernels.pytorch.functional import gemm

torch.fx.wrap("gemm")


class Conv1D(Layer, pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is (K, N), on our kernels. Pickles name this class."""

    __constants__ = SETTINGS
    stock_class = pytorch_utils.Conv1D
    is_transposed = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not is_scripting():
            if self.is_plain:
                if is_dynamo_compiling() and isinstance(x, torch.Tensor):
                    return product(x, self.weight, self.bias)
                return gemm(x, self.weight, bias=self.bias)
            if self.quantized() is not None:
                return self.general_forward(x, self.weight, self.bias)
        return self.general_forward(x, self.weight.t(), self.bias)

    def weight_shape(self) -> tuple[int, int]:
        return self.nx, self.nf

    def __repr__(self) -> str:
        return f"bwkernels.{super().__repr__()}"


KINDS: tuple[Kind, ...] = (LayerKind(Conv1D),)
