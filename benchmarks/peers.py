"""Humming (`pip install humming-kernels`), the fastest other FP4 kernel found for Hopper."""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.timing import Call
from tcgen_ops.formats import NVFP4, QuantizedWeight


class Humming(nn.Module):
    """A layer, or with `experts` a grouped one over their stacked rows. Only `row_counts` get kernels."""

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        row_counts: Sequence[int],
        copies: int = 1,
        fp8: bool = False,
        experts: int = 0,
    ) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        super().__init__()
        config = {"dtype": "float4e2m1", "group_size": weight.format.block, "scale_dtype": "float8e8m0"}
        tensors = {"weight": weight.codes.view(torch.int32), "weight_scale": weight.scales.view(torch.float8_e8m0fnu)}
        if weight.format == NVFP4 and weight.tensor_scale is not None:
            config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
            tensors["weight_scale"] = weight.scales.view(NVFP4.scale_dtype)
            one_each = weight.tensor_scale.expand(weight.out_features)[:: weight.out_features // (experts or 1)]
            tensors["weight_scale_2"] = one_each ** (-1 if weight.divides else 1)
        grouped = {"num_experts": experts, "pad_n_to_multiple": 128, "pad_k_to_multiple": 128} if experts else {}
        with torch.device("cuda"):
            layer = HummingLayer(
                shape_n=weight.out_features // (experts or 1),
                shape_k=weight.in_features,
                torch_dtype=dtype,
                weight_config=config,
                input_config={"dtype": "float8e4m3"} if fp8 else None,
                **grouped,
            ).cuda()
        layer.load_from_tensors({name: tensor.reshape(getattr(layer, name).shape) for name, tensor in tensors.items()})
        layer.transform()
        self._config, self._locks = layer.humming_config, layer.locks
        self._copies = [
            {name: tensor.clone() for name, tensor in layer.named_parameters() if name.startswith("weight")}
            for _ in range(copies)
        ]
        kind = "grouped_contiguous" if experts else "dense"
        self._compute = json.dumps({"gemm_type": kind}) if experts else None
        ranges = get_heuristics_config(self._config, gemm_type=kind)
        needed = [(low, high, tuning) for low, high, tuning in ranges if any(low < m <= high for m in row_counts)]
        self._tunings = {
            False: json.dumps(needed),
            True: json.dumps([(low, high, tuning | {"use_pdl": True}) for low, high, tuning in needed]),
        }
        self.pdl = False

    def calls(self, x: Tensor, pdl: bool, offsets: Tensor | None = None) -> list[Call]:
        """One for each copy of the weights."""
        from humming.forward import humming_forward

        forward = partial(
            humming_forward,
            self._config,
            x,
            expert_layout=offsets,
            locks=self._locks,
            compute_config=self._compute,
            tuning_config=self._tunings[pdl],
            use_pdl=pdl or None,
        )
        return [partial(forward, **tensors) for tensors in self._copies]

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> object:
        return self.calls(x, self.pdl, offsets)[0]()
