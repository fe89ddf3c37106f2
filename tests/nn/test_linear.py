import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from tcgen_ops import FP4Linear, formats
from tcgen_ops.ops import matmul
from tcgen_ops.ops.library import native

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
each_format = pytest.mark.parametrize("format", formats.FORMATS)


def make(device="cpu", dtype=torch.float16, k=80, n=50, bias=True, format="nvfp4"):
    return FP4Linear.from_linear(nn.Linear(k, n, bias, device, dtype), format, activation_bits=16)


def assert_is_the_product(out, layer, x):
    bias = None if layer.bias is None else layer.bias.double()
    expected = F.linear(x.double(), layer.dequantize(torch.float64), bias)
    tolerance = max(torch.finfo(out.dtype).eps, 1e-6 if out.dtype == torch.float32 else 0) * 2
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=tolerance)


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k", "bias"), [(464, 464, True), (1, 64, True), (33, 7, False)])
def test_takes_whatever_linear_takes(device, format, dtype, n, k, bias):
    layer = make(device, dtype, k, n, bias, format)
    block = torch.randn(4, 8, 2 * k + 8, device=device, dtype=dtype)
    for x in (
        block[0, 0, :k],
        block[..., :k].contiguous(),
        block[..., :k].contiguous()[:, 3:],
        block[..., :k],
        block[..., 1 : k + 1],
        block[..., : 2 * k : 2],
        block.flatten()[1 : 3 * k + 1].view(3, k),
        block[0, :, :k].T.contiguous().T,
        block[0, 0, :k].expand(5, k),
        block[:0, :, :k],
    ):
        out = layer(x)
        assert out.dtype == dtype and out.is_contiguous()
        assert_is_the_product(out, layer, x)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("k", "n"), [(0, 5), (5, 0)])
def test_layers_without_inputs_or_outputs(device, k, n):
    layer = make(device, k=k, n=n)
    assert layer(torch.ones(3, k, device=device, dtype=torch.float16)).equal(layer.bias.expand(3, n))


@each_format
def test_zero_weights_give_the_bias(device, format):
    linear = nn.Linear(64, 10, device=device, dtype=torch.float16)
    nn.init.zeros_(linear.weight)
    out = FP4Linear.from_linear(linear, format)(torch.randn(200, 64, device=device, dtype=torch.float16))
    assert out.equal(linear.bias.expand(200, 10))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    layer, x = make(device, torch.float32), torch.randn(3, 80, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = layer(x)
    assert out.dtype == dtype
    assert_is_the_product(out, layer, x.to(dtype))
    out.sum().backward()
    assert x.grad.dtype == layer.bias.grad.dtype == torch.float32


@pytest.mark.gpu
def test_float32_runs_on_the_bf16_kernels_where_the_floor_allows():
    layer, x = make("cuda", torch.float32), torch.randn(3, 80, device="cuda", requires_grad=True)
    assert layer.kernel_for(3) == "torch"
    layer.activation_bits = 8
    if layer.kernel_for(3, torch.bfloat16) == "torch":
        pytest.skip("this card's code has no kernel for bf16")
    out = layer(x)
    assert out.dtype == torch.float32 and layer.kernel_for(3) == layer.kernel_for(3, torch.bfloat16)
    assert_is_the_product(out.bfloat16(), layer, x.bfloat16())
    out.sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0).expand(3, 80), rtol=1e-2, atol=1e-2)
    with torch.no_grad():
        assert torch.compile(layer, fullgraph=True, backend="aot_eager")(x).equal(out)


def test_conversions_never_touch_the_weights(device):
    linear = nn.Linear(80, 50)
    linear.weight.data *= 1e-12  # a tensor scale that no 16-bit type holds
    layer = FP4Linear.from_linear(linear)
    weights = layer.dequantize()
    layer.half().to(device).bfloat16().to(torch.float16).cpu().double().float()
    assert layer.dequantize().equal(weights) and weights.any()
    assert layer.half().weight.dtype == layer.bias.dtype == torch.float16
    with pytest.raises(TypeError, match="packed bytes"):
        layer.type(torch.float32)


