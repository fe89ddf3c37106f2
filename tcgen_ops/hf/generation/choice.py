"""From a step's scores to its tokens: the stock loop's choice, without its sorts and its one-CTA reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from tcgen_ops.ops import graphs, sampling


class _Truncation:
    """In place of transformers' top-k, its top-p, or the one and then the other."""

    def __init__(self, *stock: Any) -> None:
        self.stock = stock

    def __call__(self, ids: Any, scores: Any) -> Tensor:
        top_k = min(getattr(self.stock[0], "top_k", 0), scores.shape[1])
        if not sampling.suits(scores, top_k):
            return LogitsProcessorList(self.stock)(ids, scores)
        return sampling.truncate(scores, top_k, getattr(self.stock[-1], "top_p", 1.0))


def _truncates(processor: Any) -> bool:
    plain_top_p = type(processor) is TopPLogitsWarper and processor.min_tokens_to_keep == 1 and processor.top_p < 1
    return (plain_top_p or type(processor) is TopKLogitsWarper) and processor.filter_value == -math.inf


def fuse_truncation(processors: Sequence[Any]) -> Any:
    """Processors that give the same scores, with top-k and top-p in one kernel."""
    fused, before = LogitsProcessorList(), None
    for each in processors:
        if not _truncates(each):
            fused.append(each)
        elif type(each) is TopPLogitsWarper and type(before) is TopKLogitsWarper and _truncates(before):
            fused[-1] = _Truncation(before, each)
        else:
            fused.append(_Truncation(each))
        before = each
    return fused


def _max(scores: Tensor) -> tuple[Tensor, Tensor]:
    """torch gives each row to one CTA: 29 us for 128k scores on an H100. In two rounds the first best wins too."""
    runs = math.gcd(scores.shape[1], 128)
    tops, places = scores.unflatten(1, (runs, -1)).max(dim=2)
    top, run = tops.max(dim=1, keepdim=True)
    return top, places.gather(1, run).add(run, alpha=scores.shape[1] // runs).squeeze(1)


def best(scores: Tensor) -> Tensor:
    return _max(scores)[1]


def draw(scores: Tensor) -> Tensor:
    """`torch.multinomial` takes the largest ratio of probability to exponential noise. Its log needs no softmax."""
    with graphs.capturing:
        noise = torch.empty_like(scores).exponential_()
    top, tokens = _max(scores.float() - noise.float().log_())
    torch._assert_async(top.norm(math.inf) < math.inf, "cannot sample: the scores hold nan or inf, or allow no token")
    return tokens
