"""The forward pass of the Llama family on fused operators, reading the weights of a transformers model in place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tcgen_ops.nn.fused import Projection
from tcgen_ops.ops import fused, mixture

# The sliding window of one attention module, for each class of model whose forward pass this is.
FAMILIES: dict[str, Callable[[Any], int | None]] = {
    "GptOssForCausalLM": lambda attention: attention.sliding_window,
    "LlamaForCausalLM": lambda attention: None,
    "MistralForCausalLM": lambda attention: attention.config.sliding_window,
    "MixtralForCausalLM": lambda attention: attention.config.sliding_window,
    "Qwen2ForCausalLM": lambda attention: attention.sliding_window,
    "Qwen3ForCausalLM": lambda attention: attention.sliding_window,
    "Qwen3MoeForCausalLM": lambda attention: attention.config.sliding_window,
}
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}

FeedForward = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""From the residual to the operands of the next `add_rms_norm`, which adds what no GEMM's epilogue could."""


def _norm(module: Any) -> fused.Norm:
    return fused.Norm(module.weight, module.variance_epsilon)


def _gated(mlp: Any, norm: fused.Norm, activation: str) -> FeedForward:
    up, down = Projection(mlp.gate_proj, mlp.up_proj, activation=activation), Projection(mlp.down_proj)

    def run(residual: Tensor) -> tuple[Tensor, None]:
        down.add_to(residual, up.after_norm(residual, None, norm))
        return residual, None

    return run


def _stacked(layer: Any) -> fused.Packed:
    sizes = layer.out_features, layer.in_features, layer.activation_bits
    return fused.Packed(layer.tiles, layer.row_table, layer.bias, *sizes)


def _routed(mlp: Any, norm: fused.Norm, gate: mixture.Gate) -> FeedForward:
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    layers = _stacked(mlp.experts.up), _stacked(mlp.experts.down)
    experts = mixture.Experts(*layers, gate, router.top_k, getattr(router, "norm_topk_prob", True))

    def run(residual: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, logits = mixture.score_experts(residual.flatten(0, 1), norm, router.weight, getattr(router, "bias", None))
        if mixture.needs_no_sorting(rows, logits, experts):
            mixture.add_unsorted(residual, rows, logits, experts)
            return residual, None
        return mixture.run_sorted(rows, logits, experts).view_as(residual), residual

    return run


def _feed_forward(mlp: Any, norm: fused.Norm) -> FeedForward:
    original = mlp.experts.activation.original if hasattr(mlp, "experts") else mlp
    if type(original).__name__ == "GptOssExperts":
        return _routed(mlp, norm, mixture.Gate("clamped", original.alpha, original.limit))
    if activation := _ACTIVATIONS.get(type(original.act_fn).__name__):
        return _gated(mlp, norm, activation) if original is mlp else _routed(mlp, norm, mixture.Gate(activation))
    return lambda residual: (mlp(fused.add_rms_norm(residual, None, norm)), residual)


class Block:
    def __init__(self, layer: Any, window: int | None) -> None:
        attention = layer.self_attn
        self.norm = _norm(layer.input_layernorm)
        self.qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.head_norms: tuple[Any, ...] = ()
        if hasattr(attention, "q_norm"):
            self.head_norms = attention.q_norm.weight, *_norm(attention.k_norm)
        self.sinks: Tensor | None = getattr(attention, "sinks", None)
        self.scale: float = attention.scaling
        self.window = window or 0
        self.output = Projection(attention.o_proj)
        self.feed_forward = _feed_forward(layer.mlp, _norm(layer.post_attention_layernorm))


class Decoder:
    """It refers to the model's parts but not to the model, so it keeps none from being freed."""

    def __init__(self, model: Any) -> None:
        body, config, window_of = model.model, model.config, FAMILIES[type(model).__name__]
        self.embedding, self.rotary = body.embed_tokens, body.rotary_emb
        self.blocks = [Block(layer, window_of(layer.self_attn)) for layer in body.layers[: config.num_hidden_layers]]
        self.norm, self.head = _norm(body.norm), Projection(model.lm_head)
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim: int = body.layers[0].self_attn.head_dim
        self.dtype, self.device = self.norm.weight.dtype, self.norm.weight.device

    def __call__(self, tokens: Tensor, attend: Callable[[int, Tensor], Tensor], last: Tensor | None = None) -> Tensor:
        """The logits after `[batch, tokens]`. If there are several, `last` says which of each row counts.

        `attend` takes a block's number and its projected queries, keys and values.
        """
        residual = self.embedding(tokens)
        hidden: tuple[Tensor, Tensor | None] = residual, None
        for index, block in enumerate(self.blocks):
            attended = attend(index, block.qkv.after_norm(*hidden, block.norm))
            if last is not None and block is self.blocks[-1]:
                attended, residual = (x.take_along_dim(last.view(-1, 1, 1), dim=1) for x in (attended, residual))
            block.output.add_to(residual, attended)
            hidden = block.feed_forward(residual)
        return self.head.after_norm(*hidden, self.norm)[:, 0]
