"""Layers whose weights stay packed."""

from tcgen_ops.nn.linear import FP4Linear

__all__ = ["FP4Linear"]
