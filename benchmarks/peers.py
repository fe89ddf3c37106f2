"""Humming (`pip install humming-kernels`), the fastest other FP4 kernel found for Hopper."""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Call
from tcgen_ops.formats import NVFP4, QuantizedWeight


class Humming:
    """Copies of one layer. Only the kernels for `row_counts` are compiled."""

    def __init__(
        self, weight: QuantizedWeight, dtype: torch.dtype, row_counts: Sequence[int], copies: int, fp8: bool = False
    ) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        config = {"dtype": "float4e2m1", "group_size": weight.format.block, "scale_dtype": "float8e8m0"}
        tensors = {"weight": weight.codes.view(torch.int32), "weight_scale": weight.scales.view(torch.float8_e8m0fnu)}
        if weight.format == NVFP4 and weight.tensor_scale is not None:
            config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
            tensors["weight_scale"] = weight.scales.view(NVFP4.scale_dtype)
            tensors["weight_scale_2"] = weight.tensor_scale.reshape(1) ** (-1 if weight.divides else 1)
        with torch.device("cuda"):
            layer = HummingLayer(
                shape_n=weight.out_features,
                shape_k=weight.in_features,
                torch_dtype=dtype,
                weight_config=config,
                input_config={"dtype": "float8e4m3"} if fp8 else None,
            )
        layer.cuda().load_from_tensors(tensors)
        layer.transform()
        self._layer = layer
        self._copies = [
            {name: tensor.clone() for name, tensor in layer.named_parameters() if name.startswith("weight")}
            for _ in range(copies)
        ]
        ranges = get_heuristics_config(layer.humming_config)
        needed = [(low, high, tuning) for low, high, tuning in ranges if any(low < m <= high for m in row_counts)]
        self._tunings = {
            False: json.dumps(needed),
            True: json.dumps([(low, high, tuning | {"use_pdl": True}) for low, high, tuning in needed]),
        }

    def calls(self, x: Tensor, pdl: bool) -> list[Call]:
        from humming.forward import humming_forward

        forward = partial(
            humming_forward,
            self._layer.humming_config,
            x,
            locks=self._layer.locks,
            tuning_config=self._tunings[pdl],
            use_pdl=pdl or None,
        )
        return [partial(forward, **tensors) for tensors in self._copies]
