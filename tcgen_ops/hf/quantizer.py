"""The transformers quantizer: it lets transformers load the dense tensors, and then puts the packed layers in."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tcgen_ops.checkpoint.files import TensorFiles
from tcgen_ops.formats import get_format
from tcgen_ops.hf.manifest import Manifest
from tcgen_ops.hf.models import forget_quantization, hollow
from tcgen_ops.hf.placement import Placement
from tcgen_ops.hf.saving import checkpoint_tensors, packed_class
from tcgen_ops.hf.sources import DenseSource, Source
from tcgen_ops.nn.packed import check_activation_bits
from tcgen_ops.quantize import Method, get_method
from tcgen_ops.quantize.methods import DEFAULT_METHOD

QUANT_METHOD = "tcgen_ops"
_ELSEWHERE = "loaded_by_tcgen_ops"


@register_quantization_config(QUANT_METHOD)
class FP4Config(QuantizationConfigMixin):
    """Quantizes a model while transformers loads it, a few layers at a time. The arguments are `quantize_model`'s."""

    def __init__(
        self,
        format: str = "nvfp4",
        activation_bits: int = 4,
        ignore: Iterable[str] | None = None,
        *,
        method: str | Method = DEFAULT_METHOD,
        quantize_head: bool = False,
        quant_method: str = QUANT_METHOD,
    ) -> None:
        get_method(method)
        self.quant_method = quant_method  # type: ignore[assignment]
        self.format = get_format(format).name
        self.activation_bits = check_activation_bits(activation_bits)
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
        self.method = method
        self.quantize_head = quantize_head

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"method": getattr(self.method, "__name__", self.method)}

    def source(self, model: PreTrainedModel, conversions: list[Any], paths: list[str] | None) -> Source:
        if not paths:
            raise ValueError("FP4Config reads weight files; for a state dict, load it and call quantize_model")
        options = (
            get_format(self.format),
            self.activation_bits,
            self.ignore,
            get_method(self.method),
            self.quantize_head,
        )
        return DenseSource(model, conversions, TensorFiles(paths), *options)


class _Diversion(WeightRenaming):
    """Keeps transformers' loader away from a set of tensors."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_ELSEWHERE, _ELSEWHERE)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _ELSEWHERE if source_key in self.keys else source_key, None


@register_quantizer(QUANT_METHOD)
class FP4Quantizer(HfQuantizer):
    """To transformers every model is unquantized: it sees only dense tensors, and casts them as usual."""

    quantization_config: FP4Config

    def __init__(self, quantization_config: FP4Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=False)
        self.manifest: Manifest | None = None
        self._plan: Callable[[list[Any]], tuple[Source, Placement]] | None = None
        self._loading: tuple[Source, Placement] | None = None

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        def plan(conversions: list[Any]) -> tuple[Source, Placement]:
            source = self.quantization_config.source(model, conversions, kwargs.get("checkpoint_files"))
            placement = Placement(model, source.bits_per_weight)
            hollow(model, source.bits_per_weight)
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _ELSEWHERE}
            return source, placement

        self._plan = plan
        if hasattr(model, "reset_kernels"):  # `adopt` would take them out again, so none need be fetched.
            vars(model)["set_use_kernels"] = lambda *_, **__: None

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first moment at which the conversions are known, a caller's `key_mapping` included."""
        if self._plan is None:
            return weight_conversions
        self._loading, self._plan = self._plan(weight_conversions), None
        source = self._loading[0]
        return [_Diversion(source.claimed), *source.conversions]

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        marked = self._loading[1].marked_bytes if self._loading else {}
        return marked.get(param_name) or param.element_size()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        assert self._loading is not None
        (source, placement), self._loading = self._loading, None
        vars(model).pop("set_use_kernels", None)
        with torch.no_grad():
            self.adopt(model, source.fill(placement))

    def adopt(self, model: Any, manifest: Manifest) -> None:
        """Make `model`, whose packed layers are in place, one that can be saved and trained."""
        self.manifest = manifest
        # Where transformers has this method it also puts kernels from the Hub in unasked, which expect dense weights.
        if model.use_kernels and hasattr(model, "reset_kernels"):
            model.reset_kernels()
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, QUANT_METHOD
        model.__class__ = packed_class(model.__class__)
        forget_quantization(model.config)
        if manifest.quantization_config is not None:
            model.config.quantization_config = manifest.quantization_config

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if self.manifest is None or getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        return checkpoint_tensors(model, self.manifest), dict(self.manifest.metadata)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
