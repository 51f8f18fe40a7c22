"""Every mutant of an architecture's kernels, and what becomes of it.

`python -m tests.mutation.mutants ARCH [PATTERN]` prints how each one is caught.
"""

import re
import sys
from collections import defaultdict
from itertools import takewhile

from tests.mutation.changes import changes_for
from tests.mutation.sites import instructions, rewritten
from tests.mutation.small_kernels import SMALL_KERNELS
from tests.mutation.subjects import SEEDS, SUBJECTS
from tests.support import HOPPER

ALL_SUBJECTS = *SUBJECTS.values(), *SMALL_KERNELS.values()
_QUALIFIERS = re.compile(
    r"\.(parity|sync|aligned|relaxed|b\d+|u32|v4|\dd|tile|global|gpu|cta|cluster|weak"
    r"|(L2|shared|mbarrier|cta_group|multicast|sync_restrict)::[\w:]+)(?=\.|$)"
)


# Each type of operand uses these in its own way, so each gets mutants of its own.
_BY_TYPE = re.compile(r"wgmma|tcgen05\.commit|cp\.async\.bulk\.tensor")


def _use(instruction, earlier, preceding):
    """Numbers the copies of a line that serve different ends. Unrolled ones stay together.

    `earlier` holds the line's other copies so far, and `preceding` all instructions so far.
    """
    if instruction.opcode.startswith("tcgen05.commit"):  # By what its thread has just issued.
        since = takewhile(lambda i: not i.opcode.startswith("elect"), reversed(preceding))
        issued = [i.opcode for i in since if i.opcode.startswith("tcgen05")]
        return bool(issued) + sum("commit" in opcode for opcode in issued)
    for pattern, position in ((r"mbarrier\.init", 1), (r"cp\.async.*multicast", 3)):
        if re.match(pattern, instruction.opcode):  # By the register with the count or the mask.
            alike = [copy for copy in (*earlier, instruction) if copy.opcode == instruction.opcode]
            registers = [copy.operands[position] for copy in alike]
            return list(dict.fromkeys(registers)).index(registers[-1])
    return 0


def _sites(subject):
    """Copies of instructions by file, function and short opcode, then by line and use."""
    sites, by_line, program = defaultdict(list), defaultdict(list), instructions(subject.ptx)
    for position, i in enumerate(program):
        if changes_for(i.opcode):
            place = f"{i.file.removeprefix('gemm/')} {i.function} {_QUALIFIERS.sub('', i.opcode)}"
            if _BY_TYPE.match(i.opcode) or i.function == "_load_slot":
                place += f" ({subject.operand_types})"
            sites[place, i.line, _use(i, by_line[place, i.line], program[:position])].append(i)
            by_line[place, i.line].append(i)
    return sites


def mutants(arch):
    """By name: each subject that has the site, with its copies there and the change to them.

    A name holds no line number. Like sites of one function are numbered in the source's order.
    """
    subjects = [subject for subject in ALL_SUBJECTS if (subject.arch == HOPPER) == (arch == HOPPER)]
    sites = {subject: _sites(subject) for subject in subjects}
    keys, found = sorted({key for each in sites.values() for key in each}), defaultdict(list)
    for key in keys:
        alike = [other for other in keys if other[0] == key[0]]
        name = key[0] + (f" #{alike.index(key) + 1}" if len(alike) > 1 else "")
        for subject in subjects:
            if copies := sites[subject].get(key):
                for how, change in changes_for(copies[0].opcode).items():
                    found[f"{name}: {how}"].append((subject, copies, change))
    return found


def first_finding(variants):
    """Few findings depend on the schedule, so only the first subject gets more than one."""
    for seed in SEEDS:
        for subject, copies, change in variants[: 1 if seed else None]:
            if finding := subject.finding(rewritten(subject.ptx, copies, change), [seed]):
                return finding
    return None


def is_executed(variants):
    traps = [(subject, copies, lambda i: f"{i.guard}trap;") for subject, copies, _ in variants]
    return first_finding(traps) is not None


if __name__ == "__main__":
    for name, variants in mutants(sys.argv[1]).items():
        if re.search("".join(sys.argv[2:]), name):
            print(f"{name}\t{(first_finding(variants) or 'survives').splitlines()[0]}", flush=True)
