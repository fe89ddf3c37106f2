"""How far optimized logits are from the stock loop's, beside how far the stock loop's are from themselves.

python -m benchmarks.agreement [MODEL] [--dtype float16] [--batches 40]

MODEL has real weights, or is one of `tcgen bench`'s shapes. A batch is two prompts that the model wrote, of 5 tokens
and of 1 with left padding. Every loop is led along the same 6 tokens. A batch's figure is the largest relative distance
of a step's logits, in units of the dtype's epsilon.
"""

import argparse
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import tcgen_ops
from benchmarks.interfaces import print_row
from tcgen_ops.hf import running, shapes

WIDTH, NEW_TOKENS = 5, 6


def load(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    if shapes.is_shape(name):
        model = shapes.random_model(shapes.config_of(name), device, dtype, "nvfp4", activation_bits=16)
    else:
        model = running.load_original(name, device, dtype)
        tcgen_ops.quantize_model(model, activation_bits=16, method="rtn")
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return tcgen_ops.optimize(model)


def texts(model: Any, batches: int) -> Tensor:
    """`[batches, 2, tokens]`. The second of each pair starts with padding."""
    first = torch.randint(model.config.vocab_size, (2 * batches, 1), device=model.device)
    options = {"attention_mask": torch.ones_like(first), "max_new_tokens": WIDTH + NEW_TOKENS - 1, "do_sample": True}
    pairs = model.generate(first, **options).unflatten(0, (batches, 2))
    pairs[:, 1] = pairs[:, 1].roll(WIDTH - 1, dims=1)
    return pairs


def follow(text: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor that allows only the next token of `text`."""
    return lambda ids, scores: torch.full_like(scores, -torch.inf).scatter(1, text[:, ids.shape[1], None], 0.0)


def logits_along(model: Any, text: Tensor, **options: Any) -> Tensor:
    mask = torch.ones_like(text[:, :WIDTH])
    mask[1, :-1] = 0
    options |= {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(
        model.generate(text[:, :WIDTH], attention_mask=mask, logits_processor=[follow(text)], **options).logits
    )


def flip_one_bit(module: Any, inputs: Any, output: Tensor) -> None:
    output.view(torch.int16)[:, -1, 0] ^= 1


def comparisons(model: Any, exact: Any, text: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    stock, fp32 = (logits_along(each, text, disable_compile=True) for each in (model, exact))
    ours, route = logits_along(model, text), tcgen_ops.last_generation(model)
    assert route is not None and ours.isfinite().all()
    yield f"The {route.path} path, from the stock loop", ours, stock
    with model.model.layers[0].input_layernorm.register_forward_hook(flip_one_bit):
        yield "The stock loop with a last bit flipped a step", logits_along(model, text, disable_compile=True), stock
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    yield "The stock loop with eager attention", logits_along(model, text, disable_compile=True), stock
    model.set_attn_implementation(usual)
    yield f"The {route.path} path, from fp32", ours, fp32
    yield "The stock loop, from fp32", stock, fp32


def worst_step(actual: Tensor, expected: Tensor) -> Tensor:
    return ((actual - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = load(args.model, getattr(torch, args.dtype), args.device)
    exact, found = copy.deepcopy(model).float(), defaultdict(list)
    for text in texts(model, args.batches):
        for name, actual, expected in comparisons(model, exact, text):
            found[name].append(worst_step(actual, expected) / torch.finfo(model.dtype).eps)
    print_row("Logits, in eps", "Median", "Worst", "Batches past 4")
    print_row(*["---"] * 4)
    for name, each in found.items():
        distances = torch.stack(each)
        print_row(name, f"{distances.median():.1f}", f"{distances.max():.1f}", f"{(distances >= 4).sum()}")


if __name__ == "__main__":
    main()
