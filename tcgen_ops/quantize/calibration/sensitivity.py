"""How much the model's predictions depend on each layer's outputs, measured by a backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcgen_ops.quantize.calibration.blocks import Call
from tcgen_ops.quantize.calibration.rounding import OutputMoment
from tcgen_ops.quantize.calibration.sampling import draw
from tcgen_ops.quantize.calibration.stages import Stage, arguments

_SEGMENT_ROWS = 768


class Sensitivity(NamedTuple):
    """Of one stage, in the original model."""

    rows: Tensor
    moments: Tensor
    """With `rows`, an `OutputMoment`."""
    first_token: Tensor
    """How many times an ordinary token a window's first one counts. Models park their attention on it."""
    input_power: Tensor
    input_amax: Tensor
    input_curvature: Tensor
    """What an error in each input costs, up to a factor."""

    def outputs(self) -> OutputMoment:
        return OutputMoment(self.rows, self.moments)


def fisher_loss(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A loss whose gradients' second moment is the curvature of the KL divergence from this model."""
    return F.cross_entropy(logits.flatten(0, 1).float(), draw(logits.detach(), generator).flatten(), reduction="sum")


def _segments(stage: Stage, device: torch.device) -> Tensor:
    """Rows at the same place in their matrices belong together: a head's queries, keys and values; gate and up."""
    places = torch.cat([torch.arange(m.out_features, device="cpu").double() / m.out_features for m in stage.matrices])
    count = -(-len(places) // _SEGMENT_ROWS)
    padding = torch.arange(len(places), len(places) + -len(places) % count, device="cpu")
    return torch.cat([places.argsort(stable=True), padding]).view(count, -1).to(device)


class _Sums:
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.rows = _segments(stage, device)
        self.moments = torch.zeros(*self.rows.shape, self.rows.shape[1], device=device)
        self.gradient_power = torch.zeros(2, device=device)  # first tokens, then the others
        self.input_power = torch.zeros(2, stage.matrices[0].in_features, device=device)
        self.input_amax = torch.zeros_like(self.input_power[0])
        self.input_curvature = torch.zeros_like(self.input_amax)

    def add(self, x: Tensor, input_gradient: Tensor, gradient: Tensor) -> None:
        """All are `[windows, tokens, channels]`."""
        power = gradient.square().sum(-1, keepdim=True)
        for total, values in ((self.gradient_power[:, None], power), (self.input_power, x.square())):
            total[0] += values[:, 0].sum(0)
            total[1] += values[:, 1:].sum((0, 1))
        self.input_amax = self.input_amax.maximum(x.abs().amax((0, 1)))
        # Gradients are heavy-tailed. Counting a token by the root of its cost gives a steadier estimate.
        weights = (x.square().sum(-1, keepdim=True) / power).pow(0.25).nan_to_num(0.0, 0.0)
        self.input_curvature += (input_gradient * weights).square_().sum((0, 1))
        padded = F.pad((gradient * weights).flatten(0, 1), (0, self.rows.numel() - gradient.shape[-1]))
        by_segment = padded.T.contiguous()[self.rows]
        self.moments.baddbmm_(by_segment, by_segment.mT)

    def result(self, length: int) -> Sensitivity:
        first_token = (self.gradient_power[0] / self.gradient_power[1] * (length - 1)).nan_to_num(1.0).clamp(max=length)
        power = first_token * self.input_power[0] + self.input_power[1]
        found = self.rows, self.moments, first_token, power, self.input_amax, self.input_curvature
        return Sensitivity(*(t.cpu() for t in found))


def measure(
    block: nn.Module, stages: Sequence[Stage], calls: Sequence[Call], inputs: Sequence[Tensor], gradients: list[Tensor]
) -> dict[str, Sensitivity]:
    """By `Stage.module`. Turns `gradients`, one for each batch, from those of the block's output to its input's."""
    device = next(block.parameters()).device
    sums = {stage: _Sums(stage, device) for stage in stages if not stage.has_experts}
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        seen[name] = arguments(args, kwargs)[0].requires_grad_(), output.requires_grad_()
        return output.clone()  # The model may change it in place.

    with ExitStack() as stack:
        for name in (matrix.module for stage in sums for matrix in stage.matrices):
            stack.enter_context(
                block.get_submodule(name).register_forward_hook(partial(record, name), with_kwargs=True)
            )
        for batch, (call, hidden) in enumerate(zip(calls, inputs, strict=True)):
            with torch.enable_grad():
                hidden = hidden.to(device).float().requires_grad_()
                output = call(block, hidden.clone())
            wanted = [hidden, *(tensor for pair in seen.values() for tensor in pair)]
            of_input, *rest = torch.autograd.grad(output, wanted, gradients[batch].to(device), materialize_grads=True)
            gradients[batch] = of_input.cpu()
            at_input, at_output = (dict(zip(seen, rest[side::2], strict=True)) for side in range(2))
            for stage, total in sums.items():
                gradient = torch.cat([at_output[matrix.module] for matrix in stage.matrices], -1)
                found = seen[stage.module][0].detach(), at_input[stage.module], gradient
                total.add(*(tensor.reshape(*hidden.shape[:2], -1) for tensor in found))
    return {stage.module: total.result(inputs[0].shape[1]) for stage, total in sums.items()}
