"""The source of the kernels, as it was when bwkernels was imported.

Device code is imported only at the first compile, and the DSL then reads each function's text
again. Both get the text from this snapshot, and so does the cache's key. Editing or upgrading the
package under a running process therefore changes nothing that the process compiles.
"""

import functools
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

PACKAGE = Path(__file__).parent
# Where a kernel's modules can be. A test holds this to their imports.
_PLACES = (
    "dsl.py",
    "switches.py",
    "sync/*.py",
    "schedulers/*.py",
    "gemm/config.py",
    "gemm/spec/*.py",
    "gemm/pad/*.py",
    "gemm/dequantize/*.py",
    "gemm/device/**/*.py",
    "gemm/sm*/*.py",
    "experts/__init__.py",
    "experts/spec.py",
    "experts/device/*.py",
    "loss/__init__.py",
    "loss/spec.py",
    "loss/device/*.py",
    "quant/__init__.py",
    "quant/formats.py",
    "quant/numbers.py",
    "quantizer/__init__.py",
    "quantizer/spec.py",
    "quantizer/device/*.py",
    "rotary/__init__.py",
    "rotary/spec.py",
    "rotary/kernel.py",
    "runtime/compiler.py",
)
# `ast` would take a tenth of a second, and its trees differ between versions of Python. A test
# holds these patterns to it. Strings are matched so that a # inside one is not a comment.
_REMARK = r'(?:\A|(?<=:\n)) *""".*?"""|#[^\n]*'
_STRINGS = r'""".*?"""', r'"(?:\\.|[^"\\\n])*"', r"'(?:\\.|[^'\\\n])*'"
_REMARK_OR_STRING = re.compile("|".join([f"(?P<remark>{_REMARK})", *_STRINGS]), re.DOTALL)
_IMPORT = re.compile(r"^from (bwkernels[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _Source(NamedTuple):
    path: Path
    content: bytes
    modified: float


def _snapshot() -> dict[str, _Source]:
    found = {}
    for path in (path for place in _PLACES for path in PACKAGE.glob(place)):
        name = ".".join(("bwkernels", *path.relative_to(PACKAGE).with_suffix("").parts))
        with path.open("rb") as file:
            source = _Source(path, file.read(), os.fstat(file.fileno()).st_mtime)
        found[name.removesuffix(".__init__")] = source
    return found


_SOURCES = _snapshot()


def files() -> list[Path]:
    return sorted(source.path for source in _SOURCES.values())


def path_of(module: str) -> Path:
    return _SOURCES[module].path


@functools.cache
def code_of(module: str) -> dict[int, str]:
    """A module's lines by their numbers, without comments, docstrings and blank lines."""

    def keep(match: re.Match[str]) -> str:
        # Both keep their line breaks. A mark keeps a string's blank lines from being dropped.
        return "\n" * match[0].count("\n") if match["remark"] else match[0].replace("\n", "\\\n")

    lines = _REMARK_OR_STRING.sub(keep, _text(module)).split("\n")
    return {number: line.rstrip() for number, line in enumerate(lines, 1) if line.strip()}


@functools.cache
def modules_behind(entry: str) -> tuple[str, ...]:
    """The module `entry`, and all of the snapshot that it imports, directly or not."""
    found, waiting = set(), [entry]
    while waiting:
        if (module := waiting.pop()) in _SOURCES and module not in found:
            found.add(module)
            waiting.append(module.rpartition(".")[0])
            for package, names in _IMPORT.findall("\n".join(code_of(module).values())):
                waiting += package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))
    return tuple(sorted(found))


@functools.cache
def digest(*entries: str) -> str:
    """A hash of the code behind these modules. Comments and docstrings have no part in it."""
    modules = (module for entry in entries for module in modules_behind(entry))
    text = "\0".join("\n".join([module, *code_of(module).values()]) for module in modules)
    return hashlib.sha256(text.encode()).hexdigest()


def _text(module: str) -> str:
    return importlib.util.decode_source(_SOURCES[module].content)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _SOURCES[self.name].content if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, float]:
        """What cached bytecode is checked against."""
        source = _SOURCES[self.name]
        return {"mtime": source.modified, "size": len(source.content)}

    def exec_module(self, module: ModuleType) -> None:
        # `inspect` reads through this cache, and never refreshes an entry that has no time.
        text = _text(self.name)
        linecache.cache[self.path] = len(text), None, text.splitlines(keepends=True), self.path
        super().exec_module(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _SOURCES:
            return None
        file = str(path_of(name))
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


sys.meta_path.insert(0, _Finder())
