"""A transformers cache whose tensors stay where they are, so that a graph can step over it.

Keys and values lie in rings. A layer that sees all tokens has a ring as long as the capacity, which never wraps; a
sliding layer's is as long as its window. The model builds its masks from the usual padding mask. Each shorter ring
has a stretch of its own at the end of that, which says which slots hold tokens, and poses as the window that ends
there. Recurrent layers are static as they come.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from tcgen_ops.hf.generation.capturable import NotCapturable


class _Stretch(NamedTuple):
    """The columns of the padding mask that belong to the rings of one length."""

    start: int
    slots: int
    slot: Tensor
    """`[1]`: where the next token goes."""

    def slots_of(self, length: int, count: int) -> Tensor:
        """Those of the last `count` of `length` tokens."""
        return torch.arange(length - count, length, device=self.slot.device) % self.slots


class _Ring(CacheLayerMixin):
    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, like: Any, stretch: _Stretch, length: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (
            x.new_zeros(*x.shape[:2], stretch.slots, x.shape[3]) for x in (like.keys, like.values)
        )
        self.is_initialized, self.is_sliding, self.is_updated = True, like.is_sliding, False
        self.stretch, self._length = stretch, length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Its tensors exist from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.is_updated = True
        slot = self.stretch.slot
        return self.keys.index_copy_(2, slot, key_states), self.values.index_copy_(2, slot, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.stretch.slots, self.stretch.start

    def get_seq_length(self) -> Any:
        return self._length + 1 if self.is_updated else self._length

    def get_max_length(self) -> int:
        return self.stretch.slots

    def take_from(self, layer: Any, length: int) -> None:
        slots = self.stretch.slots_of(length, layer.keys.shape[2])
        # What an earlier call left must not reach a sum, even with a weight of zero.
        self.keys.zero_().index_copy_(2, slots, layer.keys)
        self.values.zero_().index_copy_(2, slots, layer.values)
        layer.keys = layer.values = None

    def give_to(self, layer: Any, length: int) -> None:
        """As much of the first `length` tokens as transformers keeps. One more may have been written."""
        count = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        slots = self.stretch.slots_of(length, count)
        layer.keys, layer.values = self.keys.index_select(2, slots), self.values.index_select(2, slots)
        if layer.is_sliding:
            layer.cumulative_length = length


def _is_static(layer: Any) -> bool:
    return type(layer).__name__ in ("LinearAttentionLayer", "DummyLayer")


def _states(layers: list[Any]) -> list[Tensor]:
    recurrent = [vars(layer) for layer in layers if _is_static(layer)]
    return [leaf for leaf in tree_leaves(recurrent) if isinstance(leaf, Tensor)]


def _copy_states(to: list[Any], source: list[Any]) -> None:
    if states := _states(to):
        torch._foreach_copy_(states, _states(source))


def check_layers(stock: Cache, length: int) -> None:
    layer: Any
    for layer in stock.layers:
        plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.get_seq_length() == length
        if not (_is_static(layer) or (plain and layer.keys.dim() == 4)):
            raise NotCapturable(f"its cache has a {type(layer).__name__} that has no static form")


class StaticCache(Cache):
    """Has the layers of a stock cache. Keys and values move a layer at a time, so there are never two whole caches."""

    layers: list[Any]

    def __init__(self, stock: Cache, mask: Tensor, capacity: int, windows_slide: bool) -> None:
        """Without `windows_slide`, as for attention in chunks, each token keeps the place of its column."""
        super().__init__(layers=[])

        def slots(layer: Any) -> int:
            slides = windows_slide and type(layer) is DynamicSlidingWindowLayer
            return min(layer.sliding_window, capacity) if slides else capacity

        self.capacity, self._length = capacity, torch.zeros((), dtype=torch.long, device=mask.device)
        self._stretches: dict[int, _Stretch] = {}
        end = 0
        for count in dict.fromkeys([capacity, *map(slots, stock.layers)]):
            self._stretches[count] = _Stretch(end, count, self._length.new_zeros(1))
            end += count
        self.mask = self._length.new_zeros(len(mask), end)
        self._take_mask(mask)
        for layer in stock.layers:
            if _is_static(layer):
                self.layers.append(copy.deepcopy(layer))
            else:
                self.layers.append(_Ring(layer, self._stretches[slots(layer)], self._length))
                self.layers[-1].take_from(layer, mask.shape[1])

    @property
    def nbytes(self) -> int:
        rings = (ring for ring in self.layers if type(ring) is _Ring)
        return sum(ring.keys.nbytes + ring.values.nbytes for ring in rings) + sum(x.nbytes for x in self.states())

    def states(self) -> list[Tensor]:
        return _states(self.layers)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        ring = self.layers[layer_idx]
        wraps = type(ring) is _Ring and ring.stretch.start
        return ring.stretch.start + ring.stretch.slots - 1 if wraps else self._length

    def open_slots(self) -> None:
        """Before a forward pass."""
        for stretch in self._stretches.values():
            torch.remainder(self._length[None], stretch.slots, out=stretch.slot)
            self.mask.index_fill_(1, stretch.slot + stretch.start, 1)
        for ring in self.layers:
            if type(ring) is _Ring:
                ring.is_updated = False

    def advance(self) -> None:
        self._length += 1

    def take_from(self, stock: Cache, mask: Tensor) -> None:
        self._take_mask(mask)
        self.take_states(stock)
        for ring, layer in zip(self.layers, stock.layers, strict=True):
            if type(ring) is _Ring:
                ring.take_from(layer, mask.shape[1])

    def take_states(self, stock: Cache) -> None:
        _copy_states(self.layers, stock.layers)

    def give_states(self, stock: Cache) -> None:
        _copy_states(stock.layers, self.layers)

    def give_tokens(self, stock: Cache, length: int, keep: bool) -> None:
        for index, layer in enumerate(stock.layers):
            if type(ring := self.layers[index] if keep else self.layers.pop(0)) is _Ring:
                ring.give_to(layer, length)

    def _take_mask(self, mask: Tensor) -> None:
        length = mask.shape[1]
        self._length.fill_(length)
        self.mask.zero_()
        for stretch in self._stretches.values():
            count = min(length, stretch.slots)
            self.mask[:, stretch.start + stretch.slots_of(length, count)] = mask[:, length - count :].long()
