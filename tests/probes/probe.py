"""A probe: a few lines of PTX, its input, and the one way to run it on a GPU or the emulator."""

import hashlib
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from bwkernels.runtime.targets import target_for

UNWRITTEN = 0xA5  # Fills the output before a run.


@dataclass(frozen=True)
class Map:
    """A tensor map of the input or the output. Lines are swizzled over the box's width."""

    of: str  # "src" or "dst"
    element: str  # The name of a DSL type.
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # In elements, from the second dimension on.
    box: tuple[int, int]


@dataclass(frozen=True)
class Code:
    """`body` may use the registers that kernel.py declares."""

    body: str
    threads: int = 128
    cluster: int = 1
    clusters: int = 1
    map: Map | None = None

    def __str__(self):
        return "probe"  # The DSL names a kernel after its arguments.


@dataclass(frozen=True)
class Probe:
    name: str
    code: Code
    data: bytes = field(repr=False)
    answer_bytes: int
    expected: bytes | None = field(default=None, repr=False)  # Worked out from the PTX ISA.

    @property
    def digest(self):
        """Of the question: an answer recorded under another digest says nothing about this one."""
        code = replace(self.code, body=" ".join(self.code.body.split()))
        question = astuple(code), self.data, self.answer_bytes
        return hashlib.sha256(repr(question).encode()).hexdigest()[:16]

    def run(self, device):
        """The answer's bytes. On the meta device this only compiles, and returns None."""
        target = target_for(device)
        src = torch.frombuffer(bytearray(self.data or bytes(16)), dtype=torch.uint8).to(device)
        dst = torch.full((self.answer_bytes,), UNWRITTEN, dtype=torch.uint8, device=device)
        launch = target.launcher(_Recipe(target.device.arch, self.code))
        launch([src.data_ptr(), dst.data_ptr()], [src, dst])
        return None if dst.is_meta else dst.cpu().numpy().tobytes()


@dataclass(frozen=True)
class _Recipe:
    arch: str
    code: Code
    wrapper: str = hashlib.sha256(Path(__file__).with_name("kernel.py").read_bytes()).hexdigest()

    entry = "tests.probes.kernel"

    def __str__(self):
        return "probe"


def noise(seed, count, dtype=np.uint8):
    """Random numbers that no release of NumPy changes."""
    stream = hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(stream, dtype)


def difference(actual, expected):
    """Where two answers differ, in 32-bit words; empty if they do not."""
    if len(actual) != len(expected):
        return f"{len(actual)} bytes for {len(expected)}"
    ours, theirs = np.frombuffer(actual, np.uint32), np.frombuffer(expected, np.uint32)
    wrong = np.flatnonzero(ours != theirs)
    shown = ", ".join(f"[{i}] {ours[i]:#010x} for {theirs[i]:#010x}" for i in wrong[:8])
    return shown and f"{len(wrong)} of {len(ours)} words differ: {shown}"
