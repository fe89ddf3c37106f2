"""Quantizing and dequantizing, with the bits of the reference in `formats`."""

import torch
from torch import Tensor

from tcgen_ops import formats
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.ops import layout
from tcgen_ops.ops.library import allocates, has_kernels, native

NATIVE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@allocates
def quantize(weight: Tensor, format: str | Format, global_scale: Tensor | None = None) -> QuantizedWeight:
    """`formats.quantize`, in one pass and with no temporary copy."""
    if not has_kernels(weight) or weight.dtype not in NATIVE_DTYPES:
        return formats.quantize(weight, format, global_scale)
    format = formats.get_format(format)
    global_scale = formats.checked_global_scale(weight, format, global_scale)
    per_row = None if global_scale is None else global_scale.reshape(-1).expand(len(weight))
    codes, scales = native.quantize(weight.detach(), per_row)
    return QuantizedWeight(format, codes, scales, weight.shape[1], global_scale)


@allocates
def dequantize(tiles: Tensor, rows: Tensor, out_features: int, in_features: int, dtype: torch.dtype) -> Tensor:
    """The dense `[out_features, in_features]` matrix that `tiles` hold."""
    if dtype not in NATIVE_DTYPES:
        return dequantize(tiles, rows, out_features, in_features, torch.float32).to(dtype)
    if has_kernels(tiles):
        return native.dequantize(tiles, rows, out_features, in_features, dtype)
    return dequantize_in_torch(tiles, rows, out_features, in_features, dtype)


def dequantize_in_torch(tiles: Tensor, rows: Tensor, out_features: int, in_features: int, dtype: torch.dtype) -> Tensor:
    return layout.unpack(tiles, rows, out_features, in_features, bool(layout.divides(rows).any())).dequantize(dtype)


@torch.library.register_fake("tcgen_ops::quantize")
def _(weight: Tensor, global_scale: Tensor | None, column_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    block = (formats.MXFP4 if global_scale is None else formats.NVFP4).block
    rows, blocks = weight.shape[0], (weight.shape[1] + block - 1) // block
    codes = weight.new_empty(rows, blocks * block // 2, dtype=torch.uint8)
    return codes, codes.new_empty(rows, blocks)


@torch.library.register_fake("tcgen_ops::dequantize")
def _(tiles: Tensor, rows: Tensor, out_features: int, in_features: int, dtype: torch.dtype) -> Tensor:
    return tiles.new_empty(out_features, in_features, dtype=dtype)
