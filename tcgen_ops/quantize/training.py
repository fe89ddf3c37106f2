"""Training a model in the presence of FP4 rounding."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from tcgen_ops.formats import Format, get_format
from tcgen_ops.nn import FakeFP4Linear
from tcgen_ops.quantize.selection import log_skipped, select
from tcgen_ops.quantize.swap import replace_modules


@contextmanager
def fake_quantized(
    model: nn.Module,
    format: str | Format = "nvfp4",
    activation_bits: int = 4,
    ignore: Iterable[str] | None = None,
    *,
    quantize_head: bool = False,
) -> Iterator[nn.Module]:
    """Within the block, `model`'s linear layers are `FakeFP4Linear`s on the same parameters.

    Afterwards `quantize_model` with the same arguments and `method="rtn"` packs the very weights they computed with.
    """
    format = get_format(format)
    selection = select(model, ignore or (), quantize_head)
    if stacked := next((matrix for matrix in selection.matrices if matrix.expert is not None), None):
        raise ValueError(
            f"{stacked.module} holds stacked experts, which cannot be fake-quantized; add them to `ignore`"
        )
    log_skipped(selection.skipped)
    fakes: dict[nn.Module, nn.Module] = {}
    for group in selection.groups:
        layers = [
            FakeFP4Linear(m.in_features, m.out_features, False, "meta", None, format, activation_bits) for m in group
        ]
        for matrix, layer in zip(group, layers, strict=True):
            original = model.get_submodule(matrix.module)
            layer.weight, layer.bias = original.weight, original.bias  # type: ignore[assignment]
            layer.transposed, layer.siblings = matrix.transposed, [other for other in layers if other is not layer]
            fakes[original] = layer
    replace_modules(model, fakes)
    try:
        yield model
    finally:
        for original, fake in fakes.items():  # Moving a model may have given it new parameters.
            original.weight, original.bias = fake.weight, fake.bias
        replace_modules(model, {fake: original for original, fake in fakes.items()})
