"""What every layer that holds FP4 tiles has in common: its buffers and its state dict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops.formats import Format, QuantizedWeight, get_format
from tcgen_ops.nn.weight import dtype_after
from tcgen_ops.ops import layout, prepare

ACTIVATION_BITS = (4, 8, 16)
# State dicts name the NVFP4 tensor scale as the dialect does that applies it in the same way.
_DIVISOR_KEY, _MULTIPLIER_KEY = "weight_global_scale", "weight_scale_2"


def check_activation_bits(activation_bits: int) -> int:
    if activation_bits not in ACTIVATION_BITS:
        raise ValueError(f"activation_bits must be 4, 8 or 16, got {activation_bits!r}")
    return activation_bits


class PackedModule(nn.Module):
    # Integer buffers, so that no dtype conversion of the module can touch a scale.
    tiles: Tensor
    row_table: Tensor
    bias: nn.Parameter
    _is_hf_initialized = True

    def _allocate(
        self,
        stack: tuple[int, ...],
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        format: str | Format,
        activation_bits: int,
    ) -> None:
        """Hold zeros. `stack` is empty for one matrix, or the number of matrices."""
        self.in_features = in_features
        self.out_features = out_features
        self.format = get_format(format)
        self.activation_bits = check_activation_bits(activation_bits)
        self.weight_dtype = dtype or torch.get_default_dtype()
        self._divides = True
        tiles, row_table = layout.empty(self.format, out_features, in_features, device)
        if stack:
            tiles, row_table = tiles.repeat(*stack, 1, 1, 1), row_table.repeat(*stack, 1, 1)
        self.register_buffer("tiles", tiles, persistent=False)
        self.register_buffer("row_table", row_table, persistent=False)
        zeros = nn.Parameter(torch.zeros(*stack, out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    def set_weight(self, weight: QuantizedWeight, in_place: bool = False) -> None:
        """Hold `weight`: on its own device, or with `in_place` in the present buffers, which graphs may refer to."""
        given = (weight.format.name, weight.out_features, weight.in_features)
        rows = self.tiles.shape[:-3].numel() * self.out_features
        if given != (needed := (self.format.name, rows, self.in_features)):
            raise ValueError("the layer holds {} [{}, {}], got {} [{}, {}]".format(*needed, *given))
        weight.check_values()
        self.set_checked_weight(weight, in_place)

    def set_checked_weight(self, weight: QuantizedWeight, in_place: bool = False) -> None:
        """`set_weight` for a weight that is known to fit and to be sound. It does not wait for the device."""
        if in_place:
            tiles, row_table = self._pack(weight.to(self.tiles.device))
            self.tiles.copy_(tiles)
            self.row_table.copy_(row_table)
        else:
            self.tiles, self.row_table = self._pack(weight)
        self._divides = weight.divides
        prepare(self.tiles)

    def quantized_weight(self) -> QuantizedWeight:
        """A copy of the weights as files hold them."""
        weight = self._unpack()
        scale = weight.tensor_scale
        if scale is not None and (scale.is_meta or (scale == scale[:1]).all()):
            return replace(weight, tensor_scale=scale[:1].clone())
        return weight

    def _pack(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        return layout.pack(weight)

    def _unpack(self) -> QuantizedWeight:
        return layout.unpack(self.tiles, self.row_table, self.out_features, self.in_features, self._divides)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight_dtype = dtype_after(fn, self.tiles, self.weight_dtype)
        super()._apply(fn, recurse)
        prepare(self.tiles)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.quantized_weight()
        destination[prefix + "weight_packed"] = weight.codes
        destination[prefix + "weight_scale"] = weight.scales.view(self.format.scale_dtype)
        if weight.tensor_scale is not None:
            destination[prefix + (_DIVISOR_KEY if weight.divides else _MULTIPLIER_KEY)] = weight.tensor_scale
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        divides = prefix + _MULTIPLIER_KEY not in state_dict
        keys = [prefix + "weight_packed", prefix + "weight_scale"]
        if self.format.has_tensor_scale:
            keys.append(prefix + (_DIVISOR_KEY if divides else _MULTIPLIER_KEY))
        missing = [key for key in keys if key not in state_dict]
        missing_keys += missing
        try:
            if not missing:
                codes, scales, *tensor_scale = (state_dict[key] for key in keys)
                if scales.dtype == self.format.scale_dtype:
                    scales = scales.view(torch.uint8)
                weight = QuantizedWeight(
                    self.format, codes, scales, self.in_features, next(iter(tensor_scale), None), divides
                )
                assign = local_metadata.get("assign_to_params_buffers", False)
                self.set_weight(weight, in_place=not (assign or self.tiles.is_meta))
            elif len(missing) < len(keys):
                raise ValueError(f"codes and scales load together, but there is no {' or '.join(missing)}")
        except ValueError as error:
            error_msgs.append(f"{keys[0]}: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
