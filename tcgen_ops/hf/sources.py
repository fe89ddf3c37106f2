"""Where a loading model's packed layers come from: dense files, quantized on the way, or an FP4 checkpoint."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.files import TensorFiles
from tcgen_ops.checkpoint.reader import Checkpoint
from tcgen_ops.checkpoint.storage import Stored, Weight
from tcgen_ops.checkpoint.validation import check_all_finite, check_stored, is_plainly_sound
from tcgen_ops.formats import Format
from tcgen_ops.hf.manifest import Manifest, concatenate, gather
from tcgen_ops.hf.models import keep_biases_tied
from tcgen_ops.hf.names import Binding, Names, Piece, all_matrices, check_dense, expert_bias_conversions
from tcgen_ops.hf.placement import Placement
from tcgen_ops.hf.plan import Plan
from tcgen_ops.hf.transforms import Transforms
from tcgen_ops.quantize import Matrix, Method, Result
from tcgen_ops.quantize.selection import log_skipped, why_irreplaceable
from tcgen_ops.quantize.swap import by_parameter, finished_parameters

_READ_AHEAD = 3
# Threads lose about 0.5 ms a layer in turns at the interpreter, in which some 2.5 MB could be copied.
_WORTH_A_THREAD = 2**22


class Source(Protocol):
    bits_per_weight: dict[Matrix, float]
    """The matrices that will be packed."""
    claimed: set[str]
    """The tensors that transformers must leave alone."""
    conversions: list[Any]
    """How transformers is to load the others."""

    def fill(self, placement: Placement) -> Manifest:
        """Put the packed layers into the model, once transformers has loaded the rest."""


def _bits(format: Format | None) -> float:
    return 8 if format is None else 4 + 8 / format.block


class DenseSource:
    def __init__(
        self,
        model: PreTrainedModel,
        conversions: list[Any],
        files: TensorFiles,
        format: Format,
        activation_bits: int,
        ignore: Iterable[str],
        method: Method,
        quantize_head: bool,
    ) -> None:
        self._model, self._files, self._method, self._activation_bits = model, files, method, activation_bits
        self._plan = Plan.for_files(model, conversions, files, format, ignore, quantize_head)
        self.bits_per_weight = dict.fromkeys(self._plan.selection.matrices, _bits(format))
        self.claimed, self.conversions = self._plan.consumed, conversions

    def fill(self, placement: Placement) -> Manifest:
        rest = Result({})
        for matrices, weight in finished_parameters(
            self._plan.job(self._files, placement.device_of), self._method, rest
        ):
            placement.add(matrices, [weight], self._activation_bits)
        for key, value in rest.tensors.items():
            if type(parameter := self._model.get_parameter(key)) is not torch.nn.Parameter or parameter.is_meta:
                raise ValueError(f"this method changes {key}, which is offloaded or sharded; use `tcgen quantize`")
            parameter.copy_(value)
        placement.install()
        self._model.fp4_skipped = self._plan.selection.skipped  # type: ignore[assignment]
        log_skipped(self._plan.selection.skipped)
        return self._plan.finish(self._activation_bits, rest.input_scales)


class PackedSource:
    """Making one checks the headers against the model, which may be on the meta device."""

    def __init__(
        self, model: PreTrainedModel, conversions: list[Any], checkpoint: Checkpoint, activation_bits: int | None
    ) -> None:
        self._model, self._checkpoint, self._activation_bits = model, checkpoint, activation_bits
        self.conversions = [*conversions, *expert_bias_conversions(model, checkpoint.shapes)]
        self.names = names = Names(model, self.conversions, checkpoint.shapes, checkpoint.stored, checkpoint.where)
        self._refuse_unknown()
        keep_biases_tied(model, names.sources)
        check_dense(names, checkpoint.folder)
        self._check_dense_dtypes()
        self.bindings: dict[Matrix, Binding] = {}
        self._bind()
        self.bits_per_weight = {m: _bits(self._stored(b.pieces[0]).format) for m, b in self.bindings.items()}
        self._side_keys = checkpoint.side_keys & names.unused.keys()
        # Packed layers that the model has no place for are left to transformers, which reports them.
        used = (stored for key, stored in checkpoint.stored.items() if key not in names.unused)
        self.claimed = self._side_keys.union(*(stored.entries for stored in used))
        self.transforms = Transforms(checkpoint, names, self.bindings)

    def fill(self, placement: Placement) -> Manifest:
        checkpoint, files = self._checkpoint, self._checkpoint.files
        for matrices, pieces in self._read_ahead(placement):
            floors = [checkpoint.activation_bits(piece.key) for piece in pieces]
            steps = self.transforms.steps(matrices)
            alike = len({tuple((id(step.factor), step.on_output) for step in each) for each in steps}) == 1
            weights = self._join(matrices, pieces, apart=not alike)
            pieces.clear()
            placement.add(matrices, weights, self._activation_bits or max(floors), steps)
        self._check_dense_values()
        placement.install(self.transforms.of_dense_layers())
        carried = {key: files.read(key).clone() for key in self._side_keys}
        declared = checkpoint.declared
        metadata = files.metadata if declared.dialect == "torchao" else {}
        return Manifest(self.bindings, checkpoint.stored, declared.config, declared.modelopt_config, carried, metadata)

    def _read_ahead(self, placement: Placement) -> Iterator[tuple[list[Matrix], dict[Piece, Weight]]]:
        """Each parameter's pieces, checked and on their device. The next ones are copied while these are packed."""
        files, all_stored = self._checkpoint.files, self._checkpoint.stored

        def read(matrices: list[Matrix], device: torch.device, on_stream: Any) -> dict[Piece, Weight]:
            stored = {piece: self._stored(piece) for piece in self._pieces(matrices)}
            sound = {key for key in {piece.key for piece in stored} if is_plainly_sound(all_stored[key], files)}
            with on_stream:
                weights = {piece: each.read(files, device, piece.expert) for piece, each in stored.items()}
                for piece, weight in weights.items():
                    if piece.key not in sound:
                        check_stored(stored[piece], weight, files)
            return weights

        pending: deque[tuple[list[Matrix], Future[dict[Piece, Weight]]]] = deque()
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            for matrices in by_parameter(self.bindings).values():
                device = placement.device_of(matrices[0].module)
                on_stream = (
                    torch.cuda.stream(torch.cuda.current_stream(device)) if device.type == "cuda" else nullcontext()
                )
                if sum(matrix.out_features * matrix.in_features for matrix in matrices) < _WORTH_A_THREAD:
                    yield matrices, read(matrices, device, on_stream)
                    continue
                pending.append((matrices, pool.submit(read, matrices, device, on_stream)))
                # A stack of experts is too large to hold several of.
                while len(pending) > (_READ_AHEAD if matrices[0].expert is None else 1):
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((matrices, future.result()) for matrices, future in pending)

    def _join(self, matrices: Sequence[Matrix], pieces: dict[Piece, Weight], apart: bool) -> list[Weight]:
        """One parameter's rows as one weight; or one weight for each expert, if asked or if they differ in kind."""
        weights = [gather(m, self.bindings[m], [pieces[piece] for piece in self.bindings[m].pieces]) for m in matrices]
        formats = {self._stored(piece).format for piece in pieces}
        if not apart and len(formats) == 1 and None not in formats:
            return [concatenate(weights)]
        return weights

    def _pieces(self, matrices: Sequence[Matrix]) -> Iterator[Piece]:
        return (piece for matrix in matrices for piece in self.bindings[matrix].pieces)

    def _stored(self, piece: Piece) -> Stored:
        return self._checkpoint.stored[piece.key]

    def _bind(self) -> None:
        names, stored, where = self.names, self._checkpoint.stored, self._checkpoint.where
        matrices, by_name = all_matrices(self._model), dict(self._model.named_modules(remove_duplicate=False))
        for key, wanted in by_parameter(matrices.values()).items():
            sources = names.sources.get(key, [])
            if not any(source in stored for source in sources):
                continue
            module = wanted[0].module
            if reason := why_irreplaceable(by_name[module], by_name[module.rpartition(".")[0]]):
                raise CheckpointError(f"{where(sources[0])} is quantized, but {module} cannot be packed: {reason}")
            for matrix in wanted:
                if matrix not in self.bindings:
                    binding = names.bind(matrix, matrices)
                    self.bindings |= dict.fromkeys(binding.rows, binding)
        modules = {matrix.module for matrix in self.bindings}
        for matrix in matrices.values():
            if matrix.module in modules:
                pieces = self.bindings[matrix].pieces if matrix in self.bindings else ()
                kinds = {stored[piece.key].kind if piece.key in stored else None for piece in pieces}
                if len(kinds) != 1 or None in kinds:
                    first = pieces[0].key if pieces else names.sources[matrix.key][0]
                    raise CheckpointError(f"{where(first)}: mixing formats within {matrix.module} is not supported")
        bound = {piece.key for binding in self.bindings.values() for piece in binding.pieces}
        if stray := next((key for key in stored if key not in bound and key not in names.unused), None):
            raise CheckpointError(
                f"{where(stray)} is quantized, but is neither a linear layer's nor an expert's weight"
            )

    def _refuse_unknown(self) -> None:
        """A tensor beside a layer's weight changes the layer's result in a way that is not known here."""
        checkpoint, names = self._checkpoint, self.names
        layers = {key.rpartition(".")[0] for key in checkpoint.stored if key not in names.unused}
        for key in names.unused.keys() - checkpoint.side_keys:
            layer, _, leaf = key.rpartition(".")
            beside_dense = f"{layer}.weight" in names.shapes and f"{layer}.weight" not in names.unused
            if layer in layers or (beside_dense and leaf.startswith("weight_")):
                raise CheckpointError(
                    f"{checkpoint.where(key)} is not supported, and {layer} would be wrong without it"
                )

    def _check_dense_dtypes(self) -> None:
        """transformers would cast integers by value."""
        files = self._checkpoint.files
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            for key in self.names.sources.get(name, ()) if parameter.is_floating_point() else ():
                if key not in self._checkpoint.stored and not files.entries[key].dtype.is_floating_point:
                    raise CheckpointError(f"{files.where(key)} is {files.entries[key]}, not floating point")

    def _check_dense_values(self) -> None:
        present = {}
        for key, parameter in self._model.named_parameters():
            if key in self.names.sources:
                where = self._checkpoint.where(self.names.sources[key][0])
                # transformers 5.17 takes whatever its converters make, of any shape.
                if parameter.shape != self.names.state[key].shape:
                    raise CheckpointError(f"{where} makes {key} {list(parameter.shape)}, which does not fit the config")
                local: Tensor = getattr(parameter, "_local_tensor", parameter)
                if not local.is_meta:
                    present[local] = where
        check_all_finite(present)
