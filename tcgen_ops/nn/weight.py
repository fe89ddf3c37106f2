"""The `weight` attribute of a packed layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_READ_ONLY = (
    "an FP4 layer's weight is read-only: it is decoded from packed codes. "
    "Change layer.dequantize() and quantize the result again."
)


class ReadOnlyWeight(Tensor):
    """Has a shape, dtype and device at no cost, is decoded when computed with, and refuses writes.

    Model code reads `layer.weight.dtype` on every forward, and a write into a decoded copy would be lost silently.
    """

    _decode: Callable[[], Tensor]
    _is_hf_initialized = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["ReadOnlyWeight"],
        decode: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "ReadOnlyWeight":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._decode = decode
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.is_write and isinstance(given.get(argument.name), cls):
                raise RuntimeError(_READ_ONLY)

        def run() -> Any:
            plain_args, plain_kwargs = tree_map_only(cls, lambda weight: weight._decode(), (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        result = run()
        if func.is_view and isinstance(result, Tensor):
            return cls(lambda: result, tuple(result.shape), result.dtype, result.device)
        return result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"ReadOnlyWeight({self._decode()!r})"


def dtype_after(fn: Callable[[Tensor], Tensor], packed: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype that a packed layer reports after `Module._apply(fn)`."""
    # Module.type() converts integer buffers as well.
    if fn(packed.new_empty(0)).dtype != packed.dtype:
        raise TypeError("type() would convert an FP4 layer's packed bytes; use to(dtype)")
    return fn(packed.new_empty(0, dtype=dtype)).dtype
