"""A stand-in for CUDA graphs on the CPU: the same operators run again on the same memory, and no Python does."""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tcgen_ops import ops
from tcgen_ops.hf.generation import coverage
from tcgen_ops.ops import fused, graphs, grouped


class Recording(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.calls, self.overwritten = [], []
        with self:
            work()
        for tensor, before in reversed(self.overwritten):  # A capture runs nothing.
            tensor.copy_(before)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [named.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        self.overwritten += [(x.detach(), x.clone()) for x in tree_leaves(written) if x is not None]
        result = func(*args, **kwargs)
        self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


# On a GPU this is one operator. On the CPU it is a loop over offsets that the host reads.
grouped_linear = torch.library.custom_op("tests::grouped_linear", grouped.grouped_linear, mutates_args=())


@contextmanager
def graphs_on_the_cpu():
    """Lets every path of `optimize` run there."""
    capture = graphs.capture

    def either(on_gpu, on_cpu):
        return lambda x, *args: (on_gpu if x.is_cuda or torch.is_grad_enabled() else on_cpu)(x, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coverage, "DEVICE_TYPES", {"cuda", "cpu"})
        patch.setattr(graphs, "capture", lambda work, at: capture(work, at) if at.type == "cuda" else Recording(work))
        for module in ops, fused:
            patch.setattr(module, "grouped_linear", either(grouped.grouped_linear, grouped_linear))
        yield
