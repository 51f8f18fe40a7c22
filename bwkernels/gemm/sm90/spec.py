"""The shape of a Hopper kernel. Plain Python."""

from dataclasses import dataclass

from bwkernels.gemm.spec import KernelSpec

MMA_M = 64
_MAX_ACCUMULATORS = {1: 208, 2: 208, 3: 96}  # In a thread, by the number of consumer warpgroups.


@dataclass(frozen=True)
class Sm90Spec(KernelSpec):
    """Consumer warpgroups split a tile by rows or, with `pingpong`, take whole tiles in turn."""

    entry = "bwkernels.gemm.sm90.kernel"

    @property
    def groups_per_tile(self) -> int:
        if self.pingpong or self.tile[0] == MMA_M:
            return 1
        return 3 if self.tile[0] == 3 * MMA_M else 2

    @property
    def consumer_groups(self) -> int:
        return 2 if self.pingpong else self.groups_per_tile

    @property
    def group_rows(self) -> int:
        return self.tile[0] // self.groups_per_tile

    @property
    def epilogue_warps(self) -> int:
        return 4 * self.consumer_groups

    @property
    def slab_rows(self) -> tuple[int, ...]:
        return tuple(range(0, self.group_rows, MMA_M))

    @property
    def accumulators(self) -> int:
        return self.group_rows * self.tile[1] // 128

    @property
    def defers_stores(self) -> bool:
        """Whether a finished tile can wait in registers, rounded, beside the next one's sums."""
        fits = self.consumer_groups < 3 and self.accumulators <= 128
        halves = self.signature.out_dtype.itemsize == 2
        return fits and halves and not self.pingpong and self.split_k == 1

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for a (consumer, producer) thread, where an even split would be too few."""
        if self.consumer_groups == 1 or self.accumulators <= 64:
            return None
        if self.consumer_groups == 3:
            return 160, 32
        return (240, 24) if self.accumulators > 192 else (232, 40)

    @property
    def warps(self) -> int:
        # setmaxnreg works on whole warpgroups; otherwise a load and a scheduler warp are enough.
        return self.epilogue_warps + (4 if self.register_split else 2)

    def check_shape(self) -> None:
        super().check_shape()
        m, n, _ = self.tile
        if m not in (64, 128, 192, 256) or n % 8 or n > 256:
            raise ValueError(
                f"tile={self.tile}: on {self.arch}, m must be 64, 128, 192 or 256, "
                "and n a multiple of 8 up to 256"
            )
        most = _MAX_ACCUMULATORS[self.consumer_groups]
        if self.accumulators > most:
            raise ValueError(
                f"tile={self.tile} with pingpong={self.pingpong} needs {self.accumulators} "
                f"accumulator registers in a thread, but only {most} fit: use a smaller tile"
            )
        if self.pingpong and self.split_k > 1:
            raise ValueError("pingpong=True needs split_k=1")
        if self.stream_k and (self.pingpong or self.dynamic or self.split_k > 1):
            raise ValueError("stream_k=True needs scheduler='static', split_k=1 and pingpong=False")
