"""The CPU kernel beside nn.Linear: `python -m benchmarks.cpu`.

Calls rotate over enough copies of the weights to exceed the cache, as the layers of a model do.
"""

import argparse
import copy
from collections.abc import Sequence
from itertools import cycle

import torch
from torch import nn

from benchmarks import timing
from tcgen_ops import FP4Linear
from tcgen_ops.ops.library import native


def rotating(layers: Sequence[nn.Module], x: torch.Tensor) -> timing.Call:
    turns = cycle(layers)
    return lambda: next(turns)(x)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 512])
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 4096], metavar=("N", "K"))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--megabytes", type=int, default=512, help="of weights to rotate over")
    parser.add_argument("--rounds", type=int, default=15, help="for each line")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    n, k = args.shape

    def copies(layer: nn.Module, size: int) -> list[nn.Module]:
        return [copy.deepcopy(layer) for _ in range(-(-args.megabytes * 2**20 // size))]

    print(f"{native.cpu_instruction_set()}, {args.threads} threads, torch {torch.__version__}, N={n}, K={k}")
    print(f"{'dtype':9} {'M':>5} {'FP4 ms':>9} {'dense ms':>9} {'speed-up':>9} {'GB/s':>7} {'GFLOPS':>7}")
    for dtype in args.dtypes:
        dense = nn.Linear(k, n, bias=False, dtype=getattr(torch, dtype))
        packed = FP4Linear.from_linear(dense, args.format)
        contenders = [copies(packed, packed.tiles.nbytes), copies(dense, dense.weight.nbytes)]
        for m in args.rows:
            x = torch.randn(m, k, dtype=dense.weight.dtype)
            ours, theirs = timing.median_seconds([rotating(layers, x) for layers in contenders], args.rounds)
            print(
                f"{dtype:9} {m:5} {ours * 1e3:9.2f} {theirs * 1e3:9.2f} {theirs / ours:8.2f}x "
                f"{packed.tiles.nbytes / ours / 1e9:7.1f} {2 * m * n * k / ours / 1e9:7.0f}"
            )


if __name__ == "__main__":
    main()
