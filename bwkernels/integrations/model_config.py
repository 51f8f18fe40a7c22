"""Build a transformers model on the meta device from its config.json, with no weights."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn


def read_model(path: Path, dtype: torch.dtype | None = None) -> nn.Module:
    """The model that a config.json, or the folder that holds one, describes.

    Without `dtype` it has that of the config if that has 16 bits, and else bfloat16. Nothing is
    downloaded, and no code that the config points to is run.
    """
    file = path / "config.json" if path.is_dir() else path
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise ValueError(f"{file} has no model_type, so it is no config.json of transformers")
    if fields.get("quantization_config"):
        raise ValueError(
            f"{file} has a quantization_config, and only the weights tell which layers it covers: "
            "load them with bwkernels.from_pretrained, and call bwkernels.warm_up with an arch"
        )
    try:
        import transformers
    except ImportError:
        raise RuntimeError("reading a model's config needs transformers: install it") from None
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} does not know the model_type "
            f"{fields['model_type']!r} of {file}: upgrade it, or build the model yourself and "
            "call bwkernels.warm_up"
        )
    try:
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(dict(fields))
        with torch.device("meta"):
            model = _build(transformers, config)
    except Exception as error:  # A bad field can fail in any way, in any of several libraries.
        raise ValueError(f"transformers cannot build the model of {file}: {error}") from error
    is_half = (fields.get("dtype") or fields.get("torch_dtype")) == "float16"
    return model.to(dtype or (torch.float16 if is_half else torch.bfloat16))


def _build(transformers: Any, config: Any) -> nn.Module:
    """The class that the config names, since its head has products too; or else the likeliest."""
    for name in config.architectures or ():
        if (kind := getattr(transformers, name, None)) is not None:
            return kind(config)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    return transformers.AutoModel.from_config(config, trust_remote_code=False)
