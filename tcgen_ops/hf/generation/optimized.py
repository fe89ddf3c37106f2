"""`optimize`, and the choice between fused blocks, graph decoding alone and the stock loop at each call."""

from dataclasses import dataclass, fields
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from tcgen_ops.hf.generation import coverage, fingerprint, loop
from tcgen_ops.hf.generation.capturable import NotCapturable
from tcgen_ops.hf.generation.decoder import FAMILIES, Decoder
from tcgen_ops.hf.generation.fused_session import FusedSession
from tcgen_ops.hf.generation.graph_session import GraphSession
from tcgen_ops.hf.generation.stepping import lasting
from tcgen_ops.hf.saving import packed_class
from tcgen_ops.ops.library import allocates

Model = TypeVar("Model", bound=nn.Module)
# A larger cache is given back after the call. Beside so much text, capturing again costs nothing.
_KEPT_SHARE_OF_MEMORY = 0.05


@dataclass(frozen=True)
class Route:
    """How a call of `generate` ran."""

    path: str
    """One of "fused", "graph" (the model's own forward pass, in a graph) and "stock"."""
    reason: str | None = None
    """What kept it from the faster paths."""


class _Started(NamedTuple):
    """A call whose prompt has run."""

    session: FusedSession | GraphSession
    key: object
    logits: Tensor


class _Prepared:
    """What is kept between calls, for as long as the model stays as it is."""

    @lasting
    def __init__(self, model: Any) -> None:
        self.obstacle = coverage.model_obstacle(model)
        self._fused_obstacle = self.obstacle or coverage.fused_model_obstacle(model)
        self._decoder = None if self._fused_obstacle else Decoder(model)
        self.structure = fingerprint.of_structure(model)
        self._settings: list[object] = []
        self._graph_obstacle: str | None = None
        # A call takes its session out, so that one in another thread makes its own.
        self._idle: dict[object, Any] = {}

    def start_fused(self, model: Any, ids: Tensor, max_length: int, arguments: dict[str, Any]) -> _Started | str:
        """Or the reason why not, as in `start_graph`."""
        if self._fused_obstacle:
            return self._fused_obstacle
        if (padding := coverage.left_padding(ids, arguments)) is None:
            return "the mask or the positions are not those of left padding"
        if reason := coverage.fused_call_obstacle(model, ids, padding, max_length):
            return reason
        assert self._decoder is not None
        key, session = self._take("fused", ids)
        session = session or FusedSession(self._decoder, len(ids))
        return _Started(
            session, key, session.start(ids, padding, max_length, arguments[coverage.cache_name(arguments)])
        )

    def start_graph(
        self, model: Any, ids: Tensor, max_length: int, config: Any, arguments: dict[str, Any]
    ) -> _Started | str:
        if (settings := fingerprint.of_settings(model)) != self._settings:
            self._settings, self._graph_obstacle = settings, None
        if reason := self._graph_obstacle or coverage.graph_obstacle(model, ids, max_length, arguments):
            return reason
        positions = arguments.get("position_ids")
        key, session = self._take((tuple(settings), None if positions is None else positions.shape[:-1]), ids)
        session = session or GraphSession(model, len(ids), positions)
        try:
            return _Started(session, key, session.start(ids, max_length, config, arguments))
        except NotCapturable as error:
            self._graph_obstacle = f"a graph cannot hold the model's step: {error}"
            return self._graph_obstacle

    def keep(self, started: _Started) -> None:
        device = started.logits.device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else torch.inf
        if started.session.cache_bytes <= _KEPT_SHARE_OF_MEMORY * memory:
            self._idle[started.key] = started.session

    def _take(self, kind: object, ids: Tensor) -> tuple[object, Any]:
        key = kind, len(ids), torch.cuda.current_stream(ids.device) if ids.is_cuda else None
        session = self._idle.pop(key, None)
        self._idle.clear()
        return key, session


# Beside the models rather than in them, where copies and pickles would meet graphs.
_prepared: WeakKeyDictionary[nn.Module, _Prepared] = WeakKeyDictionary()
_routes: WeakKeyDictionary[nn.Module, Route] = WeakKeyDictionary()


def _prepare(model: Any) -> _Prepared:
    if model not in _prepared or _prepared[model].structure != fingerprint.of_structure(model):
        release(model)
        _prepared[model] = _Prepared(model)
    return _prepared[model]


def _start(
    prepared: _Prepared, model: Any, ids: Tensor, max_length: int, config: Any, arguments: dict[str, Any]
) -> tuple[Route, _Started | None]:
    """Runs the prompt on the fastest path that can take the call, if there is one."""
    fused = prepared.start_fused(model, ids, max_length, arguments)
    if isinstance(fused, _Started):
        return Route("fused"), fused
    graph = prepared.start_graph(model, ids, max_length, config, arguments)
    if isinstance(graph, _Started):
        return Route("graph", fused), graph
    return Route("stock", f"{fused}; {graph}"), None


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
        limit = max(limit or 0, input_ids.shape[1] + 1)
        _routes[self], started = (
            (Route("stock", reason), None)
            if reason
            else _start(prepared, self, input_ids, limit, generation_config, arguments)
        )
        if started is None:
            return super()._sample(  # type: ignore[misc]
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **arguments
            )
        session, _, logits = started
        result = loop.decode(
            input_ids, logits, session.step, limit, generation_config, logits_processor, stopping_criteria, streamer
        )
        output = result["sequences"]
        if generation_config.return_dict_in_generate:
            cache = session.stock_cache(output.shape[1] - 1)
            (name,) = (field.name for field in fields(GenerateDecoderOnlyOutput) if field.name in coverage.CACHE_NAMES)
            output = GenerateDecoderOnlyOutput(**result, **{name: cache})
        prepared.keep(started)
        return output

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
        _routes[self] = Route("stock", obstacle or "only greedy and sampled decoding are optimized")
        return allocates(packed.generate)(self, *args, **kwargs)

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

    A call that fused blocks cannot serve with the same results gets graph decoding alone, or else the stock loop;
    `last_generation` tells which ran.
    """
    inner: Any = _inner(model)
    if not issubclass(type(inner), GenerationMixin):
        raise TypeError(f"optimize takes a transformers model that generates, got {type(model).__name__}")
    if not isinstance(inner, _Optimized):
        inner.__class__ = _optimized_class(packed_class(inner.__class__))
    if type(inner).__name__ in FAMILIES and not coverage.class_obstacle(inner.__class__.__bases__[1]):
        _prepare(inner)
    return model


def last_generation(model: nn.Module) -> Route | None:
    """How the latest `generate` of an optimized model ran; None before the first."""
    return _routes.get(_inner(model))


def release(model: nn.Module) -> None:
    """Free the cache and the graph that an optimized model keeps between calls."""
    _prepared.pop(_inner(model), None)
