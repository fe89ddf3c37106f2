"""Write a model as a compressed-tensors FP4 checkpoint."""

import argparse
from dataclasses import asdict

from tcgen_ops.cli import options
from tcgen_ops.quantize import METHODS, Calibrated
from tcgen_ops.quantize.selection import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "a 16-bit model: a hub name or a folder")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    options.add_scheme(parser, default_bits=4)
    parser.add_argument(
        "--method",
        choices=METHODS,
        default="calibrated",
        help="calibrated (the default) runs the model and loses least; search and rtn read only its weights",
    )
    parser.add_argument("--calibration", metavar="FILE", help="plain text or JSON Lines, beside what the model samples")
    parser.add_argument(
        "--tokens", type=options.at_least(1), metavar="N", help="to calibrate on (default: by the model's width)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the calibration (default: 0)")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="PATTERN", help="leave these layers dense; may be repeated"
    )
    options.add_quantize_head(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace the model folder OUT")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    options.add_device(parser)


def run(args: argparse.Namespace) -> int:
    from tcgen_ops.hf import quantize_checkpoint

    written = quantize_checkpoint(
        args.model,
        args.out,
        args.format,
        args.activation_bits,
        args.ignore,
        method=Calibrated(tokens=args.tokens, seed=args.seed) if args.method == "calibrated" else args.method,
        calibration=args.calibration,
        quantize_head=args.quantize_head,
        device=args.device,
        overwrite=args.overwrite,
        revision=args.revision,
        trust_remote_code=args.trust_remote_code,
    )
    if args.json:
        options.print_json(asdict(written))
        return 0
    sizes = f"{options.size(written.source_bytes)} -> {options.size(written.written_bytes)}"
    print(f"Wrote {written.folder}: {written.matrices} matrices in {args.format}, {sizes}")
    for reason, names in summarize(written.skipped).items():
        print(f"Left dense: {names} ({reason})")
    return 0
