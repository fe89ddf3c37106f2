"""Keeps each finished step of a calibration on disk, so that an interrupted one can go on."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Step = TypeVar("Step")
_SUFFIX = ".step"


def fingerprint(model: nn.Module, text: Tensor, *settings: Any) -> str:
    """Changes with anything that the result depends on, this code too."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    for tensor in (text, *model.state_dict().values()):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


class Journal:
    """Steps are nests of CPU tensors. With no folder nothing is kept."""

    def __init__(self, folder: Path | None, key: str = "") -> None:
        self._folder, self._key = folder, key

    def is_begun(self) -> bool:
        return self._folder is not None and any(self._folder.glob(self._path("*").name))

    def read(self, name: str) -> Any:
        if self._folder is None or not self._path(name).exists():
            return None
        return torch.load(self._path(name), weights_only=True)

    def write(self, name: str, step: Any) -> None:
        if self._folder is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._path("unfinished")
        try:
            with unfinished.open("wb") as file:
                torch.save(step, file)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._path(name))
        except (OSError, RuntimeError) as error:  # torch hides a full disk behind a RuntimeError.
            raise OSError(f"could not write to {self._folder}: {error.__context__ or error}") from error
        finally:
            unfinished.unlink(missing_ok=True)

    def step(self, name: str, compute: Callable[[], Step]) -> Step:
        if (step := self.read(name)) is None:
            self.write(name, step := compute())
        return step

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{self._key}.{name}{_SUFFIX}"


def discard(folder: Path) -> None:
    """Removes the steps of every calibration in `folder`, and the folder if it holds nothing else."""
    for path in folder.glob(f"*{_SUFFIX}"):
        path.unlink()
    with suppress(OSError):
        folder.rmdir()
