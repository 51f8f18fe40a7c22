"""Break one piece of synchronisation at a time, and see the emulator or the result show it."""

import ast
import re

import pytest

from bwkernels.runtime.cache import source_files
from tests.mutation.changes import changes_for
from tests.mutation.mutants import ALL_SUBJECTS, first_finding, is_executed, mutants
from tests.mutation.sites import PACKAGE, instructions
from tests.mutation.survivors import SURVIVORS
from tests.support import ARCHS

pytestmark = [pytest.mark.needs_dsl, pytest.mark.wide]

_SYNCHRONISES = re.compile(
    r"sync\.(?!cluster_size)"
    r"(fence|mbarrier|cluster|sync|tcgen05|umma|tmem_wait|tmem_dealloc|wait_for)"
    r"|(operands|self\.cursor)\.wait\(\)$"
    # The `next` of these is no cursor's: it waits through one, or it only counts.
    r"|(?!(sender|results|self\.turns)\.).*\.next\(\)$"
)


@pytest.mark.parametrize("arch", ARCHS)
def test_each_mutant_is_caught_or_explained(arch):
    everyone, listed = mutants(arch), SURVIVORS[arch]
    survivors = {name for name, variants in everyone.items() if not first_finding(variants)}
    problems = [f"survives, and is not listed: {name}" for name in survivors - listed.keys()]
    for name in listed:
        if name not in everyone:
            problems.append(f"is listed, but there is no such mutant: {name}")
        elif name not in survivors:
            problems.append(f"is listed, but gets caught: {name}")
        elif not is_executed(everyone[name]):
            problems.append(f"is listed, but no subject executes it: {name}")
    assert not problems, "see tests/mutation/survivors.py\n" + "\n".join(sorted(problems))


def test_the_subjects_contain_every_call_that_synchronises():
    mutated = {
        (instruction.file, instruction.line)
        for subject in ALL_SUBJECTS
        for instruction in instructions(subject.ptx)
        if changes_for(instruction.opcode)
    }
    calls = list(_synchronising_calls())
    missed = [
        f"{file}:{call.lineno} {ast.unparse(call)}"
        for file, call in calls
        if not any((file, line) in mutated for line in range(call.lineno, call.end_lineno + 1))
    ]
    assert calls
    assert not missed, "add a configuration to tests/mutation/subjects.py or small_kernels.py"


def _synchronising_calls():
    for path in source_files():
        file = path.relative_to(PACKAGE).as_posix()
        if not file.startswith("sync/"):  # Locations skip the wrappers there.
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Call) and _SYNCHRONISES.match(ast.unparse(node)):
                    yield file, node
