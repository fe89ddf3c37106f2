"""Masked attention for a decoding step, which a static cache needs and torch has no good kernel for.

Given a mask, torch walks all of a head's keys in one CTA, and transformers may first copy each key head once for every
query head that shares it. At a long context that would make a graph slower than the stock loop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from tcgen_ops.ops.attention import wide_product


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The query heads of one key head are the rows of two matrix products. Scores stay in fp32, as in torch's."""
    *outer, head_dim = query.shape
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    rows = query.reshape(len(keys), -1, head_dim)
    scores = wide_product(rows, keys.mT).view(*outer, -1).mul_(head_dim**-0.5 if scale is None else scale)
    weights = torch.where(mask, scores, -torch.inf).softmax(-1).to(values.dtype)
    return torch.bmm(weights.view(*rows.shape[:2], -1), values).view(*outer, -1)


class StepAttention(TorchFunctionMode):
    """Puts off the copy of shared heads until something other than that attention reads it."""

    def __init__(self) -> None:
        super().__init__()
        self._unwritten = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and self._is_step(args, kwargs):
            query, keys, values = args[0], self._shared(args[1]), self._shared(args[2])
            if keys.shape[:3] == values.shape[:3] and len(keys) == len(query) and query.shape[1] % keys.shape[1] == 0:
                return _attend(query, keys, values, kwargs["attn_mask"], kwargs.get("scale"))
        if func != Tensor.shape.__get__:  # type: ignore[attr-defined]
            for leaf in tree_leaves((args, kwargs)) if self._unwritten else ():
                if isinstance(leaf, Tensor) and (expanded := self._unwritten.pop(leaf, None)) is not None:
                    leaf.view_as(expanded).copy_(expanded)
        if func is Tensor.reshape and (expanded := args[0]).dim() == 5 and expanded.stride(2) == 0:
            batch, heads, repeats, *rest = expanded.shape
            if args[1:] == (batch, heads * repeats, *rest):
                copy = expanded.new_empty(args[1:])
                self._unwritten[copy] = expanded
                return copy
        return func(*args, **kwargs)

    def _shared(self, x: Tensor) -> Tensor:
        return self._unwritten[x][:, :, 0] if x in self._unwritten else x

    @staticmethod
    def _is_step(args: Any, kwargs: dict[str, Any]) -> bool:
        mask = kwargs.get("attn_mask")
        plain = len(args) == 3 and not (kwargs.get("dropout_p") or kwargs.get("is_causal"))
        return plain and mask is not None and mask.dtype == torch.bool and args[0].dim() == 4
