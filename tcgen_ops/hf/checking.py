"""A report on an FP4 checkpoint, by the checks that loading makes, holding one tensor at a time."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from transformers.conversion_mapping import get_model_conversion_mapping

from tcgen_ops.checkpoint import CheckpointError
from tcgen_ops.checkpoint.files import locate
from tcgen_ops.checkpoint.reader import Checkpoint
from tcgen_ops.checkpoint.validation import check_finite, check_stored, is_plainly_sound
from tcgen_ops.hf import models
from tcgen_ops.hf.sources import PackedSource


@dataclass
class Report:
    dialect: str | None = None
    matrices: dict[str, int] = field(default_factory=dict)
    """How many there are of each format."""
    activation_bits: list[int] = field(default_factory=list)
    bytes: int = 0
    errors: list[str] = field(default_factory=list)
    """What keeps the checkpoint from loading."""
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, FileNotFoundError) as error:
            if str(error) not in self.errors:
                self.errors.append(str(error))


def check(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Report:
    folder, report = locate(name), Report()
    with report.noting():
        _check(Checkpoint(folder), report, trust_remote_code)
    return report


def _check(checkpoint: Checkpoint, report: Report, trust_remote_code: bool) -> None:
    files = checkpoint.files
    report.dialect = checkpoint.declared.dialect
    report.bytes = sum(entry.nbytes for entry in files.entries.values())
    report.activation_bits = sorted({checkpoint.activation_bits(k) for k, s in checkpoint.stored.items() if s.format})
    report.warnings = checkpoint.concerns()
    if concern := models.ignored_settings(checkpoint.folder):
        report.warnings.append(concern)
    counts: Counter[str] = Counter()
    for stored in checkpoint.stored.values():
        sound = is_plainly_sound(stored, files)
        for expert in range(stored.shape[0]) if len(stored.shape) == 3 else [None]:
            counts[stored.kind] += 1
            with report.noting():
                weight = stored.read(files, "cpu", expert)
                if not sound:
                    check_stored(stored, weight, files)
    report.matrices = dict(counts)

    config = models.read_config(checkpoint.folder, trust_remote_code)[0]
    models.forget_quantization(config)
    model = models.skeleton(config, checkpoint.folder, trust_remote_code)
    source = PackedSource(model, get_model_conversion_mapping(model), checkpoint, None)
    for matrix in source.bindings:
        with report.noting():
            source.transforms.steps([matrix])
    with report.noting():
        source.transforms.of_dense_layers()
    for name, _ in model.named_parameters():
        for key in source.names.sources.get(name, ()):
            if key not in checkpoint.stored:
                with report.noting():
                    check_finite(files.read(key), files.where(key))
    if unused := [key for key in source.names.unused if key not in source.claimed]:
        more = f" or {len(unused) - 1} more tensors" if unused[1:] else ""
        report.warnings.append(f"the model has no place for {checkpoint.where(unused[0])}{more}")
