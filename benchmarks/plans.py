"""Times candidate plans beside the cost model's estimates.

python -m benchmarks.plans M N K   each plan of one shape
python -m benchmarks.plans         how much slower the chosen plan is than the best, over random shapes
"""

import argparse
import random
import statistics
from functools import partial

import torch

from benchmarks.timing import Replay, copies_for, microseconds
from tcgen_ops import ops
from tcgen_ops.ops import layout
from tcgen_ops.ops.plans import Plan

RANDOM_SHAPES = 40


def timed_plans(m: int, n: int, k: int, args: argparse.Namespace) -> list[tuple[Plan, float]]:
    """The chosen one comes first."""
    dtype = getattr(torch, args.dtype)
    tiles, rows = layout.pack(ops.quantize(torch.randn(n, k, device="cuda"), args.format))
    copies = [(tiles.clone(), rows.clone()) for _ in range(copies_for(tiles.nbytes))]
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    plans = ops.candidates(ops.card(), args.format, dtype, args.activation_bits, m, n, k)[: args.count]
    replays = [Replay([partial(ops.run_plan, plan.name, x, *weights, None, n) for weights in copies]) for plan in plans]
    return list(zip(plans, microseconds(replays, rounds=3), strict=True))


def report_choices(args: argparse.Namespace) -> None:
    draw, ratios = random.Random(0), []
    for _ in range(RANDOM_SHAPES):
        m = round(2 ** draw.uniform(0, 10))
        n, k = (256 * round(2 ** draw.uniform(3, 6)) for _ in range(2))
        timed = timed_plans(m, n, k, args)
        (chosen, taken), (best, least) = timed[0], min(timed, key=lambda pair: pair[1])
        ratios.append(taken / least)
        print(f"{m:4} x {n:5} x {k:5}  {chosen.name:32} {taken:7.1f} us  best: {best.name:32} {least:7.1f} us")
    print(f"the choice is {statistics.geometric_mean(ratios) - 1:.1%} slower on average, at most {max(ratios) - 1:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=int, nargs="*", metavar="SIZE")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--activation-bits", type=int, default=4)
    parser.add_argument("--count", type=int, default=20, help="of the candidates estimated to be fastest")
    args = parser.parse_args()
    if not args.shape:
        return report_choices(args)
    if len(args.shape) != 3:
        parser.error("a shape is M N K")
    m, n, k = args.shape
    print(f"{'plan':32} {'estimated us':>12} {'measured us':>12}")
    for plan, taken in timed_plans(m, n, k, args):
        print(f"{plan.name:32} {plan.microseconds:12.2f} {taken:12.2f}")


if __name__ == "__main__":
    main()
