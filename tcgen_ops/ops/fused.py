"""What lies between a decoder's GEMMs, for inference.

Each operator is first given in plain PyTorch, which defines its result and runs wherever no kernel fits. None waits for
the device, so all can be captured in a graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.ops.grouped import grouped_linear
from tcgen_ops.ops.layout import GROUP_ROWS
from tcgen_ops.ops.library import native
from tcgen_ops.ops.matmul import has_kernel_for, linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
# The kernels' limits, from csrc/fused/kernels.h.
_MAX_PLAIN_ROW, _MAX_GENERAL_ROW = 32768, 8192
_MAX_ADAPTERS = 12
# The adapters' kernels use no tensor cores, and are for up to this many rows times ranks.
_FEW_PRODUCTS = 8192


class Packed(NamedTuple):
    """The operands of `linear` after its input."""

    tiles: Tensor
    rows: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    activation_bits: int


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float
    plus_one: bool = False
    """Gemma's: the factor is `1 + weight`, and only the product is rounded."""
    inner_weight: Tensor | None = None
    """Of a second norm, which the input goes through before it is added to a residual."""
    inner_epsilon: float = 0.0

    @property
    def plain(self) -> bool:
        return not self.plus_one and self.inner_weight is None


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scale * x @ a.T @ b.T` to the outputs from `first` on."""

    a: Tensor
    b: Tensor
    first: int
    scale: float


def fits(x: Tensor, multiple: int = 8) -> bool:
    """Whether the kernels take `x`, given that they need its last dimension to be such a multiple."""
    return x.is_cuda and x.element_size() == 2 and x.shape[-1] % multiple == 0 and has_kernel_for(x)


def _has_norm_kernel(x: Tensor, norm: Norm) -> bool:
    return fits(x) and x.shape[-1] <= (_MAX_PLAIN_ROW if norm.plain else _MAX_GENERAL_ROW)


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    """RMSNorm of `x`; or of `residual`, after `x` is added to it in place."""
    if _has_norm_kernel(x, norm):
        return native.add_rms_norm.default(x, residual, *norm)
    if norm.inner_weight is not None:
        x = add_rms_norm(x, None, Norm(norm.inner_weight, norm.inner_epsilon, norm.plus_one))
    wide = (x if residual is None else residual.add_(x)).float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
    return (wide * (1 + norm.weight.float())).to(x.dtype) if norm.plus_one else norm.weight * wide.to(x.dtype)


def gate(x: Tensor, activation: str) -> Tensor:
    """`activation(first half) * second half` of the last dimension."""
    if fits(x, 16):
        return native.gate.default(x, activation)
    gates, ups = x.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gates) * ups


def project(x: Tensor, layer: Packed, offsets: Tensor | None = None) -> Tensor:
    """`linear`, or with `offsets` `grouped_linear`."""
    return linear(x, *layer) if offsets is None else grouped_linear(x, *layer[:3], offsets, *layer[3:])


def _gates_in_epilogue(x: Tensor, layer: Packed) -> bool:
    return fits(x, 1) and layer.out_features % (2 * GROUP_ROWS) == 0


def gated_linear(x: Tensor, layer: Packed, activation: str, offsets: Tensor | None = None) -> Tensor:
    """`gate` of `project`, in the GEMM's epilogue."""
    if _gates_in_epilogue(x, layer):
        return native.gated_linear.default(x, *layer, offsets, activation, "")
    return gate(project(x, layer, offsets), activation)


def norm_linear(x: Tensor, residual: Tensor | None, norm: Norm, layer: Packed, activation: str = "") -> Tensor:
    """`linear` or `gated_linear` of `add_rms_norm`. If the GEMM wants 8-bit input, the norm's kernel rounds it."""
    if _has_norm_kernel(x, norm) and (not activation or _gates_in_epilogue(x, layer)):
        return native.norm_linear.default(x, *layer, residual, *norm, activation)
    x = add_rms_norm(x, residual, norm)
    return gated_linear(x, layer, activation) if activation else linear(x, *layer)


def add_linear(total: Tensor, x: Tensor, layer: Packed) -> None:
    """Add `linear` of `x` to `total`, in the GEMM's epilogue."""
    if fits(total):
        native.add_linear.default(x, *layer, total, "")
    else:
        total += linear(x, *layer)


def _has_adapter_kernels(y: Tensor, x: Tensor, adapters: Sequence[Adapter]) -> bool:
    rows, ranks = x.numel() // x.shape[-1], sum(len(each.a) for each in adapters)
    if not (fits(y, 16) and fits(x) and len(adapters) <= _MAX_ADAPTERS and rows * ranks <= _FEW_PRODUCTS):
        return False
    matrices = [matrix for each in adapters for matrix in each[:2]]
    return (
        {matrix.dtype for matrix in matrices} in ({torch.float32}, {x.dtype})
        and all(matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 for matrix in matrices)
        and all(len(each.a) % 4 == len(each.b) % 8 == each.first % 8 == 0 for each in adapters)
    )


def adapt(y: Tensor, x: Tensor, adapters: Sequence[Adapter], activation: str = "") -> Tensor:
    """The result `y` of some layers, which it may overwrite, plus their adapters' terms for `x`; then `gate`."""
    if adapters and _has_adapter_kernels(y, x, adapters):
        return native.adapt.default(y, x, *map(list, zip(*adapters, strict=True)), activation)
    for a, b, first, scale in adapters:
        x = x.to(a.dtype)
        y[..., first : first + len(b)].add_(F.linear(F.linear(x, a), b), alpha=scale)
    return gate(y, activation) if activation else y


def _fake_linear(x: Tensor, n: int, activation: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], n // 2 if activation else n)


_FAKES: dict[str, Callable[..., Any]] = {
    "add_rms_norm": lambda x, *_: x.new_empty(x.shape),
    "gate": lambda x, _: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    "norm_linear": lambda x, *rest: _fake_linear(x, rest[3], activation=rest[-1]),
    "gated_linear": lambda x, *rest: _fake_linear(x, rest[3], activation=rest[-2]),
    "add_linear": lambda *_: None,
    "adapt": lambda y, *rest: _fake_linear(y, y.shape[-1], activation=rest[-1]),
}
for _name, _fake in _FAKES.items():
    torch.library.register_fake(f"tcgen_ops::{_name}", _fake)
