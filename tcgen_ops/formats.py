"""The FP4 number formats, and the plain PyTorch reference that defines every result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9
# The absmax scale of a tensor's largest block where larger scales are tried too.
TOP_SCALE_WITH_ROOM = 256.0
# Keeps E4M3_MIN / global scale a normal float32, however small the weights are.
_MAX_GLOBAL_SCALE = 2.0**116
# 6 * 2**(252 - 127) is the largest MXFP4 block that float32 holds.
_MAX_E8M0_BYTE = 252


@dataclass(frozen=True)
class Format:
    """E2M1 codes with one scale byte for every `block` consecutive inputs."""

    name: str
    block: int
    scale_dtype: torch.dtype
    """The dtype of the block scales in files and state dicts."""
    max_scale_byte: int
    """The largest byte that is a finite, non-negative scale."""
    has_tensor_scale: bool


NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, 0x7E, has_tensor_scale=True)
MXFP4 = Format("mxfp4", 32, torch.uint8, 0xFE, has_tensor_scale=False)
FORMATS = {format.name: format for format in (NVFP4, MXFP4)}


def get_format(format: str | Format) -> Format:
    if isinstance(format, Format):
        return format
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format]


def encode_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest E2M1 code as `cvt.rn.satfinite` does: ties to even, NaN to +6."""
    magnitude = values.abs().nan_to_num(E2M1_MAX).clamp(max=E2M1_MAX)
    # The spacing is 0.5 up to 2, 1 up to 4, then 2; the finest grid that applies gives the least code.
    code = (magnitude * 2).round().minimum(magnitude.round() + 2).minimum((magnitude / 2).round() + 4)
    negative = values.signbit() & ~values.isnan()
    return code.to(torch.uint8) | (negative.to(torch.uint8) << 3)


