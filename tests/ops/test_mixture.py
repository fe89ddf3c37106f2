"""The kernels of a decoding step's experts, against the same operators on the CPU, where they are plain PyTorch."""

import random

import pytest
import torch

from tcgen_ops import ops
from tcgen_ops.nn import FP4GroupedLinear
from tcgen_ops.ops import fused, graphs, mixture
from tcgen_ops.ops.library import native
from tests.ops.test_fused import assert_rounds_alike, dtypes, on_gpu, random_norm

pytestmark = pytest.mark.gpu
GATES = [*map(mixture.Gate, fused.ACTIVATIONS), mixture.Gate("clamped", 1.702, 1.3)]


def random_experts(count, top_k, width, inner, dtype, format="nvfp4", gate=GATES[0], bias=False, normalize=True):
    """On the GPU. Each expert and each row has a scale of its own."""
    if dtype == torch.bfloat16 and ops.card().code_sm < 80:
        pytest.skip("this card's code has no GEMM for bf16")

    def layer(n, k):
        stack = FP4GroupedLinear(count, k, n, False, "cuda", dtype, format)
        spread = (0.2 + 2 * torch.rand(count * n, 1, device="cuda")) * k**-0.5
        stack.set_weight(ops.quantize(torch.randn(count * n, k, device="cuda") * spread, format))
        biases = torch.randn(count, n, device="cuda", dtype=dtype) if bias else None
        return fused.Packed(stack.tiles, stack.row_table, biases, n, k, 16)

    return mixture.Experts(layer(2 * inner, width), layer(width, inner), gate, top_k, normalize)


def tied_logits(tokens, experts, dtype):
    return (torch.randint(-30, 10, (tokens, experts)) / 4).to(dtype)


@dtypes
@pytest.mark.parametrize("tokens, experts, top_k", [(1, 128, 8), (5, 3, 3), (64, 256, 32), (17, 60, 1)])
@pytest.mark.parametrize("normalize", [False, True])
def test_choose_experts(dtype, tokens, experts, top_k, normalize):
    arguments = torch.randn(tokens, 2056).to(dtype), tied_logits(tokens, experts, dtype), top_k, normalize
    *actual, weights = mixture.choose_experts(*on_gpu(arguments))
    *expected, expected_weights = mixture.choose_experts(*arguments)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(actual, expected, strict=True))
    assert_rounds_alike(weights, expected_weights)


@dtypes
def test_choose_experts_at_random_sizes(dtype):
    draw = random.Random(str(dtype))
    for _ in range(8):
        test_choose_experts(dtype, draw.randint(1, 64), draw.randint(8, 136), draw.randint(1, 8), draw.random() < 0.5)


@dtypes
@pytest.mark.parametrize("tokens, experts, width", [(1, 128, 2048), (8, 3, 72), (3, 256, 4104), (2, 32, 8192)])
def test_score_experts(dtype, tokens, experts, width):
    x, weight = torch.randn(tokens, width).to(dtype), (torch.randn(experts, width) * width**-0.5).to(dtype)
    norm, bias = random_norm(width, dtype), torch.randn(experts).to(dtype) if tokens > 1 else None
    rows, logits = mixture.score_experts(*on_gpu((x, norm, weight, bias)))
    assert_rounds_alike(rows, fused.add_rms_norm(x, None, norm))
    exact = rows.cpu().float() @ weight.float().T + (0 if bias is None else bias)
    assert_rounds_alike(logits, exact.to(dtype), ulps=1)


@dtypes
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.activation)
@pytest.mark.parametrize(
    "tokens, count, top_k, width, inner",
    [(1, 12, 8, 2048, 768), (3, 5, 4, 2880, 1504), (8, 200, 16, 96, 32), (2, 2, 1, 8352, 160), (1, 3, 3, 160, 5024)],
)
def test_unsorted_experts(dtype, format, gate, tokens, count, top_k, width, inner):
    inner -= 16 * (format == "nvfp4")  # Gate and up rows then share a group.
    width -= 8 * (format == "nvfp4" and tokens == 8)
    experts = random_experts(count, top_k, width, inner, dtype, format, gate, bias=tokens > 1, normalize=count != 5)
    x, guarded = torch.randn(tokens, width).to(dtype), torch.randn(tokens + 2, width).to(dtype)
    logits, actual = tied_logits(tokens, count, dtype), guarded.cuda()
    mixture.add_unsorted(actual[1:-1], x.cuda(), logits.cuda(), experts)
    on_cpu = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, experts)
    expected = guarded[1:-1] + mixture.run_sorted(x, logits, on_cpu)
    assert_rounds_alike(actual[1:-1], expected)
    assert actual[[0, -1]].cpu().equal(guarded[[0, -1]])


@pytest.mark.parametrize("tokens", [1, 4])
@torch.no_grad()
def test_kernels_that_start_early_in_a_graph_give_the_same_bits(tokens):
    dtype, width = torch.float16, 1024
    experts, norm = random_experts(64, 8, width, 512, dtype), on_gpu(random_norm(width, dtype))
    router = torch.randn(64, width, device="cuda", dtype=dtype) * width**-0.5
    x, result = torch.zeros(2, tokens, width, dtype=dtype, device="cuda")

    def run():
        result.copy_(x)
        for _ in range(8):
            mixture.add_unsorted(result, *mixture.score_experts(result, norm, router, None), experts)

    run()
    graph = graphs.capture(run)
    for _ in range(50):
        x.normal_()
        graph.replay()
        replayed = result.clone()
        run()
        assert replayed.equal(result)


def test_schemas_fakes_and_refusals():
    x, weight = torch.randn(2, 3, 64, device="cuda", dtype=torch.float16)
    norm, logits = on_gpu((random_norm(64, x.dtype), tied_logits(3, 3, x.dtype)))
    experts = random_experts(3, 2, 64, 32, x.dtype)
    for operator, *arguments in [
        (native.score_experts, x, *norm[:2], weight, None),
        (native.choose_experts, x, logits, 2, True),
        (native.add_experts, x.clone(), x, logits, 2, True, *experts.up[:3], *experts.down[:3], 32, *experts.gate),
    ]:
        torch.library.opcheck(operator.default, tuple(arguments), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(RuntimeError, match="got 4 of 3"):
        mixture.add_unsorted(x.clone(), x, logits, experts._replace(top_k=4))
    with pytest.raises(RuntimeError, match="the tiles are not those"):
        mixture.add_unsorted(x.clone(), x, logits[:, :2].contiguous(), experts)
