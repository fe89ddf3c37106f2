"""The `search` method's guesses."""

import copy

import pytest
import torch

from tcgen_ops import FP4Linear, ops, quantize_model
from tcgen_ops.quantize import Result, select, wiring
from tests.tiny import distance, tiny_model


def unguided(job):
    for group in job.groups:
        scale = ops.search_global_scale(max(job.read(matrix).abs().max() for matrix in group))
        yield Result({matrix: ops.search(job.read(matrix), job.format, scale) for matrix in group})


@pytest.mark.parametrize(
    ("architecture", "source", "faint", "layer"),
    [
        ("llama", "input_layernorm", slice(0, 64, 2), "self_attn.k_proj"),
        ("llama", "self_attn.v_proj", slice(0, 32, 2), "self_attn.o_proj"),
        ("llama", "mlp.gate_proj", slice(0, 96, 2), "mlp.down_proj"),
        ("phi3", "mlp.gate_up_proj", slice(96, 192, 2), "mlp.down_proj"),
        ("gpt2", "ln_2", slice(0, 64, 2), "mlp.c_fc"),
    ],
)
def test_faint_inputs_give_way_to_the_others(architecture, source, faint, layer, device):
    model = tiny_model(architecture).to(device)
    block = "transformer.h.0" if architecture == "gpt2" else "model.layers.0"
    model.get_submodule(f"{block}.{source}").weight.data[faint] *= 0.02
    (matrix,) = (matrix for matrix in select(model).matrices if matrix.name == f"{block}.{layer}")
    weight = matrix.view(model.get_parameter(matrix.key).data)
    guided, plain = (
        distance(
            quantize_model(copy.deepcopy(model), method=method).get_submodule(matrix.name).dequantize()[:, 1::2],
            weight[:, 1::2],
        )
        for method in (None, unguided)
    )
    assert guided < 0.9 * plain


def test_grouped_values_feed_their_own_heads():
    model = tiny_model()
    o_proj = next(matrix for matrix in select(model).matrices if matrix.name.endswith("o_proj"))
    (rows,) = wiring.rows_before(model, o_proj)
    assert rows.matrix.name.endswith("v_proj")
    assert rows.index.tolist() == [*range(16)] * 2 + [*range(16, 32)] * 2


def test_from_linear_searches():
    linear = torch.nn.Linear(256, 64)
    searched, plain = FP4Linear.from_linear(linear).dequantize(), ops.quantize(linear.weight, "nvfp4").dequantize()
    assert distance(searched, linear.weight.detach()) < 0.9 * distance(plain, linear.weight.detach())
