"""Quantizes a checkpoint into a new one, holding only a few layers at a time."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.conversion_mapping import get_model_conversion_mapping

from tcgen_ops.checkpoint import CheckpointError, writer
from tcgen_ops.checkpoint.dialects import RECORD_KEY, find_quantization_config
from tcgen_ops.checkpoint.files import ADAPTER_CONFIG_NAME, CONFIG_NAME, TensorFiles, locate, read_json
from tcgen_ops.checkpoint.validation import check_finite
from tcgen_ops.formats import Format, get_format
from tcgen_ops.hf import models
from tcgen_ops.hf.names import check_dense
from tcgen_ops.hf.plan import Plan
from tcgen_ops.hf.running import load_tokenizer
from tcgen_ops.nn.packed import check_activation_bits
from tcgen_ops.quantize import Calibrated, Matrix, Method, methods
from tcgen_ops.quantize.calibration import journal
from tcgen_ops.quantize.calibration.text import Text


@dataclass(frozen=True)
class Written:
    folder: Path
    matrices: int
    source_bytes: int
    written_bytes: int
    skipped: dict[str, str]
    """The layers left alone, each with the reason."""


def quantize_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str | Format = "nvfp4",
    activation_bits: int = 4,
    ignore: Iterable[str] | None = None,
    *,
    method: str | Method | None = None,
    calibration: Text | None = None,
    quantize_head: bool = False,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    shard_bytes: int = writer.SHARD_BYTES,
    progress: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Written:
    """Write the hub model or folder `source` to the folder `out` as a compressed-tensors checkpoint."""
    format, method, out = get_format(format), methods.choose_method(method, calibration), Path(out).expanduser()
    check_activation_bits(activation_bits)
    if Path(source).expanduser().exists() and Path(source).expanduser().resolve().is_relative_to(out.resolve()):
        raise ValueError(f"writing to {out} would replace the source, {source}; choose another folder")
    steps = out.resolve().with_name(f".{out.resolve().name}.calibration")
    if isinstance(method, Calibrated):
        method = replace(method, resume_folder=method.resume_folder or steps, progress=progress and method.progress)
        progress = False  # It shows its own.
    with writer.new_folder(out, overwrite) as staged:
        folder = locate(source, weights=False, revision=revision)
        config = read_json(folder / CONFIG_NAME)
        if (folder / ADAPTER_CONFIG_NAME).exists():
            raise CheckpointError(
                f"{source} holds an adapter beside the model, which would be lost; "
                f"merge it first, or remove {ADAPTER_CONFIG_NAME} to quantize the model without it"
            )
        if find_quantization_config(config):
            raise CheckpointError(f"{source} is already quantized: its {CONFIG_NAME} has a quantization_config")
        folder = locate(source, revision=revision)
        files = TensorFiles.in_folder(folder)
        model = models.skeleton(models.read_config(folder, trust_remote_code)[0], folder, trust_remote_code)
        plan = Plan.for_files(model, get_model_conversion_mapping(model), files, format, ignore or (), quantize_head)
        check_dense(plan.names, folder)

        if isinstance(method, Calibrated) and method.text is not None and method.tokenizer is None:
            method = replace(method, tokenizer=load_tokenizer(folder, trust_remote_code))

        shards = writer.ShardWriter(staged, shard_bytes)
        matrices = plan.selection.matrices
        total = sum(matrix.out_features * matrix.in_features for matrix in matrices)
        changed: dict[str, Tensor] = {}
        input_scales: dict[Matrix, Tensor] = {}
        with tqdm(total=total, desc="Quantizing", unit=" weights", unit_scale=True, disable=not progress) as bar:
            for result in methods.run(method, plan.job(files, lambda _: torch.device(device))):
                tensors: dict[str, Tensor] = {}
                for binding in dict.fromkeys(plan.manifest.bindings[matrix] for matrix in result.weights):
                    plan.manifest.write(binding, result.weights.__getitem__, tensors)
                shards.add(tensors)
                changed |= {plan.file_key(key): value.cpu() for key, value in result.tensors.items()}
                input_scales |= result.input_scales
                bar.update(sum(matrix.out_features * matrix.in_features for matrix in result.weights))
        manifest = plan.finish(activation_bits, input_scales)
        shards.add(manifest.carried)
        for key, entry in files.entries.items():
            if key not in plan.consumed:
                tensor = changed[key].to(entry.dtype).reshape(entry.shape) if key in changed else files.read(key)
                check_finite(tensor, files.where(key))
                shards.add({key: tensor})
        shards.finish()

        writer.copy_companions(folder, staged)
        config |= {
            "quantization_config": manifest.quantization_config,
            RECORD_KEY: {"activation_bits": activation_bits},
        }
        if plan.tied_head:
            for holder in (config, config.get("text_config") or {}):
                holder["tie_word_embeddings"] = False
        writer.write_json(staged / CONFIG_NAME, config)
    journal.discard(steps)
    source_bytes = sum(entry.nbytes for entry in files.entries.values())
    return Written(out, len(matrices), source_bytes, shards.total_bytes, plan.selection.skipped)
