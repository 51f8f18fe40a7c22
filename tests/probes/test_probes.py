"""The emulator gives a GPU's answers, byte for byte."""

import dataclasses
import multiprocessing
import os
import time
from pathlib import Path

import pytest
import torch

import bwkernels
from tests.probes.catalogue import probes_for
from tests.probes.probe import difference
from tests.probes.record import Record, ask_each
from tests.support import ARCHS, HOPPER

RECORDS = [Record.load(path) for path in sorted(Path(__file__).with_name("data").glob("*.json"))]
PROBES = [(arch, probe) for arch in ARCHS for probe in probes_for(arch).values()]


def known_answers(probe):
    """From each recorded GPU that can run the probe, and from the ISA."""
    known = {
        record.card: record.answer(probe)
        for record in RECORDS
        if probe.name in probes_for(record.arch)
    }
    return known | ({"the PTX ISA": probe.expected} if probe.expected else {})


@pytest.mark.parametrize(
    ("target", "probe"), PROBES, indirect=["target"], ids=lambda value: getattr(value, "name", None)
)
def test_the_emulator_and_the_hardware_agree(target, probe):
    answer = probe.run(target.device)
    if target.precompiling:
        return
    if target.on_gpu:
        with bwkernels.emulate(target.arch, strict=True):
            references = {"the emulator": probe.run(torch.device("cpu"))}
    else:
        references = known_answers(probe)
    assert references, "nothing says what the answer should be"
    for source, expected in references.items():
        assert not (wrong := difference(answer, expected)), f"unlike {source}: {wrong}"


def test_a_record_answers_only_the_question_that_was_asked(tmp_path):
    probe = probes_for(HOPPER)["mapa"]
    record = Record(HOPPER, "a card", "a driver", "2000-01-01", {})
    record.add(probe, b"answer")
    record.save(tmp_path / "record.json")
    record = Record.load(tmp_path / "record.json")

    def with_body(body):
        return dataclasses.replace(probe, code=dataclasses.replace(probe.code, body=body))

    assert record.answer(with_body(probe.code.body.replace("\n", "\n    "))) == b"answer"
    for changed in (
        with_body(probe.code.body + "mov.b32 r0, 0;"),
        dataclasses.replace(probe, data=probe.data[::-1]),
        dataclasses.replace(probe, name="new"),
    ):
        with pytest.raises(LookupError, match="record again"):
            record.answer(changed)


def test_a_record_of_another_format_is_refused(tmp_path):
    (tmp_path / "record.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        Record.load(tmp_path / "record.json")


def test_the_recorder_goes_on_after_an_error_and_after_a_hang():
    outcomes = [outcome for _, outcome in ask_each([0, -1, 0, 3600, 0], time.sleep, os.getpid)]
    assert outcomes[::2] == [None] * 3
    assert [type(error) for error in outcomes[1::2]] == [ValueError, multiprocessing.TimeoutError]
