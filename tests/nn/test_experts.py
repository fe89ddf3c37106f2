import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tcgen_ops
from tcgen_ops import formats
from tcgen_ops.formats import QuantizedWeight
from tcgen_ops.nn import FP4GroupedLinear
from tests.tiny import dequantized, distance, stored_bytes, tiny_model


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=5),
    st.integers(1, 70),
    st.integers(1, 200),
    st.sampled_from(["nvfp4", "mxfp4"]),
)
def test_each_row_meets_its_expert(device, counts, n, k, format):
    weights = [formats.quantize(torch.randn(n, k) * (1 + e), format) for e in range(len(counts))]
    source = FP4GroupedLinear(len(counts), k, n, bias=True, format=format)
    source.set_weight(QuantizedWeight.concatenate(weights))
    source.bias.data.normal_()
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    layer = FP4GroupedLinear(len(counts), k, n, True, device, dtype, format, 16)
    layer.load_state_dict(source.state_dict())
    dense = torch.stack([weight.dequantize() for weight in weights])
    assert layer.dequantize(torch.float32).cpu().equal(dense)

    x = torch.randn(sum(counts), k).to(dtype)
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    expected = torch.einsum("mk,mnk->mn", x.float(), dense[chosen]) + layer.bias.detach().float().cpu()[chosen]
    offsets = torch.tensor([0, *counts]).cumsum(0).to(device, torch.int32)
    bound = tolerance * float(expected.abs().max()) if len(x) else 0
    torch.testing.assert_close(layer(x.to(device), offsets).float().cpu(), expected, atol=bound, rtol=0)


def routed(device, dtype, tokens):
    weights, index = torch.randn(tokens, 4, device=device).softmax(-1).topk(2)
    return torch.randn(tokens, 64, device=device, dtype=dtype), index, weights.to(dtype)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_outputs_and_gradients_match_transformers_experts(architecture, device):
    original = tiny_model(architecture)
    packed = tcgen_ops.quantize_model(copy.deepcopy(original), activation_bits=16)
    reference = dequantized(original, packed).model.layers[0].mlp.experts
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    experts = packed.model.layers[0].mlp.experts.to(device, dtype)
    x, index, weights = routed("cpu", dtype, 37)
    results = []
    for module, where in ((reference, ("cpu", torch.float32)), (experts, (device, dtype))):
        leaves = [tensor.detach().to(*where).requires_grad_() for tensor in (x, weights)]
        output = module(leaves[0], index.to(where[0]), leaves[1])
        results.append([output.detach(), *torch.autograd.grad(output.float().square().sum(), leaves)])
    assert all(distance(ours.cpu(), theirs) < tolerance for theirs, ours in zip(*results, strict=True))
    assert experts(*routed(device, dtype, 0)).shape == (0, 64)


@pytest.mark.gpu
def test_routing_and_experts_replay_in_a_cuda_graph():
    model = tcgen_ops.quantize_model(tiny_model("qwen3_moe", torch.bfloat16))
    experts = model.model.layers[0].mlp.experts.cuda()
    inputs = routed("cuda", torch.bfloat16, 5)
    with torch.no_grad():
        experts(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = experts(*inputs)
        for held, new in zip(inputs, routed("cuda", torch.bfloat16, 5), strict=True):
            held.copy_(new)
        graph.replay()
        assert output.equal(experts(*inputs))


@pytest.mark.parametrize(("experts", "n", "k"), [(128, 1536, 2048), (128, 2048, 768), (32, 5760, 2880)])
def test_real_sizes_take_under_4_7_bits_a_weight(experts, n, k):
    assert stored_bytes(FP4GroupedLinear(experts, k, n, device="meta")) * 8 / (experts * n * k) < 4.7
