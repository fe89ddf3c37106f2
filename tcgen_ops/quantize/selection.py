"""Which of a model's weights are quantized, which share a scale, and why the others are left alone."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from tcgen_ops.nn.packed import PackedModule

logger = logging.getLogger(__name__)

# Serving engines run each of these sets as one GEMM with one tensor scale.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_ROUTER = re.compile(r"(^|\.)(router|shared_expert_gate)(\.|$)")
SHARED = "shares its weight with another layer"
_IGNORED, _HEAD, _ROUTES = "matches `ignore`", "output head", "routes tokens to experts"


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or one expert's part of a stacked parameter."""

    module: str
    parameter: str
    out_features: int
    in_features: int
    transposed: bool = False
    """Whether the model holds it as `[in_features, out_features]`."""
    expert: int | None = None

    @property
    def name(self) -> str:
        """The layer's name, or for an expert such as `mlp.experts.3.down_proj`."""
        return self.module if self.expert is None else f"{self.module}.{self.expert}.{self.parameter}"

    @property
    def key(self) -> str:
        """The name of the parameter that holds it."""
        return f"{self.module}.{self.parameter}"

    @property
    def bias_key(self) -> str:
        return f"{self.module}.bias" if self.expert is None else f"{self.key}_bias"

    def view(self, parameter: Tensor) -> Tensor:
        """This matrix within `parameter`, as `[out_features, in_features]`."""
        matrix = parameter if self.expert is None else parameter[self.expert]
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class Selection:
    groups: list[tuple[Matrix, ...]]
    """What to quantize, in model order. The matrices of a group must share one tensor scale."""
    skipped: dict[str, str]
    """The layers left alone, each with the reason."""

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for group in self.groups for matrix in group]


def matrices_of(name: str, module: nn.Module) -> list[Matrix]:
    """The matrices of a linear layer, a transformers `Conv1D` or an experts module; none for anything else."""
    if isinstance(module, nn.Linear):
        return [Matrix(name, "weight", module.out_features, module.in_features)]
    # transformers' classes are known by name and attributes, so that plain PyTorch models need not import it.
    kind = type(module).__name__
    if kind == "Conv1D" and isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() == 2:
        return [Matrix(name, "weight", weight.shape[1], weight.shape[0], transposed=True)]
    transposed = True if kind == "Llama4TextExperts" else getattr(module, "is_transposed", None)
    up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    stacks = {key: getattr(module, key, None) for key in (up, "down_proj")}
    shapes = {key: stack.shape for key, stack in stacks.items() if isinstance(stack, Tensor) and stack.dim() == 3}
    own = {*stacks, *(f"{key}_bias" for key in stacks)}
    if transposed is None or len(shapes) < 2 or not own.issuperset(module.state_dict()):
        return []
    if getattr(module, "has_post_expert_norm", False):
        return []
    return [
        Matrix(name, key, shape[2 if transposed else 1], shape[1 if transposed else 2], transposed, expert)
        for expert in range(shapes[up][0])
        for key, shape in shapes.items()
    ]


def sibling_key(name: str) -> str:
    """Equal for the names of layers that share one tensor scale."""
    parent, _, leaf = name.rpartition(".")
    return f"{parent}.{next((siblings[0] for siblings in _SIBLINGS if leaf in siblings), leaf)}"


