"""`optimize` against the stock loop. On the CPU, operators are plain PyTorch and graphs are recordings."""

import copy
import gc
import itertools
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import tcgen_ops
from tcgen_ops.nn.transforms import Transform
from tcgen_ops.ops import graphs
from tests.hf.generating import (
    WIDE,
    assert_cache_continues,
    assert_logits_agree,
    packed,
    path,
    prompt,
    real_model,
    rope,
)
from tests.replay import graphs_on_the_cpu
from tests.tiny import all_tensors, assert_same_tensors, distance, stored_bytes, tiny_model, tiny_tokenizer

LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)
SLIDING = dict(use_sliding_window=True, sliding_window=6)
GEMMA = dict(sliding_window=6, query_pre_attn_scalar=40, attn_logit_softcapping=0.8, final_logit_softcapping=1.5)
GEMMA3 = GEMMA | dict(
    head_dim=256,
    layer_types=["sliding_attention", "full_attention"],
    rope_parameters=dict(
        sliding_attention=dict(rope_type="default", rope_theta=30.0),
        full_attention=dict(rope_type="linear", rope_theta=1000.0, factor=8.0),
    ),
)
LONGROPE = dict(
    hidden_size=256,
    **rope("longrope", short_factor=[1.5] * 24, long_factor=[4.0] * 24, partial_rotary_factor=0.75),
)


MODELS = {
    "llama": ("llama", {}),
    "llama with biases and GELU": ("llama", dict(attention_bias=True, mlp_bias=True, hidden_act="gelu")),
    "llama with heads that no kernel takes": ("llama", dict(head_dim=24, hidden_act="relu", intermediate_size=80)),
    "llama3 rotation": ("llama", rope("llama3", **LLAMA3) | dict(hidden_act="gelu_pytorch_tanh")),
    "yarn rotation": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "dynamic rotation": ("llama", rope("dynamic", factor=2.0)),
    "gemma": ("gemma", dict(head_dim=256, num_key_value_heads=1)),
    "gemma2": ("gemma2", GEMMA | dict(head_dim=256, attn_implementation="eager")),
    "gemma2 as transformers sets it up": ("gemma2", GEMMA),
    "gemma2 with a ReLU and no caps": (
        "gemma2",
        dict(hidden_activation="relu", attn_logit_softcapping=None, final_logit_softcapping=None),
    ),
    "gemma3": ("gemma3", GEMMA3),
    "phi3": ("phi3", dict(head_dim=96, sliding_window=6)),
    "phi3 with long and partial rotation": (
        "phi3",
        LONGROPE | dict(original_max_position_embeddings=32, max_position_embeddings=64),
    ),
    "phi3 past its original length": (
        "phi3",
        LONGROPE | dict(original_max_position_embeddings=4, max_position_embeddings=16),
    ),
    "mistral": ("mistral", dict(sliding_window=6)),
    "mixtral": ("mixtral", dict(num_local_experts=2)),
    "gpt_oss": ("gpt_oss", dict(sliding_window=6, swiglu_limit=0.5)),
    "qwen2": ("qwen2", SLIDING | dict(max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=128)),
    "qwen3_moe": ("qwen3_moe", SLIDING | dict(mlp_only_layers=[0], norm_topk_prob=True)),
}
PATHS = {
    "fused": dict(architecture="qwen2", **MODELS["qwen2"][1]),
    "graph": dict(architecture="starcoder2", sliding_window=6),
}


@pytest.fixture(autouse=True, scope="module")
def every_path_on_the_cpu_too():
    with graphs_on_the_cpu():
        yield


@pytest.fixture(scope="module", params=PATHS)
def on(request):
    return request.param


@pytest.fixture(scope="module")
def model(device, on):
    return packed(device, **PATHS[on])


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_at_every_step(device, name):
    architecture, options = MODELS[name]
    model = packed(device, architecture, **options)
    assert_logits_agree(model, prompt(model))
    assert_logits_agree(model, prompt(model, [5]))


