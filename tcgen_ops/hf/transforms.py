"""Which layers of a model a checkpoint's rotations and input factors apply to."""

from collections.abc import Mapping, Sequence
from functools import cache

from torch import Tensor, nn

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.reader import INPUT_FACTORS, Checkpoint
from tcgen_ops.checkpoint.rotations import Rotation
from tcgen_ops.checkpoint.validation import check_finite
from tcgen_ops.hf.names import Binding, Names, all_matrices
from tcgen_ops.nn.transforms import Step
from tcgen_ops.quantize import Matrix
from tcgen_ops.quantize.swap import by_parameter


class Transforms:
    def __init__(self, checkpoint: Checkpoint, names: Names, bindings: Mapping[Matrix, Binding]) -> None:
        self._checkpoint, self._names, self._bindings = checkpoint, names, bindings
        self._matrix = cache(checkpoint.rotations.matrix)
        self._dense = [
            group for group in by_parameter(all_matrices(names.model).values()).values() if group[0] not in bindings
        ]
        if checkpoint.rotations:
            for name, module in names.model.named_modules():
                classes = [cls.__name__ for cls in type(module).__mro__]
                if not isinstance(module, nn.Linear) and checkpoint.rotations.of([name], classes):
                    raise CheckpointError(
                        f"{checkpoint.declared.path}: rotating {name}, a {classes[0]}, is not supported"
                    )

    def steps(self, matrices: Sequence[Matrix]) -> list[list[Step]]:
        """For each of one parameter's matrices, what happens around it at run time."""
        return [[*self._input_factor(matrix), *self._rotations(matrix)] for matrix in matrices]

    def of_dense_layers(self) -> dict[str, list[Step]]:
        found = {}
        for matrices in self._dense:
            if any(steps := self.steps(matrices)):
                if matrices[0].expert is not None:
                    raise CheckpointError(f"{matrices[0].module}: transforms of unquantized experts are not supported")
                found[matrices[0].module] = steps[0]
        return found

    def _layers(self, matrix: Matrix) -> list[str]:
        """What the files call the parts of `matrix`."""
        if matrix in self._bindings:
            keys = [piece.key for piece in self._bindings[matrix].pieces]
        else:
            keys = self._names.sources.get(matrix.key, [matrix.key])[: None if matrix.expert is None else 1]
        return [key.removesuffix(".weight") for key in keys]

    def _input_factor(self, matrix: Matrix) -> list[Step]:
        files, layers = self._checkpoint.files, self._layers(matrix)
        keys = [layer + end for layer in layers for end in INPUT_FACTORS if layer + end in files.entries]
        if not keys:
            return []
        first: Tensor = files.read(keys[0])
        check_finite(first, files.where(keys[0]))
        if first.shape != (matrix.in_features,) or not first.any():
            raise CheckpointError(f"{files.where(keys[0])} must be {matrix.in_features} factors, not all zero")
        if len(keys) != len(layers) or not all(files.read(key).equal(first) for key in keys[1:]):
            raise CheckpointError(f"{files.where(keys[0])}: layers that run as one must share their input factors")
        return [Step(first, on_output=False)]

    def _rotations(self, matrix: Matrix) -> list[Step]:
        if not (rotations := self._checkpoint.rotations):
            return []
        layers = self._layers(matrix)
        per_layer: list[list[Rotation]] = [rotations.of([layer, matrix.name], ["Linear"]) for layer in layers]
        if any(found != per_layer[0] for found in per_layer) or (layers[1:] and any(r.on_output for r in per_layer[0])):
            raise CheckpointError(f"{matrix.name}: rotating the parts of a fused layer separately is not supported")
        return [
            Step(self._matrix(r, matrix.out_features if r.on_output else matrix.in_features), r.on_output)
            for r in per_layer[0]
        ]
