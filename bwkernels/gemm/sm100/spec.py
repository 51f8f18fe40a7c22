"""The shape of a Blackwell kernel. Plain Python."""

from dataclasses import dataclass

from bwkernels.gemm.spec import KernelSpec

TMEM_COLUMNS = 512


@dataclass(frozen=True)
class Sm100Spec(KernelSpec):
    """Tensor memory has 128 lanes, and warp w reaches only lanes 32 (w % 4) to 32 (w % 4) + 31.

    How a CTA's rows of one MMA lie in them (the PTX ISA's name for the layout in brackets):

    - 128 rows: row m is lane m (A for a pair, D for one CTA).
    - 64 rows, of a pair: the columns' second half lies in lanes 64 to 127 (B).
    - 64 rows, alone: each warp's 16 rows lie in the first half of its lanes (F).
    """

    entry = "bwkernels.gemm.sm100.kernel"

    @property
    def mma_rows(self) -> int:
        """This CTA's rows of one MMA."""
        return min(self.cta_rows, 128)

    @property
    def mmas(self) -> int:
        """A 512-row tile is two MMAs that share B."""
        return self.cta_rows // self.mma_rows

    @property
    def column_groups(self) -> int:
        return 2 if self.pair and self.mma_rows == 64 else 1

    @property
    def warp_columns(self) -> int:
        return self.tile[1] // self.column_groups

    @property
    def warp_rows(self) -> int:
        return self.mma_rows * self.column_groups // 4

    @property
    def slab_rows(self) -> tuple[int, ...]:
        return tuple(range(0, self.warp_rows, 16))

    @property
    def epilogue_warps(self) -> int:
        return 4 * self.mmas

    @property
    def accumulator_columns(self) -> int:
        return self.mmas * self.warp_columns

    @property
    def accumulators(self) -> int:
        """With two, the epilogue of one tile overlaps the MMAs of the next."""
        return min(2, TMEM_COLUMNS // self.accumulator_columns)

    @property
    def tmem_columns(self) -> int:
        """Allocations are powers of two."""
        return max(32, 1 << (self.accumulators * self.accumulator_columns - 1).bit_length())

    @property
    def warps(self) -> int:
        return self.epilogue_warps + 3

    def check_shape(self) -> None:
        super().check_shape()
        m, n, _ = self.tile
        if self.pair and self.cluster[0] % 2:
            raise ValueError(
                f"cluster={self.cluster} holds no pair: 2-SM MMA needs an even number of CTAs "
                "along m, as in cluster=(2, 1), or else use_2cta=False"
            )
        if max(1, self.cta_rows // 128) * n > TMEM_COLUMNS:
            raise ValueError(
                f"tile={self.tile} needs more than the {TMEM_COLUMNS} columns of tensor memory"
            )
        heights, step = ((128, 256, 512), 16) if self.pair else ((64, 128), 8)
        if m not in heights or n % step or n > 256:
            raise ValueError(
                f"tile={self.tile}: with use_2cta={self.pair} on {self.arch}, m must be one of "
                f"{heights}, and n a multiple of {step} up to 256"
            )
        if self.pingpong or self.stream_k:
            raise ValueError(f"pingpong and stream_k exist on sm_90a only, not on {self.arch}")
