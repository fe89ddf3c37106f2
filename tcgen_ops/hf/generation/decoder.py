"""The forward pass of Llama and its kin on fused operators, reading the weights of a transformers model in place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tcgen_ops.hf.generation.lora import projection
from tcgen_ops.nn.fused import Hidden, Projection
from tcgen_ops.ops import fused, mixture
from tcgen_ops.ops.attention import soft_cap


def _by_layer(attention: Any) -> int | None:
    return attention.sliding_window and attention.config.sliding_window  # Masks and caches follow the config.


# The sliding window of one attention module, for each class of model whose forward pass this is.
FAMILIES: dict[str, Callable[[Any], int | None]] = {
    "GemmaForCausalLM": lambda attention: None,
    "Gemma2ForCausalLM": _by_layer,
    "Gemma3ForCausalLM": _by_layer,
    "Gemma3ForConditionalGeneration": _by_layer,
    "GptOssForCausalLM": _by_layer,
    "LlamaForCausalLM": lambda attention: None,
    "MistralForCausalLM": lambda attention: attention.config.sliding_window,
    "MixtralForCausalLM": lambda attention: attention.config.sliding_window,
    "Phi3ForCausalLM": lambda attention: attention.config.sliding_window,
    "Qwen2ForCausalLM": _by_layer,
    "Qwen3ForCausalLM": _by_layer,
    "Qwen3MoeForCausalLM": lambda attention: attention.config.sliding_window,
}
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}

Step = Callable[[Tensor, Tensor], Hidden]
"""Adds a function of its second argument to the residual, or leaves that to the next norm."""
FeedForward = Callable[[Tensor, Tensor | None], Hidden]


def body_of(model: Any) -> Any:
    """The embedding, the blocks and the last norm. A model that can also see has them one level down."""
    return getattr(model.model, "language_model", model.model)


def _norm(module: Any, inner: Any = None) -> fused.Norm:
    if not type(module).__name__.startswith("Gemma"):
        return fused.Norm(module.weight, module.variance_epsilon)
    return fused.Norm(module.weight, module.eps, True, *(() if inner is None else (inner.weight, inner.eps)))


def _linear(module: Any, *names: str, activation: str = "") -> Projection:
    """Of those that it has: Phi-3 stores as one layer what the others store apart."""
    return projection(*(getattr(module, name) for name in names if hasattr(module, name)), activation=activation)


def _last_linear(module: Any, name: str, normalized: bool) -> Step:
    """If its result is `normalized` before it is added, the next norm's kernel does both."""
    linear = _linear(module, name)
    return (lambda residual, x: (linear(x), residual)) if normalized else linear.add_to


def _gated(mlp: Any, norm: fused.Norm, activation: str) -> FeedForward:
    up = _linear(mlp, "gate_proj", "up_proj", "gate_up_proj", activation=activation)
    down = _last_linear(mlp, "down_proj", normalized=norm.inner_weight is not None)
    return lambda x, residual: down(x if residual is None else residual, up.after_norm(x, residual, norm))


def _stacked(layer: Any) -> fused.Packed:
    sizes = layer.out_features, layer.in_features, layer.activation_bits
    return fused.Packed(layer.tiles, layer.row_table, layer.bias, *sizes)


def _routed(mlp: Any, norm: fused.Norm, gate: mixture.Gate) -> FeedForward:
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    layers = _stacked(mlp.experts.up), _stacked(mlp.experts.down)
    experts = mixture.Experts(*layers, gate, router.top_k, getattr(router, "norm_topk_prob", True))

    def run(x: Tensor, residual: Tensor | None) -> Hidden:
        residual = x if residual is None else residual.add_(x)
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
    function = original.act_fn if hasattr(original, "act_fn") else original.activation_fn
    if activation := _ACTIVATIONS.get(type(function).__name__):
        return _gated(mlp, norm, activation) if original is mlp else _routed(mlp, norm, mixture.Gate(activation))
    return lambda x, residual: (mlp(fused.add_rms_norm(x, residual, norm)), x if residual is None else residual)


