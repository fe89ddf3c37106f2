"""Wall-clock time around `model.generate`, for models with random weights.

python -m benchmarks.generation [PART ...] [--model llama-3.1-8b] [--batch 1 16]

`peer` needs Humming, and compiles for half a minute at each batch size.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import tcgen_ops
from benchmarks.peers import Humming
from benchmarks.timing import Replay, microseconds
from tcgen_ops.hf import shapes
from tcgen_ops.hf.speed import measure, step_bytes
from tcgen_ops.ops import attention
from tcgen_ops.ops.library import native

PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 128, 256, 2048
SAMPLED: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
# The rows of the shapes' table: a shape, its format, and the contexts.
SHAPES = (
    ("llama-3.2-1b", "nvfp4", [128]),
    ("phi-3-mini", "nvfp4", [128]),
    ("llama-3.1-8b", "nvfp4", [128, 8192]),
    ("gemma-2-9b", "nvfp4", [128, 4096]),
    ("gemma-3-12b", "nvfp4", [128]),
    ("qwen3-32b", "nvfp4", [128]),
    ("qwen3-30b-a3b", "nvfp4", [128]),
    ("gpt-oss-20b", "mxfp4", [128]),
)
_peer_layers: list[Humming] = []


# torch.compile cannot trace Humming's own call. One operator for all layers lets it compile each shape once.
@torch.library.custom_op("benchmarks::humming", mutates_args=())
def _humming(x: Tensor, index: int, out_features: int) -> Tensor:
    return _peer_layers[index](x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], out_features)


@_humming.register_fake
def _(x: Tensor, index: int, out_features: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


class PeerLinear(nn.Module):
    def __init__(self, layer: tcgen_ops.FP4Linear, row_counts: list[int]) -> None:
        super().__init__()
        self.index, self.out_features = len(_peer_layers), layer.out_features
        _peer_layers.append(Humming(layer.quantized_weight(), layer.weight_dtype, row_counts))
        _peer_layers[-1].pdl = True

    def forward(self, x: Tensor) -> Tensor:
        return _humming(x, self.index, self.out_features)


def random_model(name: str, format: str | None = "nvfp4", **options: Any) -> Any:
    torch.manual_seed(0)
    return shapes.random_model(shapes.config_of(name), "cuda", torch.bfloat16, format, **options)


@cache
def shared_model(name: str, activation_bits: int) -> Any:
    """For the parts that leave it as it is."""
    return tcgen_ops.optimize(random_model(name, activation_bits=activation_bits))


def peer_model(name: str, batch: int) -> Any:
    model = random_model(name)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, tcgen_ops.FP4Linear):
            model.set_submodule(path, PeerLinear(layer, [batch, batch * PROMPT_TOKENS]))
    model.generation_config.cache_implementation = "static"  # transformers then compiles the step into CUDA graphs
    return model


def generate(
    model: Any, batch: int, prompt_tokens: int, new_tokens: int, *, shifted: bool = False, **options: Any
) -> tuple[Any, float]:
    """The output and the seconds that it took. The end token is watched for, but cannot come.

    Positions that are `shifted` start at 1, which fused blocks leave to the graph path.
    """
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (batch, prompt_tokens), generator=generator).cuda()
    options |= {"max_new_tokens": new_tokens, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    mask = torch.ones_like(ids)
    if shifted:
        options["position_ids"] = mask.cumsum(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model.generate(ids, attention_mask=mask, **options)
    torch.cuda.synchronize()
    return output, time.perf_counter() - start


def seconds(model: Any, *sizes: int, repeats: int, **options: Any) -> float:
    return statistics.median(generate(model, *sizes, **options)[1] for _ in range(repeats))


def path(model: Any) -> str:
    return route.path if (route := tcgen_ops.last_generation(model)) else "stock"


def report_decoding(name: str, model: Any, batch: int, repeats: int = 1, **options: Any) -> float:
    first, later = (seconds(model, batch, PROMPT_TOKENS, NEW_TOKENS, repeats=n, **options) for n in (1, repeats))
    rate = batch * NEW_TOKENS / later
    print(
        f"{name}, batch {batch}, {path(model)}: {rate:.0f} tokens/s; the first call took {first - later:.2f} s longer"
    )
    return rate


def report_prompt(name: str, model: Any, **options: Any) -> float:
    generate(model, 1, LONG_PROMPT_TOKENS, 1, **options)
    taken = seconds(model, 1, LONG_PROMPT_TOKENS, 1, repeats=5, **options)
    print(f"{name}, {path(model)}: a {LONG_PROMPT_TOKENS}-token prompt takes {1e3 * taken:.1f} ms")
    return taken


def report_new_lengths(model: Any, **options: Any) -> None:
    stalls = []
    for length in 77, 301, 1000:
        first, second = (generate(model, 1, length, 8, **options)[1] for _ in range(2))
        stalls.append(first - second)
    print(f"{path(model)}: a new prompt length takes at most {1e3 * max(stalls):.0f} ms longer than its repeat")


def decode(args: argparse.Namespace) -> None:
    model = shared_model(args.model, 4)
    for batch in args.batch:
        rate = report_decoding("nvfp4", model, batch, repeats=3)
        print(f"  that is {rate / batch * step_bytes(model, batch, PROMPT_TOKENS + NEW_TOKENS // 2) / 1e9:.0f} GB/s")
        for top_k in 50, 0:
            report_decoding(f"nvfp4, sampled with top-k {top_k}", model, batch, repeats=3, **SAMPLED, top_k=top_k)
    report_decoding("nvfp4 with its head", tcgen_ops.optimize(random_model(args.model, quantize_head=True)), 1)


def peer(args: argparse.Namespace) -> None:
    for batch in args.batch:
        ours = report_decoding("nvfp4", shared_model(args.model, 4), batch)
        print(f"  {ours / report_decoding('Humming', peer_model(args.model, batch), batch, repeats=2):.2f}x the peer")
        _peer_layers.clear()
        torch.compiler.reset()


def lora(args: argparse.Namespace) -> None:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = random_model(args.model)
    with model.device:
        model = tcgen_ops.optimize(peft.get_peft_model(model, config).eval())
    for batch in args.batch:
        report_decoding("nvfp4 with rank 16 on every projection", model, batch)


def prompt(args: argparse.Namespace) -> None:
    dense = report_prompt("bf16", random_model(args.model, None))
    for bits in 4, 16:
        print(f"  {report_prompt(f'floor {bits}', shared_model(args.model, bits)) / dense:.2f}x the time of bf16")
    report_prompt("floor 4", shared_model(args.model, 4), shifted=True)


def prompt_attention(args: argparse.Namespace) -> None:
    """One block's, with the rotary embedding and the cache write."""
    config, tokens = shapes.config_of(args.model), LONG_PROMPT_TOKENS
    count, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // count
    new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    qkv, angles = new(1, tokens, (count + 2 * kv_heads) * dim), new(tokens, dim // 2).repeat(1, 2)
    heads = attention.Heads(new(1, kv_heads, tokens, dim), new(1, kv_heads, tokens, dim), angles.cos(), angles.sin())
    queries = qkv.view(1, tokens, -1, dim).transpose(1, 2)[:, :count]

    def flash() -> None:
        native.rotate_prompt(qkv, *heads)
        torch.ops.aten._scaled_dot_product_flash_attention(queries, heads.keys, heads.values, is_causal=True)

    ours, torchs = microseconds([Replay([lambda: attention.attend_prompt(qkv, heads, dim**-0.5)]), Replay([flash])])
    print(f"attention over {tokens} tokens takes {ours:.0f} us a block, and {torchs:.0f} with torch's FlashAttention")


def repeats(args: argparse.Namespace) -> None:
    model, reserved = shared_model(args.model, 4), []
    generate(model, 1, PROMPT_TOKENS, 2)
    report_new_lengths(model)
    for call in range(200):
        generate(model, 1, 100 + call % 20, 2)
        reserved.append(torch.cuda.memory_reserved())
    print(f"from call 20 to call 200, reserved memory grew by {reserved[-1] - reserved[19]} bytes")


def graph(args: argparse.Namespace) -> None:
    model = shared_model(args.model, 4)
    report_decoding("nvfp4", model, 1, shifted=True)
    report_new_lengths(model, shifted=True)
    *_, first, whole = (generate(model, 1, PROMPT_TOKENS, count, disable_compile=True)[1] for count in (9, 1, 9))
    print(f"the stock loop decodes {8 / (whole - first):.0f} tokens/s on the same layers")


def table(args: argparse.Namespace) -> None:
    """Decoding alone at batch 1, timed as `tcgen bench` does. The stock loop is slow, and gets fewer tokens."""
    shared_model.cache_clear()
    print("| Shape | Context | Path | FP4 | bf16 | Bound | Of the bound |\n|---|---|---|---|---|---|---|")
    for name, format, contexts in SHAPES:
        speeds = []
        for packed in True, False:
            model = tcgen_ops.optimize(random_model(name, format)) if packed else random_model(name, None)
            speeds.append([measure(model, 1, context, *((64, 3) if packed else (7, 1))) for context in contexts])
            del model
            gc.collect()
        for context, ours, dense in zip(contexts, *speeds, strict=True):
            rates = ours.decode_tokens_per_s, dense.decode_tokens_per_s, ours.bound_tokens_per_s or torch.nan
            cells = f"`{name}`{', MXFP4' * (format == 'mxfp4')}", context, ours.loop, *(f"{rate:.0f}" for rate in rates)
            print(f"| {' | '.join(map(str, cells))} | {rates[0] / rates[2]:.0%} |")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "decode": decode, "lora": lora, "prompt": prompt, "attention": prompt_attention, "repeats": repeats, "graph": graph,
    "peer": peer, "shapes": table,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="llama-3.1-8b", help="one of tcgen bench's shapes, or a config file")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is none of {', '.join(PARTS)}")
    print(f"{args.model} with random weights on {torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in args.parts or PARTS:
        start = time.perf_counter()
        PARTS[part](args)
        print(f"[{part} took {time.perf_counter() - start:.0f} s]", flush=True)


if __name__ == "__main__":
    main()
