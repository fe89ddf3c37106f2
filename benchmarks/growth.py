"""How the time and memory of each command and call grow when the job is ten times as large.

python -m benchmarks.growth [--grow layers experts] [--device cpu]

Commands run in this process, so importing is not counted. Memory is the rise of the peak: on a GPU that of torch's
allocator, else that of the process.
"""

import argparse
import gc
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import tcgen_ops
from benchmarks import timing
from benchmarks.interfaces import print_row
from tcgen_ops import cli
from tcgen_ops.hf import shapes

TEXT = Path(__file__).parents[1] / "README.md"
COMMON: dict[str, Any] = {
    "vocab_size": 256,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "eos_token_id": None,
}
# The setting that grows, and all settings before it does.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "layers": ("num_hidden_layers", {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 4352}),
    "width": ("intermediate_size", {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 4352}),
    "experts": ("num_experts", {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 10}),
}


def write_model(settings: dict[str, Any], folder: Path, device: torch.device) -> None:
    config = transformers.AutoConfig.for_model(hidden_size=1536, max_position_embeddings=8192, **COMMON | settings)
    shapes.random_model(config, device, torch.bfloat16).save_pretrained(folder)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def command(*words: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
        status = cli.main(list(map(str, words)))
    if status:
        raise RuntimeError(errors.getvalue())


def steps(folder: Path, device: torch.device) -> Iterator[tuple[str, timing.Call]]:
    """Each is run before the next is asked for."""
    dense, packed, on_device = folder / "dense", folder / "packed", ("--device", device)
    yield "tcgen quantize", partial(command, "quantize", dense, packed, "--method", "search", *on_device)
    yield "tcgen check", partial(command, "check", packed)
    yield "tcgen generate", partial(command, "generate", packed, "Hello", "--max-new-tokens", 16, *on_device)
    text = "--text", TEXT, "--windows", 2, "--length", 32
    yield "tcgen eval", partial(command, "eval", packed, "--reference", dense, *text, *on_device)
    work = "--prompt-tokens", 16, "--new-tokens", 4, "--repeats", 1
    yield "tcgen bench", partial(command, "bench", packed, *work, *on_device)
    yield "tcgen doctor", partial(command, "doctor")
    yield "from_pretrained", partial(tcgen_ops.from_pretrained, packed, device_map=device)
    load_dense = partial(transformers.AutoModelForCausalLM.from_pretrained, dense, device_map=device)
    yield "FP4Config", partial(load_dense, quantization_config=tcgen_ops.FP4Config())
    model = load_dense()
    yield "quantize_model", partial(tcgen_ops.quantize_model, model)
    yield "save_pretrained", partial(model.save_pretrained, folder / "saved")


def process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(call: timing.Call, device: torch.device) -> tuple[float, int]:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return timing.seconds(call), torch.cuda.max_memory_allocated(device) - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = process_bytes("VmRSS")
    return timing.seconds(call), process_bytes("VmHWM") - before


def run(settings: dict[str, Any], device: torch.device) -> dict[str, tuple[float, int]]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(settings, Path(folder, "dense"), device)
        return {name: measure(call, device) for name, call in steps(Path(folder), device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print_row("Ten times the", "", "Seconds", "Time grows", "MB", "Memory grows")
    print_row(*["---"] * 6)
    for grown in args.grow:
        key, settings = MODELS[grown]
        _, small, large = (run(settings | {key: factor * settings[key]}, args.device) for factor in (1, 1, 10))
        for name, (seconds, nbytes) in large.items():
            first_seconds, first_bytes = small[name]
            memory = [f"{nbytes / 1e6:.0f}", f"{nbytes / first_bytes:.1f}x"] if first_bytes > 1e6 else ["", ""]
            print_row(grown, f"`{name}`", f"{seconds:.2f}", f"{seconds / first_seconds:.1f}x", *memory)


if __name__ == "__main__":
    main()
