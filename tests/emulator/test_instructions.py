"""Instructions against Python's integers and PyTorch's number formats."""

import math

import pytest
import torch

from tests.emulator.ptx import run_ptx, wait

EDGES = [0, 1, 2, 7, 31, 32, 33, 255, 0x7FFFFFFF, 0x80000000, 0x80000001, 0xFFFFFFFF]


def apply(body, *columns):
    """Each thread gets one item of each column in r1, r2 and so on, and returns its r0."""
    inputs = torch.stack([torch.as_tensor(column).long() for column in columns], dim=1)
    count = len(inputs)
    inputs = torch.cat([inputs, inputs.new_zeros(-count % 32, len(columns))])
    out = torch.zeros(len(inputs), dtype=torch.int64)
    loads = "".join(f"ld.global.u32 r{i + 1}, [d6+{8 * i}];" for i in range(len(columns)))
    text = f"""
    mad.lo.u32 r9, %ctaid.x, 32, tid;
    mad.wide.u32 d6, r9, {8 * len(columns)}, g0; mad.wide.u32 d7, r9, 8, g1;
    {loads} {body} st.global.u32 [d7], r0;
    """
    run_ptx(text, inputs, out, ctas=len(inputs) // 32)
    return out[:count]


def s32(value):
    return (value ^ 1 << 31) - (1 << 31)


def quotient(a, b):
    return math.trunc(a / b)


WIDE = "mov.b64 d1, {r1, r2}; mov.b64 d2, {r2, r1};"
HIGH = "mov.b64 {_, r0}, d0;"
INTEGER_CASES = {
    "sub.s32 r0, r1, r2;": lambda a, b: a - b,
    "mul.hi.u32 r0, r1, r2;": lambda a, b: a * b >> 32,
    "mul.hi.s32 r0, r1, r2;": lambda a, b: s32(a) * s32(b) >> 32,
    f"mul.wide.s32 d0, r1, r2; {HIGH}": lambda a, b: s32(a) * s32(b) >> 32,
    f"mul.wide.u32 d0, r1, r2; {HIGH}": lambda a, b: a * b >> 32,
    f"{WIDE} mul.hi.u64 d0, d1, d2; {HIGH}": lambda a, b: (b << 32 | a) * (a << 32 | b) >> 96,
    f"{WIDE} shr.u64 d0, d1, 36; cvt.u32.u64 r0, d0;": lambda a, b: b >> 4,
    f"{WIDE} min.u64 d0, d1, d2; {HIGH}": min,
    f"{WIDE} setp.lt.u64 p0, d1, d2; selp.u32 r0, 1, 0, p0;": lambda a, b: int(b < a),
    "or.b32 r3, r2, 1; div.s32 r0, r1, r3;": lambda a, b: quotient(s32(a), s32(b | 1)),
    "or.b32 r3, r2, 1; rem.u32 r0, r1, r3;": lambda a, b: a % (b | 1),
    "max.s32 r0, r1, r2;": lambda a, b: max(s32(a), s32(b)),
    "shl.b32 r0, r1, r2;": lambda a, b: a << min(b, 32),
    "shr.s32 r0, r1, r2;": lambda a, b: s32(a) >> min(b, 32),
    "shf.l.wrap.b32 r0, r1, r2, r2;": lambda a, b: (b << 32 | a) << b % 32 >> 32,
    "shf.r.clamp.b32 r0, r1, r2, r2;": lambda a, b: (b << 32 | a) >> min(b, 32),
    "bfe.s32 r0, r1, 28, 4;": lambda a, b: s32(a) >> 28,
    "bfi.b32 r0, r1, r2, 4, 8;": lambda a, b: b & ~0xFF0 | (a & 255) << 4,
    "clz.b32 r0, r1;": lambda a, b: 32 - a.bit_length(),
    "lop3.b32 r0, r1, r2, 255, 0x6A;": lambda a, b: a & b ^ 255,
    "prmt.b32 r0, r1, r2, 0xB740;": lambda a, b: (
        a & 255 | (b & 255) << 8 | b >> 24 << 16 | (a >> 31) * 255 << 24
    ),
    "and.b32 r3, r2, 7; prmt.b32 r0, 0, r1, r3;": lambda a, b: a << 32 >> b % 8 * 8 & 255,
    f"cvt.u64.u32 d1, r2; mad.wide.u32 d0, r1, r1, d1; {HIGH}": lambda a, b: a * a + b >> 32,
    "cvt.s32.s8 r0, r1;": lambda a, b: (a & 255 ^ 128) - 128,
    "cvt.sat.u8.s32 r0, r1;": lambda a, b: min(max(s32(a), 0), 255),
    "cvt.pack.sat.s8.s32.b32 r0, r1, r2, 0;": lambda a, b: (
        min(max(s32(a), -128), 127) % 256 << 8 | min(max(s32(b), -128), 127) % 256
    ),
    "cvt.rn.f32.s32 r3, r1; mul.f32 r3, r3, 0f40800000; cvt.rzi.s32.f32 r0, r3;": lambda a, b: min(
        max(4 * s32(a), -(2**31)), 2**31 - 1
    ),
}


@pytest.mark.parametrize("body", INTEGER_CASES)
def test_integer_instructions_with_values_that_differ_by_lane_and_that_do_not(body):
    pairs = [(a, b) for a in EDGES for b in EDGES]
    expected = [INTEGER_CASES[body](a, b) % 2**32 for a, b in pairs]
    assert apply(body, *zip(*pairs, strict=True)).tolist() == expected
    out = torch.zeros(len(pairs), dtype=torch.int64)
    uniform = [
        f"mov.b32 r1, {a}; mov.b32 r2, {b}; {body} st.global.u32 [g0+{8 * i}], r0;"
        for i, (a, b) in enumerate(pairs)
    ]
    run_ptx("".join(uniform), out)
    assert out.tolist() == expected


@pytest.mark.parametrize("body", INTEGER_CASES)
def test_integer_instructions_with_one_operand_that_differs_by_lane(body):
    function, top = INTEGER_CASES[body], EDGES[-1]
    first = apply(f"mov.b32 r2, {top}; {body}", EDGES)
    assert first.tolist() == [function(a, top) % 2**32 for a in EDGES]
    second = apply(f"mov.b32 r1, {top}; {body}", EDGES, EDGES)
    assert second.tolist() == [function(top, b) % 2**32 for b in EDGES]


def bits(values):
    kind = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[values.element_size()]
    return values.view(kind).long()


def samples():
    """Every magnitude, with many exact ties."""
    spread = torch.randn(1024) * 2.0 ** torch.randint(-30, 20, (1024,))
    ties = torch.arange(-512, 512) * 2.0 ** torch.randint(-12, 4, (1024,))
    return torch.cat([spread, ties, torch.tensor([math.inf, -math.inf, -0.0, 3.4e38, 1e-40])])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bf16x2", torch.bfloat16),
        ("satfinite.bf16x2", torch.bfloat16),
        ("f16x2", torch.float16),
        ("satfinite.e4m3x2", torch.float8_e4m3fn),
        ("satfinite.e5m2x2", torch.float8_e5m2),
    ],
)
def test_narrowing_rounds_as_pytorch_does(name, dtype):
    values = samples()
    limit = torch.finfo(dtype).max if "satfinite" in name else math.inf
    expected = bits(values.clamp(-limit, limit).to(dtype))
    actual = apply(f"cvt.rn.{name}.f32 r0, r1, r2;", bits(values), bits(values).flip(0))
    assert torch.equal(actual, expected << 8 * dtype.itemsize | expected.flip(0))


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3x2", torch.float8_e4m3fn), ("e5m2x2", torch.float8_e5m2)]
)
def test_every_8_bit_float_widens_as_in_pytorch(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    actual = apply(f"cvt.rn.f16x2.{name} r0, r1;", codes).to(torch.uint16).view(torch.float16)
    torch.testing.assert_close(actual, codes.view(dtype).half(), rtol=0, atol=0, equal_nan=True)


def test_e2m1_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.5, math.nan])
    actual = apply("cvt.rn.satfinite.e2m1x2.f32 r0, 0f00000000, r1;", bits(values))
    assert actual.tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 9, 7]


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("fma.rn.f32 r0, r1, r2, r1;", lambda a, b: a * b + a),
        ("div.rn.f32 r0, r1, r2;", torch.div),
        ("ex2.approx.f32 r0, r1;", lambda a, b: a.exp2()),
        ("tanh.approx.f32 r0, r1;", lambda a, b: a.tanh()),
        ("slct.f32.f32 r0, r1, r2, r2;", lambda a, b: a.where(b >= 0, b)),
        ("max.f32 r0, r1, r2;", torch.fmax),
        ("max.NaN.f32 r0, r1, r2;", torch.maximum),
        ("setp.ltu.f32 p0, r1, r2; selp.b32 r0, r1, r2, p0;", lambda a, b: b.where(a >= b, a)),
        (f"{WIDE} mul.f32x2 d0, d1, d1; {HIGH}", lambda a, b: b * b),
    ],
)
def test_float_instructions(body, function):
    a, b = samples(), samples().flip(0)
    a[5] = b[9] = math.nan
    actual = apply(body, bits(a), bits(b)).to(torch.uint32).view(torch.float32)
    expected = function(a.double(), b.double()).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


