"""The index arithmetic, compiled by the DSL and run on the host."""

import functools
import itertools
import random

import pytest
import torch

cutlass = pytest.importorskip("cutlass")

from cutlass import Int32, Int64, cute  # noqa: E402

from bwkernels.schedulers import Swizzle  # noqa: E402
from bwkernels.schedulers.divisor import Divisor  # noqa: E402
from bwkernels.schedulers.gpc_order import GpcOrder  # noqa: E402


@cute.jit
def write_places(
    address: Int64, first: Int32, count: Int32, m: Int32, n: Int32, width: Int32, along_m: Int32
):
    out = cute.make_tensor(cute.make_ptr(Int32, address), cute.make_layout((3, count)))
    swizzle = Swizzle.build(m, n, width, along_m != 0)
    for i in range(count):
        out[0, i], out[1, i], out[2, i] = swizzle.place(first + i)


@cute.jit
def write_divmod(address: Int64, dividend: Int32, divisor: Int32):
    out = cute.make_tensor(cute.make_ptr(Int32, address), 2)
    out[0], out[1] = Divisor.of(divisor).divmod(dividend)


@cute.jit
def write_gpc_order(address: Int64, count: Int32, clusters: Int32, loose: Int32, small: Int32):
    out = cute.make_tensor(cute.make_ptr(Int32, address), count)
    order = GpcOrder.build(clusters, loose, small)
    for i in range(count):
        out[i] = order.tile(i)


@functools.cache
def compiled(function, integers):
    return cute.compile(function, Int64(0), *[Int32(1)] * integers, options="--enable-tvm-ffi")


def places(m, n, width, along_m, count, first=0):
    out = torch.full((count, 3), -1, dtype=torch.int32)
    compiled(write_places, 6)(out.data_ptr(), first, count, m, n, width, int(along_m))
    return list(map(tuple, out.tolist()))


def test_the_swizzle_is_a_bijection_for_every_grid_and_width():
    sides, widths = range(1, 12), (*range(1, 13), 2**31 - 1)
    for m, n, width, along_m in itertools.product(sides, sides, widths, (False, True)):
        every = list(itertools.product(range(m), range(n), range(2)))
        assert sorted(places(m, n, width, along_m, 2 * m * n)) == every


def test_the_order_crosses_a_band_and_returns_along_the_next():
    order = [place[:2] for place in places(3, 5, 2, True, 15)]
    grid = [[order.index((m, n)) for n in range(5)] for m in range(3)]
    assert grid == [[0, 1, 10, 11, 12], [2, 3, 8, 9, 13], [4, 5, 6, 7, 14]]
    assert [place[1::-1] for place in places(5, 3, 2, False, 15)] == order


def test_the_last_tiles_of_the_largest_grid_are_reached():
    assert places(3, 7, 4, True, 1, first=21 * 10**8 - 1) == [(0, 6, 10**8 - 1)]


def gpc_order(count, clusters, loose, small):
    out = torch.full((count,), -1, dtype=torch.int32)
    compiled(write_gpc_order, 4)(out.data_ptr(), count, clusters, loose, small)
    return out.tolist()


def test_the_gpc_order_permutes_the_first_wave_and_leaves_the_rest():
    for clusters, loose, small in itertools.product(range(150), (0, 4, 8), (0, 1, 2, 4, 8, 148)):
        tiles = gpc_order(clusters + 3, clusters, loose, small)
        assert sorted(tiles[:clusters]) + tiles[clusters:] == list(range(clusters + 3))


@pytest.mark.parametrize("small_gpc", range(8))
def test_each_gpc_of_an_h100_gets_one_run_of_tiles_wherever_the_deal_starts(small_gpc):
    """Pairs go to four loose TPCs, four times round all GPCs, and then round the seven large."""
    large = [gpc for gpc in range(8) if gpc != small_gpc]
    gpcs = ["loose"] * 4 + list(range(8)) * 4 + large * 4
    by_tile = [gpc for _, gpc in sorted(zip(gpc_order(64, 64, 4, 4), gpcs, strict=True))]
    assert len(list(itertools.groupby(by_tile))) == 9


def test_division_by_multiplication_is_exact():
    generator, out = random.Random(0), torch.zeros(2, dtype=torch.int32)
    numbers = [1, 2, 3, 2**30, 2**31 - 2, 2**31 - 1]
    numbers += [round(2 ** generator.uniform(0, 30.9)) for _ in range(60)]
    for number, divisor in itertools.product(numbers, numbers):
        multiple = number - number % divisor
        for dividend in (number, multiple, max(multiple - 1, 0)):
            compiled(write_divmod, 2)(out.data_ptr(), dividend, divisor)
            assert tuple(out.tolist()) == divmod(dividend, divisor)
