"""Top-k and top-p on a GPU, without sorting. transformers' two processors define the result."""

from typing import Any

import torch
from torch import Tensor

from tcgen_ops.ops.library import WITH_CUDA, native

_MAX_WIDTH = 1 << 23  # from csrc/fused/truncation.h


def can_truncate(scores: Tensor) -> bool:
    return scores.is_cuda and WITH_CUDA and scores.dtype == torch.float32 and scores.shape[-1] <= _MAX_WIDTH


def truncate(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """`[rows, vocabulary]` scores with minus infinity in place of those that are cut.

    The `top_k` best stay, with all that equal the last of them; with 0, all do. Of those, the fewest stay that hold
    `top_p` of their probability, and among equals the later ones.
    """
    return native.truncate.default(scores, top_k, top_p)


@torch.library.register_fake("tcgen_ops::truncate")
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)
