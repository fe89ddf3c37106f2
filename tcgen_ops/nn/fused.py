"""Linear layers that read one input, run as one GEMM together with the step that makes that input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops import ops
from tcgen_ops.nn.linear import FP4Linear
from tcgen_ops.ops import fused
from tcgen_ops.ops.layout import GROUP_ROWS


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts)`, of which each part is then a view. Parts that lie so already stay where they are."""
    first, lengths = parts[0], [len(part) for part in parts]
    end = first.data_ptr()
    for part in parts:
        shares_storage = part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (shares_storage and part.data_ptr() == end and part.is_contiguous()):
            break
        end += part.nbytes
    else:
        return first.detach().as_strided((sum(lengths), *first.shape[1:]), first.stride())
    whole = torch.cat([part.detach() for part in parts])
    for part, view in zip(parts, whole.split(lengths), strict=True):
        part.data = view
    return whole


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _join(layers: Sequence[Any]) -> fused.Packed | None:
    """Rows come in groups and carry their own tensor scale, so stacked tiles are the tiles of the stacked matrix."""
    if any(type(layer) is not FP4Linear or has_hooks(layer) for layer in layers):
        return None
    if len({(layer.format, layer.in_features, layer.activation_bits, layer.bias is None) for layer in layers}) > 1:
        return None
    if any(layer.out_features % GROUP_ROWS for layer in layers[:-1]):
        return None
    first = layers[0]
    return fused.Packed(
        _side_by_side([layer.tiles for layer in layers]),
        _side_by_side([layer.row_table for layer in layers]),
        None if first.bias is None else _side_by_side([layer.bias for layer in layers]),
        sum(layer.out_features for layer in layers),
        first.in_features,
        first.activation_bits,
    )


Hidden = tuple[Tensor, Tensor | None]
"""The first operands of the next `add_rms_norm`: the residual alone, or what is still to be added and the residual."""


class Projection:
    """Gives the outputs of `layers` side by side, for inference; with an `activation`, the first half gates the second.

    FP4 layers of one kind move into one buffer and stay ordinary layers, each with a view of its part. Any others are
    called in turn. The terms of `adapters` are added before the activation.
    """

    def __init__(self, *layers: nn.Module, activation: str = "", adapters: Sequence[fused.Adapter] = ()) -> None:
        self._layers, self._activation, self._adapters = layers, activation, adapters
        self.joined = _join(layers)
        self._alone = None if adapters else self.joined

    def __call__(self, x: Tensor) -> Tensor:
        if self._alone and self._activation:
            return fused.gated_linear(x, self._alone, self._activation)
        outputs = [ops.linear(x, *self.joined)] if self.joined else [layer(x) for layer in self._layers]
        whole = torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0].contiguous()
        return fused.adapt(whole, x, self._adapters, self._activation)

    def after_norm(self, x: Tensor, residual: Tensor | None, norm: fused.Norm) -> Tensor:
        if self._alone:
            return fused.norm_linear(x, residual, norm, self._alone, self._activation)
        return self(fused.add_rms_norm(x, residual, norm))

    def add_to(self, total: Tensor, x: Tensor) -> Hidden:
        """In the GEMM's epilogue if it can, and else in the next norm's kernel."""
        if not self._alone:
            return self(x), total
        fused.add_linear(total, x, self._alone)
        return total, None
