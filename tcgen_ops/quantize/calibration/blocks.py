"""Runs a causal language model one block at a time, so that the device need not hold it all."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tcgen_ops.ops.devices import free_bytes
from tcgen_ops.quantize.selection import Matrix


class CannotRun(ValueError):
    def __init__(self, why: str) -> None:
        super().__init__(f"cannot calibrate: {why}. Use --method search, which reads only the weights")


@contextmanager
def as_cannot_run(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Model code may raise anything.
        raise CannotRun(f"{what} ({type(error).__name__}: {error})") from error


class Stop(Exception):
    """Raised from within a model, to skip the rest of its forward pass."""


@dataclass(frozen=True)
class Call:
    """A block's arguments after the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return first(block(hidden, *self.args, **self.kwargs))


def first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def find_blocks(model: nn.Module, matrices: Iterable[Matrix]) -> str | None:
    """The name of the decoder's list of blocks: the one that holds most of `matrices`."""
    decoder = set(getattr(model, "get_decoder", lambda: model)().modules())
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module in decoder]
    held = Counter(next((name for name in lists if m.module.startswith(f"{name}.")), None) for m in matrices)
    return next((name for name, _ in held.most_common() if name is not None), None)


def _tensors(module: nn.Module) -> list[Tensor]:
    return list(chain(module.parameters(), module.buffers()))


def shallow_copy(module: nn.Module) -> Any:
    """A copy in evaluation mode and without gradients, whose tensors share the original's memory."""
    memo = {id(t): nn.Parameter(t.data, False) if isinstance(t, nn.Parameter) else t.data for t in _tensors(module)}
    clone = copy.deepcopy(module, memo)
    for part in clone.modules():
        if hasattr(part, "_hf_hook"):  # accelerate would send inputs to where the original lives.
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(part)
    return clone.eval()


@contextmanager
def _placed(tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    homes = {tensor: tensor.data for tensor in tensors}
    try:
        for tensor, data in homes.items():
            tensor.data = data.to(device).to(dtype if dtype and data.is_floating_point() else data.dtype)
        yield
    finally:
        for tensor, data in homes.items():
            tensor.data = data


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous:
            module.forward = previous


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """No gradients or autocast; on a GPU, tensor cores for float32 and no sums in a changing order."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            stack.callback(setattr, matmul, "allow_tf32", matmul.fp32_precision == "tf32")
            matmul.allow_tf32 = True
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


class BlockModel:
    """Works on a copy: `model` itself is never changed or moved."""

    def __init__(self, model: nn.Module, list_name: str, device: torch.device) -> None:
        self.model = shallow_copy(model)
        self.device = torch.empty(0, device=device).device
        # The plain implementations take float32 and have gradients on every device.
        if self.model.config._attn_implementation not in ("sdpa", "eager"):
            self.model.set_attn_implementation("eager")
        self.model.set_experts_implementation("eager")
        self.blocks = list(self.model.get_submodule(list_name))
        self.names = [f"{list_name}.{index}" for index in range(len(self.blocks))]
        inside = {tensor for block in self.blocks for tensor in _tensors(block)}
        self._shell = [tensor for tensor in _tensors(self.model) if tensor not in inside]
        self._extra_outputs: list[int | None] = []

    def working_copy(self, index: int) -> nn.Module:
        """Block `index` in float32 on the device, free to be changed."""
        return self.duplicate(self.blocks[index])

    def duplicate(self, block: nn.Module) -> nn.Module:
        block = shallow_copy(block)
        for tensor in _tensors(block):
            tensor.data = tensor.data.to(self.device, torch.float32 if tensor.is_floating_point() else None, copy=True)
        return block

    def fits(self, dtype: torch.dtype | None) -> bool:
        """Whether the device has room for the whole model, with enough to spare for generating."""
        tensors = [t for t in _tensors(self.model) if t.device != self.device or dtype not in (None, t.dtype)]
        return sum(t.numel() * (dtype or t.dtype).itemsize for t in tensors) < 0.6 * free_bytes(self.device)

    def shell(self, dtype: torch.dtype | None = torch.float32) -> Any:
        """A context in which all but the blocks is on the device."""
        return _placed(self._shell, self.device, dtype)

    @contextmanager
    def whole(self, dtype: torch.dtype | None, resident: bool) -> Iterator[Any]:
        """The model, ready to be called. Unless `resident`, each block is on the device only while it runs."""

        def streamed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                with _placed(_tensors(block), self.device, dtype):
                    return forward(*args, **kwargs)

            return run

        with ExitStack() as stack:
            stack.enter_context(self.shell(dtype))
            for block in self.blocks:
                stack.enter_context(
                    _placed(_tensors(block), self.device, dtype)
                    if resident
                    else forward_replaced(block, streamed(block, block.forward))
                )
            yield self.model

    def check(self, ids: Tensor) -> None:
        """Raise `CannotRun` unless running the blocks apart gives the model's own logits for `ids`."""
        outputs: list[Any] = []
        with as_cannot_run(f"the model does not run on {self.device}"):
            with ExitStack() as stack:
                for block in self.blocks:
                    stack.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output)))
                model = stack.enter_context(self.whole(torch.float32, resident=False))
                expected = model(input_ids=ids.to(self.device), use_cache=False).logits
            self._extra_outputs = [None if isinstance(output, Tensor) else len(output) - 1 for output in outputs]
            with self.shell():
                hidden, calls = self.enter(ids)
                for index, call in enumerate(calls):
                    hidden = call(self.working_copy(index), hidden)
                logits = self.leave(ids, hidden)
        if not expected.isfinite().all():
            raise CannotRun("the model's logits are not finite")
        if len(outputs) != len(calls) or (logits - expected).norm() > 1e-2 * expected.norm():
            raise CannotRun("the model's blocks pass on more than their hidden states")

    def enter(self, ids: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's input, and each block's other arguments. Needs `shell`."""
        inputs, calls = [], []

        def record(hidden: Tensor, call: Call) -> Tensor:
            inputs.append(hidden)
            calls.append(call)
            if len(calls) == len(self.blocks):
                raise Stop
            return hidden

        with suppress(Stop):
            self._run_without_blocks(ids, record)
        return inputs[0], calls

    def leave(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """The logits, given the last block's output. Needs `shell`."""
        return self._run_without_blocks(ids, lambda *_: hidden).logits

    def _run_without_blocks(self, ids: Tensor, stand_in: Callable[[Tensor, Call], Tensor]) -> Any:
        def forward_for(extra: int | None) -> Callable[..., Any]:
            def forward(*args: Any, **kwargs: Any) -> Any:
                hidden = stand_in(args[0] if args else kwargs.pop("hidden_states"), Call(args[1:], kwargs))
                return hidden if extra is None else (hidden, *[None] * extra)

            return forward

        with ExitStack() as stack:
            for block, extra in zip(self.blocks, self._extra_outputs, strict=True):
                stack.enter_context(forward_replaced(block, forward_for(extra)))
            return self.model(input_ids=ids.to(self.device), use_cache=False)
