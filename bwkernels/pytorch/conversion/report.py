"""The report that `convert` returns."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """What `convert` did to a model. Printing it gives a short table."""

    converted: dict[str, str]  # From a module's qualified name to what runs it now.
    skipped: dict[str, str]  # From a module's qualified name to why it was left, and the remedy.
    share: float  # Of the model's matrix weights, embeddings aside, the fraction on our kernels.
    rotary: tuple[str, ...] = ()  # The attention modules whose rotary embedding is one launch.

    def __str__(self) -> str:
        from tabulate import tabulate  # Only a printed report pays for the import.

        rows = _folded(self.converted)
        rows += _folded({name: f"left: {reason}" for name, reason in self.skipped.items()})
        table = tabulate(rows, ["Module", "Count", "Now"], disable_numparse=True)
        summary = (
            f"{len(self.converted)} converted, {len(self.skipped)} left: "
            f"{self.share:.1%} of the matrix weights run on bwkernels."
        )
        if turned := [name for name, *_ in _folded(dict.fromkeys(self.rotary, ""))]:
            summary = f"The rotary embedding is one launch in {', '.join(turned)}.\n{summary}"
        return f"{table}\n{summary}" if rows else summary


def _folded(outcomes: dict[str, str]) -> list[tuple[str, str, str]]:
    """One row for the modules that have the same outcome, and names that differ only in numbers."""
    groups: dict[tuple[tuple[str, ...], str], list[list[str]]] = {}
    for name, text in outcomes.items():
        parts = name.split(".")
        pattern = tuple("*" if part.isdecimal() else part for part in parts)
        groups.setdefault((pattern, text), []).append(parts)
    return [
        (_common_name(names) or "(the model)", str(len(names)), textwrap.fill(text, 56))
        for (_, text), names in groups.items()
    ]


def _common_name(names: Iterable[list[str]]) -> str:
    """Such as "layers.*.mlp.0". It is a pattern that `skip` takes."""
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*names, strict=True))
