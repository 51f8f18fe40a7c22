"""Keep loading the `state_dict`s of quantized models in which `convert` used to leave a module.

Earlier releases did not take stacked experts, or a subclass that respells `nn.Linear`. So what they
saved has plain weights for those, even where all others are quantized.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from bwkernels.pytorch.conversion import quantized_weight
from bwkernels.pytorch.conversion.experts.forms import Stacked
from bwkernels.pytorch.conversion.experts.module import SETUP


def allow_for(module: Any) -> None:
    """Call this for a converted module whose weights are being quantized."""
    is_respelled = isinstance(module, nn.Linear) and (
        module.stock_class.forward is not nn.Linear.forward  # type: ignore[union-attr]
    )
    if is_respelled or isinstance(getattr(vars(module).get(SETUP), "form", None), Stacked):
        module.register_load_state_dict_pre_hook(_make_room)


def _make_room(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Give the module parameters again, if that is what was saved. Pickles name this function."""
    if any(prefix + name in state for name in quantized_weight.held_by(module)):
        quantized_weight.release(module)
