"""What a graph has built in. Each list changes with it, and is taken at every call."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

LOOP_METHODS = ("forward", "prepare_inputs_for_generation", "_prefill", "_update_model_kwargs_for_generation")
_SETTINGS = (
    "training", "activation_bits", "variance_epsilon", "eps", "scaling", "sliding_window", "attn_logit_softcapping",
    "top_k", "norm_topk_prob", "p",
)  # fmt: skip
_CONFIG_SETTINGS = (
    "sliding_window", "num_hidden_layers", "_attn_implementation", "final_logit_softcapping",
    "use_bidirectional_attention",
)  # fmt: skip
_BOOKKEEPING = {*vars(nn.Module()), "generation_config"}


def _marks(value: Any) -> Iterator[object]:
    if value is None or isinstance(value, int | float | str):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _marks(item)
    else:
        yield (value.data_ptr(), value.dtype) if type(value) in (Tensor, nn.Parameter) else id(value)


def _attributes(thing: Any) -> Iterator[object]:
    for name, value in vars(thing).items():
        if name not in _BOOKKEEPING:
            yield from _marks(value)


def of_structure(model: Any) -> list[object]:
    """The modules, hooks and tensors, and the settings that fused blocks read."""
    config = model.config.get_text_config()
    marks: list[object] = [name in vars(model) for name in LOOP_METHODS]
    marks += [getattr(config, name, None) for name in _CONFIG_SETTINGS]
    modules = [model]
    for module in modules:
        state = vars(module)
        marks += id(module), "forward" in state, *state["_forward_hooks"], *state["_forward_pre_hooks"]
        marks += _attributes(module) if "lora_A" in state["_modules"] else map(state.get, _SETTINGS)
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is not None:
                marks += (tensor.data_ptr(), tensor.dtype) if type(tensor) in (Tensor, nn.Parameter) else (id(tensor),)
        modules += filter(lambda child: child is not None, state["_modules"].values())
    return marks


def of_settings(model: Any) -> list[object]:
    """Every attribute of the modules and their configs, any of which a model's own forward pass may read."""
    modules = list(model.modules())
    held = (vars(module).get("config") for module in modules)
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}
    return [mark for thing in (*modules, *configs.values()) for mark in _attributes(thing)]
