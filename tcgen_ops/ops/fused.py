"""What lies between a decoder's GEMMs, for inference.

Each operator is first given in plain PyTorch, which defines its result and runs wherever no kernel fits. None waits for
the device, so all can be captured in a graph.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.ops.grouped import grouped_linear
from tcgen_ops.ops.layout import GROUP_ROWS
from tcgen_ops.ops.library import native
from tcgen_ops.ops.matmul import has_kernel_for, linear
from tcgen_ops.ops.plans import card

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
# The kernels' limits, from csrc/fused/kernels.h.
_MAX_NORMALIZED = 32768
_HEAD_DIMS = (64, 128)


class Packed(NamedTuple):
    """The operands of `linear` after its input."""

    tiles: Tensor
    rows: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    activation_bits: int


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Heads(NamedTuple):
    """One layer's cache `[batch, key heads, capacity, head_dim]`, and what queries and keys go through."""

    keys: Tensor
    values: Tensor
    cos: Tensor
    """`[capacity, head_dim]`, as is `sin`."""
    sin: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    epsilon: float = 0.0
    sinks: Tensor | None = None
    """`[query heads]`: one more score in each softmax, which has no value."""


def fits(x: Tensor, multiple: int = 8) -> bool:
    """Whether the kernels take `x`, given that they need its last dimension to be such a multiple."""
    return x.is_cuda and x.element_size() == 2 and x.shape[-1] % multiple == 0 and has_kernel_for(x)


@cache
def _is_hopper(device: torch.device) -> bool:
    return card(device).sm == 90 and card(device).native


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    """RMSNorm of `x`; or of `residual`, after `x` is added to it in place."""
    if fits(x) and x.shape[-1] <= _MAX_NORMALIZED:
        return native.add_rms_norm.default(x, residual, *norm)
    wide = (x if residual is None else residual.add_(x)).float()
    return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)).to(x.dtype)


def gate(x: Tensor, activation: str) -> Tensor:
    """`activation(first half) * second half` of the last dimension."""
    if fits(x, 16):
        return native.gate.default(x, activation)
    gates, ups = x.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gates) * ups


def project(x: Tensor, layer: Packed, offsets: Tensor | None = None) -> Tensor:
    """`linear`, or with `offsets` `grouped_linear`."""
    return linear(x, *layer) if offsets is None else grouped_linear(x, *layer[:3], offsets, *layer[3:])


def _gates_in_epilogue(x: Tensor, layer: Packed) -> bool:
    return fits(x, 1) and layer.out_features % (2 * GROUP_ROWS) == 0


def gated_linear(x: Tensor, layer: Packed, activation: str, offsets: Tensor | None = None) -> Tensor:
    """`gate` of `project`, in the GEMM's epilogue."""
    if _gates_in_epilogue(x, layer):
        return native.gated_linear.default(x, *layer, offsets, activation, "")
    return gate(project(x, layer, offsets), activation)


def norm_linear(x: Tensor, residual: Tensor | None, norm: Norm, layer: Packed, activation: str = "") -> Tensor:
    """`linear` or `gated_linear` of `add_rms_norm`. If the GEMM wants 8-bit input, the norm's kernel rounds it."""
    if fits(x) and x.shape[-1] <= _MAX_NORMALIZED and (not activation or _gates_in_epilogue(x, layer)):
        return native.norm_linear.default(x, *layer, residual, *norm, activation)
    x = add_rms_norm(x, residual, norm)
    return gated_linear(x, layer, activation) if activation else linear(x, *layer)


def add_linear(total: Tensor, x: Tensor, layer: Packed) -> None:
    """Add `linear` of `x` to `total`, in the GEMM's epilogue."""
    if fits(total):
        native.add_linear.default(x, *layer, total, "")
    else:
        total += linear(x, *layer)


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    _, kv_heads, _, head_dim = heads.keys.shape
    by_head = qkv.unflatten(-1, (-1, head_dim)).transpose(1, 2)
    return by_head.split([by_head.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)


def _rotate(x: Tensor, weight: Tensor | None, heads: Heads, positions: Tensor) -> Tensor:
    if weight is not None:
        x = add_rms_norm(x.contiguous(), None, Norm(weight, heads.epsilon))
    first, second = x.chunk(2, dim=-1)
    return x * heads.cos[positions] + torch.cat([-second, first], dim=-1) * heads.sin[positions]


def _with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)


