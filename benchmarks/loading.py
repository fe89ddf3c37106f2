"""Time and peak GPU memory of loading an FP4 checkpoint, beside those of just reading its files onto the card.

python -m benchmarks.loading [--model llama-3.1-8b] [--format nvfp4]
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tcgen_ops.checkpoint.writer import ShardWriter
from tcgen_ops.formats import FORMATS, Format
from tcgen_ops.hf import from_pretrained, shapes
from tcgen_ops.hf.in_place import plan_for


def write_random(name: str, format: Format, folder: Path, device: torch.device) -> None:
    """Random codes under ordinary scales: quantizing would only take longer."""
    model = shapes.random_model(shapes.config_of(name), "meta", torch.bfloat16)
    plan = plan_for(model, format, ignore=(), quantize_head=False)
    manifest, shards = plan.finish(4, {}), ShardWriter(folder)
    for stored in manifest.stored.values():
        tensors = {}
        for key, (low, high) in zip(stored.keys, ((0, 256), (116, 122)), strict=False):
            entry = stored.entries[key]
            tensors[key] = torch.randint(low, high, entry.shape, dtype=torch.uint8, device=device).view(entry.dtype)
        shards.add(tensors | ({stored.keys[2]: torch.tensor([3e4])} if format.has_tensor_scale else {}))
    for key, shape in plan.names.shapes.items():
        if key not in plan.consumed and key not in model.all_tied_weights_keys:
            shards.add({key: torch.randn(shape, dtype=torch.bfloat16, device=device)})
    shards.finish()
    model.config.quantization_config = manifest.quantization_config
    model.config.save_pretrained(folder)


def measure(load: Callable[[], object], device: torch.device) -> tuple[float, int, int]:
    """Seconds, and the peak and final bytes on a GPU, from an empty cache."""
    gc.collect()
    if device.type != "cuda":
        start = time.perf_counter()
        load()
        return time.perf_counter() - start, 0, 0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before, start = torch.cuda.memory_allocated(device), time.perf_counter()
    loaded = load()
    torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    peak, final = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    del loaded
    return seconds, peak - before, final - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape that `tcgen bench` knows, or a config")
    parser.add_argument("--format", choices=FORMATS, default="nvfp4")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random(args.model, FORMATS[args.format], folder, args.device)
        files = sorted(folder.glob("*.safetensors"))
        ways: dict[str, Callable[[], object]] = {
            "safetensors": lambda: [load_file(path, device=str(args.device)) for path in files],
            "from_pretrained": lambda: from_pretrained(folder, device_map=args.device),
        }
        where = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
        size = sum(path.stat().st_size for path in files) / 1e9
        print(f"{args.model}, {args.format}, {size:.2f} GB in the page cache, onto {where}")
        rounds = [[measure(load, args.device) for load in ways.values()] for _ in range(1 + args.rounds)]
    medians = []
    for way, (first, *runs) in zip(ways, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(seconds for seconds, _, _ in runs))
        _, peak, final = runs[-1]
        memory = f", peak {peak / 1e9:.2f} GB = {peak / final:.3f}x the final {final / 1e9:.2f} GB" if final else ""
        print(f"{way:16} {medians[-1]:.2f} s (first time {first[0]:.2f} s){memory}")
    print(f"from_pretrained takes {medians[1] / medians[0]:.2f}x the time")


if __name__ == "__main__":
    main()
