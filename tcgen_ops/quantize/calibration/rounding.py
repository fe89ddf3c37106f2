"""Rounding a matrix so that its errors cancel where the model is sensitive.

The loss of an error `E` is `trace(E.T @ G @ E @ H)`: `H` is the second moment of the layer's inputs, and `G` that of
the gradients at its outputs. Blocks of columns are rounded in turn, each making up for those before it (GPTQ, with the
scale search inside). Bands of rows do the same through `G`. Both go from the last to the first, which takes only the
Cholesky factors and no inverse.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops import formats, ops
from tcgen_ops.formats import Format, QuantizedWeight

_BANDS = 32
_INPUT_DAMPING = 0.01
_OUTPUT_DAMPING = 0.3


@dataclass(frozen=True)
class OutputMoment:
    """`G`, kept only within segments of rows, so that it grows linearly with the layer."""

    rows: Tensor
    """`[segments, size]`: every row once, then numbers past the last row as padding."""
    moments: Tensor
    """`[segments, size, size]`."""

    def diagonal(self, count: int) -> Tensor:
        return self.moments.diagonal(0, 1, 2).flatten()[self.rows.flatten().argsort()][:count]

    def scaled(self, factors: Tensor) -> "OutputMoment":
        """For gradients that are `factors` times as large."""
        factors = F.pad(factors, (0, self.rows.numel() - len(factors)))[self.rows]
        return OutputMoment(self.rows, self.moments * factors[:, :, None] * factors[:, None])

    def to(self, device: torch.device | str) -> "OutputMoment":
        return OutputMoment(self.rows.to(device), self.moments.to(device))


def with_floor(diagonal: Tensor) -> Tensor:
    """Positive even for dead channels, and for layers that saw nothing. The median ignores huge channels."""
    alive = diagonal[diagonal > 0]
    return diagonal + (0.1 * alive.sort().values[len(alive) // 2] if len(alive) else 1.0)


def _factor(moment: Tensor, damping: float) -> Tensor:
    """The Cholesky factor of the damped moment, up to a scale."""
    diagonal = with_floor(moment.diagonal())
    largest = diagonal.max()
    # Rounding can leave a sum of squares indefinite.
    for attempt in (damping, damping * 10, damping * 1000):
        damped = moment / largest
        damped.diagonal().add_(diagonal / largest, alpha=attempt)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return factor
    raise ValueError("the calibration statistics are not finite")


class _Columns:
    """Rounds rows independently of each other, with their columns sorted by `order`."""

    def __init__(self, hessian: Tensor, cost: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.global_scale = format, global_scale
        size, cost = format.block, cost.view(-1, format.block)
        self.block_order = cost.sum(1).argsort(stable=True)
        self.order = (self.block_order[:, None] * size + cost[self.block_order].argsort(stable=True)).flatten()
        columns = _factor(hessian[self.order][:, self.order], _INPUT_DAMPING).unflatten(1, (-1, size)).transpose(0, 1)
        own = columns.unflatten(1, (-1, size)).diagonal(0, 0, 1).permute(2, 0, 1)
        self.factors = (own / own.abs().amax((1, 2), keepdim=True)).contiguous()
        self.shifts = columns @ own.double().inverse().float()

    def round(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Values and scale bytes."""
        size, errors, values, scales = self.format.block, torch.empty_like(target), [], []
        for b in reversed(range(len(self.factors))):
            own, done = slice(b * size, (b + 1) * size), slice((b + 1) * size, None)
            aim = torch.addmm(target[:, own], errors[:, done], self.shifts[b, done])
            value, scale = ops.round_coupled(aim, self.factors[b], self.format, self.global_scale)
            errors[:, own] = target[:, own] - value
            values.append(value)
            scales.append(scale)
        return torch.cat(values[::-1], 1), torch.stack(scales[::-1], 1)


def round_matrix(weight: Tensor, hessian: Tensor, outputs: OutputMoment | None, format: Format) -> QuantizedWeight:
    """`weight` is float32, and whole blocks wide."""
    n, k = weight.shape
    global_scale = ops.search_global_scale(formats.finite_amax(weight)) if format.has_tensor_scale else None
    # The loss that each weight would bring alone. The costliest go first, when most are left to make up for them.
    cost = weight.square() * hessian.diagonal()
    if outputs is not None:
        cost *= with_floor(outputs.diagonal(n))[:, None]
    columns = _Columns(hessian, cost.sum(0), format, global_scale)
    target = weight[:, columns.order]
    values, scales = columns.round(target) if outputs is None else _round_bands(target, cost.sum(1), outputs, columns)
    values, scales = values[:, columns.order.argsort()], scales[:, columns.block_order.argsort()].contiguous()
    steps = formats.block_steps(scales, format, global_scale)
    codes = formats.encode_e2m1(formats.split_blocks(values, format) / steps[..., None])
    return QuantizedWeight(format, formats.pack_nibbles(codes.flatten(1)), scales, k, global_scale)


def _round_bands(target: Tensor, cost: Tensor, outputs: OutputMoment, columns: _Columns) -> tuple[Tensor, Tensor]:
    n, (segments, size) = len(target), outputs.rows.shape
    order = F.pad(cost, (0, segments * size - n), value=-1.0)[outputs.rows].argsort(stable=True)
    factors = torch.stack([_factor(g[o][:, o], _OUTPUT_DAMPING) for g, o in zip(outputs.moments, order, strict=True)])
    rows = outputs.rows.gather(1, order)
    target = F.pad(target, (0, 0, 0, segments * size - n))[rows]
    values, errors = torch.empty_like(target), torch.empty_like(target)
    scales = target.new_empty(segments, size, len(columns.factors), dtype=torch.uint8)
    band = -(-size // _BANDS)
    for start in reversed(range(0, size, band)):
        own, done = slice(start, start + band), slice(start + band, None)
        shifts = torch.linalg.solve_triangular(factors[:, own, own].mT, factors[:, done, own].mT, upper=True)
        rounded = columns.round(torch.baddbmm(target[:, own], shifts, errors[:, done]).flatten(0, 1))
        values[:, own], scales[:, own] = (part.unflatten(0, (segments, -1)) for part in rounded)
        errors[:, own] = target[:, own] - values[:, own]
    back = rows.flatten().argsort()[:n]
    return values.flatten(0, 1)[back], scales.flatten(0, 1)[back]
