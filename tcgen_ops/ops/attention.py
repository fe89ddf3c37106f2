"""A decoder's rotary embedding, cache and attention. As in `fused`, plain PyTorch defines each result."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.ops.fused import Norm, add_rms_norm, fits
from tcgen_ops.ops.library import native
from tcgen_ops.ops.plans import card

_HEAD_DIMS = (64, 96, 128, 256)  # those with kernels
# Where scores or a mask must be held, a prompt goes in runs of at most so many queries and scores.
_RUN_QUERIES, _RUN_SCORES = 1024, 2**27


class Heads(NamedTuple):
    """One layer's cache `[batch, key heads, capacity, head_dim]`, and what queries, keys and scores go through."""

    keys: Tensor
    values: Tensor
    cos: Tensor
    """`[capacity, rotated dimensions]`, as is `sin`. Those are a head's first."""
    sin: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    epsilon: float = 0.0
    plus_one: bool = False
    sinks: Tensor | None = None
    """`[query heads]`: one more score in each softmax, which has no value."""
    softcap: float = 0.0
    """Of the scaled scores, unless it is 0."""


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """`cap * tanh(x / cap)`, in place."""
    return x.div_(cap).tanh_().mul_(cap) if cap else x


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm` with the result in fp32."""
    return torch.bmm(a, b, torch.float32) if a.is_cuda and a.element_size() == 2 else torch.bmm(a.float(), b.float())


@cache
def _is_hopper(device: torch.device) -> bool:
    return card(device).sm == 90 and card(device).native


def _has_kernels(qkv: Tensor, heads: Heads) -> bool:
    return fits(qkv) and heads.keys.shape[-1] in _HEAD_DIMS and heads.cos.shape[-1] % 16 == 0


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    _, kv_heads, _, head_dim = heads.keys.shape
    by_head = qkv.unflatten(-1, (-1, head_dim)).transpose(1, 2)
    return by_head.split([by_head.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)


def _rotate(x: Tensor, weight: Tensor | None, heads: Heads, positions: Tensor) -> Tensor:
    if weight is not None:
        x = add_rms_norm(x.contiguous(), None, Norm(weight, heads.epsilon, heads.plus_one))
    x, rest = x.tensor_split([heads.cos.shape[-1]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    x = x * heads.cos[positions] + torch.cat([-second, first], dim=-1) * heads.sin[positions]
    return torch.cat([x, rest], dim=-1) if rest.numel() else x


def _unseen(ages: Tensor, window: int) -> Tensor:
    return (ages < 0) | (ages >= window) if window else ages < 0


def _attend(queries: Tensor, keys: Tensor, values: Tensor, unseen: Tensor, heads: Heads, scale: float) -> Tensor:
    """With all scores held in fp32. The query heads of one key head are the rows of two matrix products."""
    rows = queries.reshape(len(keys) * keys.shape[1], -1, keys.shape[-1])
    scores = wide_product(rows, keys.flatten(0, 1).mT).view(*queries.shape[:-1], -1)
    scores = soft_cap(scores.mul_(scale), heads.softcap).masked_fill_(unseen, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
    return torch.bmm(weights.reshape(*rows.shape[:2], -1), values.flatten(0, 1)).view(queries.shape)


def _attend_in_runs(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, scale: float, window: int) -> Tensor:
    """Memory grows with the prompt's length rather than its square, and under a window so does time."""
    batch, count, tokens, _ = queries.shape
    run, holds_scores = _RUN_QUERIES, heads.softcap or heads.sinks is not None
    if holds_scores:
        run = max(1, min(run, _RUN_SCORES // (batch * count * min(tokens, (window or tokens) + run))))
    else:
        keys, values = (x.repeat_interleave(count // x.shape[1], dim=1) for x in (keys, values))
    places, outs = torch.arange(tokens, device=queries.device), []
    for start in range(0, tokens, run):
        asking, seen = slice(start, start + run), slice(max(0, start + 1 - window) if window else 0, start + run)
        operands = queries[:, :, asking], keys[:, :, seen], values[:, :, seen]
        unseen = _unseen(places[asking, None] - places[seen], window)
        outs.append(
            _attend(*operands, unseen, heads, scale)
            if holds_scores
            else F.scaled_dot_product_attention(*operands, ~unseen, scale=scale)
        )
    return torch.cat(outs, dim=2)


def attend_prompt(qkv: Tensor, heads: Heads, scale: float, window: int = 0) -> Tensor:
    """Causal attention over `[batch, tokens, queries + keys + values]`, which it overwrites. Fills the cache's start.

    A query sees `window` tokens, its own included; with 0, all.
    """
    tokens, has_kernels = qkv.shape[1], _has_kernels(qkv, heads)
    if has_kernels and _is_hopper(qkv.device):
        return native.attend_prompt.default(qkv, *heads, scale, window)
    queries, new_keys, new_values = _split_heads(qkv, heads)
    keys, values = heads.keys[:, :, :tokens], heads.values[:, :, :tokens]
    if has_kernels:
        native.rotate_prompt.default(qkv, *heads)
    else:
        positions = torch.arange(tokens, device=qkv.device)
        queries = _rotate(queries, heads.q_norm, heads, positions)
        keys.copy_(_rotate(new_keys, heads.k_norm, heads, positions))
        values.copy_(new_values)

    if 0 < window < tokens or heads.softcap or heads.sinks is not None:
        out = _attend_in_runs(queries, keys, values, heads, scale, window)
    elif has_kernels and torch.cuda.get_device_capability(qkv.device) >= (8, 0):
        # Left to choose, torch may take cuDNN, which stalls to make a plan for every new length.
        flash = torch.ops.aten._scaled_dot_product_flash_attention.default
        out = flash(queries, keys, values, is_causal=True, scale=scale)[0]
    else:
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
        out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
    return out.transpose(1, 2).flatten(2).contiguous()


def attend_step(
    qkv: Tensor, heads: Heads, positions: Tensor, counters: Tensor, scale: float, window: int = 0
) -> Tensor:
    """`attend_prompt` for one more token of each sequence, which goes to its place of `positions` in the cache.

    `counters` is int32 `[batch, query heads]`, zero before and after, through which the kernel's CTAs meet.
    """
    if _has_kernels(qkv, heads):
        return native.attend_step.default(qkv, *heads, positions, counters, scale, window)
    queries, keys, values = _split_heads(qkv, heads)
    at = positions.view(-1, 1, 1)
    slots = at[..., None].expand_as(keys)
    heads.keys.scatter_(2, slots, _rotate(keys, heads.k_norm, heads, at))
    heads.values.scatter_(2, slots, values)
    unseen = _unseen(at[..., None] - torch.arange(heads.keys.shape[2], device=qkv.device), window)
    # Whatever the unused places hold, it must not reach the sum, even with a weight of zero.
    values = heads.values.masked_fill(unseen.mT, 0)
    return _attend(_rotate(queries, heads.q_norm, heads, at), heads.keys, values, unseen, heads, scale).view(
        len(qkv), 1, -1
    )


@torch.library.register_fake("tcgen_ops::rotate_prompt")
def _(*_: Any) -> None:
    pass


@torch.library.register_fake("tcgen_ops::attend_prompt")
@torch.library.register_fake("tcgen_ops::attend_step")
def _(qkv: Tensor, keys: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] - 2 * keys.shape[1] * keys.shape[3])
