"""Times a shape's candidate plans beside the cost model's estimates: `python -m benchmarks.plans M N K`."""

import argparse
from functools import partial

import torch

from benchmarks.timing import Replay, copies_for, microseconds
from tcgen_ops import ops
from tcgen_ops.ops import layout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=int, nargs=3, metavar="SIZE")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--activation-bits", type=int, default=4)
    parser.add_argument("--count", type=int, default=30, help="of the candidates estimated to be fastest")
    args = parser.parse_args()

    (m, n, k), dtype = args.shape, getattr(torch, args.dtype)
    tiles, rows = layout.pack(ops.quantize(torch.randn(n, k, device="cuda"), args.format))
    copies = [(tiles.clone(), rows.clone()) for _ in range(copies_for(tiles.nbytes))]
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    print(f"{'plan':32} {'estimated us':>12} {'measured us':>12}")
    for plan in ops.candidates(ops.card(), args.format, dtype, args.activation_bits, m, n, k)[: args.count]:
        replay = Replay([partial(ops.run_plan, plan.name, x, *weights, None, n) for weights in copies])
        print(f"{plan.name:32} {plan.microseconds:12.2f} {microseconds([replay])[0]:12.2f}")


if __name__ == "__main__":
    main()
