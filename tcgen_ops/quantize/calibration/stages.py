"""The order in which a block uses its matrices, and which of them add to the residual stream, found by running it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from tcgen_ops.quantize.selection import Matrix

Probe = Callable[[nn.Module], Tensor]
"""Runs a block on a few tokens."""


@dataclass(frozen=True)
class Stage:
    """Linear layers that share an input and a tensor scale, or all matrices of one experts module."""

    matrices: tuple[Matrix, ...]
    """Named as in the block."""
    residual: str | None = None
    """If the layer's output is added to the residual stream: the module that last took that stream as its input."""
    gain: float = 1.0
    """The factor with which it is added."""

    @property
    def module(self) -> str:
        return self.matrices[0].module

    @property
    def has_experts(self) -> bool:
        return self.matrices[0].expert is not None

    def weight(self, block: nn.Module) -> list[Tensor]:
        return [matrix.view(block.get_parameter(matrix.key)) for matrix in self.matrices]


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *kwargs.values()]


def trace(block: nn.Module, groups: Sequence[tuple[Matrix, ...]], probe: Probe, tokens: int) -> list[Stage]:
    """Leaves out a group unless its layers run once, on one input, with a row for each of the probe's `tokens`."""
    members: dict[str, list[Matrix]] = defaultdict(list)
    for group in groups:
        members[group[0].module] += group
    layers = {matrix.module for group in groups for matrix in group}
    norms = [name for name, child in block.named_children() if "norm" in type(child).__name__.lower()]
    events: list[tuple[str, Tensor, Any]] = []

    def record(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        events.append((name, arguments(args, kwargs)[0], output))

    with ExitStack() as stack:
        for name in (*layers, *norms):
            stack.enter_context(
                block.get_submodule(name).register_forward_hook(partial(record, name), with_kwargs=True)
            )
        result = probe(block)

    stages = []
    for at, (name, x, y) in enumerate(events):
        if name not in members:
            continue
        stage = Stage(tuple(members[name]))
        modules = {matrix.module for matrix in stage.matrices}
        inputs = [seen for module, seen, _ in events if module in modules]
        if len(inputs) != len(modules) or any(seen is not x for seen in inputs):
            continue
        if stage.has_experts:
            stages.append(stage)
        elif x.shape[:-1].numel() == tokens:
            before = next((event for event in reversed(events[:at]) if event[0] in norms), None)
            after = next((seen for module, seen, _ in events[at:] if module in norms), result)
            if before and len(modules) == 1 and (gain := _gain(before[1], y, after)):
                stage = replace(stage, residual=before[0], gain=gain)
            stages.append(stage)
    return stages


def _gain(before: Tensor, added: Tensor, after: Tensor) -> float | None:
    """The number for which `after = before + gain * added`, if there is one."""
    if not before.numel() == added.numel() == after.numel():
        return None
    change, added = after.flatten() - before.flatten(), added.flatten()
    gain = (change * added).sum() / added.square().sum()
    return float(gain) if (change - gain * added).norm() < 1e-3 * change.norm() else None
