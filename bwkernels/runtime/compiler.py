"""From a kernel's spec to PTX, machine code and a shared library. Needs the DSL, but no GPU."""

import importlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

FUNCTION_NAME = "bwkernels_launch"
_DSL = "nvidia-cutlass-dsl"

# The DSL keeps what it is tracing in globals, so one thread compiles at a time. A fork waits for
# it too: the child would inherit half a trace, and locks that no thread of its own will release.
exclusive = threading.RLock()
os.register_at_fork(
    before=exclusive.acquire, after_in_parent=exclusive.release, after_in_child=exclusive.release
)


class Recipe(Protocol):
    """A kernel to build: hashable, with a `repr` that says everything and a `str` for people."""

    def __hash__(self) -> int: ...

    @property
    def arch(self) -> str: ...

    @property
    def entry(self) -> str:
        """A module whose `compile_arguments(recipe)` gives what `cute.compile` takes."""


class Artifacts(NamedTuple):
    """All that compiling one kernel gives."""

    ptx: bytes
    cubin: bytes
    host_object: bytes  # The launcher, which the emulator links to its own CUDA runtime.
    library: bytes  # The same, linked for a real one.


@cache
def dsl_version() -> str | None:
    try:
        return importlib.metadata.version(_DSL)
    except importlib.metadata.PackageNotFoundError:
        return None


def build(recipe: Recipe) -> Artifacts:
    with exclusive:
        return _build(recipe)


def _build(recipe: Recipe) -> Artifacts:
    from unittest import mock

    try:
        from cutlass import cute
        from cutlass.cutlass_dsl import BaseDSL

        from bwkernels.dsl import own_locations
    except ImportError as error:
        raise RuntimeError(
            f"the {recipe.arch} kernel {recipe} is not in the cache, and {_DSL} is not there to "
            "compile it: install that, or fill the cache elsewhere with bwkernels.precompile"
        ) from error
    linker = _linker()
    # That method parses the program's own command line, and exits on an option such as -d.
    with mock.patch.object(BaseDSL, "diagnostic"), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = (
            f"--enable-tvm-ffi --gpu-arch {recipe.arch}"
            f" --generate-line-info --keep-ptx --keep-cubin --dump-dir {shlex.quote(name)}"
        )
        arguments = importlib.import_module(recipe.entry).compile_arguments(recipe)
        host_object, library = folder / "kernel.o", folder / "kernel.so"
        with own_locations():
            compiled = cute.compile(*arguments, options=options)
        compiled.export_to_c(str(host_object), function_name=FUNCTION_NAME)
        _link(linker, host_object, library)
        (ptx,), (cubin,) = folder.glob("*.ptx"), folder.glob("*.cubin")
        text = ptx.read_bytes().rstrip(b"\0")
        return Artifacts(text, cubin.read_bytes(), host_object.read_bytes(), library.read_bytes())


def _linker() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(command[0]) is None:
        raise RuntimeError(
            f"linking a kernel needs a C compiler, and {command[0]!r} is not on the PATH: "
            "install gcc or clang, or set CC"
        )
    return command


def _link(linker: list[str], host_object: Path, library: Path) -> None:
    archive = importlib.metadata.distribution(f"{_DSL}-libs-cu13").locate_file(
        "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"
    )
    command = [*linker, "-shared", "-o", str(library), str(host_object), str(archive)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")
