"""An FP4 checkpoint of any dialect as one description. The tensors decide each layer's format; configs must agree."""

import re
from collections import defaultdict
from pathlib import Path

from tcgen_ops.checkpoint.dialects import read_declared
from tcgen_ops.checkpoint.files import CONFIG_NAME, CheckpointError, TensorFiles
from tcgen_ops.checkpoint.rotations import Rotations
from tcgen_ops.checkpoint.storage import find_stored
from tcgen_ops.quantize.selection import sibling_key

INPUT_SCALES = (".input_global_scale", ".input_scale", ".input_scale_2", "._weight_act_per_tensor_scale")
# Input scales are computed for each row and the KV cache is not quantized, so these only travel with the model.
_UNUSED_SCALE = re.compile(
    r"([._](input|output)_(global_)?scale(_2)?|_act_per_tensor_scale|\.([qkv]|kv|prob)_(scale|bias|global_scale))$"
)
INPUT_FACTORS = (".pre_quant_scale", "._weight_act_pre_scale")


class Checkpoint:
    """Opening reads the configs and the headers, and raises `CheckpointError` for what they show to be wrong."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        declared = read_declared(folder)
        self.files = files = TensorFiles.in_folder(folder)
        if foreign := next((key for key in files.entries if key.endswith(".comfy_quant")), None):
            raise CheckpointError(f"{files.where(foreign)}: ComfyUI's files are not supported")
        self.stored = find_stored(files)
        fp4 = next((stored for stored in self.stored.values() if stored.format is not None), None)
        if fp4 is None:
            raise CheckpointError(
                f"{folder} holds no packed FP4 weights; quantize a 16-bit model with `tcgen quantize` or FP4Config"
            )
        if declared is None:
            raise CheckpointError(f"{files.where(fp4.keys[0])} is FP4, but {CONFIG_NAME} has no quantization_config")
        self.declared = declared
        self.rotations = Rotations(declared, files)
        self.schemes = {key: declared.scheme_of(stored.layer) for key, stored in self.stored.items()}
        for key, stored in self.stored.items():
            if (scheme := self.schemes[key]) and scheme.kind not in (None, stored.kind):
                raise CheckpointError(
                    f"{files.where(stored.keys[0])} is {stored.kind}, but {declared.path.name} says {scheme.kind}"
                )
            # Otherwise a tensor of scales cut to half its width would pass for this form.
            if stored.blocks_per_scale > 1 and not (scheme and scheme.activation_bits == 8):
                raise CheckpointError(f"{files.where(stored.keys[1])} has half the scales that NVFP4 needs")

        packed_keys = {key for stored in self.stored.values() for key in stored.entries}
        self.side_keys = self.rotations.keys | {
            key for key in files.entries if _UNUSED_SCALE.search(key) or key.endswith(INPUT_FACTORS)
        }
        """Tensors that quantization added beside the weights."""
        others = (key for key in files.entries if key not in packed_keys)
        self.shapes = {key: files.entries[key].shape for key in others} | {k: s.shape for k, s in self.stored.items()}
        """Of every tensor, with quantized ones as they would be dense."""

    def where(self, key: str) -> str:
        """How errors name one of `shapes`."""
        return self.files.where(self.stored[key].keys[0] if key in self.stored else key)

    def activation_bits(self, key: str) -> int:
        """The floor that the checkpoint declares for the matrix `key`."""
        scheme = self.schemes[key]
        return self.declared.activation_bits or (scheme.activation_bits if scheme else 16)

    def concerns(self) -> list[str]:
        """What does no harm here, but would in other engines."""
        files, found = self.files, []
        siblings: dict[tuple[str, str], dict[float, str]] = defaultdict(dict)
        for key, stored in self.stored.items():
            scheme, where = self.schemes[key], files.where(stored.keys[0])
            if scheme is None:
                found.append(f"{where} is {stored.kind}, but {self.declared.path.name} lists it as unquantized")
            if stored.kind != "nvfp4" or len(stored.shape) > 2:
                continue
            input_key = next((stored.stem + end for end in INPUT_SCALES if stored.stem + end in files.entries), None)
            if input_key is None and scheme and scheme.activation_bits == 4 and self.declared.dialect != "torchao":
                found.append(f"{where} has no input scale, which other engines need for 4-bit inputs")
            for role, scale_key in (("weight", stored.keys[2]), ("input", input_key)):
                if scale_key in files.entries and files.entries[scale_key].nbytes:
                    scale = float(files.read(scale_key).float().max())
                    siblings[sibling_key(stored.layer), role].setdefault(scale, scale_key)
                    if not 0 < scale < float("inf"):
                        found.append(f"{files.where(scale_key)} is {scale:g}, not a positive, finite number")
        for first, *others in (scales.values() for scales in siblings.values()):
            if others:
                found.append(f"{files.where(first)} differs from {others[0]}; vLLM fuses these layers under one scale")
        packed = {sibling_key(stored.layer): stored.layer for stored in self.stored.values()}
        for key in self.shapes:
            if key not in self.stored and (sibling := packed.get(sibling_key(key.removesuffix(".weight")))):
                found.append(f"{files.where(key)} is dense, but {sibling} is not; vLLM fuses these layers")
        return found
