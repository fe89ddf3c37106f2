"""FP4 rounding simulated on dense tensors, for training in its presence and for judging it on any device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcgen_ops import formats, ops
from tcgen_ops.formats import Format, get_format
from tcgen_ops.nn.packed import check_activation_bits


def round_input(x: Tensor, format: Format, activation_bits: int) -> Tensor:
    """`x` as a kernel that rounds it to `activation_bits` sees it. Each row has a scale of its own."""
    if activation_bits == 16 or not x.numel():
        return x
    rounded = formats.simulate_fp8_input(x) if activation_bits == 8 else formats.simulate_fp4_input(x, format)
    return rounded.to(x.dtype)


def _straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded` with the gradient of `exact`."""
    return rounded + (exact - exact.detach())


class FakeFP4Linear(nn.Linear):
    """A trainable dense layer that computes with its weights rounded to FP4. Gradients pass the rounding unchanged.

    Unlike in `FP4Linear`, `activation_bits` is no floor here: the input is always rounded to it.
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
        super().__init__(in_features, out_features, bias, device, dtype)
        self.format = get_format(format)
        self.activation_bits = check_activation_bits(activation_bits)
        self.siblings: Sequence[FakeFP4Linear] = ()
        """The layers with which this one shares its tensor scale."""
        self.transposed = False
        """Whether `weight` is `[in_features, out_features]`, as in transformers' `Conv1D`."""

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, format: str | Format = "nvfp4", activation_bits: int = 4
    ) -> "FakeFP4Linear":
        """A layer that shares `linear`'s parameters."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", None, format, activation_bits)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def quantized_weight(self) -> formats.QuantizedWeight:
        """What `forward` computes with; `FP4Linear.from_quantized` takes it."""
        amax = torch.stack([formats.finite_amax(layer.weight.detach()) for layer in (self, *self.siblings)]).max()
        return ops.quantize(self._matrix(), self.format, formats.global_scale_for(amax))

    def forward(self, input: Tensor) -> Tensor:
        matrix, weight = self._matrix(), self.quantized_weight()
        rounded = formats.simulate_fp8_weight(weight) if self.activation_bits == 8 else weight.dequantize()
        if self.activation_bits < 16:
            input = _straight_through(input, round_input(input.detach(), self.format, self.activation_bits))
        return F.linear(input, _straight_through(matrix, rounded.to(matrix.dtype)), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}, activation_bits={self.activation_bits}"

    def _matrix(self) -> Tensor:
        return self.weight.T if self.transposed else self.weight
