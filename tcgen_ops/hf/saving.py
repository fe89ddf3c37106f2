"""`save_pretrained` for a model with packed layers."""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from tcgen_ops.checkpoint.dialects import RECORD_KEY
from tcgen_ops.checkpoint.files import CONFIG_NAME, MODELOPT_CONFIG_NAME
from tcgen_ops.checkpoint.storage import Weight
from tcgen_ops.checkpoint.writer import new_files, write_json
from tcgen_ops.hf.manifest import Manifest
from tcgen_ops.nn import FP4GroupedLinear
from tcgen_ops.nn.experts import LoopedLinear
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.quantize import Matrix
from tcgen_ops.quantize.swap import layer_name


class PackedModel:
    """Mixed into the class of a transformers model that has packed layers.

    transformers has no hook around saving, and a method bound to the instance would be a reference cycle, which keeps
    the weights on the card after `del model`.
    """

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in transformers. The files appear once all are written, in the dialect that the model was loaded from."""
        save = super().save_pretrained  # type: ignore[misc]
        manifest = getattr(getattr(self, "hf_quantizer", None), "manifest", None)
        writes = self.should_save_on_this_rank(args[0] if args else kwargs.get("is_main_process", True))
        if manifest is not None and (getattr(self, "_tp_size", None) or 1) > 1:
            raise ValueError("each rank holds only its shard of the packed layers; save a model loaded on one rank")
        if manifest is None or not writes or getattr(self, "_hf_peft_config_loaded", False):
            return save(save_directory, *args, **kwargs)
        floors = {module.activation_bits for module in self.modules() if isinstance(module, PackedModule)}
        if len(floors) == 1:
            setattr(self.config, RECORD_KEY, {"activation_bits": floors.pop()})
        with new_files(Path(save_directory)) as staged:
            if manifest.modelopt_config is not None:
                write_json(staged / MODELOPT_CONFIG_NAME, manifest.modelopt_config)
            save(staged, *args, **kwargs | {"save_original_format": False})
            for weights in staged.glob("*.safetensors"):
                weights.chmod((staged / CONFIG_NAME).stat().st_mode)

    # transformers forbids these on quantized models, but they do no harm to packed layers.
    half = nn.Module.half
    float = nn.Module.float

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed_model, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[attr-defined]


@cache
def packed_class(cls: type) -> type:
    """It goes by the name of `cls`, which transformers looks up and writes into configs."""
    if issubclass(cls, PackedModel):
        return cls
    return type(cls.__name__, (PackedModel, cls), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})


def _new_packed_model(cls: type) -> Any:
    return object.__new__(packed_class(cls))


def checkpoint_tensors(model: PreTrainedModel, manifest: Manifest) -> dict[str, Tensor]:
    """Everything that the files hold. Layers are unpacked one at a time and leave the card at once."""
    layers: dict[str, tuple[Matrix, Any]] = {
        matrix.key: (matrix, model.get_submodule(layer_name(matrix))) for matrix in manifest.bindings
    }
    for matrix, layer in layers.values():
        if not (hasattr(layer, "quantized_weight") or isinstance(layer, LoopedLinear)) or hasattr(layer, "base_layer"):
            raise ValueError(
                f"{matrix.module} is now a {type(layer).__module__}.{type(layer).__name__}, which the checkpoint "
                "cannot hold; save an adapter with the PEFT model's save_pretrained"
            )

    @lru_cache(maxsize=2)
    def all_experts(key: str) -> Weight:
        return layers[key][1].quantized_weight().to("cpu")

    def weight_of(matrix: Matrix) -> Weight:
        layer = layers[matrix.key][1]
        if matrix.expert is None:
            return layer.quantized_weight()
        if not isinstance(layer, FP4GroupedLinear):
            return layer[matrix.expert].quantized_weight()
        start = matrix.expert * matrix.out_features
        return all_experts(matrix.key).take_rows(slice(start, start + matrix.out_features))

    dense = _dense_state(model, {module for _, layer in layers.values() for module in layer.modules()})
    dense |= {
        m.bias_key: layer.bias.detach() for m, layer in layers.values() if getattr(layer, "bias", None) is not None
    }
    tensors = revert_weight_conversion(model, dense)
    for binding in dict.fromkeys(manifest.bindings.values()):
        manifest.write(binding, weight_of, tensors)
    return tensors | manifest.carried


def _dense_state(model: PreTrainedModel, packed: set[nn.Module]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in packed:
            with align_module_device(module):  # Brings offloaded weights back for the while.
                own: dict[str, Tensor] = {}
                module._save_to_state_dict(own, f"{name}." if name else "", keep_vars=False)
                offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
                state |= {key: tensor.cpu() for key, tensor in own.items()} if offloaded else own
    for key, source in model.all_tied_weights_keys.items():
        if key in state and source in state and state[key].equal(state[source].to(state[key].device)):
            del state[key]
    return state
