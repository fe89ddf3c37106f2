"""`quantize_checkpoint` and `save_pretrained`: what they write, and what they leave when they fail."""

import copy
import gc
import json
import pickle
import resource
import weakref
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcgen_ops
from tcgen_ops import FP4Config, FP4Linear, quantize_checkpoint
from tcgen_ops.checkpoint import writer
from tcgen_ops.quantize import Result
from tcgen_ops.quantize.methods import round_to_nearest
from tests.tiny import all_tensors, contents, distance, edit_tensors, logits, tiny_model


@pytest.fixture
def dense(tmp_path):
    tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@contextmanager
def room_for(nbytes):
    """Writes fail part way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def calibrated(job):
    for result in round_to_nearest(job):
        yield Result(result.weights, input_scales=dict.fromkeys(result.weights, torch.tensor(100.0)))
    yield Result({}, tensors={"model.norm.weight": job.read_tensor("model.norm.weight") * 2})


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_compressed_tensors_reads_the_output(format, dense, tmp_path):
    pytest.importorskip("compressed_tensors")
    quantize_checkpoint(dense, tmp_path / "out", format, 16)
    ours = tcgen_ops.from_pretrained(tmp_path / "out")
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert distance(logits(theirs), logits(ours)) < 2e-2
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, FP4Linear)}
    assert len(layers) == 14
    for name, layer in layers.items():  # It has decompressed them by now, to bf16.
        torch.testing.assert_close(theirs.get_submodule(name).weight, layer.dequantize(), rtol=2**-7, atol=0)


def test_a_calibrated_method_hands_over_gains_and_input_scales(dense, tmp_path):
    quantize_checkpoint(dense, tmp_path / "streamed", method=calibrated)
    original = AutoModelForCausalLM.from_pretrained(dense)
    gain = original.model.norm.weight.detach().clone()
    tcgen_ops.quantize_model(original, method=calibrated).save_pretrained(tmp_path / "saved")
    loading = AutoModelForCausalLM.from_pretrained(dense, quantization_config=FP4Config(method=calibrated))
    loading.save_pretrained(tmp_path / "loading")
    for name in ("streamed", "saved", "loading"):
        tensors = all_tensors(tmp_path / name)
        assert tensors["model.norm.weight"].equal(2 * gain)
        assert tensors["model.layers.1.mlp.up_proj.input_global_scale"].tolist() == [100.0]
        config = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]
        assert config["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"


def test_experts_are_written_as_serving_engines_need_them(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "dense")
    quantize_checkpoint(tmp_path / "dense", tmp_path / "out")
    tensors = all_tensors(tmp_path / "out")

    def scale(name):
        return float(tensors[f"model.layers.0.{name}.weight_global_scale"])

    assert scale("self_attn.q_proj") == scale("self_attn.k_proj") == scale("self_attn.v_proj")
    expert = "block_sparse_moe.experts"
    assert scale(f"{expert}.1.w1") == scale(f"{expert}.1.w3") != scale(f"{expert}.2.w1")
    ignore = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(ignore)


def test_companions_are_copied_and_other_weights_are_not(dense, tmp_path):
    for name in (
        "tokenizer.json",
        "merges.txt",
        "chat_template.jinja",
        "LICENSE",
        "pytorch_model.bin",
        "x.safetensors",
        "._config.json",
    ):
        (dense / name).write_text(name)
    quantize_checkpoint(dense, out := tmp_path / "new" / "out")
    kept = {"tokenizer.json", "merges.txt", "chat_template.jinja", "LICENSE", "generation_config.json"}
    assert {path.name for path in out.iterdir()} == kept | {"config.json", "model.safetensors"}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert list(out.parent.iterdir()) == [out]


def test_an_existing_folder_is_replaced_only_if_asked_and_only_if_it_is_a_model(dense, tmp_path):
    quantize_checkpoint(dense, tmp_path / "out", shard_bytes=20_000)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        quantize_checkpoint(dense, tmp_path / "out")
    with pytest.raises(FileExistsError, match="not a model folder"):
        quantize_checkpoint(dense, tmp_path / "photos", overwrite=True)
    for out in (dense, tmp_path):
        with pytest.raises(ValueError, match="replace the source"):
            quantize_checkpoint(dense, out, overwrite=True)
    assert contents(tmp_path) == before
    quantize_checkpoint(dense, tmp_path / "out", "mxfp4", overwrite=True)
    assert [path.name for path in (tmp_path / "out").glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan), r"layers\.1\.mlp\.up_proj.*NaN"),
        (lambda t: t["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.inf), r"layers\.1\.mlp\.up_proj.*inf"),
        (lambda t: t["model.norm.weight"].fill_(torch.nan), r"model\.norm\.weight holds NaN"),
        (lambda t: t.pop("model.layers.0.mlp.up_proj.weight"), r"up_proj\.weight is missing"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.weight": torch.ones(96, 48)}), r"up_proj.*\[96, 48\]"),
    ],
)
def test_a_bad_source_is_named_and_leaves_nothing(edit, message, dense, tmp_path):
    edit_tensors(dense, edit)
    with pytest.raises(ValueError, match=message):
        quantize_checkpoint(dense, tmp_path / "new" / "out", shard_bytes=10_000)
    assert list(tmp_path.iterdir()) == [dense]


def test_a_quantized_model_is_refused_on_every_route(dense, tmp_path):
    quantize_checkpoint(dense, tmp_path / "out")
    with pytest.raises(ValueError, match="already quantized"):
        quantize_checkpoint(tmp_path / "out", tmp_path / "twice")
    with pytest.raises(ValueError, match="already quantized"):
        tcgen_ops.quantize_model(tcgen_ops.from_pretrained(tmp_path / "out"))
    (tmp_path / "out/config.json").write_bytes((dense / "config.json").read_bytes())
    with pytest.raises(ValueError, match="already quantized"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=FP4Config())


def test_an_adapter_is_not_dropped_silently(dense, tmp_path):
    (dense / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        quantize_checkpoint(dense, tmp_path / "out")
    (dense / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="only an adapter"):
        quantize_checkpoint(dense, tmp_path / "out")


def test_a_model_in_torch_compiles_wrapper_saves_as_a_checkpoint(tmp_path):
    wrapped = torch.compile(tiny_model(), backend="eager")
    assert tcgen_ops.quantize_model(wrapped) is wrapped and "lm_head" in wrapped.fp4_skipped
    wrapped.save_pretrained(tmp_path)
    assert logits(tcgen_ops.from_pretrained(tmp_path)).equal(logits(tcgen_ops.quantize_model(tiny_model())))


def test_a_full_disk_loses_nothing_and_leaves_nothing(dense, tmp_path):
    quantize_checkpoint(dense, tmp_path / "out", "mxfp4")
    model = tcgen_ops.quantize_model(tiny_model())
    before = contents(tmp_path)
    for name in ("out", "new"):
        with pytest.raises(OSError, match=f"{name}: .*File too large"), room_for(20_000):
            quantize_checkpoint(dense, tmp_path / name, overwrite=True, progress=False)
        with pytest.raises(OSError, match=f"{name}: .*File too large"), room_for(20_000):
            model.save_pretrained(tmp_path / name)
    assert contents(tmp_path) == before


def test_a_killed_run_is_cleared_and_a_live_one_is_respected(dense, tmp_path):
    (left := tmp_path / ".out.partial/files/out").mkdir(parents=True)
    (left / "1.shard").write_text("half")
    with writer.new_folder(tmp_path / "out") as staged:
        assert not list(staged.iterdir())
        with pytest.raises(FileExistsError, match="another process"):
            quantize_checkpoint(dense, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "out"]


def test_saving_over_an_earlier_model_keeps_other_files_and_drops_its_shards(tmp_path):
    tcgen_ops.quantize_model(tiny_model(), "mxfp4").save_pretrained(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    model = tcgen_ops.quantize_model(tiny_model())
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert (tmp_path / "notes.md").exists()
    loaded = tcgen_ops.from_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path)
    assert logits(tcgen_ops.from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_copies_work_and_a_deleted_model_frees_its_weights_at_once(architecture, tmp_path):
    tcgen_ops.quantize_model(tiny_model(architecture)).save_pretrained(tmp_path / "a")
    model = tcgen_ops.from_pretrained(tmp_path / "a")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.save_pretrained(tmp_path / "b")
        assert logits(tcgen_ops.from_pretrained(tmp_path / "b")).equal(logits(model))
    assert distance(logits(twin.half().float()), logits(model)) < 1e-2
    gc.collect()
    gc.disable()
    try:
        tiles = weakref.ref(model.model.layers[0].self_attn.q_proj.tiles)
        del model
        assert tiles() is None
    finally:
        gc.enable()


def test_a_real_model_keeps_its_quality(smollm, shared, tmp_path):
    quantize_checkpoint(smollm, tmp_path, method="rtn")
    packed = tcgen_ops.from_pretrained(tmp_path, activation_bits=16, dtype=torch.float32)
    original = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    text = (shared / "text/wikitext2_test.txt").read_text(encoding="utf-8")[:60_000]
    ids = AutoTokenizer.from_pretrained(tmp_path)(text, add_special_tokens=False, return_tensors="pt").input_ids
    divergences = []
    with torch.no_grad():
        for window in ids[:, : 16 * 512].split(512, dim=1):
            p, q = (model(window).logits[0, :-1].log_softmax(-1) for model in (original, packed))
            divergences.append((p.exp() * (p - q)).sum(-1).mean())
    assert torch.stack(divergences).mean() <= 0.215
