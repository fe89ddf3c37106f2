"""The 8-bit layers of mixed checkpoints."""

import random

import pytest
import torch
import torch.nn.functional as F

from tcgen_ops.nn.fp8 import FP8Linear, FP8Weight
from tcgen_ops.ops import fp8
from tcgen_ops.ops.conformance import Reference
from tcgen_ops.ops.library import native
from tcgen_ops.ops.matmul import has_kernel_for

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def make(n, k, block, device, dtype):
    """Every code but NaN. Also returns the weights, decoded by torch."""
    codes = torch.randint(127, (n, k), dtype=torch.uint8) | torch.randint(2, (n, k), dtype=torch.uint8) << 7
    scales = 1e-3 * torch.randn(n, -(-k // block)).exp()
    layer = FP8Linear(FP8Weight(codes, scales, block), torch.nn.Parameter(torch.randn(n).to(dtype)), dtype)
    return layer.to(device), fp8.dequantize_in_torch(codes, scales, block, torch.float32).to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_random_problems(device, dtype):
    draw = random.Random(0)
    for _ in range(60 if device == "cuda" else 15):
        m, n = draw.choice([1, 8, 9, 16, 17, 32, 33, draw.randint(0, 40)]), draw.randint(1, 100)
        k = draw.choice([draw.randint(1, 300), 64 * draw.randint(1, 8), 64 * draw.randint(1, 80)])
        layer, dense = make(n, k, draw.choice([k, k, 4, 32, 128]), device, dtype)
        assert layer.dequantize().equal(dense.to(dtype))
        x = torch.full((m * k + 9,), torch.nan, device=device, dtype=dtype)[draw.choice([1, 8]) :][: m * k]
        x = x.view(m, k).normal_()
        if x.is_cuda and has_kernel_for(x) and m <= 32 and k % 64 == layer.block % 64 == 0:
            assert Reference(x, dense, layer.bias, dtype, 16).error_of(layer(x)) is None, (m, n, k, layer.block)
        else:
            assert layer(x).equal(F.linear(x, dense.to(dtype), layer.bias)), (m, n, k, layer.block)


def test_gradients_keep_only_the_8_bit_weights(device):
    layer, dense = make(50, 128, 64, device, torch.float16)
    x = torch.randn(2, 3, 128, device=device, dtype=torch.float16, requires_grad=True)
    out = layer(x)
    assert sum(tensor.nbytes for tensor in out.grad_fn.saved_tensors) < 1.1 * dense.numel()
    upstream = torch.randn_like(out)
    ours = torch.autograd.grad(out, (x, layer.bias), upstream)
    theirs = torch.autograd.grad(F.linear(x, dense.half(), layer.bias), (x, layer.bias), upstream)
    torch.testing.assert_close(ours, theirs)


@torch.no_grad()
def test_it_compiles(device):
    layer, _ = make(50, 128, 64, device, torch.float16)
    weight = layer.quantized_weight()
    torch.library.opcheck(native.dequantize_fp8, (weight.codes, weight.scales, 64, torch.float16))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 17, 300):
        x = torch.randn(rows, 128, device=device, dtype=torch.float16)
        assert compiled(x).equal(layer(x))
    if device == "cuda":
        torch.library.opcheck(native.fp8_linear, (x[:3], weight.codes, weight.scales, 64, None))
