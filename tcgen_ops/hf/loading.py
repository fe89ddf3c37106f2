"""`from_pretrained`: an FP4 checkpoint of any dialect as a transformers model whose layers stay packed."""

import copy
import os
from typing import Any

from transformers import PreTrainedModel

from tcgen_ops.checkpoint.files import locate
from tcgen_ops.checkpoint.reader import Checkpoint
from tcgen_ops.hf import models
from tcgen_ops.hf.generation import optimize
from tcgen_ops.hf.quantizer import FP4Config
from tcgen_ops.hf.sources import PackedSource, Source
from tcgen_ops.nn.packed import check_activation_bits

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")


class _FromCheckpoint(FP4Config):
    """Leads transformers to our quantizer, whatever the files' `quant_method`, without touching its registry."""

    def __init__(self, checkpoint: Checkpoint, floor: int | None) -> None:
        super().__init__()
        self._checkpoint: Checkpoint | None = checkpoint
        self._floor = floor

    def __deepcopy__(self, memo: Any) -> "_FromCheckpoint":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}

    def source(self, model: PreTrainedModel, conversions: list[Any], paths: list[str] | None) -> Source:
        checkpoint, self._checkpoint = self._checkpoint, None  # The model keeps this object, but not the open files.
        assert checkpoint is not None
        return PackedSource(model, conversions, checkpoint, self._floor)


def from_pretrained(name_or_folder: str | os.PathLike[str], activation_bits: int | None = None, **kwargs: Any) -> Any:
    """Load an FP4 checkpoint into the class that its config names. Other arguments are transformers'.

    `activation_bits` replaces the floor that the checkpoint declares. A damaged or unsupported checkpoint raises
    `CheckpointError`, which names the file and the tensor. A model that generates comes back optimized: see `optimize`.
    """
    if activation_bits is not None:
        check_activation_bits(activation_bits)
    for refused in ("quantization_config", "state_dict", "variant", "gguf_file"):
        if kwargs.pop(refused, None) is not None:
            raise ValueError(f"tcgen_ops.from_pretrained reads a finished FP4 checkpoint, and takes no {refused}")
    folder = locate(name_or_folder, **{key: kwargs.pop(key) for key in _HUB_OPTIONS if key in kwargs})
    checkpoint = Checkpoint(folder)
    options: dict[str, Any] = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    options |= {"trust_remote_code": bool(kwargs.pop("trust_remote_code", False)), "use_safetensors": True}
    if (given := kwargs.pop("config", None)) is None:
        config, kwargs = models.read_config(folder, options["trust_remote_code"], **kwargs)
    else:
        config = copy.deepcopy(given)
    models.forget_quantization(config)
    vars(config).pop("transformers_weights", None)  # It would name other files than those just checked.
    options["quantization_config"] = _FromCheckpoint(checkpoint, activation_bits)
    try:
        loaded = models.load(config, folder, config=config, **kwargs | options)
    except Exception:
        models.skeleton(config, folder, options["trust_remote_code"])  # Names the config, if that is at fault.
        raise
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    if model.can_generate():
        optimize(model)
    return loaded
