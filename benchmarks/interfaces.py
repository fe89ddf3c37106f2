"""Layers and whole models through each interface, beside their dense forms, at sizes that nothing was tuned to.

python -m benchmarks.interfaces layers|models [--kinds nvfp4-bfloat16 ...]

Each cell is our time and, in brackets, how many times faster that is than the dense form.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tcgen_ops
from benchmarks import timing
from tcgen_ops.nn.fp8 import FP8Linear, FP8Weight

KINDS = [f"{format}-{dtype}" for format in ("nvfp4", "mxfp4") for dtype in ("bfloat16", "float16")]
LAYERS = ((1000, 1216), (13824, 5120))
MAX_COPIES = 40
WIDE = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 8}
WHISPER = {"d_model": 1280} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 4, "attention_heads": 20, "ffn_dim": 5120}.items()
}
# The class, its settings, the shape of one input, and a large batch.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, ...], int]] = {
    "BERT": ("BertModel", WIDE, (100,), 90),
    "ViT": ("ViTModel", WIDE, (3, 224, 224), 50),
    "Whisper": ("WhisperForConditionalGeneration", WHISPER, (80, 3000), 6),
    "Gemma 2": ("Gemma2ForCausalLM", WIDE | {"head_dim": 64, "vocab_size": 32000}, (100,), 90),
}


def cell(ours: float, dense: float) -> str:
    return f"{ours:.{max(0, 3 - len(str(int(ours))))}f} ({dense / ours:.2f}x)"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def packed_layer(dense: nn.Linear, format: str) -> nn.Module:
    if format != "fp8":
        return tcgen_ops.FP4Linear.from_linear(dense, format)
    scales = dense.weight.float().abs().amax(1, keepdim=True) / 448
    codes = (dense.weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return FP8Linear(FP8Weight(codes, scales, dense.in_features), dense.bias, dense.weight.dtype)


def both_passes(layer: nn.Module, x: Tensor, upstream: Tensor) -> None:
    with torch.enable_grad():
        torch.autograd.grad(layer(x), x, upstream)


def per_call(contenders: Sequence[Sequence[timing.Call]]) -> str:
    def run(calls: Sequence[timing.Call]) -> None:
        for call in calls:
            call()

    times = timing.median_seconds([partial(run, calls) for calls in contenders])
    return cell(*(1e6 * time / len(calls) for time, calls in zip(times, contenders, strict=True)))


def in_graph(contenders: Sequence[Sequence[timing.Call]]) -> str:
    return cell(*timing.microseconds([timing.Replay(calls, at_least=4) for calls in contenders], rounds=3))


def layers(format: str, dtype: torch.dtype, args: argparse.Namespace) -> Iterator[list[object]]:
    """Microseconds. Calls cycle through copies of the layer, whose weights are frozen."""
    for n, k in LAYERS:
        dense = nn.Linear(k, n, device=args.device, dtype=dtype).requires_grad_(False)
        count = min(MAX_COPIES, timing.copies_for(n * k / 2))
        copies = [[copy.deepcopy(layer) for _ in range(count)] for layer in (packed_layer(dense, format), dense)]
        for m in args.rows:
            x, upstream = (torch.randn(m, width, device=args.device, dtype=dtype) for width in (k, n))
            torch.compiler.reset()
            compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, dynamic=False)
            eager, traced, training = (
                [[partial(way, layer, *inputs) for layer in own] for own in copies]
                for way, *inputs in (
                    (nn.Module.__call__, x),
                    (compiled, x),
                    (both_passes, x.detach().requires_grad_(), upstream),
                )
            )
            graph = in_graph(eager) if x.is_cuda else ""
            yield [f"{m} x {n} x {k}", per_call(eager), per_call(traced), graph, per_call(training)]


def forward_pass(model: Any, x: Tensor) -> Callable[[], object]:
    if model.config.is_encoder_decoder:
        return partial(model, x, decoder_input_ids=torch.ones(len(x), 20, dtype=torch.long, device=x.device))
    return partial(model, x, use_cache=False) if model.can_generate() else partial(model, x)


def models(format: str, dtype: torch.dtype, args: argparse.Namespace) -> Iterator[list[object]]:
    """Milliseconds, with random weights."""

    def compare(calls: Sequence[timing.Call], rounds: int = 5) -> str:
        return cell(*(1e3 * time for time in timing.median_seconds(calls, rounds)))

    for name in args.models:
        class_name, settings, shape, batch = MODELS[name]
        cls = getattr(transformers, class_name)
        with torch.device(args.device):
            dense = cls._from_config(cls.config_class(**settings), dtype=dtype).eval()
            inputs = torch.randn(batch, *shape, dtype=dtype) if shape[1:] else torch.randint(1000, (batch, *shape))
        packed = copy.deepcopy(dense)
        quantizing = timing.seconds(partial(tcgen_ops.quantize_model, packed, format))
        pair, one = (packed, dense), inputs[:1]
        row: list[object] = [name, compare([forward_pass(model, one) for model in pair])]
        row.append(compare([forward_pass(model, inputs) for model in pair], 3) if one.is_cuda else "")
        length = {"min_new_tokens": 8, "max_new_tokens": 8}
        row.append(compare([partial(m.generate, one, **length) for m in pair], 3) if dense.can_generate() else "")
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            saves = [partial(packed.save_pretrained, ours), partial(dense.save_pretrained, theirs)]
            loads = [partial(tcgen_ops.from_pretrained, ours), partial(cls.from_pretrained, theirs)]
            row += [compare(saves, 1), compare([partial(load, device_map=args.device) for load in loads], 2)]
        yield [*row, f"{1e3 * quantizing:.0f}"]


TABLES = {
    "layers": (layers, ["M x N x K, us", "Eager", "Compiled", "In a graph", "With backward"]),
    "models": (models, ["ms", "One input", "Batch", "8 tokens", "Save", "Load", "`quantize_model`"]),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="format-dtype; for layers the format may be fp8")
    parser.add_argument("--rows", type=int, nargs="+", default=[5, 2500])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    rows_of, header = TABLES[args.table]
    print_row("", *header)
    print_row(*["---"] * (1 + len(header)))
    for format, dtype in (kind.split("-") for kind in args.kinds):
        for row in rows_of(format, getattr(torch, dtype), args):
            print_row(f"{format}, {dtype}", *row)


if __name__ == "__main__":
    main()
