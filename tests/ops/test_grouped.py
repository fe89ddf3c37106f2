import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import ops
from tcgen_ops.nn import FP4GroupedLinear
from tcgen_ops.ops.library import native


@given(st.sampled_from([0, 1, 3, 17, 300, 2100]), st.integers(1, 8), st.integers(1, 130))
def test_route_sorts_stably(device, tokens, k, experts):
    chosen = torch.randint(experts, (tokens, k), generator=torch.Generator().manual_seed(tokens))
    offsets, sources, places = (tensor.cpu() for tensor in ops.route(chosen.to(device), experts))
    order = sorted(range(tokens * k), key=chosen.flatten().tolist().__getitem__)
    assert offsets.tolist() == [int((chosen < expert).sum()) for expert in range(experts + 1)]
    assert sources.tolist() == [pair // k for pair in order]
    assert places.flatten()[order].tolist() == list(range(tokens * k))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [8, 20, 2880])
def test_combine_sums_in_fp32(device, dtype, width):
    rows, weights = torch.randn(35, width).to(dtype), torch.rand(7, 5)
    places = torch.randperm(35, dtype=torch.int32).view(7, 5)
    expected = torch.einsum("tkw,tk->tw", rows[places].double(), weights.double())
    out = ops.combine(rows.to(device), places.to(device), weights.to(device))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)


@pytest.mark.gpu
def test_opcheck():
    layer = FP4GroupedLinear(3, 64, 40, bias=True, device="cuda", dtype=torch.float16)
    layer.set_weight(ops.quantize(torch.randn(120, 64, device="cuda"), "nvfp4"))
    chosen = torch.randint(3, (5, 2), device="cuda")
    offsets, _, places = ops.route(chosen, 3)
    x = torch.randn(10, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    torch.library.opcheck(native.route, (chosen, 3))
    torch.library.opcheck(native.combine, (x.detach(), places, torch.rand(5, 2, device="cuda")))
    torch.library.opcheck(native.grouped_linear, (x, layer.tiles, layer.row_table, layer.bias, offsets, 40, 64, 16))
