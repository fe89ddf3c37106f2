"""FP4Linear beside cuBLAS and Humming on one card: `python -m benchmarks.kernels --out results.json`.

Every timed cell is first checked against the dequantized product. `python -m benchmarks.report` prints the result.
"""

import argparse
import copy
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import Humming
from benchmarks.timing import Call, Replay, copies_for, host_microseconds, microseconds
from tcgen_ops import FP4Linear, ops

SUITES = {
    "main": (
        [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672), (2048, 1024)],
        [1, 8, 16, 32, 64, 128, 256, 1024, 4096],
    ),
    # Qwen2.5-7B gate+up and down, Gemma-2-9B down, Phi-3-mini qkv, Qwen3-0.6B down, gpt-oss qkv.
    "held-out": (
        [(37888, 3584), (3584, 18944), (3584, 14336), (9216, 3072), (1024, 3072), (5120, 2880)],
        [3, 24, 100, 700, 3000],
    ),
    # Small steps in M, to see whether time ever falls as M grows.
    "steps": (
        [(4096, 4096), (9216, 3072), (3584, 14336)],
        sorted({round(2 ** (step / 3)) for step in range(36)} | {17, 33, 65, 129, 257}),
    ),
}
EXACT_ERROR, ROUNDED_ERROR = 0.006, 0.06


def check(name: str, call: Call, expected: Tensor, limit: float) -> float:
    result = call()
    assert isinstance(result, Tensor)
    error = float((result.float() - expected).norm() / expected.norm())
    if not error <= limit:
        raise RuntimeError(f"{name} is wrong for {list(expected.shape)} outputs: relative error {error:.3g}")
    return error


def with_floor(layer: FP4Linear, activation_bits: int) -> FP4Linear:
    twin = copy.copy(layer)
    twin.activation_bits = activation_bits
    return twin


def sweep_shape(
    n: int, k: int, rows: Sequence[int], format: str, dtype: torch.dtype, peers: Sequence[str]
) -> Iterator[dict[str, Any]]:
    weight = ops.quantize(torch.randn(n, k, device="cuda", dtype=dtype) * 0.02, format)
    layer = FP4Linear.from_quantized(weight, dtype=dtype, activation_bits=16)
    exact = layer.dequantize(torch.float32)
    layers = [copy.deepcopy(layer) for _ in range(copies_for(layer.tiles.nbytes))]
    ours = {"16 bits": layers, "8 bits": [with_floor(layer, 8) for layer in layers]}
    dense = [exact.to(dtype) for _ in range(copies_for(2 * n * k))] if "cublas" in peers else []
    humming = {
        name: Humming(weight, dtype, rows, len(layers), fp8=name == "humming-fp8") for name in peers if name != "cublas"
    }
    for m in rows:
        x = torch.randn(m, k, device="cuda", dtype=dtype)
        contenders: dict[str, list[Call]] = {name: [partial(layer, x) for layer in own] for name, own in ours.items()}
        if dense:
            contenders["cublas"] = [partial(F.linear, x, matrix) for matrix in dense]
        for name, peer in humming.items():
            contenders |= {name: peer.calls(x, pdl=False), f"{name}+pdl": peer.calls(x, pdl=True)}
        expected = x.float() @ exact.T
        errors = {
            name: check(name, calls[0], expected, ROUNDED_ERROR if "8" in name else EXACT_ERROR)
            for name, calls in contenders.items()
        }
        # With many rows the weights' origin no longer matters, and a long burst would hit the power limit unevenly.
        count = max(2, int(1.5e12 / (2 * m * n * k)))
        replays = [Replay(calls[:count], min(count, 12)) for calls in contenders.values()]
        yield {
            "n": n,
            "k": k,
            "m": m,
            "format": format,
            "dtype": str(dtype).removeprefix("torch."),
            "microseconds": dict(zip(contenders, microseconds(replays), strict=True)),
            "error": errors,
            "plans": {bits: ops.choose(x.device, format, dtype, bits, m, n, k).name for bits in (16, 8)},
        }


def host_times(dtype: torch.dtype) -> dict[str, float]:
    linear = nn.Linear(2048, 1024, bias=False, device="cuda", dtype=dtype)
    layers = {"nn.Linear": linear, "FP4Linear": FP4Linear.from_linear(linear)}
    inputs = [torch.randn(1, m, 2048, device="cuda", dtype=dtype) for m in (1, 64, 1024)]
    calls = {f"{name}, M={x.shape[1]}": partial(layer, x) for x in inputs for name, layer in layers.items()}
    return dict(zip(calls, host_microseconds(list(calls.values())), strict=True))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["main", "held-out"])
    parser.add_argument("--rows", type=int, nargs="+", help="in place of the suite's")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--peers", nargs="*", choices=["cublas", "humming", "humming-fp8"], default=["cublas", "humming"]
    )
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    dtype = getattr(torch, args.dtype)
    cells: list[dict[str, Any]] = []
    result = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "memory_gb_per_s": ops.card().memory_gb_per_s,
        "host": host_times(dtype),
        "cells": cells,
    }
    for suite in args.suites:
        shapes, rows = SUITES[suite]
        for n, k in shapes:
            cells += [
                cell | {"suite": suite} for cell in sweep_shape(n, k, args.rows or rows, args.format, dtype, args.peers)
            ]
            args.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
