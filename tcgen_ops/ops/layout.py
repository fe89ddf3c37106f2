"""Converts between the row-major layout of files and the tiles that every kernel reads.

csrc/common/layout.h describes the tiles. The conversion loses nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.formats import FORMATS, Format, QuantizedWeight
from tcgen_ops.ops.library import has_kernels, native

GROUP_ROWS = 32
TILE_K = 128
_ROW_BYTES = TILE_K // 2
_CODE_BYTES = GROUP_ROWS * _ROW_BYTES
_DIVIDES_BIT = 1 << 8


def _tile_bytes(format: Format) -> int:
    return _CODE_BYTES + GROUP_ROWS * TILE_K // format.block


def format_of(tiles: Tensor) -> Format:
    return next(format for format in FORMATS.values() if _tile_bytes(format) == tiles.shape[-1])


def empty(
    format: Format, out_features: int, in_features: int, device: torch.device | str | None
) -> tuple[Tensor, Tensor]:
    """Tiles and row table of an all-zero matrix."""
    groups, k_tiles = -(-out_features // GROUP_ROWS), -(-in_features // TILE_K)
    tiles = torch.zeros(groups, k_tiles, _tile_bytes(format), dtype=torch.uint8, device=device)
    rows = torch.zeros(groups * GROUP_ROWS, 2, dtype=torch.int32, device=device)
    if not rows.is_meta:  # There torch would run it in Python, at more than the cost of packing a small layer.
        tensor_scales(rows).fill_(1.0)
    return tiles, rows


def _swap_nibbles(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Collects the low nibbles of both in one result and the high ones in the other. Its own inverse."""
    return (first & 0x0F0F0F0F) | ((second & 0x0F0F0F0F) << 4), ((first >> 4) & 0x0F0F0F0F) | (second & ~0x0F0F0F0F)


def _swizzle(chunks: Tensor) -> Tensor:
    """Moves chunk c of row r to c ^ (r / 2 % 4), in uint8 `[..., 32, 64]`. Its own inverse."""
    index = torch.arange(GROUP_ROWS * 4, device=chunks.device)
    wide = chunks.contiguous().view(torch.int64).reshape(-1, GROUP_ROWS * 4, 2)
    return wide[:, index ^ (index >> 3 & 3)].contiguous().view(torch.uint8).reshape(chunks.shape)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def pack(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """uint8 tiles `[groups, k tiles, bytes]` and the int32 row table `[32 * groups, 2]`."""
    tiles, rows = empty(weight.format, weight.out_features, weight.in_features, weight.codes.device)
    if not tiles.numel():
        return tiles, rows
    fill = native.pack if has_kernels(tiles) else _pack_in_torch
    fill(weight.codes.contiguous(), weight.scales.contiguous(), tiles, rows)
    if weight.tensor_scale is not None:
        rows[: weight.out_features, 0] = weight.tensor_scale.reshape(-1).view(torch.int32)
        rows[:, 1] |= _DIVIDES_BIT * weight.divides
    return tiles, rows


def unpack(tiles: Tensor, rows: Tensor, out_features: int, in_features: int, divides: bool) -> QuantizedWeight:
    """The inverse of `pack`, with the tensor scale given per row."""
    format = format_of(tiles)
    scales = tiles.new_empty(out_features, -(-in_features // format.block))
    codes = tiles.new_empty(out_features, scales.shape[1] * format.block // 2)
    if tiles.numel():
        (native.unpack if has_kernels(tiles) else _unpack_in_torch)(codes, scales, tiles, rows)
    tensor_scale = tensor_scales(rows)[:out_features].clone() if format.has_tensor_scale else None
    return QuantizedWeight(format, codes, scales, in_features, tensor_scale, divides)


def _pack_in_torch(codes: Tensor, scales: Tensor, tiles: Tensor, rows: Tensor) -> None:
    groups, k_tiles, _ = tiles.shape
    slices = TILE_K // format_of(tiles).block // 4
    words = _pad(codes, len(rows), k_tiles * _ROW_BYTES).view(torch.int32)
    scales = _pad(scales, len(rows), k_tiles * slices * 4)

    by_parity = torch.stack(_swap_nibbles(words[:, 0::2], words[:, 1::2]), dim=-1).view(torch.uint8)
    blocks = by_parity.view(groups, GROUP_ROWS, k_tiles, 8, 2, 2, 2).permute(0, 2, 1, 3, 6, 4, 5)
    tiles[..., :_CODE_BYTES] = _swizzle(blocks.reshape(groups, k_tiles, GROUP_ROWS, _ROW_BYTES)).flatten(2)
    tiles[..., _CODE_BYTES:] = scales.view(groups, 4, 8, k_tiles, slices, 4).permute(0, 3, 4, 2, 1, 5).flatten(2)

    nonzero = (words & 0x77777777).view(len(rows), scales.shape[1], -1).ne(0).any(-1)
    rows[:, 1] = (scales * nonzero).amax(1)


def _unpack_in_torch(codes: Tensor, scales: Tensor, tiles: Tensor, rows: Tensor) -> None:
    groups, k_tiles, _ = tiles.shape
    blocks = _swizzle(tiles[..., :_CODE_BYTES].unflatten(2, (GROUP_ROWS, _ROW_BYTES)))
    by_parity = blocks.view(groups, k_tiles, GROUP_ROWS, 8, 2, 2, 2).permute(0, 2, 1, 3, 5, 6, 4)
    words = by_parity.reshape(len(rows), k_tiles * _ROW_BYTES).view(torch.int32)
    all_codes = torch.stack(_swap_nibbles(words[:, 0::2], words[:, 1::2]), dim=-1).view(torch.uint8).flatten(1)
    all_scales = tiles[..., _CODE_BYTES:].unflatten(2, (-1, 8, 4, 4)).permute(0, 4, 3, 1, 2, 5).reshape(len(rows), -1)
    for part, padded in ((codes, all_codes), (scales, all_scales)):
        part.copy_(padded[: len(part), : part.shape[1]])


@torch.library.register_fake("tcgen_ops::pack")
@torch.library.register_fake("tcgen_ops::unpack")
def _(codes: Tensor, scales: Tensor, tiles: Tensor, rows: Tensor) -> None:
    pass


def tensor_scales(rows: Tensor) -> Tensor:
    return rows[:, 0].view(torch.float32)


def divides(rows: Tensor) -> Tensor:
    return rows[:, 1] & _DIVIDES_BIT != 0
