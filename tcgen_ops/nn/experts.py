"""Mixture-of-experts layers whose weights stay packed."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops import ops
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.ops import layout


class FP4GroupedLinear(PackedModule):
    """One `[out_features, in_features]` matrix per expert, in one buffer.

    State dicts, `set_weight` and `quantized_weight` see the experts' rows one after another, as one tall matrix.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        format: str | Format = "nvfp4",
        activation_bits: int = 4,
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self._allocate((num_experts,), in_features, out_features, bias, device, dtype, format, activation_bits)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Rows `offsets[e]` to `offsets[e + 1]` of `input` go to expert `e`."""
        sizes = self.out_features, self.in_features
        return ops.grouped_linear(input, self.tiles, self.row_table, self.bias, offsets, *sizes, self.activation_bits)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as a dense `[num_experts, out_features, in_features]` tensor."""
        stack = self.tiles.flatten(0, 1), self.row_table.flatten(0, 1)
        dense = ops.dequantize(*stack, len(stack[1]), self.in_features, dtype or self.weight_dtype)
        return dense.unflatten(0, (self.num_experts, -1))[:, : self.out_features]

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format.name}, activation_bits={self.activation_bits}"
        )

    def _pack(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        # Each expert starts a group of rows. Its last row fills the gap, where no kernel's result is kept.
        padded = self.row_table.shape[1]
        if padded != self.out_features:
            weight = weight.take_rows(self._row_indices(self.out_features, padded, weight.codes.device))
        tiles, row_table = layout.pack(weight)
        return tiles.view(self.tiles.shape), row_table.view(self.row_table.shape)

    def _unpack(self) -> QuantizedWeight:
        tiles, row_table = self.tiles.flatten(0, 1), self.row_table.flatten(0, 1)
        weight = layout.unpack(tiles, row_table, len(row_table), self.in_features, self._divides)
        return weight.take_rows(self._row_indices(self.row_table.shape[1], self.out_features, tiles.device))

    def _row_indices(self, have: int, want: int, device: torch.device) -> Tensor:
        """Picks `want` rows for each expert from a matrix with `have` rows for each."""
        starts = torch.arange(self.num_experts, device=device) * have
        return (starts[:, None] + torch.arange(want, device=device).clamp(max=have - 1)).flatten()


class LoopedLinear(nn.ModuleList):
    """Stands in for `FP4GroupedLinear` where experts differ in kind. It waits for the device on each call."""

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        parts: Sequence[Tensor] = input.split(offsets.diff().tolist())
        return torch.cat(
            [layer(part) for e, (layer, part) in enumerate(zip(self, parts, strict=True)) if len(part) or not e]
        )


class Activation:
    """What a transformers experts module computes between its projections, without that module's weights."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = copy.copy(experts)
        self._experts._parameters = {}
        for hook_attribute in ("forward", "_old_forward", "_hf_hook"):
            vars(self._experts).pop(hook_attribute, None)

    @property
    def original(self) -> nn.Module:
        """That module, with its settings."""
        return self._experts

    def __call__(self, projected: Tensor) -> Tensor:
        experts: Any = self._experts
        if not getattr(experts, "has_gate", True):
            return experts.act_fn(projected)
        if hasattr(experts, "_apply_gate"):
            return experts._apply_gate(projected)
        gate, up = projected.chunk(2, dim=-1)
        return experts.act_fn(gate) * up


class FP4Experts(nn.Module):
    """Replaces the experts module of a transformers model: `down(activation(up(x)))` for each chosen expert.

    `up` holds the gate rows too, in the order of the original `gate_up_proj`. Routing never waits for the device.
    """

    def __init__(
        self, num_experts: int, up: nn.Module, down: nn.Module, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.up = up
        self.down = down
        self.activation = activation

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """`hidden_states` is `[tokens, hidden]`, the others `[tokens, k]`.

        Without them each expert takes an equal share of the rows, in order, as in Llama 4.
        """
        if top_k_index is None or top_k_weights is None:
            if len(hidden_states) % self.num_experts:
                raise ValueError(f"{len(hidden_states)} rows cannot be shared equally by {self.num_experts} experts")
            experts = torch.arange(self.num_experts + 1, device=hidden_states.device, dtype=torch.int32)
            return self._project(hidden_states, experts * (len(hidden_states) // self.num_experts))
        offsets, tokens, places = ops.route(top_k_index, self.num_experts)
        return ops.combine(self._project(hidden_states.index_select(0, tokens), offsets), places, top_k_weights)

    def _project(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return self.down(self.activation(self.up(rows, offsets)), offsets)
