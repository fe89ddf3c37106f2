"""Capturing CUDA graphs cheaply, and without memory growing from one to the next."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

capturing = threading.RLock()
"""Held during a capture, when torch lets no thread draw random numbers on that card."""


def _record(work: Callable[[], object], stream: torch.cuda.Stream, pool: Any = None) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would synchronise, collect garbage and empty the cache each time.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@cache
def _place(replayed_on: torch.cuda.Stream) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream to capture on, and a graph that keeps one memory pool alive for all others."""
    stream = torch.cuda.Stream(replayed_on.device)
    return stream, _record(lambda: torch.zeros(1, device=stream.device), stream)


def capture(work: Callable[[], object], device: torch.device | None = None) -> torch.cuda.CUDAGraph:
    """A graph of `work`, which has run before, to be replayed on the device's current stream.

    That stream's graphs share their memory, so results must go to tensors that exist already.
    """
    with capturing, torch.cuda.device(device):
        stream, pool_owner = _place(torch.cuda.current_stream())
        return _record(work, stream, pool_owner.pool())