@each_format
def test_copies_and_state_dicts(device, format):
    layer, x = make(device, format=format), torch.randn(3, 80, device=device, dtype=torch.float16)
    torch.save(layer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    filled, assigned, emptied = (
        FP4Linear(80, 50, device=where, dtype=torch.float16, format=format) for where in (device, "meta", "meta")
    )
    filled.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    emptied.to_empty(device=device).load_state_dict(state)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), filled, assigned, emptied):
        assert twin(x).equal(layer(x))
    on_cpu = copy.deepcopy(layer).cpu().state_dict()
    assert on_cpu.keys() == state.keys()
    assert all(on_cpu[key].view(torch.uint8).equal(state[key].cpu().view(torch.uint8)) for key in state)


def test_the_state_dict_is_the_row_major_layout_of_files():
    state = {
        "weight_packed": torch.tensor([[0x21, 0xF7] + [0] * 6], dtype=torch.uint8),
        "weight_scale": torch.tensor([[3.0]]).to(torch.float8_e4m3fn),
    }
    for key, factor in (("weight_global_scale", 1 / 2), ("weight_scale_2", 2)):
        layer = FP4Linear(4, 1, bias=False)
        layer.load_state_dict(state | {key: torch.tensor([2.0])})
        assert layer.dequantize().equal(torch.tensor([[0.5, 1, 6, -6]]) * 3 * factor)
        assert layer.state_dict().keys() == {*state, key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight_scale"), "no weight_scale"),
        (lambda state: state["weight_scale"].view(torch.uint8).fill_(0x7F), "NaN"),
        (lambda state: state.update(weight_scale=state["weight_scale"].half()), "float16"),
        (lambda state: state.update(weight_packed=state["weight_packed"][:, 8:]), r"\[50, 40\]"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_no_weight(change, message):
    layer, state = make(), make().state_dict()
    before = layer.dequantize()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert layer.dequantize().equal(before)


def test_meta_layers_give_shapes():
    layer = make("meta")
    assert layer(torch.empty(2, 3, 80, device="meta", dtype=torch.float16)).shape == (2, 3, 50)
    assert layer.state_dict()["weight_packed"].shape == (50, 40)


def test_the_weight_attribute_reads_and_refuses_writes():
    layer = make(dtype=torch.float32)
    assert (layer.weight.shape, layer.weight.dtype) == ((50, 80), torch.float32)
    assert (layer.weight * 1).equal(layer.dequantize())
    for write in (
        lambda w: w.zero_(),
        lambda w: w.data.add_(1),
        lambda w: w[0].fill_(1),
        lambda w: setattr(w, "data", w * 2),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write(layer.weight)


def test_stands_in_inside_torchs_own_modules(device):
    dense = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, device=device).eval()
    packed, x = copy.deepcopy(dense), torch.randn(2, 5, 32, device=device)
    packed.linear1 = FP4Linear.from_linear(dense.linear1, activation_bits=16)
    packed.self_attn.out_proj = FP4Linear.from_linear(dense.self_attn.out_proj, activation_bits=16)
    dense.linear1.weight.data = packed.linear1.dequantize()
    dense.self_attn.out_proj.weight.data = packed.self_attn.out_proj.dequantize()
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            torch.testing.assert_close(packed(x), dense(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("band_bytes", [1 << 28, 1])
def test_gradients_are_those_of_the_dequantized_layer(device, dtype, band_bytes, monkeypatch):
    monkeypatch.setattr(matmul, "_BAND_BYTES", band_bytes)
    layer, x = make(device, dtype, n=100), torch.randn(2, 3, 80, device=device, dtype=dtype, requires_grad=True)
    upstream = torch.randn(2, 3, 100, device=device, dtype=dtype)
    ours = torch.autograd.grad(layer(x), (x, layer.bias), upstream)
    theirs = torch.autograd.grad(F.linear(x, layer.dequantize(), layer.bias), (x, layer.bias), upstream)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=8 * torch.finfo(dtype).eps)


def test_opcheck(device):
    layer = make(device)
    x = torch.randn(2, 3, 80, device=device, dtype=torch.float16, requires_grad=True)
    weights = layer.tiles, layer.row_table
    torch.library.opcheck(native.linear, (x, *weights, layer.bias, 50, 80, 16))
    torch.library.opcheck(native.linear_in_torch, (x, *weights, layer.bias, 50, 80, 16))
    torch.library.opcheck(native.linear_no_grad, (x.detach(), *weights, None, 50, 80, 16))


@pytest.mark.parametrize(("dtype", "grad"), [(torch.float16, False), (torch.float32, True)], ids=str)
def test_compiles_whole_and_once_for_all_row_counts(device, dtype, grad):
    torch.compiler.reset()
    layer = make(device, dtype)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch.set_grad_enabled(grad):
        for turn, rows in enumerate((3, 17, 300)):
            x = torch.randn(rows, 80, device=device, dtype=dtype, requires_grad=grad)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                out = compiled(x)
            assert out.equal(layer(x))
            if grad:
                torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, layer(x))))


