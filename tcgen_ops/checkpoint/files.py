"""Finds a checkpoint's files and reads tensors from them, one at a time."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
MODELOPT_CONFIG_NAME = "hf_quant_config.json"
# Configs, tokenizers, chat templates, model code and terms of use: everything that belongs beside the weights.
COMPANION_PATTERNS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or uses something that is not supported."""


@dataclass(frozen=True)
class Entry:
    """What a header says about one tensor."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


class TensorFiles:
    """The tensors of a set of weight files. Opening reads only the headers."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        # Pages of a mapped file count as this process's memory for as long as it is open.
        self._open = lru_cache(maxsize=3)(_open)
        for path in map(Path, paths):
            file = self._open(path)
            if isinstance(file, dict):
                found = {key: Entry(path, tensor.dtype, tuple(tensor.shape)) for key, tensor in file.items()}
            else:
                found = {key: _entry(path, key, file.get_slice(key)) for key in file.keys()}  # noqa: SIM118
                self.metadata |= file.metadata() or {}
            for key in sorted(found.keys() & self.entries.keys()):
                if not self._repeats_one_scale(key, file):
                    raise CheckpointError(f"{self.where(key)} is also in {path.name}")
            self.entries |= found

    @classmethod
    def in_folder(cls, folder: Path) -> "TensorFiles":
        """The files that transformers would read, and no others."""
        if (folder / WEIGHTS_NAME).exists():
            return cls([folder / WEIGHTS_NAME])
        if not (folder / INDEX_NAME).exists():
            raise FileNotFoundError(f"{folder} has no {WEIGHTS_NAME} or {INDEX_NAME}; pickled weights are not read")
        weight_map = _weight_map(folder)
        files = cls(folder / name for name in sorted(set(weight_map.values())))
        if lost := next((key for key in weight_map if key not in files.entries), None):
            raise CheckpointError(f"{folder / weight_map[lost]}: {lost} is listed in {INDEX_NAME} but is missing")
        return files

    def read(self, key: str) -> Tensor:
        """A CPU tensor that may be backed by the file: copy it before keeping it."""
        return _tensor(self._open(self.entries[key].path), key)

    def where(self, key: str) -> str:
        """How errors name a tensor."""
        return f"{self.entries[key].path}: {key}"

    def _repeats_one_scale(self, key: str, file: Any) -> bool:
        """transformers joins q, k and v shard by shard as it saves, so their shared scale may end up in two."""
        if not key.endswith("_global_scale"):
            return False
        return len(torch.cat([t.float().flatten() for t in (self.read(key), _tensor(file, key))]).unique()) == 1


def _tensor(file: Any, key: str) -> Tensor:
    return file[key] if isinstance(file, dict) else file.get_tensor(key)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the weight file {path} is missing")
    if path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=True)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        size = path.stat().st_size  # A clone without Git LFS has about 130 bytes here.
        raise CheckpointError(f"{path} is truncated or is not a safetensors file ({size} bytes; {error})") from None


def _entry(path: Path, key: str, header: Any) -> Entry:
    if header.get_dtype() not in _DTYPES:
        raise CheckpointError(f"{path}: {key} has the unsupported dtype {header.get_dtype()}")
    return Entry(path, _DTYPES[header.get_dtype()], tuple(header.get_shape()))


def _weight_map(folder: Path) -> dict[str, str]:
    weight_map = read_json(folder / INDEX_NAME).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / INDEX_NAME} has no weight_map")
    for key, name in weight_map.items():
        # Judged by the name, not by where it leads: the hub's cache is made of links.
        if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{folder / INDEX_NAME}: {key} points outside the folder, to {name!r}")
        if not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / INDEX_NAME}: {key} points to {name!r}, which is not a safetensors file")
    return weight_map


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def locate(name: str | os.PathLike[str], subfolder: str = "", weights: bool = True, **hub_options: Any) -> Path:
    """The folder `name`, or that of the hub model `name` after fetching what is needed of it."""
    if (folder := Path(name).expanduser()).is_file():
        raise FileNotFoundError(f"{name} is a file; name the model's folder")
    if folder.exists():
        folder /= subfolder
    else:
        folder = _download(os.fspath(name), subfolder, weights, hub_options)
    if not (folder / CONFIG_NAME).is_file():
        adapter = ", only an adapter; merge that into its model first" * (folder / ADAPTER_CONFIG_NAME).exists()
        raise FileNotFoundError(f"{name} is not a model folder: it has no {CONFIG_NAME}{adapter}")
    return folder


def _download(name: str, subfolder: str, weights: bool, hub_options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: Iterable[str]) -> Path:
        inside = [PurePath(subfolder, pattern).as_posix() for pattern in patterns]
        return Path(snapshot_download(name, allow_patterns=inside, **hub_options), subfolder)

    try:
        folder = fetch([*COMPANION_PATTERNS, *([WEIGHTS_NAME] if weights else [])])
    except Exception as error:  # The hub client passes on those of its HTTP library too.
        if getattr(error, "errno", None):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name} is not a folder, and the hub did not give such a model ({cause})") from error
    if weights and (folder / INDEX_NAME).exists() and not (folder / WEIGHTS_NAME).exists():
        fetch(set(_weight_map(folder).values()))
    return folder
