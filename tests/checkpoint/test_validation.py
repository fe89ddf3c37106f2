"""A damaged or unsupported checkpoint is refused by name, by loading and by `check` alike."""

import json
import math
import re
import shutil
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel, PreTrainedModel

import tcgen_ops
from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.hf import running, sources
from tcgen_ops.hf.checking import check
from tests.tiny import all_tensors, edit_config, edit_tensors, logits, tiny_model

LAYER, EXPERT = "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.experts.2.up_proj"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    tcgen_ops.quantize_model(tiny_model("qwen3_moe"), method="rtn").save_pretrained(folder)
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "model")


def assert_refused(folder, *words):
    with pytest.raises((CheckpointError, FileNotFoundError)) as refusal:
        tcgen_ops.from_pretrained(folder)
    for message in (str(refusal.value), check(folder).errors[0]):
        assert all(word in message for word in (str(folder), *words)), message


def first_byte(value):
    def change(tensor):
        tensor.view(torch.uint8)[0, 0] = value
        return tensor

    return change


@pytest.mark.parametrize("layer", [LAYER, EXPERT])
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("weight_scale", first_byte(0x7F), "NaN"),
        ("weight_scale", first_byte(0xB8), "negative"),
        ("weight_scale", torch.zeros_like, "zeros"),
        ("weight_scale", lambda t: t[:, :-1].contiguous(), "does not fit"),
        ("weight_scale", lambda t: t.float(), "does not fit"),
        ("weight_scale", None, "missing"),
        ("weight_packed", lambda t: t[:-1], "does not fit"),
        ("weight_packed", lambda t: t.view(torch.int32), "int32"),
        ("weight_packed", None, "missing"),
        ("weight_global_scale", torch.zeros_like, "is 0"),
        ("weight_global_scale", lambda t: t * torch.nan, "is nan"),
        ("weight_global_scale", lambda t: t * torch.inf, "is inf"),
        ("weight_global_scale", torch.reciprocal, "absurd"),
        ("weight_global_scale", lambda t: t.repeat(3, 2), "[3, 2]"),
        ("weight_global_scale", lambda t: torch.cat([t, 2 * t]), "different"),
        ("weight_global_scale", None, "missing"),
        ("weight_zero_point", lambda _: torch.ones(1), "not supported"),
        ("svdquant_lora_a", lambda _: torch.ones(4, 64), "not supported"),
        ("pre_quant_scale", lambda _: torch.ones(63), "64 factors"),
        ("comfy_quant", lambda _: torch.ones(1), "ComfyUI"),
    ],
)
def test_a_bad_part_of_a_layer(layer, part, change, cause, folder):
    key = f"{layer}.{part}"
    edit_tensors(folder, lambda t: t.pop(key) if change is None else t.update({key: change(t.get(key))}))
    assert_refused(folder, layer if part == "weight_packed" else key, cause)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.pop("model.norm.weight"), ["model.norm.weight is missing"]),
        (lambda t: t["lm_head.weight"][5].fill_(torch.nan), ["model.safetensors: lm_head.weight holds NaN"]),
        (lambda t: t.update({"model.norm.weight": torch.ones(63)}), ["model.norm.weight is [63]"]),
        (lambda t: t.update({"model.norm.weight": torch.ones(64).int()}), ["model.norm.weight is int32"]),
        (lambda t: [t.pop(key) for key in list(t) if key.startswith(EXPERT)], ["experts.2.up_proj is missing"]),
        (lambda t: t.update({f"{LAYER}.weight": torch.ones(32, 64)}), [LAYER, "twice"]),
    ],
)
def test_a_bad_tensor(edit, words, folder):
    edit_tensors(folder, edit)
    assert_refused(folder, *words)


def test_layers_that_threads_read_ahead_are_loaded_and_refused_alike(folder, monkeypatch, device):
    expected = logits(tcgen_ops.from_pretrained(folder, device_map=device))
    monkeypatch.setattr(sources, "_WORTH_A_THREAD", 64 * 64)  # All but k and v.
    assert logits(tcgen_ops.from_pretrained(folder, device_map=device)).equal(expected)
    edit_tensors(folder, lambda t: first_byte(0x7F)(t[f"{EXPERT}.weight_scale"]))
    assert_refused(folder, EXPERT, "NaN")


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


