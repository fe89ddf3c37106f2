import io
import json
import runpy
import shutil
import sys
from codecs import BOM_UTF8 as BOM
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tcgen_ops
from tcgen_ops import ops
from tcgen_ops.cli import main
from tcgen_ops.hf import shapes, speed
from tcgen_ops.ops import first_use
from tests.tiny import ARCHITECTURES, edit_tensors, logits, tiny_model


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    tiny_model(dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(101)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w1 {{ messages[0].content }} w3"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


@pytest.fixture
def tcgen(capsys):
    def run(*args, status=0):
        capsys.readouterr()
        try:
            returned = main([str(arg) for arg in args])
        except SystemExit as exit:
            returned = exit.code
        out, err = capsys.readouterr()
        assert returned == status, err
        return json.loads(out) if "--json" in args else out + err * bool(status)

    return run


def test_quantize_check_generate(tcgen, dense, device, tmp_path):
    written = tcgen("quantize", dense, tmp_path, "--method", "rtn", "--ignore", "o_proj", "--device", device, "--json")
    assert (
        written["matrices"] == 12
        and written["written_bytes"] < written["source_bytes"]
        and len(written["skipped"]) == 3
    )
    assert tcgen("check", tmp_path, "--json")["matrices"] == {"nvfp4": 12}

    arguments = "generate", tmp_path, "w5 w6", "--max-new-tokens", 6, "--device", device
    model = tcgen_ops.from_pretrained(tmp_path, device_map=device)
    for flags, prompt in (((), [1, 5, 6, 3]), (("--raw",), [5, 6])):
        expected = model.generate(torch.tensor([prompt], device=device), max_new_tokens=6)[0, len(prompt) :]
        reply = tcgen(*arguments, *flags, "--json")
        assert reply["text"].split() == [f"w{index}" for index in expected] and reply["prompt_tokens"] == len(prompt)
        assert tcgen(*arguments, *flags).split() == reply["text"].split()
    sampled = [tcgen(*arguments, "--temperature", 2, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize("random", [False, True])
def test_bench(tcgen, dense, device, random):
    arguments = "--prompt-tokens", 8, "--new-tokens", 4, "--repeats", 1, "--device", device, "--format", "mxfp4"
    model = dense / "config.json" if random else dense
    report = tcgen("bench", model, *arguments, "--json")
    assert report["random_weights"] == random and report["format"] == "mxfp4"
    assert report["fp4"]["weight_bytes"] < report["dense"]["weight_bytes"]
    assert report["fp4"]["decode_tokens_per_s"] > 0
    assert "ratio" in tcgen("bench", model, *arguments)


def test_an_erratic_prompt_leaves_the_decoding_rate_alone(monkeypatch):
    model, prompts, spent = tiny_model(), iter([900, 40, 10, 700]), []
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, __: spent.append(next(prompts) if args[0].shape[1] > 1 else 0.25)
    )
    measured = speed.measure(model, batch=2, prompt_tokens=8, new_tokens=5, repeats=3)
    assert (measured.prompt_tokens_per_s, measured.decode_tokens_per_s) == (2 * 8 / 40, 2 / 0.25)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "qwen3_moe", "gpt_oss"])
def test_random_models_are_initialised_throughout(architecture, device):
    config = tiny_model(architecture).config
    config.architectures = [ARCHITECTURES[architecture][0]]
    torch.use_deterministic_algorithms(True, warn_only=True)  # Fills new tensors with NaN.
    try:
        model = shapes.random_model(config, device, torch.bfloat16, "nvfp4")
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(tensor.isfinite().all() for tensor in (*model.parameters(), *model.buffers()))
    assert 0.01 < logits(model).std() < 10
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == config.tie_word_embeddings


def test_built_in_shapes_have_the_published_sizes(tcgen):
    billions = {
        "llama-3.2-1b": 1.24,
        "llama-3.1-8b": 8.03,
        "qwen3-32b": 32.76,
        "qwen3-30b-a3b": 30.53,
        "gpt-oss-20b": 20.91,
        "gemma-2-9b": 9.24,
        "gemma-3-12b": 11.77,
        "phi-3-mini": 3.82,
    }
    help = "".join(tcgen("bench", "--help").split())
    for name in shapes.SHAPES:
        model = shapes.random_model(shapes.config_of(name), "meta", torch.bfloat16)
        assert round(model.num_parameters() / 1e9, 2) == billions[name] and name in help


def test_doctor_names_the_kernels_that_layers_use(tcgen, device):
    report = tcgen("doctor", "--shape", 256, 512, "--rows", 1, 300, "--json")
    found = next(entry for entry in report["devices"] if entry["device"].startswith(device))
    layer = tcgen_ops.FP4Linear(512, 256, device=device, dtype=getattr(torch, found["dtype"]))
    assert [entry["kernel"].split()[0] for entry in found["kernels"]] == [layer.kernel_for(1), layer.kernel_for(300)]
    assert found["kernels"][0]["reason"] and "Built for" in tcgen("doctor")


