"""PTX that many probes need. Changing the text of one changes their digests."""

# Makes barriers and shared memory visible to the whole cluster, in both proxies.
SYNC = """
fence.mbarrier_init.release.cluster;
fence.proxy.async;
barrier.cluster.arrive.release.aligned;
barrier.cluster.wait.acquire.aligned;
"""


def lines(items):
    return "\n".join(items) + "\n"


def vector(count, first=0):
    return "{" + ", ".join(f"v{first + i}" for i in range(count)) + "}"


def once(text, when="warp0"):
    """One lane runs `text`, in each warp where `when` holds.

    Do not guard each instruction with `tid == 0` instead. Of five such TMA loads, ptxas 13.4 put
    the last under a warp-wide predicate that both sides of a branch reach, and an H100 hung.
    """
    return f"""{{
    .reg .pred chosen;
    @!{when} bra SKIP;
    elect.sync _|chosen, 0xffffffff;
    @!chosen bra SKIP;
    {text}
    SKIP:
    bar.warp.sync 0xffffffff;
    }}
    """


def init(count=1, offset=0):
    return once(f"mbarrier.init.shared::cta.b64 [mbar+{offset}], {count};")


def expect(size):
    return f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [mbar], {size};\n"


def wait(parity=0, offset=0):
    return f"""{{
    .reg .pred done;
    AGAIN:
    mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [mbar+{offset}], {parity};
    @!done bra AGAIN;
    }}
    """


def _for_each_chunk(size, pointer, step):
    """The CTA's threads share out `size` bytes: `here` in shared memory, `there` in global."""
    return f"""{{
    .reg .pred over; .reg .b32 at, here, w<4>; .reg .b64 there;
    shl.b32 at, tid, 4;
    NEXT:
    setp.ge.u32 over, at, {size};
    @over bra END;
    add.u32 here, smem, at;
    mad.lo.u32 w0, rank, {size}, at; cvt.u64.u32 there, w0; add.u64 there, there, {pointer};
    {step}
    mov.u32 w0, %ntid.x; mad.lo.u32 at, w0, 16, at;
    bra NEXT;
    END:
    bar.warp.sync 0xffffffff;
    }}
    """


def fill(size):
    step = "mov.b32 w0, 0xEEEEEEEE; st.shared.v4.b32 [here], {w0, w0, w0, w0};"
    return _for_each_chunk(size, "src", step)


def copy_in(size):
    """Each CTA of the cluster takes the next `size` bytes of the input."""
    words = "{w0, w1, w2, w3}"
    step = f"ld.global.v4.b32 {words}, [there]; st.shared.v4.b32 [here], {words};"
    return _for_each_chunk(size, "src", step)


def copy_out(size):
    """Each CTA's raw shared memory is the next `size` bytes of the answer."""
    words = "{w0, w1, w2, w3}"
    step = f"ld.shared.v4.b32 {words}, [here]; st.global.v4.b32 [there], {words};"
    return _for_each_chunk(size, "dst", step)


def report(count, threads=128):
    """The answer is `v0`, `v1`, ... as 32-bit words indexed by CTA, register and thread."""
    start = f"mad.lo.u32 r15, rank, {count * threads}, tid; mad.wide.u32 d7, r15, 4, dst;\n"
    return start + lines(f"st.global.b32 [d7+{4 * threads * i}], v{i};" for i in range(count))
