"""How many of a tapered launch's tiles stay wide, and how much time the narrow ones save.

A launch keeps its number of waves, and fills the last one with further columns of tiles. As many
tiles as that allows are then narrow. All counts here are of whole clusters' tiles.
"""

from typing import Any

import numpy as np

from bwkernels.gemm.choose.partition import Partition
from bwkernels.gemm.choose.table import ONE, Column, Extents, Table
from bwkernels.gemm.spec.layout import ceil_div

# The share of the MMAs' saving that launches were timed to gain. A narrow tile loads no less.
_GAINED = 0.7


def saved_waves(table: Table, problem: Extents, parts: Partition, resident: Column) -> Column:
    """For each row, how much shorter tapering makes the busiest SM's work, in wide tiles."""
    waves, columns = _room(parts.tiles, parts.tiles_m, resident)
    lacking = table.taper_share * table.cluster_width
    uncovered = table.sides(problem)[1] - columns * (table.cluster_width - lacking)
    wide = np.ceil(uncovered / np.maximum(lacking, ONE))
    narrow_waves = np.maximum(waves - np.ceil(wide * parts.tiles_m / resident), 0)
    # If no tile need be wide, the row of the narrower width does better.
    return _GAINED * narrow_waves * table.taper_share * (uncovered > 0)


def tapered(parts: Partition, n: int, along_n: int, taper: int, resident: int) -> Partition | None:
    """The partition with narrow tiles, or None if that needs a further wave.

    `n` is the MMA's, and `along_n` the number of tiles that a cluster has side by side.
    """
    in_column = parts.tiles // parts.tiles_n
    most = int(_room(parts.tiles, in_column, resident)[1])
    wide = wide_columns(n, most, parts.width, along_n, taper)
    columns = ceil_div(n - wide * along_n * taper, along_n * (parts.width - taper))
    if wide >= parts.tiles_n:
        return None
    tiles = in_column * columns
    return parts._replace(
        tiles_n=columns, tiles=tiles, whole_tiles=tiles, clusters=min(resident, tiles)
    )


def wide_columns(n: int, columns: int, width: int, along_n: int, taper: int) -> int:
    """How many of so many columns of tiles must be wide to cover `n`. The first always is."""
    return max(1, ceil_div(n - columns * along_n * (width - taper), along_n * taper))


def _room(tiles: Any, in_column: Any, resident: Any) -> tuple[Any, Any]:
    """The waves that these tiles take, and the columns of tiles that so many waves could hold."""
    waves = np.ceil(tiles / resident)
    return waves, np.floor(waves * resident / in_column)
