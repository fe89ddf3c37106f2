"""Tensor parallelism for packed layers, by transformers' plan. Tiles cannot be DTensors, so a rank packs its part."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tcgen_ops.checkpoint.storage import Weight
from tcgen_ops.nn.transforms import Step
from tcgen_ops.quantize import Matrix

_GATHERS = ("colwise_gather_output", "colwise_rep")
_BY_OUTPUTS = ("colwise", "unit_colwise", "packed_colwise", *_GATHERS)
_SPLITS = ("rowwise_split_input", "rowwise_rep")
_BY_INPUTS = ("rowwise", *_SPLITS)
_EXPERTS = "experts"


class Sharding:
    def __init__(self, model: Any) -> None:
        self._model = model
        mesh = model._device_mesh
        self._mesh = mesh["tp"] if mesh.ndim > 1 else mesh
        self._rank, self._size = self._mesh.get_local_rank(), self._mesh.size()
        self._styles: dict[str, tuple[str, slice, int]] = {}

    @classmethod
    def of(cls, model: Any) -> "Sharding | None":
        if getattr(model, "_device_mesh", None) is None:
            return None
        config = model.config.distributed_config
        others = [
            name for name in ("fsdp_size", "dp_size", "pp_size", "ep_size") if (getattr(config, name, 1) or 1) > 1
        ]
        if others or vars(config).get("enable_expert_parallel"):
            raise ValueError(f"packed layers support tp_size, but not {next(iter(others), 'expert parallelism')}")
        return cls(model)

    def take(
        self, matrices: Sequence[Matrix], weights: Sequence[Weight], bias: Any, steps: Sequence[list[Step]]
    ) -> tuple[Sequence[Weight], nn.Parameter | None, Sequence[list[Step]]]:
        """This rank's part of one parameter, of its bias and of its transforms."""
        first = matrices[0]
        style = (
            _EXPERTS
            if first.expert is not None
            else self._model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", first.module))
        )
        if style in (None, "replicate"):
            return weights, bias, steps
        if style not in (*_BY_OUTPUTS, *_BY_INPUTS, _EXPERTS) or any(step.on_output for each in steps for step in each):
            raise ValueError(f"{first.module} is packed, and cannot be sharded in the style {style!r}")
        bias = bias.full_tensor() if isinstance(bias, DTensor) else bias
        columns = slice(None)
        try:
            if style in _BY_INPUTS or first.parameter == "down_proj":
                columns = self._part(first.in_features)
                weights = [weight.take_columns(columns.start, columns.stop) for weight in weights]
                steps = [[step.take_columns(columns) for step in each] for each in steps]
                # The ranks' outputs are summed, so only one may add the bias.
                bias = None if self._rank else bias
            else:
                rows = self._rows(first, style).to(weights[0].codes.device)
                starts = torch.arange(0, len(weights[0].codes), first.out_features, device=rows.device)
                weights = [weight.take_rows((starts[:, None] + rows).flatten()) for weight in weights]
                bias = None if bias is None else bias[..., rows]
        except ValueError as error:
            raise ValueError(f"{first.module} cannot be split over {self._size} ranks: {error}") from None
        self._styles[first.module] = style, columns, first.out_features
        return weights, None if bias is None else nn.Parameter(bias.detach().clone()), steps

    def connect(self, name: str) -> None:
        """Wrap the installed module `name` in the collectives that its style calls for."""
        if name in self._styles:
            layer = self._model.get_submodule(name)
            self._model.set_submodule(name, Sharded(layer, self._mesh, *self._styles[name]).train(layer.training))

    def _part(self, count: int, even: bool = True) -> slice:
        if even and count % self._size:
            raise ValueError(f"{count} does not divide evenly")
        share = -(-count // self._size)
        return slice(min(count, self._rank * share), min(count, (self._rank + 1) * share))

    def _rows(self, matrix: Matrix, style: str) -> Tensor:
        rows = torch.arange(matrix.out_features, device="cpu")
        if style == "unit_colwise":
            config = self._model.config.get_text_config()
            heads = rows.view(-1, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
            # With fewer heads than ranks, neighbours hold the same head.
            heads = heads.repeat_interleave(max(1, self._size // len(heads)), dim=0)
            return heads[self._part(len(heads))].flatten()
        joined = matrix.parameter == "gate_up_proj" and getattr(
            self._model.get_submodule(matrix.module), "is_concatenated", True
        )
        halves = rows.view(2 if joined or style == "packed_colwise" else 1, -1)
        return halves[:, self._part(halves.shape[1], even=style not in _GATHERS)].flatten()


class Sharded(nn.Module):
    """One rank's part of a packed layer or of experts, which are split along their inner width."""

    def __init__(self, shard: nn.Module, mesh: Any, style: str, columns: slice, out_features: int) -> None:
        super().__init__()
        self.shard = shard
        self._mesh, self._style, self._columns, self._out_features = mesh, style, columns, out_features

    @property
    def weight(self) -> Any:
        return self.shard.weight

    def forward(self, input: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if self._style != "rowwise":
            input, args = self._shared(input), tuple(map(self._shared, args))
            kwargs = {name: self._shared(value) for name, value in kwargs.items()}
        output = self.shard(input[..., self._columns] if self._style in _SPLITS else input, *args, **kwargs)
        if self._style in _GATHERS:
            whole = torch.empty(*output.shape[:-1], self._out_features, device="meta")
            return DTensor.from_local(
                output, self._mesh, [Shard(-1)], shape=whole.shape, stride=whole.stride()
            ).full_tensor()
        if self._style in _BY_OUTPUTS:
            return output
        if torch.is_grad_enabled():
            return DTensor.from_local(output, self._mesh, [Partial()]).full_tensor()
        dist.all_reduce(output, group=self._mesh.get_group())
        return output

    def _shared(self, x: Tensor) -> Tensor:
        """Every rank has all of `x`, so its gradient is the sum of theirs."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        return DTensor.from_local(x, self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])
