"""Training in the presence of FP4."""

import pytest
import torch
from torch import nn

from tcgen_ops import FakeFP4Linear, FP4Linear, fake_quantized, formats, quantize_model
from tcgen_ops.nn.fake import round_input
from tests.tiny import INPUT_IDS, distance, logits, tiny_model


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("format", formats.FORMATS.values(), ids=formats.FORMATS)
def test_values_are_rounded_and_gradients_pass_straight_through(format, bits, device):
    linear = nn.Linear(70, 9, device=device)
    layer = FakeFP4Linear.from_linear(linear, format, bits)
    x, upstream = torch.randn(2, 3, 70, device=device, requires_grad=True), torch.randn(2, 3, 9, device=device)
    layer(x).backward(upstream)
    quantized = formats.quantize(linear.weight, format)
    weight = formats.simulate_fp8_weight(quantized) if bits == 8 else quantized.dequantize()
    rounded = round_input(x.detach(), format, bits)
    assert torch.equal(rounded, x) == (bits == 16)
    torch.testing.assert_close(layer(x), rounded @ weight.T + linear.bias)
    torch.testing.assert_close(x.grad, upstream @ weight)
    torch.testing.assert_close(linear.weight.grad, upstream.flatten(0, 1).T @ rounded.flatten(0, 1))
    assert torch.equal(FP4Linear.from_quantized(layer.quantized_weight()).dequantize(), quantized.dequantize())


def test_each_row_of_the_input_is_rounded_alone():
    x = torch.randn(3, 64)
    x[1] *= 1e6
    x[2, 0] = torch.inf
    rounded = round_input(x, formats.NVFP4, 4)
    assert torch.equal(rounded[:1], formats.simulate_fp4_input(x[:1], "nvfp4"))
    assert distance(rounded[1], x[1]) < 0.15 and rounded[2].isnan().all()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_training_lowers_the_loss_and_the_export_computes_the_same(architecture):
    model = tiny_model(architecture)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    with fake_quantized(model, activation_bits=16):
        for _ in range(8):
            loss = model(INPUT_IDS, labels=INPUT_IDS).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        trained = logits(model)
    assert losses[-1] < losses[0] / 2
    assert distance(logits(model), trained) > 1e-2
    assert distance(logits(quantize_model(model, activation_bits=16, method="rtn")), trained) < 1e-5


def test_stacked_experts_are_refused_by_name():
    with pytest.raises(ValueError, match="experts holds stacked experts"), fake_quantized(tiny_model("mixtral")):
        pass
