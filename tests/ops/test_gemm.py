"""The GPU kernels for 16-bit and 8-bit input. `make test-older-cards` runs this file on other cards' code too."""

import random
from itertools import product

import pytest
import torch

from tcgen_ops import FP4Linear, formats, ops
from tcgen_ops.formats import QuantizedWeight
from tcgen_ops.ops import layout
from tcgen_ops.ops.conformance import EDGE_SHAPES, Case, Trial

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:tcgen_ops was not built for this card")]

each_format = pytest.mark.parametrize("format", formats.FORMATS)
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_precision = pytest.mark.parametrize("bits", [16, 8])

SHAPES = (
    *EDGE_SHAPES,
    *((m, 200, 1088) for m in (1, 7, 16, 23, 32, 61)),
    *((m, 320, 1088) for m in (3, 29, 100, 250)),  # these can be gated
    (1400, 3520, 512),
    (150, 192, 320, 6),
    (5, 1001, 192),
    (9, 96, 9024),  # many laps of every ring
    (200, 72, 9024),
    (1500, 3000, 600),  # several tiles for each persistent CTA, and parts of the last ones
    (12, 264, 640, 9),
    (90, 70, 320, 40),
    (2000, 1400, 256, 7),
    (2, 70000, 64),
    (70000, 8, 32),
    (2, 200, 1088),
)


def variety(plans, extra=12):
    """The chosen plan, one of each compiled variant, and some more at random."""
    shuffled = random.Random(len(plans)).sample(plans, len(plans))

    def variant(plan):
        _, tile, _, ways, *_ = plan.name.split()
        rows, tokens = tile.split("x")
        return (
            plan.kernel,
            tokens,
            plan.kernel == "mma_skinny" and rows,
            plan.kernel == "mma_stream" and int(rows) // 32 * int(ways[1:]) > 12,
            *(part in plan.name for part in (" k1 w1 ", " c2 ", " p")),
        )

    return list(dict.fromkeys([*plans[:1], *{variant(plan): plan for plan in shuffled}.values(), *shuffled[:extra]]))


def offered(format, dtype, bits, *shape):
    """Empty for the few rows that are never rounded."""

    def plans(*shape):
        return [
            plan for plan in ops.candidates(ops.card(), format, dtype, bits, *shape) if plan.activation_bits == bits
        ]

    if not plans(256, 256, 256):
        pytest.skip(f"this card's code has no kernel for {dtype} at {bits} bits")
    return plans(*shape)


def results(weight, x, bits=16):
    """The output of a variety of plans."""
    packed, n = layout.pack(weight.to("cuda")), weight.out_features
    plans = variety(offered(weight.format, x.dtype, bits, len(x), n, x.shape[1]), extra=2)
    assert plans
    for plan in plans:
        yield plan.name, ops.run_plan(plan.name, x.cuda(), *packed, None, n).cpu()


def relative_error(out, expected):
    return float((out.double() - expected).norm() / expected.norm())


@each_format
@each_dtype
@each_precision
def test_plans_match_the_reference(format, dtype, bits):
    for seed, shape in enumerate(SHAPES):
        plans = variety(offered(format, dtype, bits, *shape))
        trial = Trial(Case(format, dtype, *shape, activation_bits=bits), torch.device("cuda"), seed)
        assert not {plan.name: fault for plan in plans if (fault := trial.fault_of(plan))}, trial.case


@each_precision
def test_random_problems(bits):
    draw = random.Random(bits)
    for seed in range(30):
        format = draw.choice(list(formats.FORMATS))
        m, n = (round(2 ** draw.uniform(0, top)) for top in (10, 12))
        shape = m, n, draw.choice([draw.randint(1, 3000), 64 * draw.randint(1, 60)])
        plans = variety(offered(format, torch.float16, bits, *shape), extra=0)[:6]
        trial = Trial(Case(format, torch.float16, *shape, activation_bits=bits), torch.device("cuda"), seed)
        assert not {plan.name: fault for plan in plans if (fault := trial.fault_of(plan))}, trial.case