def test_a_gemma_that_can_also_see_takes_text_on_fused_blocks(device):
    text = tiny_model("gemma3", **WIDE | GEMMA3).config
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=99
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.to(device, torch.float32 if device == "cpu" else torch.float16).generation_config.eos_token_id = None
    tcgen_ops.optimize(tcgen_ops.quantize_model(model, activation_bits=16))
    assert_logits_agree(model, prompt(model))


def test_changed_settings_reach_fused_blocks(device):
    model = packed(device, "gemma2", **GEMMA, attn_implementation="eager")
    layer = model.model.layers[0]
    for thing, name, value in [
        (model.config, "final_logit_softcapping", 0.5),
        (model.config, "sliding_window", 3),
        (layer.self_attn, "attn_logit_softcapping", 9.0),
        (layer.post_feedforward_layernorm, "eps", 3.0),
    ]:
        before = model.generate(**prompt(model), max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        setattr(thing, name, value)
        assert distance(assert_logits_agree(model, prompt(model), 3)[0].logits[0], before.logits[0]) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes(dtype):
    for model in packed("cuda", "qwen3", dtype), packed("cuda", "gemma3", dtype, **GEMMA3):
        assert_logits_agree(model, prompt(model))


@pytest.mark.parametrize(
    "quantization", [dict(quantize_head=True, format="mxfp4"), dict(ignore=["k_proj", "down_proj"])]
)
def test_layers_of_mixed_kinds(device, quantization):
    model = packed(device, quantization=quantization)
    Transform(torch.rand(128) + 0.5).to(device).attach(model.model.layers[0].mlp.up_proj)
    assert_logits_agree(model, prompt(model))


def test_real_weights(device, smollm):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model, tokenizer, inputs = real_model(smollm, device, dtype)
    output, _ = assert_logits_agree(tcgen_ops.optimize(model), inputs, 6)
    assert "Paris" in tokenizer.decode(output.sequences[0])


def test_the_cache_grows_and_is_used_again(model, on):
    lengths = [3, 2] * 16
    assert_logits_agree(model, prompt(model, lengths), 150, on)
    assert_logits_agree(model, prompt(model, lengths[::-1]), 3, on)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 6))
def test_repeated_calls_of_any_length(model, on, lengths, new_tokens):
    assert_logits_agree(model, prompt(model, lengths), new_tokens, on)


@pytest.mark.parametrize("new_tokens, limit", [(1, 1), (2, 2), (12, 12), (1, 9), (12, 20)])
def test_the_returned_cache_continues_the_text(model, on, new_tokens, limit):
    assert_cache_continues(model, new_tokens, limit, on)


