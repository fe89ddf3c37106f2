"""NVFP4 and MXFP4 linear layers for PyTorch, on the best kernel each card has."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tcgen_ops.api import quantize_model
from tcgen_ops.nn import FakeFP4Linear, FP4Linear
from tcgen_ops.quantize import Calibrated, fake_quantized

if TYPE_CHECKING:
    from tcgen_ops.hf import FP4Config, from_pretrained, last_generation, optimize, quantize_checkpoint

__all__ = [
    "Calibrated",
    "FP4Config",
    "FP4Linear",
    "FakeFP4Linear",
    "fake_quantized",
    "from_pretrained",
    "last_generation",
    "optimize",
    "quantize_checkpoint",
    "quantize_model",
]


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, so what needs it is imported on first use.
    if name in __all__:
        return getattr(import_module("tcgen_ops.hf"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
