"""The 8-bit layers of mixed-precision checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops.nn.weight import ReadOnlyWeight, dtype_after
from tcgen_ops.ops import fp8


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


class FP8Linear(nn.Linear):
    """Holds 8 bits a weight. The input is never rounded."""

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
        return FP8Weight(*self._operands())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return fp8.dequantize(*self._operands(), dtype or self.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return fp8.linear(input, *self._operands(), None if self.bias is None else self.bias.to(input.dtype))

    def _operands(self) -> tuple[Tensor, Tensor, int]:
        return self.weight_codes, self.weight_scale_bits.view(torch.float32), self.block

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.dequantize()
        return ReadOnlyWeight(self.dequantize, self.weight_codes.shape, self.weight_dtype, self.weight_codes.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight_dtype = dtype_after(fn, self.weight_codes, self.weight_dtype)
        return super()._apply(fn, recurse)
