"""Generation speed and memory of a packed model beside its 16-bit form."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from tcgen_ops.hf import running, shapes
from tcgen_ops.hf.generation import optimize
from tcgen_ops.hf.speed import Speed, measure
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.ops.devices import free_bytes


@dataclass(frozen=True)
class Workload:
    batch: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 64
    repeats: int = 3


@dataclass(frozen=True)
class Comparison:
    model: str
    random_weights: bool
    device: str
    dtype: str
    format: str
    workload: Workload
    fp4: Speed
    dense: Speed | None
    """The same architecture with random weights, which run at the same speed. None if not asked for or too large."""


def compare(
    name: str | os.PathLike[str],
    device: torch.device,
    workload: Workload,
    *,
    dtype: torch.dtype | None = None,
    format: str = "nvfp4",
    activation_bits: int | None = None,
    quantize_head: bool = False,
    random_weights: bool = False,
    baseline: bool = True,
    trust_remote_code: bool = False,
) -> Comparison:
    """`name` is a model; or one of `shapes.SHAPES`, a config file or a folder without weights, for random ones."""
    config = shapes.config_of(name, trust_remote_code)
    dtype = dtype or running.default_dtype(config, device)
    path = Path(name)
    random_weights |= (
        shapes.is_shape(name)
        or path.is_file()
        or (path.is_dir() and not any(path.glob("*.safetensors*")) and not any(path.glob("*.bin")))
    )
    sizes = workload.batch, workload.prompt_tokens, workload.new_tokens, workload.repeats
    torch.manual_seed(0)
    if random_weights:
        model = shapes.random_model(
            config, device, dtype, format, activation_bits or 4, quantize_head, trust_remote_code
        )
        if model.can_generate():
            optimize(model)
    else:
        model = running.load_packed(name, device, dtype, activation_bits, format, quantize_head, trust_remote_code)
    format = "+".join(sorted({module.format.name for module in model.modules() if isinstance(module, PackedModule)}))
    fp4, dense = measure(model, *sizes), None
    del model
    gc.collect()
    dense_bytes = running.weight_bytes(shapes.random_model(config, "meta", dtype, trust_remote_code=trust_remote_code))
    if baseline and dense_bytes < free_bytes(device):
        with suppress(torch.OutOfMemoryError):
            dense = measure(shapes.random_model(config, device, dtype, trust_remote_code=trust_remote_code), *sizes)
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({torch.get_num_threads()} threads)"
    )
    return Comparison(
        os.fspath(name), random_weights, where, str(dtype).removeprefix("torch."), format, workload, fp4, dense
    )
