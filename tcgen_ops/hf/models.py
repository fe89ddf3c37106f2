"""Builds transformers models without weights, and prepares them to receive packed layers."""

import json
import logging
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.dialects import CONFIG_KEYS
from tcgen_ops.checkpoint.files import CONFIG_NAME, read_json
from tcgen_ops.quantize import Matrix

logger = logging.getLogger(__name__)

_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_(\w+_)?layers?")
_MAX_LAYERS = 2048


def read_config(
    path: Path, trust_remote_code: bool = False, **overrides: Any
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The model's config, and the `overrides` that are not settings of it."""
    file = path / CONFIG_NAME if path.is_dir() else path
    content = read_json(file)
    try:
        if fault := json_fault(file):
            raise ValueError(fault)
        _check_depth(content)
        config, unused = AutoConfig.from_pretrained(
            path, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **overrides
        )
        if not isinstance(config.dtype, torch.dtype | None):
            raise ValueError(f"dtype is {config.dtype!r}")
        if not isinstance(config.get_text_config(decoder=True), PreTrainedConfig):
            raise ValueError("its text_config is not a model's config")
    except Exception as error:  # Each config class validates its fields in its own way.
        raise CheckpointError(f"{file}: {error}") from error
    return config, unused


def json_fault(file: Path) -> str | None:
    """Why transformers cannot read `file`, which it does not say. It takes no byte order mark, for instance."""
    try:
        json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        return f"transformers cannot read it as JSON in plain UTF-8 ({error})"
    return None


def ignored_settings(folder: Path) -> str | None:
    """transformers passes over generation settings that it cannot read, the end tokens among them."""
    file = folder / GENERATION_CONFIG_NAME
    return f"{file} is ignored: {fault}" if file.is_file() and (fault := json_fault(file)) else None


def _check_depth(content: dict[str, Any]) -> None:
    """transformers would build any number of layers before a tensor is looked at."""
    for key, value in content.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ValueError(f"{key} is {value}; the limit is {_MAX_LAYERS}")


def forget_quantization(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config(decoder=True)):
        for key in CONFIG_KEYS:
            vars(holder).pop(key, None)


def model_class(config: PreTrainedConfig) -> Any:
    """The class that the config names, or the auto class that leads to it."""
    architecture = (config.architectures or [""])[0]
    if not type(config).__module__.startswith("transformers."):
        for auto, reference in getattr(config, "auto_map", {}).items():
            if auto.startswith("AutoModel") and reference.endswith(f".{architecture}"):
                return getattr(transformers, auto)
    named = getattr(transformers, architecture, None)
    if isinstance(named, type) and issubclass(named, PreTrainedModel):
        return named
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def load(config: PreTrainedConfig, folder: Path, /, **options: Any) -> Any:
    """transformers' `from_pretrained`, less its habit of fetching and running kernels from the Hub unasked."""
    if concern := ignored_settings(folder):
        logger.warning("%s", concern)
    return model_class(config).from_pretrained(folder, **{"use_kernels": False} | options)


def from_config(
    config: PreTrainedConfig, device: torch.device | str, trust_remote_code: bool = False
) -> PreTrainedModel:
    """A model with newly initialised weights, or on the meta device with none."""
    cls = model_class(config)
    with torch.device(device):
        if issubclass(cls, PreTrainedModel):
            return cls._from_config(config).eval()
        return cls.from_config(config, trust_remote_code=trust_remote_code).eval()


def skeleton(config: PreTrainedConfig, folder: Path, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model of the checkpoint in `folder`, on the meta device."""
    try:
        return from_config(config, "meta", trust_remote_code)
    except Exception as error:  # Model code meets a bad setting wherever it first uses it.
        raise CheckpointError(f"{folder / CONFIG_NAME}: transformers cannot build this model: {error!r}") from error


def hollow(model: PreTrainedModel, matrices: Iterable[Matrix]) -> None:
    """Make these meta parameters plain attributes: model code still finds them, but nothing loads or fills them."""
    for module_name, name in {(matrix.module, matrix.parameter) for matrix in matrices}:
        module: Any = model.get_submodule(module_name)
        placeholder = module._parameters.pop(name).detach()
        placeholder._is_hf_initialized = True
        setattr(module, name, placeholder)
        untie(model, f"{module_name}.{name}")


def keep_biases_tied(model: PreTrainedModel, present: Container[str]) -> None:
    """Untying BERT's head from the embedding also unties the two names of its bias, of which files hold one."""
    for key, source in (model._tied_weights_keys or {}).items():
        if key.endswith(".bias") and key not in present and source in present:
            model.all_tied_weights_keys[key] = source


def untie(model: PreTrainedModel, key: str) -> None:
    """A packed output head is no longer the input embedding."""
    if model.all_tied_weights_keys.pop(key, None):
        model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False