def decode_e2m1(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte along the last dimension, the even one in the low nibble."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)


def decode_scales(scale_bytes: Tensor, format: Format) -> Tensor:
    # A table, because only some devices have float8 casts.
    scale_dtype = torch.float8_e4m3fn if format == NVFP4 else torch.float8_e8m0fnu
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(scale_dtype).float()
    return table.to(scale_bytes.device)[scale_bytes.int()]


@dataclass(frozen=True)
class QuantizedWeight:
    """An `[out_features, in_features]` matrix as files hold it: row-major, padded to whole blocks."""

    format: Format
    codes: Tensor
    """uint8 `[out_features, blocks * block / 2]`."""
    scales: Tensor
    """uint8 `[out_features, blocks]`: the bits of the block scales."""
    in_features: int
    tensor_scale: Tensor | None = None
    """NVFP4 only: float32, one value or one per row."""
    divides: bool = True
    """Whether block scales are divided by `tensor_scale` (compressed-tensors) or multiplied (ModelOpt)."""

    def __post_init__(self) -> None:
        blocks = -(-self.in_features // self.format.block)
        for name, tensor, columns in (
            ("codes", self.codes, blocks * self.format.block // 2),
            ("block scales", self.scales, blocks),
        ):
            if tensor.dtype != torch.uint8 or tensor.shape != (self.out_features, columns):
                raise ValueError(
                    f"{self.format.name} {name} for {self.in_features} inputs must be uint8 "
                    f"{[self.out_features, columns]}, got {tensor.dtype} {list(tensor.shape)}"
                )
        if (self.tensor_scale is not None) != self.format.has_tensor_scale:
            need = "needs a" if self.format.has_tensor_scale else "has no"
            raise ValueError(f"{self.format.name} {need} tensor scale")
        if self.tensor_scale is not None and (
            self.tensor_scale.dtype != torch.float32 or self.tensor_scale.numel() not in (1, self.out_features)
        ):
            raise ValueError(
                "the tensor scale must be float32, one value or one per row, "
                f"got {self.tensor_scale.dtype} {list(self.tensor_scale.shape)}"
            )

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.to(device)
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), tensor_scale=tensor_scale)

    @staticmethod
    def concatenate(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """The rows of `weights` one after another, each under its own tensor scale."""
        first = weights[0]
        if len(weights) == 1:
            return first
        if any(
            (w.format, w.in_features, w.divides) != (first.format, first.in_features, first.divides) for w in weights
        ):
            raise ValueError("only weights of one format, width and kind of tensor scale can be joined")
        per_row = [w.tensor_scale.reshape(-1).expand(w.out_features) for w in weights if w.tensor_scale is not None]
        codes, scales = torch.cat([w.codes for w in weights]), torch.cat([w.scales for w in weights])
        return replace(first, codes=codes, scales=scales, tensor_scale=torch.cat(per_row) if per_row else None)

    def take_rows(self, rows: Tensor | slice) -> "QuantizedWeight":
        tensor_scale = self.tensor_scale
        if tensor_scale is not None and tensor_scale.numel() > 1:
            tensor_scale = tensor_scale.reshape(-1)[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], tensor_scale=tensor_scale)

    def take_columns(self, start: int, stop: int) -> "QuantizedWeight":
        block = self.format.block
        if start % block or stop % block:
            raise ValueError(f"cannot split inputs at {start} and {stop}: {self.format.name} has blocks of {block}")
        codes, scales = self.codes[:, start // 2 : stop // 2], self.scales[:, start // block : stop // block]
        return replace(self, codes=codes, scales=scales, in_features=stop - start)

    def check_values(self) -> None:
        """Raise `ValueError` for a scale that no finite weight can have."""
        if self.codes.is_meta or not self.scales.numel():
            return
        if (largest := int(self.scales.max())) > self.format.max_scale_byte:
            raise ValueError(f"a block scale is NaN or negative (byte {largest:#04x})")
        if self.tensor_scale is not None and not (self.tensor_scale.isfinite() & (self.tensor_scale > 0)).all():
            raise ValueError("the tensor scale is not a positive, finite number")

    def steps(self) -> Tensor:
        """What a code of 1.0 is worth in each block: float32 `[out_features, blocks]`."""
        return block_steps(self.scales, self.format, self.tensor_scale, self.divides)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = decode_e2m1(unpack_nibbles(self.codes)).unflatten(1, (self.scales.shape[1], self.format.block))
        return (values * self.steps()[..., None]).flatten(1)[:, : self.in_features].to(dtype).contiguous()


def block_steps(scale_bytes: Tensor, format: Format, tensor_scale: Tensor | None, divides: bool = True) -> Tensor:
    return _apply_tensor_scale(decode_scales(scale_bytes, format), tensor_scale, divides)


def _apply_tensor_scale(scales: Tensor, tensor_scale: Tensor | None, divides: bool) -> Tensor:
    if tensor_scale is None:
        return scales
    return scales / tensor_scale.reshape(-1, 1) if divides else scales * tensor_scale.reshape(-1, 1)


def split_blocks(matrix: Tensor, format: Format) -> Tensor:
    """float32 `[rows, blocks, block]`, the last block padded with zeros."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % format.block))
    return padded.unflatten(1, (padded.shape[1] // format.block, format.block))


def finite_amax(weight: Tensor) -> Tensor:
    """The largest magnitude as a float32 scalar; raises `ValueError` for NaN or inf."""
    if not weight.numel():
        return weight.new_zeros((), dtype=torch.float32)
    low, high = weight.aminmax()
    amax = torch.maximum(-low, high).float()
    if not weight.is_meta and not amax.isfinite():
        raise ValueError(f"cannot quantize weights that hold {'NaN' if amax.isnan() else 'inf'}")
    return amax


def global_scale_for(amax: Tensor, top_block_scale: float = E4M3_MAX) -> Tensor:
    """The NVFP4 divisor under which the block that holds `amax` gets the scale `top_block_scale`."""
    scale = torch.full_like(amax, E2M1_MAX * top_block_scale) / amax
    return torch.where(amax > 0, scale.clamp(max=_MAX_GLOBAL_SCALE), 1.0)


def absmax_scales(block_amax: Tensor, format: Format, global_scale: Tensor | None, top: float = E2M1_MAX) -> Tensor:
    """The scale bytes that put each block's largest magnitude at the top of the E2M1 range; for NVFP4, at `top`."""
    if global_scale is not None:
        scales = block_amax * (global_scale.reshape(-1, 1) * (1 / top))
        return scales.clamp(E4M3_MIN, E4M3_MAX).to(format.scale_dtype).view(torch.uint8)
    # A mantissa of 1.75 or more is nearer to 4 under the next exponent than to 6 under this one.
    exponent = (block_amax.view(torch.int32) + (1 << 21)) >> 23
    return (exponent - 2).clamp(0, _MAX_E8M0_BYTE).to(torch.uint8)


def quantize(weight: Tensor, format: str | Format, global_scale: Tensor | None = None) -> QuantizedWeight:
    """Round a matrix to the nearest codes under absmax scales.

    `global_scale` is NVFP4's divisor, for layers that must share one; by default it comes from `weight`.
    """
    format = get_format(format)
    global_scale = checked_global_scale(weight, format, global_scale)
    blocks = split_blocks(weight.detach(), format)
    scales = absmax_scales(blocks.abs().amax(-1), format, global_scale)
    codes = encode_e2m1(blocks / block_steps(scales, format, global_scale)[..., None])
    return QuantizedWeight(format, pack_nibbles(codes.flatten(1)), scales, weight.shape[1], global_scale)


def checked_global_scale(weight: Tensor, format: Format, global_scale: Tensor | None) -> Tensor | None:
    """Check that `weight` can be quantized, and return the NVFP4 divisor to do it with."""
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"can only quantize a floating-point matrix, got {weight.dtype} {list(weight.shape)}")
    amax = finite_amax(weight.detach())
    if not format.has_tensor_scale:
        return None
    return global_scale_for(amax) if global_scale is None else global_scale.to(weight.device, torch.float32)


def _round_to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def simulate_fp8_input(x: Tensor) -> Tensor:
    """`x` as the 8-bit kernels see it, in float32: E4M3 under one scale per row."""
    amax = x.float().abs().amax(-1, keepdim=True).clamp(min=1 / _MAX_GLOBAL_SCALE)
    return _round_to_e4m3(x.float() * (torch.full_like(amax, E4M3_MAX) / amax)) * (amax * (1 / E4M3_MAX))


def simulate_fp8_weight(weight: QuantizedWeight) -> Tensor:
    """The weights as the 8-bit kernels see them, in float32.

    Code times block scale is rounded to E4M3, after a shift that puts the row's largest scale in [32, 64).
    NVFP4 codes count in units of 1.5, which makes the products exact for 1.5, 3 and 6.
    """
    codes = decode_e2m1(unpack_nibbles(weight.codes)).unflatten(1, (-1, weight.format.block))
    scales = (decode_scales(weight.scales, weight.format) * codes.any(-1)).double()
    shift = torch.exp2(6.0 - torch.frexp(scales.amax(1, keepdim=True)).exponent.double())
    unit = 1.5 if weight.format == NVFP4 else 1.0
    products = (codes / unit).half() * (scales * shift).half()[..., None]
    rounded = (_round_to_e4m3(products.float()).flatten(1) * unit / shift).float()
    return _apply_tensor_scale(rounded, weight.tensor_scale, weight.divides)[:, : weight.in_features]


def simulate_fp4_input(x: Tensor, format: str | Format) -> Tensor:
    """`x` as the FP4 x FP4 kernels see it, in float32: NVFP4 has one tensor scale per row.

    A row that holds NaN or inf becomes all NaN.
    """
    format = get_format(format)
    blocks = split_blocks(x.reshape(-1, x.shape[-1]), format)
    finite = blocks.isfinite().flatten(1).all(1, keepdim=True)
    blocks = blocks.where(finite[..., None], 0)
    block_amax = blocks.abs().amax(-1, keepdim=True)
    if format == NVFP4:
        values = _round_to_six_or_four(blocks, block_amax)
    else:
        scales = decode_scales(absmax_scales(block_amax, format, None), format)
        values = decode_e2m1(encode_e2m1(blocks / scales)) * scales
    return values.flatten(1).where(finite, torch.nan)[:, : x.shape[-1]].reshape(x.shape)


def _round_to_six_or_four(blocks: Tensor, block_amax: Tensor) -> Tensor:
    """Each block puts its largest magnitude at 6 or at 4, whichever errs less: E2M1 has nothing between the two."""
    gain = global_scale_for(block_amax.amax(1, keepdim=True), TOP_SCALE_WITH_ROOM)
    six, four = (decode_scales(absmax_scales(block_amax[..., 0], NVFP4, gain, top), NVFP4)[..., None] for top in (6, 4))
    # Weights are divided by their step. Inputs are rounded on every call, so they get the cheaper product.
    steps = [blocks * (gain * scales.reciprocal()) for scales in (six, four)]
    at_six, at_four = (decode_e2m1(encode_e2m1(each)) for each in steps)
    # Errors are measured from the input in 32nds of a step. That makes the sums exact, in any order.
    fine = (steps[1].half().float() * 32).round()

    def loss(values: Tensor, scales: Tensor) -> Tensor:
        """The squared error, less the squares of the input."""
        squares, products = ((values * other).sum(-1, keepdim=True) for other in (values, fine))
        return scales * (scales * squares - four * products / 16)

    return torch.where(loss(at_four, four) < loss(at_six, six), at_four * four, at_six * six) / gain
