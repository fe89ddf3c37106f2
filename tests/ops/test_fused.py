"""The kernels between the GEMMs, against the same operators on the CPU, where they are plain PyTorch."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tcgen_ops import FP4Linear, ops
from tcgen_ops.nn.fused import Projection
from tcgen_ops.ops import attention, fused, graphs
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


def random_gemma_norms(width, dtype):
    """One for an input alone, and one for an input and a residual."""
    weights = (0.3 * torch.randn(2, width)).to(dtype)
    return fused.Norm(weights[0], 1e-2, True), fused.Norm(weights[0], 1e-2, True, weights[1], 0.3)


def random_heads(batch, kv_heads, capacity, head_dim, dtype, normalized=False, sinks=0, rotated=None, **more):
    angles = (torch.rand(capacity, (rotated or head_dim) // 2) * 7).repeat(1, 2)
    caches = [torch.randn(batch, kv_heads, capacity, head_dim).to(dtype) for _ in range(2)]
    weights = [random_norm(head_dim, dtype).weight - more.get("plus_one", 0) * 1 for _ in range(2)]
    norms = (*weights, 1e-2) if normalized else ()
    sinks = (4 * torch.randn(sinks)).to(dtype) if sinks else None
    return attention.Heads(*caches, angles.cos().to(dtype), angles.sin().to(dtype), *norms, sinks=sinks, **more)


def random_adapters(k, dtype, *places):
    """Each place is a first output, a number of outputs and a rank."""
    return [
        fused.Adapter(
            (torch.randn(r, k) * k**-0.5).to(dtype), (torch.randn(n, r) * r**-0.5).to(dtype), first, 0.3 + i / 7
        )
        for i, (first, n, r) in enumerate(places)
    ]


def random_layer(n, k, dtype, activation_bits):
    if dtype == torch.bfloat16 and ops.card().code_sm < 80:
        pytest.skip("this card's code has no GEMM for bf16")
    weight = ops.quantize(torch.randn(n, k, device="cuda") * k**-0.5, "nvfp4")
    return FP4Linear.from_quantized(weight, torch.randn(n, device="cuda", dtype=dtype), dtype, activation_bits)


@dtypes
@pytest.mark.parametrize("rows, width", [(1, 8), (3, 72), (1, 4096), (200, 5120), (2, 8192), (2, 16392), (2, 32768)])
def test_norm(dtype, rows, width):
    x, residual = torch.randn(2, rows, width).to(dtype) * torch.logspace(-1, 2, rows).to(dtype)[:, None]
    for arguments in (x, None, random_norm(width, dtype)), (x, residual, random_norm(width, dtype)):
        given = on_gpu(arguments)
        assert_rounds_alike(fused.add_rms_norm(*given), fused.add_rms_norm(*arguments))
    assert given[1].cpu().equal(residual)
    for arguments in zip((x, x), (None, residual), random_gemma_norms(width, dtype), strict=True):
        given = on_gpu(arguments)
        actual, expected = fused.add_rms_norm(*given), fused.add_rms_norm(*arguments)
        assert_rounds_alike(actual, expected)
        assert (actual.cpu() != expected).sum() <= 2 + expected.numel() // 50  # as it would not with a second rounding
    assert_rounds_alike(given[1], residual)


@dtypes
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "rows, n, k, activation, places",
    [
        (1, 6144, 4096, "", [(0, 4096, 16), (4096, 1024, 16), (5120, 1024, 16)]),
        (7, 400, 72, "gelu_tanh", [(0, 200, 4), (200, 200, 36), (8, 384, 8)]),
        (130, 48, 9000, "silu", [(24, 24, 12)]),
        (3, 208, 8, "", [(8 * i, 104, 4) for i in range(12)]),
    ],
)
def test_adapters(dtype, wide, rows, n, k, activation, places):
    y, x = torch.randn(rows, n).to(dtype), torch.randn(rows, k).to(dtype)
    adapters = random_adapters(k, torch.float32 if wide else dtype, *places)
    given, exact = on_gpu((y, x, adapters)), tree_map_only(torch.Tensor, torch.Tensor.double, (y, x, adapters))
    if not fused.fits(given[0]):
        pytest.skip("this card's code has no kernels for bf16")
    assert fused._has_adapter_kernels(*given)
    expected = fused.adapt(*exact).to(dtype)
    assert_rounds_alike(fused.adapt(*given), expected, ulps=1)
    if activation:
        assert fused.adapt(*given, activation).equal(fused.gate(fused.adapt(*given), activation))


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
    sandwich, norm, twin = on_gpu((random_gemma_norms(k, dtype)[1], random_norm(k, dtype), residual.clone()))
    with torch.no_grad():
        for each in sandwich, norm:
            assert fused.norm_linear(x, residual, each, packed).equal(
                ops.linear(fused.add_rms_norm(x, twin, each), *packed)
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


@pytest.mark.parametrize("batch, past", [(1, 100), (1, 3000), (16, 300), (40, 20), (150, 20)])
@pytest.mark.parametrize("bits, head_dim, rank", [(16, 128, 0), (8, 128, 0), (8, 256, 8)])
@torch.no_grad()
def test_kernels_that_start_early_in_a_graph_give_the_same_bits(batch, past, bits, head_dim, rank):
    """With a rank, the layers have adapters and the norms are Gemma's."""
    dtype, width = torch.bfloat16, 2048
    shapes = (3072, width), (width, width), (8192, width), (width, 4096)
    qkv, out, up, down = (
        Projection(
            random_layer(n, k, dtype, bits),
            activation="silu" * (n == 8192),
            adapters=on_gpu(random_adapters(k, torch.float32, *[(0, n, rank)] * bool(rank))),
        )
        for n, k in shapes
    )
    cache = on_gpu(random_heads(batch, 512 // head_dim, past + 8, head_dim, dtype, True))
    first, norm = on_gpu(random_gemma_norms(width, dtype) if rank else [random_norm(width, dtype)] * 2)
    x, result = torch.zeros(2, batch, 1, width, dtype=dtype, device="cuda")
    positions = torch.zeros(batch, dtype=torch.long, device="cuda")
    counters = torch.zeros(batch, width // head_dim, dtype=torch.int32, device="cuda")
    steps = [positions.clone() for _ in range(6)]

    def run():
        result.copy_(x)
        for index, step in enumerate(steps):
            torch.add(positions, index, out=step)
        # One cache for all, so each block reads what the one before has just written.
        hidden = result, None, first
        for step in steps:
            attended = attention.attend_step(qkv.after_norm(*hidden), cache, step, counters, 0.1)
            hidden = *down.add_to(result, up.after_norm(*out.add_to(result, attended), norm)), norm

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
def test_random_sizes(dtype):
    draw = random.Random(str(dtype))

    def size(bits):
        return round(2 ** draw.uniform(0, bits))

    for _ in range(8):
        test_norm(dtype, size(7), 8 * size(10))
        test_a_prologue_changes_no_bit_by_sharing_the_rounding_kernel(dtype, size(10), 64 * size(6), 16 * size(8))
        n, first = 16 * size(8), 8 * draw.randrange(2)
        test_adapters(dtype, draw.random() < 0.5, size(6), n, 8 * size(10), "gelu", [(first, n - 8, 4 * size(4))])


def test_schemas_and_fakes():
    dtype = torch.float16
    x, residual = torch.randn(2, 3, 1, 256, device="cuda", dtype=dtype)
    norm, cache = on_gpu((random_norm(256, dtype), random_heads(3, 1, 4, 64, dtype, True)))
    wide = Projection(random_layer(64, 256, dtype, 4)).joined
    places, counters = torch.tensor([0, 1, 3], device="cuda"), torch.zeros(3, 2, dtype=torch.int32, device="cuda")
    for operator, *arguments in [
        (native.add_rms_norm, x, residual, *norm),
        (native.gate, x, "silu"),
        (native.adapt, x, residual, [x.new_ones(4, 256)], [x.new_ones(8, 4)], [8], [0.5], "silu"),
        (native.norm_linear, x, *wide, residual, *norm, "silu"),
        (native.gated_linear, x, *wide, None, "gelu", ""),
        (native.add_linear, x, *wide, x.new_zeros(3, 64), ""),
        (native.rotate_prompt, x, *cache),
        (native.attend_step, x, *cache, places, counters, 0.1, 0),
        *[(native.attend_prompt, x, *cache, 0.1, 0)] * attention._is_hopper(x.device),
    ]:
        torch.library.opcheck(operator.default, tuple(arguments), test_utils=("test_schema", "test_faketensor"))


def test_operands_that_do_not_fit_are_refused():
    x = torch.zeros(2, 1, 256, device="cuda", dtype=torch.float16)
    cache = on_gpu(random_heads(2, 1, 4, 64, x.dtype, False))
    with pytest.raises(RuntimeError, match="the norm's weight must hold 256 values"):
        fused.add_rms_norm(x, None, fused.Norm(x[0, 0, :8], 1e-5))
    with pytest.raises(RuntimeError, match="the activation must be"):
        fused.gate(x, "relu")
    with pytest.raises(RuntimeError, match="whole eights among the layers'"):
        fused.adapt(x, x, on_gpu(random_adapters(256, x.dtype, (248, 16, 4))))
    with pytest.raises(RuntimeError, match="a cache of 4 tokens cannot take 5"):
        attention.attend_prompt(x.repeat(1, 5, 1), cache, 1.0)
