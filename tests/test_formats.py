import csv

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats
from tcgen_ops.formats import MXFP4, NVFP4, QuantizedWeight

each_format = pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=lambda format: format.name)


def test_e2m1_rounding_matches_the_golden_table(shared):
    with open(shared / "hardware/golden/cvt_e2m1.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    values = torch.from_numpy(np.array([int(row["f32_bits"], 16) for row in rows], np.uint32).view(np.float32))
    assert formats.encode_e2m1(values).tolist() == [int(row["code"]) for row in rows]


def test_e2m1_rounding_matches_ml_dtypes_at_and_beside_every_tie():
    grid = torch.arange(-8, 8, 1 / 64)
    values = torch.cat([grid, grid.nextafter(grid + 1), grid.nextafter(grid - 1), 3 * torch.randn(10000)])
    expected = values.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(formats.encode_e2m1(values).numpy(), expected)


def test_codes_and_scales_decode_as_in_ml_dtypes():
    every = np.arange(256, dtype=np.uint8)
    for ours, dtype, count in (
        (formats.decode_e2m1(torch.arange(16)), ml_dtypes.float4_e2m1fn, 16),
        (formats.decode_scales(torch.arange(256), NVFP4), ml_dtypes.float8_e4m3fn, 256),
        (formats.decode_scales(torch.arange(256), MXFP4), ml_dtypes.float8_e8m0fnu, 256),
    ):
        np.testing.assert_array_equal(ours.numpy(), every[:count].view(dtype).astype(np.float32))


def test_the_even_weight_is_the_low_nibble():
    weight = formats.quantize(torch.tensor([[0.5, -6.0] + [0.0] * 30]), MXFP4)
    assert (weight.codes[0, 0], weight.scales[0, 0]) == (0xF1, 127)


@each_format
@given(st.integers(1, 9), st.integers(1, 130), st.integers(-100, 100), st.integers(0, 1000))
def test_rounding_errs_by_at_most_a_quarter_of_the_block(format, n, k, exponent, seed):
    matrix = torch.randn(n, k, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    weight = formats.quantize(matrix, format)
    weight.check_values()
    error = formats.split_blocks(weight.dequantize() - matrix, format).abs().amax(-1)
    assert (error <= formats.split_blocks(matrix, format).abs().amax(-1) / 4 + matrix.abs().max() * 2.0**-19).all()


@each_format
@pytest.mark.parametrize("amax", [0.0, 1e-44, 0.1, 3e38])
def test_zero_blocks_and_extreme_tensors_get_finite_scales(format, amax):
    matrix = torch.zeros(2, 64)
    matrix[0, 40] = amax
    weight = formats.quantize(matrix, format)
    weight.check_values()
    assert weight.dequantize().isfinite().all()
    assert not weight.dequantize()[1].any()


@each_format
@pytest.mark.parametrize(("value", "name"), [(torch.nan, "NaN"), (torch.inf, "inf"), (-torch.inf, "inf")])
def test_weights_that_are_not_finite_are_refused(format, value, name):
    with pytest.raises(ValueError, match=name):
        formats.quantize(torch.tensor([[1.0, value]]), format)


@each_format
def test_input_rows_are_rounded_alone_and_keep_their_outliers(format):
    x = torch.randn(4, 80)
    x[1] *= 1e6
    x[2, 5], x[3, 0] = 10000, torch.inf
    rounded = formats.simulate_fp4_input(x, format)
    assert torch.equal(rounded[0], formats.simulate_fp4_input(x[0], format))
    assert ((rounded - x).norm(dim=1) < 0.2 * x.norm(dim=1))[:3].all()
    assert rounded[3].isnan().all()


def test_mxfp4_inputs_are_rounded_as_weights_are():
    x = torch.randn(5, 80)
    assert torch.equal(formats.simulate_fp4_input(x, MXFP4), formats.quantize(x, MXFP4).dequantize())


@given(st.integers(0, 20), st.integers(0, 1000))
def test_each_nvfp4_input_block_takes_the_better_of_two_scales(octaves, seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-octaves, 1, (64, 1), generator=generator)
    blocks = torch.randn(64, 16, generator=generator) * sizes
    blocks *= 1536 / blocks.abs().max()  # The row's own scale is then 1.
    errors = []
    for top in (6, 4):
        scales = (blocks.abs().amax(1, keepdim=True) / top).clamp(min=2**-9).to(torch.float8_e4m3fn).float()
        codes = (blocks / scales).numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
        errors.append((torch.from_numpy(codes) * scales - blocks).square().sum(1))
    actual = (formats.simulate_fp4_input(blocks.flatten(), NVFP4).view_as(blocks) - blocks).square().sum(1)
    # The comparison sees each input to a 64th of the larger step.
    assert (actual <= torch.minimum(*errors) + scales[:, 0] ** 2 / 8).all()


def test_malformed_weights_are_refused():
    codes, scales = torch.zeros(2, 16, dtype=torch.uint8), torch.zeros(2, 2, dtype=torch.uint8)
    with pytest.raises(ValueError, match="unknown format 'int4'"):
        formats.get_format("int4")
    with pytest.raises(ValueError, match="needs a tensor scale"):
        QuantizedWeight(NVFP4, codes, scales, 32)
    with pytest.raises(ValueError, match=r"block scales .* \[2, 1\]"):
        QuantizedWeight(MXFP4, codes, scales, 32)
    with pytest.raises(ValueError, match="0x7f"):
        QuantizedWeight(NVFP4, codes, scales + 0x7F, 32, torch.ones(1)).check_values()
    with pytest.raises(ValueError, match="tensor scale"):
        QuantizedWeight(NVFP4, codes, scales, 32, torch.zeros(1)).check_values()
