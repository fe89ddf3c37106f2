"""How the benchmarks time things: kernels as `tcgen doctor --full` does, and eager calls on the host."""

import statistics
import time
from collections.abc import Sequence

import torch

from tcgen_ops.ops.timing import CYCLED_BYTES, Call, Replay, copies_for, microseconds

__all__ = [
    "CYCLED_BYTES",
    "Call",
    "Replay",
    "copies_for",
    "host_microseconds",
    "median_seconds",
    "microseconds",
    "seconds",
]


def host_microseconds(calls: Sequence[Call], rounds: int = 15, repeats: int = 100) -> list[float]:
    """The median time that the host spends on an eager call of each."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            own.append(1e6 * (time.perf_counter() - start) / repeats)
    return [statistics.median(own) for own in times]


def seconds(call: Call) -> float:
    """The wall clock around one call and the GPU work that it starts."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def median_seconds(calls: Sequence[Call], rounds: int = 5) -> list[float]:
    """`seconds` of each, after a first call. They take turns, so that other load hits all alike."""
    times = [[seconds(call) for call in calls] for _ in range(1 + rounds)]
    return [statistics.median(own[1:]) for own in zip(*times, strict=True)]
