"""NVFP4 and MXFP4 linear layers for PyTorch, on the best kernel each card has."""

from tcgen_ops.nn import FP4Linear

__all__ = ["FP4Linear"]
