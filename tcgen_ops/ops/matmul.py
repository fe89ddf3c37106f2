"""`x @ W.T + bias` for tiled weights: on a kernel where one fits, else by decoding a band of rows at a time."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.ops import plans
from tcgen_ops.ops.convert import NATIVE_DTYPES, dequantize
from tcgen_ops.ops.layout import GROUP_ROWS
from tcgen_ops.ops.library import WITH_CUDA, allocates, native

# Bounds the memory that decoded weights take.
_BAND_BYTES = 1 << 28

_linear = native.linear.default
_linear_no_grad = native.linear_no_grad.default


@cache
def _probe_gpu(index: int) -> tuple[torch.dtype, ...]:
    if not WITH_CUDA:
        warnings.warn(
            "tcgen_ops has no kernels for this GPU, so FP4 layers run in plain PyTorch. "
            "For an NVIDIA card, reinstall it on this machine with `pip install --no-cache-dir`.",
            stacklevel=2,
        )
        return ()
    card = plans.card(index)
    if not card.native:
        warnings.warn(
            f"tcgen_ops was not built for this card (sm_{card.sm}), so it runs only the weight-only kernels. "
            "Reinstall it on this machine to get the card's own.",
            stacklevel=2,
        )
    return tuple(dtype for dtype in NATIVE_DTYPES if plans.candidates(card, "nvfp4", dtype, 16, 1, 1, 1))


def _gpu_takes(index: int, dtype: torch.dtype) -> bool:
    return dtype in _probe_gpu(index)


# All that torch.compiler.assume_constant_result does, except importing the compiler, which takes a second.
vars(_gpu_takes)["_dynamo_marked_constant"] = True


def has_kernel_for(x: Tensor) -> bool:
    if x.is_cuda:
        return _gpu_takes(x.get_device(), x.dtype)
    return (x.is_cpu or x.is_meta) and x.dtype in NATIVE_DTYPES


def runs_in_bf16(x: Tensor, activation_bits: int) -> bool:
    """No GPU kernel takes float32, so a layer that may round its input takes the bf16 ones."""
    return (
        x.dtype == torch.float32 and x.is_cuda and activation_bits < 16 and _gpu_takes(x.get_device(), torch.bfloat16)
    )


def autocast(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The operands as `F.linear` would see them."""
    if torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        if x.dtype in NATIVE_DTYPES:
            return x.to(dtype), None if bias is None else bias.to(dtype)
    return x, bias


def needs_grad(x: Tensor, other: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (other is not None and other.requires_grad))


@allocates
def linear(
    x: Tensor,
    tiles: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    activation_bits: int,
) -> Tensor:
    x, bias = autocast(x, bias)
    if not has_kernel_for(x) or not in_features:
        if runs_in_bf16(x, activation_bits):
            out = linear(x.bfloat16(), tiles, rows, None, out_features, in_features, activation_bits)
            return out.float() if bias is None else out + bias.float()
        return _linear_in_torch(x, tiles, rows, bias, out_features, in_features)
    run: Callable[..., Tensor] = _linear_no_grad
    if needs_grad(x, bias):
        run = _linear if torch.compiler.is_compiling() else _EagerLinear.apply
    return run(x, tiles, rows, bias, out_features, in_features, activation_bits)


def run_plan(
    plan: str,
    x: Tensor,
    tiles: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    out_features: int,
    offsets: Tensor | None = None,
) -> Tensor:
    """`linear` on one of `candidates`, by name: for tests and benchmarks."""
    return native.run_plan(x, tiles, rows, bias, offsets, out_features, x.shape[-1], plan)


def _bands(tiles: Tensor, rows: Tensor, n: int, k: int, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    """Yields the first row and the decoded weights of each band."""
    groups = max(1, _BAND_BYTES // (GROUP_ROWS * max(k, 1) * dtype.itemsize))
    for group in range(0, max(len(tiles), 1), groups):
        first, last = group * GROUP_ROWS, (group + groups) * GROUP_ROWS
        yield first, dequantize(tiles[group : group + groups], rows[first:last], min(n, last) - first, k, dtype)


def input_gradient(grad: Tensor, tiles: Tensor, rows: Tensor, n: int, k: int) -> Tensor:
    if n * k * grad.element_size() <= _BAND_BYTES:
        return grad @ dequantize(tiles, rows, n, k, grad.dtype)
    total = grad.new_zeros(*grad.shape[:-1], k, dtype=torch.promote_types(grad.dtype, torch.float32))
    for first, band in _bands(tiles, rows, n, k, grad.dtype):
        total += grad[..., first : first + len(band)] @ band
    return total.to(grad.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tiles, rows, _, ctx.n, ctx.k, *_ = inputs
    ctx.save_for_backward(tiles, rows)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding the input counts as the identity. Only packed weights are kept between the passes."""
    tiles, rows = ctx.saved_tensors
    grad_x = input_gradient(grad, tiles, rows, ctx.n, ctx.k) if ctx.needs_input_grad[0] else None
    grad_bias = grad.sum_to_size(ctx.n) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None, None, None


class _EagerLinear(torch.autograd.Function):
    """Takes the host half as long as the gradient that is registered with the operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _linear_no_grad(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


@torch.library.custom_op("tcgen_ops::linear_in_torch", mutates_args=())
def _linear_op_in_torch(
    x: Tensor, tiles: Tensor, rows: Tensor, bias: Tensor | None, n: int, k: int, bits: int
) -> Tensor:
    out = x.new_empty(*x.shape[:-1], n)
    for first, band in _bands(tiles, rows, n, k, x.dtype):
        outputs = slice(first, first + len(band))
        out[..., outputs] = torch.nn.functional.linear(x, band, None if bias is None else bias[outputs])
    return out


def _linear_in_torch(x: Tensor, tiles: Tensor, rows: Tensor, bias: Tensor | None, n: int, k: int) -> Tensor:
    _check_input(x, tiles, k)
    return _linear_op_in_torch(x, tiles, rows, bias, n, k, 16)


def _check_input(x: Tensor, tiles: Tensor, k: int) -> None:
    if not x.is_floating_point():
        raise RuntimeError(f"the layer takes floating-point input, got {x.dtype}")
    if x.dim() == 0 or x.shape[-1] != k:
        raise RuntimeError(f"the layer takes {k} input features, but the input's shape is {list(x.shape)}")
    if x.device != tiles.device:
        raise RuntimeError(f"the input and the layer's weights are on different devices: {x.device} and {tiles.device}")


def _fake(x: Tensor, tiles: Tensor, rows: Tensor, bias: Tensor | None, n: int, k: int, bits: int) -> Tensor:
    _check_input(x, tiles, k)
    return x.new_empty(*x.shape[:-1], n)


torch.library.register_fake("tcgen_ops::linear_no_grad", _fake)
for _name in ("tcgen_ops::linear", "tcgen_ops::linear_in_torch"):
    torch.library.register_fake(_name, _fake)
    torch.library.register_autograd(_name, _backward, setup_context=_save)
