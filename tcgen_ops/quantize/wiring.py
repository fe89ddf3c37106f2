"""What feeds a layer in the usual transformer blocks, judged by names alone.

These are guesses. The scale search loses only a little by a wrong one, and folding checks each before it acts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tcgen_ops.quantize.selection import Matrix, matrices_of

_ATTENTION_INPUTS = ("q_proj", "qkv_proj", "c_attn", "query_key_value")
_MLP_INPUTS = ("gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "dense_h_to_4h", "w1")
# The norms before attention and before the MLP; the first pair that a block has counts.
_NORMS = (
    ("input_layernorm", "pre_feedforward_layernorm"),
    ("input_layernorm", "post_attention_layernorm"),
    ("ln_1", "ln_2"),
    ("layer_norm1", "layer_norm2"),
)


@dataclass(frozen=True)
class Rows:
    """Input j of a layer is proportional to output `index[j]` of `matrix`."""

    matrix: Matrix
    index: Tensor


def norm_before(model: nn.Module, matrix: Matrix) -> str | None:
    """The name of the norm whose output `matrix` multiplies."""
    *path, leaf = (matrix.module if matrix.expert is None else matrix.key).split(".")
    path = path[: -1 if matrix.expert is None else -2]
    if leaf not in _ATTENTION_INPUTS + _MLP_INPUTS:
        return None
    children = dict(model.get_submodule(".".join(path)).named_children())
    for pair in _NORMS:
        if all(name in children for name in pair):
            name = pair[leaf in _MLP_INPUTS]
            gain = getattr(children[name], "weight", None)
            fits = isinstance(gain, Tensor) and gain.shape == (matrix.in_features,)
            return ".".join([*path, name]) if fits else None
    return None


def rows_before(model: nn.Module, matrix: Matrix) -> list[Rows]:
    """The outputs that `matrix`'s input is made of: values; or up projections, then the gates on them."""
    width, every = matrix.in_features, torch.arange(matrix.in_features, device="cpu")
    if matrix.expert is not None:
        experts = model.get_submodule(matrix.module)
        if matrix.parameter != "down_proj" or not hasattr(experts, "gate_up_proj"):
            return []
        fused = Matrix(matrix.module, "gate_up_proj", 2 * width, matrix.out_features, matrix.transposed, matrix.expert)
        halves = (every + width, every) if getattr(experts, "is_concatenated", True) else (2 * every + 1, 2 * every)
        return [Rows(fused, index) for index in halves]

    path, _, leaf = matrix.module.rpartition(".")
    parent = model.get_submodule(path)
    siblings = {
        name: found[0]
        for name, child in parent.named_children()
        if (found := matrices_of(f"{path}.{name}".lstrip("."), child))
    }
    widths = {name: sibling.out_features for name, sibling in siblings.items()}
    if leaf == "down_proj" and widths.get("up_proj") == widths.get("gate_proj") == width:
        return [Rows(siblings["up_proj"], every), Rows(siblings["gate_proj"], every)]
    if leaf == "down_proj" and widths.get("gate_up_proj") == 2 * width:
        return [Rows(siblings["gate_up_proj"], every + width), Rows(siblings["gate_up_proj"], every)]
    if leaf in ("o_proj", "out_proj", "c_proj") and isinstance(head := getattr(parent, "head_dim", None), int):
        for name in siblings.keys() & {"v_proj", "qkv_proj", "c_attn"}:
            values = widths[name] if name == "v_proj" else (widths[name] - width) // 2
            if values > 0 and width % values == 0 and values % head == 0:
                index = torch.arange(widths[name] - values, widths[name], device="cpu").view(-1, head)
                return [Rows(siblings[name], index.repeat_interleave(width // values, 0).flatten())]
    return []
