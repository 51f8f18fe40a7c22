"""What the host code needs to know about a GPU, real or assumed."""

import dataclasses
import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    sm_count: int
    bandwidth: float  # Of device memory, in bytes a second.
    l2_bytes: int


# From the data sheets: what `explain` and `precompile` assume when there is no GPU to ask.
_FLAGSHIPS = {
    "sm_90a": Device("NVIDIA H100 80GB HBM3", "sm_90a", 132, 3.35e12, 50 << 20),
    "sm_100a": Device("NVIDIA B200", "sm_100a", 148, 7.7e12, 126 << 20),
    # Assumed, and only to choose among kernels: these two are taken to be like a B200, and Rubin
    # to be larger in proportion to its SMs. On a real one, `gpu` asks the driver instead.
    "sm_103a": Device("NVIDIA B300", "sm_103a", 148, 7.7e12, 126 << 20),
    "sm_107a": Device("NVIDIA Rubin", "sm_107a", 224, 7.7e12 * 224 / 148, 126 << 20),
}


def flagship(arch: str, sm_count: int | None = None) -> Device:
    """The architecture's largest GPU or, given `sm_count`, a like one of that size."""
    if not isinstance(arch, str) or arch not in _FLAGSHIPS:
        error = ValueError if isinstance(arch, str) else TypeError
        raise error(f"arch must be one of {', '.join(map(repr, _FLAGSHIPS))}, got {arch!r}")
    if not isinstance(sm_count, int | None) or isinstance(sm_count, bool):
        raise TypeError(f"sm_count must be an integer, got {sm_count!r}")
    device = _FLAGSHIPS[arch]
    if sm_count is None or sm_count == device.sm_count:
        return device
    if sm_count < 1:
        raise ValueError(f"sm_count must be a positive integer, got {sm_count!r}")
    scale = sm_count / device.sm_count
    name = f"{arch} with {sm_count} SMs"
    return dataclasses.replace(
        device, name=name, sm_count=sm_count, bandwidth=device.bandwidth * scale
    )


@functools.cache
def gpu(index: int = 0) -> Device:
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA GPU; without one, use bwkernels.emulate")
    facts = torch.cuda.get_device_properties(index)
    arch = f"sm_{facts.major}{facts.minor}a"
    if arch not in _FLAGSHIPS:
        raise RuntimeError(
            f"cuda:{index} is an {facts.name} (compute capability {facts.major}.{facts.minor}), "
            f"which bwkernels does not support: it runs on {', '.join(_FLAGSHIPS)}"
        )
    # Two transfers a clock, which is given in kHz. Rounding makes a flagship equal its entry above.
    bandwidth = float(f"{2e3 * facts.memory_clock_rate * facts.memory_bus_width / 8:.3g}")
    return Device(facts.name, arch, facts.multi_processor_count, bandwidth, facts.L2_cache_size)