def transform(location, kind="hadamard"):
    scheme = {"type": kind, "head_dim": 16, "apply": [{"targets": ["Linear"], "location": location}]}
    return lambda config: config["quantization_config"].update(transform_config={"config_groups": {"r": scheme}})


def replaced_by(**quantization):
    return lambda config: config.update(quantization_config=quantization)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda c: c.pop("quantization_config"), "no quantization_config"),
        (lambda c: c.update(num_key_value_heads=4), "does not fit the config"),
        (lambda c: c.update(num_hidden_layers=3), "missing"),
        (lambda c: c.update(num_hidden_layers=10**12), "the limit is 2048"),
        (lambda c: c.update(hidden_act="unheard_of"), "cannot build this model: KeyError('unheard_of')"),
        (lambda c: c.update(model_type="unheard_of"), "unheard_of"),
        (lambda c: c.update(tcgen_ops={"activation_bits": 5}), "4, 8 or 16"),
        (lambda c: c["quantization_config"].update(config_groups=3), "malformed"),
        (lambda c: c["quantization_config"].update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (lambda c: group(c)["weights"].update(group_size=32), "contradicts"),
        (lambda c: group(c)["weights"].update(group_size="16"), 'group_size must be a number, not "16"'),
        (lambda c: group(c)["weights"].update(num_bits="4"), 'num_bits must be a number, not "4"'),
        (lambda c: group(c)["weights"].update(type="int"), "4-bit int"),
        (replaced_by(quant_method="modelopt", quant_algo="NVFP4", group_size="16"), 'not "16"'),
        (replaced_by(quant_method="modelopt", quant_algo="MXFP4"), "says mxfp4"),
        (replaced_by(quant_method="modelopt", quant_algo="NVFP4_SVD"), "NVFP4_SVD"),
        (replaced_by(quant_method="modelopt", quant_algo="NVFP4", group_size=32), "group_size 32"),
        (replaced_by(quant_method="fp_quant"), "fp_quant"),
        (transform("q_attn"), "q_attn"),
        (transform("input", "random-matrix"), "random-matrix"),
        (transform("input", "random-hadamard"), "lack"),
    ],
)
def test_a_bad_config(edit, cause, folder):
    edit_config(folder, edit)
    assert_refused(folder, cause)


def test_two_modelopt_configs_must_agree(folder):
    edit_config(folder, replaced_by(quant_method="modelopt", quant_algo="NVFP4"))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_refused(folder, "hf_quant_config.json says 'FP8'")


