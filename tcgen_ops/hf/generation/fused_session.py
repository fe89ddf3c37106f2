"""A decoder's static cache, and the graph of one step over it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.hf.generation.decoder import Decoder
from tcgen_ops.hf.generation.stepping import UnroundedInputs, lasting, room_for
from tcgen_ops.ops import attention, graphs


class FusedSession:
    """Each sequence starts at the start of the cache, without its padding, so a token's place is its position."""

    @lasting
    def __init__(self, decoder: Decoder, batch: int) -> None:
        self._decoder, self.batch, self._capacity = decoder, batch, 0
        self._caches: list[attention.Heads] = []
        self._tables: dict[str | None, Tensor] = {}
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=decoder.device)
        self._positions = torch.zeros(batch, dtype=torch.long, device=decoder.device)
        self._counters = torch.zeros(batch, decoder.heads, dtype=torch.int32, device=decoder.device)
        self._logits = torch.zeros(batch, 0, dtype=torch.float32, device=decoder.device)
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def cache_bytes(self) -> int:
        return sum(2 * cache.keys.nbytes for cache in self._caches)

    def start(self, input_ids: Tensor, padding: Tensor, max_length: int, empty_cache: Any) -> Tensor:
        """The logits after a prompt whose rows begin with `padding` tokens each."""
        width, self._stock_cache = input_ids.shape[1], empty_cache
        self._length, self._max_length, self._padding = 0, max_length, padding
        self._make_room(width)
        self._length = width
        # With the padding moved to the end, causal attention needs no mask.
        columns = (torch.arange(width, device=padding.device) + padding[:, None]) % width
        self._positions.copy_(width - padding)

        def attend(index: int, qkv: Tensor) -> Tensor:
            block = self._decoder.blocks[index]
            return attention.attend_prompt(qkv, self._caches[index], block.scale, block.window)

        return self._decoder(input_ids.gather(1, columns), attend, self._positions - 1).float()

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after one more token of each sequence."""
        if self._length == self._capacity:
            self._make_room(self._length + 1)
        self._length += 1
        self._tokens.copy_(tokens[:, None])
        if self._graph is not None:
            self._graph.replay()
        else:
            self._step_and_capture()
        return self._logits.clone()

    def stock_cache(self, length: int) -> Any:
        """The first `length` columns, as the stock loop would leave them."""
        stock, self._stock_cache = self._stock_cache, None
        places = (torch.arange(length, device=self._padding.device) - self._padding[:, None]).clamp(min=0)
        for index, cache in enumerate(self._caches):
            stock.update(*(x.take_along_dim(places[:, None, :, None], dim=2) for x in cache[:2]), index)
        return stock

    def _run_step(self) -> None:
        def attend(index: int, qkv: Tensor) -> Tensor:
            block, cache = self._decoder.blocks[index], self._caches[index]
            return attention.attend_step(qkv, cache, self._positions, self._counters, block.scale, block.window)

        with UnroundedInputs():
            logits = self._decoder(self._tokens, attend)
        self._logits.resize_(logits.shape).copy_(logits)
        self._positions += 1

    @lasting
    def _step_and_capture(self) -> None:
        self._run_step()
        self._graph = graphs.capture(self._run_step, self._tokens.device)

    @lasting
    def _make_room(self, length: int) -> None:
        """Room for `length` tokens and a few more, and the rotary embedding of those that this call can reach."""
        decoder, wanted = self._decoder, room_for(length, self._max_length, self.batch)
        if wanted > self._capacity:
            self._grow(wanted)
        positions = torch.arange(min(self._capacity, self._max_length), device=decoder.device)
        for rotation, tables in self._tables.items():
            tables[:, : len(positions)] = torch.stack(decoder.cos_and_sin(rotation, positions))

    def _grow(self, capacity: int) -> None:
        decoder = self._decoder
        old = self._caches if self._length else []
        self._graph, self._caches, self._capacity = None, [], capacity
        empty = partial(torch.empty, dtype=decoder.dtype, device=decoder.device)
        rotations = {block.rotation for block in decoder.blocks}
        self._tables = {rotation: empty(2, capacity, decoder.rotated_dims(rotation)) for rotation in rotations}
        for block in decoder.blocks:
            keys, values = (empty(self.batch, decoder.kv_heads, capacity, decoder.head_dim) for _ in range(2))
            if old:  # A layer at a time, so that there are never two whole caches.
                keys[:, :, : self._length], values[:, :, : self._length], *_ = old.pop(0)
            cos, sin = self._tables[block.rotation]
            self._caches.append(attention.Heads(keys, values, cos, sin, **block.heads))
