"""The passes of a calibration over a model's blocks: backward for sensitivities, then forward to quantize."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.quantize.calibration import fitting, folding, sensitivity
from tcgen_ops.quantize.calibration.blocks import BlockModel, Call, repeatable
from tcgen_ops.quantize.calibration.journal import Journal
from tcgen_ops.quantize.calibration.sensitivity import Sensitivity
from tcgen_ops.quantize.calibration.stages import Probe, Stage, trace
from tcgen_ops.quantize.calibration.streams import Stream
from tcgen_ops.quantize.job import Result
from tcgen_ops.quantize.selection import Matrix

_BATCH_WINDOWS = 2
# The backward pass keeps every block's input, and its statistics need no more than this.
_SENSITIVITY_BATCHES = 16

Sensitivities = dict[str, Sensitivity]


class Pipeline:
    def __init__(
        self, model: BlockModel, groups: Sequence[tuple[Matrix, ...]], format: Format, probe: Tensor, progress: bool
    ) -> None:
        self._model, self._format, self._progress = model, format, progress
        self._folds = model.model.config.get_text_config().model_type in folding.FOLDABLE
        with model.shell():
            hidden, calls = model.enter(probe)
        self._probes: list[Probe] = [partial(lambda call, block: call(block, hidden.clone()), call) for call in calls]
        self._stages: list[list[Stage]] = []
        for index, name in enumerate(model.names):
            inside = (group for group in groups if all(m.module.startswith(f"{name}.") for m in group))
            local = [tuple(replace(m, module=m.module.removeprefix(f"{name}.")) for m in group) for group in inside]
            self._stages.append(trace(model.working_copy(index), local, self._probes[index], probe.numel()))

    def run(self, windows: Tensor, seed: int, journal: Journal) -> Iterator[Result]:
        """A result for each block."""
        device = self._model.device
        # The refit needs two batches at least.
        batches = windows.split(min(_BATCH_WINDOWS, max(1, len(windows) // 2)))
        with repeatable(device):
            with self._model.shell():
                entered = [(hidden.cpu(), calls) for hidden, calls in map(self._model.enter, batches)]
            original, calls = (
                [hidden for hidden, _ in entered],
                list(zip(*(calls for _, calls in entered), strict=True)),
            )
            del entered
            few = slice(_SENSITIVITY_BATCHES)
            measure = partial(self._measure, batches[few], original[few], [each[few] for each in calls], seed)
            sensitivities = journal.step("sensitivity", measure)
        quantized = list(original)
        for index in self._shown(range(len(calls)), "Quantizing"):
            with repeatable(device):
                own = {
                    name: Sensitivity(*(t.to(device) for t in each)) for name, each in sensitivities.pop(index).items()
                }
                result = self._quantize(index, own, calls[index], original, quantized, journal)
            yield result

    def _shown(self, blocks: Sequence[int], what: str) -> Iterable[int]:
        return tqdm(blocks, desc=what, unit=" blocks", disable=not self._progress)

    def _measure(
        self, batches: Sequence[Tensor], hidden: list[Tensor], calls: Sequence[Sequence[Call]], seed: int
    ) -> dict[int, dict[str, tuple[Tensor, ...]]]:
        model, inputs = self._model, []
        for index in self._shown(range(len(calls)), "Running the original"):
            inputs.append([each.bfloat16() for each in hidden])
            Stream(model.working_copy(index), [], calls[index], hidden).advance()
        generator, gradients = torch.Generator().manual_seed(seed), []
        with model.shell(), torch.enable_grad():
            for ids, last in zip(batches, hidden, strict=True):
                last = last.to(model.device).requires_grad_()
                gradients.append(
                    torch.autograd.grad(sensitivity.fisher_loss(model.leave(ids, last), generator), last)[0]
                )
        found = {}
        for index in self._shown(range(len(calls))[::-1], "Measuring sensitivity"):
            measured = sensitivity.measure(
                model.working_copy(index), self._stages[index], calls[index], inputs.pop(), gradients
            )
            found[index] = {name: tuple(each) for name, each in measured.items()}
        return found

    def _quantize(
        self,
        index: int,
        sensitivities: Sensitivities,
        calls: Sequence[Call],
        original_hidden: list[Tensor],
        quantized_hidden: list[Tensor],
        journal: Journal,
    ) -> Result:
        name, stages, block = self._model.names[index], self._stages[index], self._model.working_copy(index)
        dtypes = {key: parameter.dtype for key, parameter in self._model.blocks[index].named_parameters()}
        changed, row_factors = (
            folding.fold(block, stages, sensitivities, self._probes[index], dtypes) if self._folds else ({}, {})
        )
        original = Stream(block, stages, calls, original_hidden)
        quantized = Stream(self._model.duplicate(block), stages, calls, quantized_hidden)
        length = original_hidden[0].shape[1]
        kept: dict[str, tuple[Any, ...]] | None = journal.read(name)
        fitted: dict[Matrix, fitting.Fitted] = {}
        for stage in stages:
            try:
                if kept is not None:
                    fitted |= {matrix: self._restore(matrix, *kept[matrix.name]) for matrix in stage.matrices}
                elif stage.has_experts:
                    fitted |= fitting.fit_experts(stage, quantized, self._format)
                else:
                    own = sensitivities[stage.module]
                    fitted |= fitting.fit_layers(stage, original, quantized, own, row_factors, length, self._format)
            except ValueError as error:
                raise ValueError(f"{name}.{stage.module}: {error}") from error
            for matrix, weight in zip(stage.matrices, stage.weight(quantized.block), strict=True):
                weight.copy_(fitted[matrix].weight.to(weight.device).dequantize())
        weights = {matrix: each.weight.to("cpu") for matrix, each in fitted.items()}
        scales = {matrix: each.input_scale.cpu() for matrix, each in fitted.items()}
        if kept is None:
            journal.write(name, {m.name: (w.codes, w.scales, w.tensor_scale, scales[m]) for m, w in weights.items()})
        if index + 1 < len(self._stages):
            original.advance()
            quantized.advance()
        in_model = {matrix: replace(matrix, module=f"{name}.{matrix.module}") for matrix in fitted}
        return Result(
            {in_model[matrix]: weight for matrix, weight in weights.items()},
            {f"{name}.{key}": tensor.cpu() for key, tensor in changed.items()},
            {in_model[matrix]: scale for matrix, scale in scales.items()},
        )

    def _restore(
        self, matrix: Matrix, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, input_scale: Tensor
    ) -> fitting.Fitted:
        return fitting.Fitted(
            QuantizedWeight(self._format, codes, scales, matrix.in_features, tensor_scale), input_scale
        )
