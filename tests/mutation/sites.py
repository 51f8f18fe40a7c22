"""Finds instructions in a kernel's PTX by where they come from, and rewrites them."""

import ast
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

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
            path, line = files[location[1]], int(location[2])
            origin = path.rpartition("bwkernels/")[2], _function_at(path, line), line
        elif origin and (parts := _INSTRUCTION.match(text)):
            operands = tuple(_OPERAND.findall(parts[3]))
            found.append(Instruction(index, *origin, parts[1] or "", parts[2], operands))
    return found


def find(ptx, function, opcode):
    """The instructions of a Python function whose opcodes match a pattern. There must be some."""
    found = [i for i in instructions(ptx) if i.function == function and re.match(opcode, i.opcode)]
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
    if not Path(path).is_file():
        return []
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    return [(n.name, n.lineno, n.end_lineno) for n in nodes if isinstance(n, ast.FunctionDef)]