@pytest.mark.parametrize("fault", [None, "3 of 9 outputs are wrong"])
def test_doctor_full_reports_the_sweep_and_the_times(tcgen, monkeypatch, fault):
    times = {"layer": 100.0, "weight_only": 400.0, "torch_16_bit": 350.0}
    records = [
        {"plan": "tcgen05 128x256", "case": "a case", "fault": fault},
        {"timing": {"format": "nvfp4", "shape": [1000, 10000, 10000], "plan": "tcgen05", "microseconds": times}},
    ]
    facts = SimpleNamespace(name="B200", major=10, minor=0, total_memory=1 << 37)
    monkeypatch.setattr(first_use, "recheck", lambda index, full: (first_use.Verdict(not fault, "1 product"), records))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(ops, "build_info", lambda: {"library": "", "targets": ["sm_100"]})
    monkeypatch.setattr(ops, "card", lambda device: ops.Card(100, 100, True, 148, 232448, 7700, 1965, (148,) * 8))
    monkeypatch.setattr(ops, "choose", lambda *problem: ops.Plan("tcgen05"))
    text = tcgen("doctor", "--full", status=int(bool(fault)))
    assert (f"tcgen05 128x256 on a case: {fault}" if fault else "kernels: passed") in text
    assert "tcgen05 100.0 2000 400.0 - 350.0" in " ".join(text.split())


def test_errors_are_one_message_and_a_status(tcgen, dense, tmp_path):
    assert "no config.json" in tcgen("quantize", tmp_path, tmp_path.with_name("elsewhere"), status=1)
    assert "name the model's folder" in tcgen("check", dense / "config.json", status=1)
    assert "not a folder" in tcgen("generate", tmp_path / "absent", "w5", status=1)
    assert "exceed the context of 64" in tcgen("generate", dense, "w5", "--device", "cpu", status=1)
    assert "prompt is empty" in tcgen("generate", dense, "", status=1)
    assert "cannot use 'cuda:99'" in tcgen("generate", dense, "w5", "--device", "cuda:99", status=2)
    assert "no packed FP4 weights" in tcgen("check", dense, status=1)
    tcgen("quantize", dense, tmp_path, "--method", "rtn", "--device", "cpu")
    assert "--overwrite" in tcgen("quantize", dense, tmp_path, status=1)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight_global_scale"].zero_())
    assert "up_proj.weight_global_scale is 0" in tcgen("check", tmp_path, status=1)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    assert "no tokenizer" in tcgen("generate", tmp_path, "w5", status=1)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", BOM.__add__, ["config.json: ", "BOM"]),
        ("tokenizer_config.json", BOM.__add__, ["tokenizer_config.json: ", "BOM"]),
        ("tokenizer.json", lambda _: b"{}", ["cannot load the tokenizer"]),
        ("chat_template.jinja", lambda _: b"{% if %}", ["chat template", "--raw"]),
        ("model.safetensors", lambda _: b"version https://git-lfs", ["model.safetensors", "23 bytes"]),
    ],
)
def test_a_file_that_transformers_cannot_read_is_named(tcgen, dense, tmp_path, name, change, words):
    shutil.copytree(dense, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(change((dense / name).read_bytes()))
    message = tcgen("generate", tmp_path, "w5", "--max-new-tokens", 1, status=1)
    assert all(word in message for word in words), message


def test_generation_settings_that_transformers_passes_over_are_reported(tcgen, dense, tmp_path, caplog):
    tcgen("quantize", dense, tmp_path, "--method", "rtn")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7,}')
    assert "generation_config.json is ignored" in tcgen("check", tmp_path)
    tcgen_ops.from_pretrained(tmp_path)
    assert "generation_config.json is ignored" in caplog.text


def test_check_warns_of_a_dense_layer_that_engines_would_fuse(tcgen, dense, tmp_path):
    tcgen("quantize", dense, tmp_path, "--method", "rtn", "--ignore", "layers.1.*.q_proj", "--ignore", "o_proj")
    (warning,) = tcgen("check", tmp_path, "--json")["warnings"]
    assert "layers.1.self_attn.q_proj.weight is dense" in warning


def test_a_prompt_on_standard_input(tcgen, dense, monkeypatch):
    def generate(content, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8", "surrogateescape"))
        return tcgen("generate", dense, "-", "--raw", "--max-new-tokens", 2, *flags, status=status)

    assert generate(BOM + b"w5 w6\r\n", "--json")["prompt_tokens"] == 2
    assert "not UTF-8" in generate("w5".encode("utf-16"), status=1)


def test_scripts_are_the_commands(dense, tmp_path, monkeypatch, capsys):
    for name, args in (
        ("quantize", [dense, tmp_path, "--method", "rtn"]),
        ("generate", [tmp_path, "w5", "--max-new-tokens", 3]),
    ):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(Path(__file__).parents[2] / "scripts" / f"{name}.py"), run_name="__main__")
    assert "tokens/s" in capsys.readouterr().err
