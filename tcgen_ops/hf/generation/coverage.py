"""Whether a fast path gives what the stock loop would. Each check returns the reason why not, or None.

`class_obstacle`, `model_obstacle` and `call_obstacle` hold for both paths, and the others for one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin

from tcgen_ops.hf.generation.decoder import FAMILIES, body_of
from tcgen_ops.hf.generation.fingerprint import LOOP_METHODS
from tcgen_ops.hf.generation.lora import is_plain_lora
from tcgen_ops.nn import FP4Experts, FP4GroupedLinear, FP4Linear, FP8Linear
from tcgen_ops.nn.transforms import Transform
from tcgen_ops.ops.matmul import has_kernel_for

# Elsewhere the operators run in plain PyTorch, which gains nothing.
DEVICE_TYPES = {"cuda"}
CACHE_NAMES = ("cache", "past_key_values")

_LINEAR = (nn.Linear, FP4Linear, FP8Linear)
_FUSED = (*_LINEAR, nn.Embedding, nn.Dropout, nn.ModuleList, FP4Experts, FP4GroupedLinear, Transform)
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
# Other modules may count their calls or keep state in Python, which a graph would leave out.
_TRUSTED_MODULES = ("transformers.", "torch.nn.modules.", "tcgen_ops.", "peft.tuners.lora.", "peft.utils.other")
_MASKED_ATTENTION = ("eager", "sdpa")
_ATTENTION = (*_MASKED_ATTENTION, "flash_attention_2", "flash_attention_3", "flex_attention")
_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", *CACHE_NAMES}
_OPTIONS = ("disable_compile", "output_attentions", "output_hidden_states", "prefill_chunk_size", "is_assistant")


def cache_name(arguments: dict[str, Any]) -> str:
    return next((name for name in CACHE_NAMES if name in arguments), CACHE_NAMES[0])


def class_obstacle(cls: type) -> str | None:
    if not cls.__module__.startswith("transformers.models."):
        return f"{cls.__name__} is not one of transformers' own models"
    for name in ("_sample", "_prefill", "_update_model_kwargs_for_generation"):
        if getattr(cls, name) is not getattr(GenerationMixin, name):
            return f"{cls.__name__} has a decoding loop of its own"
    return None


def _foreign_hooks(module: nn.Module) -> Iterator[Any]:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        # A linear layer with a transform is called as a module. transformers' own hooks only record, when asked to.
        transforms = isinstance(getattr(hook, "__self__", None), Transform) and type(module) in _LINEAR
        if not (transforms or getattr(hook, "__module__", None) == "transformers.utils.output_capturing"):
            yield hook


def _adds_noise(module: nn.Module) -> bool:
    rates = (rate for name, rate in vars(module).items() if name == "p" or "drop" in name or "jitter" in name)
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


def model_obstacle(model: Any) -> str | None:
    for name, module in model.named_modules():
        kind = type(module)
        if not kind.__module__.startswith(_TRUSTED_MODULES):
            return f"{name} is a {kind.__module__}.{kind.__name__}"
        if any(_foreign_hooks(module)) or "forward" in vars(module):
            return f"{name or 'the model'} has a hook or a replaced forward"
        if _adds_noise(module):
            return f"{name or 'the model'} is in training mode and adds noise"
    if replaced := next((name for name in LOOP_METHODS if name in vars(model)), None):
        return f"the model's {replaced} is replaced"
    config = model.config
    if config.is_encoder_decoder or not getattr(config, "is_causal", True):
        return "the model is not a causal decoder alone"
    parameters = list(model.parameters())
    if any(type(parameter) is not nn.Parameter for parameter in parameters):
        return "some parameters are not plain tensors"
    devices = {tensor.device for tensor in (*parameters, *model.buffers())}
    if len(devices) > 1 or (getattr(model, "_tp_size", None) or 1) > 1:
        return "the model is spread over several devices"
    if model.device.type not in DEVICE_TYPES:
        return f"the model is on {model.device}"
    return None


def call_obstacle(
    model: Any, ids: Tensor, max_length: int | None, config: Any, arguments: dict[str, Any]
) -> str | None:
    """`arguments` are those that the stock loop would pass to the model."""
    if option := next((option for option in _OPTIONS if getattr(config, option, None)), None):
        return f"{option} is set"
    # A model that can also see gets an empty dict of images with a text.
    given = (name for name, value in arguments.items() if value is not None and not (type(value) is dict and not value))
    if unknown := [name for name in given if name not in _ARGUMENTS]:
        return f"{unknown[0]} is given"
    cache = arguments.get(cache_name(arguments))
    if getattr(cache, "_is_user_defined", False):
        return "a cache is given"
    plain = type(cache) is DynamicCache and config.cache_implementation in (None, "dynamic")
    if not (plain and arguments.get("use_cache")):
        return "another kind of cache, or none, is asked for"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook on all modules"
    if torch.is_autocast_enabled(ids.device.type):
        return "autocast is on"
    if ids.device != model.device or not ids.numel():
        return "the prompt is empty, or not on the model's device"
    if max_length is None:
        return "the text has no limit"
    return None


def _outside_adapters(module: nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    if is_plain_lora(module) and name.endswith(("_proj", "lm_head")):
        module = module.get_submodule("base_layer")
    yield name, module
    for child_name, child in module.named_children():
        yield from _outside_adapters(child, f"{name}.{child_name}")


def fused_model_obstacle(model: Any) -> str | None:
    if type(model).__name__ not in FAMILIES:
        return f"there are no fused blocks for {type(model).__name__}"
    family, body, dtypes = type(model).__module__, body_of(model), set()
    place = "model" if body is model.model else "model.language_model"
    for name, module in (*_outside_adapters(body, place), *_outside_adapters(model.lm_head, "lm_head")):
        kind = type(module)
        if kind not in _FUSED and kind.__module__ not in (family, *_ACTIVATION_MODULES):
            return f"{name} is a {kind.__module__}.{kind.__name__}"
        if hasattr(module, "experts") and type(module.experts) is not FP4Experts:
            return f"{name}.experts are not FP4 experts"
        if kind is FP4Experts and not has_kernel_for(body.norm.weight):
            return f"{name} have no kernel for {model.dtype}"
        dtypes |= {parameter.dtype for parameter in module.parameters(recurse=False)}
    if len(dtypes) > 1:
        return "the model's parameters have several dtypes"
    if body.config._attn_implementation not in _ATTENTION or getattr(body.config, "use_bidirectional_attention", None):
        return "the model has an attention of its own"
    if (getattr(model.config, "image_token_id", None) or 0) >= body.config.vocab_size:
        return "the model embeds its image token as another"
    return None


def _restart_obstacle(config: Any, ids: Tensor, max_length: int) -> str | None:
    """Phi-3 runs the whole text again at that length."""
    restarts = ids.shape[1] <= (getattr(config, "original_max_position_embeddings", None) or 0) < max_length - 1
    return "the text may grow to where the model starts its cache again" if restarts else None


def fused_call_obstacle(model: Any, ids: Tensor, padding: Tensor, max_length: int) -> str | None:
    """Some rotary embeddings change their frequencies with the length."""
    rotary = body_of(model).rotary_emb
    parameters = rotary.config.rope_parameters
    for own in map(parameters.get, rotary.rope_type) if isinstance(rotary.rope_type, dict) else [parameters]:
        changes = "dynamic" in own["rope_type"] and max_length >= rotary.original_max_seq_len
        if own["rope_type"] == "longrope" and max_length > (original := own["original_max_position_embeddings"]):
            changes = ids.shape[1] - int(padding.min()) <= original
        if changes:
            return "the text may grow to where the rotary embedding changes"
    return _restart_obstacle(model.config, ids, max_length) if type(model).__name__ == "Phi3ForCausalLM" else None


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


def graph_obstacle(model: Any, ids: Tensor, max_length: int, arguments: dict[str, Any]) -> str | None:
    """Besides what trying a step finds."""
    config = model.config.get_text_config()
    if not model._can_compile_fullgraph:
        return f"{type(model).__name__} does not declare that it takes a static cache"
    if any(module._compiled_call_impl for module in model.modules()):
        return "a module is compiled"
    if config._attn_implementation not in _MASKED_ATTENTION:
        return f"a graph takes eager or sdpa attention, not {config._attn_implementation}"
    if (mask := arguments.get("attention_mask")) is not None and mask.shape != ids.shape:
        return "the mask is not one number a token"
    if reason := _restart_obstacle(config, ids, max_length):
        return reason
    # The loop runs a step ahead of the end, and a position past a learned table would crash the card.
    table = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    if table and max_length - 1 > table:
        return "the text may grow past the model's last position"
    return None
