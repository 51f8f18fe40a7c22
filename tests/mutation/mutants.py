"""Every mutant of an architecture's kernels, and what becomes of it.

`python -m tests.mutation.mutants ARCH [PATTERN]` prints how each one is caught.
"""

import re
import sys
from collections import defaultdict

from tests.mutation.changes import changes_for
from tests.mutation.sites import instructions, rewritten
from tests.mutation.subjects import SEEDS, SUBJECTS

_QUALIFIERS = re.compile(
    r"\.(parity|sync|aligned|relaxed|b\d+|u32|v4|\dd|tile|global|gpu|cta|cluster|weak"
    r"|(L2|shared|mbarrier|cta_group|multicast|sync_restrict)::[\w:]+)(?=\.|$)"
)


def _use(instruction, earlier, last_tcgen05):
    """Numbers the copies of a line that serve different ends. Unrolled ones stay together."""
    if instruction.function == "meet_cluster":  # Once at each end of a kernel.
        return len(earlier)
    if instruction.opcode.startswith("tcgen05.commit"):  # For a slot, or for a whole tile.
        return int(not last_tcgen05.startswith("tcgen05.mma"))
    for pattern, position in ((r"mbarrier\.init", 1), (r"cp\.async.*multicast", 3)):
        if re.match(pattern, instruction.opcode):  # By the register with the count or the mask.
            alike = [copy for copy in (*earlier, instruction) if copy.opcode == instruction.opcode]
            registers = [copy.operands[position] for copy in alike]
            return list(dict.fromkeys(registers)).index(registers[-1])
    return 0


def _sites(ptx):
    """Copies of instructions by file, function and short opcode, then by line and use."""
    sites, by_line, last_tcgen05 = defaultdict(list), defaultdict(list), ""
    for i in instructions(ptx):
        if changes_for(i.opcode):
            place = f"{i.file.removeprefix('gemm/')} {i.function} {_QUALIFIERS.sub('', i.opcode)}"
            sites[place, i.line, _use(i, by_line[place, i.line], last_tcgen05)].append(i)
            by_line[place, i.line].append(i)
        last_tcgen05 = i.opcode if i.opcode.startswith("tcgen05") else last_tcgen05
    return sites


def mutants(arch):
    """By name: each subject that has the site, with its copies there and the change to them.

    A name holds no line number. Like sites of one function are numbered in the source's order.
    """
    subjects = [subject for subject in SUBJECTS.values() if subject.arch == arch]
    sites = {subject: _sites(subject.ptx) for subject in subjects}
    keys, found = sorted({key for each in sites.values() for key in each}), defaultdict(list)
    for key in keys:
        alike = [other for other in keys if other[0] == key[0]]
        name = key[0] + (f" #{alike.index(key) + 1}" if len(alike) > 1 else "")
        for subject in subjects:
            if copies := sites[subject].get(key):
                for how, change in changes_for(copies[0].opcode).items():
                    found[f"{name}: {how}"].append((subject, copies, change))
    return found


def first_finding(variants, seeds=SEEDS):
    for seed in seeds:
        for subject, copies, change in variants:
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
