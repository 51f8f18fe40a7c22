"""Blackwell's tensor memory, MMA, paired TMA and cluster launch control.

Until a GPU has answered, each probe is held to an expectation that shares no code with the
emulator: the PTX ISA's canonical layouts, and CUTLASS's layouts where the ISA has only a figure.
"""

import numpy as np

from tests.probes.probe import UNWRITTEN, Code, Map, Probe
from tests.probes.snippets import (
    SYNC,
    copy_in,
    copy_out,
    expect,
    init,
    lines,
    once,
    report,
    vector,
    wait,
)
from tests.probes.tma import LOAD
from tests.probes.wgmma import B_START, IMAGE_BYTES, small_integers, strides, values_of

_COLUMNS = 64
_UNTOUCHED = 0xEEEEEEEE
_MODES = {16: 0, 128: 2, 64: 4, 32: 6}
# By element: the kind, the element's and the accumulator's codes, and the element's bytes.
_KINDS = {
    "bf16": ("f16", 1, 1, 2),
    "tf32": ("tf32", 2, 1, 4),
    "e4m3": ("f8f6f4", 0, 1, 1),
}
_BEFORE, _AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"


def _with_tensor_memory(group, body):
    """Around `body`, r14 is the allocation and r13 the warp's own lanes of it."""
    form = f"cta_group::{group}.sync.aligned"
    return f"""{SYNC}
    @!warp0 bra ALLOCATED;
    tcgen05.alloc.{form}.shared::cta.b32 [mbar+128], {_COLUMNS};
    tcgen05.relinquish_alloc_permit.{form};
    ALLOCATED:
    {_BEFORE} {SYNC} {_AFTER}
    ld.shared.b32 r14, [mbar+128]; and.b32 r13, tid, 96; mad.lo.u32 r13, r13, 65536, r14;
    {body}
    {_BEFORE} {SYNC} {_AFTER}
    @warp0 tcgen05.dealloc.{form}.b32 r14, {_COLUMNS};
    """


def _write_lanes(cell):
    return f"""{lines(cell(i) for i in range(_COLUMNS))}
    tcgen05.st.sync.aligned.32x32b.x{_COLUMNS}.b32 [r13], {vector(_COLUMNS)};
    tcgen05.wait::st.sync.aligned;
    """


def _offsets(count, shape, stride):
    """The first `count` values of a CuTe layout."""
    return np.dot(stride, np.unravel_index(np.arange(count), shape, order="F"))


