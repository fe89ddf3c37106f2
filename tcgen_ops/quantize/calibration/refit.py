"""Least-squares weights that turn the quantized model's inputs into the original's outputs.

Much of the inherited error is noise that no weights can undo, and fitting it would add to the error on other text.
So the fit is made on two halves of the text, and each direction of it is kept only as far as they agree.
"""

import torch
from torch import Tensor

from tcgen_ops.quantize.calibration.rounding import with_floor

_RIDGE = 0.003
_STRIP_COLUMNS = 192


def add_gram(total: Tensor, x: Tensor) -> None:
    """Adds at least the lower triangle of `x.T @ x`."""
    step = max(_STRIP_COLUMNS, -(-len(total) // 8))
    for start in range(0, len(total), step):
        total[start:, start : start + step].addmm_(x[:, start:].T, x[:, start : start + step])


class Refit:
    def __init__(self, weight: Tensor) -> None:
        n, k = weight.shape
        self._weight = weight
        self._lower = weight.new_zeros(k, k)
        # For a tall matrix it is cheaper to correlate the inputs' errors, and to apply the weights once at the end.
        self._on_inputs = k < 2 * n
        self._halves = weight.new_zeros(2, n, k)
        self._input_halves = weight.new_zeros(2, k, k) if self._on_inputs else self._halves

    def add(self, half: int, x: Tensor, input_error: Tensor, output_error: Tensor | None) -> None:
        """Rows are tokens. The outputs for `x` should be those for `x + input_error`, plus `output_error`."""
        add_gram(self._lower, x)
        if self._on_inputs and output_error is None:
            self._input_halves[half].addmm_(input_error.T, x)
            return
        error = input_error @ self._weight.T
        self._halves[half].addmm_((error if output_error is None else error + output_error).T, x)

    def solve(self, row_importance: Tensor) -> tuple[Tensor, Tensor]:
        """The new weights, and the second moment of the inputs."""
        hessian = self._lower.tril() + self._lower.tril(-1).T
        if not (hessian.isfinite().all() and self._halves.isfinite().all()):
            raise ValueError("its inputs are not finite on the calibration text")
        halves = self._halves + self._weight @ self._input_halves if self._on_inputs else self._halves
        to_unit = with_floor(hessian.diagonal()).rsqrt()
        power, directions = torch.linalg.eigh(hessian * to_unit * to_unit[:, None])
        directions *= to_unit[:, None]
        one, other = halves @ directions
        importance = (row_importance / row_importance.max())[:, None]
        trust = 4 * (importance * one * other).sum(0) / (importance * (one + other).square()).sum(0)
        gains = trust.nan_to_num(0.0).clamp(0, 1) / (power.clamp(min=0) + _RIDGE)
        return self._weight + ((one + other) * gains) @ directions.T, hessian
