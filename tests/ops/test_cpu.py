"""The CPU kernel, on every instruction set that this machine has."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import FP4Linear, formats, ops
from tcgen_ops.formats import FORMATS, QuantizedWeight
from tcgen_ops.ops.library import native

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# One row, the rest of the few-row kernel, and the kernel for many rows.
ROWS = [1, 3, 40]


@pytest.fixture(scope="module", autouse=True, params=["portable", "avx2", "avx512", "avx512_bf16", "amx"])
def instruction_set(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCGEN_CPU_ISA", request.param)
        try:
            native.cpu_instruction_set()
        except RuntimeError:
            pytest.skip(f"this CPU has no {request.param}")
        yield request.param


def assert_matches_reference(weight, x, bias=None):
    dense = weight.dequantize().double()
    offset = 0 if bias is None else bias.double()
    expected = x.double() @ dense.T + offset
    info = torch.finfo(x.dtype)
    summing = 2e-6 * (x.double().abs() @ dense.abs().T + abs(offset))
    rounding = info.eps / 2 * expected.abs().clamp(min=info.tiny)
    y = FP4Linear.from_quantized(weight, bias)(x)
    assert y.dtype == x.dtype
    assert ((y - expected).abs() <= summing + rounding).all()


@given(
    format=st.sampled_from(list(FORMATS)),
    dtype=st.sampled_from(DTYPES),
    m=st.integers(1, 70),
    n=st.integers(1, 300),
    k=st.integers(1, 1200),
    with_bias=st.booleans(),
)
def test_any_shape_from_a_misaligned_view(format, dtype, m, n, k, with_bias):
    # NaN beside the view shows any read past its rows.
    x = torch.full((m, k + 3), torch.nan, dtype=dtype)[:, 1 : k + 1].normal_()
    bias = torch.randn(n, dtype=dtype) if with_bias else None
    assert_matches_reference(formats.quantize(torch.randn(n, k), format), x, bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_counts_around_every_tile_size(dtype):
    weight = formats.quantize(torch.randn(33, 530), "nvfp4")
    for m in [*range(1, 19), 31, 32, 33, 192, 193, 512, 513]:
        assert_matches_reference(weight, torch.randn(m, 530, dtype=dtype))


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_finite_scale(format, m):
    count = format.max_scale_byte + 1
    scales = torch.arange(count, dtype=torch.uint8)[:, None].expand(count, 8).contiguous()
    codes = torch.randint(256, (count, 4 * format.block), dtype=torch.uint8)
    x = torch.randn(m, 8 * format.block)
    if format.has_tensor_scale:
        for divides in (True, False):
            weight = QuantizedWeight(format, codes, scales, x.shape[1], torch.rand(count) + 0.1, divides)
            assert_matches_reference(weight, x)
            assert_matches_reference(weight, x.bfloat16())
    else:
        codes[-2:] &= 0xBB  # larger codes under these two scales overflow float32
        assert_matches_reference(QuantizedWeight(format, codes[:128], scales[:128], x.shape[1]), x * 2.0**40)
        assert_matches_reference(QuantizedWeight(format, codes[128:], scales[128:], x.shape[1]), x * 2.0**-40)


@pytest.mark.parametrize("m", ROWS)
def test_fp16_sums_do_not_overflow_before_the_tensor_scale(m):
    assert_matches_reference(formats.quantize(torch.full((4, 256), 0.01), "nvfp4"), torch.ones(m, 256).half())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", ROWS[1:])
def test_nan_and_inf_stay_in_their_rows_and_their_call(dtype, m):
    layer = FP4Linear.from_quantized(formats.quantize(torch.rand(40, 70) + 1, "nvfp4"))
    x = torch.randn(m, 70, dtype=dtype)
    clean = layer(x)
    FP4Linear(512, 40, bias=False)(torch.full((m + 1, 512), torch.nan, dtype=dtype))  # soils the scratch memory
    x[0, 5], x[1, 69] = torch.nan, torch.inf
    y = layer(x)
    assert y[0].isnan().all() and y[1].isposinf().all()
    assert torch.equal(y[2:], clean[2:])


@pytest.mark.parametrize("m", [1, 3, 40, 600])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_thread_count_changes_no_bit(m, dtype):
    layer = FP4Linear.from_quantized(formats.quantize(torch.randn(330, 600), "nvfp4"))
    x = torch.randn(m, 600, dtype=dtype)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(layer(x))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_plan_names_the_instruction_set(instruction_set, monkeypatch):
    assert ops.choose(torch.device("cpu"), "nvfp4", torch.float32, 16, 1, 1, 1).name == f"cpu {instruction_set}"
    monkeypatch.setenv("TCGEN_CPU_ISA", "sse9")
    with pytest.raises(RuntimeError, match=r"'sse9', but this CPU has only: portable"):
        FP4Linear(16, 16)(torch.ones(16))
