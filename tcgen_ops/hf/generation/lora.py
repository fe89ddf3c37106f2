"""PEFT's LoRA layers, taken apart so that their base layers can be joined and their adapters run in one go."""

from typing import Any

from torch import nn

from tcgen_ops.nn.fused import Projection, has_hooks
from tcgen_ops.ops.fused import Adapter


def is_plain_lora(module: Any) -> bool:
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not getattr(module, "lora_variant", None)


def _is_matrix(module: Any) -> bool:
    return type(module) is nn.Linear and module.bias is None and not has_hooks(module)


def _take_apart(layer: Any, first: int) -> tuple[nn.Module, list[Adapter]]:
    """A layer that does more than add products of two matrices stays whole."""
    if not is_plain_lora(layer) or layer.merged:
        return layer, []
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    parts = [(layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names]
    if not all(_is_matrix(a) and _is_matrix(b) and isinstance(scale, int | float) for a, b, scale in parts):
        return layer, []
    return layer.base_layer, [Adapter(a.weight, b.weight, first, float(scale)) for a, b, scale in parts]


def projection(*layers: Any, activation: str = "") -> Projection:
    """Of layers with or without adapters. It holds for as long as `fingerprint.of_structure` does."""
    bases, adapters, first = [], [], 0
    for layer in layers:
        base, own = _take_apart(layer, first)
        bases.append(base)
        adapters += own
        first += layer.out_features
    return Projection(*bases, activation=activation, adapters=adapters)
