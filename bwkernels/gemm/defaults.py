"""The kernels that the library chooses from: few enough to compile ahead of time."""

from bwkernels.gemm.config import GemmConfig


def _kernel(
    tile: tuple[int, int, int], cluster: tuple[int, int] = (1, 1), **fields: object
) -> GemmConfig:
    return GemmConfig(tile=tile, cluster=cluster, **fields)  # type: ignore[arg-type]


HOPPER = (
    _kernel((128, 256, 64), (2, 1)),
    _kernel((128, 128, 64)),
    _kernel((64, 16, 128), swap_ab=True),
)

BLACKWELL = (
    _kernel((256, 256, 64), (2, 1)),
    _kernel((128, 128, 64)),
    _kernel((128, 16, 128), swap_ab=True),
)
