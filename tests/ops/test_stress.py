"""Whatever kernel dispatch picks, under random shapes, strides, dtypes and scales, and past 32-bit indices."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

from tcgen_ops import FP4Linear, formats, ops
from tcgen_ops.formats import QuantizedWeight
from tcgen_ops.nn import FP4GroupedLinear
from tcgen_ops.nn.fused import Projection
from tcgen_ops.ops import layout
from tcgen_ops.ops.conformance import Reference
from tests.ops.test_gemm import variety

pytestmark = pytest.mark.filterwarnings("ignore:tcgen_ops was not built for this card")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def size(draw, bits):
    """Of any magnitude, and often at or beside a multiple of a tile."""
    value = round(2 ** draw.uniform(0, bits))
    return max(1, draw.choice([value, value // 32 * 32 + draw.choice([-1, 0, 0, 1])]))


def scattered(values, draw):
    """The same values with random strides and offset. NaN lies in the gaps, to show any read of them."""
    order = draw.choice([list(range(values.dim())), draw.sample(range(values.dim()), values.dim())])
    cuts = [(count, draw.choice([0, 0, 1, 8]), draw.choice([1, 1, 1, 2])) for count in values.permute(order).shape]
    room = values.new_full([start + count * step for count, start, step in cuts], torch.nan)
    view = room[tuple(slice(start, None, step) for _, start, step in cuts)]
    return view.permute(np.argsort(order).tolist()).copy_(values)


def random_operands(draw, device, dtype, format, m, n, k):
    """Rows of unequal size, and tensors as large or small as the dtype allows."""
    reach = 4 if dtype == torch.float16 else 40
    x, weight = (
        torch.randn(rows, k, device=device)
        * torch.rand(rows, 1, device=device).mul(-3).exp()
        * 2.0 ** draw.randint(-reach, reach // 2)
        for rows in (m, n)
    )
    bias = torch.randn(n, device=device) * x.abs().max() * weight.abs().max()
    return x.to(dtype), ops.quantize(weight, format), bias.to(dtype)


def error_of(out, x, weight, bias, bits):
    rounded = formats.simulate_fp8_input(x) if bits == 8 else x
    rounded = formats.simulate_fp4_input(x, weight.format) if bits == 4 else rounded
    dense = formats.simulate_fp8_weight(weight) if bits == 8 else weight.dequantize()
    return Reference(rounded, dense, bias, out.dtype, bits).error_of(out)


def has_kernel(device, dtype):
    """Cards without bf16 decode to it and call torch, which rounds each weight once more."""
    return dtype == torch.float32 or ops.choose(torch.device(device), "nvfp4", dtype, 16, 1, 1, 1).kernel != "torch"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", formats.FORMATS)
@torch.no_grad()
def test_random_layers(device, format, dtype):
    if not has_kernel(device, dtype):
        pytest.skip(f"this card has no kernel for {dtype}")
    draw, top = random.Random(f"{format} {dtype}"), 13 if device == "cuda" else 9
    for _ in range(50 if device == "cuda" else 25):
        leading = draw.choice([[], [size(draw, top - 1)], [size(draw, top - 1)], [size(draw, 3), size(draw, top - 4)]])
        m, n, k, floor = torch.Size(leading).numel(), size(draw, top), size(draw, top), draw.choice([4, 8, 16])
        floor = 16 if dtype == torch.float32 else floor  # With another, a GPU computes in bf16.
        x, weight, bias = random_operands(draw, device, dtype, format, m, n, k)
        layer = FP4Linear.from_quantized(weight, bias, dtype, floor)
        out = layer(scattered(x.view(*leading, k), draw))
        plan = ops.choose(x.device, format, dtype, floor, m, n, k)
        assert out.shape == (*leading, n) and plan.activation_bits >= floor and layer.kernel_for(m) == plan.kernel
        assert error_of(out.view(m, n), x, weight, bias, plan.activation_bits) is None, (m, n, k, plan.name)


@pytest.mark.parametrize("format", formats.FORMATS)
@torch.no_grad()
def test_random_experts_from_several_threads_and_streams(device, format):
    def sweep(seed):
        draw, top = random.Random(seed), 10 if device == "cuda" else 7
        for _ in range(6):
            counts = [1, *(draw.choice([0, size(draw, top - 1)]) for _ in range(size(draw, 4)))]
            m, n, k, floor = sum(counts), size(draw, top), size(draw, top), draw.choice([4, 8, 16])
            dtype = draw.choice([dtype for dtype in DTYPES[:2] if has_kernel(device, dtype)])
            x, weight, bias = random_operands(draw, device, dtype, format, m, len(counts) * n, k)
            layer = FP4GroupedLinear(len(counts), k, n, True, device, dtype, format, floor).requires_grad_(False)
            layer.set_weight(weight)
            layer.bias.copy_(bias.view(-1, n))
            starts, bits = [0, *accumulate(draw.sample(counts, len(counts)))], 16
            out = layer(scattered(x, draw), torch.tensor(starts, dtype=torch.int32, device=device))
            if x.is_cuda:
                bits = ops.candidates(ops.card(), format, dtype, floor, m, n, k, len(counts))[0].activation_bits
            for e, (a, b) in enumerate(pairwise(starts)):
                own = weight.take_rows(slice(e * n, e * n + n))
                assert a == b or error_of(out[a:b], x[a:b], own, layer.bias[e], bits) is None, (seed, m, n, k)

    def on_a_stream(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            sweep(seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(on_a_stream, range(4)))


@pytest.fixture
def huge_zeros(device):
    """On a CPU, pages that are never written take no memory."""
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB on the card")

    def make(*shape, dtype):
        if device == "cuda":
            return torch.zeros(shape, dtype=dtype, device=device)
        return torch.from_numpy(np.zeros(torch.Size(shape).numel() * dtype.itemsize, np.uint8)).view(dtype).view(shape)

    yield make
    torch.cuda.empty_cache()


@pytest.mark.parametrize("format", formats.FORMATS)
def test_weights_past_2_to_the_32_elements(device, format, huge_zeros):
    n, k = (1 << 17) + 64, 1 << 15
    weight = ops.quantize(torch.randn(64, k, device=device), format)
    last_tiles, last_rows = layout.pack(weight)
    tiles, rows = huge_zeros(n // 32, *last_tiles.shape[1:], dtype=torch.uint8), last_rows.repeat(n // 64, 1)
    tiles[-2:] = last_tiles
    for m in (1, 24, 200) if device == "cuda" else (1,):
        x = torch.randn(m, k, device=device, dtype=torch.float16)
        results = [(ops.linear(x, tiles, rows, None, n, k, 16), 16)]
        if x.is_cuda:
            plans = variety(ops.candidates(ops.card(), format, x.dtype, 4, m, n, k), extra=0)
            results += [(ops.run_plan(plan.name, x, tiles, rows, None, n), plan.activation_bits) for plan in plans]
        for out, bits in results:
            assert error_of(out[:, -64:], x, weight, x.new_zeros(64), bits) is None and not out[:, :-64].any()
    if x.is_cuda:
        dense = ops.dequantize(tiles, rows, n, k, torch.float16)
        assert dense[-64:].equal(weight.dequantize(torch.float16))
        for quantize in (ops.quantize, ops.search):
            whole, part = quantize(dense, format), quantize(dense[-64:], format)
            assert whole.codes[-64:].equal(part.codes) and whole.scales[-64:].equal(part.scales)
        assert layout.pack(whole)[0][-2:].equal(layout.pack(part)[0])


@pytest.mark.parametrize("m", [3, 33, 257])
def test_input_rows_more_than_2_to_the_31_elements_apart(device, m, huge_zeros):
    x = huge_zeros(m, (1 << 31) // (m - 1) + 64, dtype=torch.float16)[:, :256].normal_()
    layer = FP4Linear.from_quantized(ops.quantize(torch.randn(200, 256, device=device), "nvfp4"))
    assert layer(x).equal(layer(x.contiguous()))


@pytest.mark.gpu
def test_experts_past_2_to_the_32_weights():
    if torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB on the card")
    layer = FP4GroupedLinear(257, 4096, 4096, False, "cuda", torch.float16, activation_bits=16)
    weight = ops.quantize(torch.randn(4096, 4096, device="cuda"), "nvfp4")
    layer.tiles[-1], layer.row_table[-1] = layout.pack(weight)
    for m in (2, 300):
        x = torch.randn(m, 4096, device="cuda", dtype=torch.float16)
        out = layer(x, torch.tensor([0] * 257 + [m], dtype=torch.int32, device="cuda"))
        assert error_of(out, x, weight, x.new_zeros(4096), 16) is None


def test_a_cpu_layer_carries_on_after_running_out_of_memory():
    weight = QuantizedWeight.concatenate([formats.quantize(torch.randn(64, 8), "nvfp4")] * 2048)
    layer, x = FP4Linear.from_quantized(weight), torch.randn(2, 8)
    with pytest.raises(torch.OutOfMemoryError, match="CPU out of memory"):
        layer(x[:1].expand(2 * 10**9, 8))
    assert error_of(layer(x), x, weight, x.new_zeros(weight.out_features), 16) is None


@torch.no_grad()
def test_joined_layers_keep_their_own_tensor_scales(device):
    dtype = torch.float16
    weights = [ops.quantize(amax * (2 * torch.rand(64, 128, device=device) - 1), "nvfp4") for amax in (1, 4)]
    x = torch.randn(3, 128, device=device, dtype=dtype)
    out = ops.linear(x, *Projection(*(FP4Linear.from_quantized(w, None, dtype, 16) for w in weights)).joined)
    for half, weight in zip(out.chunk(2, dim=1), weights, strict=True):
        assert error_of(half, x, weight, x.new_zeros(64), 16) is None