LANE_CASES = {
    "shfl.sync.bfly.b32 r0, r1, 5, 31, -1;": lambda i: i ^ 5,
    "shfl.sync.up.b32 r0, r1, 3, 0, -1;": lambda i: i - 3 if i >= 3 else i,
    "shfl.sync.down.b32 r0, r1, 2, 0x181F, -1;": lambda i: i + 2 if i % 8 < 6 else i,
    "shfl.sync.idx.b32 r0, r1, 1, 0x1C1F, -1;": lambda i: i // 4 * 4 + 1,
    "setp.lt.u32 p0, r1, 5; vote.sync.ballot.b32 r0, p0, -1;": lambda i: 31,
    "redux.sync.add.u32 r0, r1, -1;": lambda i: 496,
    # Lanes leave a loop at different times, and meet again.
    """mov.u32 r0, 0; mov.u32 r2, 0;
    LOOP: add.u32 r0, r0, r2; add.u32 r2, r2, 1; setp.le.u32 p0, r2, r1; @p0 bra LOOP;
    shfl.sync.bfly.b32 r0, r0, 1, 31, -1;""": lambda i: sum(range((i ^ 1) + 1)),
    # Both sides of a branch change the same register and the same predicate.
    """setp.lt.u32 p0, r1, 9; mov.u32 r0, 1; @p0 bra LOW;
    add.u32 r0, r0, 10; setp.eq.u32 p0, r1, 20; bra END;
    LOW: add.u32 r0, r0, 20; setp.ne.u32 p0, r1, 3;
    END: @p0 add.u32 r0, r0, 100;""": lambda i: (
        21 + 100 * (i != 3) if i < 9 else 11 + 100 * (i == 20)
    ),
    """and.b32 r2, r1, 1; TABLE: .branchtargets EVEN, ODD; brx.idx r2, TABLE;
    EVEN: mov.u32 r0, 7; bra END; ODD: mov.u32 r0, 8; END:""": lambda i: 7 + i % 2,
    """.local .align 4 .b8 depot[8]; mov.u64 d0, depot;
    st.local.u32 [d0+4], r1; ld.local.u32 r0, [d0+4];""": lambda i: i,
    # One lane waits for a signal that the others give only after the branch.
    f"""@first mbarrier.init.shared.b64 [smem], 31; bar.warp.sync -1;
    @!first bra SIGNAL; {wait(0)}
    SIGNAL: @!first mbarrier.arrive.shared.b64 _, [smem]; mov.u32 r0, r1;""": lambda i: i,
    """@first st.shared.u32 [smem], 0; bar.warp.sync -1;
    atom.shared.inc.u32 r0, [smem], 9;""": lambda i: i % 10,
    """mad.lo.u32 r2, r1, 4, smem; st.shared.u32 [r2], r1; bar.warp.sync -1;
    mad.lo.u32 r2, r1, 16, smem; ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {r0}, [r2];
    """: lambda i: 0 if i // 4 % 2 else (i % 4 * 8 + i // 8) * 0x10001 + 0x40000,
}


