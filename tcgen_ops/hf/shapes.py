"""Models with random weights, for measuring speed without downloading anything."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from tcgen_ops.checkpoint.files import locate
from tcgen_ops.formats import Format, get_format
from tcgen_ops.hf import models
from tcgen_ops.quantize import Job, Matrix, Result, select
from tcgen_ops.quantize.methods import round_to_nearest
from tcgen_ops.quantize.swap import finished_parameters, install, packed_layer


def _decoder(
    model_type: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 131072}
    return {"model_type": model_type, "dtype": "bfloat16", **sizes, **attention, **more}


SHAPES = {
    "llama-3.2-1b": _decoder("llama", 16, 2048, 8192, 32, 8, vocab_size=128256, tie_word_embeddings=True),
    "llama-3.1-8b": _decoder("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "qwen3-32b": _decoder("qwen3", 64, 5120, 25600, 64, 8, vocab_size=151936, head_dim=128),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 48, 2048, 6144, 32, 4, vocab_size=151936, head_dim=128,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "gpt-oss-20b": _decoder(
        "gpt_oss", 24, 2880, 2880, 64, 8, vocab_size=201088, head_dim=64, num_local_experts=32, num_experts_per_tok=4
    ),
    "gemma-2-9b": _decoder("gemma2", 42, 3584, 14336, 16, 8, vocab_size=256000, head_dim=256),
    "gemma-3-12b": _decoder(
        "gemma3_text", 48, 3840, 15360, 16, 8, vocab_size=262208, head_dim=256, sliding_window=1024
    ),
    "phi-3-mini": _decoder("phi3", 32, 3072, 8192, 32, 32, vocab_size=32064),
}  # fmt: skip


def config_of(name: str | os.PathLike[str], trust_remote_code: bool = False) -> PreTrainedConfig:
    """The unquantized config of one of `SHAPES`, a config file, a folder or a hub model."""
    if is_shape(name):
        return AutoConfig.for_model(**SHAPES[str(name).lower()])
    path = Path(name) if Path(name).is_file() else locate(name, weights=False)
    config = models.read_config(path, trust_remote_code)[0]
    models.forget_quantization(config)
    return config


def is_shape(name: str | os.PathLike[str]) -> bool:
    return str(name).lower() in SHAPES and not Path(name).exists()


def random_model(
    config: PreTrainedConfig,
    device: torch.device | str,
    dtype: torch.dtype,
    format: str | Format | None = None,
    activation_bits: int = 4,
    quantize_head: bool = False,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """A model made on `device`: dense, or with a `format` packed layer by layer, never whole in 16 bits."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    if format is None:
        return models.from_config(config, device, trust_remote_code)
    format = get_format(format)
    model = models.from_config(config, "meta", trust_remote_code)
    selection = select(model, quantize_head=quantize_head, block=format.block)
    models.hollow(model, selection.matrices)
    model.to_empty(device=device)
    model.init_weights()
    parameters = dict(model.named_parameters())
    spread = getattr(config.get_text_config(), "initializer_range", None) or 0.02

    def read(matrix: Matrix) -> torch.Tensor:
        return torch.empty(matrix.out_features, matrix.in_features, dtype=dtype, device=device).normal_(std=spread)

    job = Job(model, format, selection.groups, read, parameters.__getitem__)
    layers = {
        matrices[0]: packed_layer(matrices, weight, parameters.get(matrices[0].bias_key), dtype, activation_bits)
        for matrices, weight in finished_parameters(job, round_to_nearest, Result({}))
    }
    install(model, layers)
    return model
