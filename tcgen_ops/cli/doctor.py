"""Show the cards, the built targets, and the kernel chosen for each row count."""

import argparse
import math
import platform
import sys
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from tcgen_ops import ops
from tcgen_ops.cli import options
from tcgen_ops.ops import first_use

_ROWS = (1, 8, 16, 64, 256, 1024, 4096)
_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.at_least(1)
    parser.add_argument(
        "--shape",
        type=count,
        nargs=2,
        default=(4096, 4096),
        metavar=("N", "K"),
        help="a layer's outputs and inputs (default: 4096 4096)",
    )
    parser.add_argument("--rows", type=count, nargs="+", default=_ROWS, metavar="M", help="the row counts to show")
    parser.add_argument(
        "--full",
        action="store_true",
        help="also check each GPU's FP4 x FP4 kernels against the reference and time them beside torch's (minutes)",
    )
    options.add_scheme(parser, default_bits=4)
    options.add_dtype(parser)


def run(args: argparse.Namespace) -> int:
    build = ops.build_info()
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] + [torch.device("cpu")]
    report: dict[str, Any] = {
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": version("transformers"),
        },
        "build": build,
        "devices": [_describe(device, bool(build["targets"]), args) for device in devices],
    }
    status = int(any(not device["full"]["passed"] for device in report["devices"] if device["full"]))
    if args.json:
        options.print_json(report)
        return status
    print(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    print(f"Library: {build['library']}")
    print(f"Built for: {', '.join([*build['targets'], 'cpu'])}")
    if len(devices) == 1:
        print("No GPU: " + ("torch finds none" if torch.version.cuda else "this torch was built without CUDA"))
    for device in report["devices"]:
        print(f"\n{device['device']}: {device['name']}")
        print(
            "{} x {}, [{}, {}] weights, activation_bits {}".format(
                args.format, device["dtype"], *args.shape, args.activation_bits
            )
        )
        columns = ("rows", "kernel", "input_bits", "reason")
        options.print_table(
            [[c.replace("_", " ") for c in columns], *([k[c] for c in columns] for k in device["kernels"])]
        )
        if device["full"]:
            _print_full(device["full"])
    if args.full and not any(device["full"] for device in report["devices"]):
        print("\nThere are no GPU kernels to check or time.")
    return status


def _check_fully(device: torch.device) -> dict[str, Any]:
    print(f"Checking and timing {device} in a child process ...", file=sys.stderr)
    verdict, records = first_use.recheck(device.index, full=True)
    checks = [record for record in records if "fault" in record]
    return {
        "passed": verdict.passed,
        "detail": verdict.detail,
        "checks": len(checks),
        "failures": [check for check in checks if check["fault"]],
        "timings": [record["timing"] for record in records if "timing" in record],
    }


def _print_full(full: dict[str, Any]) -> None:
    outcome = "FAILED" if not full["passed"] else "passed" if full["checks"] else "none for this card"
    print(f"\nFP4 x FP4 kernels: {outcome} ({full['detail']})")
    for failure in full["failures"][:_FAILURES_SHOWN]:
        print("  {plan} on {case}: {fault}".format(**failure))
    if not full["timings"]:
        return
    print("Microseconds. Our layer includes rounding its input; torch's FP4 product does not.")
    rows = [["format", "M x N x K", "kernel", "layer", "TFLOP/s", "weight-only", "torch FP4", "torch 16-bit"]]
    for timing in full["timings"]:
        times = timing["microseconds"]
        others = (f"{times[key]:.1f}" if key in times else "-" for key in ("weight_only", "torch_fp4", "torch_16_bit"))
        rate = 2e-6 * math.prod(timing["shape"]) / times["layer"]
        shape = " x ".join(map(str, timing["shape"]))
        rows.append([timing["format"], shape, timing["plan"], f"{times['layer']:.1f}", f"{rate:.0f}", *others])
    options.print_table(rows)


def _describe(device: torch.device, with_cuda: bool, args: argparse.Namespace) -> dict[str, Any]:
    name, card, dtype = f"{platform.machine()}, {torch.get_num_threads()} threads", None, args.dtype or "bfloat16"
    full = _check_fully(device) if args.full and with_cuda and device.type == "cuda" else None
    if device.type == "cuda":
        facts = torch.cuda.get_device_properties(device)
        name = f"{facts.name}, sm_{facts.major}{facts.minor}, {options.size(facts.total_memory)}"
        card = asdict(ops.card(device)) if with_cuda else None
        dtype = args.dtype or ("bfloat16" if facts.major >= 8 else "float16")
    kernels = []
    for rows in args.rows:
        plan = ops.choose(device, args.format, options.DTYPES[dtype], args.activation_bits, rows, *args.shape)
        kernels.append({"rows": rows, "kernel": plan.name, "input_bits": plan.activation_bits, "reason": plan.reason})
    return {"device": str(device), "name": name, "card": card, "dtype": dtype, "kernels": kernels, "full": full}
