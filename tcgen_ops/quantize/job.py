"""What a quantization method is given and what it hands back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from tcgen_ops import formats
from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.quantize.selection import Matrix


@dataclass(frozen=True)
class Job:
    """The same whether the weights are in a live model or in files."""

    model: nn.Module
    """The unquantized model. Its parameters are on the meta device when the weights are in files."""
    format: Format
    groups: Sequence[tuple[Matrix, ...]]
    """What to quantize, in model order. The matrices of a group must get one tensor scale."""
    read: Callable[[Matrix], Tensor]
    """Any matrix of the model as `[out_features, in_features]`, on the device to work on. Not to be written to."""
    read_tensor: Callable[[str], Tensor]
    """Any other parameter by its name in the model, such as a norm's gain."""
    folder: Path | None = None
    """Where the files are, for a method that runs the model."""


@dataclass(frozen=True)
class Result:
    """A part of the outcome. Yield it as soon as it is final, so that it can leave memory."""

    weights: dict[Matrix, QuantizedWeight]
    """Whole groups, and all of a module's experts before the next module's."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """New values for parameters that stay dense, such as norm gains and biases, by their names in the model."""
    input_scales: dict[Matrix, Tensor] = field(default_factory=dict)
    """NVFP4 divisors for the layers' inputs, equal within a group. Files keep them for other engines."""


Method = Callable[[Job], Iterable[Result]]


def shared_amax(group: Sequence[Matrix], weights: Sequence[Tensor]) -> Tensor:
    """The largest magnitude in a group; raises `ValueError`, naming the layer, for NaN or inf."""
    largest = []
    for matrix, weight in zip(group, weights, strict=True):
        try:
            largest.append(formats.finite_amax(weight).to(weights[0].device))
        except ValueError as error:
            raise ValueError(f"{matrix.name}: {error}") from None
    return torch.stack(largest).max()
