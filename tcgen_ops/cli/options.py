"""Arguments and printing that the commands share."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from tcgen_ops.formats import FORMATS
from tcgen_ops.nn.packed import ACTIVATION_BITS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def device(text: str) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if text == "auto" else text)
        if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch finds {torch.cuda.device_count()} GPUs")
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from None


def add_model(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("model", metavar="MODEL", help=help)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=device, default="auto", help="such as cpu or cuda:1 (default: a GPU if any)")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help="of activations and dense layers (default: the model's)")


def add_scheme(parser: argparse.ArgumentParser, default_bits: int | None) -> None:
    parser.add_argument(
        "--format", choices=FORMATS, default="nvfp4", help="for a model that is not yet quantized (default: nvfp4)"
    )
    parser.add_argument(
        "--activation-bits",
        type=int,
        choices=ACTIVATION_BITS,
        default=default_bits,
        help=f"the fewest bits to which a layer may round its input (default: {default_bits or 'as declared, else 4'})",
    )


def add_quantize_head(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize-head", action="store_true", help="quantize the output head too: faster, less accurate"
    )


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=str))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(nbytes: int) -> str:
    return tqdm.format_sizeof(nbytes, "B")
