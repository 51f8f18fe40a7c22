"""Compiled DSL functions, made callable on CPU tensors."""

import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bwkernels.emulator.chips import check_arch
from bwkernels.emulator.session import active

_one_launch_at_a_time = threading.RLock()


class Kernel:
    """A compiled function: its host code runs natively, and what that launches is emulated."""

    def __init__(self, host_object: bytes, function_name: str, ptx: str) -> None:
        from bwkernels.emulator.host import HostCode

        self.ptx = ptx
        self._host = HostCode(host_object, function_name)

    def __call__(self, *arguments: Any, memory: Iterable[Any] = ()) -> Any:
        """Call the function inside `emulate`.

        The kernel may touch the tensors among `arguments`, and those in `memory`: name there the
        ones that are passed by address.
        """
        from bwkernels.emulator.arguments import as_device_arguments
        from bwkernels.emulator.grid import execute
        from bwkernels.emulator.program import load_module

        run = active()
        if run is None:
            raise RuntimeError("an emulated kernel must be called inside `bwkernels.emulate(...)`")
        ptx = run.rewrite(self.ptx) if run.rewrite else self.ptx
        if not isinstance(ptx, str):
            raise TypeError(f"rewrite must return PTX text; got {type(ptx).__name__}")
        device_arguments, views = as_device_arguments(arguments, memory)
        with _one_launch_at_a_time:
            programs = load_module(ptx, run.arch)
            result, launches = self._host.call(device_arguments, programs, ptx, run)
            for launch in launches:
                run.launches.append(launch)
                execute(programs[launch.name], launch, views, run)
        return result


def load(host_object: bytes, function_name: str, ptx: str) -> Kernel:
    """Load what `export_to_c` wrote for a function compiled with `--enable-tvm-ffi`.

    This needs a C compiler, but neither the DSL nor CUDA.
    """
    return Kernel(host_object, function_name, ptx)


def compile(function: Any, *arguments: Any, arch: str = "sm_100a", **keywords: Any) -> Kernel:
    """Like `cute.compile`, but the result is called on CPU tensors inside `emulate(arch)`."""
    check_arch(arch)
    from cutlass import cute

    with tempfile.TemporaryDirectory(prefix="bwkernels-") as folder:
        ours = f"--enable-tvm-ffi --gpu-arch {arch} --generate-line-info --keep-ptx"
        options = f"{keywords.pop('options', '')} {ours} --dump-dir {folder}"
        compiled = cute.compile(function, *arguments, options=options, **keywords)
        host_object = Path(folder, "host.o")
        compiled.export_to_c(str(host_object), function_name="emulated")
        return load(host_object.read_bytes(), "emulated", compiled.__ptx__ or "")