def attend_prompt(qkv: Tensor, heads: Heads, scale: float, window: int = 0) -> Tensor:
    """Causal attention over `[batch, tokens, queries + keys + values]`, which it overwrites. Fills the cache's start.

    A query sees `window` tokens, its own included; with 0, all.
    """
    tokens, head_dim = qkv.shape[1], heads.keys.shape[-1]
    has_kernel = fits(qkv) and head_dim in _HEAD_DIMS
    if has_kernel and _is_hopper(qkv.device):
        return native.attend_prompt.default(qkv, *heads, scale, window)
    queries, new_keys, new_values = _split_heads(qkv, heads)
    keys, values = heads.keys[:, :, :tokens], heads.values[:, :, :tokens]
    if has_kernel:
        native.rotate_prompt.default(qkv, *heads)
    else:
        positions = torch.arange(tokens, device=qkv.device)
        queries = _rotate(queries, heads.q_norm, heads, positions)
        keys.copy_(_rotate(new_keys, heads.k_norm, heads, positions))
        values.copy_(new_values)

    mask = None
    if 0 < window < tokens or heads.sinks is not None:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=qkv.device).tril_().triu_(1 - (window or tokens))
        if heads.sinks is not None:  # As one more token, of zeros, whose score the mask supplies.
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            mask = _with_sinks(mask.to(qkv.dtype).log().expand(1, len(heads.sinks), -1, -1), heads.sinks.view(-1, 1, 1))
    if has_kernel and mask is None and torch.cuda.get_device_capability(qkv.device) >= (8, 0):
        # Left to choose, torch may take cuDNN, which stalls to make a plan for every new length.
        flash = torch.ops.aten._scaled_dot_product_flash_attention.default
        out = flash(queries, keys, values, is_causal=True, scale=scale)[0]
    else:
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
        out = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=scale)
    return out.transpose(1, 2).flatten(2)


def attend_step(
    qkv: Tensor, heads: Heads, positions: Tensor, counters: Tensor, scale: float, window: int = 0
) -> Tensor:
    """`attend_prompt` for one more token of each sequence, which goes to its place of `positions` in the cache.

    `counters` is int32 `[batch, query heads]`, zero before and after, through which the kernel's CTAs meet.
    """
    batch, kv_heads, capacity, head_dim = heads.keys.shape
    if fits(qkv) and head_dim in _HEAD_DIMS:
        return native.attend_step.default(qkv, *heads, positions, counters, scale, window)
    queries, keys, values = _split_heads(qkv, heads)
    at = positions.view(batch, 1, 1)
    slots = at[..., None].expand_as(keys)
    heads.keys.scatter_(2, slots, _rotate(keys, heads.k_norm, heads, at))
    heads.values.scatter_(2, slots, values)
    queries = _rotate(queries, heads.q_norm, heads, at).reshape(batch, kv_heads, -1, head_dim)
    age = at - torch.arange(capacity, device=qkv.device)
    unseen = (age < 0) | (age >= (window or capacity))
    scores = (queries.float() @ heads.keys.float().mT * scale).masked_fill(unseen[:, :, None], -torch.inf)
    if heads.sinks is not None:
        scores = _with_sinks(scores, heads.sinks.view(kv_heads, -1, 1))
    # Whatever the unused places hold, it must not reach the sum, even with a weight of zero.
    out = scores.softmax(-1)[..., :capacity] @ heads.values.float().masked_fill(unseen[..., None], 0)
    return out.to(qkv.dtype).view(batch, 1, -1)


def _fake_linear(x: Tensor, n: int, activation: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], n // 2 if activation else n)


def _fake_attention(qkv: Tensor, keys: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] - 2 * keys.shape[1] * keys.shape[3])


_FAKES: dict[str, Callable[..., Any]] = {
    "add_rms_norm": lambda x, *_: x.new_empty(x.shape),
    "gate": lambda x, _: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    "norm_linear": lambda x, *rest: _fake_linear(x, rest[3], activation=rest[-1]),
    "gated_linear": lambda x, *rest: _fake_linear(x, rest[3], activation=rest[-2]),
    "add_linear": lambda *_: None,
    "rotate_prompt": lambda *_: None,
    "attend_prompt": _fake_attention,
    "attend_step": _fake_attention,
}
for _name, _fake in _FAKES.items():
    torch.library.register_fake(f"tcgen_ops::{_name}", _fake)
