"""The kernels that could serve a call, as a table with a row for each kernel at each width.

A call with a new shape waits while some 300 rows are compared, so all that depends on the shape is
worked out a column at a time. The columns hold floats, which NumPy divides faster than integers;
the counts in them stay exact.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from bwkernels.gemm.choose import groups
from bwkernels.gemm.choose.candidates import Demands, Kernel, kernels_for
from bwkernels.gemm.choose.cost.kernel import Traits, traits_of
from bwkernels.gemm.config import RUN_TIME_FIELDS
from bwkernels.gemm.describe.problem import Problem
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import round_up

Column = npt.NDArray[Any]

M_STEP = 8  # Every tile's sides are multiples of this, so rounding M up to it changes no count.
_KEPT_DEPTHS = 16  # A model has only a few.
ONE = np.array(1.0)  # NumPy takes half a microsecond to convert a number of Python's.


class Extents(NamedTuple):
    """All that the ranking knows of a problem, beyond the types that its table is for."""

    m: int
    n: int
    k: int
    batch_count: int
    # In a grouped product, the sizes above are those of the typical groups, and these are the real
    # length of the ragged dimension and number of groups.
    ragged_length: int = 0
    groups: int = 0

    @classmethod
    def of(cls, problem: Problem) -> "Extents":
        dense = cls(round_up(problem.m, M_STEP), problem.n, problem.k, problem.batch_count)
        if not (ragged := problem.signature.ragged):
            return dense
        length, count = getattr(dense, ragged), dense.batch_count
        used, each = groups.typical(length, count)
        # Along a ragged K, an empty group has its tiles too.
        typical = dense._replace(**{ragged: each}, batch_count=count if ragged == "k" else used)
        return typical._replace(ragged_length=length, groups=count)


class Table:
    """A column that holds a pair, such as `cluster_tile`, has the MMA's M side first."""

    def __init__(
        self, widths: Sequence[tuple[Kernel, Sequence[int]]], taper: int | None = 0
    ) -> None:
        """Each kernel comes with its widths, the widest first. All are for the same types."""
        rows = [(kernel, width) for kernel, each in widths for width in each]
        counts = [len(each) for _, each in widths]

        def column(value: Callable[[KernelSpec], Any]) -> Column:
            return np.repeat([value(kernel.spec) for kernel, _ in widths], counts)

        def columns(value: Callable[[KernelSpec, int], Any]) -> Column:
            return np.array([value(kernel.spec, width) for kernel, width in rows], float).T.copy()

        self.kernels = [kernel for kernel, _ in rows]
        self.traits = Traits(*columns(traits_of))
        self.width, self.cluster_size = self.traits.width, self.traits.cluster_size
        self.cluster_tile = columns(lambda spec, width: spec.cluster_tile(width))
        self.cluster_height, self.cluster_width = self.cluster_tile
        self.longest_side = int(self.cluster_tile.max())
        self.cluster_area = self.cluster_height * self.cluster_width
        self.flatness = self.cluster_width / self.cluster_height
        self.cluster_depth = column(lambda spec: float(spec.tile[2] * spec.split_k))
        self.k_blocks = functools.lru_cache(_KEPT_DEPTHS)(self._k_blocks)
        self.dynamic = column(lambda spec: spec.dynamic)
        self.stream_k = column(lambda spec: spec.stream_k)
        self.has_stream_k = bool(self.stream_k.any())
        self.taper = columns(lambda spec, width: spec.taper(width, taper))
        self.borrows_staging = column(lambda spec: spec.borrows_staging)
        self.awaits_inputs = column(lambda spec: spec.pingpong and spec.waits_for_inputs)
        self.uncalibrated_promotions = column(lambda spec: spec.uncalibrated_promotions)
        self.swap_ab = column(lambda spec: spec.swap_ab)
        self._side_index = np.array([self.swap_ab, ~self.swap_ab], np.intp)
        self.is_ragged = columns(lambda spec, _: [spec.signature.ragged == x for x in "mn"]) > 0
        self.padding = column(lambda spec: spec.group_padding)
        self.has_mixed = bool(self.traits.is_mixed.any())
        narrower = [width for _, each in widths for width in (*each[1:], 0)]
        # If N fills no more than this share of a tile, the kernel's next width covers it too.
        self.narrower_share = narrower / self.width
        spec = self.kernels[0].spec
        sizes = [layout.row_bytes / spec.tile[2] for layout in (spec.a, spec.b)]
        a, b = self.cluster_tile * columns(lambda spec, _: (spec.a.row_bytes, spec.b.row_bytes))
        self.a_weight = a / (a + b)  # A's share of the bytes that a cluster loads.
        self.element_bytes = sizes[::-1] if spec.swap_ab else sizes  # Of the caller's a and b.
        self.has_groups_of_rows = spec.signature.ragged == "mn"[spec.swap_ab]  # Of the caller's a.
        self.result_element_bytes = spec.signature.out_dtype.itemsize

    def sides(self, problem: Extents) -> Column:
        """M and N as each row's MMA sees them."""
        return np.array((problem.m, problem.n), float).take(self._side_index)

    def within_tiles(self, problem: Extents) -> tuple[int, int]:
        """M and N cut down to the largest tile, which leaves them the same `real_rows`."""
        return min(problem.m, self.longest_side), min(problem.n, self.longest_side)

    def real_rows(self, m: int, n: int) -> Column:
        """For A and for B, the share of a tile's rows that lie inside the operand."""
        return np.minimum(self.spans(Extents(m, n, 1, 1)), ONE)

    def spans(self, problem: Extents) -> Column:
        """How many of a cluster's tiles each of the `sides` is long."""
        return self.sides(problem) / self.cluster_tile

    def _k_blocks(self, k: int) -> Column:
        """The K blocks of one tile in one CTA."""
        return np.ceil(k / self.cluster_depth)


def table_for(demands: Demands) -> Table:
    """The table for a call. Of the run-time fields, only the widths have a say in it."""
    open_fields: dict[str, Any] = {x: None for x in RUN_TIME_FIELDS if x not in ("trim", "taper")}
    return _table(demands._replace(fixed=dataclasses.replace(demands.fixed, **open_fields)))


@functools.lru_cache(maxsize=1024)
def _table(demands: Demands) -> Table:
    fixed = demands.fixed

    def widths(spec: KernelSpec) -> Sequence[int]:
        if fixed.trim is None:
            return spec.widths
        return [min(width for width in spec.widths if width >= spec.tile[1] - fixed.trim)]

    # To the kernels, these two are only the default of `max_trim`.
    if fixed.max_trim is not None:
        demands = demands._replace(fixed=dataclasses.replace(fixed, trim=None, taper=None))
    # Whoever fixes the width means it for all tiles.
    taper = 0 if fixed.taper is None and fixed.trim is not None else fixed.taper
    return Table([(kernel, widths(kernel.spec)) for kernel in kernels_for(demands)], taper)
