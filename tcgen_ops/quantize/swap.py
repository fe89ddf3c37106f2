"""Replacing a model's layers by packed ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tcgen_ops.formats import Format, QuantizedWeight
from tcgen_ops.nn import FP4Experts, FP4GroupedLinear, FP4Linear
from tcgen_ops.nn.experts import Activation
from tcgen_ops.quantize import methods
from tcgen_ops.quantize.selection import Matrix, Selection


def quantize_in_place(
    model: nn.Module, selection: Selection, format: Format, activation_bits: int, method: methods.Method
) -> dict[Matrix, Tensor]:
    """Swap the selected layers, and return their input scales. After an error the model is as it was."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if absent := next((matrix for matrix in selection.matrices if parameters[matrix.key].is_meta), None):
        raise ValueError(
            f"{absent.name} is on the meta device or offloaded, so it has no weights to quantize; "
            "quantize while loading, with quantization_config=FP4Config()"
        )

    def read_tensor(key: str) -> Tensor:
        return parameters[key].detach()

    job = methods.Job(model, format, selection.groups, lambda matrix: matrix.view(read_tensor(matrix.key)), read_tensor)
    outcome = methods.Result({})
    layers = {}
    for matrices, weight in finished_parameters(job, method, outcome):
        first = matrices[0]
        dtype = parameters[first.key].dtype
        layers[first] = packed_layer(matrices, weight, parameters.get(first.bias_key), dtype, activation_bits)
    with torch.no_grad():
        for key, value in outcome.tensors.items():
            parameters[key].copy_(value)
    install(model, layers)
    return outcome.input_scales


def by_parameter(matrices: Iterable[Matrix]) -> dict[str, list[Matrix]]:
    """One matrix for each linear layer, and all experts' for each stacked parameter."""
    found = defaultdict(list)
    for matrix in matrices:
        found[matrix.key].append(matrix)
    return dict(found)


def finished_parameters(
    job: methods.Job, method: methods.Method, rest: methods.Result
) -> Iterator[tuple[list[Matrix], QuantizedWeight]]:
    """Each parameter's rows as soon as `method` has given them all. What else it gives is added to `rest`."""
    wanted = by_parameter(matrix for group in job.groups for matrix in group)
    ready: dict[str, dict[Matrix, QuantizedWeight]] = defaultdict(dict)
    for result in methods.run(method, job):
        rest.tensors.update(result.tensors)
        rest.input_scales.update(result.input_scales)
        for matrix, weight in result.weights.items():
            ready[matrix.key][matrix] = weight
            if len(ready[matrix.key]) == len(matrices := wanted[matrix.key]):
                whole = QuantizedWeight.concatenate(list(map(ready.pop(matrix.key).__getitem__, matrices)))
                whole.check_values()
                yield matrices, whole


def packed_layer(
    matrices: Sequence[Matrix],
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation_bits: int,
) -> FP4Linear | FP4GroupedLinear:
    """The layer for a parameter's matrices, whose rows the checked `weight` holds, on its device. It shares `bias`."""
    sizes = weight.in_features, weight.out_features // len(matrices)
    make = FP4Linear if matrices[0].expert is None else partial(FP4GroupedLinear, len(matrices))
    layer = make(*sizes, False, "meta", dtype, weight.format, activation_bits)
    layer.set_checked_weight(weight)
    if bias is not None:
        layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
    return layer


def layer_name(matrix: Matrix) -> str:
    """Where `install` puts the layer that holds `matrix`."""
    if matrix.expert is None:
        return matrix.module
    return f"{matrix.module}.{'down' if matrix.parameter == 'down_proj' else 'up'}"


def install(model: nn.Module, layers: Mapping[Matrix, nn.Module]) -> None:
    """Put each layer in place of the parameter that its matrix belongs to, under every name that it has."""
    named = {layer_name(matrix): layer for matrix, layer in layers.items()}
    replacements: dict[nn.Module, nn.Module] = {}
    for matrix, layer in layers.items():
        original = model.get_submodule(matrix.module)
        if matrix.expert is None:
            replacements[original] = layer
        elif original not in replacements:
            up, down = named[f"{matrix.module}.up"], named[f"{matrix.module}.down"]
            replacements[original] = FP4Experts(len(original.down_proj), up, down, Activation(original))  # type: ignore[arg-type]
    replace_modules(model, replacements)


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child].train(child.training))
