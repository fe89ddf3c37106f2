"""The `calibrated` method, on small random models."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import tcgen_ops
from tcgen_ops import Calibrated, formats, quantize_model
from tcgen_ops.cli import main
from tcgen_ops.quantize.calibration import fitting, folding
from tcgen_ops.quantize.calibration.blocks import BlockModel
from tcgen_ops.quantize.calibration.refit import Refit
from tcgen_ops.quantize.calibration.rounding import OutputMoment, round_matrix
from tests.tiny import all_tensors, assert_same_tensors, distance, logits, tiny_model, tiny_tokenizer


def quick(**settings):
    return Calibrated(**{"tokens": 1024, "progress": False} | settings)


def calibrated(model, format="nvfp4", **settings):
    return quantize_model(copy.deepcopy(model), format, 16, method=quick(**settings))


def correlated(tokens, width):
    return torch.randn(tokens, 6) @ torch.randn(6, width) + 0.2 * torch.randn(tokens, width)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model("qwen2", torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("format", formats.FORMATS.values(), ids=formats.FORMATS)
def test_errors_cancel_across_columns_and_across_rows(format, device):
    weight, x, gradients = (t.to(device) for t in (torch.randn(99, 128), correlated(500, 128), correlated(500, 99)))
    rows = torch.cat([torch.randperm(99), torch.tensor([99])]).view(2, 50).to(device)
    by_segment = torch.nn.functional.pad(gradients, (0, 1)).T[rows]
    results = [
        tcgen_ops.ops.search(weight, format),
        round_matrix(weight, x.T @ x, None, format),
        round_matrix(weight, x.T @ x, OutputMoment(rows, by_segment @ by_segment.mT), format),
    ]
    plain, columns, both = ((gradients @ (each.dequantize() - weight) @ x.T).norm() for each in results)
    assert columns < 0.5 * plain and both < 0.8 * columns


@pytest.mark.parametrize("rank", [0, 1])
def test_a_singular_hessian_gives_sensible_weights(rank, device):
    weight, x = torch.randn(8, 64, device=device), torch.randn(rank, 64, device=device) * 1e4
    x[:, :20] = 0
    assert distance(round_matrix(weight, x.T @ x, None, formats.NVFP4).dequantize(), weight) < 0.12


def test_the_refit_undoes_a_systematic_error_and_leaves_noise_alone():
    weight, x = torch.randn(200, 64), torch.randn(2048, 64)

    def refitted(input_error):
        refit = Refit(weight)
        for half in range(2):
            refit.add(half, x[half::2], input_error[half::2], None)
        return refit.solve(torch.ones(200))[0]

    assert distance(refitted(0.25 * x), 1.25 * weight) < 0.03
    noise = torch.randn_like(x)
    least_squares = torch.linalg.lstsq(x, noise @ weight.T).solution
    assert (refitted(noise) - weight).norm() < 0.25 * least_squares.norm()


@pytest.mark.parametrize(
    ("architecture", "format"),
    [("llama", "mxfp4"), *((name, "nvfp4") for name in ("qwen2", "phi3", "gpt2", "qwen3_moe", "gpt_oss", "llama4"))],
)
def test_it_loses_less_than_the_search(architecture, format, device):
    model = tiny_model(architecture, max_position_embeddings=64).to(device)
    ids = torch.randint(101, (16, 32), device=device)
    searched = quantize_model(copy.deepcopy(model), format, 16)
    with torch.no_grad():
        expected, ours, theirs = (m(ids).logits for m in (model, calibrated(model, format, tokens=2048), searched))
    assert distance(ours, expected) < 0.85 * distance(theirs, expected)


@pytest.mark.parametrize(
    ("architecture", "norms", "matrices"),
    [
        ("qwen2", {"input_layernorm", "post_attention_layernorm"}, {"v_proj", "up_proj"}),
        ("phi3", {"input_layernorm", "post_attention_layernorm"}, {"qkv_proj", "gate_up_proj"}),
        ("gpt2", {"ln_1", "ln_2"}, {"c_attn"}),
        ("mixtral", {"input_layernorm"}, {"v_proj"}),
        ("llama4", set(), set()),
    ],
)
def test_folding_keeps_the_function(architecture, norms, matrices, monkeypatch, device):
    fold, folded_norms, folded_matrices = folding.fold, set(), set()

    def checked(block, stages, sensitivities, probe, dtypes):
        before = probe(block)
        changed, row_factors = fold(block, stages, sensitivities, probe, dtypes)
        assert distance(probe(block), before) < (1e-5 if device == "cpu" else 3e-3)  # a GPU multiplies in TF32
        folded_norms.update(key.split(".")[0] for key in changed if key.endswith("weight"))
        folded_matrices.update(matrix.name.split(".")[-1] for matrix in row_factors)
        return changed, row_factors

    monkeypatch.setattr(folding, "fold", checked)
    calibrated(tiny_model(architecture, max_position_embeddings=64).to(device), tokens=256)
    assert (folded_norms, folded_matrices) == (norms, matrices)


def test_a_norm_that_also_feeds_an_ignored_layer_is_not_folded():
    model = tiny_model()
    packed = quantize_model(copy.deepcopy(model), ignore=["k_proj"], method=quick())
    before, after = model.model.layers[0], packed.model.layers[0]
    assert torch.equal(after.input_layernorm.weight, before.input_layernorm.weight)
    assert not torch.equal(after.post_attention_layernorm.weight, before.post_attention_layernorm.weight)


def test_dead_channels_zero_layers_and_unseen_experts():
    model = tiny_model("gpt_oss", max_position_embeddings=64)
    block = model.model.layers[0]
    block.mlp.router.bias.data[0] = -1e4
    block.input_layernorm.weight.data[:20] = 0
    model.model.layers[1].self_attn.v_proj.weight.data.zero_()
    model.model.layers[1].self_attn.v_proj.bias.data.zero_()
    packed = quantize_model(copy.deepcopy(model), method=quick())
    assert distance(logits(packed), logits(model)) < 0.3
    assert (
        distance(packed.model.layers[0].mlp.experts.up.dequantize()[0].T, block.mlp.experts.gate_up_proj[0].data) < 0.2
    )
    scales = torch.cat(list(packed.hf_quantizer.manifest.carried.values()))
    assert (scales.isfinite() & (scales > 0)).all()


def test_a_seed_repeats_exactly_and_leaves_the_global_generator_alone(device):
    model = tiny_model("qwen3_moe").to(device)
    state = torch.get_rng_state()
    first, again, other = (logits(calibrated(model, seed=seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_does_not_fit_is_streamed_to_the_same_result(monkeypatch, device):
    model = tiny_model(dtype=torch.bfloat16)
    expected = calibrated(model, device=device)
    monkeypatch.setattr(BlockModel, "fits", lambda *_: False)
    assert torch.equal(logits(calibrated(model, device=device)), logits(expected))


@pytest.mark.gpu
def test_the_gpu_holds_only_a_few_blocks(monkeypatch):
    monkeypatch.setattr(BlockModel, "fits", lambda *_: False)
    peaks = []
    for layers in (2, 2, 8):  # The first run allocates the libraries' workspaces.
        torch.cuda.reset_peak_memory_stats()
        calibrated(tiny_model(num_hidden_layers=layers, intermediate_size=256), tokens=128, device="cuda")
        peaks.append(torch.cuda.max_memory_allocated())
    block_bytes = 4 * 3 * 64 * 256
    assert peaks[2] - peaks[1] < 3 * block_bytes


def test_an_interrupted_run_resumes_to_the_same_files(source, tmp_path, monkeypatch, device):
    def run(out, **settings):
        tcgen_ops.quantize_checkpoint(source, tmp_path / out, method=quick(**settings), device=device)

    run("whole")
    fit, fitted = fitting.fit_layers, []

    def counted(*args):
        fitted.append(args)
        if len(fitted) == 6:
            raise KeyboardInterrupt
        return fit(*args)

    monkeypatch.setattr(fitting, "fit_layers", counted)
    for out, seed in (("resumed", 0), ("other_seed_before", 1)):
        fitted.clear()
        with pytest.raises(KeyboardInterrupt):
            run(out, seed=seed)
        assert not (tmp_path / out).exists()
        run(out)
        assert len(fitted) == 6 + (4 if seed == 0 else 8)
        assert_same_tensors(all_tensors(tmp_path / out), all_tensors(tmp_path / "whole"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other_seed_before", "resumed", "whole"]


@pytest.mark.parametrize("bits", [4, 16])
def test_the_command_calibrates_by_default_and_writes_input_scales(source, tmp_path, bits):
    (tmp_path / "text.txt").write_text("Some words to calibrate on. " * 40)
    arguments = ["--calibration", str(tmp_path / "text.txt"), "--tokens", "512", "--activation-bits", str(bits)]
    assert main(["quantize", str(source), str(tmp_path / "out"), *arguments]) == 0
    (group,) = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"].values()
    scales = {key: t for key, t in all_tensors(tmp_path / "out").items() if key.endswith("input_global_scale")}
    assert (group["input_activations"] is not None, len(scales)) == ((True, 14) if bits == 4 else (False, 0))
    if scales:
        assert len({float(scales[f"model.layers.1.self_attn.{x}_proj.input_global_scale"]) for x in "qkv"}) == 1
    loaded = tcgen_ops.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert distance(logits(loaded), logits(tiny_model("qwen2"))) < 0.2


def test_compressed_tensors_reads_the_same_model(source, tmp_path):
    pytest.importorskip("compressed_tensors")
    tcgen_ops.quantize_checkpoint(source, tmp_path / "out", activation_bits=16, method=quick())
    ours = tcgen_ops.from_pretrained(tmp_path / "out", dtype=torch.float32)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert distance(logits(theirs), logits(ours)) < 2e-2


def test_every_way_in_gives_the_same_model(source, tmp_path, device):
    tcgen_ops.quantize_checkpoint(source, tmp_path / "out", method=quick(), device=device)
    expected = logits(tcgen_ops.from_pretrained(tmp_path / "out", device_map=device))
    config = tcgen_ops.FP4Config(method=quick())
    while_loading = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map=device)
    in_place = quantize_model(AutoModelForCausalLM.from_pretrained(source, device_map=device), method=quick())
    assert torch.equal(logits(while_loading), expected) and torch.equal(logits(in_place), expected)
    in_place.save_pretrained(tmp_path / "saved")
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(tmp_path / "out"))


def test_the_text_changes_the_result():
    model = tiny_model()
    results = [
        logits(quantize_model(copy.deepcopy(model), method=quick(tokenizer=tiny_tokenizer()), calibration=[text * 99]))
        for text in ("abc ", "xyz ")
    ]
    assert not torch.equal(*results)
    with pytest.raises(ValueError, match="'rtn' takes no calibration text"):
        quantize_model(model, method="rtn", calibration=["abc"])


def broken():
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    "build", [lambda: tiny_model("bert"), lambda: torch.nn.Sequential(torch.nn.Linear(16, 4)), broken]
)
def test_a_model_that_cannot_be_run_is_sent_to_the_search(build):
    model = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"cannot calibrate: .* Use --method search"):
        quantize_model(model, method="calibrated")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
