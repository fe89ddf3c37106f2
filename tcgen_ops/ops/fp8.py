"""`x @ W.T + bias` for the row-major E4M3 weights of mixed checkpoints, with a scale for each row and `block`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.ops.convert import NATIVE_DTYPES
from tcgen_ops.ops.library import allocates, has_kernels, native
from tcgen_ops.ops.matmul import autocast, has_kernel_for, needs_grad

# The limits of csrc/gemm/fp8_weights.h.
_MAX_ROWS, _STEP_K = 32, 64


@allocates
def dequantize(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    if has_kernels(codes) and dtype in NATIVE_DTYPES:
        return native.dequantize_fp8(codes, scales, block, dtype)
    return dequantize_in_torch(codes, scales, block, dtype)


def dequantize_in_torch(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    steps = scales.repeat_interleave(block, dim=1)[:, : codes.shape[1]]
    return (codes.view(torch.float8_e4m3fn).float() * steps).to(dtype)


@allocates
def linear(x: Tensor, codes: Tensor, scales: Tensor, block: int, bias: Tensor | None) -> Tensor:
    x, bias = autocast(x, bias)
    return (_Linear.apply if needs_grad(x, bias) else _product)(x, codes, scales, block, bias)


def _product(x: Tensor, codes: Tensor, scales: Tensor, block: int, bias: Tensor | None) -> Tensor:
    k = codes.shape[1]
    if x.is_cuda and has_kernel_for(x) and k % _STEP_K == block % _STEP_K == 0 and x.numel() <= _MAX_ROWS * k:
        return native.fp8_linear(x, codes, scales, block, bias)
    return F.linear(x, dequantize(codes, scales, block, x.dtype), bias)


class _Linear(torch.autograd.Function):
    """Keeps only the 8-bit weights between the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, block: int, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.block = block
        return _product(x, codes, scales, block, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        grad_x = grad @ dequantize(codes, scales, ctx.block, grad.dtype) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, grad.sum_to_size(len(codes)) if ctx.needs_input_grad[4] else None


@torch.library.register_fake("tcgen_ops::dequantize_fp8")
def _(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


@torch.library.register_fake("tcgen_ops::fp8_linear")
def _(x: Tensor, codes: Tensor, scales: Tensor, block: int, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])
