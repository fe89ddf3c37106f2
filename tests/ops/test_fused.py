"""The kernels between the GEMMs, against the same operators on the CPU, where they are plain PyTorch."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tcgen_ops import FP4Linear, ops
from tcgen_ops.nn.fused import Projection
from tcgen_ops.ops import fused, graphs
from tcgen_ops.ops.library import native
from tests.ops.test_gemm import variety

pytestmark = pytest.mark.gpu
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def on_gpu(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), arguments)


def assert_rounds_alike(actual, expected, ulps=2):
    """Element by element, with a floor under the magnitude for sums that cancel."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = expected.float().cpu()
    unit = torch.finfo(expected.dtype).eps * (wide.abs() + wide.square().mean(-1, keepdim=True).sqrt() + 1e-4)
    worst = float(((actual.float().cpu() - wide).abs() / unit).max())
    assert worst <= ulps


def random_norm(width, dtype):
    return fused.Norm((1 + 0.3 * torch.randn(width)).to(dtype), 1e-2)


def random_heads(batch, kv_heads, capacity, head_dim, dtype, normalized, sinks=0):
    angles = (torch.rand(capacity, head_dim // 2) * 7).repeat(1, 2)
    caches = [torch.randn(batch, kv_heads, capacity, head_dim).to(dtype) for _ in range(2)]
    norms = (random_norm(head_dim, dtype).weight, *random_norm(head_dim, dtype)) if normalized else ()
    sinks = (4 * torch.randn(sinks)).to(dtype) if sinks else None
    return fused.Heads(*caches, angles.cos().to(dtype), angles.sin().to(dtype), *norms, sinks=sinks)


def random_layer(n, k, dtype, activation_bits):
    if dtype == torch.bfloat16 and ops.card().code_sm < 80:
        pytest.skip("this card's code has no GEMM for bf16")
    weight = ops.quantize(torch.randn(n, k, device="cuda") * k**-0.5, "nvfp4")
    return FP4Linear.from_quantized(weight, torch.randn(n, device="cuda", dtype=dtype), dtype, activation_bits)


@dtypes
@pytest.mark.parametrize("rows, width", [(1, 8), (3, 72), (1, 4096), (200, 5120), (2, 16392), (2, 32768)])
def test_norm(dtype, rows, width):
    x, residual = torch.randn(2, rows, width).to(dtype) * torch.logspace(-1, 2, rows).to(dtype)[:, None]
    for arguments in (x, None, random_norm(width, dtype)), (x, residual, random_norm(width, dtype)):
        given = on_gpu(arguments)
        assert_rounds_alike(fused.add_rms_norm(*given), fused.add_rms_norm(*arguments))
    assert given[1].cpu().equal(residual)


@dtypes
@pytest.mark.parametrize("activation", fused.ACTIVATIONS)
def test_gate(dtype, activation):
    for shape in (1, 16), (3, 2, 4112):
        x = (torch.randn(shape) * 3).to(dtype)
        assert_rounds_alike(fused.gate(x.cuda(), activation), fused.gate(x, activation))
    extremes = torch.tensor([-6e4, -200, -20, 0, 1e-3, 20, 200, 6e4, *[1] * 8]).to(dtype)
    torch.testing.assert_close(fused.gate(extremes.cuda(), activation).cpu(), fused.gate(extremes, activation))


@dtypes
@pytest.mark.parametrize("rows, n, k", [(1, 96, 64), (16, 512, 1040), (1100, 4096, 2064), (520, 2048, 32784)])
def test_a_prologue_changes_no_bit_by_sharing_the_rounding_kernel(dtype, rows, n, k):
    packed = Projection(random_layer(n, k, dtype, 8)).joined
    x, residual = torch.randn(2, rows, k, device="cuda", dtype=dtype)
    norm, twin = on_gpu(random_norm(k, dtype)), residual.clone()
    with torch.no_grad():
        assert fused.norm_linear(x, residual, norm, packed).equal(
            ops.linear(fused.add_rms_norm(x, twin, norm), *packed)
        )
        assert residual.equal(twin)
        for activation in fused.ACTIVATIONS:
            assert fused.norm_linear(x, None, norm, packed, activation).equal(
                fused.gated_linear(fused.add_rms_norm(x, None, norm), packed, activation)
            )


@dtypes
@pytest.mark.parametrize("activation", fused.ACTIVATIONS)
@pytest.mark.parametrize("rows, n", [(1, 96), (20, 14336), (300, 1024), (5, 40)])
@torch.no_grad()
def test_a_gated_projection_is_its_two_layers(dtype, activation, rows, n):
    gate, up = random_layer(n, 256, dtype, 16), random_layer(n, 256, dtype, 16)
    x = torch.randn(rows, 256, device="cuda", dtype=dtype) * 4
    expected = fused.ACTIVATIONS[activation](gate(x).double()) * up(x).double()
    error = Projection(gate, up, activation=activation)(x) - expected
    assert error.norm() < torch.finfo(dtype).eps * expected.norm()


@dtypes
@pytest.mark.parametrize("m, n, k", [(1, 200, 1088), (23, 8, 192), (61, 200, 1088), (200, 72, 9024), (1500, 3000, 304)])
@torch.no_grad()
def test_every_gemm_adds_its_rounded_result_to_a_residual(dtype, m, n, k):
    packed = Projection(random_layer(n, k, dtype, 4)).joined
    x, guarded = torch.randn(m, k, device="cuda", dtype=dtype), torch.randn(m + 2, n, device="cuda", dtype=dtype)
    for plan in variety(ops.candidates(ops.card(), "nvfp4", dtype, 4, m, n, k), extra=30):
        actual, expected = guarded.clone(), guarded.clone()
        native.add_linear(x, *packed, actual[1:-1], plan.name)
        expected[1:-1] += ops.run_plan(plan.name, x, *packed[:4])
        assert actual.equal(expected), plan.name


@dtypes
@pytest.mark.parametrize(
    "heads, kv_heads, head_dim, normalized, window, sinks",
    [
        (32, 8, 128, False, 0, False),
        (9, 3, 64, True, 0, True),
        (2, 2, 64, False, 5, False),
        (44, 4, 128, True, 600, True),
    ],
)
class TestAttention:
    @pytest.mark.parametrize("tokens", [1, 37, 129, 900])
    @pytest.mark.parametrize("own_kernel", [False, True])
    def test_prompt(self, dtype, heads, kv_heads, head_dim, normalized, window, sinks, tokens, own_kernel, monkeypatch):
        if not own_kernel:
            monkeypatch.setattr(fused, "_is_hopper", lambda device: False)
        batch = 1 if tokens > 200 else 2
        cache = random_heads(batch, kv_heads, tokens + 13, head_dim, dtype, normalized, heads * sinks)
        cache.keys[:] = cache.values[:] = torch.nan
        arguments = torch.randn(batch, tokens, (heads + 2 * kv_heads) * head_dim).to(dtype), cache, 0.1, window
        given = on_gpu(arguments)
        assert_rounds_alike(fused.attend_prompt(*given), fused.attend_prompt(*arguments), ulps=4)
        assert_rounds_alike(given[1].keys.nan_to_num(7), cache.keys.nan_to_num(7))
        assert given[1].values.cpu().nan_to_num(7).equal(cache.values.nan_to_num(7))

    @pytest.mark.parametrize("places", [[0, 1, 15, 16, 17, 127, 128, 129, 300], [512, 513, 0], [2500], [1100, 40]])
    def test_step(self, dtype, heads, kv_heads, head_dim, normalized, window, sinks, places):
        batch = len(places)
        cache = random_heads(batch, kv_heads, max(places) + 1, head_dim, dtype, normalized, heads * sinks)
        for row, place in enumerate(places):
            cache.keys[row, :, place:] = cache.values[row, :, place:] = torch.nan
        qkv = torch.randn(batch, 1, (heads + 2 * kv_heads) * head_dim).to(dtype)
        arguments = qkv, cache, torch.tensor(places), torch.zeros(batch, heads, dtype=torch.int32), 0.15, window
        given = on_gpu(arguments)
        actual = fused.attend_step(*given)
        assert_rounds_alike(actual, fused.attend_step(*arguments), ulps=4)
        assert_rounds_alike(given[1].keys.nan_to_num(7), cache.keys.nan_to_num(7))
        assert given[1].values.cpu().nan_to_num(7).equal(cache.values.nan_to_num(7))
        assert all(fused.attend_step(*given).equal(actual) for _ in range(20))
        assert not given[3].any()


@pytest.mark.parametrize("batch, past", [(1, 100), (1, 3000), (16, 300), (40, 20), (150, 20)])
@pytest.mark.parametrize("bits", [16, 8])
@torch.no_grad()
def test_kernels_that_start_early_in_a_graph_give_the_same_bits(batch, past, bits):
    dtype, width = torch.bfloat16, 2048
    shapes = (3072, width), (width, width), (8192, width), (width, 4096)
    qkv, out, up, down = (
        Projection(random_layer(n, k, dtype, bits), activation="silu" * (n == 8192)) for n, k in shapes
    )
    cache, norm = on_gpu((random_heads(batch, 4, past + 8, 128, dtype, True), random_norm(width, dtype)))
    x, result = torch.zeros(2, batch, 1, width, dtype=dtype, device="cuda")
    positions = torch.zeros(batch, dtype=torch.long, device="cuda")
    counters = torch.zeros(batch, 16, dtype=torch.int32, device="cuda")
    steps = [positions.clone() for _ in range(6)]

    def run():
        result.copy_(x)
        for index, step in enumerate(steps):
            torch.add(positions, index, out=step)
        # One cache for all, so each block reads what the one before has just written.
        for step in steps:
            out.add_to(result, fused.attend_step(qkv.after_norm(result, None, norm), cache, step, counters, 0.1))
            down.add_to(result, up.after_norm(result, None, norm))

    run()
    graph = graphs.capture(run)
    for _ in range(30):
        x.normal_(), positions.random_(past // 2, past)
        saved = cache.keys.clone(), cache.values.clone()
        graph.replay()
        replayed = result.clone()
        cache.keys.copy_(saved[0]), cache.values.copy_(saved[1])
        run()
        assert replayed.equal(result)


@dtypes
def test_random_sizes(dtype, monkeypatch):
    draw, attention = random.Random(str(dtype)), TestAttention()

    def size(bits):
        return round(2 ** draw.uniform(0, bits))

    for _ in range(8):
        test_norm(dtype, size(7), 8 * size(10))
        test_a_prologue_changes_no_bit_by_sharing_the_rounding_kernel(dtype, size(10), 64 * size(6), 16 * size(8))
        kv_heads = size(2)
        heads = kv_heads * size(3), kv_heads, draw.choice([64, 128]), draw.random() < 0.5, draw.choice([0, size(9)])
        sinks = draw.random() < 0.5
        attention.test_prompt(dtype, *heads, sinks, size(9), True, monkeypatch)
        attention.test_step(dtype, *heads, sinks, [size(11) - 1 for _ in range(size(3))])


def test_schemas_and_fakes():
    dtype = torch.float16
    x, residual = torch.randn(2, 3, 1, 256, device="cuda", dtype=dtype)
    norm, cache = on_gpu((random_norm(256, dtype), random_heads(3, 1, 4, 64, dtype, True)))
    wide = Projection(random_layer(64, 256, dtype, 4)).joined
    places, counters = torch.tensor([0, 1, 3], device="cuda"), torch.zeros(3, 2, dtype=torch.int32, device="cuda")
    for operator, *arguments in [
        (native.add_rms_norm, x, residual, *norm),
        (native.gate, x, "silu"),
        (native.norm_linear, x, *wide, residual, *norm, "silu"),
        (native.gated_linear, x, *wide, None, "gelu", ""),
        (native.add_linear, x, *wide, x.new_zeros(3, 64), ""),
        (native.rotate_prompt, x, *cache),
        (native.attend_step, x, *cache, places, counters, 0.1, 0),
        *[(native.attend_prompt, x, *cache, 0.1, 0)] * fused._is_hopper(x.device),
    ]:
        torch.library.opcheck(operator.default, tuple(arguments), test_utils=("test_schema", "test_faketensor"))


def test_operands_that_do_not_fit_are_refused():
    x = torch.zeros(2, 1, 256, device="cuda", dtype=torch.float16)
    cache = on_gpu(random_heads(2, 1, 4, 64, x.dtype, False))
    with pytest.raises(RuntimeError, match="the norm's weight must hold 256 values"):
        fused.add_rms_norm(x, None, fused.Norm(x[0, 0, :8], 1e-5))
    with pytest.raises(RuntimeError, match="the activation must be"):
        fused.gate(x, "relu")
    with pytest.raises(RuntimeError, match="a cache of 4 tokens cannot take 5"):
        fused.attend_prompt(x.repeat(1, 5, 1), cache, 1.0)
