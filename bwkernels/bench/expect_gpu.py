"""Name the GPU, or fail unless it has the architecture given, by default any Blackwell."""

import sys

from bwkernels.bench.measure import current_gpu
from bwkernels.runtime.device import Device


def mismatch(card: Device, arch: str | None) -> str | None:
    if card.arch == arch or (arch is None and card.arch.startswith("sm_10")):
        return None
    return (
        f"expected {arch or 'a Blackwell GPU'}, but this is {card.name} ({card.arch}). "
        f"To check this GPU, pass --arch {card.arch}"
    )


def main(arch: str | None = None) -> None:
    try:
        card = current_gpu()
    except RuntimeError:
        sys.exit(f"error: expected {arch or 'a Blackwell GPU'}, but there is no supported GPU")
    if problem := mismatch(card, arch):
        sys.exit(f"error: {problem}")
    print(f"{card.name}, {card.arch}, {card.sm_count} SMs")


if __name__ == "__main__":
    main(*sys.argv[1:])