class Recorder(transformers.StoppingCriteria):
    """A streamer, a processor and a criterion. Its scores depend on the tokens alone, so runs are comparable."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.events.append("end")

    def process(self, ids, scores):
        self.events.append(("process", ids.tolist()))
        return (ids.sum(1, keepdim=True) * torch.arange(scores.shape[1], device=ids.device) * 0.37).sin() * 3

    def __call__(self, ids, scores, **kwargs):
        self.events.append(("stop?", ids.tolist(), scores and len(scores)))
        return ids[:, -1] == 7


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(max_new_tokens=1),
        dict(eos_token_id=list(range(10, 40))),
        dict(do_sample=True, temperature=0.7, top_p=0.9, top_k=20, num_return_sequences=2, eos_token_id=[*range(30)]),
        dict(do_sample=True, stop_strings=[*"abcdefghijklmnopqrstuvwxyz"], tokenizer=tiny_tokenizer()),
        dict(return_dict_in_generate=True, output_scores=True, eos_token_id=list(range(10, 40))),
    ],
)
@pytest.mark.parametrize("own_criterion", [False, True])
def test_callers_see_what_they_see_in_the_stock_loop(model, on, options, own_criterion):
    seen = []
    for stock in False, True:
        recorder = Recorder()
        torch.manual_seed(1)
        parts = dict(
            streamer=recorder, logits_processor=[recorder.process], stopping_criteria=[recorder] * own_criterion
        )
        output = model.generate(**prompt(model), **parts, disable_compile=stock, **dict(max_new_tokens=30) | options)
        assert (path(model) == on) != stock
        tensors = [output] if isinstance(output, torch.Tensor) else [output.sequences, *output.scores]
        seen.append((recorder.events, [t.tolist() for t in tensors], float(torch.rand((), device=model.device))))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "options, reason",
    [
        (dict(num_beams=2), "only greedy and sampled"),
        (dict(output_hidden_states=True, return_dict_in_generate=True), "output_hidden_states"),
        (dict(use_cache=False), "kind of cache"),
        (dict(past_key_values=transformers.DynamicCache), "cache is given"),
    ],
)
def test_other_options_run_the_stock_loop(model, on, options, reason):
    def run(generate):
        made = {key: value() if isinstance(value, type) else value for key, value in options.items()}
        output = generate(**prompt(model, [5]) | made, max_new_tokens=4)
        return getattr(output, "sequences", output)

    actual = run(model.generate)
    assert reason in path(model)
    plain = copy.deepcopy(model)
    plain.__class__ = getattr(transformers, type(model).__name__)
    assert actual.equal(run(plain.generate))
    assert_logits_agree(model, prompt(model), 2, on)


def test_only_models_that_generate_are_taken():
    assert tcgen_ops.last_generation(tcgen_ops.optimize(tiny_model("gpt2"))) is None
    with pytest.raises(TypeError, match="transformers model that generates"):
        tcgen_ops.optimize(torch.nn.Linear(2, 2))


def test_hooks_are_honoured(device):
    model, calls = packed(device), []
    assert_logits_agree(model, prompt(model), 3)
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(**prompt(model), max_new_tokens=3)
    assert len(calls) == 3 and "layers.1.mlp.up_proj has a hook" in path(model)
    assert_logits_agree(model, prompt(model), 3)


@pytest.mark.parametrize(
    "architecture, dora, on",
    [("llama", False, "fused"), ("llama", True, "graph"), ("phi3", False, "fused"), ("starcoder2", False, "graph")],
)
def test_adapters_are_honoured_as_they_are_switched(device, architecture, dora, on):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1, use_dora=dora)
    model = peft.get_peft_model(packed(device, architecture), config).train()
    model.generate(**prompt(model), max_new_tokens=3)
    assert "lora_dropout.default is in training mode" in path(model)
    model.add_adapter("other", copy.deepcopy(config))
    model.eval()

    def last_logits():
        return assert_logits_agree(model, prompt(model), 4, on)[0].logits[-1]

    seen = [last_logits()]
    with model.disable_adapter():
        seen.append(last_logits())
    model.set_adapter("other")
    seen.append(last_logits())
    model.get_base_model().model.layers[0].self_attn.o_proj.set_scale("other", 3)
    seen.append(last_logits())
    model.base_model.set_adapter(["default", "other"])
    seen.append(last_logits())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.neg_()
    seen.append(last_logits())
    assert all(distance(first, second) > 0.02 for first, second in itertools.combinations(seen, 2))


@pytest.mark.parametrize(
    "architecture, settings, fp32",
    [
        ("qwen2", dict(target_modules=["q_proj", "v_proj", "up_proj"], rank_pattern={"v_proj": 20}), False),
        ("llama", dict(target_modules=["k_proj", "down_proj", "lm_head"], r=3, use_rslora=True), True),
        ("llama", dict(target_modules=["gate_proj", "o_proj"], lora_bias=True), True),
        ("gemma3", dict(target_modules="all-linear"), True),
        ("qwen3_moe", dict(target_modules=["q_proj", "o_proj"]), True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapters_of_any_kind_leave_the_layers_joined(device, architecture, settings, fp32):
    peft = pytest.importorskip("peft")
    model = tcgen_ops.quantize_model(
        tiny_model(architecture, packed(device).dtype, **WIDE).to(device), activation_bits=16
    )
    model.generation_config.eos_token_id = None
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    model = tcgen_ops.optimize(peft.get_peft_model(model, config, autocast_adapter_dtype=fp32).eval())
    assert_logits_agree(model, prompt(model), 4)
    attention = model.get_base_model().model.layers[0].self_attn
    q, k = (getattr(layer, "base_layer", layer).tiles for layer in (attention.q_proj, attention.k_proj))
    assert k.data_ptr() == q.data_ptr() + q.nbytes


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gemma2", "starcoder2"])
def test_a_step_keeps_its_inputs_at_16_bits_under_any_floor(device, architecture, monkeypatch):
    class Floors(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            floors.add(named.get("activation_bits") if func.namespace == "tcgen_ops" else None)
            return func(*args, **kwargs or {})

    def watched(work):
        with Floors():
            work()

    floors, capture = set(), graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda work, at: capture(lambda: watched(work), at))
    model = packed(device, architecture, quantization=dict(activation_bits=4))
    model.generate(**prompt(model, [2] * 40), max_new_tokens=3)
    assert floors == {None, 16}


def test_changes_to_the_model_reach_the_next_call(device):
    model = packed(device, "qwen2")
    with torch.inference_mode():
        assert_logits_agree(model, prompt(model), 3)
    attention = model.model.layers[0].self_attn
    other = {key: tensor.flip(0) for key, tensor in attention.v_proj.state_dict().items()}
    attention.v_proj.load_state_dict(other)
    assert_logits_agree(model, prompt(model), 3)
    attention.k_proj.load_state_dict(other, assign=True)
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    assert_logits_agree(model, prompt(model), 3)
    for changed in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.bfloat16():
        assert_logits_agree(changed, prompt(model), 3)
    model(**prompt(model)).logits.sum().backward()
    assert attention.k_proj.bias.grad.any()


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model = packed(device, "qwen2")
    assert_logits_agree(model, prompt(model), 3)


def test_a_dense_model_before_and_after_it_is_quantized(device):
    model = tcgen_ops.optimize(tiny_model("llama", torch.float16, **WIDE).to(device))
    model.generation_config.eos_token_id = None
    assert_logits_agree(model, prompt(model), 3)
    assert_logits_agree(tcgen_ops.quantize_model(model, activation_bits=16), prompt(model), 3)


def test_joined_weights_are_held_once_and_saved_under_their_names(device, tmp_path):
    model = tcgen_ops.quantize_model(tiny_model("qwen2", torch.float16, **WIDE).to(device), activation_bits=16)
    state, size = copy.deepcopy(model.state_dict()), stored_bytes(model)
    model.save_pretrained(tmp_path / "before")
    tcgen_ops.optimize(model).save_pretrained(tmp_path / "after")
    assert_same_tensors(model.state_dict(), state)
    assert_same_tensors(all_tensors(tmp_path / "after"), all_tensors(tmp_path / "before"))
    attention = model.model.layers[0].self_attn
    assert attention.k_proj.tiles.data_ptr() == attention.q_proj.tiles.data_ptr() + attention.q_proj.tiles.nbytes
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    assert sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) == size
    loaded = tcgen_ops.from_pretrained(tmp_path / "after", device_map=device)
    loaded.generation_config.eos_token_id = None
    assert_logits_agree(loaded, prompt(loaded), 3)


def test_a_deleted_model_is_freed_at_once(device, on):
    model = packed(device, **PATHS[on])
    model.generate(**prompt(model), max_new_tokens=3)
    gc.collect()
    tiles = weakref.ref(model.model.layers[0].self_attn.k_proj.tiles)
    del model
    assert tiles() is None


def test_threads_do_not_share_a_cache(model):
    def run(length):
        return model.generate(**prompt(model, [length]), max_new_tokens=20).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3, 9))) == list(map(run, range(3, 9)))


@pytest.mark.gpu
def test_the_host_waits_for_the_stream_no_more_often_in_a_longer_text(on, recwarn):
    warnings.simplefilter("always")
    model = packed("cuda", **PATHS[on])
    inputs, counts = prompt(model), []
    for new_tokens in 40, 3, 40:
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model.generate(**inputs, max_new_tokens=new_tokens, do_sample=True, top_p=0.9, eos_token_id=200)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(recwarn))
    assert 0 < counts[1] == counts[2]


@pytest.mark.gpu
def test_memory_stays_flat(on):
    model, used = packed("cuda", **PATHS[on]), []
    for call in range(200):
        model.generate(**prompt(model, [1 + call % 50] * (1 + call // 10 % 2)), max_new_tokens=4)
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert used[-1] == used[99]
