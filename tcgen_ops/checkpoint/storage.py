"""How each dialect lays a quantized matrix out in tensors, read from the headers alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.checkpoint.files import CheckpointError, Entry, TensorFiles
from tcgen_ops.formats import MXFP4, NVFP4, Format, QuantizedWeight
from tcgen_ops.nn.fp8 import FP8Weight

Weight = QuantizedWeight | FP8Weight
_FP4_SCALES = {torch.float8_e4m3fn: NVFP4, torch.uint8: MXFP4, torch.float8_e8m0fnu: MXFP4}


@dataclass(frozen=True)
class Naming:
    """The ends of the names of a matrix's tensors. `dense` is the end of the name that it had unquantized."""

    dense: str
    codes: str
    scales: str
    tensor_scale: str
    divides: bool = False


COMPRESSED_TENSORS = Naming(".weight", ".weight_packed", ".weight_scale", ".weight_global_scale", divides=True)
_TORCHAO = Naming(".weight", "._weight_qdata", "._weight_scale", "._weight_per_tensor_scale")
_NAMINGS = (
    COMPRESSED_TENSORS,
    _TORCHAO,
    Naming(".weight", ".weight", ".weight_scale", ".weight_scale_2"),  # ModelOpt, Quark, and FP8 everywhere
    Naming(".weight", ".weight", ".weight_scale_inv", ".weight_scale_2"),  # FP8 in square blocks
    Naming("_proj", "_proj", "_proj_weight_scale", "_proj_weight_scale_2"),  # ModelOpt's and Quark's stacked experts
    Naming("_proj", "_proj_blocks", "_proj_scales", "_proj_scale_2"),  # gpt-oss
)


