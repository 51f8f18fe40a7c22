"""What the modules have in common whose traced forward has given way to a fused one."""

from typing import Any

from torch import nn

from bwkernels.pytorch.conversion import classes


class Fused(nn.Module):
    """The base of the classes that `install` puts before a module's own."""

    fusion_of_bwkernels: Any = None  # What the trace found. Without it, the own forward runs.

    def __setattr__(self, name: str, value: Any) -> None:
        """The trace holds the values that the attributes had then, so a change ends the fusion."""
        fusion = self.fusion_of_bwkernels
        if fusion and name in fusion.settings and value is not vars(self).get(name):
            vars(self).pop("fusion_of_bwkernels")
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot compile a fused forward, so it gets the module's own."""
        restore(self)
        return self


def settings_of(module: nn.Module) -> frozenset[str]:
    """The attributes that the module's forward may have read."""
    return frozenset(vars(module).keys() - vars(nn.Module()).keys() - {"forward"})


def install(module: nn.Module, ours: type[Fused], fusion: object) -> None:
    classes.overlay(module, ours)
    vars(module)["fusion_of_bwkernels"] = fusion


def restore(module: nn.Module) -> None:
    if isinstance(module, Fused):
        vars(module).pop("fusion_of_bwkernels", None)
        classes.remove_overlay(module)
