"""Wall-clock time around `model.generate`, beside bf16 and beside Humming under a static cache and torch.compile.

python -m benchmarks.generation [--model llama-3.1-8b] [--batch 1 16] [--no-peer] [--unfused gemma-2-9b]
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn

import tcgen_ops
from benchmarks.peers import Humming
from tcgen_ops.hf import shapes
from tcgen_ops.hf.speed import step_bytes

PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 128, 256, 2048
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


def peer_model(name: str, batch: int) -> Any:
    model = random_model(name)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, tcgen_ops.FP4Linear):
            model.set_submodule(path, PeerLinear(layer, [batch, batch * PROMPT_TOKENS]))
    model.generation_config.cache_implementation = "static"  # transformers then compiles the step into CUDA graphs
    return model


def generate(model: Any, batch: int, prompt_tokens: int, new_tokens: int, **options: Any) -> tuple[Any, float]:
    """The output and the seconds that it took. The end token is watched for, but cannot come."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (batch, prompt_tokens), generator=generator).cuda()
    options |= {"max_new_tokens": new_tokens, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    mask = torch.ones_like(ids)
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model.generate(ids, attention_mask=mask, **options)
    torch.cuda.synchronize()
    return output, time.perf_counter() - start


def seconds(model: Any, *sizes: int, repeats: int = 3, **options: Any) -> float:
    return statistics.median(generate(model, *sizes, **options)[1] for _ in range(repeats))


def report_decoding(name: str, model: Any, batch: int, repeats: int = 3, **options: Any) -> float:
    first, later = (seconds(model, batch, PROMPT_TOKENS, NEW_TOKENS, repeats=n, **options) for n in (1, repeats))
    rate = batch * NEW_TOKENS / later
    print(f"{name}, batch {batch}: {rate:.0f} tokens/s; the first call took {first - later:.2f} s longer", flush=True)
    return rate


def report_prompt(name: str, model: Any) -> float:
    generate(model, 1, LONG_PROMPT_TOKENS, 1)
    taken = seconds(model, 1, LONG_PROMPT_TOKENS, 1, repeats=5)
    print(f"{name}: a {LONG_PROMPT_TOKENS}-token prompt takes {1e3 * taken:.1f} ms", flush=True)
    return taken


def report_new_lengths(model: Any) -> None:
    stalls = []
    for length in 77, 301, 1000:
        first, second = (generate(model, 1, length, 8)[1] for _ in range(2))
        stalls.append(first - second)
    print(f"a new prompt length takes at most {1e3 * max(stalls):.0f} ms longer than its repeat")


def report_memory(model: Any) -> None:
    reserved = []
    for call in range(200):
        generate(model, 1, 100 + call % 20, 2)
        reserved.append(torch.cuda.memory_reserved())
    print(f"from call 20 to call 200, reserved memory grew by {reserved[-1] - reserved[19]} bytes")


def report_agreement(model: Any) -> None:
    """The stock loop is led along the same tokens. fp32 on the same weights tells rounding from error."""
    wanted: dict[str, Any] = {"return_dict_in_generate": True, "output_logits": True}
    ours = generate(model, 1, 24, 8, **wanted)[0]

    def follow(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, ours.sequences[:, ids.shape[1], None], 0.0)

    stock = generate(model, 1, 24, 8, logits_processor=[follow], disable_compile=True, **wanted)[0]
    fast, slow = torch.cat(ours.logits), torch.cat(stock.logits)
    with torch.no_grad():
        exact = model.float()(ours.sequences[:, :-1]).logits[0, -len(fast) :]
    pairs = {"ours to stock": (fast, slow), "ours to fp32": (fast, exact), "stock to fp32": (slow, exact)}
    distances = (f"{name} {((a - b).norm(dim=1) / b.norm(dim=1)).max():.4f}" for name, (a, b) in pairs.items())
    print(
        f"largest relative distance of a step's logits: {', '.join(distances)}; finite: {bool(fast.isfinite().all())}"
    )


def report_unfused(name: str) -> None:
    """A model that gets graph decoding alone, beside the stock loop on the same FP4 layers."""
    model = tcgen_ops.optimize(random_model(name, activation_bits=16))
    report_decoding(name, model, 1, repeats=1)
    print(f"  {tcgen_ops.last_generation(model)}")
    *_, first, whole = (generate(model, 1, PROMPT_TOKENS, count, disable_compile=True)[1] for count in (17, 1, 17))
    print(f"  the stock loop decodes {16 / (whole - first):.0f} tokens/s")
    report_new_lengths(model)
    report_agreement(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-8b", help="one of tcgen bench's shapes, or a config file")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--no-peer", action="store_true", help="leave Humming out, which compiles for a minute")
    parser.add_argument("--unfused", default="gemma-2-9b", help="a shape that has no fused blocks")
    args = parser.parse_args()
    print(f"{args.model} with random weights on {torch.cuda.get_device_name()}, torch {torch.__version__}")

    model = tcgen_ops.optimize(random_model(args.model))
    for batch in args.batch:
        ours = report_decoding("nvfp4", model, batch)
        step = step_bytes(model, batch, PROMPT_TOKENS + NEW_TOKENS // 2)
        print(f"  {tcgen_ops.last_generation(model)}; that is {ours / batch * step / 1e9:.0f} GB/s")
        if not args.no_peer:
            print(f"  we are {ours / report_decoding('Humming', peer_model(args.model, batch), batch):.2f}x as fast")
            _peer_layers.clear()
            torch.compiler.reset()
    report_decoding("nvfp4, sampled", model, 1, do_sample=True, top_p=0.9)
    report_decoding("nvfp4 with its head", tcgen_ops.optimize(random_model(args.model, quantize_head=True)), 1)

    dense = report_prompt("bf16", random_model(args.model, None))
    for bits in 4, 16:
        taken = report_prompt(f"floor {bits}", tcgen_ops.optimize(random_model(args.model, activation_bits=bits)))
        print(f"  {taken / dense:.2f}x the time of bf16")
    report_new_lengths(model)
    report_memory(model)
    report_agreement(tcgen_ops.optimize(random_model(args.model, activation_bits=16)))
    report_unfused(args.unfused)


if __name__ == "__main__":
    main()
