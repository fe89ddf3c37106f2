"""Graph decoding alone: a model's own forward pass over a static cache, captured once and replayed for each token."""

import copy
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.hf.generation.capturable import ConstantsOnDevice, HostWatch, NotCapturable
from tcgen_ops.hf.generation.coverage import cache_name
from tcgen_ops.hf.generation.static_cache import StaticCache, check_layers
from tcgen_ops.hf.generation.step_attention import StepAttention
from tcgen_ops.hf.generation.stepping import UnroundedInputs, lasting, room_for
from tcgen_ops.ops import graphs

_choosing_attention = threading.RLock()  # torch keeps that choice for the whole process.


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's attention stalls to make a plan for every new length. It stays only if the caller left no other."""
    with _choosing_attention:
        allowed = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(allowed and not torch.backends.cuda.mem_efficient_sdp_enabled())
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(allowed)


class GraphSession:
    """The prompt runs as in the stock loop, and its cache then moves into the static one.

    It refers to the model weakly, so as not to keep it from being freed.
    """

    @lasting
    def __init__(self, model: Any, batch: int, positions: Tensor | None) -> None:
        """Every call's positions must have the shape of `positions`, but for their length."""
        self._model, self._batch = weakref.ref(model), batch
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self._positions = None if positions is None else self._tokens.new_zeros(*positions.shape[:-1], 1)
        self._logits = torch.zeros(batch, 0, dtype=torch.float32, device=model.device)
        self._static: Any = None
        self._graph: Any = None
        self._has_run = False

    @property
    def cache_bytes(self) -> int:
        return 0 if self._static is None else self._static.nbytes

    def start(self, ids: Tensor, max_length: int, config: Any, arguments: dict[str, Any]) -> Tensor:
        """The logits after the prompt. If this raises `NotCapturable`, `arguments` are still fit for the stock loop."""
        model: Any = self._model()
        self._cache_name, self._returns_cache = cache_name(arguments), config.return_dict_in_generate
        self._stock = copy.deepcopy(arguments[self._cache_name])
        with _without_cudnn():
            logits = model._prefill(ids, config, arguments | {self._cache_name: self._stock}).logits
        self._length, self._max_length = ids.shape[1], max_length
        self._takes_steps = self._length + 1 < max_length
        if self._takes_steps:
            check_layers(self._stock, self._length)
            if self._positions is not None:
                self._positions.copy_(arguments["position_ids"][..., -1:] + 1)
            mask = arguments.get("attention_mask")
            self._move_in(torch.ones_like(ids) if mask is None else mask.to(ids.device))
        elif not self._returns_cache:
            self._stock = None
        return logits[:, -1].to(torch.float32, copy=True)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after one more token of each sequence."""
        full = self._length == self._static.capacity
        if full or self._returns_cache:  # The text may have ended, and a recurrent state cannot go back a token.
            self._static.give_states(self._stock)
        if full:
            self._static.give_tokens(self._stock, self._length, keep=False)
            self._move_in(self._static.mask[:, : self._length])
        self._length += 1
        self._tokens.copy_(tokens[:, None])
        self._graph.replay()
        return self._logits.clone()

    def stock_cache(self, length: int) -> Any:
        """The first `length` columns, as the stock loop would leave them."""
        stock, self._stock = self._stock, None
        if self._takes_steps:
            self._static.give_tokens(stock, length, keep=True)
            if length == self._length:
                self._static.give_states(stock)
        return stock

    @lasting
    def _move_in(self, mask: Tensor) -> None:
        wanted = room_for(self._length, self._max_length, self._batch)
        # A step costs as much as the capacity, so a cache that has become far too large is replaced too.
        if self._static is not None and wanted <= self._static.capacity <= 2 * wanted + 512:
            self._static.take_from(self._stock, mask)
            return
        model: Any = self._model()
        in_chunks = getattr(model.config.get_text_config(), "attention_chunk_size", None)
        self._graph = self._static = None
        self._static = StaticCache(self._stock, mask, wanted, windows_slide=not in_chunks)
        try:
            if not self._has_run:
                self._try_out()
            self._graph = graphs.capture(self._run_step, self._tokens.device)
        except (NotCapturable, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The prompt has just run, so this is the static cache's or the capture's doing.
            raise NotCapturable(f"{type(error).__name__}: {error}") from error

    def _try_out(self) -> None:
        """What this writes to the rings, the first real step overwrites."""
        states = self._static.states()
        with HostWatch():
            self._forward()
        if [*map(id, states)] != [*map(id, self._static.states())]:
            raise NotCapturable("it replaces the tensors of its cache")
        self._static.take_states(self._stock)
        self._has_run = True

    def _forward(self) -> None:
        model: Any = self._model()
        self._static.open_slots()
        arguments = {self._cache_name: self._static, "attention_mask": self._static.mask, "use_cache": True}
        if self._positions is not None:
            arguments["position_ids"] = self._positions
        with _without_cudnn(), ConstantsOnDevice(), UnroundedInputs(), StepAttention():
            inputs = model.prepare_inputs_for_generation(self._tokens, next_sequence_length=1, **arguments)
            logits = model(**inputs, return_dict=True).logits[:, -1]
        self._logits.resize_(logits.shape).copy_(logits)

    def _run_step(self) -> None:
        self._forward()
        self._static.advance()
        if self._positions is not None:
            self._positions += 1
