"""Compare a quantized language model with its original on your text."""

import argparse
from dataclasses import asdict

import torch

from tcgen_ops.cli import options

# A backward pass costs more than the scores do, and a ranking needs little text.
_RANKING_WINDOWS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an FP4 checkpoint, or a 16-bit model to quantize while loading")
    parser.add_argument("--reference", required=True, metavar="ORIGINAL", help="the 16-bit model")
    parser.add_argument("--text", required=True, metavar="FILE", help="plain text or JSON Lines")
    parser.add_argument("--windows", type=options.at_least(1), default=16, metavar="N", help="(default: 16)")
    parser.add_argument("--length", type=options.at_least(2), default=512, help="tokens in a window (default: 512)")
    parser.add_argument(
        "--worst", type=options.at_least(0), default=5, metavar="N", help="how many layers to list (default: 5)"
    )
    options.add_scheme(parser, default_bits=None)
    options.add_device(parser)
    parser.add_argument("--dtype", choices=options.DTYPES, help="(default: float32 on a CPU, else the model's)")


def run(args: argparse.Namespace) -> int:
    from tcgen_ops.hf import evaluation, running
    from tcgen_ops.nn.packed import PackedModule
    from tcgen_ops.quantize.calibration import text

    tokenizer = running.load_tokenizer(args.reference, args.trust_remote_code)
    documents = text.read_documents(args.text)
    dtype = options.DTYPES.get(args.dtype, torch.float32 if args.device.type == "cpu" else None)
    reference = running.load_original(args.reference, args.device, dtype, args.trust_remote_code)
    length = text.window_length(reference.config, args.length)
    windows = text.windows(documents, tokenizer, length, args.windows, spread=False)
    if windows.shape[1] < 2:
        raise ValueError(f"{args.text} is too short: it has no token to predict")
    model = running.load_packed(
        args.model, args.device, reference.dtype, args.activation_bits, args.format, False, args.trust_remote_code
    )
    running.check_can_generate(model, windows.shape[1], 0)
    bits = min((layer.activation_bits for layer in model.modules() if isinstance(layer, PackedModule)), default=16)
    with evaluation.inputs_rounded(model, windows.shape[1]) as simulated:
        losses = evaluation.layer_losses(model, reference, windows[:_RANKING_WINDOWS]) if args.worst else {}
        scores = evaluation.compare(model, reference, windows, progress=True)
    worst = dict(list(losses.items())[: args.worst])
    if args.json:
        options.print_json(asdict(scores) | {"activation_bits": bits, "simulated": bool(simulated), "worst": worst})
        return 0
    error = "" if scores.kl_error is None else f" +- {scores.kl_error:.4f}"
    options.print_table(
        [
            ("Inputs", f"{bits} bits, simulated" if simulated else "not rounded" if bits == 16 else f"{bits} bits"),
            ("Predictions", scores.predictions),
            ("KL", f"{scores.kl:.4f}{error}"),
            ("Perplexity", f"{scores.perplexity:.2f} (original {scores.reference_perplexity:.2f})"),
            ("Top-1 agreement", f"{scores.top1_agreement:.1%}"),
        ]
    )
    if worst:
        print("\nLayers that lose most (estimated KL if each alone were quantized):")
        options.print_table((name, f"{loss:.4f}") for name, loss in worst.items())
    return 0
