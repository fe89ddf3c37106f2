"""compressed-tensors' run-time rotations."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.checkpoint.dialects import Declared, target_matcher
from tcgen_ops.checkpoint.files import CheckpointError, TensorFiles
from tcgen_ops.checkpoint.validation import check_finite

_FOLDED = ("weight_input", "weight_output")
_ATTENTION = ("q_attn", "k_cache")


@dataclass(frozen=True)
class Rotation:
    scheme: str
    kind: str
    block: int | None
    """None for the layer's whole width."""
    permuted: bool
    inverse: bool
    on_output: bool


class Rotations:
    def __init__(self, declared: Declared, files: TensorFiles) -> None:
        self._path, self._files = declared.path, files
        self._rules: list[tuple[Rotation, Callable[..., int | None], Callable[..., int | None]]] = []
        try:
            schemes = ((declared.config or {}).get("transform_config") or {}).get("config_groups") or {}
            for name, scheme in schemes.items():
                self._add(name, scheme)
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise CheckpointError(f"{self._path}: transform_config is malformed ({error!r})") from error
        pattern = re.compile(rf"\.({'|'.join(map(re.escape, schemes))})_(input|output|q_attn|k_cache)\.(weight|perm)$")
        self._tensors = {key: (match[1], match[3]) for key in files.entries if (match := pattern.search(key))}
        self.keys = set(self._tensors)

    def __bool__(self) -> bool:
        return bool(self._rules)

    def of(self, names: Iterable[str], classes: Sequence[str]) -> list[Rotation]:
        """Those of a layer that goes by `names`, in the order in which the producer added them."""

        def hits(match: Callable[..., int | None]) -> bool:
            return any(match(name, classes) is not None for name in names)

        return [rotation for rotation, targets, ignore in self._rules if hits(targets) and not hits(ignore)]

    def matrix(self, rotation: Rotation, width: int) -> Tensor:
        """The normalised matrix that multiplies each block of a layer's input or output from the right."""
        size = rotation.block or width
        if width % size:
            raise CheckpointError(f"{self._path}: the rotation {rotation.scheme!r} of {size} does not divide {width}")
        matrix = self._stored(rotation, "weight", (size, size))
        if matrix is None and rotation.kind == "hadamard" and size.bit_count() == 1:
            matrix = torch.ones(1, 1, device="cpu")
            while len(matrix) < size:
                matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        order = self._stored(rotation, "perm", (size,)) if rotation.permuted else slice(None)
        if matrix is None or order is None:
            raise CheckpointError(f"{self._path}: the files lack the {size} x {size} rotation {rotation.scheme!r}")
        matrix = matrix.float()[order][:, order] / size**0.5
        return matrix.T if rotation.inverse else matrix

    def _stored(self, rotation: Rotation, part: str, shape: tuple[int, ...]) -> Tensor | None:
        """Layers of one width share a tensor, which is stored once, under any of them."""
        for key, role in self._tensors.items():
            if role == (rotation.scheme, part) and self._files.entries[key].shape == shape:
                tensor = self._files.read(key)
                check_finite(tensor, self._files.where(key))
                if not tensor.any() or (part == "perm" and sorted(tensor.tolist()) != list(range(shape[0]))):
                    raise CheckpointError(f"{self._files.where(key)} is not part of a rotation")
                return tensor
        return None

    def _add(self, name: str, scheme: dict[str, Any]) -> None:
        steps = [step for step in scheme["apply"] if step["location"] not in _FOLDED]
        if steps and scheme["type"] not in ("hadamard", "random-hadamard"):
            raise CheckpointError(f"{self._path}: run-time transforms of type {scheme['type']!r} are not supported")
        block = scheme.get("head_dim")
        if block is not None and (not isinstance(block, int) or block < 1):
            raise CheckpointError(f"{self._path}: the rotation {name!r} has the head_dim {block!r}")
        # One rotation of both queries and keys cancels in their product, since the cache is not quantized.
        queries, keys = ([step | {"location": None} for step in steps if step["location"] == at] for at in _ATTENTION)
        if queries != keys:
            raise CheckpointError(f"{self._path}: q_attn and k_cache transforms that do not cancel are not supported")
        for step in steps:
            if step["location"] in ("input", "output"):
                flags = bool(scheme.get("randomize")), bool(step.get("inverse")), step["location"] == "output"
                matchers = target_matcher(step["targets"]), target_matcher(step.get("ignore") or ())
                self._rules.append((Rotation(name, scheme["type"], block, *flags), *matchers))
            elif step["location"] not in _ATTENTION:
                raise CheckpointError(f"{self._path}: transforms at {step['location']!r} are not supported")
