"""What TMA leaves in shared and in global memory."""

import numpy as np

from tests.probes.probe import Code, Map, Probe, noise
from tests.probes.snippets import SYNC, copy_in, copy_out, expect, fill, init, lines, once, wait

LOAD = "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
_ELEMENTS = {"Uint8": 1, "BFloat16": 2, "Float32": 4, "TFloat32": 4}
_LINES, _PITCH = 21, 320  # Of each of two batches. The pitch is in bytes.
_TENSOR_BYTES, _BOX_LINES = 2 * _LINES * _PITCH, 8


def _map(of, element, span):
    """Lines end 4 bytes into a 16-byte chunk, or 3 elements if those are smaller."""
    size = _ELEMENTS[element]
    extents = 256 // size + (1 if size == 4 else 3), _LINES, 2
    strides = _PITCH // size, _LINES * _PITCH // size
    return Map(of, element, extents, strides, (span // size, _BOX_LINES))


def _numbered(size):
    """Every 16 bits differ from all others, and from what fills unwritten memory."""
    return np.arange(1, size // 2 + 1, dtype=np.uint16).tobytes()


def _loads(name, element, span, corners, *, start=0, data=None):
    """One barrier counts every box whole, however much of it is out of bounds."""
    box = span * _BOX_LINES
    size = start + len(corners) * box + 128
    copies = lines(
        f"{LOAD} [smem+{start + i * box}], [tmap, {{{x}, {y}, {z}}}], [mbar];"
        for i, (x, y, z) in enumerate(corners)
    )
    body = fill(size) + init() + SYNC + once(expect(len(corners) * box) + copies) + wait()
    code = Code(body + copy_out(size), map=_map("src", element, span))
    return Probe(name, code, data or _numbered(_TENSOR_BYTES), size)


def _edges(element, span):
    chunk, edge = 16 // _ELEMENTS[element], 256 // _ELEMENTS[element]
    width = span // _ELEMENTS[element]
    inside, ragged = (chunk, 3, 1), (edge + chunk - width, _LINES - 5, 0)
    return [inside, ragged, (-chunk, -3, 1), (0, _LINES, 0), (0, 0, 2)]


def _tf32_load():
    """A tensor map of tf32 rounds on the way."""
    words = noise("tf32", _TENSOR_BYTES // 4, np.uint32).copy()
    words[::2] = words[::2] & 0xFFFFE000 | 0x1000  # Ties.
    words[:6] = 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0x00001001, 0x807FFFFF
    return _loads("tma_load_tf32", "TFloat32", 128, [(0, 0, 0)], data=words.tobytes())


def _multicast():
    """Each of four CTAs loads a box for its pair, one for its column, and one for the next CTA."""
    box = 128 * _BOX_LINES
    size = 5 * box
    routes = [  # The box's place in r0, and the mask in r1.
        "and.b32 r0, rank, 1; and.b32 r1, rank, 2; shl.b32 r1, 3, r1;",
        "shr.u32 r0, rank, 1; add.u32 r0, r0, 2; and.b32 r1, rank, 1; shl.b32 r1, 5, r1;",
        "mov.u32 r0, 4; add.u32 r1, rank, 1; and.b32 r1, r1, 3; shl.b32 r1, 1, r1;",
    ]
    copies = lines(
        f"{route} mad.lo.u32 r0, r0, {box}, smem; cvt.u16.u32 h0, r1; mul.lo.u32 r2, rank, 5;\n"
        f"{LOAD}.multicast::cluster [r0], [tmap, {{{40 * i}, r2, 1}}], [mbar], h0;"
        for i, route in enumerate(routes)
    )
    body = fill(size) + init() + SYNC + once(expect(size) + copies) + wait() + copy_out(size) + SYNC
    code = Code(body, cluster=4, map=_map("src", "BFloat16", 128))
    return Probe("tma_load_multicast", code, _numbered(_TENSOR_BYTES), 4 * size)


def _stores(element, span):
    box, corners = span * _BOX_LINES, [c for c in _edges(element, span) if min(c) >= 0]
    copies = lines(
        "cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group "
        f"[tmap, {{{x}, {y}, {z}}}], [smem+{i * box}];"
        for i, (x, y, z) in enumerate(corners)
    )
    finish = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    size = len(corners) * box
    code = Code(copy_in(size) + SYNC + once(copies + finish), map=_map("dst", element, span))
    # The answer runs on past the tensor, where the boxes that are out of bounds would land.
    name = f"tma_store_{element.lower()}_{span}"
    return Probe(name, code, _numbered(size), _TENSOR_BYTES + _BOX_LINES * _PITCH)


def _between_ctas():
    """`st.async` and a bulk copy each put 2 KiB into the other CTA, and count them there."""
    hand_over = """
    xor.b32 r0, rank, 1; mapa.shared::cluster.u32 r1, smem, r0;
    mapa.shared::cluster.u32 r2, mbar, r0; mad.lo.u32 r3, tid, 16, r1;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
        [r3+2048], {tid, rank, r0, tid}, [r2];
    """
    copy = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
    hand_over += once(f"{expect(4096)} {copy} [r1+4096], [smem], 2048, [r2];")
    body = copy_in(6144) + init() + SYNC + hand_over + wait() + SYNC
    return Probe(
        "async_between_ctas", Code(body + copy_out(6144), cluster=2), _numbered(12288), 12288
    )


def probes():
    forms = [("BFloat16", span) for span in (16, 32, 64, 128)] + [("Uint8", 128), ("Float32", 64)]
    for element, span in forms:
        yield _loads(f"tma_load_{element.lower()}_{span}", element, span, _edges(element, span))
        yield _stores(element, span)
    for span in (32, 64, 128):  # Does the swizzle follow the address, or the place in the box?
        yield _loads(f"tma_load_off_period_{span}", "BFloat16", span, [(0, 0, 0)], start=384)
    yield from (_tf32_load(), _multicast(), _between_ctas())
