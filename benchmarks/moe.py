"""One layer of experts, routing included, beside each of transformers' bf16 implementations and Humming's kernel.

python -m benchmarks.moe [--model qwen3-30b-a3b gpt-oss-20b] [--tokens 1 16 256 4096]
"""

import argparse
import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.kernels import check
from benchmarks.peers import Humming
from benchmarks.timing import Call, Replay, median_seconds, microseconds
from tcgen_ops.formats import FORMATS
from tcgen_ops.hf import shapes

ROUTINGS = 16
# batched_mm gathers a copy of an expert's weights for every row.
GATHERED_BYTES = 8e9


def experts_of(name: str, format: str | None) -> Any:
    config = shapes.config_of(name)
    config.num_hidden_layers, config.vocab_size = 1, 128
    model: Any = shapes.random_model(config, "cuda", torch.bfloat16, format, 16)
    experts = model.model.layers[0].mlp.experts
    for parameter_name, parameter in experts.named_parameters():
        if parameter_name.endswith("bias"):
            parameter.zero_()  # so that the peer's result can be checked
    return experts


def with_floor(packed: Any, activation_bits: int) -> Any:
    twin = copy.deepcopy(packed)
    twin.up.activation_bits = twin.down.activation_bits = activation_bits
    return twin


def on_humming(packed: Any, rows: Sequence[int]) -> Any:
    """The same routing and activation around Humming's grouped kernel, which is spared the biases."""
    twin = copy.deepcopy(packed)
    twin.up, twin.down = (
        Humming(part.quantized_weight(), torch.bfloat16, rows, experts=packed.num_experts)
        for part in (packed.up, packed.down)
    )
    return twin


def routings(config: Any, experts: int, tokens: int) -> list[tuple[torch.Tensor, ...]]:
    """Uniform, and different for each call, so that the experts in use are not those left in L2."""
    inputs: list[tuple[torch.Tensor, ...]] = []
    for _ in range(ROUTINGS):
        weights, index = torch.randn(tokens, experts, device="cuda").topk(config.num_experts_per_tok)
        hidden = torch.randn(tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16)
        inputs.append((hidden, index, weights.softmax(-1).bfloat16()))
    return inputs


def waits_for_the_host(call: Call) -> bool:
    """Such a call cannot be captured, and a failed capture would spoil the later ones."""
    call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def best_microseconds(layer: Any, inputs: Sequence[tuple[torch.Tensor, ...]]) -> tuple[float, float]:
    """Replayed from a graph where that is possible; and eager."""
    calls = [partial(layer, *arguments) for arguments in inputs]
    eager = 1e6 * median_seconds([lambda: [call() for call in calls]], 3)[0] / len(calls)
    return eager if waits_for_the_host(calls[0]) else microseconds([Replay(calls)])[0], eager


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["qwen3-30b-a3b", "gpt-oss-20b"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 256, 4096])
    parser.add_argument("--format", choices=FORMATS, default="nvfp4")
    parser.add_argument("--no-humming", action="store_true")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; us in a graph (us eager)")
    for name in args.model:
        packed, dense = experts_of(name, args.format), experts_of(name, None)
        ours = {"16 bits": packed, "default floor": with_floor(packed, 4)}
        rows = [tokens * dense.config.num_experts_per_tok for tokens in args.tokens]
        peer = None if args.no_humming else on_humming(packed, rows)
        for tokens in args.tokens:
            inputs = routings(dense.config, dense.num_experts, tokens)
            times = {way: best_microseconds(layer, inputs) for way, layer in ours.items()}
            for pdl in (False, True) if peer else ():
                assert peer is not None
                peer.up.pdl = peer.down.pdl = pdl
                check("Humming", partial(peer, *inputs[0]), packed(*inputs[0]).float(), 0.02)
                times["humming" + "+pdl" * pdl] = best_microseconds(peer, inputs)
            gathered = inputs[0][1].numel() * dense.gate_up_proj[0].nbytes
            for implementation in ("eager", "grouped_mm", *(["batched_mm"] if gathered < GATHERED_BYTES else [])):
                dense.config._experts_implementation = implementation
                times[implementation] = best_microseconds(dense, inputs[:2] if implementation == "eager" else inputs)
            cells = ", ".join(f"{way} {best:.1f} ({eager:.0f})" for way, (best, eager) in times.items())
            print(f"{name}, {tokens} tokens: {cells}", flush=True)


if __name__ == "__main__":
    main()
