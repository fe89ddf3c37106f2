"""Choosing a model's layers, quantizing their weights, and swapping the layers."""

from tcgen_ops.quantize.calibration import Calibrated
from tcgen_ops.quantize.job import Job, Method, Result
from tcgen_ops.quantize.methods import METHODS, get_method
from tcgen_ops.quantize.selection import Matrix, Selection, select
from tcgen_ops.quantize.swap import quantize_in_place
from tcgen_ops.quantize.training import fake_quantized

__all__ = [
    "METHODS",
    "Calibrated",
    "Job",
    "Matrix",
    "Method",
    "Result",
    "Selection",
    "fake_quantized",
    "get_method",
    "quantize_in_place",
    "select",
]
