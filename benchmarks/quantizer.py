"""What quantizing a Llama-3.1-8B shape costs on a GPU: `python -m benchmarks.quantizer`.

Times two blocks with random weights in host memory and scales that to the whole model. Reading and writing files is
left out. The calibration stops after its first block, since a model's last block costs less than the others.
"""

import argparse
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from benchmarks import timing
from tcgen_ops import Calibrated, formats
from tcgen_ops.cli import options
from tcgen_ops.hf import shapes
from tcgen_ops.quantize import Job, select
from tcgen_ops.quantize.calibration.pipeline import Pipeline
from tcgen_ops.quantize.search import search_scales

TIMED_BLOCKS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=formats.FORMATS, default="nvfp4")
    parser.add_argument("--tokens", type=int, help="(default: the method's own)")
    parser.add_argument("--narrower", type=int, default=1, metavar="FACTOR", help="divides every width")
    options.add_device(parser)
    args = parser.parse_args()
    device = args.device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # The clock waits for the current one.
    config = shapes.config_of("llama-3.1-8b")
    blocks, config.num_hidden_layers = config.num_hidden_layers, TIMED_BLOCKS
    for width in ("hidden_size", "intermediate_size", "vocab_size", "head_dim"):
        setattr(config, width, getattr(config, width) // args.narrower)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.cpu()

    def read(key: str) -> torch.Tensor:
        return model.get_parameter(key).detach().to(device)

    job = Job(model, formats.get_format(args.format), select(model).groups, lambda matrix: read(matrix.key), read)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"torch {torch.__version__}")

    def search() -> None:
        for result in search_scales(job):
            for weight in result.weights.values():
                weight.to("cpu")

    search()
    took = timing.seconds(search) / TIMED_BLOCKS
    print(f"search      {took:.2f} s a block; {blocks} blocks: {took * blocks:.0f} s", flush=True)

    quantize_block, block_seconds = Pipeline._quantize, []

    def timed(*arguments: Any) -> Any:
        results = []
        block_seconds.append(timing.seconds(lambda: results.append(quantize_block(*arguments))))
        return results[0]

    with patch.object(Pipeline, "_quantize", timed):
        took = timing.seconds(lambda: next(Calibrated(tokens=args.tokens, progress=False)(job)))
    (block,) = block_seconds
    # This counts the embedding's and the head's share of the preparation many times over.
    preparing = (took - block) / TIMED_BLOCKS
    print(
        f"calibrated  {preparing:.1f} s a block to sample and measure, {block:.1f} s to quantize; "
        f"{blocks} blocks: {(preparing + block) * blocks / 60:.1f} min"
    )
    if device.type == "cuda":
        print(f"peak GPU memory {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
