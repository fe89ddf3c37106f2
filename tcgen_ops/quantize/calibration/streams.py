"""Carries the calibration text through one block, which is quantized stage by stage on the way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tcgen_ops.quantize.calibration.blocks import Call, Stop, forward_replaced
from tcgen_ops.quantize.calibration.stages import Stage, arguments


class Stream:
    """`hidden` holds the block's input for each batch, in host memory."""

    def __init__(self, block: nn.Module, stages: Sequence[Stage], calls: Sequence[Call], hidden: list[Tensor]) -> None:
        self.block = block
        self._device = next(block.parameters()).device
        self._stages, self._calls, self._hidden = stages, calls, hidden
        self._batch = 0
        self._outputs: dict[str, dict[int, Any]] = {}

    def inputs(self, stage: Stage) -> Iterator[tuple[list[Any], Tensor | None]]:
        """For each batch, the stage's arguments and the residual stream that it adds to. Earlier stages are final."""
        seen: dict[str | None, list[Any]] = {}

        def record(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen[name] = arguments(args, kwargs)
            if name == stage.module:
                raise Stop

        with ExitStack() as stack:
            stack.enter_context(self._remembering(self._stages.index(stage)))
            for name in filter(None, (stage.module, stage.residual)):
                module = self.block.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
            for batch in range(len(self._calls)):
                with suppress(Stop):
                    self._run(batch)
                yield seen[stage.module], seen[stage.residual][0] if stage.residual else None

    def advance(self) -> None:
        """Replaces `hidden` by the block's outputs."""
        with self._remembering(len(self._stages), keep=False):
            for batch in range(len(self._calls)):
                self._hidden[batch] = self._run(batch).cpu()

    def _run(self, batch: int) -> Tensor:
        self._batch = batch
        return self._calls[batch](self.block, self._hidden[batch].to(self._device, copy=True))

    @contextmanager
    def _remembering(self, done: int, keep: bool = True) -> Iterator[None]:
        """On a CPU, the parts of the block that the first `done` stages finished are not computed again."""
        waiting = [matrix.module for stage in self._stages[done:] for matrix in stage.matrices]
        finished = {matrix.module for stage in self._stages[:done] for matrix in stage.matrices}
        # Only the block's children, such as the attention, stand in for their layers: the residual stream lies between.
        children = {name.partition(".")[0] for name in finished} - {name.partition(".")[0] for name in waiting}
        wanted = children | {name for name in finished if name.partition(".")[0] not in children}
        if not keep or self._device.type != "cpu":
            wanted = set(self._outputs)
        self._outputs = {name: self._outputs.get(name, {}) for name in wanted}
        with ExitStack() as stack:
            for name, outputs in self._outputs.items():
                module = self.block.get_submodule(name)
                stack.enter_context(forward_replaced(module, partial(self._recall, outputs, module.forward)))
            yield

    def _recall(self, outputs: dict[int, Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._batch not in outputs:
            outputs[self._batch] = forward(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.clone, outputs[self._batch])
