"""What a checkpoint's configs declare, in every dialect; and the config of the checkpoints we write."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tcgen_ops.checkpoint.files import CONFIG_NAME, MODELOPT_CONFIG_NAME, CheckpointError, read_json
from tcgen_ops.formats import NVFP4, Format
from tcgen_ops.nn.packed import ACTIVATION_BITS

# Beside `quantization_config` rather than in it, where other tools reject keys they do not know.
RECORD_KEY = "tcgen_ops"
CONFIG_KEYS = ("quantization_config", "compression_config")
Json = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    kind: str | None
    """nvfp4, mxfp4 or fp8; None where the config leaves that to the tensors."""
    activation_bits: int


SchemeOf = Callable[[str], Scheme | None]


@dataclass(frozen=True)
class Declared:
    path: Path
    dialect: str
    config: dict[str, Any] | None
    """`quantization_config`, as found."""
    modelopt_config: dict[str, Any] | None
    """The content of hf_quant_config.json."""
    activation_bits: int | None
    """The floor that this package recorded, if it wrote the checkpoint."""
    scheme_of: SchemeOf
    """A layer's scheme by its name in the files, or None if it is declared unquantized."""


def find_quantization_config(config: Json) -> Any:
    holders = config, config.get("text_config") or {}
    return next((holder[key] for holder in holders for key in CONFIG_KEYS if holder.get(key)), None)


def read_declared(folder: Path) -> Declared | None:
    """None if the configs say nothing of quantization."""
    path, modelopt_path = folder / CONFIG_NAME, folder / MODELOPT_CONFIG_NAME
    whole = read_json(path)
    modelopt = read_json(modelopt_path) if modelopt_path.exists() else None
    try:
        config = find_quantization_config(whole)
        if config is None:
            if modelopt is None:
                return None
            path = modelopt_path
        dialect = _dialect(config or {}, modelopt)
        if dialect not in _READERS:
            raise CheckpointError(f"quant_method {dialect!r} is not supported; these are: {', '.join(_READERS)}")
        scheme_of = _READERS[dialect](
            _merged_modelopt(config or {}, modelopt or {}) if dialect == "modelopt" else config
        )
        floor = whole.get(RECORD_KEY, {}).get("activation_bits")
        if floor not in (None, *ACTIVATION_BITS):
            raise CheckpointError(f"{RECORD_KEY}.activation_bits must be 4, 8 or 16, got {floor!r}")
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"{path}: the quantization config is malformed ({error!r})") from error
    return Declared(path, dialect, config, modelopt, floor, scheme_of)


def _dialect(config: Json, modelopt: Json | None) -> str:
    method = config.get("quant_method")
    if method is None:
        if modelopt is not None or "quant_algo" in config or "quantization" in config:
            return "modelopt"
        if "config_groups" in config:
            return "compressed-tensors"
    return "modelopt" if str(method).startswith("modelopt") else str(method)


def _number(settings: Json, key: str) -> Any:
    """In a message, "16" would look like the 16 that is supported."""
    if not isinstance(value := settings.get(key), int | float | None):
        raise CheckpointError(f"{key} must be a number, not {json.dumps(value)}")
    return value


def _floor(num_bits: int) -> int:
    return min(bits for bits in ACTIVATION_BITS if bits >= min(num_bits, 16))


def target_matcher(targets: Iterable[str]) -> Callable[[str, Iterable[str]], int | None]:
    """For compressed-tensors' `targets` and `ignore`: how well a name and its classes match, with 0 the best."""
    exact = set(targets)
    expressions = [re.compile(target[3:]) for target in exact if target.startswith("re:")]

    def rank(name: str, classes: Iterable[str]) -> int | None:
        matches = name in exact, any(e.match(name) for e in expressions), not exact.isdisjoint(classes)
        return matches.index(True) if any(matches) else None

    return rank


def _compressed_tensors(config: Json) -> SchemeOf:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise CheckpointError(f"the sparsity format {config['sparsity_config']['format']!r} is not supported")
    if (status := config.get("quantization_status", "compressed")) not in ("compressed", "frozen"):
        raise CheckpointError(f"quantization_status is {status!r}: only compressed checkpoints are supported")
    ignored = target_matcher(config.get("ignore") or ())
    groups = [
        (target_matcher(group["targets"]), _compressed_tensors_scheme(group, config.get("format")))
        for group in config["config_groups"].values()
        if group.get("weights")
    ]

    def scheme_of(name: str) -> Scheme | None:
        if ignored(name, ()) is not None:
            return None
        ranked = [(rank, scheme) for match, scheme in groups if (rank := match(name, ("Linear",))) is not None]
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None

    return scheme_of


def _compressed_tensors_scheme(group: Json, top_format: str | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    format = group.get("format") or top_format
    kinds = {("float", 4, 16): "nvfp4", ("float", 4, 32): "mxfp4", ("float", 8, None): "fp8"}
    bits = _number(weights, "num_bits")
    kind = kinds.get((weights.get("type", "int"), bits, _number(weights, "group_size") if bits == 4 else None))
    if kind is None or not weights.get("symmetric", True):
        raise CheckpointError(
            f"format {format!r} with {bits}-bit {weights.get('type', 'int')} weights, group size "
            f"{weights.get('group_size')} and symmetric={weights.get('symmetric', True)} is not supported"
        )
    if format and "fp4" in format and kind != "fp8" and not format.startswith(kind):
        raise CheckpointError(f"format {format!r} contradicts group_size {weights['group_size']}")
    return Scheme(kind, _floor(_number(inputs, "num_bits")) if inputs else 16)


_MODELOPT_SCHEMES = {
    "NVFP4": Scheme("nvfp4", 4),
    "NVFP4_AWQ": Scheme("nvfp4", 4),
    "W4A8_NVFP4_FP8": Scheme("nvfp4", 8),
    "W4A16_NVFP4": Scheme("nvfp4", 16),
    "MXFP4": Scheme("mxfp4", 4),
    "W4A8_MXFP4_FP8": Scheme("mxfp4", 8),
    "W4A16_MXFP4": Scheme("mxfp4", 16),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), Scheme("fp8", 16)),
}


