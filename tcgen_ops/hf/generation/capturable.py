"""Finds out whether a graph can hold a forward pass. A capture that fails half-way can leave torch unusable."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class NotCapturable(Exception):
    pass


class ConstantsOnDevice(TorchFunctionMode):
    """Has a kernel write `torch.tensor(number, device=...)`, which transformers' masks copy from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        if func is Tensor.tolist:  # On a CPU this one calls no operator.
            raise NotCapturable("it reads a tensor on the host (tolist)")
        return func(*args, **kwargs or {})


class HostWatch(TorchDispatchMode):
    """Raises at the first operator that waits for the device, or that moves data between it and the host."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        shape_varies = torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:
            shape_varies = any(index.dtype == torch.bool for index in tensors[1:])
        if shape_varies or torch.Tag.data_dependent_output in func.tags:
            raise NotCapturable(f"it reads a tensor on the host ({func})")
        result = func(*args, **kwargs or {})
        # Kernels take a number on the host by value. Only a copy would read it later.
        copies = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        tensors += [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        devices = {x.device for x in tensors if copies or x.dim()}
        if len(devices) > 1 or (func is torch.ops.aten.lift_fresh.default and not result.is_cpu):
            raise NotCapturable(f"it copies between the host and the device ({func})")
        return result
