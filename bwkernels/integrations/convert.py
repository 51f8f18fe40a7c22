"""`convert`, and the list of the kinds of module that it takes."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from bwkernels.integrations import experts
from bwkernels.pytorch.conversion import attention, fused, mlp, norm
from bwkernels.pytorch.conversion.experts.router import RouterKind
from bwkernels.pytorch.conversion.kind import Fuser, Kind, Limits
from bwkernels.pytorch.conversion.layer_kind import LayerKind
from bwkernels.pytorch.conversion.quantized_weight import held_by
from bwkernels.pytorch.conversion.quantizing import Quantizer
from bwkernels.pytorch.conversion.report import Report
from bwkernels.pytorch.conversion.walk import check_model, convert_modules
from bwkernels.pytorch.modules import Linear


def convert(
    model: nn.Module,
    *,
    weights: str | Mapping[str, Any] | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    fuse_loss: bool = False,
    fuse_norms: bool = False,
    fuse_rotary: bool = True,
    use_2cta: bool | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Report:
    """Move a model's products onto our kernels, in place, and report what moved and what did not.

    It takes linear layers, transformers' `Conv1D`, layers of experts and their routers, and fuses
    MLPs. The modules stay the same objects, so parameters, tied weights, hooks, optimizers and
    `state_dict` keys are untouched. A module whose product would not reach our kernels, or that
    would stop working, is left to PyTorch, and the report says why. It may be called again, and
    the latest call's arguments hold.

    Args:
        model: Any module, on a GPU, on the CPU or on the meta device.
        weights: A format of `quantize`, such as "int4", or a dict of its arguments. The weights are
            then replaced by frozen, quantized ones, with other `state_dict` keys, and are freed.
        activations: A format to which each layer with a quantized weight quantizes its input. By
            default the input stays in 16 bits, if a kernel takes that with the weight's format.
        skip: `fnmatch` patterns of the qualified names to leave, with all that they contain.
        fuse_loss: Make a causal language model of transformers use `linear_cross_entropy` when it
            is given `labels`. It then returns no logits.
        fuse_norms: Make each RMS norm that is spelled out in small operators call PyTorch's single
            kernel for it, except under `torch.compile`.
        fuse_rotary: Make attention modules turn their queries and keys in one launch, which gives
            the same bits as the separate operators of transformers' `apply_rotary_pos_emb`.
        use_2cta: Passed to each product, as for `gemm`. So are `batch_invariant` and `max_sms`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value. The model is unchanged after either error.
    """
    check_model(model)
    flags = {"fuse_loss": fuse_loss, "fuse_norms": fuse_norms, "fuse_rotary": fuse_rotary}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    kinds, limits = _kinds(), Limits(use_2cta, batch_invariant, max_sms)
    fusers = _fusers(model, fuse_loss, fuse_norms)
    quantizer = Quantizer.of(weights, activations, _heads(model) if fuse_loss else ())
    report = convert_modules(model, kinds, limits, skip, fusers, quantizer)
    experts.share_choice(model)
    _keep_layout_when_saved(model)
    return dataclasses.replace(report, rotary=attention.fuse_all(model) if fuse_rotary else ())


def _keep_layout_when_saved(model: nn.Module) -> None:
    """`save_pretrained` parts experts and joined layers again, but cannot part packed weights."""
    for owner in model.modules():
        if hasattr(type(owner), "save_pretrained") and any(map(held_by, owner.modules())):
            vars(owner)["_weight_conversions"] = []


def _heads(model: nn.Module) -> list[nn.Module]:
    """The layers that give the logits of the language models in `model`."""
    from bwkernels.integrations.causal_lm import is_language_model

    modules: Iterable[Any] = model.modules()
    return [each.get_output_embeddings() for each in modules if is_language_model(each)]


def _kinds() -> list[Kind]:
    """A module goes to the first of these that recognises it."""
    kinds: list[Kind] = [LayerKind(Linear), experts.SelectingKind(), RouterKind()]
    if "transformers.pytorch_utils" in sys.modules:  # Otherwise no model can hold its layers.
        from bwkernels.integrations import transformers

        kinds += transformers.KINDS
    return kinds


def _fusers(model: nn.Module, fuse_loss: bool, fuse_norms: bool) -> list[Fuser]:
    fusers, has_language_model = [Fuser(mlp.fuse, mlp.restore)], False
    fusers.append(Fuser(norm.fuse if fuse_norms else lambda _: None, fused.restore))
    if "transformers.modeling_utils" in sys.modules:
        from bwkernels.integrations import causal_lm

        fusers.append(Fuser(causal_lm.fuse if fuse_loss else lambda _: None, causal_lm.restore))
        has_language_model = fuse_loss and any(map(causal_lm.is_language_model, model.modules()))
    if fuse_loss and not has_language_model:
        raise ValueError(
            f"fuse_loss must be False for {type(model).__name__}, which holds no causal language "
            "model of transformers: call bwkernels.linear_cross_entropy in place of its loss"
        )
    return fusers