def select(model: nn.Module, ignore: Iterable[str] = (), quantize_head: bool = False, block: int = 1) -> Selection:
    """Choose from `model`, which may be on the meta device. `in_features` must be a multiple of `block`."""
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if odd := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise TypeError(f"ignore takes names, globs, or 're:' and a regular expression, got {odd[0]!r}")
    modules = dict(model.named_modules())
    if packed := next((name for name, module in modules.items() if isinstance(module, PackedModule)), None):
        raise ValueError(f"the model is already quantized: {packed} is packed")
    if adapted := next((name for name, module in modules.items() if hasattr(module, "base_layer")), None):
        raise ValueError(f"{adapted} has an adapter; merge it first, or add it after quantizing")
    if matrices_of("", model):
        raise TypeError("a single layer cannot be replaced in place; use FP4Linear.from_linear")
    for pattern in patterns:
        if not any(_matches(pattern, name) for name in modules):
            logger.warning("ignore pattern %r matches no module of the model", pattern)

    owners = defaultdict(set)
    for module in modules.values():
        for parameter in module.parameters(recurse=False):
            owners[parameter].add(module)
    heads, chosen_head = _heads(model), _output_embeddings(model) if quantize_head else None
    fragile = [p for kind in ("", "_strict") for p in getattr(model, f"_keep_in_fp32_modules{kind}", None) or ()]

    def reason_to_skip(name: str, module: nn.Module, matrices: list[Matrix]) -> str | None:
        parent, _, leaf = name.rpartition(".")
        if any(_matches(pattern, name) for pattern in patterns):
            return _IGNORED
        if module in heads and module is not chosen_head:
            return _HEAD
        if _ROUTER.search(name) or (leaf == "gate" and hasattr(modules[parent], "experts")):
            return _ROUTES
        if not matrices:
            return f"{type(module).__name__} computes in a way of its own"
        if any(_matches(pattern, name) for pattern in fragile):
            return "the model keeps it in high precision"
        if module is not chosen_head and any(len(owners[p]) > 1 for p in module.parameters(recurse=False)):
            return SHARED
        if any(matrix.in_features % block for matrix in matrices):
            return f"checkpoints hold whole blocks, and its input width is not a multiple of {block}"
        return why_irreplaceable(module, modules[parent])

    groups: dict[str, list[Matrix]] = defaultdict(list)
    skipped = {}
    for name, module in modules.items():
        matrices = matrices_of(name, module)
        stacked = "expert" in type(module).__name__.lower() and any(p.dim() == 3 for p in module.parameters(False))
        if not (matrices or stacked):
            continue
        if reason := reason_to_skip(name, module, matrices):
            skipped[name] = reason
            continue
        for matrix in matrices:
            groups[sibling_key(matrix.name)].append(matrix)
    if not groups:
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "it has no linear layer"
        raise ValueError(f"nothing to quantize in {type(model).__name__}: {reasons}")
    return Selection([tuple(group) for group in groups.values()], skipped)


def summarize(skipped: dict[str, str]) -> dict[str, str]:
    """For each reason, the layers it applies to, in few words."""
    names = defaultdict(list)
    for name, reason in skipped.items():
        names[reason].append(name)
    return {why: found[0] + (f" and {len(found) - 1} more" if found[1:] else "") for why, found in names.items()}


def log_skipped(skipped: dict[str, str]) -> None:
    for reason, names in summarize(skipped).items():
        level = logging.INFO if reason in (_IGNORED, _HEAD, _ROUTES) else logging.WARNING
        logger.log(level, "not quantized: %s (%s)", names, reason)


def _matches(pattern: str, name: str) -> bool:
    """A regular expression after `re:`; otherwise a glob for a run of whole parts of the name."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern[3:], name) is not None
    except re.error as error:
        raise ValueError(f"ignore pattern {pattern!r} is not a regular expression: {error}") from None


def _output_embeddings(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _heads(model: nn.Module) -> set[nn.Module | None]:
    """What a transformers model adds to its base model for a task."""
    base = getattr(model, "base_model", model)
    outside = set(model.modules()) - set(base.modules()) if isinstance(base, nn.Module) else set()
    # Some hold whole models beside the base model, such as a vision tower.
    towers = [module for module in outside if module is not model and hasattr(module, "base_model")]
    return {_output_embeddings(model), *outside.difference(*(tower.modules() for tower in towers))}


def why_irreplaceable(module: nn.Module, parent: nn.Module) -> str | None:
    # Falcon's own class differs only in adding the bias separately.
    if (
        isinstance(module, nn.Linear)
        and type(module).forward is not nn.Linear.forward
        and type(module).__name__ != "FalconLinear"
    ):
        return f"{type(module).__name__} computes in a way of its own"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads the weight without calling the layer"
    if type(parent).__name__.startswith("Rwkv") and module in (
        getattr(parent, name, None) for name in ("output", "value")
    ):
        return "the model rescales the weight in place"
    if module._forward_hooks or module._forward_pre_hooks or hasattr(module, "parametrizations"):
        return "has hooks or parametrizations that a new layer would lose"
    if any(not parameter.is_floating_point() or parameter.element_size() < 2 for parameter in module.parameters()):
        return "already quantized by another tool"
    return None
