"""`tcgen eval`."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F

import tcgen_ops
from tcgen_ops import fake_quantized, quantize_model
from tcgen_ops.cli import main
from tcgen_ops.hf import evaluation
from tcgen_ops.nn.transforms import Transform, absorb_transforms
from tests.tiny import INPUT_IDS, distance, logits, tiny_model, tiny_tokenizer


def test_scores_match_plain_pytorch(device):
    original = tiny_model().to(device)
    packed = quantize_model(copy.deepcopy(original), activation_bits=16)
    scores = evaluation.compare(packed, original, INPUT_IDS)
    theirs, ours = (logits(model)[:, :-1].flatten(0, 1).log_softmax(-1) for model in (original, packed))
    assert scores.predictions == 16
    assert scores.kl == pytest.approx(float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True)), rel=1e-2)
    for found, predicted in ((scores.perplexity, ours), (scores.reference_perplexity, theirs)):
        assert found == pytest.approx(float(F.nll_loss(predicted, INPUT_IDS[:, 1:].flatten()).exp()), rel=1e-3)
    assert scores.top1_agreement == float((ours.argmax(1) == theirs.argmax(1)).float().mean())
    assert evaluation.compare(original, original, INPUT_IDS).kl == 0


@pytest.mark.parametrize("bits", [4, 8])
def test_a_floor_is_simulated_where_no_kernel_has_it(bits):
    model = tiny_model("qwen2")
    with fake_quantized(model, activation_bits=bits):
        expected = logits(model)
    quantize_model(model, activation_bits=bits, method="rtn")
    with evaluation.inputs_rounded(model, 18) as simulated:
        assert len(simulated) == 14 and distance(logits(model), expected) < 1e-5
    assert distance(logits(model), expected) > 1e-2


def test_experts_are_simulated_too():
    model = quantize_model(tiny_model("gpt_oss"), activation_bits=8, ignore=["self_attn"])
    exact = logits(model)
    with evaluation.inputs_rounded(model, 18):
        assert 1e-3 < distance(logits(model), exact) < 0.15


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_a_layers_loss_is_the_kl_with_it_alone_quantized(architecture, device):
    original, windows = tiny_model(architecture).to(device), torch.randint(101, (16, 64))
    packed = quantize_model(copy.deepcopy(original), activation_bits=16)
    losses = evaluation.layer_losses(packed, original, windows)
    assert len(losses) == {"llama": 14, "gpt2": 8, "qwen3_moe": 10}[architecture]
    # An error in the last block's MLP reaches no other token, and changes no routing.
    last = [name for name in losses if ".1.mlp." in name]
    assert last
    for name in last:
        alone = copy.deepcopy(original)
        alone.set_submodule(name, packed.get_submodule(name))
        assert losses[name] == pytest.approx(evaluation.compare(alone, original, windows).kl, rel=0.25), name


def test_factors_moved_between_layers_are_no_loss():
    original, windows = tiny_model(), torch.randint(101, (8, 64))
    folded = copy.deepcopy(original)
    for block in folded.model.layers:
        for source, layers in (
            (block.post_attention_layernorm.weight.data[:, None], (block.mlp.gate_proj, block.mlp.up_proj)),
            (block.mlp.up_proj.weight.data, (block.mlp.down_proj,)),
        ):
            factors = 0.6 + 0.8 * torch.rand(len(source))
            source /= factors[:, None]
            for layer in layers:
                layer.weight.data *= factors
    plain, moved = (
        evaluation.layer_losses(quantize_model(model, activation_bits=16), original, windows)
        for model in (copy.deepcopy(original), folded)
    )
    assert moved == pytest.approx(plain, rel=0.5)


def test_a_layers_transforms_are_absorbed_in_their_order():
    layer, x = torch.nn.Linear(32, 48), torch.randn(5, 32)
    for factor, on_output in ((8, 8), False), ((48,), True), ((32,), False), ((16, 16), True), ((16, 16), False):
        Transform(torch.randn(factor)).attach(layer, on_output)
    with torch.no_grad():
        assert distance(F.linear(x, *absorb_transforms(layer, layer.weight, layer.bias)), layer(x)) < 1e-5


def test_ranking_layers_takes_no_memory_by_the_square_of_their_width():
    original = tiny_model(num_hidden_layers=1, intermediate_size=4096)
    packed = quantize_model(copy.deepcopy(original), activation_bits=16, method="rtn")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        evaluation.layer_losses(packed, original, INPUT_IDS)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 2 * original.model.layers[0].mlp.down_proj.weight.nbytes


def test_the_command_lists_the_layers_that_lose_most(tmp_path, capsys):
    tiny_model(num_hidden_layers=3).save_pretrained(tmp_path / "original")
    tiny_tokenizer().save_pretrained(tmp_path / "original")
    tcgen_ops.quantize_checkpoint(tmp_path / "original", tmp_path / "fp4", ignore=["layers.0", "layers.2"])
    (tmp_path / "text.txt").write_text("Some words to be judged on. " * 10)
    command = ["eval", str(tmp_path / "fp4"), "--text", str(tmp_path / "text.txt"), "--device", "cpu", "--reference"]

    reports = []
    for bits in ("16", "4"):
        assert main([*command, str(tmp_path / "original"), "--activation-bits", bits, "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert [report["simulated"] for report in reports] == [False, True]
    assert reports[0]["predictions"] == 4 * 63 and 0 < reports[0]["kl"] < reports[1]["kl"]
    worst = reports[0]["worst"]
    assert len(worst) == 5 and all(name.startswith("model.layers.1.") and name.endswith("_proj") for name in worst)
    assert list(worst.values()) == sorted(worst.values(), reverse=True)

    assert main([*command, str(tmp_path / "original")]) == 0
    assert "4 bits, simulated" in capsys.readouterr().out
    assert main([*command, str(tmp_path / "fp4")]) == 1
    assert "name the 16-bit original" in capsys.readouterr().err
    for settings, cause in (({"hidden_size": 32}, "not this model's original"), ({"vocab_size": 120}, "101 and 120")):
        tiny_model(num_hidden_layers=3, **settings).save_pretrained(tmp_path / "original")
        assert main([*command, str(tmp_path / "original")]) == 1
        assert cause in capsys.readouterr().err
    tiny_model("bert").save_pretrained(tmp_path / "encoder")
    assert main(["eval", str(tmp_path / "encoder"), *command[2:], str(tmp_path / "original")]) == 1
    assert "does not generate" in capsys.readouterr().err
