"""Races between the lanes of one warp, which only the strict level finds."""

import pytest
import torch

from bwkernels.emulator import KernelFault
from tests.emulator.ptx import run_ptx, wait

# Each lane's word is at r0, its neighbour's at r1, and its row of a matrix at r2.
SETUP = """
@first mbarrier.init.shared.b64 [smem], 1; @first mbarrier.init.shared.b64 [smem+8], 1;
mad.lo.u32 r0, %laneid, 4, smem; add.u32 r0, r0, 128; xor.b32 r1, r0, 4;
mad.lo.u32 r2, %laneid, 16, smem; add.u32 r2, r2, 128;
mul.wide.u32 d0, %laneid, 4; add.u64 d0, d0, g0;
setp.eq.u32 p0, %laneid, 0; setp.eq.u32 p1, %laneid, 1; setp.lt.u32 p2, %laneid, 16;
@warp0 st.shared.u32 [r0], 0; fence.proxy.async; bar.sync 0;
"""
ALONE = "@!warp0 ret;"
MEET = "bar.warp.sync -1;"
WRITE, READ_NEIGHBOUR = "st.shared.u32 [r0], 1;", "ld.shared.u32 r3, [r1];"
STORE_AND_WAIT = """
@p0 cp.async.bulk.global.shared::cta.bulk_group [g0], [smem+128], 128;
cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
"""
FROM_OTHER_WARP = f"""
@warp0 bra READER; {WRITE} {MEET} @p0 mbarrier.arrive.shared.b64 _, [smem]; ret; READER:
"""
NOT_MET, NOT_WAITED = r"lane \d+ has not met lane \d+", "only other lanes waited"


def in_lane_0(text):
    return f"@!p0 bra SKIP; {text} SKIP:"


# What comes before the bar.warp.sync and after it, and the finding without it.
NEEDS_A_MEETING = {
    "read after write": (ALONE + WRITE, READ_NEIGHBOUR, "lane 1 has not met lane 0"),
    "write after read": (ALONE + READ_NEIGHBOUR, WRITE, NOT_MET),
    "write after write": (ALONE + WRITE, "st.shared.u8 [r1+3], 2;", NOT_MET),
    "broadcast": (f"{ALONE} @p1 {WRITE}", "ld.shared.u32 r3, [smem+132];", NOT_MET),
    "generic address": (
        f"{ALONE} {WRITE} cvt.u64.u32 d1, r1; cvta.shared.u64 d1, d1;",
        "ld.u32 r3, [d1];",
        NOT_MET,
    ),
    "global": (f"{ALONE} st.global.u32 [d0], 1;", "ld.global.u32 r3, [g0];", NOT_MET),
    "stmatrix": (
        ALONE + "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r2], {r0};",
        READ_NEIGHBOUR,
        "lanes have not met",
    ),
    "a shuffle is no meeting": (
        f"{ALONE} {WRITE} shfl.sync.idx.b32 r3, r0, 0, 31, -1;",
        READ_NEIGHBOUR,
        NOT_MET,
    ),
    "half of the warp met": (
        f"{ALONE} {WRITE} @p2 bar.warp.sync 0xffff;",
        READ_NEIGHBOUR,
        "lane 17 has not met lane 16",
    ),
    "one lane's bulk group": (ALONE + STORE_AND_WAIT, WRITE, NOT_WAITED),
    "one lane's wait": (FROM_OTHER_WARP + in_lane_0(wait(0)), READ_NEIGHBOUR, NOT_WAITED),
    "one lane's fence": (
        f"{FROM_OTHER_WARP} {wait(0, 0, 'relaxed.cta')} @p0 fence.acq_rel.cta;",
        READ_NEIGHBOUR,
        NOT_WAITED,
    ),
    "a signal for another lane's wait": (
        f"@warp0 bra STORER; {wait(0)} {WRITE} ret; STORER: {STORE_AND_WAIT}",
        "@p1 mbarrier.arrive.shared.b64 _, [smem];",
        "without a bar.warp.sync",
    ),
}

NEEDS_NONE = {
    "its own word": f"{WRITE} ld.shared.u32 r3, [r0]; @p2 {WRITE} {WRITE}",
    "within the half that met": f"{WRITE} @p2 bar.warp.sync 0xffff; @p2 {READ_NEIGHBOUR}",
    "a barrier of the CTA": f"{WRITE} bar.sync 1, 32; {READ_NEIGHBOUR}",
    "an mbarrier": f"""@p1 {WRITE} @p1 mbarrier.arrive.shared.b64 _, [smem];
        {wait(0)} {READ_NEIGHBOUR}""",
    "the lane that waited": f"{STORE_AND_WAIT} @p0 {WRITE}",
    "atomics": "red.shared.add.u32 [r0], 1; red.shared.add.u32 [r1], 1;",
}


def run(body, **settings):
    run_ptx(SETUP + body, torch.zeros(32, dtype=torch.int32), threads=64, **settings)


@pytest.mark.parametrize("name", NEEDS_A_MEETING)
def test_lanes_must_meet(name):
    before, after, words = NEEDS_A_MEETING[name]
    for seed in range(3):
        run(f"{before} {MEET} {after}", seed=seed, strict=True)
        run(f"{before} {after}", seed=seed)
        with pytest.raises(KernelFault, match=f"race: .*{words}"):
            run(f"{before} {after}", seed=seed, strict=True)


@pytest.mark.parametrize("name", NEEDS_NONE)
def test_lanes_that_are_ordered_otherwise_have_no_findings(name):
    run(ALONE + NEEDS_NONE[name], strict=True)
