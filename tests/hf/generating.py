"""Optimized models, and holding their generation against the stock loop's."""

import torch
import transformers

import tcgen_ops
from tcgen_ops.hf.generation import coverage
from tests.tiny import distance, tiny_model

WIDE = dict(hidden_size=128, head_dim=64, max_position_embeddings=2048)


def rope(kind, **more):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=100.0, **more))


def packed(device, architecture="llama", dtype=None, quantization=None, **options):
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    model = tiny_model(architecture, dtype, **WIDE | options).to(device)
    model.generation_config.eos_token_id = None
    return tcgen_ops.optimize(tcgen_ops.quantize_model(model, **dict(activation_bits=16) | (quantization or {})))


def prompt(model, lengths=(9, 4, 1)):
    width, generator = max(lengths), torch.Generator().manual_seed(sum(lengths))
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 98, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def real_model(folder, device, dtype):
    """Packed, with its tokenizer and two prompts, of which one is padded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
    tcgen_ops.quantize_model(model, activation_bits=16, method="rtn")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer(["The capital of France is", "Once"], padding=True, return_tensors="pt").to(device)
    return model, tokenizer, inputs


def path(model):
    route = tcgen_ops.last_generation(model)
    return route.reason if route.path == "stock" else route.path


def replay(model, inputs, output, **options):
    """The stock loop, led along the tokens of `output` so that a near tie cannot part the two."""

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, output.sequences[:, ids.shape[1], None], 0.0)

    options |= dict(max_new_tokens=len(output.logits), return_dict_in_generate=True, output_logits=True)
    result = model.generate(**inputs, logits_processor=[follow], disable_compile=True, **options)
    assert path(model) == "disable_compile is set"
    return result


def assert_logits_agree(model, inputs, new_tokens=12, on="fused"):
    output = model.generate(**inputs, max_new_tokens=new_tokens, return_dict_in_generate=True, output_logits=True)
    assert path(model) == on and len(output.logits) == new_tokens
    expected = replay(model, inputs, output)
    worst = max(map(distance, output.logits, expected.logits))
    assert worst < max(4 * torch.finfo(model.dtype).eps, 1e-5)
    assert output.sequences[:, -new_tokens:].equal(torch.stack(output.logits, 1).argmax(-1))
    return output, expected


def assert_cache_continues(model, new_tokens, limit, on):
    """After a text that ends `new_tokens` past its prompt, when up to `limit` were allowed."""
    inputs, wanted = prompt(model), dict(return_dict_in_generate=True, output_logits=True)

    def ends(ids, scores):
        return ids.new_full(ids.shape[:1], ids.shape[1] == 9 + new_tokens, dtype=torch.bool)

    ours = model.generate(**inputs, max_new_tokens=limit, stopping_criteria=[ends], **wanted)
    assert path(model) == on and len(ours.logits) == new_tokens
    mask, continued = torch.nn.functional.pad(inputs["attention_mask"], (0, new_tokens), value=1), []
    for output in ours, replay(model, inputs, ours):
        (cache,) = (value for name, value in output.items() if name in coverage.CACHE_NAMES)
        options = dict(past_key_values=cache, attention_mask=mask, max_new_tokens=1)
        continued += model.generate(output.sequences, **options, **wanted).logits
    assert distance(*continued) < 4e-3
