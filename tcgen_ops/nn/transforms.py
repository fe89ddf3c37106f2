"""What some checkpoints do to a layer's input or output at run time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Step:
    """A `Transform` that has no layer or device yet."""

    factor: Tensor
    on_output: bool

    def take_columns(self, columns: slice) -> "Step":
        if self.factor.dim() == 1:
            return Step(self.factor[columns], self.on_output)
        if columns.start % len(self.factor) or columns.stop % len(self.factor):
            raise ValueError(f"its rotation mixes {len(self.factor)} inputs")
        return self


class Transform(nn.Module):
    """Multiplies the last dimension by a vector, or each run of `len(factor)` values in it by a matrix."""

    factor_bits: Tensor

    def __init__(self, factor: Tensor) -> None:
        super().__init__()
        # Held as integers, so that a trip of the model through 16 bits does not round it for good.
        bits = factor.to(torch.float32, copy=True).contiguous().view(torch.int32)
        self.register_buffer("factor_bits", bits, persistent=False)

    def forward(self, x: Tensor, transposed: bool = False) -> Tensor:
        factor = self.factor_bits.view(torch.float32).to(x.device)
        if factor.dim() == 1:
            return (x * factor).to(x.dtype)
        return (x.unflatten(-1, (-1, len(factor))) @ (factor.T if transposed else factor).to(x.dtype)).flatten(-2)

    def attach(self, layer: nn.Module, on_output: bool = False) -> None:
        """Apply this to `layer`'s input, ahead of the transforms it has, or to its output, after them."""
        layer.add_module(f"transform_{len(layer._modules)}", self)
        if on_output:
            layer.register_forward_hook(self._on_output)
        else:
            layer.register_forward_pre_hook(self._on_input, prepend=True)

    def _on_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self(args[0]), *args[1:]

    def _on_output(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return self(output)


def absorb_transforms(layer: nn.Module, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """From `layer`'s weight and bias, those of a plain linear layer that computes what it does with its transforms."""

    def transforms(hooks: Iterable[Any]) -> list[Transform]:
        return [hook.__self__ for hook in hooks if isinstance(getattr(hook, "__self__", None), Transform)]

    for transform in reversed(transforms(layer._forward_pre_hooks.values())):
        weight = transform(weight, transposed=True)
    for transform in transforms(layer._forward_hooks.values()):
        weight, bias = transform(weight.T).T, transform(bias)
    return weight, bias
