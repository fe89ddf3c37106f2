"""`FP4Linear`: a drop-in `nn.Linear` whose weights stay packed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tcgen_ops import ops
from tcgen_ops.formats import Format, QuantizedWeight, get_format
from tcgen_ops.nn.weight import ReadOnlyWeight
from tcgen_ops.ops import layout

ACTIVATION_BITS = (4, 8, 16)
# State dicts name the NVFP4 tensor scale as the dialect does that applies it in the same way.
_DIVISOR_KEY, _MULTIPLIER_KEY = "weight_global_scale", "weight_scale_2"


def check_activation_bits(activation_bits: int) -> int:
    if activation_bits not in ACTIVATION_BITS:
        raise ValueError(f"activation_bits must be 4, 8 or 16, got {activation_bits!r}")
    return activation_bits


class FP4Linear(nn.Linear):
    """`y = x @ W.T + bias` with `W` in NVFP4 or MXFP4.

    `activation_bits` is a floor: the fewest bits to which the layer may round its input, where the card gains from it.
    A new layer holds zeros; fill it with `load_state_dict` or `set_weight`, or use `from_linear`.
    """

    # Integer buffers, so that no dtype conversion of the module can touch a scale.
    tiles: Tensor
    row_table: Tensor
    _is_hf_initialized = True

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
        self.in_features = in_features
        self.out_features = out_features
        self.format = get_format(format)
        self.activation_bits = check_activation_bits(activation_bits)
        self.weight_dtype = dtype or torch.get_default_dtype()
        self._divides = True
        tiles, row_table = layout.empty(self.format, out_features, in_features, device)
        self.register_buffer("tiles", tiles, persistent=False)
        self.register_buffer("row_table", row_table, persistent=False)
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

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
        """Quantize `linear`, which is left as it is."""
        if isinstance(linear, FP4Linear):
            raise ValueError(f"the layer is already quantized, to {linear.format.name}")
        weight = ops.quantize(linear.weight, format)
        return cls.from_quantized(weight, linear.bias, linear.weight.dtype, activation_bits).train(linear.training)

    def set_weight(self, weight: QuantizedWeight, in_place: bool = False) -> None:
        """Hold `weight`: on its own device, or with `in_place` in the present buffers, which graphs may refer to."""
        given = (weight.format.name, weight.out_features, weight.in_features)
        if given != (needed := (self.format.name, self.out_features, self.in_features)):
            raise ValueError("the layer holds {} [{}, {}], got {} [{}, {}]".format(*needed, *given))
        weight.check_values()
        if in_place:
            tiles, row_table = layout.pack(weight.to(self.tiles.device))
            self.tiles.copy_(tiles)
            self.row_table.copy_(row_table)
        else:
            self.tiles, self.row_table = layout.pack(weight)
        self._divides = weight.divides

    def quantized_weight(self) -> QuantizedWeight:
        """A copy of the weights as files hold them."""
        weight = layout.unpack(self.tiles, self.row_table, self.out_features, self.in_features, self._divides)
        scale = weight.tensor_scale
        if scale is not None and (scale.is_meta or (scale == scale[:1]).all()):
            return replace(weight, tensor_scale=scale[:1].clone())
        return weight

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FP4Linear":
        # Module.type() converts integer buffers as well.
        if fn(self.tiles.new_empty(0)).dtype != self.tiles.dtype:
            raise TypeError("type() would convert an FP4 layer's packed bytes; use to(dtype)")
        self.weight_dtype = fn(self.tiles.new_empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)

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
