"""The 8-bit layers of mixed-precision checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcgen_ops.nn.weight import ReadOnlyWeight, dtype_after


@dataclass(frozen=True)
class FP8Weight:
    """E4M3 values, each multiplied by the scale of its row and of its `block` consecutive inputs."""

    codes: Tensor
    """uint8 `[out_features, in_features]`: the bits of the values."""
    scales: Tensor
    """float32 `[out_features, blocks]`."""
    block: int

    @staticmethod
    def concatenate(weights: Sequence["FP8Weight"]) -> "FP8Weight":
        codes, scales = torch.cat([w.codes for w in weights]), torch.cat([w.scales for w in weights])
        return FP8Weight(codes, scales, weights[0].block)

    def take_rows(self, rows: Tensor | slice) -> "FP8Weight":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def take_columns(self, start: int, stop: int) -> "FP8Weight":
        if self.scales.shape[1] == 1:
            return FP8Weight(self.codes[:, start:stop], self.scales, stop - start)
        if start % self.block:
            raise ValueError(f"cannot split inputs at {start}, inside a block of {self.block}")
        scales = self.scales[:, start // self.block : -(-stop // self.block)]
        return FP8Weight(self.codes[:, start:stop], scales, self.block)

    def to(self, device: torch.device | str) -> "FP8Weight":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scales = self.scales
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(self.block, dim=1)[:, : self.codes.shape[1]]
        # Every E4M3 value is exact in 16 bits, so the product is rounded once.
        return self.codes.view(torch.float8_e4m3fn).to(dtype).mul_(scales)


class FP8Linear(nn.Linear):
    """Holds 8 bits a weight and decodes them for each call. The input is never rounded."""

    # Integer buffers, so that no dtype conversion of the module can touch them.
    weight_codes: Tensor
    weight_scale_bits: Tensor
    _is_hf_initialized = True

    def __init__(self, weight: FP8Weight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.codes.shape
        self.block = weight.block
        self.weight_dtype = dtype
        self.register_buffer("weight_codes", weight.codes.clone(memory_format=torch.contiguous_format))
        scales = weight.scales.clone(memory_format=torch.contiguous_format)
        self.register_buffer("weight_scale_bits", scales.view(torch.int32))
        self.register_parameter("bias", bias)

    def quantized_weight(self) -> FP8Weight:
        return FP8Weight(self.weight_codes, self.weight_scale_bits.view(torch.float32), self.block)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.quantized_weight().dequantize(dtype or self.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.dequantize(input.dtype), None if self.bias is None else self.bias.to(input.dtype))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.dequantize()
        return ReadOnlyWeight(self.dequantize, self.weight_codes.shape, self.weight_dtype, self.weight_codes.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight_dtype = dtype_after(fn, self.weight_codes, self.weight_dtype)
        return super()._apply(fn, recurse)
