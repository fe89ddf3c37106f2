"""Top-k and top-p on a GPU, without sorting. transformers' two processors define the result."""

from typing import Any

import torch
from torch import Tensor

from tcgen_ops.ops.library import WITH_CUDA, native

_MAX_WIDTH = 1 << 23  # from csrc/fused/truncation.h
_MAX_LISTED_K = 128  # Its candidates fit in shared memory, even with the 262,000 tokens of Gemma 3.


def suits(scores: Tensor, top_k: int) -> bool:
    """A row that must be read in every round keeps one SM busy for longer than the whole card takes to sort it."""
    takes = scores.is_cuda and WITH_CUDA and scores.dtype == torch.float32 and scores.shape[1] <= _MAX_WIDTH
    return takes and (len(scores) > 1 or 0 < top_k <= _MAX_LISTED_K)


def truncate(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """`[rows, vocabulary]` scores with minus infinity in place of those that are cut.

    The `top_k` best stay, with all that equal the last of them; with 0, all do. Of those, the fewest stay that hold
    `top_p` of their probability, and among equals the later ones.
    """
    return native.truncate.default(scores, top_k, top_p)


@torch.library.register_fake("tcgen_ops::truncate")
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)
