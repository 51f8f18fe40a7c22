"""How many of a tapered launch's tiles stay wide, and how much time the narrow ones save.

A launch keeps its number of waves, and fills the last one with further columns of tiles. As many
tiles as that allows are then narrow. All counts here are of whole clusters' tiles.
"""

from typing import Any, NamedTuple

import numpy as np

from bwkernels.gemm.choose.cost.model import Load
from bwkernels.gemm.choose.partition import Partition
from bwkernels.gemm.choose.table import ONE, Column, Extents, Table
from bwkernels.gemm.spec.layout import ceil_div

# The share of the MMAs' saving that launches were timed to gain. A narrow tile loads no less.
_GAINED = 0.7
# A narrow tile takes its cluster ahead of the others along K. Beyond this product of the taper and
# K, that lead comes to more of the operands than L2 is sure to keep for those behind.
_MOST_DRIFT = 2**19
_ZERO = np.array(0.0)


class Tapering:
    """Works out the saving for all rows of one table on one GPU. `tapered` counts for one row."""

    def __init__(self, table: Table, resident: Column) -> None:
        lacking = table.taper * table.cluster_width / table.width
        self._table, self._resident = table, resident
        self._narrow, self._lacking = table.cluster_width - lacking, np.maximum(lacking, 1)
        self._gain = _GAINED * table.taper / table.width
        self._widest_taper = float(table.taper.max())
        waves = resident * table.cluster_area
        self._smallest_wave = float(waves.min(where=lacking > 0, initial=np.inf))

    def may_pay(self, problem: Extents) -> bool:
        """It takes several waves to gain. In a batch, wide and narrow tiles would take turns."""
        return problem.m * problem.n > self._smallest_wave and problem.batch_count == 1

    def lightened(self, load: Load, problem: Extents, parts: Partition) -> Load:
        """The load, less what the narrow tiles take off the busiest SM."""
        waves = load.changes + ONE
        columns = np.floor(waves * self._resident / parts.tiles_m)
        uncovered = self._table.sides(problem)[1] - columns * self._narrow
        wide = np.ceil(uncovered / self._lacking)
        waves -= np.ceil(wide * parts.tiles_m / self._resident)
        # If no tile need be wide, the row of the narrower width does better.
        saved = np.where(wide > _ZERO, waves * self._gain, _ZERO)
        if not stays_in_step(self._widest_taper, problem.k):
            saved *= stays_in_step(self._table.taper, problem.k)
        return Load(load.blocks - saved * parts.k_blocks, *load[1:])


def stays_in_step(taper: Any, k: int) -> Any:
    """Whether the clusters would still share their loads in L2."""
    return taper * k <= _MOST_DRIFT


class Tapered(NamedTuple):
    parts: Partition
    pays: bool  # Whether some wave is all narrow, and yet a uniform narrow width would not do.


def tapered(parts: Partition, n: int, along_n: int, taper: int, resident: int) -> Tapered | None:
    """The partition with narrow tiles, or None if that needs a further wave.

    `n` is the MMA's, and `along_n` the number of tiles that a cluster has side by side.
    """
    in_column, waves = parts.tiles // parts.tiles_n, ceil_div(parts.tiles, resident)
    most, narrow = waves * resident // in_column, along_n * (parts.width - taper)
    wide = wide_columns(n, most, parts.width, along_n, taper)
    if wide >= parts.tiles_n:
        return None
    columns = ceil_div(n - wide * along_n * taper, narrow)
    tiles = in_column * columns
    return Tapered(
        parts._replace(
            tiles_n=columns, tiles=tiles, whole_tiles=tiles, clusters=min(resident, tiles)
        ),
        most * narrow < n and ceil_div(wide * in_column, resident) < waves,
    )


def wide_columns(n: int, columns: int, width: int, along_n: int, taper: int) -> int:
    """How many of so many columns of tiles must be wide to cover `n`. The first always is."""
    return max(1, ceil_div(n - columns * along_n * (width - taper), along_n * taper))
