"""Ties the tensors of a checkpoint to the matrices of a model.

transformers renames, splits, joins and stacks tensors while it loads them. Its operations would ruin packed bytes,
but they only move whole rows. So they are run on row numbers, which tells where each row of a file goes.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.quantize import Matrix
from tcgen_ops.quantize.selection import matrices_of

_ROLES = {
    **dict.fromkeys(("gate_proj", "w1", "fc1"), "gate_proj"),
    **dict.fromkeys(("up_proj", "w3", "fc3"), "up_proj"),
    **dict.fromkeys(("down_proj", "w2", "fc2"), "down_proj"),
    "gate_up_proj": "gate_up_proj",
}
_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_ROLES)})\.weight")
# Speech models put this in place of masked frames. Published ones leave it out, and transformers initialises it.
_TRAINING_ONLY = r"\bmasked_spec_embed$"


class NotRowWise(CheckpointError):
    """A matrix cannot be made from packed tensors by moving rows alone."""


@dataclass(frozen=True)
class Piece:
    """A matrix in a checkpoint: a tensor, or one expert's part of a stacked tensor."""

    key: str
    rows: int
    expert: int | None = None
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Binding:
    """The rows of `pieces`, one after another, make up the matrices in `rows`."""

    pieces: tuple[Piece, ...]
    rows: dict[Matrix, Tensor | None]
    """Which of the rows each matrix takes; None for all of them, in order."""


