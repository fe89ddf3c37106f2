"""KL divergence from the original for each method, from saved and reloaded checkpoints.

    python -m benchmarks.accuracy HuggingFaceTB/SmolLM2-135M-Instruct build/accuracy \\
        --text wikitext2_test.txt prose.txt --calibration wikitext2_valid.txt

The work folder keeps the checkpoints, and a case that is there is not quantized again. Processes with different
`--cases` may share it. The llm-compressor cases need that package.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tcgen_ops
from tcgen_ops.cli import options
from tcgen_ops.hf import evaluation, running
from tcgen_ops.quantize.calibration import text

# Format, method, and whether the calibration file is used.
CASES = {
    "rtn": ("nvfp4", "rtn", False),
    "search": ("nvfp4", "search", False),
    "calibrated": ("nvfp4", "calibrated", False),
    "calibrated-file": ("nvfp4", "calibrated", True),
    "mxfp4-rtn": ("mxfp4", "rtn", False),
    "mxfp4-calibrated-file": ("mxfp4", "calibrated", True),
}
# Its default, and its best recipe that we know: GPTQ with an importance-weighted scale search.
PEER_CASES = ("llm-compressor", "llm-compressor-gptq")


def quantize(args: argparse.Namespace, case: str) -> None:
    format, method, with_file = CASES[case]
    tcgen_ops.quantize_checkpoint(
        args.model,
        args.work / case,
        format,
        method=tcgen_ops.Calibrated(tokens=args.tokens) if method == "calibrated" else method,
        calibration=args.calibration if with_file else None,
        device=args.device,
        progress=sys.stderr.isatty(),
    )


def quantize_with_peer(args: argparse.Namespace, case: str) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    model, tokenizer = running.load_original(args.model, args.device), running.load_tokenizer(args.model)
    scheme = {"targets": "Linear", "scheme": "NVFP4A16", "ignore": ["lm_head"]}
    if case == "llm-compressor":
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**scheme))
    else:
        ids = text.windows(text.read_documents(args.calibration), tokenizer, 512, (args.tokens or 32768) // 512, True)
        rows: Any = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
        oneshot(
            model=model.float() if args.device.type == "cpu" else model,  # CPUs are slow in 16 bits.
            processor=tokenizer,
            recipe=GPTQModifier(**scheme, weight_observer="nvfp4_expanded_imatrix"),
            dataset=torch.utils.data.DataLoader(rows),
            num_calibration_samples=len(ids),
            max_seq_length=512,
        )
    model.save_pretrained(args.work / case, save_compressed=True)


def load_with_compressed_tensors(folder: Path, window: Tensor, device: torch.device) -> Any:
    """It rounds inputs under the scales in the file, as other engines do. Prints how well it agrees without that."""
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device)
    model.hf_quantizer.compressor.decompress_model(model)
    ours = tcgen_ops.from_pretrained(folder, 16, dtype=torch.float32, device_map=device)
    torch.nn.Module.float(model).apply(disable_quantization)  # It unpacks to bf16, and transformers refuses casts.
    expected, actual = (each(window[None].to(device)).logits for each in (ours, model))
    print(f"{folder.name}: logits differ by {(actual - expected).norm() / expected.norm():.2%} in compressed-tensors")
    return model.apply(enable_quantization)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("work", type=Path, help="a folder for this model alone")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="to evaluate on")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *PEER_CASES], default=list(CASES))
    parser.add_argument("--tokens", type=int, help="to calibrate on (default: the method's own)")
    parser.add_argument("--activation-bits", type=int, nargs="*", default=[16, 4])
    parser.add_argument("--compressed-tensors", action="store_true", help="also run the checkpoints in that package")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens")
    options.add_device(parser)
    args = parser.parse_args()
    if not args.calibration and any(case.endswith(("-file", "-gptq")) for case in args.cases):
        parser.error("these cases need --calibration")
    if args.calibration and any(args.calibration.samefile(path) for path in args.text):
        parser.error("do not evaluate on the calibration text")

    transformers.logging.disable_progress_bar()
    tokenizer = running.load_tokenizer(args.model)
    original = running.load_original(args.model, args.device, torch.float32)
    texts = {p.stem: text.windows(text.read_documents(p), tokenizer, 512, args.windows, False) for p in args.text}

    def report(label: str, model: Any) -> None:
        for name, windows in texts.items():
            with evaluation.inputs_rounded(model, windows.shape[1]):
                s = evaluation.compare(model, original, windows)
            print(
                f"{label:36} {name:16} KL {s.kl:.4f} +- {s.kl_error or 0:.4f}  "
                f"perplexity {s.perplexity:.2f} ({s.reference_perplexity:.2f})  top-1 {s.top1_agreement:.1%}",
                flush=True,
            )

    for case in args.cases:
        if not (folder := args.work / case).exists():
            wall, cpu = time.perf_counter(), time.process_time()
            (quantize_with_peer if case in PEER_CASES else quantize)(args, case)
            seconds = f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} CPU s"
            print(f"{case}: quantized in {seconds} on {args.device}, {torch.get_num_threads()} threads", flush=True)
        for bits in args.activation_bits:
            model = tcgen_ops.from_pretrained(folder, bits, dtype=torch.float32, device_map=args.device)
            report(f"{case} A{bits}", model)
        if args.compressed_tensors:
            window = next(iter(texts.values()))[0]
            report(f"{case} compressed-tensors", load_with_compressed_tensors(folder, window, args.device))


if __name__ == "__main__":
    main()
