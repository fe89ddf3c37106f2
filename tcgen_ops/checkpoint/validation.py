"""Checks on the values in a checkpoint."""

import torch
from torch import Tensor

from tcgen_ops.checkpoint.files import CheckpointError, TensorFiles
from tcgen_ops.checkpoint.storage import Stored, Weight
from tcgen_ops.formats import E2M1_MAX, E4M3_MAX, QuantizedWeight, decode_scales
from tcgen_ops.nn.fp8 import FP8Weight

# No trained weight comes near this, but an NVFP4 tensor scale stored upside down gives 2688^2 / amax.
_ABSURD = 2.0**20
_CODES, _SCALES, _TENSOR_SCALE = range(3)


def check_finite(tensor: Tensor, where: str) -> None:
    if tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1:
        extremes = torch.stack(tensor.detach().aminmax())
        if not extremes.isfinite().all():
            raise CheckpointError(f"{where} holds {'NaN' if extremes.isnan().any() else 'inf'}")


def is_plainly_sound(weight: Weight) -> bool:
    """Whether no part of `weight` can have a fault. It reads only scales, and waits for the device once."""
    if isinstance(weight, FP8Weight):
        return False
    extremes = [weight.scales.amax(1).aminmax(), () if weight.tensor_scale is None else weight.tensor_scale.aminmax()]
    least_row, top_byte, *scale_range = torch.stack([value.float() for pair in extremes for value in pair]).tolist()
    low, high = scale_range or (1.0, 1.0)
    if least_row == 0 or top_byte > weight.format.max_scale_byte or not 0 < low <= high < float("inf"):
        return False
    top_scale = float(decode_scales(torch.tensor(int(top_byte), device="cpu"), weight.format))
    return E2M1_MAX * top_scale * (1 / low if weight.divides else high) < _ABSURD


def check_stored(stored: Stored, weight: Weight, files: TensorFiles) -> None:
    """Raise, naming the tensor, if `weight` as read from `stored` has a fault."""
    if is_plainly_sound(weight):
        return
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
    if weight.tensor_scale is not None and not 0 < (scale := float(weight.tensor_scale)) < float("inf"):
        return _TENSOR_SCALE, f"is {scale:g}, not a positive, finite number"
    # Writers put any scale on a block of zeros.
    used = (weight.codes & 0x77).unflatten(1, (weight.scales.shape[1], -1)).any(-1).bool()
    if top_byte == 0 and used.any():
        return _SCALES, "is all zeros, but the codes are not"
    if (largest := E2M1_MAX * float(weight.steps().where(used, 0).max())) >= _ABSURD:
        return _TENSOR_SCALE, f"is absurd: it gives weights as large as {largest:.3g}"
    return None
