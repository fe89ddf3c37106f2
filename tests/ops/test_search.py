"""The scale search kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats, ops
from tcgen_ops.formats import FORMATS, NVFP4
from tcgen_ops.ops.library import native
from tcgen_ops.ops.search import search_in_torch

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def block_losses(weight, quantized, importance):
    errors = (quantized.dequantize().cpu().double() - weight.double()).square() * importance
    return (
        torch.nn.functional.pad(errors, (0, -weight.shape[1] % quantized.format.block))
        .unflatten(1, (-1, quantized.format.block))
        .sum(-1)
    )


@each_format
@given(
    n=st.integers(1, 40),
    k=st.integers(1, 150),
    size=st.sampled_from([1e-30, 1e-3, 1.0, 1e30]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_no_block_is_worse_than_under_its_absmax_scale(device, format, n, k, size, dtype):
    weight, importance = (torch.randn(n, k) * size).to(dtype), torch.rand(k) + 0.01
    found = ops.search(weight.to(device), format, importance=importance)
    found.check_values()
    plain = formats.quantize(weight, format, found.tensor_scale)
    assert (block_losses(weight, found, importance) <= block_losses(weight, plain, importance) * (1 + 1e-4)).all()


@each_format
def test_it_is_as_good_as_trying_every_scale(device, format):
    weight, importance = torch.randn(64, 256), torch.rand(256) + 0.1
    found = ops.search(weight.to(device), format, importance=importance).to("cpu")
    blocks, losses = formats.split_blocks(weight, format), []
    for byte in range(1, format.max_scale_byte - 2):
        steps = formats.block_steps(torch.full_like(found.scales, byte), format, found.tensor_scale)[..., None]
        rounded = formats.decode_e2m1(formats.encode_e2m1(blocks / steps)) * steps
        losses.append(((rounded - blocks).square() * importance.view(-1, format.block)).sum(-1))
    assert block_losses(weight, found, importance).sum() <= torch.stack(losses).amin(0).sum() * 1.002


@each_format
def test_the_kernel_matches_the_reference(device, format, monkeypatch):
    weight, importance = torch.randn(100, 200).half(), torch.rand(200)
    weight[3] = 0
    found = ops.search(weight.to(device), format, importance=importance).to("cpu")
    monkeypatch.setitem(search_in_torch.__globals__, "has_kernels", lambda _: False)
    expected = ops.search(weight, format, importance=importance)
    # Two scales may tie, as one twice the other often does, and then the order of a sum decides.
    assert (found.scales == expected.scales).float().mean() > 0.97
    torch.testing.assert_close(
        block_losses(weight, found, importance), block_losses(weight, expected, importance), rtol=1e-4, atol=0
    )
    assert not found.dequantize()[3].any()


@each_format
def test_coupled_rounding_matches_the_reference_and_beats_rounding_alone(device, format):
    inputs = torch.randn(200, 4) @ torch.randn(4, format.block) + 0.3 * torch.randn(200, format.block)
    factor, targets = torch.linalg.cholesky(inputs.T @ inputs), torch.randn(500, format.block)
    alone = ops.search(targets, format)
    scale = alone.tensor_scale
    values, scales = ops.round_coupled(targets.to(device), factor.to(device), format, alone.to(device).tensor_scale)
    expected, expected_scales = search_in_torch(targets[:, None], factor[None], format, scale)
    expected = expected[:, 0] * formats.block_steps(expected_scales, format, scale)
    assert (values.cpu() == expected).all(1).float().mean() > 0.99

    steps = formats.block_steps(scales.cpu()[:, None], format, scale)
    assert torch.equal(formats.decode_e2m1(formats.encode_e2m1(values.cpu() / steps)) * steps, values.cpu())
    assert ((targets - values.cpu()) @ factor).norm() < 0.7 * ((targets - alone.dequantize()) @ factor).norm()


def test_opcheck(device):
    weight, one = torch.randn(5, 16, device=device), torch.ones(1, device=device)
    torch.library.opcheck(native.quantize, (weight, one.repeat(5), one.repeat(16)))
    torch.library.opcheck(native.round_coupled, (weight, torch.eye(16, device=device), one))


@pytest.mark.parametrize("importance", [torch.ones(15), -torch.ones(16), torch.full((16,), torch.nan)])
def test_bad_importance_is_refused(importance):
    with pytest.raises(ValueError, match="importance must be 16 finite"):
        ops.search(torch.ones(2, 16), NVFP4, importance=importance)
