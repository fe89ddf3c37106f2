"""Greedy and sampled decoding that never leaves the card waiting for the host.

The next forward pass is queued before the host looks at a token. If that token ends the text, the pass is wasted, but
nothing that a caller can see has run ahead: processors, criteria, streamers and random numbers go as in the stock loop.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from tcgen_ops.hf.generation import choice


def length_limit(criteria: Any) -> int | None:
    return min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=None)


@cache
def _mail_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # Graphs are captured on streams of the other priority.


class _Mailbox:
    """Brings one step's tokens and flags to the host, beside the work that is queued after them."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _mail_stream(device) if device.type == "cuda" else None

    def post(self, *tensors: Tensor) -> None:
        self._held = tensors  # Their memory must not be used again before it is read.
        if self._stream is None:
            self._copies = [tensor.clone() for tensor in tensors]
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = self._stream.record_event()

    def collect(self) -> list[Tensor]:
        if self._stream is not None:
            self._arrived.synchronize()
        return [copy.clone() for copy in self._copies]  # A streamer may keep them, and pinned memory is scarce.


def decode(
    ids: Tensor,
    logits: Tensor,
    step: Callable[[Tensor], Tensor],
    max_length: int,
    config: Any,
    processors: Any,
    criteria: Any,
    streamer: Any,
) -> dict[str, Any]:
    """The `sequences`, with their `scores` and `logits` if `config` asks for those.

    `logits` are those after the prompt `ids`, and `step` gives those after one more token of each sequence.
    """
    kept: dict[str, Any] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    finished = torch.zeros(len(ids), dtype=torch.bool, device="cpu")
    kinds = set(map(type, criteria)) - {MaxLengthCriteria}
    mailbox = _Mailbox(ids.device) if kinds or streamer is not None else None
    # These two need only the last token and the length, and on the card they would cost ten kernels a step.
    judged_on_host = kinds <= {EosTokenCriteria}
    processors, choose = choice.fuse_truncation(processors), choice.draw if config.do_sample else choice.best

    while ids.shape[1] < max_length:
        outputs = {"logits": logits, "scores": processors(ids, logits)}
        kept = {name: (*earlier, outputs[name]) for name, earlier in kept.items()}
        tokens = choose(outputs["scores"])
        if pads and finished.any():
            tokens = torch.where(finished.to(ids.device, non_blocking=True), config._pad_token_tensor, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=-1)
        if mailbox:
            mailbox.post(tokens, *([] if judged_on_host else [criteria(ids, kept.get("scores"))]))
        if ids.shape[1] < max_length:
            logits = step(tokens)
        if mailbox:
            arrived, *posted = mailbox.collect()
            ended = posted[0] if posted else criteria(arrived[:, None].expand_as(ids), None)
            finished = finished.logical_or(ended)
            if streamer is not None:
                streamer.put(arrived)
            if finished.all():
                break
    if streamer is not None:
        streamer.end()
    return {"sequences": ids, **kept}
