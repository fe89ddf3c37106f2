import copy

import pytest
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

import tcgen_ops
from tests.tiny import INPUT_IDS, dequantized, distance, logits, tiny_model

peft = pytest.importorskip("peft")


def with_lora(model, targets="all-linear", **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings))


def gradients(model, ids):
    model(ids.to(model.device), labels=ids.to(model.device)).loss.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("architecture", "targets", "settings"),
    [
        ("llama", "all-linear", {}),
        ("llama", ["q_proj", "down_proj"], {"use_dora": True}),
        ("gpt2", ["c_attn"], {}),
        ("qwen3_moe", ["q_proj", "v_proj"], {}),
    ],
)
def test_gradients_match_the_dequantized_models(architecture, targets, settings, device):
    original = tiny_model(architecture)
    packed = tcgen_ops.quantize_model(copy.deepcopy(original), activation_bits=16)
    reference = with_lora(dequantized(original, packed), targets, init_lora_weights=False, **settings).eval()
    packed = with_lora(packed, targets, init_lora_weights=False, **settings).eval().to(device)
    assert distance(gradients(packed, INPUT_IDS), gradients(reference, INPUT_IDS)) < (1e-4 if device == "cpu" else 2e-2)


def test_an_adapter_of_one_percent_moves_the_output_as_on_dense_weights(device):
    original = tiny_model()
    packed = tcgen_ops.quantize_model(copy.deepcopy(original), activation_bits=16)
    moves = []
    for model in (dequantized(original, packed), packed):
        before = logits(model.to(device))
        adapted = with_lora(model.cpu(), init_lora_weights=False).eval().to(device)
        for layer in (module for module in adapted.modules() if hasattr(module, "base_layer")):
            layer.scaling["default"] *= (
                0.01 * layer.weight.norm().item() / layer.get_delta_weight("default").norm().item()
            )
        moves.append(logits(adapted) - before)
    assert moves[0].norm() > 1e-3 * before.norm() and distance(moves[1], moves[0]) < 1e-2


def test_trainer_lowers_the_loss_and_the_adapter_saves_and_loads(device, tmp_path):
    tcgen_ops.quantize_model(tiny_model(), activation_bits=16).save_pretrained(tmp_path / "base")
    model = with_lora(peft.prepare_model_for_kbit_training(tcgen_ops.from_pretrained(tmp_path / "base")))
    arguments = TrainingArguments(
        tmp_path / "run",
        max_steps=8,
        learning_rate=2e-2,
        logging_steps=1,
        save_steps=8,
        report_to=[],
        use_cpu=device == "cpu",
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in INPUT_IDS])
    trainer.train()
    assert trainer.state.log_history[-2]["loss"] < 0.9 * trainer.state.log_history[0]["loss"]

    adapter, expected = tmp_path / "run/checkpoint-8", logits(model.eval())
    base = tcgen_ops.from_pretrained(tmp_path / "base", device_map=device)
    assert distance(logits(base), expected) > 0.1
    assert distance(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), adapter)), expected) < 1e-5
    base.load_adapter(str(adapter))
    assert distance(logits(base), expected) < 1e-5
    base.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_merging_raises_and_keeps_the_adapter(safe_merge, settings, tmp_path):
    model = with_lora(tcgen_ops.quantize_model(tiny_model()), init_lora_weights=False, **settings)
    before = logits(model)
    with pytest.raises(RuntimeError, match="read-only"):
        model.merge_and_unload(safe_merge=safe_merge)
    with pytest.raises(ValueError, match="adapter"):
        model.get_base_model().save_pretrained(tmp_path)
    assert logits(model).equal(before) and not list(tmp_path.iterdir())


def test_lora_lowers_a_real_models_loss(smollm):
    from transformers import AutoModelForCausalLM

    config = tcgen_ops.FP4Config(method="rtn")
    model = AutoModelForCausalLM.from_pretrained(smollm, quantization_config=config, dtype=torch.float32)
    model = with_lora(model, ["q_proj", "v_proj"])
    ids = AutoTokenizer.from_pretrained(smollm)("The capital of Zembla is Onhava.", return_tensors="pt").input_ids
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3), []
    for _ in range(4):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
