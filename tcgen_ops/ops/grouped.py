"""A mixture of experts: sorting rows by expert, one linear layer for each, and adding the results up again.

On a GPU none of it waits for the device, so it can be captured in a graph.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.ops.library import WITH_CUDA, allocates, native
from tcgen_ops.ops.matmul import autocast, has_kernel_for, input_gradient, linear, needs_grad, runs_in_bf16


@allocates
def route(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the `[tokens, k]` choices by expert, stably.

    Returns, in int32: the offsets for `grouped_linear`, the token of each sorted row, and the row of each choice.
    """
    if chosen.is_cuda and WITH_CUDA:
        return native.route(chosen.long(), experts)
    by_expert, order = chosen.flatten().clamp(0, experts - 1).sort(stable=True)
    offsets = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device), out_int32=True)
    return offsets, (order // chosen.shape[1]).int(), order.argsort().int().view(chosen.shape)


@allocates
def combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of its `[tokens, k]` places' rows times their weights."""
    if rows.is_cuda and has_kernel_for(rows) and rows.shape[1] % 8 == 0 and not needs_grad(rows, weights):
        return native.combine(rows, places, weights)
    wide = weights.to(torch.promote_types(rows.dtype, torch.float32))
    return (rows[places] * wide[..., None]).sum(1).to(rows.dtype)


@allocates
def grouped_linear(
    x: Tensor,
    tiles: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    out_features: int,
    in_features: int,
    activation_bits: int,
) -> Tensor:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` of `x` by expert `e`.

    `tiles`, `rows` and `bias` are those of `linear` with a leading dimension of experts. `offsets` is int32
    `[experts + 1]` on `x`'s device, rising from 0 to `len(x)`.
    """
    x, bias = autocast(x, bias)
    if runs_in_bf16(x, activation_bits):
        x, bias = x.bfloat16(), None if bias is None else bias.bfloat16()
        return grouped_linear(x, tiles, rows, bias, offsets, out_features, in_features, activation_bits).float()
    if x.is_cuda and has_kernel_for(x):
        return native.grouped_linear(x, tiles, rows, bias, offsets, out_features, in_features, activation_bits)
    outputs = [
        linear(x[a:b], tiles[e], rows[e], None if bias is None else bias[e], out_features, in_features, activation_bits)
        for e, (a, b) in enumerate(pairwise(offsets.tolist()))
        if b > a or e == 0  # The first expert always runs, so that an empty input has a result too.
    ]
    return torch.cat(outputs)


# An operator, so that the compiler does not trace the loop over the offsets.
@torch.library.custom_op("tcgen_ops::grouped_gradients", mutates_args=())
def _grouped_gradients(grad: Tensor, tiles: Tensor, rows: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    grad_x, grad_bias = grad.new_empty(len(grad), k), grad.new_zeros(len(tiles), grad.shape[1])
    for e, (a, b) in enumerate(pairwise(offsets.tolist())):
        if b > a:
            grad_x[a:b] = input_gradient(grad[a:b], tiles[e], rows[e], grad.shape[1], k)
            grad_bias[e] = grad[a:b].sum(0)
    return grad_x, grad_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tiles, rows, _, offsets, _, ctx.k, _ = inputs
    ctx.save_for_backward(tiles, rows, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_bias = _grouped_gradients(grad, *ctx.saved_tensors, ctx.k)
    return grad_x, None, None, grad_bias if ctx.needs_input_grad[3] else None, None, None, None, None


torch.library.register_autograd("tcgen_ops::grouped_linear", _backward, setup_context=_save)


@torch.library.register_fake("tcgen_ops::grouped_linear")
def _(
    x: Tensor, tiles: Tensor, rows: Tensor, bias: Tensor | None, offsets: Tensor, n: int, k: int, bits: int
) -> Tensor:
    return x.new_empty(x.shape[0], n)


@torch.library.register_fake("tcgen_ops::grouped_gradients")
def _(grad: Tensor, tiles: Tensor, rows: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape[0], k), grad.new_empty(tiles.shape[0], grad.shape[1])


@torch.library.register_fake("tcgen_ops::route")
def _(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets = chosen.new_empty(experts + 1, dtype=torch.int32)
    return offsets, offsets.new_empty(chosen.numel()), offsets.new_empty(chosen.shape)


@torch.library.register_fake("tcgen_ops::combine")
def _(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])
