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


def check_stored(stored: Stored, weight: Weight, files: TensorFiles) -> None:
    """Raise, naming the tensor, if `weight` as read from `stored` has a fault."""
    if fault := find_fault(weight):
        key = stored.keys[fault[0]]
        raise CheckpointError(f"{files.where(key if key in stored.entries else stored.keys[_SCALES])} {fault[1]}")


def find_fault(weight: Weight) -> tuple[int, str] | None:
    """Which of the weight's tensors is wrong, as an index into `Stored.keys`, and how."""
    return _fp8_fault(weight) if isinstance(weight, FP8Weight) else _fp4_fault(weight)


def _fp8_fault(weight: FP8Weight) -> tuple[int, str] | None:
    low, high = torch.stack(weight.scales.aminmax()).tolist()
    if int((weight.codes & 0x7F).max()) == 0x7F:
        return _CODES, "holds NaN"
    if not 0 <= low <= high < _ABSURD / E4M3_MAX:
        return _SCALES, f"holds a NaN, negative or absurd scale (they range from {low:g} to {high:g})"
    if high == 0 and (weight.codes & 0x7F).any():
        return _SCALES, "is zero, but the weights are not"
    return None


def _fp4_fault(weight: QuantizedWeight) -> tuple[int, str] | None:
    format, tensor_scale = weight.format, weight.tensor_scale
    # One transfer from the device settles the usual case.
    extremes = [weight.scales.amax(1).aminmax(), () if tensor_scale is None else tensor_scale.aminmax()]
    least_row, top_byte, *scale_range = torch.stack([value.float() for pair in extremes for value in pair]).tolist()
    low, high = scale_range or (1.0, 1.0)
    if top_byte > format.max_scale_byte:
        return _SCALES, f"holds a NaN or negative scale (byte {int(top_byte):#04x})"
    if not 0 < low <= high < float("inf"):
        return _TENSOR_SCALE, f"is {high if low > 0 else low:g}, not a positive, finite number"
    top_scale = float(decode_scales(torch.tensor(int(top_byte), device="cpu"), format))
    if least_row > 0 and E2M1_MAX * top_scale * (1 / low if weight.divides else high) < _ABSURD:
        return None
    # Writers put any scale on a block of zeros.
    used = (weight.codes & 0x77).unflatten(1, (weight.scales.shape[1], -1)).any(-1).bool()
    if used.any() and not weight.scales.any():
        return _SCALES, "is all zeros, but the codes are not"
    if (largest := E2M1_MAX * float(weight.steps().where(used, 0).max())) >= _ABSURD:
        return _TENSOR_SCALE, f"is absurd: it gives weights as large as {largest:.3g}"
    return None
