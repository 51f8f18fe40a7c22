"""The kernels that the library chooses from: few enough to compile ahead of time."""

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults import blackwell, hopper
from bwkernels.gemm.spec import Signature


def kernels(arch: str, signature: Signature) -> tuple[GemmConfig, ...]:
    return (hopper if arch == "sm_90a" else blackwell).kernels(signature)
