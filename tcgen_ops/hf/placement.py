"""Builds packed layers where transformers' device map or tensor-parallel plan wants them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from accelerate.utils import align_module_device, send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.storage import Weight
from tcgen_ops.hf.parallel import Sharding
from tcgen_ops.nn import FP8Linear
from tcgen_ops.nn.experts import LoopedLinear
from tcgen_ops.nn.fp8 import FP8Weight
from tcgen_ops.nn.transforms import Step, Transform
from tcgen_ops.quantize import Matrix
from tcgen_ops.quantize.swap import install, packed_layer

logger = logging.getLogger(__name__)

# A one-element buffer that stands for a packed layer while transformers loads. It is reported at the layer's size, so
# that device maps are fair, and transformers and accelerate move it to the device on which the layer is to run.
_MARKER = "packed_weights"


class Placement:
    def __init__(self, model: PreTrainedModel, bits_per_weight: Mapping[Matrix, float]) -> None:
        self._model = model
        self._originals = dict(model.named_modules(remove_duplicate=False))
        self.marked_bytes: Counter[str] = Counter()
        for matrix, bits in bits_per_weight.items():
            self.marked_bytes[f"{matrix.module}.{_MARKER}"] += int(matrix.out_features * matrix.in_features * bits / 8)
        for name in {matrix.module for matrix in bits_per_weight}:
            marker = torch.empty(1, dtype=torch.uint8, device="meta")
            self._originals[name].register_buffer(_MARKER, marker, persistent=False)
        self._layers: dict[Matrix, nn.Module] = {}
        self._transforms: dict[tuple[Tensor, torch.device], Transform] = {}

    @cached_property
    def _sharding(self) -> Sharding | None:
        return Sharding.of(self._model)

    def device_of(self, module_name: str) -> torch.device:
        """Where a module runs; the CPU for one without packed weights."""
        marker = getattr(self._originals[module_name], _MARKER, None)
        return torch.device("cpu") if marker is None else marker.device

    def add(
        self,
        matrices: Sequence[Matrix],
        weights: Sequence[Weight],
        activation_bits: int,
        steps: Sequence[list[Step]] = (),
    ) -> None:
        """Make the layer for one parameter. `weights` has all its rows in one weight, or a weight for each matrix."""
        first = matrices[0]
        original = self._originals[first.module]
        with align_module_device(original):
            bias = getattr(original, first.bias_key.rpartition(".")[2], None)
        device, dtype = self.device_of(first.module), getattr(original, first.parameter).dtype
        steps = steps or [[]]
        if sharding := self._sharding:
            weights, bias, steps = sharding.take(matrices, weights, bias, steps)

        def build(held: Sequence[Matrix], weight: Weight, bias: Any, steps: list[Step]) -> nn.Module:
            layer: nn.Module
            if isinstance(weight, FP8Weight):
                layer = FP8Linear(weight, bias, dtype)
            else:
                layer = packed_layer(held, weight, bias, dtype, activation_bits)
            if self._is_offloaded(first.module):
                add_hook_to_module(layer.cpu(), Offload(device))
            self._attach(layer, steps, device)
            return layer

        if first.expert is None or (len(weights) == 1 and not isinstance(weights[0], FP8Weight)):
            self._layers[first] = build(matrices, weights[0], bias, steps[0])
        elif bias is None:
            plain = [replace(first, expert=None)]
            self._layers[first] = LoopedLinear(build(plain, w, None, s) for w, s in zip(weights, steps, strict=True))
        else:
            raise CheckpointError(f"{first.module}: experts with biases need one FP4 format and no input factors")

    def install(self, dense_steps: Mapping[str, list[Step]] | None = None) -> None:
        model, sharding = self._model, self._sharding
        names = list(dict.fromkeys(matrix.module for matrix in self._layers))
        # On several devices accelerate moves each module's inputs. Only the modules about to be replaced know where to.
        hooked = [name for name in names if hasattr(self._originals[name], "_hf_hook")]
        hooks = {name: AlignDevicesHook(self.device_of(name)) for name in hooked if not self._is_offloaded(name)}
        install(model, self._layers)
        for name in names:
            if name in hooks:
                add_hook_to_module(model.get_submodule(name), hooks[name])
            if sharding:
                sharding.connect(name)
        for name, steps in (dense_steps or {}).items():
            if sharding:
                raise ValueError(
                    f"{name} is unquantized and has a transform, which tensor parallelism does not support"
                )
            layer: Any = model.get_submodule(name)
            self._attach(layer, steps, torch.device("cpu") if layer.weight.is_meta else layer.weight.device)
        if any(self._mapped_to(name) == "disk" for name in names):
            logger.warning("packed layers that the device map sends to disk are held in CPU memory")

    def _attach(self, layer: nn.Module, steps: list[Step], device: torch.device) -> None:
        for step in steps:
            if (key := (step.factor, device)) not in self._transforms:
                self._transforms[key] = Transform(step.factor.to(device))
            self._transforms[key].attach(layer, step.on_output)

    def _mapped_to(self, name: str) -> Any:
        device_map = getattr(self._model, "hf_device_map", None) or {}
        holders = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
        return device_map[max(holders, key=len)] if holders else None

    def _is_offloaded(self, name: str) -> bool:
        return self._mapped_to(name) in ("cpu", "disk") and self.device_of(name).type != "cpu"


class Offload(ModelHook):
    """Lends a packed layer's tensors to `device` for each call.

    accelerate's own hook would leave them there for good: it offloads only what is in a state dict under its own name.
    """

    def __init__(self, device: torch.device) -> None:
        self.execution_device = device
        self._home: list[tuple[dict[str, Any], str, Tensor]] = []

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.post_forward(module, None)  # In case the last call raised.
        held: tuple[dict[str, Any], ...] = module._buffers, module._parameters
        self._home = [(tensors, name, t) for tensors in held for name, t in tensors.items() if t is not None]
        for tensors, name, tensor in self._home:
            tensors[name] = tensor.to(self.execution_device)
        return send_to_device((args, kwargs), self.execution_device)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for tensors, name, tensor in self._home:
            tensors[name] = tensor
        self._home = []
        return output
