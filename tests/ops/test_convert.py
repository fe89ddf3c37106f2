"""The tile layout, and the kernels that quantize and dequantize: all bit for bit against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats, ops
from tcgen_ops.formats import QuantizedWeight
from tcgen_ops.ops import convert, layout
from tcgen_ops.ops.library import native

FORMATS = st.sampled_from(list(formats.FORMATS.values()))
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@st.composite
def any_weight(draw):
    """Every code and every finite scale."""
    format, n, k = draw(FORMATS), draw(st.integers(1, 70)), draw(st.integers(1, 300))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    blocks = -(-k // format.block)
    codes = torch.randint(256, (n, blocks * format.block // 2), generator=generator, dtype=torch.uint8)
    scales = torch.randint(format.max_scale_byte + 1, (n, blocks), generator=generator, dtype=torch.uint8)
    tensor_scale = (8 * torch.randn(n, generator=generator)).exp() if format.has_tensor_scale else None
    return QuantizedWeight(format, codes, scales, k, tensor_scale, draw(st.booleans()))


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@given(any_weight())
def test_packing_loses_nothing(device, weight):
    back = layout.unpack(*layout.pack(weight.to(device)), weight.out_features, weight.in_features, weight.divides).to(
        "cpu"
    )
    assert back.codes.equal(weight.codes) and back.scales.equal(weight.scales)
    assert weight.tensor_scale is None or back.tensor_scale.equal(weight.tensor_scale)


@given(any_weight())
def test_plain_pytorch_packs_alike(device, weight):
    weight.codes[:, :16] &= 0x88  # zeros, whose scales do not count for the row's largest
    tiles, rows = layout.pack(weight.to(device))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "has_kernels", lambda _: False)
        assert all(map(torch.equal, layout.pack(weight.to(device)), (tiles, rows)))
        back = layout.unpack(tiles, rows, weight.out_features, weight.in_features, weight.divides).to("cpu")
    assert back.codes.equal(weight.codes) and back.scales.equal(weight.scales)


@given(any_weight(), DTYPES)
def test_dequantize(device, weight, dtype):
    packed = *layout.pack(weight.to(device)), weight.out_features, weight.in_features, dtype
    assert bits(ops.dequantize(*packed)).equal(bits(weight.dequantize(dtype)))
    assert bits(convert.dequantize_in_torch(*packed)).equal(bits(weight.dequantize(dtype)))


@given(FORMATS, DTYPES, st.integers(1, 40), st.integers(1, 200), st.integers(-130, 100), st.booleans())
def test_quantize(device, format, dtype, n, k, exponent, with_ties):
    generator = torch.Generator().manual_seed(n * k)
    matrix = torch.randn(k, n, generator=generator).T
    matrix = (matrix * 8).round() / 4 if with_ties else matrix * (3 * torch.randn(n, 1, generator=generator)).exp()
    matrix = (matrix * 2.0 ** (exponent // 8 if dtype == torch.float16 else exponent)).to(dtype).nan_to_num()
    ours, reference = ops.quantize(matrix.to(device), format).to("cpu"), formats.quantize(matrix, format)
    assert ours.scales.equal(reference.scales) and ours.codes.equal(reference.codes)
    assert reference.tensor_scale is None or ours.tensor_scale.equal(reference.tensor_scale)


def test_opcheck(device):
    matrix = torch.randn(40, 70, device=device)
    torch.library.opcheck(native.quantize, (matrix, None))
    torch.library.opcheck(native.quantize, (matrix, torch.ones(40, device=device)))
    torch.library.opcheck(native.dequantize, (*layout.pack(ops.quantize(matrix, "nvfp4")), 40, 70, torch.float16))
    weight = ops.quantize(matrix, "mxfp4")
    for op in (native.pack, native.unpack):
        torch.library.opcheck(op, (weight.codes, weight.scales, *layout.pack(weight)))


def test_tiles_of_another_shape_are_refused():
    tiles, rows = layout.pack(formats.quantize(torch.randn(40, 70), "nvfp4"))
    with pytest.raises(RuntimeError, match=r"not those of a \[400, 70\] matrix"):
        ops.dequantize(tiles, rows, 400, 70, torch.float32)
    with pytest.raises(RuntimeError, match="row table"):
        ops.dequantize(tiles, rows[:32], 40, 70, torch.float32)
