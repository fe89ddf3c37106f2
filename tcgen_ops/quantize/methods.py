"""What a quantization method is given and what it hands back; and the simplest one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tcgen_ops import formats, ops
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


def round_to_nearest(job: Job) -> Iterator[Result]:
    for group in job.groups:
        weights = [job.read(matrix) for matrix in group]
        scale = formats.global_scale_for(shared_amax(group, weights))
        yield Result({m: ops.quantize(w, job.format, scale) for m, w in zip(group, weights, strict=True)})


METHODS: dict[str, Method] = {"rtn": round_to_nearest}
DEFAULT_METHOD = "rtn"


def get_method(method: str | Method) -> Method:
    if callable(method):
        return method
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]


def run(method: Method, job: Job) -> Iterator[Result]:
    """`method`'s results, with an error at the end unless they cover the job."""
    waiting = dict.fromkeys(matrix for group in job.groups for matrix in group)
    for result in method(job):
        for matrix in result.weights:
            del waiting[matrix]
        yield result
    if waiting:
        raise RuntimeError(f"the quantization method gave no weights for {next(iter(waiting)).name}")
