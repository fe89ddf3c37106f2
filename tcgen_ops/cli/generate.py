"""Generate text with FP4 weights."""

import argparse
import sys
from dataclasses import asdict

import torch

from tcgen_ops.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an FP4 checkpoint, or a 16-bit model to quantize while loading")
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    parser.add_argument("--max-new-tokens", type=options.at_least(1), default=128, metavar="N", help="(default: 128)")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, sample (default: take the likeliest)")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--raw", action="store_true", help="continue PROMPT as it is, without the chat template")
    options.add_scheme(parser, default_bits=None)
    options.add_quantize_head(parser)
    options.add_device(parser)
    options.add_dtype(parser)


def run(args: argparse.Namespace) -> int:
    from tcgen_ops.hf import running

    try:
        prompt = sys.stdin.read().removeprefix("\ufeff") if args.prompt == "-" else args.prompt
        prompt.encode()  # Python lets bad bytes in as surrogates, which no tokenizer takes.
    except UnicodeError:
        raise ValueError("the prompt is not UTF-8 text") from None
    if not prompt:
        raise ValueError("the prompt is empty")
    if not 0 <= args.temperature < float("inf"):
        raise ValueError(f"--temperature must be 0 or more, got {args.temperature}")
    tokenizer = running.load_tokenizer(args.model, args.trust_remote_code)
    dtype = options.DTYPES.get(args.dtype)
    model = running.load_packed(
        args.model, args.device, dtype, args.activation_bits, args.format, args.quantize_head, args.trust_remote_code
    )
    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    reply = running.reply(
        model, tokenizer, prompt, args.max_new_tokens, args.temperature, chat=not args.raw, stream=not args.json
    )
    if args.json:
        options.print_json(asdict(reply))
    else:
        speed = f"{reply.new_tokens} tokens in {reply.seconds:.2f} s, {reply.new_tokens / reply.seconds:.1f} tokens/s"
        print(f"[{speed} on {args.device}; weights {options.size(running.weight_bytes(model))}]", file=sys.stderr)
    return 0
