"""Every dialect and config variant. The tests lay the tensors out themselves, from the formats' descriptions."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import tcgen_ops
from tcgen_ops import FP4Linear, formats
from tcgen_ops.checkpoint import storage
from tcgen_ops.hf.checking import check
from tcgen_ops.nn import FP8Linear
from tcgen_ops.nn.packed import PackedModule
from tests.tiny import all_tensors, assert_same_tensors, distance, edit_config, edit_tensors, logits, tiny_model


def modelopt_nvfp4(weight):
    quantized = formats.quantize(weight, "nvfp4")
    scales, multiplier = quantized.scales.view(torch.float8_e4m3fn), 1 / quantized.tensor_scale
    tensors = {"weight": quantized.codes, "weight_scale": scales, "weight_scale_2": multiplier}
    return tensors | {"input_scale": torch.tensor(0.01)}, quantized.dequantize()


def modelopt_blocks_of_32(weight):
    codes = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
    scales = (torch.rand(len(weight), weight.shape[1] // 32) + 1).to(torch.float8_e4m3fn)
    value = formats.decode_e2m1(formats.unpack_nibbles(codes)) * scales.float().repeat_interleave(32, 1) * 0.01
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(0.01)}, value


def modelopt_mxfp4(weight):
    quantized = formats.quantize(weight, "mxfp4")
    return {"weight": quantized.codes, "weight_scale": quantized.scales}, quantized.dequantize()


def fp8(rows, columns, name="weight_scale"):
    def encode(weight):
        n, k = weight.shape
        block = rows or n, columns or k
        scales = torch.rand(-(-n // block[0]), -(-k // block[1])) * 0.01 + 0.002
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, name: scales if rows else scales.reshape(())}, codes.float() * spread

    return encode


def with_input_factors(weight):
    factors = torch.rand(weight.shape[1]) + 0.5
    tensors, value = modelopt_nvfp4(weight / factors)
    return tensors | {"pre_quant_scale": factors}, value * factors


def write(folder, config, encode, architecture="llama", modelopt_config=None):
    """Write a checkpoint, with `encode(key)` for each projection, and return the logits that it should give."""
    model = tiny_model(architecture)
    model.save_pretrained(folder)
    encoded = {}

    def dequantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight") and encode(key)]:
            encoded[key], tensors[key] = encode(key)(tensors[key])

    def quantize(tensors):
        for key, parts in encoded.items():
            tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}

    edit_tensors(folder, dequantize)
    expected = logits(type(model).from_pretrained(folder))
    edit_tensors(folder, quantize)
    edit_config(folder, lambda whole: whole.update(config))
    if modelopt_config:
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt_config))
    return expected


def assert_loads(folder, expected, floor=None):
    """Also after saving, which must give the same tensors."""
    model = tcgen_ops.from_pretrained(folder)
    assert distance(logits(model), expected) < 1e-5
    if floor:
        assert {m.activation_bits for m in model.modules() if isinstance(m, PackedModule)} == {floor}
    model.save_pretrained(folder / "saved")
    assert_same_tensors(all_tensors(folder / "saved"), all_tensors(folder))
    assert logits(tcgen_ops.from_pretrained(folder / "saved")).equal(logits(model))
    assert not check(folder).errors
    return model


def modelopt(algorithm="NVFP4", **settings):
    return {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm, **settings}}


NESTED = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
QUARK_NVFP4 = [QUARK_FP4 | {"group_size": 16}, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]


def quark(weight, inputs):
    settings = {"weight": weight, "input_tensors": inputs}
    return {"quantization_config": {"quant_method": "quark", "global_quant_config": settings, "exclude": ["lm_head"]}}


@pytest.mark.parametrize(
    ("config", "separate", "encode", "floor"),
    [
        (modelopt(group_size=16, ignore=["lm_head"]), NESTED, modelopt_nvfp4, 4),
        ({}, NESTED, modelopt_nvfp4, 4),
        (modelopt(quant_method="modelopt_fp4", exclude_modules=["lm_head"]), None, modelopt_nvfp4, 4),
        ({"quantization_config": NESTED}, None, modelopt_nvfp4, 4),
        (modelopt("W4A16_NVFP4"), None, modelopt_nvfp4, 16),
        (modelopt("W4A8_NVFP4_FP8", group_size=32), None, modelopt_blocks_of_32, 8),
        (modelopt("NVFP4_AWQ"), None, with_input_factors, 4),
        (modelopt("MXFP4"), None, modelopt_mxfp4, 4),
        (modelopt("W4A8_MXFP4_FP8"), None, modelopt_mxfp4, 8),
        (modelopt("W4A16_MXFP4", group_size=32), None, modelopt_mxfp4, 16),
        (quark(QUARK_FP4, QUARK_FP4), None, modelopt_mxfp4, 4),
        (quark(QUARK_NVFP4, None), None, modelopt_nvfp4, 16),
    ],
)
def test_config_variants(config, separate, encode, floor, tmp_path):
    # The exclusions omit this unquantized layer, as those of published files do.
    expected = write(tmp_path, config, lambda key: "1.self_attn.o_proj" not in key and encode, "qwen2", separate)
    registered = dict(AUTO_QUANTIZER_MAPPING)
    assert_loads(tmp_path, expected, floor)
    assert registered == AUTO_QUANTIZER_MAPPING


def test_experts_with_biases_of_their_own(tmp_path):
    def split(tensors):
        for key in [key for key in tensors if key.endswith("_proj_bias")]:
            module = key.rpartition(".")[0]
            for e, bias in enumerate(tensors.pop(key)):
                parts = {"down": bias} if "down" in key else {"gate": bias[0::2], "up": bias[1::2]}
                tensors |= {f"{module}.{e}.{name}_proj.bias": part.clone() for name, part in parts.items()}

    model = tcgen_ops.quantize_model(tiny_model("gpt_oss", num_local_experts=11))
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, split)
    assert_loads(tmp_path, logits(model))


def test_a_fused_layer_may_repeat_its_tensor_scale(tmp_path):
    model = tcgen_ops.quantize_model(tiny_model("nomic_bert"))
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda t: t.update({key: t[key].repeat(3) for key in t if "Wqkv.weight_global" in key}))
    assert [3] in [list(tensor.shape) for tensor in all_tensors(tmp_path).values()]
    assert_loads(tmp_path, logits(model))


def test_a_fused_layers_tensor_scale_may_be_spread_over_two_shards(tmp_path):
    model = tcgen_ops.quantize_model(tiny_model("nomic_bert"))
    model.save_pretrained(tmp_path)
    tensors = all_tensors(tmp_path)
    scales = {key: tensor.repeat(2) for key, tensor in tensors.items() if "Wqkv.weight_global" in key}
    (tmp_path / "model.safetensors").rename(tmp_path / "model-1.safetensors")
    save_file(scales, tmp_path / "model-2.safetensors")
    weight_map = dict.fromkeys(tensors, "model-1.safetensors") | dict.fromkeys(scales, "model-2.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert logits(tcgen_ops.from_pretrained(tmp_path)).equal(logits(model))

    save_file({key: 2 * scale for key, scale in scales.items()}, tmp_path / "model-2.safetensors")
    with pytest.raises(ValueError, match="weight_global_scale is also in model-2"):
        tcgen_ops.from_pretrained(tmp_path)


def test_compressed_tensors_variants(tmp_path):
    def older(config):
        del config["tcgen_ops"], config["quantization_config"]["config_groups"]["group_0"]["format"]
        config["compression_config"] = config.pop("quantization_config")

    model = tcgen_ops.quantize_model(tiny_model())
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, older)
    assert_loads(tmp_path, logits(model), 16)


@pytest.mark.parametrize("encode", [fp8(None, None), fp8(1, None), fp8(16, 32), fp8(32, 32, "weight_scale_inv")])
def test_fp8_layers_and_experts_stay_in_8_bits(encode, tmp_path):
    algorithms = {"0.self_attn": "FP8", "0.mlp.experts": "NVFP4", "1.self_attn": "NVFP4", "1.mlp.experts": "FP8"}
    layers = {f"model.layers.{name}": {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    config = modelopt("MIXED_PRECISION", quantized_layers=layers)
    in_fp8 = ("model.layers.0.self_attn", "model.layers.1.mlp")
    expected = write(tmp_path, config, lambda key: encode if key.startswith(in_fp8) else modelopt_nvfp4, "qwen3_moe")
    layer = assert_loads(tmp_path, expected, 4).model.layers[0].self_attn.q_proj
    weight = layer.dequantize()
    assert isinstance(layer, FP8Linear) and layer.half().float().dequantize().equal(weight)
    assert layer.weight_codes.nbytes == weight.numel() and not list(layer.parameters())


def test_experts_with_scales_and_input_factors_of_their_own(tmp_path):
    def encode(key):
        return with_input_factors if "down_proj" in key else modelopt_nvfp4

    assert_loads(tmp_path, write(tmp_path, modelopt("NVFP4_AWQ"), encode, "qwen3_moe"))
    assert any("gate_proj.weight_scale_2 differs from" in warning for warning in check(tmp_path).warnings)


@pytest.mark.parametrize("dialect", ["gpt-oss", "modelopt"])
def test_stacked_experts(dialect, tmp_path):
    model = tiny_model("gpt_oss", intermediate_size=96)
    model.save_pretrained(tmp_path)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            rows = tensors.pop(key).mT
            weight = formats.quantize(rows.flatten(0, 1), "mxfp4" if dialect == "gpt-oss" else "nvfp4")
            model.get_parameter(key).data = weight.dequantize().view(rows.shape).mT
            codes, scales = (part.unflatten(0, rows.shape[:2]) for part in (weight.codes, weight.scales))
            if dialect == "gpt-oss":
                tensors |= {f"{key}_blocks": codes.unflatten(2, (-1, 16)), f"{key}_scales": scales}
            else:
                tensors[key] = codes.mT.contiguous()
                tensors[f"{key}_weight_scale"] = scales.mT.contiguous().view(torch.float8_e4m3fn)
                tensors |= {f"{key}_weight_scale_2": 1 / weight.tensor_scale, f"{key}_input_scale": torch.tensor(1.0)}

    edit_tensors(tmp_path, quantize)
    config = {"quantization_config": {"quant_method": "mxfp4"}} if dialect == "gpt-oss" else modelopt()
    edit_config(tmp_path, lambda whole: whole.update(config))
    assert_loads(tmp_path, logits(model))


@pytest.mark.parametrize(
    ("settings", "location"),
    [
        ({"type": "hadamard", "head_dim": 16}, "input"),
        ({"type": "hadamard", "head_dim": 32, "randomize": True}, "input"),
        ({"type": "random-hadamard"}, "input"),
        ({"type": "random-hadamard", "head_dim": 16}, "output"),
    ],
)
def test_rotations_made_by_compressed_tensors(settings, location, tmp_path):
    transform = pytest.importorskip("compressed_tensors.transform")
    layers = {"targets": ["Linear"], "ignore": ["lm_head", "re:.*v_proj"]}
    steps = [
        layers | {"location": location, "inverse": location == "output"},
        layers | {"location": f"weight_{location}", "inverse": location == "input"},
    ]
    config = transform.TransformConfig(
        config_groups={"r": settings | {"apply": steps[:: 1 if location == "input" else -1]}}
    )
    rotated = tiny_model(intermediate_size=128)
    transform.apply_transform_config(rotated, config)
    state = {key: tensor.clone() for key, tensor in rotated.state_dict().items()}
    plain = tiny_model(intermediate_size=128)
    plain.load_state_dict(state, strict=False)
    tcgen_ops.quantize_model(plain, ignore=["o_proj"]).save_pretrained(tmp_path)
    for name, layer in plain.named_modules():
        if isinstance(layer, FP4Linear):
            rotated.get_submodule(name).weight.data.copy_(layer.dequantize())
    edit_tensors(
        tmp_path, lambda tensors: tensors.update({k: t for k, t in state.items() if ".r_" in k and "layers.0" in k})
    )
    edit_config(
        tmp_path, lambda whole: whole["quantization_config"].update(transform_config=config.model_dump(mode="json"))
    )
    assert distance(logits(plain), logits(rotated)) > 0.3
    assert_loads(tmp_path, logits(rotated))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_files_written_by_torchao(format, tmp_path):
    workflow = pytest.importorskip("torchao.prototype.mx_formats")
    from torchao.core.config import config_to_dict
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    model = tiny_model(dtype=torch.bfloat16, intermediate_size=160)
    model.save_pretrained(tmp_path)
    state = copy.deepcopy(model.state_dict())
    model.float()
    for key in [key for key in state if key.endswith("_proj.weight")]:
        swizzled = "o_proj" not in key
        if format == "mxfp4":
            state[key] = MXTensor.to_mx(state[key], torch.float4_e2m1fn_x2, is_swizzled_scales=swizzled)
        else:
            scale = None if "v_proj" in key else per_tensor_amax_to_scale(state[key].abs().max())
            state[key] = NVFP4Tensor.to_nvfp4(state[key], per_tensor_scale=scale, is_swizzled_scales=swizzled)
        model.get_parameter(key).data = state[key].dequantize(torch.float32)
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, tmp_path / "model.safetensors", metadata | {"format": "pt"})
    scheme = workflow.NVFP4WeightOnlyConfig() if format == "nvfp4" else workflow.MXDynamicActivationMXWeightConfig()
    config = {"quant_method": "torchao", "quant_type": {"default": config_to_dict(scheme)}}
    edit_config(tmp_path, lambda whole: whole.update(quantization_config=config))
    tcgen_ops.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(tmp_path))
    for folder in (tmp_path, tmp_path / "saved"):
        loaded = tcgen_ops.from_pretrained(folder, dtype=torch.float32)
        loaded.model.rotary_emb = model.model.rotary_emb
        assert distance(logits(loaded), logits(model)) < 1e-5


def test_torchaos_layout(tmp_path):
    def encode(weight):
        tensors, value = modelopt_nvfp4(weight)
        scales = storage._swizzle(tensors["weight_scale"].view(torch.uint8)).view(torch.float8_e4m3fn).view(-1, 16)
        parts = {"qdata": tensors["weight"], "scale": scales, "per_tensor_scale": tensors["weight_scale_2"]}
        return {f"_weight_{name}": part for name, part in parts.items()}, value

    config = {"quant_method": "torchao", "quant_type": {"default": {"_type": "NVFP4WeightOnlyConfig"}}}
    expected = write(tmp_path, {"quantization_config": config}, lambda key: encode)
    tensors = {key: tensor.clone() for key, tensor in all_tensors(tmp_path).items()}
    layers = [key for key in tensors if key.endswith("_proj.weight")]
    header = dict.fromkeys(layers, json.dumps({"_data": {"is_swizzled_scales": True}}))
    save_file(
        {key: tensor for key, tensor in tensors.items() if key not in layers}, tmp_path / "model.safetensors", header
    )
    assert_loads(tmp_path, expected, 16)


@given(st.integers(1, 300), st.integers(1, 11), st.data())
def test_swizzled_scales_sit_where_cublas_wants_them(rows, columns, data):
    scales = torch.arange(1, rows * columns + 1).view(rows, columns)
    r, c = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    offset = ((r // 128) * -(-columns // 4) + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4
    assert storage._swizzle(scales)[offset] == scales[r, c]
    assert storage._unswizzle(storage._swizzle(scales), rows, columns).equal(scales)
