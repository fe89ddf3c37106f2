"""How GPU kernels are timed: replays of CUDA graphs that cycle through more weights than L2 holds."""

import statistics
from collections.abc import Callable, Sequence

import torch

from tcgen_ops.ops.graphs import capture

CYCLED_BYTES = 260e6
Call = Callable[[], object]


def copies_for(weight_bytes: float) -> int:
    return max(2, int(CYCLED_BYTES // weight_bytes) + 1)


class Replay:
    """A graph of `calls`, each on its own weights, repeated until launching it no longer matters."""

    def __init__(self, calls: Sequence[Call], at_least: int = 12) -> None:
        self.calls = list(calls) * -(-at_least // len(calls))  # the graph does not keep their weights alive
        calls[0]()
        self.graph = capture(self._run)

    def _run(self) -> None:
        for call in self.calls:
            call()


def microseconds(replays: Sequence[Replay], rounds: int = 7) -> list[float]:
    """The median time per call of each. They take turns, so that heat and power limits hit all alike."""
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in replays]
    for _ in range(rounds):
        for replay, own in zip(replays, spans, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            replay.graph.replay()  # keeps the card busy while the timed one is queued
            start.record()
            replay.graph.replay()
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [
        1e3 * statistics.median(start.elapsed_time(end) for start, end in own) / len(replay.calls)
        for replay, own in zip(replays, spans, strict=True)
    ]
