"""Finds instructions in a kernel's PTX by where they come from, and rewrites them."""

import ast
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import bwkernels

PACKAGE = Path(bwkernels.__file__).parent
_INSTRUCTION = re.compile(r"\s*(@!?%\w+ )?\s*([a-z][\w.:]*)\s*([^;]*);\s*$")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_TEMPORARIES = ".reg .pred mutant_p; .reg .b16 mutant_h; .reg .b32 mutant_r, mutant_s;"


@dataclass(frozen=True)
class Instruction:
    index: int  # Of its line in the PTX.
    file: str  # Within the package.
    function: str
    line: int
    guard: str
    opcode: str
    operands: tuple[str, ...]

    def __str__(self):
        return f"{self.guard}{self.opcode} {', '.join(self.operands)};"


@lru_cache(maxsize=32)
def instructions(ptx):
    files, found, origin = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx)), [], None
    inline = False  # Each line of inline assembly gets a location one further on. Keep the first.
    for index, text in enumerate(ptx.split("\n")):
        if "inline asm" in text:
            inline = "begin" in text
        elif (location := re.match(r"\s*\.loc\s+(\d+) (\d+)", text)) and not inline:
            # A cached kernel may have been compiled from the same sources in another folder.
            file, line = files[location[1]].rpartition("bwkernels/")[2], int(location[2])
            origin = file, _function_at(PACKAGE / file, line), line
        elif origin and (parts := _INSTRUCTION.match(text)):
            operands = tuple(_OPERAND.findall(parts[3]))
            found.append(Instruction(index, *origin, parts[1] or "", parts[2], operands))
    return found


def find(ptx, function, opcode):
    """The instructions of a Python function (of any, if None) whose opcodes match a pattern."""
    found = [
        i
        for i in instructions(ptx)
        if function in (None, i.function) and re.match(opcode, i.opcode)
    ]
    assert found, f"{function} has no {opcode}"
    return found


def rewritten(ptx, chosen, change):
    """`change` gives each chosen instruction's replacement, which may use the temporaries."""
    lines = ptx.split("\n")
    for instruction in chosen:
        lines[instruction.index] = f"{{ {_TEMPORARIES} {change(instruction)} }}"
    return "\n".join(lines)


@cache
def _function_at(path, line):
    inside = [name for name, first, last in _functions(path) if first <= line <= last]
    return inside[-1] if inside else ""


@cache
def _functions(path):
    if not path.is_file():
        return []
    nodes = ast.walk(ast.parse(path.read_text()))
    return [(n.name, n.lineno, n.end_lineno) for n in nodes if isinstance(n, ast.FunctionDef)]