def _heads(attention: Any) -> dict[str, Any]:
    """The fields of `Heads` after the cache and the rotary embedding."""
    fields = {"sinks": getattr(attention, "sinks", None)}
    if hasattr(attention, "q_norm"):
        weight, epsilon, plus_one, *_ = _norm(attention.k_norm)
        fields |= {"q_norm": attention.q_norm.weight, "k_norm": weight, "epsilon": epsilon, "plus_one": plus_one}
    # Gemma 3 has the attribute but does not use it. Where transformers lets Gemma 2 run sdpa, that drops the cap.
    if type(attention).__name__ == "Gemma2Attention" and attention.config._attn_implementation != "sdpa":
        fields["softcap"] = attention.attn_logit_softcapping or 0.0
    return fields


class Block:
    """Gemma 2 and 3 also normalise what each half adds to the residual. `owed` is that norm of the block before."""

    def __init__(self, layer: Any, window: int | None, owed: Any, rotation: str | None) -> None:
        attention = layer.self_attn
        self.last_norm = getattr(layer, "post_feedforward_layernorm", None)
        after, before = layer.post_attention_layernorm, getattr(layer, "pre_feedforward_layernorm", None)
        self.norm = _norm(layer.input_layernorm, owed)
        self.qkv = _linear(attention, "q_proj", "k_proj", "v_proj", "qkv_proj")
        self.heads, self.rotation = _heads(attention), rotation
        self.scale: float = attention.scaling
        self.window = window or 0
        self.output = _last_linear(attention, "o_proj", normalized=before is not None)
        self.feed_forward = _feed_forward(layer.mlp, _norm(after) if before is None else _norm(before, after))


class Decoder:
    """It refers to the model's parts but not to the model, so it keeps none from being freed."""

    def __init__(self, model: Any) -> None:
        body, window_of = body_of(model), FAMILIES[type(model).__name__]
        config, self._embedding, self._rotary = body.config, body.embed_tokens, body.rotary_emb
        self.blocks: list[Block] = []
        owed = None
        for index, layer in enumerate(body.layers[: config.num_hidden_layers]):
            rotation = config.layer_types[index] if isinstance(self._rotary.rope_type, dict) else None
            self.blocks.append(Block(layer, window_of(layer.self_attn), owed, rotation))
            owed = self.blocks[-1].last_norm
        self._norm, self._head = _norm(body.norm, owed), projection(model.lm_head)
        caps_logits = type(model).__name__ in ("Gemma2ForCausalLM", "Gemma3ForCausalLM")
        self._softcap = config.final_logit_softcapping if caps_logits else None
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim: int = body.layers[0].self_attn.head_dim
        self.dtype, self.device = body.norm.weight.dtype, body.norm.weight.device

    def rotated_dims(self, rotation: str | None) -> int:
        """`rotation` names a kind of layer, in a model with a rotary embedding for each."""
        return 2 * len(getattr(self._rotary, f"{rotation}_inv_freq" if rotation else "inv_freq"))

    def cos_and_sin(self, rotation: str | None, positions: Tensor) -> list[Tensor]:
        tables = self._rotary(self._norm.weight, positions[None], *([rotation] if rotation else []))
        # gpt-oss gives half of each table.
        return [table[0].repeat(1, self.rotated_dims(rotation) // table.shape[-1]) for table in tables]

    def __call__(self, tokens: Tensor, attend: Callable[[int, Tensor], Tensor], last: Tensor | None = None) -> Tensor:
        """The logits after `[batch, tokens]`. If there are several, `last` says which of each row counts.

        `attend` takes a block's number and its projected queries, keys and values.
        """
        residual = self._embedding(tokens)
        hidden: Hidden = residual, None
        for index, block in enumerate(self.blocks):
            attended = attend(index, block.qkv.after_norm(*hidden, block.norm))
            if last is not None and block is self.blocks[-1]:
                attended, residual = (x.take_along_dim(last.view(-1, 1, 1), dim=1) for x in (attended, residual))
            hidden = block.feed_forward(*block.output(residual, attended))
        return soft_cap(self._head.after_norm(*hidden, self._norm)[:, 0], self._softcap)
