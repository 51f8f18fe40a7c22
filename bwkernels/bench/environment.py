"""The card, clocks and versions that a measurement must be read with."""

import datetime
import importlib.metadata
import platform
import subprocess
from typing import Any

import torch

from bwkernels import __version__
from bwkernels.bench.measure import Bench

_PACKAGES = ("nvidia-cutlass-dsl", "nvidia-cublas", "quack-kernels", "deep_gemm")
_DRIVER_FACTS = {
    "driver": "driver_version",
    "sm_clock_mhz": "clocks.sm",
    "max_sm_clock_mhz": "clocks.max.sm",
    "memory_clock_mhz": "clocks.mem",
    "power_limit_watts": "power.limit",
}


def environment(bench: Bench) -> dict[str, Any]:
    """Call it right after measuring, while the clocks are still those of a busy GPU."""
    card = bench.card
    return {
        "card": card.name,
        "arch": card.arch,
        "sm_count": card.sm_count,
        "bandwidth": card.bandwidth,
        **(_driver_facts(bench.device) if bench.device.type == "cuda" else {}),
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **installed_versions(),
    }


def _driver_facts(device: torch.device) -> dict[str, str]:
    # By UUID, because nvidia-smi's indices ignore CUDA_VISIBLE_DEVICES.
    uuid = torch.cuda.get_device_properties(device).uuid
    query = f"--query-gpu={','.join(_DRIVER_FACTS.values())}"
    command = ["nvidia-smi", f"--id=GPU-{uuid}", query, "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(zip(_DRIVER_FACTS, map(str.strip, answer.stdout.split(",")), strict=False))


def installed_versions() -> dict[str, str]:
    versions = {"bwkernels": __version__, "torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
