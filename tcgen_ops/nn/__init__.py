"""Layers whose weights stay packed."""

from tcgen_ops.nn.experts import FP4Experts, FP4GroupedLinear
from tcgen_ops.nn.fake import FakeFP4Linear
from tcgen_ops.nn.fp8 import FP8Linear
from tcgen_ops.nn.linear import FP4Linear

__all__ = ["FP4Experts", "FP4GroupedLinear", "FP4Linear", "FP8Linear", "FakeFP4Linear"]
