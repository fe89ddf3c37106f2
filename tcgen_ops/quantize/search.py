"""The `search` method: the best scale for each block, with the size of each input guessed from the weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tcgen_ops import ops
from tcgen_ops.quantize import wiring
from tcgen_ops.quantize.job import Job, Result, shared_amax
from tcgen_ops.quantize.selection import Matrix

# Bounds the float32 copy of a matrix.
_BAND_WEIGHTS = 1 << 24


def search_scales(job: Job) -> Iterator[Result]:
    output_power: dict[Matrix, Tensor] = {}
    for group in job.groups:
        weights = [job.read(matrix) for matrix in group]
        scale = ops.search_global_scale(shared_amax(group, weights))
        power = _input_power(job, group[0], output_power, weights[0].device)
        quantized = {}
        for matrix, weight in zip(group, weights, strict=True):
            own = power if len(power) == matrix.in_features else power.new_ones(matrix.in_features)
            quantized[matrix] = ops.search(weight, job.format, scale, own)
            bands = weight.split(max(1, _BAND_WEIGHTS // max(1, matrix.in_features)))
            output_power[matrix] = torch.cat([(band.float().square() * own).sum(1) for band in bands])
        yield Result(quantized)


def _input_power(job: Job, matrix: Matrix, output_power: dict[Matrix, Tensor], device: torch.device) -> Tensor:
    """The mean square of each input, up to a factor, if what a norm normalises were white noise."""
    power = torch.ones(matrix.in_features, device=device)
    if norm := wiring.norm_before(job.model, matrix):
        power = _norm_power(job, norm, power)
    for rows in wiring.rows_before(job.model, matrix):
        if rows.matrix in output_power:
            factor = output_power[rows.matrix].to(device)[rows.index]
            power = power * (factor / factor.max())
    return power if power.isfinite().all() and power.any() else torch.ones_like(power)


def _norm_power(job: Job, name: str, ones: Tensor) -> Tensor:
    """Runs the norm on alternating signs, since each kind applies its parameters in its own way."""
    norm = job.model.get_submodule(name)
    state = {key: job.read_tensor(f"{name}.{key}").to(ones) for key, _ in norm.named_parameters()}
    signs = ones.clone()
    signs[::2] = -1
    try:
        with torch.no_grad():
            return torch.func.functional_call(norm, state, torch.stack([signs, -signs])[None])[0].square().mean(0)
    except TypeError:  # A conditioned norm, as in diffusion models, needs more arguments.
        return ones
