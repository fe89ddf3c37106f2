"""The `calibrated` method: quantizing a language model by what it does on text."""

from tcgen_ops.quantize.calibration.method import Calibrated

__all__ = ["Calibrated"]
