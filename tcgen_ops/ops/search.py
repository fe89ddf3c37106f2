"""The search for each block's best scale: csrc/quantize/search.h, and its reference in plain PyTorch."""

import torch
from torch import Tensor

from tcgen_ops import formats
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.ops.convert import NATIVE_DTYPES
from tcgen_ops.ops.library import allocates, has_kernels, native

# Distances from the absmax scale's byte, the winner of a tie first; and the range of bytes.
_CANDIDATES = {
    formats.NVFP4: ((*range(10), *range(-6, 0)), (1, 0x7E)),
    formats.MXFP4: ((0, 1, -2, -1), (0, 252)),
}


def search_global_scale(amax: Tensor) -> Tensor:
    """An NVFP4 divisor that leaves room for scales above the absmax one."""
    return formats.global_scale_for(amax, formats.TOP_SCALE_WITH_ROOM)


@allocates
def search(
    weight: Tensor, format: str | Format, global_scale: Tensor | None = None, importance: Tensor | None = None
) -> QuantizedWeight:
    """Quantize with the block scales that give the least squared error, weighted by each column's `importance`."""
    format = formats.get_format(format)
    if global_scale is None:
        global_scale = search_global_scale(formats.finite_amax(weight.detach()))
    global_scale = formats.checked_global_scale(weight, format, global_scale)
    weight = weight.detach() if weight.dtype in NATIVE_DTYPES else weight.detach().float()
    column_weights = _column_weights(weight, format, importance)
    if has_kernels(weight):
        per_row = None if global_scale is None else global_scale.reshape(-1).expand(len(weight))
        codes, scales = native.quantize(weight, per_row, column_weights)
    else:
        blocks = formats.split_blocks(weight, format)
        values, scales = search_in_torch(blocks, column_weights.diag_embed(), format, global_scale)
        codes = formats.pack_nibbles(formats.encode_e2m1(values).flatten(1))
    return QuantizedWeight(format, codes, scales, weight.shape[1], global_scale)


def _column_weights(weight: Tensor, format: Format, importance: Tensor | None) -> Tensor:
    """`[blocks, block]`, in (0, 1]: only ratios within a block count, and no column is given up altogether."""
    if importance is None:
        importance = torch.ones(weight.shape[1], device=weight.device)
    elif importance.shape != weight.shape[1:] or not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError(f"importance must be {weight.shape[1]} finite numbers, none negative")
    blocks = formats.split_blocks(importance.to(weight.device)[None], format)[0]
    return (blocks / blocks.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=1e-6).sqrt()


@allocates
def round_coupled(
    targets: Tensor, factor: Tensor, format: Format, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """FP4 values and scale bytes for float32 `[rows, block]`, aiming at the least `|(targets - values) @ factor|`.

    `factor` is lower triangular with a positive diagonal.
    """
    if has_kernels(targets):
        return native.round_coupled(targets, factor, global_scale)
    values, scales = search_in_torch(targets[:, None], factor[None], format, global_scale)
    return values[:, 0] * formats.block_steps(scales, format, global_scale), scales[:, 0]


def search_in_torch(
    blocks: Tensor, factors: Tensor, format: Format, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """E2M1 values and scale bytes for `[rows, blocks, block]`, given `factors` `[blocks, block, block]`."""
    offsets, limits = _CANDIDATES[format]
    plain = formats.absmax_scales(blocks.abs().amax(-1), format, global_scale)
    wanted = blocks / formats.block_steps(plain, format, global_scale)[..., None]
    best_values, best_scales = torch.zeros_like(blocks), plain
    least = torch.full_like(wanted[..., 0], torch.inf)
    for offset in offsets:
        scales = (plain.int() + offset).clamp(*limits).to(torch.uint8)
        steps = formats.decode_scales(scales, format) / formats.decode_scales(plain, format)
        values, errors = torch.zeros_like(wanted), torch.zeros_like(wanted)
        for i in reversed(range(format.block)):
            aim = wanted[..., i] + (errors * factors[..., i]).sum(-1) / factors[:, i, i]
            values[..., i] = formats.decode_e2m1(formats.encode_e2m1(aim / steps))
            errors[..., i] = wanted[..., i] - values[..., i] * steps
        loss = torch.einsum("rbi,bij->rbj", errors, factors).square().sum(-1)
        better, least = loss < least, torch.minimum(loss, least)
        best_values, best_scales = values.where(better[..., None], best_values), scales.where(better, best_scales)
    return best_values, best_scales


@torch.library.register_fake("tcgen_ops::round_coupled")
def _(targets: Tensor, factor: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return targets.new_empty(targets.shape), targets.new_empty(targets.shape[0], dtype=torch.uint8)
