"""One linear layer per expert, over rows that are sorted by expert."""

from itertools import pairwise

import torch
from torch import Tensor

from tcgen_ops.ops.matmul import linear


def grouped_linear(
    x: Tensor,
    tiles: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    out_features: int,
    in_features: int,
    activation_bits: int,
) -> Tensor:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` of `x` by expert `e`.

    `tiles`, `rows` and `bias` are those of `linear` with a leading dimension of experts. `offsets` is int32
    `[experts + 1]` on `x`'s device, rising from 0 to `len(x)`.
    """
    outputs = [
        linear(x[a:b], tiles[e], rows[e], None if bias is None else bias[e], out_features, in_features, activation_bits)
        for e, (a, b) in enumerate(pairwise(offsets.tolist()))
        if b > a or e == 0  # The first expert always runs, so that an empty input has a result too.
    ]
    return torch.cat(outputs)
