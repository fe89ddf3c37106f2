"""Greedy and sampled decoding that never leaves the card waiting for the host.

The next forward pass is queued before the host looks at a token. If that token ends the text, the pass is wasted, but
nothing that a caller can see has run ahead: processors, criteria, streamers and random numbers go as in the stock loop.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria

from tcgen_ops.hf.generation.session import Session
from tcgen_ops.ops import graphs


def length_limit(criteria: Any) -> int | None:
    return min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=None)


class _Mailbox:
    """Brings one step's tokens and flags to the host, without waiting for what is queued after them."""

    def __init__(self, batch: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._tokens = torch.empty(batch, dtype=torch.long, device="cpu", pin_memory=on_gpu)
        self._finished = torch.empty(batch, dtype=torch.bool, device="cpu", pin_memory=on_gpu)
        self._arrived = torch.cuda.Event() if on_gpu else None

    def post(self, tokens: Tensor, finished: Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        self._finished.copy_(finished, non_blocking=True)
        if self._arrived:
            self._arrived.record(torch.cuda.current_stream(tokens.device))

    def collect(self) -> tuple[Tensor, bool]:
        if self._arrived:
            self._arrived.synchronize()
        return self._tokens.clone(), bool(self._finished.all())


def _choose(scores: Tensor, sample: bool) -> Tensor:
    if not sample:
        return scores.argmax(dim=-1)
    with graphs.capturing:
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)


def decode(
    session: Session, ids: Tensor, padding: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> dict[str, Any]:
    """The `sequences`, with their `scores` and `logits` if `config` asks for those."""
    max_length = max(length_limit(criteria) or 0, ids.shape[1] + 1)
    kept: dict[str, Any] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    watched = streamer is not None or any(type(each) is not MaxLengthCriteria for each in criteria)
    mailbox = _Mailbox(len(ids), ids.device) if watched else None

    logits = session.start(ids, padding, max_length)
    while ids.shape[1] < max_length:
        outputs = {"logits": logits, "scores": processors(ids, logits)}
        kept = {name: (*earlier, outputs[name]) for name, earlier in kept.items()}
        tokens = _choose(outputs["scores"], config.do_sample)
        if pads:
            tokens = torch.where(finished, config._pad_token_tensor, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=-1)
        if mailbox:
            finished = finished.logical_or(criteria(ids, kept.get("scores")))
            mailbox.post(tokens, finished)
        if ids.shape[1] < max_length:
            logits = session.step(tokens)
        if mailbox:
            arrived, all_finished = mailbox.collect()
            if streamer is not None:
                streamer.put(arrived)
            if all_finished:
                break
    if streamer is not None:
        streamer.end()
    return {"sequences": ids, **kept}
