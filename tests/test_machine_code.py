import dataclasses
import random

import pytest
import torch

import bwkernels
from bwkernels import GemmConfig
from bwkernels.gemm import api
from bwkernels.gemm.choose.heuristics import default_configs
from bwkernels.gemm.pad.spec import TransposeSpec
from bwkernels.machine_code import IssueLoop, analyse, inspect
from bwkernels.rotary.spec import RotarySpec
from bwkernels.runtime import cache
from bwkernels.runtime.device import flagship
from bwkernels.runtime.targets import on_meta
from tests import peer_code
from tests.support import wide

FLAGSHIP = GemmConfig(tile=(256, 256, 64), cluster=(2, 1), scheduler="dynamic")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def listing(code, frame=0):
    """A listing in nvdisasm's form, from instructions and labels separated by semicolons."""
    lines = []
    for name, value in (("REGCOUNT", 114), ("FRAME_SIZE", frame)):
        lines += [f"//----- nvinfo : EIATTR_{name}", ".word index@(kernel)", f".word {value:#010x}"]
    for address, item in enumerate(part.strip() for part in code.split(";")):
        lines.append(item if item.endswith(":") else f"  /*{address * 16:04x}*/  {item} ;")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("code", "stalls"),
    [
        (".L0:; CCTL.IVALL; @P0 BRA `(.L0); EXIT", 1),
        (".L0:; MEMBAR.ALL.GPU; MEMBAR.SC.SYS; MEMBAR.ALL.CTA; BRA.U UP0, `(.L0); EXIT", 2),
        ("CCTL.IVALL; .L0:; NOP; @P0 BRA `(.L0); MEMBAR.ALL.GPU; EXIT", 0),
        # Moved out of line: past the loop's end, and still part of it.
        (".L0:; @P0 BRA `(.L2); .L1:; @P1 BRA `(.L0); EXIT; .L2:; CCTL.IVALL; BRA `(.L1)", 1),
        # Between a backward branch and its target, and still run only once.
        ("@P0 BRA `(.L1); .L0:; CCTL.IVALL; EXIT; .L1:; NOP; BRA `(.L0)", 0),
        (".L0:; @P0 EXIT; CCTL.IVALL; BRA `(.L0)", 1),
        (".L0:; BRA.U UP0, `(.L1); CCTL.IVALL; .L1:; BRA `(.L0)", 1),
        (".L0:; CALL.REL.NOINC `($f); @P0 BRA `(.L0); EXIT; $f:; CCTL.IVALL; RET.REL R2 `(k)", 1),
        ("CALL.REL.NOINC `($f); EXIT; $f:; CCTL.IVALL; RET.REL R2 `(k)", 0),
        ('.L0:; BRX R2 (*"BRANCH_TARGETS .L1,.L2"*); .L1:; EXIT; .L2:; CCTL.IVALL; BRA `(.L0)', 1),
    ],
)
def test_a_loop_is_a_cycle_of_the_control_flow(code, stalls):
    assert len(analyse(listing(code)).failures()) == stalls


def test_a_branch_that_cannot_be_followed_is_not_passed_over():
    with pytest.raises(ValueError, match="cannot follow BRX"):
        analyse(listing("BRX R2; EXIT"))


def test_local_memory_fails_the_gate():
    assert "local memory: 8 bytes" in analyse(listing("EXIT", frame=8)).failures()[0]
    assert "2 accesses" in analyse(listing("STL [R1], R0; LDL R0, [R1]; EXIT")).failures()[0]


@pytest.mark.parametrize("length", [42, 43])
def test_the_issue_loop_is_the_innermost_without_its_retries(length):
    body = "UTCHMMA.2CTA UR4; " * 4 + "NOP; " * (length - 6)
    code = analyse(
        listing(
            f".Ltile:; UTCHMMA; {'NOP; ' * 50} .Lk:; @!P0 BRA `(.Lretry); .Lgo:; {body}"
            "BRA.U UP0, `(.Lk);"
            "@P1 BRA `(.Ltile); EXIT; .Lretry:; @!P0 BRA `(.Lretry); BRA `(.Lgo)"
        )
    )
    assert (code.registers, code.issue_loop) == (114, IssueLoop(length, 4))
    assert len(code.failures((256, 256, 64))) == length - 42
    assert not code.failures((256, 256, 128))


