"""Moves a factor for each channel from a layer's input into its weights, where that keeps the block's function."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tcgen_ops.quantize import wiring
from tcgen_ops.quantize.calibration.rounding import with_floor
from tcgen_ops.quantize.calibration.sensitivity import Sensitivity
from tcgen_ops.quantize.calibration.stages import Probe, Stage
from tcgen_ops.quantize.selection import Matrix

# Architectures whose blocks share nothing but the residual stream, so that a check of one block covers the model.
FOLDABLE = frozenset(
    [
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_oss",
        "granite",
        "llama",
        "ministral",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    ]
)
_MAX_FACTOR = 16.0


class _Fold:
    """Divides what produces a stage's input, a norm or a matrix, by `factors`, and multiplies the stage's columns."""

    def __init__(self, block: nn.Module, stage: Stage, source: str | wiring.Rows) -> None:
        self.consumers = stage.weight(block)
        self.matrix = None if isinstance(source, str) else source.matrix
        self.module = source if isinstance(source, str) else source.matrix.module
        self.parameters = dict(block.get_submodule(self.module).named_parameters(self.module, recurse=False))
        width = stage.matrices[0].in_features
        self.index = (torch.arange(width) if isinstance(source, str) else source.index).to(self.consumers[0].device)
        self.channels = width if self.matrix is None else self.matrix.out_features

    def apply(self, factors: Tensor) -> None:
        for weight in self.consumers:
            weight *= factors[self.index]
        for parameter in self.parameters.values():
            if self.matrix is not None and parameter.dim() == 2:
                self.matrix.view(parameter).div_(factors[:, None])
            else:
                parameter.div_(factors)

    def keeps_function(self, block: nn.Module, probe: Probe, expected: Tensor) -> bool:
        """Tries wild powers of two, under which a true fold changes no rounding, and which can be undone exactly."""
        exponents = torch.randint(-8, 9, (self.channels,), generator=torch.Generator().manual_seed(0), device="cpu")
        factors = self.only_used(torch.exp2(exponents.float()).to(self.index.device))
        self.apply(factors)
        same = torch.allclose(probe(block), expected, rtol=1e-6, atol=0)
        self.apply(1 / factors)
        return same

    def only_used(self, factors: Tensor) -> Tensor:
        return torch.ones_like(factors).index_put_((self.index,), factors[self.index])

    def balancing_factors(self, sensitivity: Sensitivity) -> Tensor:
        """Makes each input as large as the cost of an error in it, which is best for rounding it and its column."""

        def per_channel(values: Tensor, reduce: str) -> Tensor:
            # On the CPU, where the order of a sum is fixed.
            reduced = torch.zeros(self.channels, device="cpu").scatter_reduce(0, self.index.cpu(), values.cpu(), reduce)
            return reduced.to(values)

        power, cost = (
            with_floor(per_channel(values, "sum")) for values in (sensitivity.input_power, sensitivity.input_curvature)
        )
        logs = (power.log() - cost.log()) / 4
        factors = (logs - logs[self.index].mean()).exp().clamp(1 / _MAX_FACTOR, _MAX_FACTOR)
        # No input grows past the largest there was, so that a model that fits fp16 still does.
        amax = per_channel(sensitivity.input_amax, "amax")
        return self.only_used(factors.maximum((amax / amax.max()).nan_to_num(0.0)))


def fold(
    block: nn.Module,
    stages: Sequence[Stage],
    sensitivities: Mapping[str, Sensitivity],
    probe: Probe,
    dtypes: Mapping[str, torch.dtype],
) -> tuple[dict[str, Tensor], dict[Matrix, Tensor]]:
    """Changes `block`. Returns the dense parameters that changed, and what each matrix's rows were divided by.

    `dtypes` has those in which the parameters will be stored.
    """
    expected, quantized = probe(block), {matrix for stage in stages for matrix in stage.matrices}
    folds = {}
    for stage in (stage for stage in stages if not stage.has_experts):
        rows = [rows for rows in wiring.rows_before(block, stage.matrices[0])[:1] if rows.matrix in quantized]
        if source := wiring.norm_before(block, stage.matrices[0]) or next(iter(rows), None):
            candidate = _Fold(block, stage, source)
            if candidate.keeps_function(block, probe, expected):
                folds[candidate] = candidate.balancing_factors(sensitivities[stage.module])

    changed, row_factors = {}, {}
    for each, factors in folds.items():
        if each.matrix is None:
            # Only factors that the stored gain can express exactly.
            gain = each.parameters[key := f"{each.module}.weight"]
            factors = gain / (gain / factors).to(dtypes[key])
            factors = factors.where(factors.isfinite() & (factors > 0), 1.0)
        else:
            row_factors[each.matrix] = factors
        each.apply(factors)
        for key, parameter in each.parameters.items():
            if parameter.dim() == 1:
                changed[key] = parameter.to(dtypes[key], copy=True)
                parameter.copy_(changed[key])
    return changed, row_factors