@each_format
@each_dtype
@pytest.mark.parametrize(("bits", "m"), [(16, 8), (16, 128), (8, 128)])
def test_every_finite_scale_decodes_exactly(format, dtype, bits, m):
    """Each output picks one weight. Row r has scale byte r at most, and smaller ones beside it."""
    format = formats.get_format(format)
    tops = torch.arange(format.max_scale_byte + 1)[:, None]
    scales = (tops - torch.tensor([0, 1, 7, 24] + [40, 64, 100, 126] * format.has_tensor_scale)).clamp(min=0)
    codes = torch.randint(1, 8, (len(tops), 128), dtype=torch.uint8) + 8 * (torch.rand(len(tops), 128) < 0.5).byte()
    tensor_scale = torch.ones(1) if format.has_tensor_scale else None
    weight = QuantizedWeight(format, formats.pack_nibbles(codes), scales.byte(), 128, tensor_scale)
    picked = torch.arange(m) * (128 // m)
    # An input of 448 / 512 is exact after rounding, and keeps 6 * 2^125 finite.
    x = torch.eye(128)[picked] * 0.875
    dense = formats.simulate_fp8_weight(weight) if bits == 8 else weight.dequantize()
    expected = 0.875 * dense[:, picked].T.double()
    representable = (expected.abs() < torch.finfo(dtype).max) | (dtype == torch.float16)
    for name, out in results(weight, x.to(dtype), bits):
        # The input's scale is one rounded multiplication, which may decide a tie.
        slack = torch.finfo(dtype).eps * (bits == 8)
        close = out.double().isclose(expected.to(dtype).double(), rtol=slack, atol=slack * torch.finfo(dtype).tiny)
        assert close[representable].all(), name


@pytest.mark.parametrize(("bits", "m"), [(16, 1), (16, 100), (8, 100)])
def test_fp16_sums_are_scaled_before_they_are_narrowed(bits, m):
    weight = formats.quantize(torch.full((40, 256), 0.01), "nvfp4")
    for name, out in results(weight, torch.ones(m, 256, dtype=torch.float16), bits):
        assert out.float().allclose(torch.tensor(2.56), rtol=1e-3), name


@each_precision
def test_a_row_is_unaffected_by_its_neighbours(bits):
    weight, x = formats.quantize(torch.randn(72, 320), "nvfp4"), torch.randn(20, 320).half()
    loud = torch.cat([x[:1], x[1:] * 1000])
    for (name, quiet_out), (_, loud_out) in zip(results(weight, x, bits), results(weight, loud, bits), strict=True):
        assert quiet_out[0].equal(loud_out[0]), name


@each_dtype
@pytest.mark.parametrize("k", [8200, 16400, 25003, 32768])
def test_a_long_row_is_rounded_alike_in_any_batch(dtype, k):
    """With few rows a cluster shares each, and every CTA of it must find the row's maximum."""
    packed, counts = layout.pack(ops.quantize(torch.randn(40, k, device="cuda"), "nvfp4")), (20, 300, 600)
    x = torch.randn(600, k, device="cuda", dtype=dtype)
    x[range(20), torch.linspace(0, k - 1, 20).long()] = 300
    names = set.intersection(*({plan.name for plan in offered("nvfp4", dtype, 8, m, 40, k)} for m in counts))
    name = min(name for name in names if " p" not in name)
    few, *more = (ops.run_plan(name, x[:m], *packed, None, 40)[:20] for m in counts)
    assert few.isfinite().all() and all(few.equal(out) for out in more)


@each_format
@pytest.mark.parametrize(("k", "outliers"), list(product([4096, 28672], [1, 100, 1000])))
def test_8_bit_input_stays_within_4_5_percent(format, k, outliers):
    weight = ops.quantize(torch.randn(256, k, device="cuda"), format)
    x = torch.randn(128, k, device="cuda")
    x[:, torch.randperm(k)[:6]] *= outliers
    x = x.half()
    expected = (x.double() @ weight.dequantize().double().T).cpu()
    for name, out in results(weight, x, 8):
        assert relative_error(out, expected) < 0.045, name


@pytest.mark.parametrize("floor", [16, 8])
def test_every_row_count_across_the_dispatch_boundaries(floor):
    layer = FP4Linear.from_linear(
        torch.nn.Linear(1024, 3072, device="cuda", dtype=torch.float16), activation_bits=floor
    )
    x = torch.randn(3072, 1024, device="cuda", dtype=torch.float16)
    expected = torch.addmm(layer.bias.double(), x.double(), layer.dequantize(torch.float64).T).detach()
    with torch.no_grad():
        for m in (*range(1, 135), *range(135, 3072, 61), 3072):
            rounds = ops.choose(x.device, "nvfp4", x.dtype, floor, m, 3072, 1024).activation_bits < 16
            assert relative_error(layer(x[:m]), expected[:m]) < (0.045 if rounds else 3e-4), m


@pytest.mark.parametrize("m", [1, 16, 100, 400])
@pytest.mark.parametrize("in_graph", [False, True])
def test_weights_written_just_before_a_call_are_the_ones_used(m, in_graph):
    """Kernels start before their predecessor ends, and in a graph some read their weights that early."""
    size = 2048
    layers = [FP4Linear.from_linear(torch.nn.Linear(size, size, False, "cuda", torch.float16)) for _ in range(3)]
    x = torch.randn(m, size, device="cuda", dtype=torch.float16)
    expected = [layer(layer(layer(x))).clone() for layer in layers[1:]]

    def rewrite_and_run():
        for source in layers[1:] * 5:
            layers[0].row_table.copy_(source.row_table)
            torch.bitwise_and(source.tiles, 0xFF, out=layers[0].tiles)
            yield layers[0](layers[0](layers[0](x)))

    outputs = list(rewrite_and_run())
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = list(rewrite_and_run())
        graph.replay()
    assert all(output.equal(wanted) for output, wanted in zip(outputs, expected * 5, strict=True))


def test_scratch_memory_is_what_the_plan_says():
    layer = FP4Linear.from_linear(torch.nn.Linear(4096, 4096, False, "cuda", torch.float16))
    x = torch.randn(2048, 4096, device="cuda", dtype=torch.float16)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = layer(x)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= x.numel() + (2 << 20)
    assert torch.cuda.memory_allocated() - before == out.nbytes


@pytest.mark.parametrize("floor", [16, 8])
def test_tensors_past_2_to_the_31_elements(floor):
    if torch.cuda.mem_get_info()[0] < 14e9:
        pytest.skip("needs 14 GB on the card")
    layer = FP4Linear.from_linear(torch.nn.Linear(1024, 1024, False, "cuda", torch.float16), activation_bits=floor)
    x = torch.zeros((1 << 21) + 300, 1024, device="cuda", dtype=torch.float16)
    x[-400:].normal_()
    out = layer(x)
    assert relative_error(out[-400:], x[-400:].double() @ layer.dequantize(torch.float64).T) < (
        0.045 if floor < 16 else 3e-4
    )
    assert not out[:400].any()
    del x, out
    torch.cuda.empty_cache()
