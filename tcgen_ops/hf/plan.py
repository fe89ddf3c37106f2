"""Plans the quantization of a transformers model: what is quantized, and what the files will call it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.dialects import standard_config
from tcgen_ops.checkpoint.files import TensorFiles
from tcgen_ops.checkpoint.storage import Stored, find_stored
from tcgen_ops.formats import Format
from tcgen_ops.hf.manifest import Manifest, gather
from tcgen_ops.hf.names import Binding, Names, NotRowWise, Piece, all_matrices
from tcgen_ops.quantize import Job, Matrix, Selection, select
from tcgen_ops.quantize.selection import SHARED, sibling_key


class Plan:
    """`names` describes the model's dense checkpoint, which need not exist."""

    def __init__(self, names: Names, format: Format, ignore: Iterable[str], quantize_head: bool) -> None:
        self.names = names
        self.format = format
        model = names.model
        chosen = select(model, ignore, quantize_head, format.block)
        skipped = dict(chosen.skipped)
        neighbours = {(matrix.key, matrix.expert): matrix for matrix in chosen.matrices}
        self._dense: dict[Matrix, Binding] = {}
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.tied_head: Matrix | None = None
        for matrix in chosen.matrices:
            if (
                matrix.key in model.all_tied_weights_keys
                and model.get_submodule(matrix.module) is model.get_output_embeddings()
            ):
                self.tied_head = matrix
            elif matrix.key in tied:  # A model that is loading has yet to tie them.
                skipped[matrix.module] = SHARED
            elif matrix.key not in names.sources:
                skipped[matrix.module] = "not in the checkpoint"
            elif matrix not in self._dense:
                try:
                    binding = names.bind(matrix, neighbours)
                    if any(piece.expert is None and not piece.key.endswith(".weight") for piece in binding.pieces):
                        raise NotRowWise("its checkpoint does not store it as a layer's weight")
                    self._dense |= dict.fromkeys(binding.rows, binding)
                except NotRowWise as error:
                    skipped[matrix.module] = str(error)
        self._dense = {matrix: binding for matrix, binding in self._dense.items() if matrix.module not in skipped}

        self.consumed = {piece.key for binding in self._dense.values() for piece in binding.pieces}
        """The dense tensors that quantized ones replace."""
        bindings = {matrix: self._standard(matrix, binding) for matrix, binding in self._dense.items()}
        if head := self.tied_head:
            embedding = model.all_tied_weights_keys[head.key]
            (source,) = names.sources.get(embedding) or names.sources[head.key]
            self._dense[head] = Binding((Piece(source, head.out_features),), {head: None})
            (key,) = names.sources.get(head.key, [head.key])
            bindings[head] = Binding((Piece(key, head.out_features),), {head: None})
            self.consumed.add(key)
        stored = {
            piece.key: Stored.standard(piece.key, format, piece.rows, matrix.in_features)
            for matrix, binding in bindings.items()
            for piece in binding.pieces
        }
        self.selection = Selection(_groups([m for m in chosen.matrices if m in bindings], bindings), skipped)
        self.manifest = Manifest(bindings, stored, None)

    @classmethod
    def for_files(cls, model: PreTrainedModel, conversions: list[Any], files: TensorFiles, *options: Any) -> "Plan":
        if stored := next(iter(find_stored(files).values()), None):
            raise CheckpointError(
                f"the model is already quantized ({files.where(stored.keys[0])} is {stored.kind}); "
                "load it with tcgen_ops.from_pretrained"
            )
        shapes = {key: entry.shape for key, entry in files.entries.items()}
        return cls(Names(model, conversions, shapes, where=files.where), *options)

    def job(self, files: TensorFiles, device_of: Callable[[str], torch.device]) -> Job:
        """Reads each weight from `files` when it is asked for, to the device that `device_of` gives for its module."""
        names = self.names

        def read(matrix: Matrix) -> Tensor:
            binding = self._dense.get(matrix) or names.bind(matrix, all_matrices(names.model))
            pieces = []
            for piece in binding.pieces:
                tensor = files.read(piece.key)
                tensor = (tensor if piece.expert is None else tensor[piece.expert]).to(device_of(matrix.module))
                pieces.append(tensor.T if piece.transposed else tensor)
            return gather(matrix, binding, pieces)

        def read_tensor(key: str) -> Tensor:
            return files.read(self.file_key(key)).to(device_of(key.rpartition(".")[0]))

        folder = next(iter(files.entries.values())).path.parent
        return Job(names.model, self.format, self.selection.groups, read, read_tensor, folder)

    def file_key(self, key: str) -> str:
        """The tensor that becomes the parameter `key` as it is."""
        sources = self.names.sources.get(key, [])
        if len(sources) != 1 or not self.names.is_copied(sources[0]):
            raise KeyError(f"the checkpoint does not hold {key} as one tensor")
        return sources[0]

    def finish(self, activation_bits: int, input_scales: Mapping[Matrix, Tensor]) -> Manifest:
        """The manifest, with the config that other tools read. They round NVFP4 inputs only under a stored scale."""
        manifest, model = self.manifest, self.names.model
        calibrated = all(matrix in input_scales for matrix in manifest.bindings)
        rounds_inputs = activation_bits == 4 and (calibrated or not self.format.has_tensor_scale)
        if rounds_inputs and self.format.has_tensor_scale:
            manifest.carried = {
                f"{manifest.stored[piece.key].layer}.input_global_scale": scale.to(
                    "cpu", torch.float32, copy=True
                ).reshape(1)
                for matrix, scale in input_scales.items()
                for piece in manifest.bindings[matrix].pieces
            }
        # Engines build a linear layer for whatever has a matrix as its weight, routers too, and go by the files' names;
        # compressed-tensors goes by the model's.
        embeddings = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
        not_layers = self.consumed.union(*(self.names.sources.get(key, ()) for key in embeddings))
        left = [key for key, shape in self.names.shapes.items() if len(shape) == 2 and key not in not_layers]
        ignore = {key.removesuffix(".weight") for key in left if key.endswith(".weight")} | set(self.selection.skipped)
        conv1d = any(matrix.transposed and matrix.expert is None for matrix in manifest.bindings)
        targets = ["Linear", "Conv1D"] if conv1d else ["Linear"]
        manifest.quantization_config = standard_config(self.format, rounds_inputs, targets, ignore)
        return manifest

    def _standard(self, matrix: Matrix, dense: Binding) -> Binding:
        """compressed-tensors has no stacks: each expert gets tensors of its own."""
        source = dense.pieces[0]
        if source.expert is None:
            return dense
        module, _, leaf = source.key.rpartition(".")
        prefix = f"{module if leaf == matrix.parameter else matrix.module}.{matrix.expert}"
        parts = ["gate_proj", "up_proj"] if matrix.parameter == "gate_up_proj" else [matrix.parameter]
        return self.names.expert_binding(matrix, [f"{prefix}.{part}.weight" for part in parts])


def _groups(matrices: list[Matrix], bindings: Mapping[Matrix, Binding]) -> list[tuple[Matrix, ...]]:
    """Siblings share a tensor scale, and so must all matrices that one tensor of the files holds."""
    groups = defaultdict(list)
    for matrix in matrices:
        groups[sibling_key(next(iter(bindings[matrix].rows)).name)].append(matrix)
    return [tuple(group) for group in groups.values()]
