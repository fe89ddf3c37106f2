"""Quantizes one stage from what the original block and the partly quantized one give it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops import formats
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.nn.experts import Activation
from tcgen_ops.quantize.calibration.refit import Refit
from tcgen_ops.quantize.calibration.rounding import round_matrix, with_floor
from tcgen_ops.quantize.calibration.sensitivity import Sensitivity
from tcgen_ops.quantize.calibration.stages import Stage
from tcgen_ops.quantize.calibration.streams import Stream
from tcgen_ops.quantize.selection import Matrix

# Each expert is also shown as many unrouted tokens as it has inputs, which count this much beside routed ones.
_UNROUTED_WEIGHT = 0.1


@dataclass(frozen=True)
class Fitted:
    weight: QuantizedWeight
    input_scale: Tensor


def fit_layers(
    stage: Stage,
    original: Stream,
    quantized: Stream,
    sensitivity: Sensitivity,
    row_factors: Mapping[Matrix, Tensor],
    length: int,
    format: Format,
) -> dict[Matrix, Fitted]:
    weight = torch.cat(stage.weight(original.block))
    refit, amax = Refit(weight), weight.new_zeros(())
    pairs = zip(original.inputs(stage), quantized.inputs(stage), strict=True)
    for batch, (((exact, *_), exact_residual), ((x, *_), residual)) in enumerate(pairs):
        exact, x = exact.flatten(0, -2), x.flatten(0, -2)
        amax = amax.maximum(x.abs().max())
        weights, drift = torch.ones_like(x[:, :1]), None
        if exact_residual is not None and residual is not None:
            # The next norm divides an error by the size of the stream.
            sizes = with_floor(exact_residual.square().mean(-1).flatten())[:, None]
            weights = sizes.median() / sizes
            drift = (exact_residual - residual).flatten(0, -2) / stage.gain
        weights[::length] = sensitivity.first_token
        roots = weights.sqrt()
        refit.add(batch % 2, x * roots, (exact - x).mul_(roots), None if drift is None else drift * roots)

    outputs = sensitivity.outputs().scaled(
        torch.cat([row_factors.get(m, weight.new_ones(m.out_features)) for m in stage.matrices])
    )
    whole = round_matrix(*refit.solve(with_floor(outputs.diagonal(len(weight)))), outputs, format)
    fitted, start = {}, 0
    for matrix in stage.matrices:
        fitted[matrix] = Fitted(
            whole.take_rows(slice(start, start + matrix.out_features)), formats.global_scale_for(amax)
        )
        start += matrix.out_features
    return fitted


def fit_experts(stage: Stage, quantized: Stream, format: Format) -> dict[Matrix, Fitted]:
    """GPTQ alone: the two models route differently, so there are no outputs to refit to."""
    block = quantized.block
    experts, count = block.get_submodule(stage.module), len({matrix.expert for matrix in stage.matrices})
    batches = [_routed(count, *arguments[:3]) for arguments, _ in quantized.inputs(stage)]
    hidden, shares = (torch.cat(parts) for parts in zip(*batches, strict=True))
    if not hidden.isfinite().all():
        raise ValueError("its inputs are not finite on the calibration text")
    unrouted = hidden[:: max(1, len(hidden) // hidden.shape[1])]
    prior = (shares.square().sum() / shares.count_nonzero() * _UNROUTED_WEIGHT).nan_to_num(1.0).sqrt()
    dense = dict(zip(stage.matrices, stage.weight(block), strict=True))
    weights, amaxes = {}, {matrix.parameter: hidden.new_zeros(()) for matrix in stage.matrices}
    for expert in range(count):
        chosen = shares[:, expert] != 0
        x = torch.cat([hidden[chosen], unrouted])
        roots = torch.cat([shares[chosen, expert], prior.expand(len(unrouted))])[:, None]
        own = (matrix for matrix in stage.matrices if matrix.expert == expert)
        for matrix in sorted(own, key=lambda matrix: matrix.parameter == "down_proj"):
            amaxes[matrix.parameter] = amaxes[matrix.parameter].maximum(x.abs().max())
            weighted = x * roots
            weights[matrix] = round_matrix(dense[matrix], weighted.T @ weighted, None, format)
            if matrix.parameter != "down_proj":
                bias = getattr(experts, f"{matrix.parameter}_bias", None)
                x = Activation(experts)(
                    F.linear(x, weights[matrix].dequantize(), None if bias is None else bias[expert])
                )
    # Engines keep one input scale for all experts.
    return {m: Fitted(weight, formats.global_scale_for(amaxes[m.parameter])) for m, weight in weights.items()}


def _routed(
    count: int, hidden: Tensor, index: Tensor | None = None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The tokens, and `[tokens, experts]`: how much of each expert's output a token takes."""
    hidden = hidden.flatten(0, -2)
    if index is None or weights is None:
        # As in Llama 4: each expert has a copy of every token, already scaled, so zero where it is not chosen.
        index = torch.arange(count, device=hidden.device).repeat_interleave(len(hidden) // count)[:, None]
        used = hidden.any(-1)
        hidden, index = hidden[used], index[used]
        weights = torch.ones_like(index)
    return hidden, hidden.new_zeros(len(hidden), count).scatter_(1, index.long(), weights.float())
