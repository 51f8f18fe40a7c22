"""Matrix loads and stores, addresses in a cluster, and the life of an mbarrier."""

import numpy as np

from tests.probes.probe import Code, Probe
from tests.probes.snippets import SYNC, copy_in, copy_out, fill, init, lines, report, vector, wait

_FORMS = [(count, trans) for trans in ("", ".trans") for count in (1, 2, 4)]
# Lane t names row 5t mod 32, to tell the order of the addresses from that of the lanes.
_ROW = "mul.lo.u32 r0, tid, 5; and.b32 r0, r0, 31; mad.lo.u32 r0, r0, 16, smem;\n"


def _stmatrix():
    size = 512 * len(_FORMS)
    values = lines(f"mad.lo.u32 v{i}, tid, 0x20002, {i * 0x1000100 + 0x10000};" for i in range(4))
    stores = lines(
        f"stmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 [r0+{512 * i}], {vector(count)};"
        for i, (count, trans) in enumerate(_FORMS)
    )
    body = fill(size) + SYNC + _ROW + values + stores + SYNC + copy_out(size)
    return Probe("stmatrix", Code(body, threads=32), b"", size)


def _ldmatrix():
    body, total = copy_in(512) + SYNC + _ROW, 0
    for count, trans in _FORMS:
        body += (
            f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {vector(count, total)}, [r0];"
        )
        total += count
    data = np.arange(256, dtype=np.uint16).tobytes()
    return Probe("ldmatrix", Code(body + report(total, 32), threads=32), data, total * 128)


def _lanes():
    body = """
    elect.sync v0|p0, 0xffffffff; selp.b32 v1, 1, 0, p0;
    shfl.sync.bfly.b32 v2, tid, 5, 31, 0xffffffff;
    shfl.sync.up.b32 v3, tid, 3, 0x1800, 0xffffffff;
    shfl.sync.down.b32 v4, tid, 3, 0x181f, 0xffffffff;
    mul.lo.u32 r0, tid, 0x9E3779B1; shfl.sync.idx.b32 v5, tid, r0, 31, 0xffffffff;
    prmt.b32 v6, 0x83027180, 0xF7669504, r0;
    shl.b32 r1, tid, 1; shl.b32 v7, r0, r1; shr.s32 v8, r0, r1;
    """
    return Probe("lanes", Code(body + report(9, 32), threads=32), b"", 9 * 128)


def _mapa():
    """The raw addresses, and what each CTA reads through them."""
    reads = lines(
        f"mapa.shared::cluster.u32 v{1 + i}, r0, {i}; ld.shared::cluster.b32 v{5 + i}, [v{1 + i}];"
        for i in range(4)
    )
    start = "mov.b32 v0, smem; mad.lo.u32 r0, tid, 4, smem;\n"
    body = copy_in(128) + SYNC + start + reads + report(9, 32) + SYNC
    data = np.arange(128, dtype=np.uint32).tobytes()
    return Probe("mapa", Code(body, threads=32, cluster=4), data, 4 * 9 * 128)


def _phases():
    """After each step of one thread: would a wait for parity 0 pass, and one for parity 1?"""
    arrive = "mbarrier.arrive.shared::cta.b64 _, [mbar], {};".format
    both = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [mbar], {};".format
    expect = "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [mbar], {};".format
    complete = "mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [mbar], {};".format
    steps = [
        "mbarrier.init.shared::cta.b64 [mbar], 2;",
        *(arrive(1), arrive(1), arrive(2)),
        *(both(48), arrive(1), complete(32), complete(16)),
        *(complete(64), arrive(1), both(64)),  # The bytes come before they are expected.
        *(expect(16), expect(1 << 19), arrive(2), complete(1 << 19), complete(16)),
    ]
    peek = "mbarrier.test_wait.parity.shared::cta.b64 p0, [mbar], {0}; selp.b32 r{0}, 1, 0, p0;"
    body = lines(
        f"{step} {peek.format(0)} {peek.format(1)} st.global.v2.b32 [dst+{8 * i}], {{r0, r1}};"
        for i, step in enumerate(steps)
    )
    return Probe("mbarrier_phases", Code(body, threads=1), b"", 8 * len(steps))


def _remote_arrivals():
    """Every lane of both CTAs counts once on each barrier, and releases what it wrote."""
    body = """
    mad.lo.u32 r0, tid, 4, smem; mad.lo.u32 r1, rank, 100, tid; st.shared.b32 [r0], r1;
    xor.b32 r2, rank, 1; mapa.shared::cluster.u32 r3, mbar, r2;
    mbarrier.arrive.release.cluster.shared::cta.b64 _, [mbar];
    mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r3];
    """
    read = """
    mapa.shared::cluster.u32 r0, r0, r2; ld.shared::cluster.b32 v0, [r0];
    mbarrier.test_wait.parity.acquire.cluster.shared::cta.b64 p0, [mbar], 1; selp.b32 v1, 1, 0, p0;
    """
    body = init(64) + SYNC + body + wait() + read + report(2, 32) + SYNC
    return Probe("mbarrier_remote_arrivals", Code(body, threads=32, cluster=2), b"", 512)


def probes():
    return [_stmatrix(), _ldmatrix(), _lanes(), _mapa(), _phases(), _remote_arrivals()]
