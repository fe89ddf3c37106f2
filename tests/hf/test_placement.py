"""Device maps, offloading, and what loading costs on the GPU."""

import gc

import pytest
import torch
from accelerate.hooks import add_hook_to_module

import tcgen_ops
from tcgen_ops import FP4Config, FP4Linear
from tcgen_ops.hf.placement import Offload
from tests.tiny import INPUT_IDS, distance, logits, stored_bytes, tiny_model


def device_map(first, second):
    rest = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), first)
    return rest | {"model.layers.0": first, "model.layers.1": second}


@pytest.mark.parametrize("architecture", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("source", ["packed", "dense"])
def test_offloaded_layers_give_the_same_logits_and_save(architecture, source, device, tmp_path):
    original = tiny_model(architecture, torch.bfloat16)
    original.save_pretrained(tmp_path / "dense")
    tcgen_ops.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", method="rtn")
    expected = logits(tcgen_ops.from_pretrained(tmp_path / "packed", device_map=device))
    options = {"device_map": device_map(0, "cpu") if device == "cuda" else device_map("cpu", "disk")}
    options["offload_folder"] = tmp_path / "offload"
    if source == "packed":
        model = tcgen_ops.from_pretrained(tmp_path / "packed", **options)
    else:
        model = type(original).from_pretrained(
            tmp_path / "dense", quantization_config=FP4Config(method="rtn"), **options
        )
    assert distance(logits(model), expected) < 1e-6
    assert [layer.self_attn.q_proj.tiles.device.type for layer in model.model.layers] == [device, "cpu"]
    model.save_pretrained(tmp_path / "saved")
    assert logits(tcgen_ops.from_pretrained(tmp_path / "saved", device_map=device)).equal(expected)


def test_the_offload_hook_lends_and_takes_back():
    layer = FP4Linear.from_linear(torch.nn.Linear(32, 8))
    tiles, bias = layer.tiles, layer.bias
    add_hook_to_module(layer, Offload(torch.device("meta")))
    with pytest.raises(RuntimeError, match="32"):
        layer(torch.ones(2, 5))
    assert layer(torch.ones(2, 32)).is_meta
    assert layer.tiles is tiles and layer.bias is bias


def test_an_automatic_device_map_counts_packed_sizes(tmp_path):
    model = tcgen_ops.quantize_model(tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=6))
    model.save_pretrained(tmp_path)

    def devices(share):
        limit = {"cpu": int(share * stored_bytes(model))}
        loaded = tcgen_ops.from_pretrained(tmp_path, device_map="auto", max_memory=limit, offload_folder=tmp_path / "o")
        return set(getattr(loaded, "hf_device_map", {"": "cpu"}).values())

    assert devices(1.3) == {"cpu"} and devices(0.7) == {"cpu", "disk"}


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["packed", "dense"])
def test_the_model_never_exists_in_16_bits_on_the_gpu(source, tmp_path):
    original = tiny_model(dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024, num_hidden_layers=24)
    original.save_pretrained(tmp_path / "dense")
    tcgen_ops.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", method="rtn", device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    if source == "packed":
        model = tcgen_ops.from_pretrained(tmp_path / "packed", device_map="cuda")
    else:
        config = FP4Config(method="rtn")
        model = type(original).from_pretrained(tmp_path / "dense", quantization_config=config, device_map="cuda")
    peak = torch.cuda.max_memory_allocated() - before
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert stored_bytes(model) < 0.31 * stored_bytes(original)
    assert peak < (1.15 if source == "packed" else 1.3) * stored_bytes(model)


@pytest.mark.gpu
def test_an_offloaded_model_never_fills_the_gpu(tmp_path):
    model = tiny_model(dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024, num_hidden_layers=12)
    tcgen_ops.quantize_model(model, method="rtn").save_pretrained(tmp_path)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded = tcgen_ops.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": 0})
    assert torch.cuda.max_memory_allocated() - before < 0.5 * stored_bytes(model)
    resident = tcgen_ops.from_pretrained(tmp_path, device_map="cuda")
    with torch.no_grad():
        assert distance(loaded(INPUT_IDS).logits.cpu(), logits(resident)) < 2e-2
