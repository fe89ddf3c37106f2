"""How a model's packed layers are laid out in its checkpoint: all that saving needs beside the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.checkpoint.storage import Stored, Weight
from tcgen_ops.hf.names import Binding
from tcgen_ops.quantize import Matrix


@dataclass
class Manifest:
    bindings: dict[Matrix, Binding]
    stored: dict[str, Stored]
    """By the keys of the bindings' pieces."""
    quantization_config: dict[str, Any] | None
    modelopt_config: dict[str, Any] | None = None
    carried: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that are saved as they came: input and KV-cache scales, rotations."""
    metadata: dict[str, str] = field(default_factory=dict)

    def write(self, binding: Binding, weight_of: Callable[[Matrix], Weight], tensors: dict[str, Tensor]) -> None:
        """Put the matrices of `binding` into `tensors`, as the files hold them."""
        whole = concatenate([weight_of(matrix) for matrix in binding.rows])
        if orders := [rows for rows in binding.rows.values() if rows is not None]:
            whole = whole.take_rows(torch.cat(orders).argsort().to(whole.codes.device))
        start = 0
        for piece in binding.pieces:
            self.stored[piece.key].write(whole.take_rows(slice(start, start + piece.rows)), tensors, piece.expert)
            start += piece.rows


def concatenate(weights: Sequence[Any]) -> Any:
    """Rows of dense or quantized matrices of one kind, one after another."""
    if len(weights) == 1:
        return weights[0]
    return torch.cat(list(weights)) if isinstance(weights[0], Tensor) else type(weights[0]).concatenate(weights)


def gather(matrix: Matrix, binding: Binding, pieces: Sequence[Any]) -> Any:
    """`matrix`, from the dense or quantized values of its binding's pieces."""
    whole, rows = concatenate(pieces), binding.rows[matrix]
    if rows is None:
        return whole
    return whole[rows.to(whole.device)] if isinstance(whole, Tensor) else whole.take_rows(rows.to(whole.codes.device))
