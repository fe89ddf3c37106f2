"""Measure prompt speed, decoding speed and memory beside the 16-bit model."""

import argparse
from dataclasses import asdict, astuple

from tcgen_ops.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(
        parser,
        "an FP4 checkpoint or a 16-bit model; or, for random weights, a config file or one of llama-3.2-1b, "
        "llama-3.1-8b, qwen3-32b, qwen3-30b-a3b, gpt-oss-20b, gemma-2-9b, gemma-3-12b, phi-3-mini",
    )
    parser.add_argument("--random-weights", action="store_true", help="read only MODEL's config")
    for name, least, default in (("batch", 1, 1), ("prompt-tokens", 1, 128), ("new-tokens", 2, 64), ("repeats", 1, 3)):
        parser.add_argument(
            f"--{name}", type=options.at_least(least), default=default, metavar="N", help=f"(default: {default})"
        )
    parser.add_argument("--no-baseline", action="store_true", help="leave the 16-bit model out")
    options.add_scheme(parser, default_bits=None)
    options.add_quantize_head(parser)
    options.add_device(parser)
    options.add_dtype(parser)


def run(args: argparse.Namespace) -> int:
    from tcgen_ops.hf.benchmark import Workload, compare

    result = compare(
        args.model,
        args.device,
        Workload(args.batch, args.prompt_tokens, args.new_tokens, args.repeats),
        dtype=options.DTYPES.get(args.dtype),
        format=args.format,
        activation_bits=args.activation_bits,
        quantize_head=args.quantize_head,
        random_weights=args.random_weights,
        baseline=not args.no_baseline,
        trust_remote_code=args.trust_remote_code,
    )
    if args.json:
        options.print_json(asdict(result))
        return 0
    print(f"{result.model}{' (random weights)' * result.random_weights} on {result.device}")
    print(f"batch {args.batch}, {args.prompt_tokens} prompt tokens, {args.new_tokens} new tokens\n")
    rows = [["", "prompt tokens/s", "decode tokens/s", "weights", "peak GPU memory", "loop", "bandwidth bound"]]
    for name, speed in ((result.format, result.fp4), (result.dtype, result.dense)):
        if speed is not None:
            rates = f"{speed.prompt_tokens_per_s:.0f}", f"{speed.decode_tokens_per_s:.1f}"
            memory = [options.size(nbytes) if nbytes else "-" for nbytes in (speed.weight_bytes, speed.peak_bytes)]
            bound = f"{speed.bound_tokens_per_s:.0f} tokens/s" if speed.bound_tokens_per_s else "-"
            rows.append([name, *rates, *memory, speed.loop, bound])
    if result.dense is not None:
        pairs = zip(astuple(result.fp4)[:4], astuple(result.dense)[:4], strict=True)
        rows.append(["ratio", *(f"{ours / theirs:.2f}x" if theirs else "-" for ours, theirs in pairs), "", ""])
    options.print_table(row if result.fp4.peak_bytes else row[:4] for row in rows)
    if result.dense is None and not args.no_baseline:
        print(f"\nThe {result.dtype} model does not fit in memory.")
    return 0
