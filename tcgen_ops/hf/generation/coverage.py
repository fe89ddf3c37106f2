"""Whether the fused path gives what the stock loop would. Each check returns the reason why not, or None."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tcgen_ops.hf.generation.decoder import FAMILIES
from tcgen_ops.nn import FP4Experts, FP4GroupedLinear, FP4Linear, FP8Linear
from tcgen_ops.nn.transforms import Transform

# Elsewhere the operators run in plain PyTorch, which gains nothing.
DEVICE_TYPES = {"cuda"}
CACHE_NAMES = ("cache", "past_key_values")

_LINEAR = (nn.Linear, FP4Linear, FP8Linear)
_KNOWN = (*_LINEAR, nn.Embedding, nn.ModuleList, FP4Experts, FP4GroupedLinear, Transform)
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
_METHODS = ("forward", "prepare_inputs_for_generation", "_prefill", "_update_model_kwargs_for_generation")
_SETTINGS = ("training", "activation_bits", "variance_epsilon", "scaling", "sliding_window", "top_k", "norm_topk_prob")
_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", *CACHE_NAMES}


def fingerprint(model: Any) -> list[object]:
    """Changes with anything that `model_obstacle`, a decoder or its graph depends on. Taken at every call."""
    config = model.config
    marks: list[object] = [name in vars(model) for name in _METHODS]
    marks += [getattr(config, name, None) for name in ("sliding_window", "num_hidden_layers", "_attn_implementation")]
    modules = [model]
    for module in modules:
        state = vars(module)
        marks += id(module), "forward" in state, *state["_forward_hooks"], *state["_forward_pre_hooks"]
        marks += map(state.get, _SETTINGS)
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is not None:
                marks += (tensor.data_ptr(), tensor.dtype) if type(tensor) in (Tensor, nn.Parameter) else (id(tensor),)
        modules += filter(lambda child: child is not None, state["_modules"].values())
    return marks


def _foreign_hooks(module: nn.Module) -> Iterator[Any]:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        # A linear layer with a transform is called as a module. transformers' own hooks only record, when asked to.
        transforms = isinstance(getattr(hook, "__self__", None), Transform) and type(module) in _LINEAR
        if not (transforms or getattr(hook, "__module__", None) == "transformers.utils.output_capturing"):
            yield hook


def class_obstacle(cls: type) -> str | None:
    if cls.__name__ not in FAMILIES or not cls.__module__.startswith("transformers.models."):
        return f"there are no fused blocks for {cls.__name__}"
    return None


def model_obstacle(model: Any) -> str | None:
    """For a model whose class has none."""
    family = type(model).__module__
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in _KNOWN and kind.__module__ not in (family, *_ACTIVATION_MODULES):
            return f"{name} is a {kind.__module__}.{kind.__name__}"
        if hasattr(module, "experts") and type(module.experts) is not FP4Experts:
            return f"{name}.experts are not FP4 experts"
        if any(_foreign_hooks(module)) or "forward" in vars(module):
            return f"{name or 'the model'} has a hook or a replaced forward"
        if module.training and (getattr(module, "attention_dropout", 0) or getattr(module, "jitter_noise", 0)):
            return f"{name} is in training mode and adds noise"
    if replaced := next((name for name in _METHODS if name in vars(model)), None):
        return f"the model's {replaced} is replaced"
    if model.config._attn_implementation not in _ATTENTION or not getattr(model.config, "is_causal", True):
        return "the model has an attention of its own"
    parameters = list(model.parameters())
    if any(type(parameter) is not nn.Parameter for parameter in parameters):
        return "some parameters are not plain tensors"
    if len({tensor.device for tensor in (*parameters, *model.buffers())}) > 1:
        return "the model is spread over several devices"
    if len({parameter.dtype for parameter in parameters}) > 1:
        return "the model's parameters have several dtypes"
    if model.device.type not in DEVICE_TYPES:
        return f"the model is on {model.device}"
    return None


def _constant_rotation_length(rotary: Any) -> float:
    """Past this many tokens, some rotary embeddings change their frequencies."""
    if "dynamic" in rotary.rope_type:
        return rotary.original_max_seq_len - 1
    if rotary.rope_type == "longrope":
        return rotary.config.rope_parameters["original_max_position_embeddings"]
    return torch.inf


def call_obstacle(
    model: Any, ids: Tensor, max_length: int | None, config: Any, arguments: dict[str, Any]
) -> str | None:
    """For a model that has no obstacle. `arguments` are those that the stock loop would pass to it."""
    for option in (
        "disable_compile",
        "output_attentions",
        "output_hidden_states",
        "prefill_chunk_size",
        "is_assistant",
    ):
        if getattr(config, option, None):
            return f"{option} is set"
    if unknown := [name for name, value in arguments.items() if name not in _ARGUMENTS and value is not None]:
        return f"{unknown[0]} is given"
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    if not arguments.get("use_cache") or config.cache_implementation not in (None, "dynamic"):
        return "another kind of cache, or none, is asked for"
    if type(cache) is not DynamicCache or getattr(cache, "_is_user_defined", False):
        return "a cache is given"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook on all modules"
    if torch.is_autocast_enabled(ids.device.type):
        return "autocast is on"
    if ids.device != model.device or not ids.numel():
        return "the prompt is empty, or not on the model's device"
    if max_length is None or max_length > _constant_rotation_length(model.model.rotary_emb):
        return "the text has no limit, or may grow to where the rotary embedding changes"
    return None


def left_padding(ids: Tensor, arguments: dict[str, Any]) -> Tensor | None:
    """How many tokens of padding each row starts with, if that is all that the mask and the positions say."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    mask = torch.ones_like(ids) if mask is None else mask.to(ids.device)
    if mask.shape != ids.shape or positions is None or positions.shape not in (ids.shape, ids[:1].shape):
        return None
    padding = (mask == 0).sum(1)
    expected = torch.arange(ids.shape[1], device=ids.device) - padding[:, None]
    plain = torch.where(expected >= 0, (mask == 1) & (positions.to(ids.device) == expected), mask == 0)
    return padding if plain.all() & (padding < ids.shape[1]).all() else None
