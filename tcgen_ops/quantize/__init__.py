"""Choosing a model's layers, quantizing their weights, and swapping the layers."""

from tcgen_ops.quantize.methods import METHODS, Job, Method, Result, get_method
from tcgen_ops.quantize.selection import Matrix, Selection, select
from tcgen_ops.quantize.swap import quantize_in_place

__all__ = ["METHODS", "Job", "Matrix", "Method", "Result", "Selection", "get_method", "quantize_in_place", "select"]