def _merged_modelopt(config: Json, separate: Json) -> Json:
    """ModelOpt writes its settings twice, either flat or under `quantization`."""
    first, second = ({**copy, **copy.get("quantization", {})} for copy in (config, separate))
    for key in ("quant_algo", "group_size"):
        if first.get(key) and second.get(key) and first[key] != second[key]:
            raise CheckpointError(f"{key} is {first[key]!r}, but {MODELOPT_CONFIG_NAME} says {second[key]!r}")
    return second | {key: value for key, value in first.items() if value is not None}


def _modelopt_scheme(settings: Json) -> Scheme:
    if (scheme := _MODELOPT_SCHEMES.get(algorithm := str(settings.get("quant_algo")).upper())) is None:
        raise CheckpointError(f"quant_algo {algorithm} is not supported; these are: {', '.join(_MODELOPT_SCHEMES)}")
    blocks = (16, 32) if algorithm == "W4A8_NVFP4_FP8" else {"nvfp4": (16,), "mxfp4": (32,)}.get(scheme.kind or "")
    if blocks and _number(settings, "group_size") not in (None, *blocks):
        raise CheckpointError(f"{algorithm} with group_size {settings['group_size']} is not supported")
    return scheme


def _modelopt(config: Json) -> SchemeOf:
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = {name: _modelopt_scheme(settings) for name, settings in config["quantized_layers"].items()}
        # A key may name a whole container of experts.
        return lambda name: next((layers[key] for key in _prefixes(name) if key in layers), None)
    return _all_but(config.get("ignore") or config.get("exclude_modules") or (), _modelopt_scheme(config))


def _prefixes(name: str) -> list[str]:
    return [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]


def _glob_matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    """Whether a name, or a module that holds it, matches."""
    exact = set(globs)
    wild = [glob for glob in exact if "*" in glob]
    return lambda name: any(p in exact or any(fnmatchcase(p, glob) for glob in wild) for p in _prefixes(name))


def _all_but(excluded: Iterable[str], scheme: Scheme) -> SchemeOf:
    is_excluded = _glob_matcher(excluded)
    return lambda name: None if is_excluded(name) else scheme


def _gpt_oss(config: Json) -> SchemeOf:
    return _all_but(config.get("modules_to_not_convert") or (), Scheme("mxfp4", 16))


def _quark(config: Json) -> SchemeOf:
    is_excluded = _glob_matcher(config.get("exclude") or ())
    default = _quark_scheme(
        (config.get("layer_type_quant_config") or {}).get("Linear") or config["global_quant_config"]
    )
    special = [(_glob_matcher([p]), _quark_scheme(s)) for p, s in (config.get("layer_quant_config") or {}).items()]
    for algorithm in config.get("algo_config") or ():
        if algorithm.get("online_r1_rotation") or algorithm.get("r3") or algorithm.get("r4"):
            raise CheckpointError("Quark's run-time rotations are not supported")
    return lambda name: None if is_excluded(name) else next((s for match, s in special if match(name)), default)


def _quark_scheme(settings: Json) -> Scheme | None:
    # NVFP4 is a list of two stages, of which the first describes the values.
    weight, inputs = (s[0] if isinstance(s, list) else s for s in (settings["weight"], settings.get("input_tensors")))
    if weight is None:
        return None
    kinds = {("fp4", 16): "nvfp4", ("fp4", 32): "mxfp4", ("fp8_e4m3", None): "fp8"}
    block = _number(weight, "group_size") if weight["dtype"] == "fp4" else None
    if (kind := kinds.get((weight["dtype"], block))) is None:
        raise CheckpointError(f"{weight['dtype']} weights with group_size {weight.get('group_size')} are not supported")
    bits = re.match(r"(?:fp|u?int)(\d+)", inputs["dtype"]) if inputs else None
    return Scheme(kind, _floor(int(bits[1])) if bits else 16)


def _torchao(config: Json) -> SchemeOf:
    name = config["quant_type"]["default"]["_type"]
    if not name.startswith(("NVFP4", "MX", "Fqn", "ModuleFqn")):
        raise CheckpointError(f"torchao's {name} is not supported")
    settings = config["quant_type"]["default"].get("_data", {})
    rounds = "DynamicActivation" in name and "float8" not in str(settings.get("activation_dtype"))
    return _all_but(config.get("modules_to_not_convert") or (), Scheme(None, 4 if rounds else 16))


_READERS: dict[str, Callable[[Json], SchemeOf]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
    "quark": _quark,
    "torchao": _torchao,
}


def standard_config(
    format: Format, rounds_inputs: bool, targets: Iterable[str], ignore: Iterable[str]
) -> dict[str, Any]:
    """The compressed-tensors `quantization_config`, as llm-compressor writes it."""
    values = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "tensor_group" if format == NVFP4 else "group",
        "group_size": format.block,
        "scale_dtype": str(format.scale_dtype),
    }
    group = {
        "targets": sorted(targets),
        "format": f"{format.name}-pack-quantized",
        "weights": values | {"dynamic": False},
        "input_activations": values | {"dynamic": "local" if format == NVFP4 else True} if rounds_inputs else None,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(ignore),
        "kv_cache_scheme": None,
    }
