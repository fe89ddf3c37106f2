"""How far a quantized language model is from its original."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from tcgen_ops import formats, ops
from tcgen_ops.nn.fake import round_input
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.quantize.calibration.blocks import find_blocks, first, forward_replaced
from tcgen_ops.quantize.calibration.sensitivity import fisher_loss
from tcgen_ops.quantize.selection import matrices_of


@dataclass(frozen=True)
class Scores:
    predictions: int
    kl: float
    """The mean of KL(original || quantized) over the predictions, in nats."""
    kl_error: float | None
    """Its standard error over the windows."""
    perplexity: float
    reference_perplexity: float
    top1_agreement: float


@contextmanager
def inputs_rounded(model: nn.Module, rows: int) -> Iterator[list[str]]:
    """Makes each packed layer round its input to its floor. Yields the layers for which that is simulated.

    Those are the ones whose kernel for `rows` rows would keep more bits.
    """
    simulated = []
    with ExitStack() as stack:
        for name, layer in model.named_modules():
            if not isinstance(layer, PackedModule) or (bits := layer.activation_bits) == 16:
                continue
            problem = layer.format, layer.weight_dtype, bits, rows, layer.out_features, layer.in_features
            if layer.tiles.dim() > 3 or ops.choose(layer.tiles.device, *problem).activation_bits != bits:
                stack.enter_context(forward_replaced(layer, partial(_simulate, layer)))
                simulated.append(name)
        yield simulated


def _simulate(layer: Any, x: Tensor, offsets: Tensor | None = None) -> Tensor:
    if layer.activation_bits == 8:
        weight = formats.simulate_fp8_weight(layer.quantized_weight())
    else:
        weight = layer.dequantize(torch.float32)
    rounded = round_input(x.float(), layer.format, layer.activation_bits)
    weights = weight.reshape(-1, layer.out_features, layer.in_features)
    biases = [None] * len(weights) if layer.bias is None else layer.bias.float().view(len(weights), -1)
    parts = [rounded] if offsets is None else rounded.split(offsets.diff().tolist())
    return torch.cat([F.linear(*each) for each in zip(parts, weights, biases, strict=True)]).to(x.dtype)


def log_probabilities(model: Any, window: Tensor) -> Tensor:
    """For each token but the first."""
    return model(input_ids=window[None].to(model.device), use_cache=False).logits[0, :-1].float().log_softmax(-1)


def score(windows: Tensor, reference: Iterator[Tensor], quantized: Iterator[Tensor]) -> Scores:
    """From each window's `log_probabilities` under both models."""
    rows = []
    for window, theirs, ours in zip(windows, reference, quantized, strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"the models have vocabularies of {ours.shape[1]} and {theirs.shape[1]} tokens")
        theirs, targets = theirs.to(ours.device), window[1:].to(ours.device)
        kl = (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0).sum(-1).mean()
        agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
        rows.append(torch.stack([kl, F.nll_loss(ours, targets), F.nll_loss(theirs, targets), agreement]))
    table = torch.stack(rows).cpu().double()
    error = float(table[:, 0].std()) / math.sqrt(len(table)) if len(table) > 1 else None
    kl, loss, reference_loss, agreement = table.mean(0)
    return Scores(
        windows[:, 1:].numel(), float(kl), error, float(loss.exp()), float(reference_loss.exp()), float(agreement)
    )


@torch.no_grad()
def compare(model: Any, reference: Any, windows: Tensor, progress: bool = False) -> Scores:
    shown = tqdm(windows, desc="Evaluating", unit=" windows", disable=not progress)
    return score(
        windows, (log_probabilities(reference, w) for w in shown), (log_probabilities(model, w) for w in windows)
    )


def block_losses(model: nn.Module, reference: Any, windows: Tensor) -> dict[str, float]:
    """For each block, the largest first: the KL if it alone were quantized, estimated to second order."""
    matrices = [matrix for name, module in reference.named_modules() for matrix in matrices_of(name, module)]
    if (blocks := find_blocks(reference, matrices)) is None:
        return {}
    losses = {f"{blocks}.{index}": 0.0 for index in range(len(reference.get_submodule(blocks)))}
    watched: dict[str, tuple[Tensor, Tensor]] = {}

    def watch(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        with torch.no_grad():
            change = first(model.get_submodule(name)(*args, **kwargs)) - first(output)
        watched[name] = first(output).requires_grad_(), change

    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack, torch.enable_grad():
        for name in losses:
            stack.enter_context(
                reference.get_submodule(name).register_forward_hook(partial(watch, name), with_kwargs=True)
            )
        for window in windows:
            logits = reference(input_ids=window[None].to(reference.device), use_cache=False).logits
            gradients = torch.autograd.grad(fisher_loss(logits, generator), [output for output, _ in watched.values()])
            for (name, (_, change)), gradient in zip(watched.items(), gradients, strict=True):
                losses[name] += float((gradient.float() * change).sum(-1).square().mean()) / 2 / len(windows)
    return dict(sorted(losses.items(), key=lambda item: -item[1]))
