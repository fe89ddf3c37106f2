"""Loads the native library, which registers `torch.ops.tcgen_ops`."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PATH = Path(os.environ.get("TCGEN_OPS_LIBRARY") or Path(__file__).parents[1] / "_C.abi3.so")

try:
    torch.ops.load_library(str(PATH))
except OSError as error:
    raise ImportError(
        f"tcgen_ops cannot load its native library under torch {torch.__version__}: {error.__cause__ or error}. "
        "It needs torch 2.10 or newer; in a source checkout, build it with `pip install -e .`."
    ) from error

native = torch.ops.tcgen_ops

BUILT_CARDS = tuple(int(card) for card in native.built_cards().split())
"""The compute capabilities that the library was built for, as 90 for 9.0."""
WITH_CUDA = bool(BUILT_CARDS) and torch.version.hip is None


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether the native operators take tensors on this device. On "meta" their fake kernels do."""
    return WITH_CUDA if tensor.is_cuda else tensor.is_cpu or tensor.is_meta


def allocates(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Raises `torch.OutOfMemoryError` where a native operator ran out of memory, as the stable ABI cannot."""

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if "out of memory. tcgen_ops" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return guarded