def test_the_epilogue_is_the_way_through_its_tma_stores():
    """Neither the lanes' stores nor a second epilogue made of them count. A TMA load does."""
    piece = "LDTM; NOP; @P0 BRA `(.L{0}); UTMASTG; BRA `(.L{1}); .L{0}:; STG; STG; STG; .L{1}:;"
    code = analyse(
        listing(
            f"@P0 BRA `(.Llanes); .Ltile:; {piece.format(0, 1)}"
            f"@P1 BRA `(.Lnone); UTMALDG; .Lnone:; {piece.format(2, 3)} @P0 BRA `(.Ltile); EXIT;"
            ".Llanes:; LDTM; STG; EXIT"
        )
    )
    assert (code.epilogue, code.load_loop) == (5 + 2 + 4, None)


def test_the_load_and_converter_loops_are_the_longest_of_their_kind():
    code = analyse(
        listing(
            ".L0:; UTMALDG; @P0 BRA `(.L0); .L1:; UTMALDG; NOP; @P0 BRA `(.L1);"
            ".L2:; LDS; STTM; NOP; @P0 BRA `(.L2); .L3:; STTM; NOP; NOP; NOP; @P0 BRA `(.L3); EXIT"
        )
    )
    assert (code.load_loop, code.converter_loop, code.epilogue) == (3, 4, None)


A = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")


def plan(config, b=A, **arguments):
    return bwkernels.explain(A, b.t(), arch="sm_100a", config=config, **arguments)


def gated(config, *operands, **arguments):
    code = inspect(plan(config, *operands, **arguments).cubin)
    assert code.failures(config.tile) == []
    return code


@pytest.mark.needs_dsl
@pytest.mark.parametrize(
    ("arguments", "limit"),
    [({}, 333), ({"c": A, "beta": 1}, 900), ({"bias": A[0], "activation": "gelu"}, 2500)],
    ids=["plain", "c", "bias and GELU"],
)
def test_the_epilogue_is_short(arguments, limit):
    # Rounding a thread's 256 values takes 128 instructions, so a count below that has missed some.
    assert 128 < gated(FLAGSHIP, **arguments).epilogue <= limit


@pytest.mark.needs_dsl
@pytest.mark.parametrize("swap_ab", [False, wide(True)])
def test_a_trimmed_epilogue_is_within_a_fifth_of_the_plain_one(swap_ab):
    plain = dataclasses.replace(FLAGSHIP, swap_ab=swap_ab)
    trimmed = dataclasses.replace(plain, tile=(256, 240, 64), max_trim=96)
    assert gated(trimmed).epilogue <= 1.2 * gated(plain).epilogue


@pytest.mark.needs_dsl
@pytest.mark.parametrize("format", ["fp8_row", wide("int8_row")])
def test_the_converter_loop_is_short(format):
    code = gated(GemmConfig(tile=(128, 16, 128)), bwkernels.quantize(A, format))
    assert 64 < code.converter_loop <= 200


@pytest.mark.needs_dsl
@pytest.mark.wide
@pytest.mark.parametrize("kind", peer_code.TYPES)
def test_we_are_no_worse_than_the_peers_but_where_the_docs_say_why(kind):
    ours, *peers = (peer_code.figures(builder, kind) for builder in peer_code.BUILDERS.values())
    for theirs in peers:
        assert ours["Issue loop"] <= theirs["Issue loop"]
        assert ours["Stages"] >= theirs["Stages"]
        assert ours["Load loop"] <= theirs["Load loop"] + (13 if kind == "NVFP4" else 4)
    # NVIDIA's NVFP4 kernel does not multiply by the tensors' own scales.
    like_ours = peers[:1] if kind == "NVFP4" else peers
    assert all(ours["Epilogue"] <= theirs["Epilogue"] for theirs in like_ours)


