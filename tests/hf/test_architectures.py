"""The three ways to quantize a transformers model agree, and saving and loading change nothing."""

import copy

import pytest
import torch
import transformers

import tcgen_ops
from tcgen_ops import FP4Config, FP4Linear
from tcgen_ops.nn.packed import PackedModule
from tests.tiny import (
    ARCHITECTURES,
    INPUT_IDS,
    all_tensors,
    assert_same_tensors,
    dequantized,
    distance,
    edit_tensors,
    logits,
    tiny_model,
)


@pytest.mark.parametrize(
    ("architecture", "format"), [*((name, "nvfp4") for name in ARCHITECTURES), ("llama", "mxfp4"), ("gpt_oss", "mxfp4")]
)
def test_every_route_gives_the_same_model(architecture, format, tmp_path):
    original = tiny_model(architecture)
    original.save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    in_place = tcgen_ops.quantize_model(copy.deepcopy(original), format, 16)
    expected = logits(in_place)
    assert distance(expected, logits(dequantized(original, in_place))) < 1e-5
    assert 1e-3 < distance(expected, logits(original)) < 0.6
    left = [name for name, p in in_place.named_parameters() if p.dim() > 1 and "bias" not in name]
    assert not [
        name for name in left if ("layer" in name or ".h." in name) and "gate.w" not in name and "router" not in name
    ]

    while_loading = type(original).from_pretrained(tmp_path / "dense", quantization_config=FP4Config(format, 16))
    assert logits(while_loading).equal(expected)
    tcgen_ops.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed", format, 16, shard_bytes=30_000)
    assert (tmp_path / "streamed/model.safetensors.index.json").exists()
    in_place.save_pretrained(tmp_path / "in_place")
    while_loading.save_pretrained(tmp_path / "while_loading", max_shard_size="30KB")
    for name in ("streamed", "in_place", "while_loading"):
        assert_same_tensors(all_tensors(tmp_path / name), all_tensors(tmp_path / "streamed"))
        loaded, report = tcgen_ops.from_pretrained(tmp_path / name, output_loading_info=True)
        assert isinstance(loaded, type(original)) and not any(report.values())
        assert logits(loaded).equal(expected)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_tensors(all_tensors(tmp_path / "again"), all_tensors(tmp_path / "streamed"))


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "bert"])
def test_the_output_head_is_packed_on_request_even_if_tied(architecture, tmp_path):
    original = tiny_model(architecture)
    original.save_pretrained(tmp_path / "dense")
    model = tcgen_ops.quantize_model(copy.deepcopy(original), quantize_head=True)
    assert distance(logits(model), logits(dequantized(original, model))) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    tcgen_ops.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed", quantize_head=True)
    for other in (
        type(original).from_pretrained(tmp_path / "dense", quantization_config=FP4Config(quantize_head=True)),
        tcgen_ops.from_pretrained(tmp_path / "saved"),
        tcgen_ops.from_pretrained(tmp_path / "streamed"),
    ):
        other.tie_weights()
        assert isinstance(other.get_output_embeddings(), FP4Linear) and logits(other).equal(logits(model))
        assert other.get_input_embeddings().weight.equal(original.get_input_embeddings().weight)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("floor", [4, 8, 16])
def test_the_floor_survives_saving_unless_the_caller_names_another(format, floor, tmp_path):
    def floors(model):
        return {module.activation_bits for module in model.modules() if isinstance(module, PackedModule)}

    tcgen_ops.quantize_model(tiny_model(), format, floor).save_pretrained(tmp_path)
    model = tcgen_ops.from_pretrained(tmp_path)
    assert floors(model) == {floor}
    assert floors(tcgen_ops.from_pretrained(tmp_path, activation_bits=8)) == {8}
    declared = model.config.quantization_config["config_groups"]["group_0"]["input_activations"]
    assert (declared is not None) == (format == "mxfp4" and floor == 4)


def test_widths_that_no_checkpoint_can_hold_stay_dense(tmp_path):
    model = tcgen_ops.quantize_model(tiny_model(intermediate_size=72))
    assert "multiple of 16" in model.fp4_skipped["model.layers.0.mlp.down_proj"]
    model.save_pretrained(tmp_path)
    assert logits(tcgen_ops.from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_renamed_tensors_take_the_dtype_asked_for(architecture, tmp_path):
    tcgen_ops.quantize_model(tiny_model(architecture, torch.bfloat16)).save_pretrained(tmp_path)
    assert {p.dtype for p in tcgen_ops.from_pretrained(tmp_path).parameters()} == {torch.bfloat16}
    assert {p.dtype for p in tcgen_ops.from_pretrained(tmp_path, dtype=torch.float32).parameters()} == {torch.float32}


SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
WHISPER = {"d_model": 64, "encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 10}


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("ViTForImageClassification", SMALL | {"image_size": 32}, (2, 3, 32, 32)),
        ("Wav2Vec2ForCTC", SMALL | {"conv_dim": [32] * 7}, (2, 2000)),
        ("WhisperForConditionalGeneration", WHISPER | {"encoder_layers": 1, "decoder_layers": 1}, (2, 80, 20)),
    ],
)
@torch.no_grad()
def test_vision_and_speech_models(name, settings, shape, tmp_path):
    cls, x = getattr(transformers, name), torch.randn(shape)
    original = cls(cls.config_class(**settings)).eval()
    more = {"decoder_input_ids": INPUT_IDS} if original.config.is_encoder_decoder else {}
    original.save_pretrained(tmp_path / "dense")
    edit_tensors(tmp_path / "dense", lambda tensors: tensors.pop("wav2vec2.masked_spec_embed", None))  # as published
    tcgen_ops.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed")
    packed = tcgen_ops.quantize_model(copy.deepcopy(original))
    packed.save_pretrained(tmp_path / "saved")
    expected = dequantized(original, packed)(x, **more).logits
    assert distance(expected, original(x, **more).logits) > 1e-3
    for model in (packed, *(tcgen_ops.from_pretrained(tmp_path / folder) for folder in ("saved", "streamed"))):
        assert distance(model(x, **more).logits, expected) < 1e-5