def _matrix(image, element, start, rows, span, mn_major):
    """An operand by row and k, from the ISA's table of canonical layouts."""
    size = _KINDS[element][3]
    t, chunks = 16 // size, span // 16
    offset, lbo, sbo = (value // size for value in strides(span, mn_major))
    if mn_major:
        across, down = (sbo, lbo) if span == 16 else (lbo, sbo)
        mn, k = ((t, chunks, 16), (1, t, across)), ((8, 4), (chunks * t, down))
    else:
        mn, k = ((8, 16), (chunks * t, sbo)), ((t, 2), (1, lbo if span == 16 else t))
    byte = start + size * (offset + _offsets(rows, *mn)[:, None] + _offsets(2 * t, *k))
    byte ^= (byte >> 3) & (chunks - 1) << 4  # Swizzle<log2(chunks), 4, 3>
    return values_of(image, element)[byte // size]


# By the ISA's name: CTAs, M, and the lane and column of an element of a CTA's rows.
_LAYOUTS = {
    "a": (2, 256, lambda m, n: (m, n)),
    "b": (2, 128, lambda m, n: (m + 64 * (n // 32), n % 32)),
    "d": (1, 128, lambda m, n: (m, n)),
    "e": (1, 64, lambda m, n: (m + 64 * (n // 32), n % 32)),
    "f": (1, 64, lambda m, n: (m // 16 * 32 + m % 16, n)),
    "f_upper": (1, 64, lambda m, n: (m // 16 * 32 + 16 + m % 16, n)),
    "g": (1, 32, lambda m, n: (m + 32 * (n // 16), n % 16)),
}


def _mma_code(group, kind, stationary):
    """The same MMA twice, first replacing the accumulator and then adding to it."""
    mma = f"tcgen05.mma{'.ws' * stationary}.cta_group::{group}.kind::{kind} [r2], d0, d1, r1"
    commit = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster"
    commit += ".multicast::cluster.b64 [mbar], h0" if group == 2 else ".b64 [mbar]"
    body = f"""
    {_write_lanes(lambda i: f"mov.b32 v{i}, {_UNTOUCHED};")}
    {_BEFORE} {SYNC} {_AFTER}
    ld.global.v2.b64 {{d0, d1}}, [src+{2 * IMAGE_BYTES}];
    ld.global.v2.b32 {{r1, r2}}, [src+{2 * IMAGE_BYTES + 16}]; add.u32 r2, r2, r14;
    bfe.u32 r0, smem, 4, 14; cvt.u64.u32 d2, r0; add.u64 d0, d0, d2; add.u64 d1, d1, d2;
    and.pred p1, warp0, cta0; not.pred p0, p1; mov.b16 h0, {2**group - 1};
    {once(f"{mma}, p0; {mma}, p1; {commit};", when="p1")}
    {wait()} bar.warp.sync 0xffffffff; {_AFTER}
    tcgen05.ld.sync.aligned.32x32b.x{_COLUMNS}.b32 {vector(_COLUMNS)}, [r13];
    tcgen05.wait::ld.sync.aligned;
    {report(_COLUMNS)}
    """
    return Code(copy_in(IMAGE_BYTES) + init() + _with_tensor_memory(group, body), cluster=group)


def _mma(layout, element="bf16", mn_major=False, span=128):
    """The answer is all of each CTA's tensor memory, so it also shows what is left alone."""
    (group, m, place), (kind, code, d_code, _) = _LAYOUTS[layout], _KINDS[element]
    name = f"tcgen05_mma_{layout}_{element}_{'mn' if mn_major else 'kk'}_{span}"
    images = [small_integers(f"{name} {rank}", IMAGE_BYTES, element) for rank in range(2)]
    offset, lbo, sbo = strides(span, mn_major)
    fields = lbo >> 4 << 16 | sbo >> 4 << 32 | 1 << 46 | _MODES[span] << 61
    shape = d_code << 4 | code << 7 | code << 10 | 3 * mn_major << 15
    shape |= _COLUMNS // 8 << 17 | m // 16 << 24
    header = [fields | offset >> 4, fields | (B_START + offset) >> 4, shape | place(0, 0)[0] << 48]

    def operand(rank, start, rows):
        return _matrix(images[rank], element, start, rows // group, span, mn_major)

    b = np.concatenate([operand(rank, B_START, _COLUMNS) for rank in range(group)])
    cells = np.full((group, _COLUMNS, 128), _UNTOUCHED, np.uint32)
    lanes, columns = place(*np.indices((m // group, _COLUMNS)))
    for rank in range(group):
        product = 2 * operand(rank, 0, m) @ b.T
        cells[rank, columns, lanes] = product.astype(np.float32).view(np.uint32)
    data = b"".join(images) + np.array(header, np.uint64).tobytes()
    return Probe(name, _mma_code(group, kind, layout in "eg"), data, cells.nbytes, cells.tobytes())


# CUTLASS's layouts of the .x2 forms, in words: of the threads, of their registers, and a lane's.
_FRAGMENTS = {
    "16x64b": (((2, 2, 8), (32, 1, 4)), ((2,), (2,)), 4),
    "16x128b": (((4, 8), (1, 8)), ((2, 2), (64, 4)), 8),
    "16x256b": (((4, 8), (2, 16)), ((2, 2, 2), (1, 128, 8)), 16),
    "16x32bx2": (((16, 2), (4, 2)), ((2,), (1,)), 4),
}


def _load_shapes():
    """Each cell holds its own address. Each shape reads from lane 16 and column 8 on."""
    body, expected = _write_lanes(lambda i: f"mad.lo.u32 v{i}, tid, 65536, {i};"), []
    body += f"add.u32 r0, r13, {16 << 16 | 8};"
    for shape, (threads, registers, width) in _FRAGMENTS.items():
        count, split = np.prod(registers[0]), ", 2" * shape.endswith("x2")
        body += (
            f"tcgen05.ld.sync.aligned.{shape}.x2.b32 {vector(count, len(expected))}, [r0]{split};"
        )
        lane, column = divmod(_offsets(count, *registers)[:, None] + _offsets(32, *threads), width)
        expected += list(np.hstack([(lane + 16 + 32 * w) << 16 | column + 8 for w in range(4)]))
    body += "tcgen05.wait::ld.sync.aligned;" + report(len(expected))
    answer = np.array(expected, np.uint32).tobytes()
    return Probe("tcgen05_ld_shapes", Code(_with_tensor_memory(1, body)), b"", len(answer), answer)


def _paired_tma():
    """Two pairs. Each CTA's box goes to its own half of both, and counts in both leaders."""
    box = 16 * 8
    load = f"{LOAD}.multicast::cluster.cta_group::2 [r3], [tmap, {{0, 0, rank}}], [r2], h0;"
    body = f"""{init()} {SYNC}
    and.b32 r0, rank, 1; setp.eq.and.u32 p0, r0, 0, warp0; {once(expect(4 * box), "p0")}
    shl.b32 r1, 5, r0; cvt.u16.u32 h0, r1; sub.u32 r1, rank, r0;
    mapa.shared::cluster.u32 r2, mbar, r1; mad.lo.u32 r3, r1, {box // 2}, smem;
    {once(load)}
    @!p0 bra LANDED; {wait()} LANDED: bar.warp.sync 0xffffffff;
    {SYNC} {copy_out(2 * box)}
    """
    boxes = np.arange(4 * box // 2, dtype=np.uint16).reshape(4, -1)
    answer = boxes[[0, 2, 1, 3] * 2].tobytes()
    code = Code(body, cluster=4, map=Map("src", "BFloat16", (8, 8, 4), (8, 64), (8, 8)))
    return Probe("tcgen05_paired_tma", code, boxes.tobytes(), len(answer), answer)


def _commit():
    """One leader's commit reaches ranks 1 and 2. Then both leaders' reach all four."""
    commit = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster"
    body = f"""
    and.pred p0, warp0, cta0; mov.b16 h0, 6; {once(f"{commit}.b64 [mbar+8], h0;", "p0")}
    and.b32 r0, rank, 1; setp.eq.and.u32 p0, r0, 0, warp0;
    mov.b16 h0, 15; {once(f"{commit}.b64 [mbar], h0;", "p0")}
    {wait()}
    sub.u32 r0, rank, 1; setp.lt.u32 p0, r0, 2; @!p0 bra PEEK; {wait(offset=8)} PEEK:
    mbarrier.test_wait.parity.acquire.cluster.shared::cta.b64 p0, [mbar+8], 0;
    selp.b32 v0, 1, 0, p0; {report(1)} bar.warp.sync 0xffffffff;
    """
    answer = np.repeat(np.array([0, 1, 1, 0], np.uint32), 128).tobytes()
    code = Code(init(2) + init(1, offset=8) + _with_tensor_memory(2, body), cluster=4)
    return Probe("tcgen05_commit_multicast", code, b"", len(answer), answer)


def _launch_control():
    """More CTAs than fit on a GPU. Whoever does the work of one, launched or not, counts it."""
    ctas = 1024
    request = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    body = f"""
    .reg .b128 response;
    {init()} mov.u32 r0, %ctaid.x; mov.u32 r1, 0;
    WORK:
    mad.wide.u32 d0, r0, 4, dst; @first red.relaxed.gpu.global.add.u32 [d0], 1;
    {once(expect(16))} {SYNC}
    {once(f"{request}.multicast::cluster::all.b128 [smem], [mbar];", "cta0")}
    {wait("r1")} xor.b32 r1, r1, 1; bar.warp.sync 0xffffffff;
    ld.shared.v2.b64 {{d1, d2}}, [smem]; mov.b128 response, {{d1, d2}};
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p0, response;
    @p0 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r0, response;
    add.u32 r0, r0, rank;
    @p0 bra WORK;
    {SYNC}
    """
    answer = (np.full(4 * ctas, UNWRITTEN, np.uint8).view(np.uint32) + 1).tobytes()
    code = Code(body, threads=32, cluster=2, clusters=ctas // 2)
    return Probe("cluster_launch_control", code, b"", len(answer), answer)


def probes():
    yield from map(_mma, _LAYOUTS)
    for span in _MODES:
        yield _mma("a", mn_major=True, span=span)
        yield _mma("b", "e4m3", span=span)
    yield from (_mma("d", "tf32"), _load_shapes(), _paired_tma(), _commit(), _launch_control())
