"""A decoder's mixture of experts from its norm on, for inference. As in `fused`, plain PyTorch defines each result."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.ops import fused
from tcgen_ops.ops.grouped import combine, route
from tcgen_ops.ops.library import native

# The kernels' limits, from csrc/fused/kernels.h.
_MAX_ROUTED_TOKENS, _MAX_ROUTED_EXPERTS, _MAX_TOP_K = 64, 256, 32
_MAX_SCORED_ROW, _MAX_MIXED_EXPERTS = 8192, 16
_FEW_TOKENS = 8  # Up to here the CTAs of `score_experts` run at once on a large card.
_UNSORTED_TOKENS = 2  # At 4, grouped GEMMs won on an H100 with the shapes of Qwen3-30B-A3B and gpt-oss-20b.


class Gate(NamedTuple):
    """One of `fused.ACTIVATIONS`; or "clamped", gpt-oss's, whose gate and up rows alternate."""

    activation: str
    alpha: float = 0.0
    limit: float = 0.0

    def of_layer(self, x: Tensor, layer: fused.Packed, offsets: Tensor) -> Tensor:
        """Of what `grouped_linear` gives."""
        if self.activation != "clamped":
            return fused.gated_linear(x, layer, self.activation, offsets)
        x = fused.project(x, layer, offsets)
        gates, ups = x[..., ::2].clamp(max=self.limit), x[..., 1::2].clamp(-self.limit, self.limit)
        return (ups + 1) * (gates * torch.sigmoid(gates * self.alpha))


class Experts(NamedTuple):
    """`down(gate(up(x)))` for each of a token's `top_k` experts. The layers' tensors have a dimension of experts."""

    up: fused.Packed
    down: fused.Packed
    gate: Gate
    top_k: int
    normalize: bool
    """Whether a token's softmax weights add up to one over its chosen experts, rather than over all."""


def score_experts(x: Tensor, norm: fused.Norm, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """RMSNorm of `[tokens, width]`, and a router's logits for that."""
    experts, width = weight.shape
    few = 0 < len(x) <= _FEW_TOKENS and experts <= _MAX_ROUTED_EXPERTS and width <= _MAX_SCORED_ROW
    if few and norm.plain and fused.fits(x):
        return native.score_experts.default(x, norm.weight, norm.epsilon, weight, bias)
    x = fused.add_rms_norm(x, None, norm)
    return x, F.linear(x, weight, bias)


def choose_experts(x: Tensor, logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sends each row of `x` to the `top_k` experts with the highest logits; among equals, to the first.

    Returns the rows sorted by expert and their offsets, for `grouped_linear`; then the places and softmax weights that
    `combine` takes.
    """
    tokens, experts = logits.shape
    if fused.fits(x) and 0 < tokens <= _MAX_ROUTED_TOKENS and experts <= _MAX_ROUTED_EXPERTS and top_k <= _MAX_TOP_K:
        return native.choose_experts.default(x, logits, top_k, normalize)
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)
    if normalize:
        weights /= weights.sum(-1, keepdim=True)
    offsets, sources, places = route(chosen, experts)
    return x.index_select(0, sources), offsets, places, weights.to(x.dtype)


def run_sorted(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The weighted sum of each token's experts, by grouped GEMMs, which read an expert once for all its tokens."""
    rows, offsets, places, weights = choose_experts(x, logits, experts.top_k, experts.normalize)
    hidden = experts.gate.of_layer(rows, experts.up, offsets)
    return combine(fused.project(hidden, experts.down, offsets), places, weights)


def needs_no_sorting(x: Tensor, logits: Tensor, experts: Experts) -> bool:
    """Whether `add_unsorted` has kernels for these tokens, and they are too few to share many experts."""
    (tokens, count), up, down = logits.shape, experts.up, experts.down
    return (
        fused.fits(x)
        and 0 < tokens <= _UNSORTED_TOKENS
        and count <= _MAX_ROUTED_EXPERTS
        and experts.top_k <= _MAX_MIXED_EXPERTS
        and down.in_features % 16 == 0
        and up.tiles.shape[-1] == down.tiles.shape[-1]
    )


def add_unsorted(total: Tensor, x: Tensor, logits: Tensor, experts: Experts) -> None:
    """`total += run_sorted(...)` on a GPU, in two kernels that read an expert once for each of its tokens."""
    up, down, gate, *choice = experts
    native.add_experts.default(total, x, logits, *choice, *up[:3], *down[:3], down.in_features, *gate)


@torch.library.register_fake("tcgen_ops::score_experts")
def _(x: Tensor, norm_weight: Tensor, epsilon: float, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], weight.shape[0])


@torch.library.register_fake("tcgen_ops::choose_experts")
def _(x: Tensor, logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, ...]:
    tokens, experts = logits.shape
    offsets, places = x.new_empty(experts + 1, dtype=torch.int32), x.new_empty(tokens, top_k, dtype=torch.int32)
    return x.new_empty(tokens * top_k, x.shape[-1]), offsets, places, x.new_empty(tokens, top_k)


@torch.library.register_fake("tcgen_ops::add_experts")
def _(*_: Any) -> None:
    return None