@dataclass(frozen=True)
class Stored:
    """One quantized matrix in a checkpoint, or a stack of them with one for each expert."""

    stem: str
    naming: Naming
    format: Format | None
    """None for FP8."""
    shape: tuple[int, ...]
    """`[out_features, in_features]`, after the number of experts for a stack."""
    entries: Mapping[str, Entry]
    """Its tensors by name."""
    k_major: bool = False
    swizzled: bool = False
    blocks_per_scale: int = 1
    """2 for ModelOpt's W4A8, which has an E4M3 scale for every 32 inputs."""

    @classmethod
    def standard(cls, key: str, format: Format, out_features: int, in_features: int) -> "Stored":
        """The compressed-tensors form of the dense tensor `key`."""
        stem, naming = key.removesuffix(".weight"), COMPRESSED_TENSORS
        entries = {
            stem + naming.codes: Entry(Path(), torch.uint8, (out_features, in_features // 2)),
            stem + naming.scales: Entry(Path(), format.scale_dtype, (out_features, in_features // format.block)),
        }
        if format.has_tensor_scale:
            entries[stem + naming.tensor_scale] = Entry(Path(), torch.float32, (1,))
        return cls(stem, naming, format, (out_features, in_features), entries)

    @property
    def key(self) -> str:
        """The name it would have unquantized."""
        return self.stem + self.naming.dense

    @property
    def layer(self) -> str:
        """The name by which configs know it."""
        return self.key.removesuffix(".weight")

    @property
    def kind(self) -> str:
        return "fp8" if self.format is None else self.format.name

    @property
    def keys(self) -> tuple[str, str, str]:
        """The names of its codes, scales and tensor scale, of which the last may not exist."""
        return self.stem + self.naming.codes, self.stem + self.naming.scales, self.stem + self.naming.tensor_scale

    def read(self, files: TensorFiles, device: torch.device | str, expert: int | None = None) -> Weight:
        """The result may share memory with the file."""
        n, k = self.shape[-2:]
        codes, scales, tensor_scale = (
            self._part(files.read(key), expert).to(device) if key in self.entries else None for key in self.keys
        )
        assert codes is not None and scales is not None
        codes = codes.view(torch.uint8).reshape(n, -1)
        if self.format is None:
            rows, columns = _scale_grid(scales.shape)
            grid = scales.float().reshape(rows, columns)
            return FP8Weight(codes, grid.repeat_interleave(_block(n, rows), dim=0)[:n], _block(k, columns))
        scales = scales.view(torch.uint8)
        if self.swizzled:
            scales = _unswizzle(scales, n, k // self.format.block)
        if self.blocks_per_scale > 1:
            scales = scales.repeat_interleave(self.blocks_per_scale, dim=1)
        if self.format.has_tensor_scale:
            tensor_scale = torch.ones(1, device=device) if tensor_scale is None else tensor_scale.float().reshape(-1)
            # Where transformers joins layers on saving, llm-compressor's files repeat their shared scale.
            if len(tensor_scale) > 1 and not tensor_scale.eq(tensor_scale[0]).all():
                raise CheckpointError(f"{files.where(self.keys[2])} holds different tensor scales for one matrix")
            tensor_scale = tensor_scale[:1]
        return QuantizedWeight(self.format, codes, scales, k, tensor_scale, self.naming.divides)

    def write(self, weight: Weight, tensors: dict[str, Tensor], expert: int | None = None) -> None:
        """The inverse of `read`: put `weight` into CPU `tensors`."""
        scales, tensor_scale = weight.scales, None
        if isinstance(weight, FP8Weight):
            shape = self.entries[self.keys[1]].shape[len(self.shape) - 2 :]
            scales = scales[:: _block(len(scales), _scale_grid(shape)[0])]
        else:
            scales = _swizzle(scales) if self.swizzled else scales[:, :: self.blocks_per_scale]
            if self.blocks_per_scale > 1 and not scales.repeat_interleave(self.blocks_per_scale, 1).equal(
                weight.scales
            ):
                raise ValueError(f"{self.layer} now has block scales that its checkpoint's dialect cannot hold")
            tensor_scale = self._tensor_scale(weight)
        for key, value in zip(self.keys, (weight.codes, scales, tensor_scale), strict=True):
            if value is not None and key in self.entries:
                if key not in tensors:
                    tensors[key] = torch.empty(self.entries[key].shape, dtype=self.entries[key].dtype, device="cpu")
                target = self._part(tensors[key], expert)
                (target.view(torch.uint8) if value.dtype == torch.uint8 else target).copy_(value.reshape(target.shape))

    def _tensor_scale(self, weight: QuantizedWeight) -> Tensor | None:
        if weight.tensor_scale is None:
            return None
        scale, entry = weight.tensor_scale.reshape(-1).cpu(), self.entries.get(self.keys[2])
        held = scale[:1] if entry else torch.ones(1, device="cpu")
        if weight.divides != self.naming.divides or not (scale == held).all():
            raise ValueError(f"{self.layer} now has tensor scales that its checkpoint's dialect cannot hold")
        return held.expand(entry.shape) if entry and entry.shape and len(self.shape) == 2 else held

    def _part(self, tensor: Tensor, expert: int | None) -> Tensor:
        if expert is None or tensor.numel() == 1:
            return tensor
        return tensor[expert].T if self.k_major and tensor.dim() == 3 else tensor[expert]


def find_stored(files: TensorFiles) -> dict[str, Stored]:
    """Every quantized matrix by the name it would have unquantized."""
    found = {}
    for key, entry in files.entries.items():
        namings = [naming for naming in _NAMINGS if key.endswith(naming.codes)]
        if not namings or (key.endswith(namings[0].dense) and entry.dtype.itemsize > 1):
            continue
        stem = key.removesuffix(namings[0].codes)
        naming = next((naming for naming in namings if stem + naming.scales in files.entries), None)
        if naming is None:
            raise CheckpointError(f"{files.where(key)} is quantized, but its {stem + namings[0].scales} is missing")
        stored = _describe(files, stem, naming)
        if stored.key != key and stored.key in files.entries:
            raise CheckpointError(f"{files.where(stored.key)} is stored twice, also as {key}")
        found[stored.key] = stored
    return found


def _describe(files: TensorFiles, stem: str, naming: Naming) -> Stored:
    codes_key, scales_key, tensor_scale_key = keys = [
        stem + naming.codes,
        stem + naming.scales,
        stem + naming.tensor_scale,
    ]
    entries = {key: files.entries[key] for key in keys if key in files.entries}
    codes, scales = entries[codes_key], entries[scales_key]
    if codes.dtype not in (torch.uint8, torch.float8_e4m3fn) or not 2 <= len(codes.shape) <= 4 or not codes.nbytes:
        raise CheckpointError(f"{files.where(codes_key)} is {codes}; only NVFP4, MXFP4 and E4M3 weights are supported")
    misfit = CheckpointError(f"{files.where(scales_key)} is {scales}, which does not fit {codes_key}, {codes}")

    if codes.dtype == torch.float8_e4m3fn:
        if scales.dtype.itemsize == 1 or len(codes.shape) != 2:
            raise CheckpointError(f"{files.where(codes_key)}: MXFP8 and stacked FP8 experts are not supported")
        grid = _scale_grid(scales.shape)
        if not all(
            count and -(-size // _block(size, count)) == count for size, count in zip(codes.shape, grid, strict=True)
        ):
            raise misfit
        return Stored(stem, naming, None, codes.shape, {codes_key: codes, scales_key: scales})

    if (format := _FP4_SCALES.get(scales.dtype)) is None:
        raise misfit
    k_major = len(codes.shape) == len(scales.shape) == 3 and codes.shape[1] != scales.shape[1]
    *rows, k_bytes = (*codes.shape[:2], codes.shape[2] * codes.shape[3]) if len(codes.shape) == 4 else codes.shape
    if k_major:
        rows[1], k_bytes = k_bytes, rows[1]
    blocks, ragged = divmod(2 * k_bytes, format.block)
    swizzled = naming == _TORCHAO and _torchao_swizzles(files, stem)
    wide = format == NVFP4 and not swizzled and scales.shape == (*rows, blocks / 2)
    if wide:
        fits = naming.codes == ".weight"
    elif swizzled:
        fits = len(rows) == 1 and scales.nbytes == -(-rows[0] // 128) * -(-blocks // 4) * 512
    else:
        fits = scales.shape == ((rows[0], blocks, rows[1]) if k_major else (*rows, blocks))
    if ragged or not fits:
        raise misfit
    if (tensor_scale := entries.get(tensor_scale_key)) is not None:
        count = torch.Size(tensor_scale.shape).numel()
        repeated = len(rows) == 1 and tensor_scale.shape == (count,) and count > 0
        per_expert = len(rows) == 2 and tensor_scale.shape[:1] == (rows[0],) == (count,)
        if not (
            format.has_tensor_scale and tensor_scale.dtype.is_floating_point and (count == 1 or per_expert or repeated)
        ):
            raise CheckpointError(
                f"{files.where(tensor_scale_key)} is {tensor_scale}: no tensor scale of {format.name}"
            )
    elif format.has_tensor_scale and naming != _TORCHAO:
        raise CheckpointError(f"{files.where(codes_key)} is NVFP4, but its {tensor_scale_key} is missing")
    return Stored(stem, naming, format, (*rows, 2 * k_bytes), entries, k_major, swizzled, 2 if wide else 1)


def _torchao_swizzles(files: TensorFiles, stem: str) -> bool:
    try:
        return bool(json.loads(files.metadata[f"{stem}.weight"])["_data"]["is_swizzled_scales"])
    except (KeyError, TypeError, ValueError):
        where = files.where(stem + _TORCHAO.codes)
        raise CheckpointError(f"{where}: the file's header does not say how torchao laid its scales out") from None


def _scale_grid(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many FP8 scales there are down and across a matrix."""
    rows = shape[0] if shape else 1
    return rows, torch.Size(shape[1:]).numel()


def _block(size: int, count: int) -> int:
    """The width of each of `count` blocks that cover `size`: all of it, or a power of two."""
    return size if count == 1 else 1 << (-(-size // count) - 1).bit_length()


def _swizzle(scales: Tensor) -> Tensor:
    """Row-major scales in cuBLAS's order: tiles of 128 rows by 4 columns, each with rows r, r + 32, ... adjacent."""
    padded = F.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def _unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles_across = -(-columns // 4)
    padded = scales.reshape(-1, tiles_across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(-1, 4 * tiles_across)
    return padded[:rows, :columns]
