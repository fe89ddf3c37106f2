"""Each fused step against the modules that it replaces, on real weights and from the same input.

Thirty blocks amplify one last bit to several eps, so the logits alone cannot tell a small fault from rounding.
"""

from collections import defaultdict
from contextlib import ExitStack

import pytest
import torch

from tcgen_ops.hf.generation.decoder import Decoder
from tcgen_ops.ops import attention
from tests.hf.generating import real_model

NEW_TOKENS = 6


def watch_the_stock_loop(model, inputs):
    """Each module's input and output at each step."""
    seen = defaultdict(list)
    with ExitStack() as hooks:
        for module in model.model.layers.modules():
            hook = module.register_forward_hook(lambda module, args, output: seen[module].append((*args, output)))
            hooks.enter_context(hook)
        model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
    return seen


def fused_steps(decoder, block, layer, seen, row, length):
    """Names, our results and the stock loop's, for one sequence without its padding."""
    places = torch.arange(length + NEW_TOKENS, device=decoder.device)
    cache = torch.empty(
        2, 1, decoder.kv_heads, len(places), decoder.head_dim, dtype=decoder.dtype, device=places.device
    )
    heads = attention.Heads(*cache, *decoder.cos_and_sin(None, places), **block.heads)
    counters, stock = places.new_zeros(1, decoder.heads, dtype=torch.int32), layer.self_attn
    for step in range(NEW_TOKENS):

        def taken(module, end=0, step=step):
            return seen[module][step][end][row : row + 1, -length:].clone()

        qkv = torch.cat([taken(module, -1) for module in (stock.q_proj, stock.k_proj, stock.v_proj)], dim=-1)
        yield "norm and q/k/v", block.qkv.after_norm(taken(layer), None, block.norm), qkv
        if step:
            attended = attention.attend_step(qkv, heads, places[[length + step - 1]], counters, block.scale)
        else:
            attended = attention.attend_prompt(qkv, heads, block.scale)
        yield "attention of a step" if step else "attention of the prompt", attended, taken(stock.o_proj)
        middle = layer.post_attention_layernorm
        yield "o and residual", block.output(taken(layer), taken(stock.o_proj))[0], taken(middle)
        yield "norm, MLP and residual", block.feed_forward(taken(middle), None)[0], taken(layer, -1)


@torch.no_grad()
def distances(folder, device, dtype):
    """For each kind of step, that of every token in every block, in eps."""
    model, _, inputs = real_model(folder, device, dtype)
    seen, decoder, found = watch_the_stock_loop(model, inputs), Decoder(model), defaultdict(list)
    for block, layer in zip(decoder.blocks, model.model.layers, strict=True):
        for row, length in enumerate(inputs.attention_mask.sum(1).tolist()):
            for name, ours, stock in fused_steps(decoder, block, layer, seen, row, length):
                found[name].append(((ours.float() - stock).norm(dim=-1) / stock.float().norm(dim=-1))[0])
    return {name: torch.cat(each) / torch.finfo(dtype).eps for name, each in found.items()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_step_of_every_block_is_within_one_eps(device, smollm, dtype):
    worst = {name: float(each.max()) for name, each in distances(smollm, device, dtype).items()}
    assert len(worst) == 5 and all(each < 1 for each in worst.values()), worst
