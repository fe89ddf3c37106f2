"""Text that the model writes itself, so that calibration needs no data set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A window is several independent pieces: long ones would spend their time and memory on the key-value cache.
PIECE_TOKENS = 128
_BATCH_PIECES = 128


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One token for each row, at temperature 1. `generator` is on the CPU, so every device uses the same numbers."""
    uniform = torch.rand(*logits.shape[:-1], 1, generator=generator).to(logits.device)
    # On a GPU a sum of floats may be taken in any order; one of integers always gives the same.
    cumulative = (logits.float().softmax(-1) * 2.0**40).long().cumsum(-1)
    chosen = torch.searchsorted(cumulative, (uniform * cumulative[..., -1:]).long(), right=True)
    return chosen.clamp(max=logits.shape[-1] - 1)


def sample(
    model: Any,
    count: int,
    length: int,
    vocabulary: int,
    lead: Tensor,
    generator: torch.Generator,
    advance: Callable[[int], Any],
) -> Tensor:
    """`count` rows of `length` tokens. Each piece starts from a random token, after the tokens in `lead`."""
    from transformers import GenerationConfig

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        advance(len(scores))
        return torch.zeros_like(scores).scatter_(1, draw(scores, generator), 1.0)

    piece = min(length, PIECE_TOKENS)
    per_row = -(-length // piece)
    # The model's own settings, such as a repetition penalty or an end token, would narrow what it writes.
    model.generation_config = GenerationConfig(max_new_tokens=piece - 1 - len(lead), do_sample=False, pad_token_id=0)
    pieces = []
    for starts in torch.randint(vocabulary, (count * per_row, 1), generator=generator).split(_BATCH_PIECES):
        starts = torch.cat([lead.expand(len(starts), -1), starts], 1).to(model.device)
        pieces.append(model.generate(starts, attention_mask=torch.ones_like(starts), logits_processor=[choose]).cpu())
    return torch.cat(pieces).view(count, -1)[:, :length]
