"""The kernels that the library chooses from: few enough to compile ahead of time."""

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.defaults import blackwell, hopper, hopper_narrow
from bwkernels.gemm.elements import bits
from bwkernels.gemm.spec import Signature


def kernels(
    arch: str, signature: Signature, fast_accum: bool = False, weight_stationary: bool = False
) -> tuple[GemmConfig, ...]:
    if arch != "sm_90a":
        return blackwell.kernels(signature, weight_stationary)
    if bits(signature.a_dtype) == bits(signature.b_dtype) == 16:
        return hopper.kernels(signature)
    return hopper_narrow.kernels(signature, fast_accum)
