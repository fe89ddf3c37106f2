"""What the fused and the graph session share: how a cache grows, and how a step runs before it is captured."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])


def lasting(function: Function) -> Function:
    """For making tensors that outlive a call: those made in inference mode could not be written outside it."""

    @wraps(function)
    def run(*args: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return function(*args)

    return cast(Function, run)


def room_for(length: int, max_length: int, batch: int) -> int:
    """A cache's capacity for `length` tokens and a few more. Limits are often far beyond what is really generated."""
    unit = max(512 // batch, 16)
    wanted = min(max_length, length + max(length // 4, min(8 * unit, 512)))
    return -(-wanted // unit) * unit


class UnroundedInputs(TorchFunctionMode):
    """Raises every layer's floor to 16 bits, in this thread.

    A layer sees only rows, and would take a step of a large batch for a prompt.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.default if isinstance(func, torch._ops.OpOverloadPacket) and "tcgen_ops" in str(func) else func
        if getattr(operator, "namespace", None) == "tcgen_ops":
            given = zip(operator._schema.arguments, args, strict=False)
            args = [16 if argument.name == "activation_bits" else value for argument, value in given]
        return func(*args, **kwargs or {})