@pytest.mark.parametrize("body", LANE_CASES, ids=range(len(LANE_CASES)))
def test_lanes_that_exchange_values_and_diverge(body):
    assert apply(body, range(32)).tolist() == list(map(LANE_CASES[body], range(32)))


def k_major(matrix):
    """Bytes in the unswizzled layout: 8 rows of 16 bytes, with K next and then more rows."""
    return matrix.view(torch.uint8).view(-1, 8, 2, 16).transpose(1, 2).flatten()


def mma_operands(m, n, dtype):
    """A, B, and their bytes at 0 and 4096 of a buffer, for the descriptors that STAGE sets."""
    low = 0 if dtype == torch.uint8 else -3
    a, b = (torch.randint(low, 4, (rows, 32 // dtype.itemsize)).to(dtype) for rows in (m, n))
    staged = torch.zeros(8192, dtype=torch.uint8)
    staged[: m * 32], staged[4096:][: n * 32] = k_major(a), k_major(b)
    return a, b, staged


STAGE = f"""
@first mbarrier.init.shared.b64 [smem], 1; bar.sync 0;
@first mbarrier.arrive.expect_tx.shared.b64 _, [smem], 8192;
@first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes
    [smem+1024], [g0], 8192, [smem];
{wait(0)}
mov.b64 d1, {{0x00080080, 0x4010}}; mov.b64 d2, {{0x00080180, 0x4010}};
"""


def registers(count):
    return "{" + ", ".join(f"r{100 + i}" for i in range(count)) + "}"


def store_registers(count):
    stores = [f"st.global.u32 [d0+{4 * i}], r{100 + i};" for i in range(count)]
    return f"mad.wide.u32 d0, tid, {4 * count}, g1;" + "".join(stores)


@pytest.mark.parametrize(
    ("shape", "dtype", "scales"),
    [
        ("k16.f32.bf16.bf16", torch.bfloat16, ", 1, 1, 0"),
        ("k8.f32.tf32.tf32", torch.float32, ", 1, 1"),
        ("k32.s32.u8.u8", torch.uint8, ""),
    ],
)
def test_wgmma_with_a_from_registers(shape, dtype, scales):
    a, b, staged = mma_operands(64, 16, dtype)
    out = torch.zeros(128, 8, dtype=torch.int32 if "s32" in shape else torch.float32)
    body = f"""{STAGE}
    shr.u32 r0, tid, 5; shl.b32 r0, r0, 9; add.u32 r0, r0, smem;
    and.b32 r1, tid, 31; mad.lo.u32 r0, r1, 4, r0;
    ld.shared.u32 r1, [r0+1024]; ld.shared.u32 r2, [r0+1280];
    ld.shared.u32 r3, [r0+1152]; ld.shared.u32 r4, [r0+1408];
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n16{shape} {registers(8)}, {{r1, r2, r3, r4}}, d2, 0{scales};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    {store_registers(8)}"""
    run_ptx(body, staged, out, threads=128, shared=9216, arch="sm_90a")
    thread, i = torch.arange(128)[:, None], torch.arange(8)
    row = thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8
    column = i // 4 * 8 + thread % 4 * 2 + i % 2
    assert torch.equal(out.double(), (a.double() @ b.double().T)[row, column])


@pytest.mark.parametrize("m", [32, 64, 128])
def test_weight_stationary_mma_folds_n_into_the_spare_lanes(m):
    a, b, staged = mma_operands(m, 64, torch.float16)
    columns = 64 * m // 128
    out = torch.zeros(128, columns)
    body = f"""{STAGE}
    @warp0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+8], 64;
    bar.sync 0;
    @first tcgen05.mma.ws.cta_group::1.kind::f16 [0], d1, d2, {m // 16 << 24 | 8 << 17 | 16}, 0;
    @first tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [smem];
    {wait(0, 1)}
    and.b32 r0, tid, 96; shl.b32 r0, r0, 16;
    tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {registers(columns)}, [r0];
    {store_registers(columns)}
    bar.sync 0;
    @warp0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 0, 64;"""
    run_ptx(body, staged, out, threads=128, shared=9216)
    assert torch.equal(out, torch.cat((a.float() @ b.float().T).split(columns, dim=1)))