@pytest.mark.needs_dsl
@pytest.mark.parametrize(
    "config", [FLAGSHIP, *map(wide, random.Random(0).sample(default_configs("sm_100a"), 3))]
)
def test_blackwell_kernels_pass_the_gates(config):
    code = inspect(plan(config).cubin)
    assert code.issue_loop is not None
    assert code.failures(config.tile) == []


@pytest.mark.needs_dsl
@pytest.mark.parametrize("dtype", [torch.bfloat16, wide(torch.float32)])
def test_hoppers_tile_for_a_large_c_does_not_spill(dtype):
    a = torch.empty(8192, 4096, dtype=torch.bfloat16, device="meta")
    b, c = a.new_empty(28672, 4096).t(), a.new_empty(8192, 28672, dtype=dtype)
    chosen = bwkernels.explain(a, b, "sm_90a", c=c, bias=a.new_empty(28672), out_dtype=dtype)
    assert inspect(chosen.cubin).failures() == []


@pytest.mark.needs_dsl
@pytest.mark.parametrize("cluster", [(1, 2), wide((2, 1)), wide((1, 1))], ids=str)
def test_hoppers_widest_grouped_tile_does_not_spill_with_a_bias(cluster):
    a, recipes = torch.empty(4096, 2880, dtype=torch.bfloat16, device="meta"), []
    offs, bias = a.new_empty(8, dtype=torch.int32), a.new_empty(8, 2880)
    config = bwkernels.GemmConfig(tile=(128, 256, 64), cluster=cluster, scheduler="dynamic")
    with on_meta(flagship("sm_90a"), recipes.append):
        bwkernels.grouped_mm(a, a.new_empty(8, 2880, 2880), offs=offs, bias=bias, config=config)
    (recipe,) = set(recipes)
    assert inspect(cache.fetch(recipe).cubin).failures() == []


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_rotary_kernel_passes_the_gates(arch, dtype):
    assert inspect(cache.fetch(RotarySpec(arch, *[dtype] * 4)).cubin).failures() == []


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("itemsize", [1, 2, 4])
def test_the_transposing_copy_passes_the_gates(arch, itemsize):
    assert inspect(cache.fetch(TransposeSpec(arch, itemsize)).cubin).failures() == []


def clamped_gate(gate, up):
    """That of gpt-oss."""
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


