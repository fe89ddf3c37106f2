"""Checks on the values in a checkpoint."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tcgen_ops.checkpoint.files import CheckpointError, TensorFiles
from tcgen_ops.checkpoint.storage import Stored, Weight
from tcgen_ops.formats import E2M1_MAX, E4M3_MAX, Format, QuantizedWeight, decode_scales
from tcgen_ops.nn.fp8 import FP8Weight

# No trained weight comes near this, but an NVFP4 tensor scale stored upside down gives 2688^2 / amax.
_ABSURD = 2.0**20
_CODES, _SCALES, _TENSOR_SCALE = range(3)


def check_finite(tensor: Tensor, where: str) -> None:
    check_all_finite({tensor: where})


def check_all_finite(places: Mapping[Tensor, str]) -> None:
    """`places` has each tensor's name in errors. All work is queued before any device is waited for."""
    floats = (tensor for tensor in places if tensor.is_floating_point() and tensor.numel() and tensor.itemsize > 1)
    for where, extremes in [(places[tensor], torch.stack(tensor.detach().aminmax())) for tensor in floats]:
        if not all(map(math.isfinite, extremes.tolist())):
            raise CheckpointError(f"{where} holds {'NaN' if extremes.isnan().any() else 'inf'}")


def is_plainly_sound(stored: Stored, files: TensorFiles) -> bool:
    """Whether no part of `stored` can have a fault. It reads only scales, from the file, so no device is waited for."""
    if stored.format is None:
        return False
    _, scales_key, tensor_scale_key = stored.keys
    # On small arrays numpy is many times quicker than torch.
    scales = files.read(scales_key).view(torch.uint8).numpy(force=True)
    top_bytes = scales.reshape(math.prod(stored.shape[:-2]), -1).max(1)
    has_tensor_scale = tensor_scale_key in stored.entries
    tensor_scales = files.read(tensor_scale_key).float().numpy(force=True) if has_tensor_scale else np.ones(1)
    top_byte, low, high = int(top_bytes.max()), float(tensor_scales.min()), float(tensor_scales.max())
    if not top_bytes.all() or top_byte > stored.format.max_scale_byte or not 0 < low <= high < math.inf:
        return False
    return E2M1_MAX * _scale_value(top_byte, stored.format) * (1 / low if stored.naming.divides else high) < _ABSURD


@cache
def _scale_value(byte: int, format: Format) -> float:
    return float(decode_scales(torch.tensor(byte, device="cpu"), format))


def check_stored(stored: Stored, weight: Weight, files: TensorFiles) -> None:
    """Raise, naming the tensor, if `weight` as read from `stored` has a fault."""
    if fault := _fp8_fault(weight) if isinstance(weight, FP8Weight) else _fp4_fault(weight):
        key = stored.keys[fault[0]]
        raise CheckpointError(f"{files.where(key if key in stored.entries else stored.keys[_SCALES])} {fault[1]}")


def _fp8_fault(weight: FP8Weight) -> tuple[int, str] | None:
    low, high = torch.stack(weight.scales.aminmax()).tolist()
    if (largest_code := int((weight.codes & 0x7F).max())) == 0x7F:
        return _CODES, "holds NaN"
    if not 0 <= low <= high < _ABSURD / E4M3_MAX:
        return _SCALES, f"holds a NaN, negative or absurd scale (they range from {low:g} to {high:g})"
    if high == 0 and largest_code:
        return _SCALES, "is zero, but the weights are not"
    return None


def _fp4_fault(weight: QuantizedWeight) -> tuple[int, str] | None:
    if (top_byte := int(weight.scales.max())) > weight.format.max_scale_byte:
        return _SCALES, f"holds a NaN or negative scale (byte {top_byte:#04x})"
    if weight.tensor_scale is not None and not 0 < (scale := float(weight.tensor_scale)) < math.inf:
        return _TENSOR_SCALE, f"is {scale:g}, not a positive, finite number"
    # Writers put any scale on a block of zeros.
    used = (weight.codes & 0x77).unflatten(1, (weight.scales.shape[1], -1)).any(-1).bool()
    if top_byte == 0 and used.any():
        return _SCALES, "is all zeros, but the codes are not"
    if (largest := E2M1_MAX * float(weight.steps().where(used, 0).max())) >= _ABSURD:
        return _TENSOR_SCALE, f"is absurd: it gives weights as large as {largest:.3g}"
    return None
