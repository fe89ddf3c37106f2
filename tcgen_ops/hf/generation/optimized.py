"""`optimize`, and the choice between the fused path and the stock loop at each call."""

from dataclasses import dataclass, fields
from functools import cache, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from tcgen_ops.hf.generation import coverage, loop
from tcgen_ops.hf.generation.decoder import Decoder
from tcgen_ops.hf.generation.session import Session, lasting
from tcgen_ops.hf.saving import packed_class

Model = TypeVar("Model", bound=nn.Module)
# A larger cache is given back after the call. Beside so much text, capturing again costs nothing.
_KEPT_SHARE_OF_MEMORY = 0.05


@dataclass(frozen=True)
class Route:
    """How a call of `generate` ran."""

    path: str
    """Either "fused" or "stock"."""
    reason: str | None = None
    """What kept it from the fused path."""


class _Prepared:
    """What is kept between calls, for as long as the model stays as it is."""

    @lasting
    def __init__(self, model: Any) -> None:
        self.obstacle = coverage.model_obstacle(model)
        self.decoder = None if self.obstacle else Decoder(model)
        self.fingerprint = coverage.fingerprint(model)
        # A call takes its session out, so that one in another thread makes its own.
        self.idle: dict[object, Session] = {}


# Beside the models rather than in them, where copies and pickles would meet graphs.
_prepared: WeakKeyDictionary[nn.Module, _Prepared] = WeakKeyDictionary()
_routes: WeakKeyDictionary[nn.Module, Route] = WeakKeyDictionary()


def _prepare(model: Any) -> _Prepared:
    if model not in _prepared or _prepared[model].fingerprint != coverage.fingerprint(model):
        release(model)
        _prepared[model] = _Prepared(model)
    return _prepared[model]


def _generate_fused(prepared: _Prepared, ids: Tensor, padding: Tensor, cache: Any, config: Any, *parts: Any) -> Any:
    assert prepared.decoder is not None
    processors, criteria, streamer = parts
    key = len(ids), torch.cuda.current_stream(ids.device) if ids.is_cuda else None
    session = prepared.idle.pop(key, None) or Session(prepared.decoder, len(ids))
    prepared.idle.clear()
    result = loop.decode(session, ids, padding, processors, criteria, config, streamer)
    if config.return_dict_in_generate:
        for index, (keys, values) in enumerate(session.padded_cache(result["sequences"].shape[1] - 1)):
            cache.update(keys, values, index)
        (name,) = (field.name for field in fields(GenerateDecoderOnlyOutput) if field.name in coverage.CACHE_NAMES)
        result[name] = cache
    memory = torch.cuda.get_device_properties(ids.device).total_memory if ids.is_cuda else torch.inf
    if session.cache_bytes <= _KEPT_SHARE_OF_MEMORY * memory:
        prepared.idle[key] = session
    return GenerateDecoderOnlyOutput(**result) if config.return_dict_in_generate else result["sequences"]


class _Optimized:
    """Mixed into a model's class. transformers prepares each call as ever, and only its loop is replaced."""

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        prepared, limit = _prepare(self), loop.length_limit(stopping_criteria)
        reason = prepared.obstacle or ("synced_gpus is set" if synced_gpus else None)
        reason = reason or coverage.call_obstacle(self, input_ids, limit, generation_config, arguments)
        padding = None if reason else coverage.left_padding(input_ids, arguments)
        if padding is None:
            _routes[self] = Route("stock", reason or "the mask or the positions are not those of left padding")
            return super()._sample(  # type: ignore[misc]
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **arguments
            )
        _routes[self] = Route("fused")
        cache = next(arguments[name] for name in coverage.CACHE_NAMES if name in arguments)
        return _generate_fused(
            prepared, input_ids, padding, cache, generation_config, logits_processor, stopping_criteria, streamer
        )

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        release(self)  # Else a model that leaves the card would leave its joined weights and its cache behind.
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_model, (type(self).__bases__[1].__bases__[1],), self.__getstate__()  # type: ignore[attr-defined]


@cache
def _optimized_class(packed: Any) -> type:
    obstacle = coverage.class_obstacle(packed)

    @wraps(packed.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        _routes[self] = Route("stock", obstacle or "only greedy and sampled decoding are fused")
        return packed.generate(self, *args, **kwargs)

    members = {"generate": generate, "__module__": packed.__module__, "__qualname__": packed.__qualname__}
    if obstacle:
        members["_sample"] = packed._sample  # It may be the model's own, with other arguments.
    return type(packed.__name__, (_Optimized, packed), members)


def _new_model(cls: type) -> Any:
    return object.__new__(_optimized_class(packed_class(cls)))


def _inner(model: Any) -> Any:
    """The transformers model in a PEFT model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def optimize(model: Model) -> Model:
    """Put fused blocks, a static cache and graph decoding behind `model.generate`, in place.

    A call that these cannot serve with the same results runs the stock loop; `last_generation` tells which ran.
    """
    inner: Any = _inner(model)
    if not issubclass(type(inner), GenerationMixin):
        raise TypeError(f"optimize takes a transformers model that generates, got {type(model).__name__}")
    if not isinstance(inner, _Optimized):
        inner.__class__ = _optimized_class(packed_class(inner.__class__))
    if not coverage.class_obstacle(inner.__class__):
        _prepare(inner)
    return model


def last_generation(model: nn.Module) -> Route | None:
    """How the latest `generate` of an optimized model ran; None before the first."""
    return _routes.get(_inner(model))


def release(model: nn.Module) -> None:
    """Free the cache and the graph that an optimized model keeps between calls."""
    _prepared.pop(_inner(model), None)
