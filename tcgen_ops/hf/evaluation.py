"""How far a quantized language model is from its original."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from tcgen_ops import formats, ops
from tcgen_ops.nn.experts import FP4Experts
from tcgen_ops.nn.fake import round_input
from tcgen_ops.nn.linear import FP4Linear
from tcgen_ops.nn.packed import PackedModule
from tcgen_ops.nn.transforms import absorb_transforms
from tcgen_ops.quantize.calibration.blocks import forward_replaced
from tcgen_ops.quantize.calibration.sensitivity import fisher_loss
from tcgen_ops.quantize.calibration.stages import arguments
from tcgen_ops.quantize.selection import matrices_of

_FITTING_ROUNDS = 4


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


def _log_probabilities(model: Any, window: Tensor) -> Tensor:
    """For each token but the first."""
    return model(input_ids=window[None].to(model.device), use_cache=False).logits[0, :-1].float().log_softmax(-1)


@torch.no_grad()
def compare(model: Any, reference: Any, windows: Tensor, progress: bool = False) -> Scores:
    ours, theirs = (each.config.get_text_config().vocab_size for each in (model, reference))
    if ours != theirs:
        raise ValueError(f"the models have vocabularies of {ours} and {theirs} tokens")
    rows = []
    for window in tqdm(windows, desc="Evaluating", unit=" windows", disable=not progress):
        ours = _log_probabilities(model, window)
        theirs, targets = _log_probabilities(reference, window).to(ours.device), window[1:].to(ours.device)
        kl = (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0).sum(-1).mean()
        agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
        rows.append(torch.stack([kl, F.nll_loss(ours, targets), F.nll_loss(theirs, targets), agreement]))
    table = torch.stack(rows).cpu().double()
    error = float(table[:, 0].std()) / math.sqrt(len(table)) if len(table) > 1 else None
    kl, loss, reference_loss, agreement = table.mean(0)
    return Scores(
        windows[:, 1:].numel(), float(kl), error, float(loss.exp()), float(reference_loss.exp()), float(agreement)
    )


def layer_losses(model: nn.Module, reference: Any, windows: Tensor) -> dict[str, float]:
    """For each packed layer, the largest first: the KL if it alone were quantized, estimated to second order.

    A module of stacked experts counts as one layer.
    """
    stand_ins: dict[str, Callable[..., Tensor]] = {}
    originals = dict(reference.named_modules())
    for name, layer in model.named_modules():
        if name in originals and isinstance(layer, FP4Experts):
            stand_ins[name] = layer
        elif name in originals and isinstance(layer, FP4Linear):
            sizes = [(matrix.out_features, matrix.in_features) for matrix in matrices_of(name, originals[name])]
            if sizes != [(layer.out_features, layer.in_features)]:
                raise ValueError(f"{name} has another size in the reference, so that is not this model's original")
            stand_ins[name] = _unfolded(layer, originals[name])
    watched: list[tuple[str, Tensor, Tensor]] = []

    def watch(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        with torch.no_grad():
            change = stand_ins[name](*arguments(args, kwargs)).view_as(output) - output
        watched.append((name, output.requires_grad_(), change))
        return output.clone()  # The model may change it in place.

    losses, generator = dict.fromkeys(stand_ins, 0.0), torch.Generator().manual_seed(0)
    with ExitStack() as stack, torch.enable_grad():
        for name in losses:
            stack.enter_context(originals[name].register_forward_hook(partial(watch, name), with_kwargs=True))
        for window in windows if losses else ():
            logits = reference(input_ids=window[None].to(reference.device), use_cache=False).logits
            outputs = [output for _, output, _ in watched]
            gradients = torch.autograd.grad(fisher_loss(logits, generator), outputs, materialize_grads=True)
            for (name, _, change), gradient in zip(watched, gradients, strict=True):
                losses[name] += float((gradient.float() * change).sum(-1).square().sum()) / 2 / windows.numel()
            watched.clear()
    return dict(sorted(losses.items(), key=lambda item: -item[1]))


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor]:
    """In fp32, with the transforms that some checkpoints put around a layer's weights."""
    weight = layer.dequantize(torch.float32) if isinstance(layer, FP4Linear) else layer.weight.float()
    weight = weight.T if matrices_of("", layer)[0].transposed else weight
    return absorb_transforms(layer, weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.float())


@torch.no_grad()
def _unfolded(layer: FP4Linear, original: Any) -> Callable[[Tensor], Tensor]:
    """`layer` on the scale of `original`: quantizers move a factor for each channel from one layer to the next."""
    (ours, our_bias), (theirs, their_bias) = _weight_and_bias(layer), _weight_and_bias(original)
    products, squares, rows = ours * theirs, theirs.square(), torch.ones_like(our_bias)
    for _ in range(_FITTING_ROUNDS):
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num(1.0)
        rows = (products @ columns / (squares @ columns.square())).nan_to_num(1.0)
    columns, rows = (factors.where(factors != 0, 1.0) for factors in (columns, rows))
    return lambda x: ((layer((x / columns).to(x.dtype)) - our_bias) / rows + their_bias).to(x.dtype)
