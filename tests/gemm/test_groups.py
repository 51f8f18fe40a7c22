"""The kernels' ragged domains and their gathered source, below PyTorch's side of `grouped_mm`."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.emulator.machine import matrices
from bwkernels.gemm.api import gemm
from bwkernels.gemm.choose.groups import most_lines
from tests.support import BLACKWELL, HOPPER, exact_product, integers, operands, wide

# Empty groups first, in a row and last, a group of one row, one inside a piece, and one of several
# tiles. The first ends before a whole piece does.
ENDS = [0, 5, 6, 6, 6, 43, 50, 341, 341]
SIZE = 400


def bounds(offs, size):
    ends = list(itertools.accumulate((min(max(x, 0), size) for x in offs), max))
    return list(zip([0, *ends], ends, strict=False))


def reference(a, b, offs, bias=None):
    """The grouped product in float64, a group at a time."""
    a, b = a.cpu(), b.cpu()
    bias = torch.zeros(len(offs), b.shape[-1]) if bias is None else bias.cpu().double()
    if a.dim() == b.dim():
        parts = (exact_product(a[:, i:j], b[i:j]) for i, j in bounds(offs, b.shape[0]))
        return torch.stack(list(parts)) + bias[:, None]
    result = torch.zeros(a.shape[-2], b.shape[-1], dtype=torch.float64)
    for group, (i, j) in enumerate(bounds(offs, result.shape[a.dim() - 2])):
        if a.dim() == 2:
            result[i:j] = exact_product(a[i:j], b[group]) + bias[group]
        else:
            result[:, i:j] = exact_product(a[group], b[:, i:j]) + bias[group, i:j]
    return result


def grouped_operands(ragged, size, offs, layout, other=72, depth=136, dtype=torch.bfloat16):
    """Operands whose tails hold NaN."""
    m, n, k = {"m": (size, other, depth), "n": (other, size, depth), "k": (other, depth, size)}[
        ragged
    ]
    a, b = operands(m, n, k, layout, dtype, batch=(len(offs),) * (ragged != "k"))
    end = bounds(offs, size)[-1][1]
    a, b = a[0] if ragged == "m" else a, b[0] if ragged == "n" else b
    if ragged == "k":
        a[:, end:], b[end:] = math.nan, math.nan
    else:
        (a if ragged == "m" else b.t())[end:] = math.nan
    return a, b


def check(target, a, b, offs, *, dtype=torch.int32, bias=None, gathered=None, **options):
    """Multiply into the middle of a poisoned tensor, and compare all of that tensor."""
    expected = reference(a, b, offs, bias)
    if gathered is not None:
        a, b, index = scattered(a, b, gathered, bounds(offs, 10**9)[-1][1])
        options[f"{gathered}_index"] = target.put(index)
    rows, columns = expected.shape[-2:]
    around = target.poisoned(*expected.shape[:-2], rows + 2, -(-columns // 8) * 8 + 8)
    inside = (..., slice(1, -1), slice(columns))
    ends, bias = (
        target.put(torch.tensor(offs, dtype=dtype)),
        bias if bias is None else target.put(bias),
    )
    gemm(target.put(a), target.put(b), offs=ends, bias=bias, out=around[inside], **options)
    whole = torch.full(around.shape, math.nan, dtype=torch.float64)
    whole[inside] = expected
    target.check_equal(around, whole)


def scattered(a, b, name, used):
    """Shuffle an operand's lines in among lines of NaN, and give the index that undoes that."""
    operand = {"a": a, "b": b}[name]
    is_turned = (name == "a") == (a.dim() == b.dim())
    lines = operand.t() if is_turned else operand
    index = torch.randperm(len(lines) + 9)[: len(lines)]
    source = torch.full((len(lines) + 9, lines.shape[1] // 8 * 8 + 8), math.nan, dtype=a.dtype)
    source = source[:, : lines.shape[1]]
    source[index] = lines
    index[used:] = 2**31 - 1
    source = source.t() if is_turned else source
    return *((source, b) if name == "a" else (a, source)), index.int()


def config(target, name):
    hopper, blackwell = {
        "large": (
            GemmConfig(tile=(128, 128, 64), cluster=(2, 1), scheduler="dynamic"),
            GemmConfig(tile=(256, 128, 64), cluster=(2, 1)),
        ),
        "turns": (
            GemmConfig(tile=(64, 64, 64), cluster=(1, 1), pingpong=True),
            GemmConfig(tile=(128, 64, 64), cluster=(1, 1), scheduler="static"),
        ),
        "few rows": [GemmConfig(tile=(64, 16, 64), cluster=(1, 1), swap_ab=True, split_k=2)] * 2,
        "swapped": (
            GemmConfig(tile=(64, 96, 64), cluster=(2, 1), swap_ab=True, use_2cta=True),
            GemmConfig(tile=(256, 96, 64), cluster=(2, 1), swap_ab=True),
        ),
        "many lines": (  # Only two lanes share each of so many gathered lines.
            GemmConfig(tile=(64, 160, 64), cluster=(1, 1), swap_ab=True),
            GemmConfig(tile=(256, 160, 64), cluster=(2, 1), swap_ab=True),
        ),
        "wide cluster": (
            GemmConfig(tile=(64, 64, 64), cluster=(2, 2)),
            GemmConfig(tile=(256, 64, 64), cluster=(2, 2), mixed_clusters=True),
        ),
        "two halves": (
            GemmConfig(tile=(192, 64, 64), cluster=(1, 2)),
            GemmConfig(tile=(512, 256, 64), cluster=(2, 1)),
        ),
    }[name]
    return hopper if target.arch == HOPPER else blackwell


KERNELS = ["large", "turns", "few rows", "swapped", "wide cluster", "two halves"]
USUAL = [("m", "nt", "large"), ("n", "nn", "turns"), ("k", "tn", "large"), ("k", "nn", "large")]
CASES = [
    *itertools.product("mn", ["nt"], KERNELS),
    *itertools.product("k", ["tn", "nn"], KERNELS),
    *[("m", "tn", "large"), ("n", "nn", "turns"), ("n", "tn", "few rows")],
    *[("k", layout, "large") for layout in ("nt", "tt")],
]


@pytest.mark.parametrize(
    ("ragged", "layout", "kernel"), [x if x in USUAL else wide(*x) for x in CASES]
)
def test_groups_start_anywhere_and_the_tail_is_zero(target, ragged, layout, kernel):
    a, b = grouped_operands(ragged, SIZE, ENDS, layout)
    bias = integers(len(ENDS), b.shape[-1])
    check(target, a, b, ENDS, bias=bias, config=config(target, kernel))


def usual(target, ragged, offs, size=SIZE, spoil=None, layout=None, **options):
    """Check with one of the kernels that the test above has compiled."""
    _, layout, kernel = next(x for x in USUAL if x[0] == ragged and layout in (None, x[1]))
    a, b = grouped_operands(ragged, size, offs, layout, other=24, depth=24)
    if spoil is not None:
        spoil(a, b)
    bias = integers(len(offs), b.shape[-1])
    check(target, a, b, offs, bias=bias, config=config(target, kernel), **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("ragged", "mnk")
def test_bad_offsets_are_clamped(target, ragged):
    usual(target, ragged, [-7, 30, 12, 55, -(2**31), 2**31 - 1, 70], size=104)
    usual(target, ragged, [5 - 2**32, 30, 2**32 + 40, 50], size=104, dtype=torch.int64)
    usual(target, ragged, [0, -1], size=104)


@pytest.mark.parametrize(("ragged", "layout"), [("m", "nt"), ("k", "tn"), ("k", "nn")])
def test_a_nan_stays_in_its_group(target, ragged, layout):
    def spoil(a, b):
        (a if ragged == "m" else a.t())[[5, 42, 50]] = math.nan
        (b[[0, 2, 7]] if ragged == "m" else b[43:44]).fill_(math.inf)

    usual(target, ragged, ENDS, spoil=spoil, layout=layout)


@pytest.mark.parametrize(
    ("ragged", "groups"), [("m", 1024), ("k", 64), wide("n", 1100), wide("k", 1024)]
)
def test_many_groups(target, ragged, groups):
    # The ends are sparse, and some fall on the edges of a warp's window.
    rows = {0: 1, 30: 2, 31: 17, 32: 1, 61: 3, 62: 1, groups // 2: 20, groups - 1: 9}
    usual(target, ragged, list(itertools.accumulate(rows.get(i, 0) for i in range(groups))), 64)


def test_the_mmas_beyond_a_group_are_left_out(target):
    """A short group takes fewer MMAs on Hopper, and narrower ones on Blackwell."""
    if not target.emulated:
        pytest.skip("only the emulator shows the MMAs")
    kernel, products = "large" if target.arch == HOPPER else "swapped", []
    multiply = matrices.multiply
    with mock.patch.object(matrices, "multiply", lambda *x: products.append(x) or multiply(*x)):
        work = []
        for rows in (20, 90):
            a, b = grouped_operands("m", rows, [rows], "nt", depth=24)
            check(target, a, b, [rows], bias=integers(1, 72), config=config(target, kernel))
            work.append(sum(math.prod(x.shape) * len(y) for x, y in products))
            products.clear()
    assert 0 < 2 * work[0] <= work[1]


def test_a_result_may_have_fewer_rows_than_a_piece(target):
    usual(target, "m", [2, 2, 7], size=7)
    usual(target, "k", [1, 1], size=2)


def test_other_offsets_need_no_other_call(target):
    a, b = map(target.put, grouped_operands("m", SIZE, [0, 0, SIZE], "nt", depth=24))
    offs, bias = target.put(torch.zeros(3, 2, dtype=torch.int32))[:, 0], target.put(integers(3, 72))
    for ends in ([100, 101, SIZE], [SIZE, SIZE, SIZE], [3, 2, 1]):
        offs.copy_(torch.tensor(ends))
        result = gemm(a, b, offs=offs, bias=bias, config=config(target, "large"))
        if not target.precompiling:
            target.check_equal(result, reference(a, b, ends, bias))


def test_the_tail_can_be_left_alone(target):
    a, b = grouped_operands("m", 300, [10, 20], "nt", depth=24)
    out, offs, bias = target.poisoned(300, 72), torch.tensor([10, 20]), integers(2, 72)
    given = {"offs": target.put(offs), "bias": target.put(bias), "config": config(target, "large")}
    gemm(target.put(a), target.put(b), out=out, zero_tail=False, **given)
    expected = reference(a, b, [10, 20], bias)
    expected[20:] = math.nan
    target.check_equal(out, expected)


@pytest.mark.parametrize(
    ("ragged", "name", "kernel"),
    [
        ("m", "a", "few rows"),
        ("k", "a", "large"),
        *[wide("m", "a", kernel) for kernel in ("large", "turns")],
        ("m", "a", "many lines"),
        *[wide("k", name, kernel) for name in "ab" for kernel in ("turns", "few rows")],
        wide("n", "b", "turns"),
    ],
)
def test_an_operand_is_gathered(target, ragged, name, kernel):
    ends, layout = [0, 5, 6, 6, 43, 190], "tn" if ragged == "k" else "nt"
    for sizes in ((72, 136), (13, 27)):  # Lines that end inside a chunk are copied.
        a, b = grouped_operands(ragged, 208, ends, layout, *sizes)
        check(target, a, b, ends, gathered=name, config=config(target, kernel))


@pytest.mark.parametrize(
    ("stages", "scheduler"), [(2, "dynamic"), wide(3, "static"), wide(5, "dynamic")]
)
def test_the_index_runs_ahead_through_tiles_of_any_length(target, stages, scheduler):
    """A cluster takes tiles of a single block in a row, and of odd and even numbers of them."""
    ends = list(itertools.accumulate([16 * 7, 0, 1, 0, 16, 3, 16 * 2, 16 * 4 + 1, 0, 16 * 6, 17]))
    a, b = grouped_operands("k", ends[-1] + 8, ends, "tn", 72, 16)
    rows, limit = (64, 2) if target.arch == HOPPER else (128, None)  # Launch control has no limit.
    kernel = GemmConfig(tile=(rows, 16, 16), cluster=(2, 1), stages=stages, scheduler=scheduler)
    check(target, a, b, ends, gathered="a", config=kernel, max_sms=limit)


@pytest.mark.wide
def test_the_longer_ring_of_tiles_takes_no_stage_away(target):
    """With masks and a split K, these stages leave shared memory less than 64 bytes to spare."""
    a, b = grouped_operands("k", 104, [40, 99], "nn", 24, 16)
    shape = {"tile": (64, 104, 16), "cluster": (1, 1), "split_k": 3}
    check(target, a, b, [40, 99], config=GemmConfig(**shape, stages=33, scheduler="dynamic"))


@pytest.mark.wide
def test_a_wide_gathered_tile_with_an_activation(target):
    """On Blackwell, an idle warp joins the gather warps so that they can give up registers."""
    (a, b), ends = operands(150, 264, 72, batch=(2,)), [21, 150]
    index, tile = torch.randperm(150), GemmConfig(tile=(128, 256, 64), cluster=(1, 1))
    given = {"offs": torch.tensor(ends), "a_index": index.int(), "a": a[0], "b": b}
    found = gemm(**{k: target.put(x) for k, x in given.items()}, activation="relu", config=tile)
    target.check_equal(found, reference(a[0, index], b, ends).relu())


@pytest.mark.parametrize(
    ("layout", "order", "kernel"),
    [
        x if x in [("tn", "halves", "large"), ("nt", "interleaved", "large")] else wide(*x)
        for x in itertools.product(
            ["tn", "nn", "nt", "tt"], ["halves", "interleaved"], ["large", "swapped", None]
        )
        if x[1:] != ("halves", "swapped") or x[0][1] == "t"  # That tile has too few rows.
    ],
)
def test_gating_along_a_ragged_k(target, layout, order, kernel):
    """Each way of loading a gated weight, with and without the mask warps."""
    a, b = grouped_operands("k", SIZE, ENDS, layout, depth=272)
    b[43:44] = math.nan
    bias, is_interleaved = integers(len(ENDS), 272), order == "interleaved"
    given = {"offs": target.put(torch.tensor(ENDS)), "bias": target.put(bias)}
    given |= {"activation": "reglu", "interleaved": is_interleaved}
    given |= {
        "config": kernel and config(target, kernel),
        "out": target.poisoned(len(ENDS), 72, 136),
    }
    found = gemm(target.put(a), target.put(b), **given)
    y = reference(a, b, ENDS, bias)
    gate, up = (y[..., ::2], y[..., 1::2]) if is_interleaved else y.chunk(2, -1)
    target.check_equal(found, gate.relu() * up)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_other_types_along_a_ragged_k(target, dtype, tf32):
    check(target, *grouped_operands("k", SIZE, ENDS, "nt", dtype=dtype), ENDS)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("ragged", "mnk")
def test_no_layout_is_copied(ragged, layout):
    a, b = grouped_operands(ragged, SIZE, ENDS, layout)
    for arch in (BLACKWELL, HOPPER):
        assert bwkernels.explain(a, b, arch, offs=torch.tensor(ENDS)).copies == []


@pytest.mark.sanitize
def test_an_index_out_of_range_picks_zeros(target):
    a, b = operands(9, 76, 140, batch=(2,))
    index, ends = torch.tensor([8, -1, 9, 0, 2**31 - 1, -(2**31), 8], dtype=torch.int32), [3, 7]
    given = {"a_index": target.put(index), "offs": target.put(torch.tensor(ends))}
    result = gemm(target.put(a[0]), target.put(b), config=config(target, "few rows"), **given)
    picked = torch.cat([a[0], torch.zeros_like(a[0, :1])])[[8, 9, 9, 0, 9, 9, 8]]
    target.check_equal(result, reference(picked, b, ends))


@pytest.mark.wide
@pytest.mark.parametrize("use_2cta", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_default_kernels_on_random_groups(target, seed, use_2cta):
    draw = random.Random(seed)
    ragged, size = "mkn"[seed % 3], draw.choice([9, 70, 600])
    offs = sorted(draw.randrange(size + 1) for _ in range(draw.choice([1, 3, 40])))
    gathered = {"m": "a", "k": draw.choice("ab"), "n": "b"}[ragged] if seed >= 3 else None
    sizes = draw.randrange(1, 300), draw.randrange(1, 300)
    a, b = grouped_operands(ragged, size, offs, draw.choice(["nt", "nn", "tn", "tt"]), *sizes)
    check(target, a, b, offs, gathered=gathered, use_2cta=use_2cta)


def test_a_sum_over_nothing_leaves_the_bias(target):
    a, b = grouped_operands("k", 0, [0, 4], "tn")
    check(target, a, b, [0, 4], bias=integers(2, 136))


@pytest.mark.parametrize("arch", [BLACKWELL, HOPPER])
@pytest.mark.parametrize("layout", ["nt", "tt"])
def test_a_launch_has_enough_tiles_for_any_offsets(arch, layout):
    draw = random.Random(0)
    a, b = (x.to("meta") for x in grouped_operands("m", 64, [64], layout))
    spec = bwkernels.explain(a, b, arch, offs=a.new_empty(1, dtype=torch.int32))._spec
    step, extent = spec.ragged_step, spec.ragged_extent
    for _ in range(300):
        lengths = [draw.choice([0, 1, 2, extent, extent + 1, draw.randrange(99)]) for _ in range(6)]
        ends = list(itertools.accumulate(lengths))  # The last is the tail's.
        lines = sum(
            math.ceil((j - i // step * step) / extent) for i, j in bounds(ends, 10**9) if i < j
        )
        assert lines <= most_lines(spec, ends[-1], 5)


def ends(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"offs": [4, 8]}, TypeError, "offs must be a"),
        ({"offs": ends(4, 8, dtype=torch.float32)}, TypeError, "offs must be torch.int32"),
        ({"offs": ends(4, 8)[None]}, ValueError, "offs must have one dimension"),
        ({"offs": ends(4, 6, 8)}, ValueError, "each of 2 groups"),
        ({"offs": ends(), "b": integers(0, 16, 24)}, ValueError, "at least one group"),
        ({"a": integers(2, 8, 16)}, ValueError, "with offs, one of a and b"),
        ({"bias": integers(3, 24)}, ValueError, r"bias must have shape \(24,\) or \(2, 24\)"),
        ({"a_index": ends(1, dtype=torch.int64)}, TypeError, "a_index must be torch.int32"),
        ({"b_index": ends(1)}, ValueError, "b_index gathers along M"),
        ({"a_index": ends(1), "offs": None}, ValueError, "a_index needs offs"),
        ({"a_index": ends(1), "a": integers(0, 16)}, ValueError, "nothing for them to pick"),
        (
            {"a": integers(2, 8, 16), "b": integers(16, 24), "activation": "swiglu"},
            ValueError,
            "no kernel gates",
        ),
        (
            {"b": integers(16, 24), "b_index": ends(*range(16)), "activation": "swiglu"},
            ValueError,
            "cannot gather along K",
        ),
        (
            {"config": GemmConfig(tile=(128, 64, 64), cluster=(1, 2)), "a_index": ends(1)},
            ValueError,
            "multicast",
        ),
    ],
)
def test_bad_groups_are_refused(changes, error, message):
    given = {"a": integers(8, 16), "b": integers(2, 16, 24), "offs": ends(4, 8)} | changes
    with bwkernels.emulate(HOPPER) as run, pytest.raises(error, match=message):
        gemm(**given)
    assert not run.launches


def test_an_input_cannot_be_the_grouped_result():
    out = integers(8, 24)
    with bwkernels.emulate(HOPPER), pytest.raises(ValueError, match="c cannot be an output"):
        gemm(integers(8, 16), integers(2, 16, 24), offs=ends(4, 8), c=out, out=out)
