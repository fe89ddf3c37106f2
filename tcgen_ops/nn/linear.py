"""`FP4Linear`: a drop-in `nn.Linear` whose weights stay packed."""

from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops import ops
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.nn.weight import ReadOnlyWeight


class FP4Linear(PackedModule, nn.Linear):
    """`y = x @ W.T + bias` with `W` in NVFP4 or MXFP4.

    `activation_bits` is a floor: the fewest bits to which the layer may round its input, where the card gains from it.
    A new layer holds zeros; fill it with `load_state_dict` or `set_weight`, or use `from_linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        format: str | Format = "nvfp4",
        activation_bits: int = 4,
    ) -> None:
        nn.Module.__init__(self)
        self._allocate((), in_features, out_features, bias, device, dtype, format, activation_bits)

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        activation_bits: int = 4,
    ) -> "FP4Linear":
        """A layer on `weight`'s device. `dtype` is the one its `weight` attribute reports."""
        layer = cls(weight.in_features, weight.out_features, False, "meta", dtype, weight.format, activation_bits)
        layer.set_weight(weight)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str | Format = "nvfp4", activation_bits: int = 4) -> "FP4Linear":
        """Quantize `linear`, which is left as it is, with the best scale for each block."""
        if isinstance(linear, FP4Linear):
            raise ValueError(f"the layer is already quantized, to {linear.format.name}")
        if not isinstance(linear, nn.Linear):  # A Conv1D would come out transposed, and an adapter would be lost.
            raise TypeError(f"from_linear takes an nn.Linear, got {type(linear)}; for a model, use quantize_model")
        weight = ops.search(linear.weight, format)
        return cls.from_quantized(weight, linear.bias, linear.weight.dtype, activation_bits).train(linear.training)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as a dense `[out_features, in_features]` matrix."""
        dtype = dtype or self.weight_dtype
        return ops.dequantize(self.tiles, self.row_table, self.out_features, self.in_features, dtype)

    def kernel_for(self, rows: int, dtype: torch.dtype | None = None) -> str:
        """The name of the kernel that this many rows of `dtype` would run on."""
        shape = (rows, self.out_features, self.in_features)
        return ops.choose(
            self.tiles.device, self.format, dtype or self.weight_dtype, self.activation_bits, *shape
        ).kernel

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs about a microsecond a name, which shows at one row.
        buffers: dict[str, Any] = self._buffers
        return ops.linear(
            input,
            buffers["tiles"],
            buffers["row_table"],
            self.bias,
            self.out_features,
            self.in_features,
            self.activation_bits,
        )

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that expects an `nn.Linear`: decoded on use, never stored, read-only."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        shape = (self.out_features, self.in_features)
        return ReadOnlyWeight(self.dequantize, shape, self.weight_dtype, self.tiles.device)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}, activation_bits={self.activation_bits}"
