"""Checkpoints that llm-compressor and ModelOpt wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tcgen_ops
from tcgen_ops.hf.checking import check
from tests.tiny import all_tensors, assert_same_tensors, distance, stored_bytes

FLOORS = {
    "gpt_oss_mxfp4": 16,
    "llama_ct_mixed_fp8_nvfp4": 4,
    "llama_ct_mxfp4": 4,
    "llama_ct_nvfp4": 4,
    "llama_ct_nvfp4_hadamard": 4,
    "llama_ct_nvfp4a16": 16,
    "llama_modelopt_mixed_fp8_nvfp4": 4,
    "llama_modelopt_nvfp4": 4,
    "llama_modelopt_nvfp4_awq": 4,
    "qwen3_moe_ct_nvfp4": 4,
    "qwen3_moe_modelopt_nvfp4": 4,
}


@pytest.mark.parametrize("name", FLOORS)
def test_logits_before_and_after_saving(name, shared, device, tmp_path):
    folder = shared / "fixtures" / name
    expected = load_file(folder / "expected.safetensors")
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 2e-2)
    tcgen_ops.from_pretrained(folder, device_map=device).save_pretrained(tmp_path)
    for source in (folder, tmp_path):
        model = tcgen_ops.from_pretrained(source, 16, dtype=dtype, device_map=device, attn_implementation="eager")
        held = stored_bytes(model)
        with torch.no_grad():
            assert distance(model(expected["input_ids"].to(device)).logits.cpu(), expected["logits"]) < tolerance
        assert stored_bytes(model) == held

    assert_same_tensors(all_tensors(tmp_path), all_tensors(folder))
    saved, given = (json.loads((f / "config.json").read_text())["quantization_config"] for f in (tmp_path, folder))
    assert saved == given
    assert (tmp_path / "hf_quant_config.json").exists() == (folder / "hf_quant_config.json").exists()


@pytest.mark.parametrize("name", FLOORS)
def test_check_finds_nothing(name, shared):
    report = check(shared / "fixtures" / name)
    assert (report.errors, report.warnings, report.activation_bits) == ([], [], [FLOORS[name]])
