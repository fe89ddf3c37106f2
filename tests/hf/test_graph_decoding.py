"""What is particular to graph decoding alone. test_generation.py holds what it shares with the fused path."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tcgen_ops
from tcgen_ops.hf.generation import graph_session
from tcgen_ops.hf.generation.capturable import ConstantsOnDevice, HostWatch, NotCapturable
from tcgen_ops.nn.experts import LoopedLinear
from tests.hf.generating import assert_cache_continues, assert_logits_agree, packed, path, prompt, rope
from tests.replay import graphs_on_the_cpu

MODELS = {
    "gpt2": ("gpt2", dict(max_position_embeddings=64)),
    "starcoder2": ("starcoder2", dict(sliding_window=6)),
    "vaultgemma with eager attention": ("vaultgemma", dict(sliding_window=6, attn_implementation="eager")),
    "exaone4": ("exaone4", dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])),
    "lfm2": ("lfm2", dict(layer_types=["conv", "full_attention"])),
    "olmoe": ("olmoe", dict(head_dim=32)),
}


@pytest.fixture(autouse=True, scope="module")
def every_path_on_the_cpu_too():
    with graphs_on_the_cpu():
        yield


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_at_every_step_while_the_cache_grows(device, name, monkeypatch):
    monkeypatch.setattr(graph_session, "room_for", lambda length, *_: length + 4)
    model = packed(device, MODELS[name][0], **MODELS[name][1])
    for lengths in [9, 4, 1], [2, 1, 2], [1]:
        assert_logits_agree(model, prompt(model, lengths), on="graph")
    model.generate(**prompt(model), max_new_tokens=3)
    assert tcgen_ops.last_generation(model).reason == f"there are no fused blocks for {type(model).__name__}"


@pytest.mark.parametrize(
    "given",
    [dict(attention_mask=[1, 0, 1, 1, 1]), dict(attention_mask=[1, 1, 1, 0, 0]), dict(position_ids=[3, 4, 5, 7, 9])],
)
def test_any_mask_and_positions(device, given):
    model = packed(device, "mistral", sliding_window=7)
    inputs = prompt(model, [5]) | {name: torch.tensor([row], device=device) for name, row in given.items()}
    assert_logits_agree(model, inputs, on="graph")
    assert_logits_agree(model, prompt(model, [5]), on="fused")


def test_a_changed_setting_reaches_the_next_call(device):
    model = packed(device, "vaultgemma")
    with torch.inference_mode():
        assert_logits_agree(model, prompt(model), 4, "graph")
    model.config.final_logit_softcapping = 0.5
    assert_logits_agree(model, prompt(model), 4, "graph")
    model.model.norm.eps = 3.0
    assert_logits_agree(model, prompt(model), 4, "graph")


def test_a_call_leaves_nothing_to_the_next(device):
    model = packed(device, "starcoder2", sliding_window=6, tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[99] = torch.nan
    model.generate(torch.full((1, 20), 99, device=device), max_new_tokens=4)
    assert_logits_agree(model, prompt(model, [2]), 3, "graph")


@pytest.mark.parametrize("architecture", ["starcoder2", "exaone4"])
def test_a_step_neither_copies_shared_heads_nor_calls_torchs_attention(device, architecture, monkeypatch):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "scaled_dot_product" not in str(func)
            assert func.is_view or "empty" in str(func) or not any(x.dim() == 5 for x in args if torch.is_tensor(x)), (
                func
            )
            seen.add(func)
            return func(*args, **kwargs or {})

    seen = set()
    monkeypatch.setattr(graph_session, "HostWatch", Seen)
    model = packed(device, architecture, attn_implementation="sdpa")
    assert_logits_agree(model, prompt(model), 3, "graph")
    assert torch.ops.aten.index_copy_.default in seen


def with_looped_experts(device):
    model = packed(device, "qwen3_moe")
    layers = (torch.nn.Linear(64, 128, device=device, dtype=model.dtype) for _ in range(4))
    model.model.layers[1].mlp.experts.down = LoopedLinear(layers)
    return model


def with_a_module_of_our_own(device):
    model = packed(device, "phi3")
    model.model.norm = type("Mine", (torch.nn.Identity,), {"__module__": "mine"})()
    return model


@pytest.mark.parametrize(
    "make, reason",
    [
        (
            lambda at: packed(at, max_position_embeddings=12, **rope("dynamic", factor=2.0)),
            "reads a tensor on the host",
        ),
        (with_looped_experts, "reads a tensor on the host"),
        (with_a_module_of_our_own, "model.norm is a mine.Mine"),
        (lambda at: packed(at, "gpt2").train(), "adds noise"),
        (lambda at: packed(at, "phi3", original_max_position_embeddings=12), "starts its cache again"),
    ],
)
def test_what_a_graph_cannot_hold_runs_the_stock_loop(device, make, reason):
    model, outputs = make(device), []
    for stock in False, False, True:
        torch.manual_seed(0)
        outputs.append(model.generate(**prompt(model), max_new_tokens=6, do_sample=True, disable_compile=stock))
        assert stock or reason in path(model)
    assert outputs[0].equal(outputs[2]) and outputs[1].equal(outputs[2])


def test_no_step_runs_past_a_table_of_positions(device):
    model = packed(device, "gpt2", max_position_embeddings=12)
    assert_logits_agree(model, prompt(model), 4, "graph")
    ends = transformers.StoppingCriteriaList([lambda ids, _: ids.new_full([3], ids.shape[1] > 12, dtype=torch.bool)])
    assert model.generate(**prompt(model), max_new_tokens=50, stopping_criteria=ends).shape[1] == 13
    assert "last position" in path(model)


@pytest.mark.parametrize("limit", [5, 9])
def test_a_returned_recurrent_state_is_not_a_token_ahead(device, limit):
    model = packed(device, MODELS["lfm2"][0], **MODELS["lfm2"][1])
    assert_cache_continues(model, 5, limit, "graph")


@pytest.mark.parametrize("work", [bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x.to("meta")])
def test_waiting_for_the_device_is_noticed(device, work):
    x = torch.ones(1, device=device)
    with pytest.raises(NotCapturable), HostWatch(), ConstantsOnDevice():
        work(x)


@pytest.mark.gpu
@pytest.mark.parametrize("work", [torch.Tensor.cpu, lambda x: x[[0]], lambda x: torch.tensor([1, 2], device="cuda")])
def test_copies_to_and_from_the_host_are_noticed(work):
    x = torch.ones(1, device="cuda")
    with pytest.raises(NotCapturable), HostWatch(), ConstantsOnDevice():
        work(x)
