"""What a long product gains by drawing less power.

The cost model's constants come from bursts, in which all kernels meet the same clock. In a model,
long products hold the GPU at its power limit, and the clock is as high as their power allows. A
tile that moves fewer bytes for each multiplication is then quicker, even if it takes more cycles.
"""

import numpy as np

from bwkernels.gemm.choose.cost.kernel import Traits
from bwkernels.gemm.choose.table import Column, Extents

_LEAST_WORK = 2**37  # Multiplications. They take an H100 some 0.4 ms.
_LONG_K = 8192  # From here up, a large tile's stores hardly count.
_LEAST_SIZE = 1024  # With a shorter side, memory may be the limit.
_MMA_ROWS = 64
# These three were fitted to long turns of large tiles on an H100, with 16-bit operands.
_LOADS_EXPONENT, _READS_EXPONENT = 0.12, 0.3
_SPLIT_LINES = 1.025  # A factor for a tile that starts inside a line of L2.


def is_at_limit(problem: Extents) -> bool:
    m, n, k = problem[:3]
    return m * n * k >= _LEAST_WORK and min(m, n, k) >= _LEAST_SIZE


def is_near_limit(problem: Extents) -> bool:
    """Whether the largest tile pays if it would win at the limit, although no other change does."""
    return problem.k >= _LONG_K and is_at_limit(problem._replace(k=2 * problem.k))


def slowdowns(traits: Traits) -> Column:
    """For each row, how much lower its clock is than that of the row which draws the least."""
    delivered = traits.a_bytes + traits.b_bytes
    requested = traits.a_bytes / traits.a_loaders + traits.b_bytes / traits.b_loaders
    loads = (delivered + requested) / traits.steps
    reads = 1 / _MMA_ROWS + 1 / traits.width  # Each MMA takes both operands from shared memory.
    factors: Column = loads**_LOADS_EXPONENT * reads**_READS_EXPONENT
    factors *= np.where(traits.b_split_lines > 0, _SPLIT_LINES, 1)
    factors /= factors.min()
    return factors
