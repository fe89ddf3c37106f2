"""Writes checkpoint folders: shard by shard, and whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tcgen_ops.checkpoint.files import COMPANION_PATTERNS, CONFIG_NAME, INDEX_NAME, MODELOPT_CONFIG_NAME, WEIGHTS_NAME

SHARD_BYTES = 2 * 10**9
_PREVIOUS = "previous"


class ShardWriter:
    """Takes tensors one by one and holds at most one shard of them."""

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.total_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors that belong in one shard, such as a layer's codes and scales."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + nbytes > self._shard_bytes:
            self._flush()
        # Copies, since a file cannot hold views of one storage, and so that the source's file can close.
        self._pending |= {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        self._pending_bytes += nbytes
        self.total_bytes += nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._shards, 1):
            name = WEIGHTS_NAME if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"
            (self._folder / f"{number}.shard").rename(self._folder / name)
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX_NAME, index)

    def _flush(self) -> None:
        self._shards.append(list(self._pending))
        path = self._folder / f"{len(self._shards)}.shard"
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes its files private.
        self._pending, self._pending_bytes = {}, 0


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def copy_companions(source: Path, folder: Path) -> None:
    """Copy the tokenizer, configs and the like, but nothing that describes the source's weights."""
    for pattern in (*COMPANION_PATTERNS, "additional_chat_templates/*.jinja"):
        for path in source.glob(pattern):
            if path.is_file() and not (path.name.startswith(".") or path.name.endswith(".index.json")):
                target = folder / path.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)


@contextmanager
def new_folder(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder that becomes `out` if the block succeeds."""
    out = out.resolve()
    with _workspace(out.with_name(f".{out.name}.partial"), out) as staged:
        _check_replaceable(out, overwrite)
        yield staged
        _sync(staged)
        _check_replaceable(out, overwrite)
        if out.exists():
            out.rename(staged.parents[1] / _PREVIOUS)
        staged.rename(out)


@contextmanager
def new_files(out: Path) -> Iterator[Path]:
    """Yields an empty folder whose files move into `out` if the block succeeds, in place of an earlier model's."""
    out = out.resolve()
    with _workspace(out / ".partial", out) as staged:
        yield staged
        _sync(staged)
        names = {path.name for path in staged.iterdir()}
        if INDEX_NAME in names:  # Killed halfway, a mix of old and new shards must not pass for a model.
            (out / CONFIG_NAME).unlink(missing_ok=True)
        for name in names - {CONFIG_NAME}:
            (staged / name).replace(out / name)
        if names & {WEIGHTS_NAME, INDEX_NAME}:
            for pattern in (WEIGHTS_NAME, INDEX_NAME, "model-?????-of-?????.safetensors", MODELOPT_CONFIG_NAME):
                for stale in [path for path in out.glob(pattern) if path.name not in names]:
                    stale.unlink()
        if CONFIG_NAME in names:
            (staged / CONFIG_NAME).replace(out / CONFIG_NAME)


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{out} already exists; choose another folder, or replace it with --overwrite")
    if not (out / CONFIG_NAME).is_file():
        raise FileExistsError(f"{out} is not a model folder (it has no {CONFIG_NAME}), so it will not be replaced")


@contextmanager
def _workspace(root: Path, out: Path) -> Iterator[Path]:
    """An empty folder, named like `out`, under `root`. A later run clears what a killed one left there."""
    created = [folder for folder in root.parents if not folder.exists()]
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another process is writing {out}") from None
    try:
        with lock:
            _restore_previous(root, out)
            for left in ("files", _PREVIOUS):
                shutil.rmtree(root / left, ignore_errors=True)
            (staged := root / "files" / out.name).mkdir(parents=True)
            yield staged
    except SafetensorError as error:
        raise OSError(f"could not write {out}: {error}") from error
    finally:
        _restore_previous(root, out)
        shutil.rmtree(root, ignore_errors=True)
        with suppress(OSError):  # They are not empty after a success.
            for folder in created:
                folder.rmdir()


def _restore_previous(root: Path, out: Path) -> None:
    """Undoes a replacement that stopped between its two renames."""
    if (root / _PREVIOUS).exists() and (root / "files" / out.name).exists() and not out.exists():
        (root / _PREVIOUS).rename(out)


def _sync(folder: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