class Names:
    """`shapes` has the checkpoint's tensors; those in `packed` are `[..., out_features, in_features]` regardless."""

    def __init__(
        self,
        model: PreTrainedModel,
        conversions: Iterable[Any],
        shapes: Mapping[str, tuple[int, ...]],
        packed: Iterable[str] = (),
        where: Callable[[str], str] = str,
    ) -> None:
        self.model = model
        self.shapes = shapes
        self.state = model.state_dict()
        self.sources: dict[str, list[str]] = defaultdict(list)
        """For each parameter or buffer of the model, the tensors that it is made from."""
        self.unused: dict[str, str] = {}
        """The tensors that the model has no place for, each with what it would be called there."""
        self.where = where
        self.packed = set(packed)
        self._experts: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        self._expert_keys: set[str] = set()
        self._converters: dict[str, tuple[WeightConverter, str, str]] = {}
        conversions = copy.deepcopy(list(conversions))
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        converters = [c for c in conversions if isinstance(c, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(shapes, key=dot_natural_key):
            target, pattern = self._rename(key, self._renamings, converters)
            if target not in self.state and key in self.state:
                target, pattern = key, None
            if self._add_expert(key, target):
                continue
            if target not in self.state:
                self.unused[key] = target
            elif pattern is None:
                self.sources[target].append(key)
            else:
                converter = by_pattern[pattern]
                self._converters[key] = converter, pattern, target
                first, *others = converter.target_patterns
                for each in (target, *(target.replace(first, other) for other in others)):
                    self.sources[each].append(key)
        self.sources = dict(self.sources)

    def is_copied(self, key: str) -> bool:
        """Whether the tensor `key` reaches the model whole and unchanged."""
        return key not in self._converters and key not in self._expert_keys

    def module_name(self, layer: str) -> str:
        """What the model calls the layer that the checkpoint calls `layer`."""
        return self._rename(f"{layer}.weight", self._renamings, [])[0].removesuffix(".weight")

    def bind(self, matrix: Matrix, neighbours: Mapping[tuple[str, int | None], Matrix]) -> Binding:
        """`neighbours` has, by key and expert, every matrix that may be made from the same tensors."""
        if matrix.expert is not None and not any(len(self.shapes[key]) == 3 for key in self.sources[matrix.key][:1]):
            return self._bind_expert(matrix)
        keys = self.sources[matrix.key]
        converter = self._converters[keys[0]][0] if keys[0] in self._converters else None
        flips = converter is not None and all(isinstance(op, Transpose) for op in converter.operations)
        if converter is None or flips:
            if flips and getattr(converter.operations[0], "check_dims", False):  # type: ignore[union-attr]
                flips = self.shapes[keys[0]] != tuple(self.state[matrix.key].shape)
            piece = self._piece(keys[0], matrix, matrix.transposed != flips)
            return self._checked(Binding((piece,), {matrix: None}))
        pieces = tuple(self._piece(key, matrix, matrix.transposed) for key in keys)
        rows: dict[Matrix, Tensor | None] = {}
        for target, numbers in self._trace(pieces, matrix).items():
            if (target, matrix.expert) not in neighbours:
                raise NotRowWise(f"{keys[0]} also holds {target}, which is not quantized")
            rows[neighbours[target, matrix.expert]] = numbers
        return self._checked(Binding(pieces, rows))

    def expert_binding(self, matrix: Matrix, keys: Sequence[str]) -> Binding:
        """For an expert with tensors of its own: one, or a gate and an up projection."""
        pieces = tuple(Piece(key, matrix.out_features // len(keys)) for key in keys)
        rows = None
        if len(keys) == 2 and not getattr(self.model.get_submodule(matrix.module), "is_concatenated", True):
            rows = torch.arange(matrix.out_features, device="cpu").view(2, -1).T.flatten()
        return Binding(pieces, {matrix: rows})

    def _rename(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self.model.base_model_prefix, self.state)

    def _add_expert(self, key: str, target: str) -> bool:
        if not (match := _ONE_EXPERT.fullmatch(key)):
            return False
        role, candidates = _ROLES[match[3]], [target]
        if target not in self.state:
            # Models whose own files stack their experts have no converter for the files of tools that do not.
            stacks = [f"{match[1]}.{name}" for name in ([role] if role == "down_proj" else ["gate_up_proj", "up_proj"])]
            candidates = [self._rename(stack, self._renamings, [])[0] for stack in stacks] + stacks
        stack = next((name for name in candidates if name in self.state and self.state[name].dim() == 3), None)
        if stack is None:
            return False
        self.sources[stack].append(key)
        self._experts[stack, int(match[2])][role] = key
        self._expert_keys.add(key)
        return True

    def _bind_expert(self, matrix: Matrix) -> Binding:
        assert matrix.expert is not None
        found = self._experts.get((matrix.key, matrix.expert), {})
        roles = (
            ["gate_proj", "up_proj"] if matrix.parameter not in found and matrix.parameter == "gate_up_proj" else None
        )
        if missing := [role for role in roles or [matrix.parameter] if role not in found]:
            beside = self.where(self.sources[matrix.key][0])
            raise CheckpointError(f"{beside} is there, but {matrix.module}.{matrix.expert}.{missing[0]} is missing")
        binding = self.expert_binding(matrix, [found[role] for role in roles or [matrix.parameter]])
        for piece in binding.pieces:
            if self.shapes[piece.key] != (piece.rows, matrix.in_features):
                raise self._misshapen(piece.key, matrix)
        return binding

    def _piece(self, key: str, matrix: Matrix, transposed: bool) -> Piece:
        transposed = transposed and key not in self.packed
        shape, stack = self.shapes[key], tuple(self.state[matrix.key].shape[:-2])
        if len(shape) < 2 or shape[:-2] != stack or shape[-2 if transposed else -1] != matrix.in_features:
            raise self._misshapen(key, matrix)
        return Piece(key, shape[-1 if transposed else -2], matrix.expert, transposed)

    def _trace(self, pieces: Sequence[Piece], matrix: Matrix) -> dict[str, Tensor]:
        converter, _, first_target = self._converters[pieces[0].key]
        converter = copy.deepcopy(converter)
        shape = [1] * (matrix.expert is not None) + ([1, -1] if matrix.transposed else [-1, 1])
        sizes = [piece.rows for piece in pieces]
        for piece, numbers in zip(pieces, torch.arange(sum(sizes), device="cpu").split(sizes), strict=True):
            converter.add_tensor(first_target, piece.key, self._converters[piece.key][1], numbers.view(shape))
        try:
            converted = converter.convert(first_target, model=self.model, config=self.model.config)
            traced = {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}
            if all(value.shape[shape.index(-1)] == value.numel() for value in traced.values()):
                return {key: value.flatten() for key, value in traced.items()}
        except Exception as error:
            raise NotRowWise(f"transformers cannot convert {pieces[0].key} row by row ({error})") from error
        raise NotRowWise(f"transformers cannot convert {pieces[0].key} row by row")

    def _checked(self, binding: Binding) -> Binding:
        total = sum(piece.rows for piece in binding.pieces)
        for matrix, rows in binding.rows.items():
            if (total if rows is None else len(rows)) != matrix.out_features:
                raise self._misshapen(binding.pieces[0].key, matrix)
        if total != sum(matrix.out_features for matrix in binding.rows):
            raise self._misshapen(binding.pieces[0].key, next(iter(binding.rows)))
        return binding

    def _misshapen(self, key: str, matrix: Matrix) -> CheckpointError:
        return CheckpointError(
            f"{self.where(key)} holds {list(self.shapes[key])} weights, which does not fit the config: "
            f"{matrix.name} has {matrix.out_features} outputs and {matrix.in_features} inputs"
        )


def expert_bias_conversions(model: nn.Module, keys: Iterable[str]) -> list[WeightConverter]:
    """llm-compressor gives each of gpt-oss's experts biases of its own, which transformers does not expect."""
    experts = next((module for module in model.modules() if hasattr(module, "gate_up_proj_bias")), None)
    if experts is None or not any(key.endswith("experts.0.down_proj.bias") for key in keys):
        return []
    join = [MergeModulelist(dim=0), Concatenate(dim=1)]
    if not getattr(experts, "is_concatenated", True):
        join.append(Interleave(dim=1, inverse=True))
    return [
        WeightConverter(["experts.*.gate_proj.bias", "experts.*.up_proj.bias"], "experts.gate_up_proj_bias", join),
        WeightConverter("experts.*.down_proj.bias", "experts.down_proj_bias", [MergeModulelist(dim=0)]),
    ]


def all_matrices(model: nn.Module) -> dict[tuple[str, int | None], Matrix]:
    """By parameter name and expert."""
    return {(m.key, m.expert): m for name, module in model.named_modules() for m in matrices_of(name, module)}


def check_dense(names: Names, folder: Path) -> None:
    """Raise unless the checkpoint fills every parameter and buffer of the model, with a tensor of its shape."""
    model = names.model
    tied: dict[str, set[str]] = defaultdict(set)
    for key, source in model.all_tied_weights_keys.items():
        tied[source] |= {key, source}
        tied[key] = tied[source]
    optional = [re.compile(pattern) for pattern in (_TRAINING_ONLY, *(model._keys_to_ignore_on_load_missing or ()))]
    missing = [
        key
        for key in names.state
        if names.sources.keys().isdisjoint([key, *tied[key]]) and not any(pattern.search(key) for pattern in optional)
    ]
    if missing:
        more = f" and {len(missing) - 1} more tensors are" if missing[1:] else " is"
        raise CheckpointError(f"{folder}: {missing[0]}{more} missing from the weight files")
    for key, (source, *_) in names.sources.items():
        needed = tuple(names.state[key].shape)
        if names.is_copied(source) and source not in names.packed and names.shapes[source] != needed:
            raise CheckpointError(
                f"{names.where(source)} is {list(names.shapes[source])}, but the config calls for {list(needed)}"
            )
