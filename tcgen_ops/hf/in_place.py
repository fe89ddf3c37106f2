"""`quantize_model` for a transformers model, which can be saved afterwards."""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from tcgen_ops.formats import Format
from tcgen_ops.hf.generation import release
from tcgen_ops.hf.models import untie
from tcgen_ops.hf.names import Names
from tcgen_ops.hf.plan import Plan
from tcgen_ops.hf.quantizer import FP4Config, FP4Quantizer
from tcgen_ops.quantize import Method, Selection, quantize_in_place


def quantize_pretrained(
    model: Any, format: Format, activation_bits: int, ignore: Iterable[str], method: Method, quantize_head: bool
) -> Selection:
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("the model is already quantized; start from its 16-bit original")
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise ValueError("the model is sharded; quantize it while loading, with quantization_config=FP4Config()")
    plan = plan_for(model, format, ignore, quantize_head)
    release(model)
    input_scales = quantize_in_place(model, plan.selection, format, activation_bits, method)
    if plan.tied_head:
        untie(model, plan.tied_head.key)
    FP4Quantizer(FP4Config(format.name, activation_bits)).adopt(model, plan.finish(activation_bits, input_scales))
    return plan.selection


def plan_for(model: Any, format: Format, ignore: Iterable[str], quantize_head: bool) -> Plan:
    """Under the names that the model's own `save_pretrained` would write."""
    dense = revert_weight_conversion(model, {key: tensor.to("meta") for key, tensor in model.state_dict().items()})
    conversions = getattr(model, "_weight_conversions", None)
    names = Names(
        model,
        get_model_conversion_mapping(model) if conversions is None else conversions,
        {key: tuple(tensor.shape) for key, tensor in dense.items()},
    )
    return Plan(names, format, ignore, quantize_head)
