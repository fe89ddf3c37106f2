"""`quantize_model`, for any PyTorch model. Only a transformers model makes it import transformers."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from tcgen_ops.formats import Format, get_format
from tcgen_ops.nn.packed import check_activation_bits
from tcgen_ops.quantize import Method, quantize_in_place, select
from tcgen_ops.quantize.calibration.text import Text
from tcgen_ops.quantize.methods import choose_method
from tcgen_ops.quantize.selection import log_skipped

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str | Format = "nvfp4",
    activation_bits: int = 4,
    ignore: Iterable[str] | None = None,
    *,
    method: str | Method | None = None,
    calibration: Text | None = None,
    quantize_head: bool = False,
) -> Model:
    """Replace `model`'s linear layers and experts by packed ones, in place. After an error it is as it was.

    `ignore` holds module names, their trailing or inner parts, globs, or `re:` and a regular expression. The output
    head stays dense unless `quantize_head`. `model.fp4_skipped` then gives each layer left alone, with the reason.

    `method` is "search" by default, and "calibrated" with `calibration`: a file, or a list of texts or chats.
    """
    format, method = get_format(format), choose_method(method, calibration)
    check_activation_bits(activation_bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model takes a torch.nn.Module, got {type(model).__name__}")
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would hide a transformers model.
    if isinstance(inner, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        from tcgen_ops.hf.in_place import quantize_pretrained

        selection = quantize_pretrained(inner, format, activation_bits, ignore or (), method, quantize_head)
    else:
        selection = select(inner, ignore or (), quantize_head)
        quantize_in_place(inner, selection, format, activation_bits, method)
    log_skipped(selection.skipped)
    inner.fp4_skipped = selection.skipped  # type: ignore[assignment]
    return model