@pytest.mark.wide
@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_every_kernel_of_a_demanding_training_step_of_experts_passes_the_gates(arch):
    def leaf(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    index, recipes = torch.empty(4096, 4, dtype=torch.int64, device="meta"), set()
    tensors = leaf(4096, 2880), leaf(32, 2880, 5760).mT, leaf(32, 2880, 2880).mT, index
    biases = {"gate_up_bias": leaf(32, 5760), "down_bias": leaf(32, 2880)}
    with on_meta(flagship(arch), recipes.add):
        gate = bwkernels.Gated(clamped_gate, interleaved=True)
        y = bwkernels.moe(*tensors, leaf(4096, 4), activation=gate, **biases)
        y.backward(torch.empty_like(y))
    failures = {str(each): inspect(cache.fetch(each).cubin).failures() for each in recipes}
    assert len(failures) > 8 and not any(failures.values()), failures


@pytest.mark.wide
@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("tokens", [16, 4096])
def test_the_kernels_of_experts_in_fp8_pass_the_gates(arch, tokens):
    """The first product gathers, scales, gates and quantizes, and so is short of registers."""

    x, recipes = bwkernels.quantize(empty(tokens, 2048), "fp8_group"), set()
    weights = [bwkernels.quantize(empty(64, *x), "fp8_block") for x in ((1536, 2048), (2048, 768))]
    with on_meta(flagship(arch), recipes.add):
        bwkernels.moe(x, *weights, empty(tokens, 8, dtype=torch.int64), empty(tokens, 8))
    failures = {str(each): inspect(cache.fetch(each).cubin).failures() for each in recipes}
    assert len(failures) == 4 and not any(failures.values()), failures


@pytest.mark.wide
@pytest.mark.needs_dsl
@pytest.mark.parametrize("form", ["plain", "bias", "float32 c", "gathered"])
def test_the_widest_run_with_a_scale_for_each_column_passes_the_gates(form):
    index = empty(8192, dtype=torch.int32)
    groups, arguments = {
        "plain": ((), {}),
        "bias": ((), {"bias": empty(4096), "activation": "gelu"}),
        "float32 c": ((), {"c": empty(8192, 4096).float(), "out_dtype": torch.float32}),
        "gathered": ((8,), {"offs": index[:8], "a_index": index, "activation": "swiglu"}),
    }[form]
    a, b = (bwkernels.quantize(empty(*x, 4096), "fp8_group") for x in ((8192,), (*groups, 4096)))
    specs = []
    with on_meta(flagship("sm_90a"), specs.append):
        api.gemm(a, b.mT, config=GemmConfig(tile=(128, 192, 128)), **arguments)
    (spec,) = specs
    assert spec.run_columns == 192 and not spec.spills
    assert not inspect(cache.fetch(spec).cubin).failures()


def grouped_call(form):
    offs, index = empty(64, dtype=torch.int32), empty(65536, dtype=torch.int32)
    rows, tokens, weights = empty(65536, 2048), empty(8192, 2048), empty(64, 2048, 2048).mT
    a, b, arguments = {
        "rows": (rows, weights, {}),
        "gathered rows": (tokens, weights, {"a_index": index, "activation": "swiglu"}),
        "decode": (tokens, weights, {"a_index": index[:8], "activation": "swiglu"}),
        "gradient": (rows.t(), rows, {}),
        "gathered gradient": (rows.t(), tokens, {"b_index": index}),
        "masked": (empty(2048, 65536), rows, {}),
    }[form]
    return {"a": a, "b": b, "offs": offs, **arguments}


@pytest.mark.needs_dsl
@pytest.mark.parametrize("arch", ["sm_100a", wide("sm_90a")])
@pytest.mark.parametrize(
    "form",
    ["gathered rows", *map(wide, ["rows", "decode", "gradient", "gathered gradient", "masked"])],
)
def test_grouped_kernels_pass_the_gates(form, arch):
    chosen = bwkernels.explain(arch=arch, **grouped_call(form))
    code = inspect(chosen.cubin)
    assert code.issue_loop is not None
    assert code.failures(chosen.config.tile) == []


@pytest.mark.needs_dsl
def test_an_acquiring_wait_in_the_scheduler_fails_the_gate(tmp_path, monkeypatch):
    from bwkernels.schedulers import mailbox
    from bwkernels.sync import ring

    relaxed_wait, relaxed_advance = ring.mbarrier_wait, mailbox.Reader.advance

    def acquiring_wait(barrier, parity, **_):
        relaxed_wait(barrier, parity, order="acquire", scope="cluster")

    def advance(reader):
        with monkeypatch.context() as patch:
            patch.setattr(ring, "mbarrier_wait", acquiring_wait)
            relaxed_advance(reader)

    monkeypatch.setattr(mailbox.Reader, "advance", advance)
    # The mutant has the real kernel's key, so it must stay out of the real cache.
    monkeypatch.setenv("BWKERNELS_CACHE_DIR", str(tmp_path))
    mutant = plan(FLAGSHIP)
    assert "mbarrier.try_wait.parity.acquire.cluster" in mutant.ptx
    failures = inspect(mutant.cubin).failures(FLAGSHIP.tile)
    assert failures
    assert all(failure.startswith("CCTL.IVALL") for failure in failures)
