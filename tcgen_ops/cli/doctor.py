"""Show the cards, the built targets, and the kernel chosen for each row count."""

import argparse
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from tcgen_ops import ops
from tcgen_ops.cli import options

_ROWS = (1, 8, 16, 64, 256, 1024, 4096)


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
    if args.json:
        options.print_json(report)
        return 0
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
    return 0


def _describe(device: torch.device, with_cuda: bool, args: argparse.Namespace) -> dict[str, Any]:
    name, card, dtype = f"{platform.machine()}, {torch.get_num_threads()} threads", None, args.dtype or "bfloat16"
    if device.type == "cuda":
        facts = torch.cuda.get_device_properties(device)
        name = f"{facts.name}, sm_{facts.major}{facts.minor}, {options.size(facts.total_memory)}"
        card = asdict(ops.card(device)) if with_cuda else None
        dtype = args.dtype or ("bfloat16" if facts.major >= 8 else "float16")
    kernels = []
    for rows in args.rows:
        plan = ops.choose(device, args.format, options.DTYPES[dtype], args.activation_bits, rows, *args.shape)
        kernels.append({"rows": rows, "kernel": plan.name, "input_bits": plan.activation_bits, "reason": plan.reason})
    return {"device": str(device), "name": name, "card": card, "dtype": dtype, "kernels": kernels}