@torch.no_grad()
def test_a_compiled_layer_takes_a_slice_of_a_batch(device):
    layer, x = make(device, k=64), torch.randn(4, 8, 64, device=device, dtype=torch.float16)
    assert_is_the_product(torch.compile(lambda x: layer(x[:, 3:, :]), fullgraph=True)(x), layer, x[:, 3:, :])


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", 4.6), ("mxfp4", 4.35)])
def test_weights_stay_packed_through_both_passes(device, format, bits):
    layer = make(device, k=1024, n=512, format=format)
    for rows in (1, 300):
        layer(torch.randn(rows, 1024, device=device, dtype=torch.float16, requires_grad=True)).sum().backward()
        held = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
        assert 8 * sum(tensor.untyped_storage().nbytes() for tensor in held) < bits * 1024 * 512


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 24, 700])
def test_a_graph_replays_with_new_inputs_and_reloaded_weights(rows):
    layer, other = (FP4Linear.from_linear(nn.Linear(2048, 2048, True, "cuda", torch.float16)) for _ in range(2))
    x = torch.randn(rows, 2048, device="cuda", dtype=torch.float16)
    with torch.no_grad():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(layer(x))
        x.normal_()
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert out.equal(other(other(x)))


def test_threads_and_streams_at_once(device):
    layer = FP4Linear.from_linear(nn.Linear(1024, 1024, False, device, torch.float16))
    inputs = [torch.randn(rows, 1024, device=device, dtype=torch.float16) for rows in (1, 20, 130, 600)]
    expected = [layer(layer(x)).cpu() for x in inputs]

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return [out.cpu() for out in [layer(layer(x)) for _ in range(50 if x.is_cuda else 2)]]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for outputs, wanted in zip(pool.map(repeat, inputs), expected, strict=True):
            assert all(out.equal(wanted) for out in outputs)


@pytest.mark.gpu
def test_a_new_thread_may_call_it_first():
    layer, x = make("cuda", k=1024, n=1024), torch.randn(300, 1024, device="cuda", dtype=torch.float16)
    expected = layer(x).clone()  # leaves a free block, so that the thread allocates without calling CUDA
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(layer, x).result().equal(expected)


@pytest.mark.gpu
def test_carries_on_after_running_out_of_memory():
    layer, x = make("cuda", k=8, n=100000), torch.randn(4, 8, device="cuda", dtype=torch.float16)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        layer(x[:1].expand(10**7, 8))
    assert_is_the_product(layer(x), layer, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_bad_input_is_named(device, dtype):
    layer = make(device, dtype)
    with pytest.raises(RuntimeError, match=r"takes 80 input features.*81"):
        layer(torch.ones(2, 81, device=device, dtype=dtype))
    with pytest.raises(RuntimeError, match="floating-point"):
        layer(torch.ones(2, 80, device=device, dtype=torch.int64))
    with pytest.raises(RuntimeError, match=r"bias|dtype"):
        layer(torch.ones(2, 80, device=device, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="different devices"):
        layer(torch.ones(2, 80, device="meta" if device == "cpu" else "cpu", dtype=dtype))


def test_bad_arguments_are_named():
    linear = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="activation_bits must be 4, 8 or 16"):
        FP4Linear.from_linear(linear, activation_bits=6)
    with pytest.raises(ValueError, match="already quantized"):
        FP4Linear.from_linear(FP4Linear.from_linear(linear))
    with pytest.raises(TypeError, match="Conv1D"):
        FP4Linear.from_linear(Conv1D(8, 8))
    linear.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        FP4Linear.from_linear(linear)