HUGE = json.dumps({"x": {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-100],
        lambda b: b"",
        lambda b: struct.pack("<Q", 1 << 60) + b[8:],
        lambda b: struct.pack("<Q", len(HUGE)) + HUGE,
    ],
)
def test_a_damaged_file(damage, folder):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, "model.safetensors is truncated")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../moved.safetensors", "outside"),
        ("{}/moved.safetensors", "outside"),
        ("absent.safetensors", "missing"),
        ("w.bin", "not a safetensors"),
    ],
)
def test_a_bad_index(shard, cause, folder):
    weight_map = dict.fromkeys(all_tensors(folder), shard.format(folder.parent))
    (folder / "model.safetensors").rename(folder.parent / "moved.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert_refused(folder, cause)


def test_no_pickle_and_no_remote_code_unasked(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    edit_config(folder, lambda c: c.update(model_type="custom", auto_map={"AutoConfig": "custom.Config"}))
    assert_refused(folder, "trust_remote_code")
    torch.save(all_tensors(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "pickled weights are not read")


def test_what_only_other_engines_mind_is_a_warning(folder, sound):
    def with_inputs(config):
        group(config)["input_activations"] = group(config)["weights"] | {"dynamic": "local"}

    edit_config(folder, with_inputs)
    edit_tensors(folder, lambda t: t.update({f"{LAYER}.input_global_scale": torch.zeros(1), "extra": torch.ones(1)}))
    assert logits(tcgen_ops.from_pretrained(folder)).equal(logits(tcgen_ops.from_pretrained(sound)))
    edit_tensors(folder, lambda t: t[f"{LAYER}.weight_global_scale"].mul_(2))
    report = check(folder)
    assert not report.errors
    for pattern in (
        f"{EXPERT}.* no input scale",
        "input_global_scale is 0",
        "k_proj.weight_global_scale differs",
        "extra",
    ):
        assert re.search(pattern, "\n".join(report.warnings))


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(place for key, child in children for place in places(child, (*path, key)))]


@settings(max_examples=60)
@given(st.data())
def test_a_mutated_config_gives_the_same_logits_or_a_clear_error(sound, tmp_path_factory, data):
    def mutate(config):
        *parents, last = data.draw(st.sampled_from(places(config["quantization_config"], ("quantization_config",))))
        for key in parents:
            config = config[key]
        config[last] = data.draw(st.sampled_from([None, 0, -1, 1.5, True, "x", "re:(", [], [1], {}, {"a": None}]))

    folder = shutil.copytree(sound, tmp_path_factory.mktemp("mutated") / "model")
    edit_config(folder, mutate)
    try:
        model = tcgen_ops.from_pretrained(folder)
    except CheckpointError as error:
        assert "config.json" in str(error)
    else:
        assert logits(model).equal(logits(tcgen_ops.from_pretrained(sound)))


ODD_VALUES = [None, 0, -1, 3, 10**12, 1.5, True, "x", [], [1], {}, {"a": None}]


def loads_or_is_refused_by_name(folder):
    """The model, unless it is refused; and `check` agrees."""
    errors = check(folder).errors
    try:
        model = tcgen_ops.from_pretrained(folder)
    except CheckpointError as error:
        assert str(folder) in str(error) and errors
        return None
    assert not errors
    return model


@settings(max_examples=80)
@given(st.data())
def test_a_mutated_header_gives_the_same_logits_or_a_clear_error(sound, tmp_path_factory, data):
    folder = shutil.copytree(sound, tmp_path_factory.mktemp("mutated") / "model")
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:end])
    key = data.draw(st.sampled_from(sorted(header.keys() - {"__metadata__"})))
    entry, shape = header[key], header[key]["shape"]
    match data.draw(st.sampled_from(["dtype", "shape", "field", "name", "byte"])):
        case "dtype":
            entry["dtype"] = data.draw(
                st.sampled_from(["U8", "I8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0", "I32", "U32"])
            )
        case "shape":
            entry["shape"] = data.draw(st.sampled_from([shape[::-1], [1, *shape], [*shape, 1], [math.prod(shape)]]))
        case "field":
            entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(st.sampled_from(ODD_VALUES))
        case "name":
            header[data.draw(st.sampled_from([key[:-1], key + "_2", key.replace("1", "7"), ""]))] = header.pop(key)
        case "byte":
            header = None
    text = bytearray(content[8:end] if header is None else json.dumps(header).encode())
    if header is None:
        text[data.draw(st.integers(0, len(text) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + content[end:])
    if model := loads_or_is_refused_by_name(folder):
        assert logits(model).equal(logits(tcgen_ops.from_pretrained(sound)))


@settings(max_examples=60)
@given(st.data())
def test_a_mutated_model_config_loads_or_is_refused_by_name(sound, tmp_path_factory, data):
    def mutate(config):
        config[data.draw(st.sampled_from(sorted(config)))] = data.draw(st.sampled_from(ODD_VALUES))

    folder = shutil.copytree(sound, tmp_path_factory.mktemp("mutated") / "model")
    edit_config(folder, mutate)
    loads_or_is_refused_by_name(folder)


def test_no_kernel_is_fetched_from_the_hub_unasked(sound, tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_: asked.append(wanted))
    tcgen_ops.from_pretrained(sound)
    running.load_packed(tmp_path, torch.device("cpu"))
    running.load_original(tmp_path, torch.device("cpu"))
    AutoModel.from_pretrained(tmp_path, quantization_config=tcgen_ops.FP4Config())
    assert asked and not any(asked)


@pytest.mark.skipif(not hasattr(PreTrainedModel, "reset_kernels"), reason="this transformers adds no kernels unasked")
def test_packing_a_model_takes_the_hubs_kernels_out(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, use_kernels=True)
    model.norm.forward = lambda x: x  # as a kernel does, on a GPU
    assert "forward" not in vars(tcgen_ops.quantize_model(model).norm)
