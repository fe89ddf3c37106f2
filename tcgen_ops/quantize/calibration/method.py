"""The settings of a calibration, its text, and the model to run it on."""

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from tqdm.auto import tqdm

from tcgen_ops.quantize.calibration import sampling, text
from tcgen_ops.quantize.calibration.blocks import BlockModel, CannotRun, as_cannot_run, find_blocks, repeatable
from tcgen_ops.quantize.calibration.journal import Journal, fingerprint
from tcgen_ops.quantize.calibration.pipeline import Pipeline
from tcgen_ops.quantize.calibration.text import Text
from tcgen_ops.quantize.job import Job, Result, shared_amax
from tcgen_ops.quantize.search import search_scales
from tcgen_ops.quantize.selection import Matrix

logger = logging.getLogger(__name__)

WINDOW_TOKENS = 512
_PROBE_TOKENS = 16
# A layer's statistics need many more tokens than it has inputs.
_TOKENS_PER_INPUT = 16
_DEFAULT_TOKENS = (32768, 131072)


@dataclass(frozen=True)
class Calibrated:
    """The `calibrated` method with settings, for the `method` argument."""

    text: Text | None = None
    """Makes up half of the tokens; the model samples the rest."""
    tokens: int | None = None
    """By default 32,768 to 131,072, by the model's width."""
    seed: int = 0
    tokenizer: Any = None
    """By default the one beside the model."""
    device: torch.device | str | None = None
    """Where to compute, one block at a time. By default where the weights are."""
    resume_folder: str | os.PathLike[str] | None = None
    """Finished steps are kept here, and the same calibration takes them up again."""
    progress: bool = True

    __name__ = "calibrated"

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < 1:
            raise ValueError(f"tokens must be at least 1, got {self.tokens}")

    def __call__(self, job: Job) -> Iterator[Result]:
        matrices = [matrix for group in job.groups for matrix in group]
        blocks = _check_language_model(job.model, find_blocks(job.model, matrices))
        length = text.window_length(job.model.config, WINDOW_TOKENS)
        low, high = _DEFAULT_TOKENS
        tokens = self.tokens or min(max(low, _TOKENS_PER_INPUT * max(m.in_features for m in matrices)), high)
        count = max(2, -(-tokens // length))
        tokenizer = self.tokenizer or _find_tokenizer(job.folder or str(job.model.name_or_path))
        given = self._given_windows(job.model, tokenizer, length, count // 2)

        source = _load(job, 2 * count * length * 4)
        homes = _checked_devices(job)
        device = torch.device(self.device or homes[matrices[0]])
        folder = None if self.resume_folder is None else Path(self.resume_folder)
        settings = job.format.name, job.groups, count, self.seed, source.config.to_json_string()
        journal = Journal(folder, fingerprint(source, given, *settings) if folder else "")
        if self.progress and journal.is_begun():
            tqdm.write(f"Resuming the calibration kept in {folder}", sys.stderr)
        generator = torch.Generator().manual_seed(self.seed)
        with repeatable(device):
            model = BlockModel(source, blocks, device)
            vocabulary = model.model.get_input_embeddings().num_embeddings
            vocabulary = min(vocabulary, len(tokenizer)) if tokenizer else vocabulary
            probe = torch.randint(vocabulary, (1, min(length, _PROBE_TOKENS)), generator=generator)
            model.check(probe)
            pipeline = Pipeline(model, job.groups, job.format, probe, self.progress)
            lead = text.leading_tokens(tokenizer) if tokenizer else given.new_empty(0)
            order = torch.randperm(count, generator=generator)
            sampled = journal.step(
                "text", lambda: self._sample(model, count - len(given), length, vocabulary, lead, generator)
            )

        left = set(matrices)
        for result in pipeline.run(torch.cat([given, sampled])[order], self.seed, journal):
            left -= result.weights.keys()
            yield replace(result, weights={m: weight.to(homes[m]) for m, weight in result.weights.items()})
        if groups := [group for group in job.groups if group[0] in left]:
            logger.warning("%d matrices get the scale search alone, such as %s", len(left), groups[0][0].name)
            yield from search_scales(replace(job, groups=groups))

    def _given_windows(self, model: Any, tokenizer: Any, length: int, count: int) -> Tensor:
        if self.text is None:
            return torch.empty(0, length, dtype=torch.long)
        documents = text.read_documents(self.text)
        if tokenizer is None:
            raise ValueError("the model has no tokenizer beside it; pass method=Calibrated(text, tokenizer=...)")
        windows = text.windows(documents, tokenizer, length, count, spread=True)
        if windows.shape[1] < length:
            raise ValueError(
                f"{text.describe(self.text)} is too short to calibrate on: it has {windows.shape[1]} tokens, and at "
                f"least {length} are needed. Give more text, or none to use only what the model writes itself"
            )
        if windows.max() >= model.get_input_embeddings().num_embeddings:
            raise ValueError("the tokenizer gives tokens that the model does not have")
        return windows

    def _sample(
        self, model: BlockModel, count: int, length: int, vocabulary: int, lead: Tensor, generator: torch.Generator
    ) -> Tensor:
        # CPUs are slow in 16 bits.
        dtype = torch.float32 if model.device.type == "cpu" else None
        with tqdm(total=count * length, desc="Sampling text", unit=" tokens", disable=not self.progress) as bar:
            with as_cannot_run("sampling text failed"), model.whole(dtype, resident=model.fits(dtype)) as whole:
                sampled = sampling.sample(whole, count, length, vocabulary, lead, generator, bar.update)
            bar.update(count * length - bar.n)
        return sampled


def _check_language_model(model: Any, blocks: str | None) -> str:
    config = getattr(model, "config", None)
    if not getattr(model, "can_generate", lambda: False)() or getattr(config, "is_encoder_decoder", False):
        raise CannotRun(f"{type(model).__name__} is not a causal language model of transformers")
    if blocks is None:
        raise CannotRun(f"nothing to quantize lies in a list of blocks of {type(model).__name__}")
    return blocks


def _checked_devices(job: Job) -> dict[Matrix, torch.device]:
    """Where each matrix's result belongs. Raises for NaN or inf now, rather than after minutes of work."""
    devices: dict[Matrix, torch.device] = {}
    for group in job.groups:
        weights = [job.read(matrix) for matrix in group]
        shared_amax(group, weights)
        devices |= {matrix: weight.device for matrix, weight in zip(group, weights, strict=True)}
    return devices


def _find_tokenizer(name: str | Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = (
            AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False) if name else None
        )
    except (OSError, ValueError):
        return None
    # Without files transformers makes one that knows only its special tokens.
    return tokenizer if tokenizer and len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _load(job: Job, bytes_per_channel: int) -> Any:
    """The model with its weights: the caller's own, or read from the files into host memory."""
    model: Any = job.model
    if job.folder is None:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise CannotRun("some of the model is offloaded")
        return model
    needed = sum(path.stat().st_size for path in job.folder.glob("model*.safetensors"))
    needed += bytes_per_channel * model.get_input_embeddings().embedding_dim
    if needed > (free := psutil.virtual_memory().available):
        raise CannotRun(f"it needs {needed / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB are free")
    with torch.device("cpu"):
        return type(model).from_pretrained(job.folder, dtype="auto", use_safetensors=True, use_kernels=False)
