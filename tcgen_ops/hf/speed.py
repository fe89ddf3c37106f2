"""How fast a model generates, and how fast its card's memory would let it."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcgen_ops import ops
from tcgen_ops.hf.generation import last_generation
from tcgen_ops.hf.running import check_can_generate, weight_bytes
from tcgen_ops.ops.library import WITH_CUDA


@dataclass(frozen=True)
class Speed:
    prompt_tokens_per_s: float
    decode_tokens_per_s: float
    """Summed over the batch."""
    weight_bytes: int
    peak_bytes: int | None
    """The most that torch had allocated on the GPU while generating."""
    loop: str
    """The one that ran behind `generate`: "fused", "graph" or "stock"."""
    bound_tokens_per_s: float | None
    """The decoding speed if the GPU did nothing but read weights and cache, at its memory's nominal rate."""


def step_bytes(model: Any, batch: int, context: int) -> float:
    """What one decoding step must read. Each token is taken to choose its experts at random."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings()
    total: float = weight_bytes(model)
    if embedding.weight is not getattr(model.get_output_embeddings(), "_parameters", {}).get("weight"):
        total -= embedding.weight.nbytes
    for name, module in model.named_modules():
        if name.endswith(".experts") and (experts := getattr(module, "num_experts", 0)):
            total -= weight_bytes(module) * (1 - getattr(config, "num_experts_per_tok", experts) / experts) ** batch
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    window = min(context, getattr(config, "sliding_window", None) or context)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    cached = sum({"full_attention": context, "sliding_attention": window}.get(kind, 0) for kind in kinds)
    return total + 2 * batch * cached * kv_heads * head_dim * embedding.weight.element_size()


def _bound(model: Any, batch: int, context: int) -> float | None:
    if (
        model.device.type != "cuda"
        or not WITH_CUDA
        or not hasattr(model.config.get_text_config(), "num_attention_heads")
    ):
        return None
    return batch * ops.card(model.device).memory_gb_per_s * 1e9 / step_bytes(model, batch, context)


def measure(model: Any, batch: int, prompt_tokens: int, new_tokens: int, repeats: int) -> Speed:
    """Median wall-clock times around `model.generate`, after a first run. The first new token counts as prompt."""
    check_can_generate(model, prompt_tokens, new_tokens)
    device, text_config = model.device, model.config.get_text_config()
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(text_config.vocab_size, (batch, prompt_tokens), generator=generator).to(device)
    mask = torch.ones_like(prompt)

    def seconds() -> tuple[float, float]:
        """Of the prompt and of the rest, from one call: the prompt's time varies by more than a few steps take."""
        marks = [time.perf_counter()]

        def mark_first_scores(ids: Tensor, scores: Tensor) -> Tensor:
            if len(marks) == 1:
                scores[0, 0].cpu()  # Waits for the device.
                marks.append(time.perf_counter())
            return scores

        options = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
        model.generate(prompt, attention_mask=mask, logits_processor=[mark_first_scores], **options).cpu()
        return marks[1] - marks[0], time.perf_counter() - marks[1]

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    seconds()
    first, decoding = map(statistics.median, zip(*(seconds() for _ in range(repeats)), strict=True))
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    rates = batch * prompt_tokens / first, batch * (new_tokens - 1) / decoding
    loop = route.path if (route := last_generation(model)) else "stock"
    return Speed(*rates, weight_bytes(model), peak, loop, _bound(model, batch, prompt_tokens + new_tokens // 2))
